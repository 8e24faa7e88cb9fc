"""Every use of a part of `distributed` or `dask_jobqueue` that is not documented as public.

tests/runtime/distributed/test_compat.py has a test for each, which shows what a new release has changed.
"""

import asyncio
import concurrent.futures
from collections.abc import Coroutine, Mapping
from typing import Any

from dask.typing import Key
from distributed import Client, Scheduler, Status, Worker
from distributed.client import FutureCancelledError
from distributed.protocol import pickle

CANCELLATION_ERRORS = (FutureCancelledError, concurrent.futures.CancelledError)

type Moves = Mapping[tuple[str, str], list[Key]]  # These are the keys to move for each source and target worker.


def serialize_object(value: object) -> bytes:
    """Pickle as Dask does: by reference if possible, and by value for lambdas and whatever ``__main__`` defines."""
    return bytes(pickle.dumps(value))


def submit_coroutine[T](client: Client, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Start `coroutine` on the client's event loop. Unlike `Client.sync`, this does not block."""
    loop: Any = client.loop
    return asyncio.run_coroutine_threadsafe(coroutine, loop.asyncio_loop)


async def call_remote_actor(worker: Worker, address: str, actor_key: Key, method_name: str, *args: object) -> Any:
    """Call an actor on another worker, and raise OSError if either is gone.

    Calling through an `Actor` object would leave a Client behind on this worker.
    """
    try:
        reply = await worker.rpc(address).actor_execute(actor=actor_key, function=method_name, args=args)
    except KeyError as error:
        raise ConnectionError(f"the worker at {address} has no actor {actor_key}") from error
    if reply["status"] != "OK":
        raise reply["exception"]
    return reply["result"]


def get_thread_pool(worker: Worker) -> tuple[concurrent.futures.Executor, int]:
    """Return the pool that runs the worker's tasks, and its thread count."""
    return worker.executor, worker.state.nthreads


def get_task_result(worker: Worker, key: Key) -> Any:
    """Return a result that the worker holds, or raise KeyError. Only the event loop's thread may call this."""
    return worker.data[key]


def is_result_spilled(worker: Worker, key: Key) -> bool:
    """Return whether `get_task_result` would load the result from disk. A worker without a memory limit never does."""
    return key in getattr(worker.data, "slow", ())


async def move_task_results(moves: Moves, dask_scheduler: Scheduler) -> None:
    """Move results between workers, as `Client.rebalance` does; but that method chooses by process memory.

    This function is for `Client.run_on_scheduler`. A result that cannot be copied remains on its source.
    """

    async def move_keys(source: str, target: str, keys: list[Key]) -> None:
        failed_keys = await dask_scheduler.gather_on_worker(target, {key: [source] for key in keys})
        await dask_scheduler.delete_worker_data(source, set(keys) - failed_keys, stimulus_id="distseg-rebalance")

    await asyncio.gather(*(move_keys(source, target, keys) for (source, target), keys in moves.items()))


def wait_for_job_submission(cluster: Any) -> None:
    """Wait until a dask-jobqueue cluster has submitted its jobs, and raise the queue's error if it rejected one."""

    async def wait_for_jobs() -> None:
        await cluster
        await asyncio.gather(*cluster.workers.values())

    cluster.sync(wait_for_jobs)


def mark_rejected_jobs_failed(cluster: Any) -> None:
    """Prepare a dask-jobqueue cluster for closing, which asserts that every job is closed or has failed."""
    for job in list(cluster.workers.values()):
        if job.job_id is None:
            job.status = Status.failed
