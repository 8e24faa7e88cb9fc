"""The executor of a `distributed` cluster.

A pass over a raster consists of tasks, which Dask repeats if their worker is lost. The thousands of rounds on the
results of those tasks bypass the scheduler: see rounds.py.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import itemgetter
from typing import Any

from dask.typing import Key
from distributed import Future

from distseg.runtime.distributed.actor import ActorRequest
from distseg.runtime.distributed.connection import ClusterConnection
from distseg.runtime.distributed.rounds import RoundRunner
from distseg.runtime.executor import Executor, Merge, PersistResult, TaskCallback, TaskInput, are_task_inputs
from distseg.runtime.task_graphs import Graph, add_dependent_tasks, add_tasks, build_map_graph


@dataclass(eq=False)
class Generation:
    """Stands for the values that one round persisted. The actors drop them once no handle refers to this object."""

    number: int


# The future's result is ``(value, summary)``. With a generation, the handle refers to a value derived from that value.
# It is a plain tuple, because a round may create thousands.
type PartitionHandle = tuple[Future[Any], Generation | None]


class DistributedExecutor(Executor):
    """Runs `TaskInput`s as Dask tasks, and rounds on a tree of actors. Values remain on the workers."""

    is_in_process = False
    min_task_value_count = 1_500_000

    def __init__(self, connection: ClusterConnection) -> None:
        self._connection = connection
        self._rounds = RoundRunner(connection)
        self._futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._generations: weakref.WeakSet[Generation] = weakref.WeakSet()
        self._generation_numbers = itertools.count()

    def close(self) -> None:
        """Release the workers' memory. Futures are cancelled, since an exception's traceback may still hold them."""
        self._rounds.reset()
        self._connection.cancel_futures(list(self._futures))

    def map_items[T](
        self, function: Callable[[Any], T], items: Sequence[Any], callback: TaskCallback | None = None
    ) -> list[T]:
        if are_task_inputs(items):
            return self._gather_results(self._submit_graph(*_build_graph(function, items)), callback)
        return self._run_round(ActorRequest(function), items, callback)

    def reduce_results[T](
        self, function: Callable[[Any], T], items: Sequence[Any], merge: Merge[T], callback: TaskCallback | None = None
    ) -> T:
        if are_task_inputs(items):
            return reduce(merge, self.map_items(function, items, callback))
        merged: T = self._run_round(ActorRequest(function, merge=merge), items, callback)[0]
        return merged

    def persist_results[T](
        self, function: Callable[[Any], tuple[Any, T]], items: Sequence[Any], callback: TaskCallback | None = None
    ) -> PersistResult[T]:
        if are_task_inputs(items):
            return self._persist_graph(*_build_graph(function, items), callback)
        return self._persist_round(ActorRequest(function), items, callback)

    def persist_and_reduce[T](
        self, function: Callable[[Any], tuple[Any, T]], handles: Sequence[PartitionHandle], merge: Merge[T]
    ) -> tuple[list[Any], T]:
        new_handles, [summary] = self._persist_round(ActorRequest(function, merge=merge), handles)
        return new_handles, summary

    def reduce_to_handle[T](
        self,
        function: Callable[[Any], T],
        inputs: Sequence[TaskInput],
        merge: Merge[T],
        callback: TaskCallback | None = None,
    ) -> PartitionHandle:
        graph, keys = _build_graph(function, inputs)
        progress_keys = add_dependent_tasks(graph, "progress", _discard_result, zip(keys))
        while len(keys) > 1:
            pairs = zip(keys[::2], keys[1::2], strict=False)
            keys = add_dependent_tasks(graph, "merge", merge, pairs) + keys[len(keys) // 2 * 2 :]
        root_keys = add_dependent_tasks(graph, "persist", _add_empty_summary, [keys])
        root_future, *progress_futures = self._submit_graph(graph, root_keys + progress_keys)
        self._gather_results(progress_futures, callback)
        return root_future, None

    def split_partition[T](
        self, function: Callable[[Any, Any], tuple[Any, T]], handle: PartitionHandle, pieces: Sequence[Any]
    ) -> PersistResult[T]:
        graph: Graph = {}
        future, _ = handle
        keys = add_tasks(graph, "split", partial(_extract_piece, function), ((future, piece) for piece in pieces))
        return self._persist_graph(graph, keys)

    def run_on_gathered[T](
        self,
        function: Callable[[list[Any]], T],
        handles: Sequence[PartitionHandle],
        combine: Callable[[list[Any]], Any] | None = None,
    ) -> T:
        if not handles:
            return function([])
        result: T = self._run_round(ActorRequest(None, combine=combine, finalize=function), handles)[0]
        return result

    def rebalance_partitions(self, handles: Sequence[PartitionHandle]) -> None:
        self._rounds.rebalance_partitions([future for future, _ in handles])

    def _submit_graph(self, graph: Graph, keys: list[Key]) -> list[Future[Any]]:
        client = self._connection.client
        futures: list[Future[Any]] = self._connection.call_client(client.get, graph, keys, sync=False)
        self._futures.update(futures)
        return futures

    def _persist_graph(self, graph: Graph, keys: list[Key], callback: TaskCallback | None = None) -> PersistResult[Any]:
        summary_keys = add_dependent_tasks(graph, "summary", itemgetter(1), zip(keys))
        futures = self._submit_graph(graph, keys + summary_keys)
        handles = [(future, None) for future in futures[: len(keys)]]
        return handles, self._gather_results(futures[len(keys) :], callback)

    def _gather_results(self, futures: list[Future[Any]], callback: TaskCallback | None) -> list[Any]:
        reported_count = 0

        def report_progress() -> None:
            nonlocal reported_count
            finished_count = sum(future.done() for future in futures)
            while callback and reported_count < finished_count:
                reported_count += 1
                callback()

        results: list[Any] = self._connection.gather(futures, report_progress)
        report_progress()
        return results

    def _persist_round(
        self, request: ActorRequest, handles: Sequence[PartitionHandle], callback: TaskCallback | None = None
    ) -> PersistResult[Any]:
        generation = Generation(next(self._generation_numbers))
        summaries = self._run_round(request._replace(output_generation=generation.number), handles, callback)
        self._generations.add(generation)
        return [(future, generation) for future, _ in handles], summaries

    def _run_round(
        self, request: ActorRequest, handles: Sequence[PartitionHandle], callback: TaskCallback | None = None
    ) -> list[Any]:
        """Run `request` on `handles`, which all have the same generation."""
        if not handles:
            return []
        _, generation = handles[0]
        request = request._replace(
            input_generation=generation.number if generation else None,
            live_generations=tuple(live.number for live in self._generations),
        )
        results = self._rounds.run_round(request, [future for future, _ in handles])
        if callback:
            for _ in handles:
                callback()
        return results


def _build_graph(function: Callable[[Any], Any], inputs: Sequence[TaskInput]) -> tuple[Graph, list[Key]]:
    return build_map_graph(function, [item.value for item in inputs], inputs[0].graph)


def _extract_piece[T](function: Callable[[Any, Any], T], value_and_summary: tuple[Any, Any], piece: Any) -> T:
    return function(value_and_summary[0], piece)


def _add_empty_summary[T](value: T) -> tuple[T, None]:
    return value, None


def _discard_result(_: Any) -> None:
    """Let the client see that a task has finished, without retaining its large result."""
