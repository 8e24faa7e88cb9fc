"""The actor that executes rounds on one worker, and forwards them down the tree of workers."""

import asyncio
import itertools
import pickle
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import get_worker

from distseg.runtime.distributed import compat
from distseg.runtime.distributed.placement import Route
from distseg.runtime.executor import Merge, ParallelMap, PartitionLostError


class ActorRequest(NamedTuple):
    """One round. A *generation* is the set of values that one round persisted, one for each partition."""

    function: Callable[[Any], Any] | None  # It is applied to each value. With None, the values are the results.
    input_generation: int | None = None  # With None, the values are those of the partitions' own tasks.
    output_generation: int | None = None  # If it is set, `function` returns ``(value, result)``.
    live_generations: tuple[int, ...] = ()  # The client no longer has handles to any other generation.
    merge: Merge[Any] | None = None  # Each worker merges its subtree's results pairwise, on its event loop.
    combine: Callable[[list[Any]], Any] | None = None  # Each worker joins its subtree's large results, in a thread.
    finalize: Callable[[list[Any]], Any] | None = None  # The root applies it to all the results, in a thread.


class PartitionActor:
    """A Dask actor. A call costs a small fraction of what a task does, and does not involve the scheduler."""

    _route: Route

    def __init__(self) -> None:
        self._worker = get_worker()
        self._pool, self._thread_count = compat.get_thread_pool(self._worker)
        self._generations: dict[int, dict[Key, Any]] = {}

    async def run_round(self, pickled_request: bytes, pickled_route: bytes | None, is_root: bool) -> bytes:
        """Return the pickled results of this worker's subtree. Without a route, that of the previous round applies.

        An error is returned instead of raised, so that the caller can tell a failed function from a failed connection.
        """
        try:
            if pickled_route:
                self._route = pickle.loads(pickled_route)
            return compat.serialize_object(await self._process_subtree(pickled_request, bool(pickled_route), is_root))
        except Exception as error:
            return compat.serialize_object(error)

    async def _process_subtree(self, pickled_request: bytes, is_new_route: bool, is_root: bool) -> list[Any]:
        # The children are called first, so that they work while this worker does.
        child_calls = [
            asyncio.create_task(self._call_child(child, pickled_request, is_new_route), eager_start=True)
            for child in self._route.children
        ]
        try:
            request: ActorRequest = pickle.loads(pickled_request)
            results = await self._process_partitions(request, self._route.partition_keys)
        finally:
            # Even after an error, no function may still be running when the round ends.
            replies = [await call for call in child_calls]
        for reply in replies:
            results += unpickle_reply(reply)
        if request.merge:
            results = [reduce(request.merge, results)]
        if request.combine and len(results) > 1:
            results = await self._map_on_threads(request.combine, [results])
        if request.finalize and is_root:
            results = await self._map_on_threads(request.finalize, [results])
        return results

    async def _call_child(self, child: Route, pickled_request: bytes, is_new_route: bool) -> bytes:
        arguments = (pickled_request, pickle.dumps(child) if is_new_route else None, False)
        try:
            reply: bytes = await compat.call_remote_actor(
                self._worker, child.address, child.actor_key, "run_round", *arguments
            )
        except OSError as error:
            return pickle.dumps(PartitionLostError(str(error)))
        return reply

    async def _process_partitions(self, request: ActorRequest, keys: list[Key]) -> list[Any]:
        for generation in self._generations.keys() - request.live_generations:
            del self._generations[generation]
        results: dict[Key, Any] = {}
        for batch in self._split_by_residence(keys) if request.input_generation is None else [keys]:
            values = self._get_values(request.input_generation, batch)
            if request.function:
                values = await self._map_on_threads(request.function, values)
            results.update(zip(batch, values, strict=True))
        if request.output_generation is None:
            return [results[key] for key in keys]
        self._generations[request.output_generation] = {key: value for key, (value, _) in results.items()}
        return [results[key][1] for key in keys]

    def _split_by_residence(self, keys: list[Key]) -> list[Sequence[Key]]:
        """Return one batch of the results in memory, and then those that Dask has spilled, one for each thread."""
        spilled_keys = {key for key in keys if compat.is_result_spilled(self._worker, key)}
        resident_keys = [key for key in keys if key not in spilled_keys]
        batches = (resident_keys, *itertools.batched(spilled_keys, self._thread_count, strict=False))
        return [batch for batch in batches if batch]

    def _get_values(self, generation: int | None, keys: Sequence[Key]) -> list[Any]:
        try:
            if generation is None:
                return [compat.get_task_result(self._worker, key)[0] for key in keys]
            return [self._generations[generation][key] for key in keys]
        except KeyError:
            raise PartitionLostError(f"the worker at {self._worker.address} no longer holds a partition") from None

    async def _map_on_threads(self, function: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
        """Apply `function` on the worker's own threads, and wake the event loop only once."""
        finished = asyncio.Event()
        job = ParallelMap(function, values, partial(asyncio.get_running_loop().call_soon_threadsafe, finished.set))
        for _ in range(min(self._thread_count, len(values))):
            self._pool.submit(job.process_values)
        await finished.wait()
        return job.take_results()


def unpickle_reply(reply: bytes) -> list[Any]:
    """Return the results in a reply of `PartitionActor.run_round`, or raise its error."""
    results: list[Any] | Exception = pickle.loads(reply)
    if isinstance(results, Exception):
        raise results
    return results
