import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distseg.runtime.distributed.placement import MAX_CHILD_COUNT, Route, build_tree, plan_moves


def measure_depth(route):
    assert len(route.children) <= MAX_CHILD_COUNT
    return 1 + max(map(measure_depth, route.children), default=0)


@pytest.mark.parametrize("worker_count", [1, 2, 3, 4, 32, 200, 1023])
def test_build_tree_reaches_each_worker_once_in_logarithmic_depth(worker_count):
    tree = build_tree([Route(f"worker-{index}", "actor", [index]) for index in range(worker_count)])
    assert list(tree.iterate_partition_keys()) == list(range(worker_count))
    assert measure_depth(tree) <= math.log2(worker_count) + 1


def test_plan_moves_gives_new_workers_shares_in_proportion_to_their_threads():
    moves = plan_moves({"a": list(range(12)), "retiring": [12]}, {"a": 1, "b": 1, "c": 4})
    assert {pair: len(keys) for pair, keys in moves.items()} == {("a", "b"): 2, ("a", "c"): 8}


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 16)), max_size=8))
def test_plan_moves_reaches_a_placement_that_needs_no_further_move(workers):
    keys_by_worker = {name: [(name, index) for index in range(count)] for name, (count, _) in enumerate(workers)}
    thread_counts = {name: thread_count for name, (_, thread_count) in enumerate(workers)}
    for (source, target), keys in plan_moves(keys_by_worker, thread_counts).items():
        for key in keys:
            assert key[0] == source
            keys_by_worker[source].remove(key)
            keys_by_worker[target].append(key)
    assert plan_moves(keys_by_worker, thread_counts) == {}
