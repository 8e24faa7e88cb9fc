"""The client's side of a round: it locates the partitions, starts actors beside them, and calls the tree's root."""

import pickle
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import distributed
from dask.typing import Key
from distributed import Future

from distseg.core.errors import RunError
from distseg.runtime.distributed import compat
from distseg.runtime.distributed.actor import ActorRequest, PartitionActor, unpickle_reply
from distseg.runtime.distributed.connection import POLL_SECONDS, ClusterConnection
from distseg.runtime.distributed.placement import Route, build_tree, plan_moves
from distseg.runtime.executor import PartitionLostError

MAX_CONSECUTIVE_FAILURES = 200


class _RemoteActor(NamedTuple):
    future: Future[Any]  # The actor lives as long as this future.
    proxy: Any


class _Tree(NamedTuple):
    partition_keys: list[Key]  # These are in the caller's order.
    addresses: set[str]
    root: Route


class RoundRunner:
    """Runs rounds on the results of tasks. The client exchanges one message a round, however many workers there are."""

    def __init__(self, connection: ClusterConnection) -> None:
        self._connection = connection
        self._client = connection.client
        self._worker_by_key: dict[Key, str] = {}
        self._actors: dict[str, _RemoteActor] = {}
        self._installed_tree: _Tree | None = None  # The actors have the routes of this tree.
        self._failure_count = 0

    def run_round(self, request: ActorRequest, futures: Sequence[Future[Any]]) -> list[Any]:
        """Return the result for each of `futures`, or a single result if `request` merges or finalizes them.

        After the loss of a worker, Dask recomputes its tasks and the round is repeated. PartitionLostError is raised
        if the input is a generation, which only the actors held.
        """
        while True:
            try:
                results = self._attempt_round(request, futures)
            except PartitionLostError as error:
                self.reset()
                self._failure_count += 1
                if self._failure_count > MAX_CONSECUTIVE_FAILURES:
                    raise RunError(
                        f"{self._failure_count} consecutive rounds lost a partition ({error}); check the workers' logs."
                    ) from error
                time.sleep(POLL_SECONDS)  # The scheduler may not have noticed the loss yet.
                if request.input_generation is not None:
                    raise
            else:
                self._failure_count = 0
                return results

    def rebalance_partitions(self, futures: Sequence[Future[Any]]) -> None:
        """Move results so that each worker's share is proportional to its threads."""
        thread_counts = self._connection.validate_workers()
        try:
            moves = plan_moves(self._group_by_worker(futures), thread_counts)
        except PartitionLostError:
            self.reset()  # The next round waits until the result has been recomputed.
            return
        if moves:
            self.reset()
            move = partial(self._client.run_on_scheduler, compat.move_task_results, moves)
            self._connection.call_client(move)

    def reset(self) -> None:
        """Forget the partitions' locations, and release the actors with all their generations."""
        actor_futures = [actor.future for actor in self._actors.values()]
        self._worker_by_key.clear()
        self._actors.clear()
        self._installed_tree = None
        for future in actor_futures:
            future.release()  # An exception's traceback may still refer to the future.

    def _attempt_round(self, request: ActorRequest, futures: Sequence[Future[Any]]) -> list[Any]:
        keys = [future.key for future in futures]
        tree = self._installed_tree
        pickled_route = None
        if tree is None or tree.partition_keys != keys:
            tree = self._build_tree(futures)
            pickled_route = pickle.dumps(tree.root)
        self._installed_tree = None  # An interrupted round may leave some actors with another route.
        call_root = partial(self._call_root, tree.root.address, compat.serialize_object(request), pickled_route)
        results = unpickle_reply(self._connection.wait(call_root, partial(self._require_workers, tree.addresses)))
        self._installed_tree = tree
        if request.merge or request.finalize:
            return results
        result_by_key = dict(zip(tree.root.iterate_partition_keys(), results, strict=True))
        return [result_by_key[key] for key in keys]

    async def _call_root(self, address: str, pickled_request: bytes, pickled_route: bytes | None) -> bytes:
        try:
            reply: bytes = await self._actors[address].proxy.run_round(pickled_request, pickled_route, True)
        except (OSError, RuntimeError, KeyError) as error:  # The actor's worker is gone, or has been restarted.
            raise PartitionLostError(error) from error
        return reply

    def _build_tree(self, futures: Sequence[Future[Any]]) -> _Tree:
        keys_by_worker = self._group_by_worker(futures)
        self._start_actors(list(keys_by_worker.keys() - self._actors.keys()))
        # Sorting by address puts the workers of one host in the same subtree.
        routes = [
            Route(address, self._actors[address].future.key, keys_by_worker[address])
            for address in sorted(keys_by_worker)
        ]
        return _Tree([future.key for future in futures], set(keys_by_worker), build_tree(routes))

    def _group_by_worker(self, futures: Sequence[Future[Any]]) -> dict[str, list[Key]]:
        """Return the keys that each worker holds, after waiting for any result that is being computed."""
        if unlocated_futures := [future for future in futures if future.key not in self._worker_by_key]:
            self._connection.wait(partial(_wait_for_results, unlocated_futures))
            holders = self._connection.call_client(self._client.who_has, unlocated_futures)
            for future in unlocated_futures:
                if not holders.get(future.key):
                    raise PartitionLostError(f"no worker holds {future.key}")
                self._worker_by_key[future.key] = min(holders[future.key])
        keys_by_worker = defaultdict(list)
        for future in futures:
            keys_by_worker[self._worker_by_key[future.key]].append(future.key)
        return keys_by_worker

    def _start_actors(self, addresses: list[str]) -> None:
        if not addresses:
            return
        self._connection.get_worker_addresses(refresh=True)
        submit_actor = partial(
            self._connection.call_client, self._client.submit, PartitionActor, actor=True, pure=False
        )
        futures = [submit_actor(workers=[address]) for address in addresses]
        try:
            proxies = self._connection.gather(futures, partial(self._require_workers, addresses))
        except BaseException:
            self._connection.cancel_futures(futures)  # An actor for a lost worker would remain pending forever.
            raise
        self._actors.update(zip(addresses, map(_RemoteActor, futures, proxies, strict=True), strict=True))

    def _require_workers(self, addresses: Collection[str]) -> None:
        """Raise PartitionLostError if a worker has left the cluster, since a call to its actor may never return."""
        if missing_addresses := set(addresses) - self._connection.get_worker_addresses():
            raise PartitionLostError(f"the worker at {min(missing_addresses)} has left the cluster")


async def _wait_for_results(futures: list[Future[Any]]) -> None:
    """Wait without transferring any result, and raise the first task's error."""
    await distributed.wait(futures)
    for future in futures:
        if future.status == "error":
            await future
