"""The executor interface, and its serial and threaded implementations.

The items of a call are either all `TaskInput`s or all handles. A *handle* refers to a value that an earlier call left
where it was computed, and a *round* is a call on handles. Functions are pure, so that a cluster can repeat the tasks of
a lost worker. This module must load on Python 3.12.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from queue import SimpleQueue
from typing import Any, Self

# A GPU image with Python 3.12 has no Dask, and runs the engine on handles only.
if sys.version_info >= (3, 15):  # noqa: UP036
    from distseg.runtime.task_graphs import build_map_graph, compute_on_threads

type TaskCallback = Callable[[], None]  # It is called once for each finished item, from any thread.
type Merge[T] = Callable[[T, T], T]  # It is associative and commutative.
type PersistResult[T] = tuple[list[Any], list[T]]  # These are handles to large values, and their small summaries.


class PartitionLostError(Exception):
    """Values that a round persisted were lost with a worker. The handles made from `TaskInput`s remain valid."""


@dataclass(frozen=True, eq=False)
class TaskInput:
    """The argument of one task: a value or, with a Dask graph, a list of keys that stand for their results."""

    value: Any
    graph: Any = None  # All the items of one call have the same graph.


def create_task_inputs(values: Iterable[Any]) -> list[TaskInput]:
    return list(map(TaskInput, values))


def are_task_inputs(items: Sequence[Any]) -> bool:
    return bool(items) and isinstance(items[0], TaskInput)


class Executor:
    """Runs functions one at a time, and is the base class of the parallel executors. A handle is the value itself."""

    thread_count = 1
    is_in_process = True  # Whether a handle is the value itself.
    min_task_value_count = 0  # One core processes this many band values in about the time that a round costs.
    # The same for the part of each task that holds the GIL, and so cannot overlap with the other tasks of its round.
    serial_task_value_count = 0

    def map_items[T](
        self, function: Callable[[Any], T], items: Sequence[Any], callback: TaskCallback | None = None
    ) -> list[T]:
        """Return the result of `function` for each item, in order."""
        if callback:
            function = partial(_call_and_notify, function, callback)
        if not are_task_inputs(items):
            return self._map_handles(function, items)
        values = [item.value for item in items]
        if items[0].graph is None:
            return self._map_values(function, values)
        return compute_on_threads(*build_map_graph(function, values, items[0].graph), self.thread_count)

    def reduce_results[T](
        self, function: Callable[[Any], T], items: Sequence[Any], merge: Merge[T], callback: TaskCallback | None = None
    ) -> T:
        """Return the results of at least one item, merged in any order. A cluster merges a round's in a tree."""
        accumulated: list[T] = []
        lock = threading.Lock()

        def accumulate_result(item: Any) -> None:
            # Each result is merged at once, so that at most one per thread is in memory.
            result = function(item)
            with lock:
                accumulated.append(merge(accumulated.pop(), result) if accumulated else result)

        self.map_items(accumulate_result, items, callback)
        return accumulated.pop()

    def persist_results[T](
        self, function: Callable[[Any], tuple[Any, T]], items: Sequence[Any], callback: TaskCallback | None = None
    ) -> PersistResult[T]:
        """Return a handle and a summary for each item. `function` returns ``(value, summary)``."""
        pairs = self.map_items(function, items, callback)
        return [value for value, _ in pairs], [summary for _, summary in pairs]

    def persist_and_reduce[T](
        self, function: Callable[[Any], tuple[Any, T]], handles: Sequence[Any], merge: Merge[T]
    ) -> tuple[list[Any], T]:
        """Return a new handle for each of `handles`, and the merged summaries. A cluster merges them in a tree."""
        new_handles, summaries = self.persist_results(function, handles)
        return new_handles, reduce(merge, summaries)

    def reduce_to_handle[T](
        self,
        function: Callable[[Any], T],
        inputs: Sequence[TaskInput],
        merge: Merge[T],
        callback: TaskCallback | None = None,
    ) -> Any:
        """Return a handle to the results of at least one input, merged in any order."""
        return self.reduce_results(function, inputs, merge, callback)

    def split_partition[T](
        self, function: Callable[[Any, Any], tuple[Any, T]], handle: Any, pieces: Sequence[Any]
    ) -> PersistResult[T]:
        """Persist ``function(value, piece)`` for each piece. `handle` must have been made from `TaskInput`s."""
        return self.persist_results(partial(function, handle), pieces)

    def run_on_gathered[T](
        self,
        function: Callable[[list[Any]], T],
        handles: Sequence[Any],
        combine: Callable[[list[Any]], Any] | None = None,
    ) -> T:
        """Call `function` once, on a list of all the handles' values in any order.

        A cluster replaces sublists by ``[combine(sublist)]`` on the way, so that few values are transferred.
        """
        return function(list(handles))

    def rebalance_partitions(self, handles: Sequence[Any]) -> None:
        """Spread values made from `TaskInput`s over the present workers. Values derived from them may be lost."""

    def _map_handles[T](self, function: Callable[[Any], T], values: Sequence[Any]) -> list[T]:
        return [function(value) for value in values]

    def _map_values[T](self, function: Callable[[Any], T], values: Sequence[Any]) -> list[T]:
        return self._map_handles(function, values)


SERIAL_EXECUTOR = Executor()


class ParallelMap[T]:
    """Applies a function to at least one value, on all the threads that call `process_values`.

    There is no future and no lock for each value, since those would cost more than a small kernel does.
    """

    def __init__(self, function: Callable[[Any], T], values: Sequence[Any], on_finished: Callable[[], object]) -> None:
        self._function = function
        self._values = values
        self._on_finished = on_finished
        self._results: list[Any] = [None] * len(values)
        self._error: BaseException | None = None
        self._indices = itertools.count()
        self._finished_counts = itertools.count(1)

    def process_values(self) -> None:
        """Process values until none is left to start. The thread that finishes the last one calls `on_finished`."""
        value_count = len(self._results)
        while (index := next(self._indices)) < value_count:
            try:
                if self._error is None:
                    self._results[index] = self._function(self._values[index])
            except BaseException as error:
                self.cancel(error)
            if next(self._finished_counts) == value_count:
                self._values = ()  # A thread that wakes late must not keep the values in memory.
                self._on_finished()

    def cancel(self, error: BaseException) -> None:
        """Skip the values that have not been started."""
        if self._error is None:
            self._error = error

    def take_results(self) -> list[T]:
        """Return the results or raise the first error, once `on_finished` has been called."""
        if self._error is not None:
            raise self._error
        results = self._results
        self._results = []
        return results


class ThreadExecutor(Executor):
    """Runs functions on `thread_count` threads at a time. Leaving its ``with`` block waits for the running ones."""

    min_task_value_count = 400_000
    serial_task_value_count = 100_000

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._jobs: SimpleQueue[ParallelMap[Any] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        while self._threads:
            self._threads.pop().join()

    def _map_handles[T](self, function: Callable[[Any], T], values: Sequence[Any]) -> list[T]:
        if self.thread_count == 1 or len(values) == 1:
            return super()._map_handles(function, values)
        return self._map_in_parallel(function, values, includes_caller=True)

    def _map_values[T](self, function: Callable[[Any], T], values: Sequence[Any]) -> list[T]:
        # Readers must not run in the calling thread, which may have an event loop or GDAL settings of its own.
        return self._map_in_parallel(function, values, includes_caller=False)

    def _map_in_parallel[T](
        self, function: Callable[[Any], T], values: Sequence[Any], includes_caller: bool
    ) -> list[T]:
        if not values:
            return []
        finished: SimpleQueue[None] = SimpleQueue()
        job = ParallelMap(function, values, partial(finished.put, None))
        pool_thread_count = min(self.thread_count, len(values)) - includes_caller
        while len(self._threads) < pool_thread_count:
            thread = threading.Thread(target=self._process_jobs, name=f"distseg-{len(self._threads)}", daemon=True)
            thread.start()
            self._threads.append(thread)
        try:
            for _ in range(pool_thread_count):
                self._jobs.put(job)
            if includes_caller:
                job.process_values()
            finished.get()
        except BaseException as interrupt:
            job.cancel(interrupt)
            raise
        return job.take_results()

    def _process_jobs(self) -> None:
        while job := self._jobs.get():
            job.process_values()
            del job  # An idle thread must not keep the function's arguments in memory.


def _call_and_notify[T](function: Callable[[Any], T], callback: TaskCallback, value: Any) -> T:
    result = function(value)
    callback()
    return result
