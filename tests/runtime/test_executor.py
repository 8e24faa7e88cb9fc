"""The contract of `Executor`, which every implementation passes, and the behaviour of the thread executor."""

import operator
import subprocess
import sys
import threading
import weakref
from contextlib import closing

import dask.array as da
import numpy as np
import pytest
from distributed import Client

from distseg.runtime.distributed.connection import ClusterConnection
from distseg.runtime.distributed.executor import DistributedExecutor
from distseg.runtime.executor import SERIAL_EXECUTOR, TaskInput, ThreadExecutor, create_task_inputs

VALUES = list(range(11))


@pytest.fixture(scope="module", params=["serial", "threads", "distributed"])
def executor(request):
    if request.param == "serial":
        yield SERIAL_EXECUTOR
    elif request.param == "threads":
        with ThreadExecutor(3) as threads:
            yield threads
    else:
        with (
            Client(request.getfixturevalue("cluster"), set_as_default=False) as client,
            closing(DistributedExecutor(ClusterConnection(client, 60))) as distributed,
        ):
            yield distributed


@pytest.fixture
def handles(executor):
    handles, _ = executor.persist_results(lambda value: (value, None), create_task_inputs(VALUES))
    executor.rebalance_partitions(handles)
    return handles


@pytest.fixture(params=["values", "graph", "handles"])
def items(request):
    """Items of each kind, for which ``np.sum(argument)`` gives `VALUES`."""
    if request.param == "values":
        return create_task_inputs(VALUES)
    if request.param == "handles":
        return request.getfixturevalue("handles")
    array = da.arange(len(VALUES), chunks=1)
    return [TaskInput([key], array.dask) for key in array.__dask_keys__()]


def test_map_items_keeps_the_order_and_reports_each_item(executor, items):
    reports = []
    assert executor.map_items(np.sum, items, lambda: reports.append(None)) == VALUES
    assert len(reports) == len(VALUES)


def test_reduce_results_merges_each_result_once(executor, items):
    merged = executor.reduce_results(lambda value: [np.sum(value)], items, operator.add)
    assert sorted(merged) == VALUES


def test_persist_results_returns_handles_and_summaries(executor, items):
    handles, summaries = executor.persist_results(lambda value: (2 * np.sum(value), -np.sum(value)), items)
    assert summaries == [-value for value in VALUES]
    assert executor.map_items(int, handles) == [2 * value for value in VALUES]


def test_an_error_in_a_function_reaches_the_caller_and_leaves_the_executor_usable(executor, items):
    with pytest.raises(ZeroDivisionError):
        executor.map_items(lambda value: 1 / int(np.sum(value) - 7), items)
    assert executor.map_items(np.sum, items) == VALUES


def test_no_items_give_no_results(executor):
    assert executor.map_items(abs, []) == []
    assert executor.persist_results(abs, []) == ([], [])
    assert executor.run_on_gathered(len, []) == 0


def test_a_task_input_is_not_interpreted_as_a_dask_task(executor):
    assert executor.map_items(len, create_task_inputs([(abs, -1, -2), [(abs, -1)]])) == [3, 1]


def test_derived_handles_remain_valid_in_any_order_of_use(executor, handles):
    doubles, total = executor.persist_and_reduce(lambda value: (2 * value, value), handles, operator.add)
    squares, _ = executor.persist_results(lambda value: (value**2, None), handles)
    successors, _ = executor.persist_results(lambda value: (value + 1, None), doubles[8:2:-1])
    assert total == sum(VALUES)
    assert executor.map_items(int, handles[::-1]) == VALUES[::-1]
    assert executor.map_items(int, squares) == [value**2 for value in VALUES]
    assert executor.map_items(int, successors) == [2 * value + 1 for value in VALUES[8:2:-1]]
    assert executor.map_items(int, doubles) == [2 * value for value in VALUES]


@pytest.mark.parametrize("input_count", [1, 5])
def test_reduce_to_handle_and_split_partition(executor, input_count):
    reports = []
    inputs = create_task_inputs(range(1, input_count + 1))
    handle = executor.reduce_to_handle(int, inputs, operator.add, lambda: reports.append(None))
    total = input_count * (input_count + 1) // 2
    pieces, summaries = executor.split_partition(lambda value, piece: (value * piece, piece), handle, [1, 10])
    assert (executor.map_items(int, pieces), summaries, len(reports)) == ([total, 10 * total], [1, 10], input_count)


def test_run_on_gathered_receives_every_value(executor, handles):
    assert executor.run_on_gathered(sorted, handles) == VALUES
    assert executor.run_on_gathered(sum, handles, combine=sum) == sum(VALUES)


@pytest.mark.parametrize("create_items", [list, create_task_inputs])
def test_thread_executor_uses_exactly_its_thread_count(create_items):
    barrier = threading.Barrier(16, timeout=60)
    earlier_threads = set(threading.enumerate())

    def get_thread_after_barrier(_):
        barrier.wait()
        return threading.get_ident()

    with ThreadExecutor(16) as executor:
        assert len(set(executor.map_items(get_thread_after_barrier, create_items(range(64))))) == 16
    assert set(threading.enumerate()) <= earlier_threads


def test_thread_executor_starts_no_item_after_an_error():
    started_values = []

    def fail(value):
        started_values.append(value)
        raise KeyboardInterrupt

    with ThreadExecutor(2) as executor, pytest.raises(KeyboardInterrupt):
        executor.map_items(fail, range(100))
    assert len(started_values) <= 2


def test_thread_executor_retains_no_value_or_result_between_rounds():
    with ThreadExecutor(4) as executor:
        values = [np.zeros(1) for _ in range(8)]
        references = list(map(weakref.ref, values + executor.map_items(np.copy, values)))
        del values
        assert all(reference() is None for reference in references)


def test_a_local_session_without_a_graph_does_not_import_dask():
    program = """
import sys
from distseg.core.options import ExecutionOptions
from distseg.runtime.executor import create_task_inputs
from distseg.runtime.session import open_session
with open_session(ExecutionOptions()) as session, session.open_executor(2) as executor:
    print(executor.map_items(abs, create_task_inputs([-1, -2])), "dask" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert process.stdout == "[1, 2] False\n", process.stderr
