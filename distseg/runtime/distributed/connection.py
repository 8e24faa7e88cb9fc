"""A run's connection to a Dask cluster: its resources, its validation, and waiting on it without hanging."""

import concurrent.futures
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from distributed import Client, Future, KilledWorker

from distseg.core.errors import InputError, RunError, format_option
from distseg.core.paths import PathLike
from distseg.core.version import VERSION
from distseg.runtime.distributed import compat
from distseg.runtime.distributed.tls_isolation import isolate_tls_errors
from distseg.runtime.planning import OVERHEAD_BYTES, Resources
from distseg.runtime.resources import get_available_memory

POLL_SECONDS = 0.1
WORKER_LIST_MAX_AGE_SECONDS = 1
STRAGGLER_TIMEOUT_SECONDS = 60  # After the first worker, a run waits this long for the other requested ones.
WORKER_MEMORY_FRACTION = 0.6  # Above this fraction of its limit, a Dask worker starts to spill.
MIN_TASKS_PER_THREAD = 2  # A cluster can then double in size and still use all its threads.
SCHEDULER_LOST_MESSAGE = "the Dask scheduler no longer answers; start it, and run the same command again."


@dataclass
class ClusterConnection:
    client: Client
    worker_timeout: float  # The cluster may be without any worker for this many seconds.
    requested_worker_count: int = 1
    replace_workers: Callable[[], object] = lambda: None  # It submits jobs again for the workers that are missing.

    def __post_init__(self) -> None:
        self._uses_tls = self.client.scheduler_info()["address"].startswith(("tls:", "wss:"))
        self._worker_addresses: set[str] = set()
        self._validated_addresses: set[str] = set()
        self._required_paths: dict[bool, dict[str, str]] = {False: {}, True: {}}  # The key is `is_written`.
        self._refresh_time = time.monotonic()
        self._last_worker_seen_time = self._refresh_time

    def call_client[T](self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call one of the client's methods, and raise RunError if the scheduler is gone."""
        if self.client.status != "running":
            raise RunError(SCHEDULER_LOST_MESSAGE)
        try:
            return method(*args, **kwargs)
        except OSError as error:
            raise RunError(SCHEDULER_LOST_MESSAGE) from error

    def cancel_futures(self, futures: Sequence[Future[Any]]) -> None:
        with suppress(RunError):  # A lost scheduler has nothing to cancel.
            self.call_client(self.client.cancel, futures)

    def wait[T](
        self, start_work: Callable[[], Awaitable[T]], poll: Callable[[], object] = lambda: None, cancel: bool = True
    ) -> T:
        """Await ``start_work()`` on the client's event loop, while this thread calls `poll` and monitors the workers.

        With `cancel`, an exception in this thread cancels the work.
        """

        async def run_as_current_client() -> T:
            with self.client.as_current():  # An Actor communicates through the current client.
                return await start_work()

        work = compat.submit_coroutine(self.client, run_as_current_client())
        try:
            while not concurrent.futures.wait([work], POLL_SECONDS).done:
                self.get_worker_addresses()
                poll()
            return work.result()
        except KilledWorker as error:
            raise RunError("one task has killed several workers, probably for memory; give each more.") from error
        except compat.CANCELLATION_ERRORS as error:
            raise RunError("the run's tasks were cancelled, or its scheduler was lost; run it again.") from error
        finally:
            if cancel:
                work.cancel()

    def gather(self, futures: Any, poll: Callable[[], object] = lambda: None) -> Any:
        """Return the result of a future, or those of a list of futures."""
        # Cancelling `Client.gather` would log an error for each future. It ends when the futures are cancelled.
        return self.wait(partial(self.client.gather, futures, asynchronous=True), poll, cancel=False)

    def get_worker_addresses(self, refresh: bool = False) -> set[str]:
        """Return a recent list of the workers, or raise RunError if there has been none for `worker_timeout`."""
        if not refresh and time.monotonic() - self._refresh_time <= WORKER_LIST_MAX_AGE_SECONDS:
            return self._worker_addresses
        if self._worker_addresses:
            self._last_worker_seen_time = time.monotonic()
        self._worker_addresses = set(self.call_client(self.client.nthreads))
        self._refresh_time = time.monotonic()
        if not self._worker_addresses and self._refresh_time - self._last_worker_seen_time > self.worker_timeout:
            raise RunError(
                f"the cluster has had no worker for {self.worker_timeout:g} s; "
                f"check the workers' logs, or increase {format_option('worker_timeout')}."
            )
        if len(self._worker_addresses) < self.requested_worker_count:
            self.replace_workers()
        return self._worker_addresses

    def wait_for_resources(self, memory_limit: int | None) -> Resources:
        """Wait for the workers, validate them, and return their threads and memory, up to `memory_limit` bytes."""
        _validate_version("the scheduler", self.call_client(self.client.run_on_scheduler, _create_version_probe()))
        if self._uses_tls:
            isolate_tls_errors()
            self.call_client(self.client.run_on_scheduler, isolate_tls_errors)
        workers: list[dict[str, Any]] = []
        while not workers:  # The first worker may be lost again at once.
            self._wait_for_workers()
            workers = list(self._get_worker_descriptions().values())
        self.validate_workers()

        worker_count_by_host = Counter(worker["host"] for worker in workers)

        def get_bytes_per_thread(worker: dict[str, Any]) -> float:
            limit = worker["memory_limit"] or get_available_memory() / worker_count_by_host[worker["host"]]
            return float(max(0, limit - OVERHEAD_BYTES) / worker["nthreads"])

        thread_count = sum(worker["nthreads"] for worker in workers)
        usable_bytes = WORKER_MEMORY_FRACTION * min(map(get_bytes_per_thread, workers)) * thread_count
        memory_bytes = OVERHEAD_BYTES + int(usable_bytes)
        requested_thread_count = thread_count * self.requested_worker_count // len(workers)
        return Resources(
            thread_count,
            min(memory_bytes, memory_limit or memory_bytes),
            is_thread_count_fixed=True,
            is_distributed=True,
            min_task_count=max(MIN_TASKS_PER_THREAD * thread_count, requested_thread_count),
        )

    def validate_workers(self) -> dict[str, int]:
        """Check the version and the paths of any new worker, and return the thread count of each running worker."""
        self.get_worker_addresses(refresh=True)
        workers = self._get_worker_descriptions()
        if new_addresses := workers.keys() - self._validated_addresses:
            versions = self._run_on_workers(new_addresses, _create_version_probe())
            for address, version in versions.items():
                _validate_version(f"the worker at {address}", version)
            if self._uses_tls:
                self._run_on_workers(versions.keys(), isolate_tls_errors)
            for is_written, descriptions in self._required_paths.items():
                self._validate_paths(versions.keys(), descriptions, is_written)
            self._validated_addresses |= versions.keys()
        return {
            address: worker["nthreads"]
            for address, worker in workers.items()
            if address in self._validated_addresses and worker["status"] == "running"
        }

    def require_shared_paths(self, descriptions: Mapping[PathLike, str], is_written: bool = False) -> None:
        """Raise InputError unless the workers, now and when they join, see the paths as this process does.

        `descriptions` gives the words by which the error names each path.
        """
        absolute_descriptions = {os.path.abspath(path): description for path, description in descriptions.items()}
        self._validate_paths(self.get_worker_addresses(refresh=True), absolute_descriptions, is_written)
        self._required_paths[is_written] |= absolute_descriptions

    def _wait_for_workers(self) -> None:
        # An adaptive cluster grows only while a task is pending.
        scale_up_future = None if self.get_worker_addresses(refresh=True) else self.client.submit(int, pure=False)
        deadline = None
        while len(addresses := self.get_worker_addresses(refresh=True)) < self.requested_worker_count:
            if addresses and deadline is None:
                deadline = time.monotonic() + min(self.worker_timeout, STRAGGLER_TIMEOUT_SECONDS)
            if deadline is not None and time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
        del scale_up_future

    def _get_worker_descriptions(self) -> dict[str, dict[str, Any]]:
        return dict(self.call_client(self.client.scheduler_info, n_workers=-1)["workers"])

    def _validate_paths(self, addresses: Collection[str], descriptions: dict[str, str], is_written: bool) -> None:
        # URLs are skipped here, and so are temporary directories that have since been removed.
        paths = [path for path in descriptions if os.path.exists(path)]
        if not paths:
            return
        access_mode = os.R_OK | os.W_OK if is_written else os.R_OK
        expected_sizes = _get_accessible_sizes(paths, access_mode)
        for address, sizes in self._run_on_workers(addresses, _get_accessible_sizes, paths, access_mode).items():
            for path, expected_size, size in zip(paths, expected_sizes, sizes, strict=True):
                if size != expected_size:
                    raise InputError(
                        f"the worker at {address} cannot {'write to' if is_written else 'see'} {descriptions[path]}; "
                        "put it on a file system that all the workers share."
                    )

    def _run_on_workers[T](self, addresses: Collection[str], function: Callable[..., T], *args: Any) -> dict[str, T]:
        """Return each worker's result, except those of workers that cannot be reached any more."""
        results = self.call_client(self.client.run, function, *args, workers=list(addresses), on_error="return")
        for address, result in results.items():
            if isinstance(result, Exception) and not isinstance(result, OSError):
                raise InputError(
                    f"the worker at {address} cannot run distseg's functions ({result!r}); give it the same Python."
                )
        return {address: result for address, result in results.items() if not isinstance(result, OSError)}


def _create_version_probe() -> Callable[[], str]:
    """Return a nested function, which is pickled by value and so also runs where distseg differs or is missing."""

    def describe_installation() -> str:
        try:
            return f"distseg {__import__('distseg').__version__}"
        except ImportError:
            return "no distseg"

    return describe_installation


def _validate_version(process_description: str, installation: str) -> None:
    if installation != f"distseg {VERSION}":
        raise InputError(
            f"{process_description} has {installation}, and this is distseg {VERSION}; install the same on both."
        )


def _get_accessible_sizes(paths: list[str], access_mode: int) -> list[int | None]:
    """Return each file's size, 0 for a directory, and None for a path that cannot be accessed."""
    return [os.path.isfile(path) * os.path.getsize(path) if os.access(path, access_mode) else None for path in paths]
