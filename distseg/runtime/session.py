"""Selects where the tasks of a run execute, and determines the resources that it may use there."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

from distseg.core.options import ExecutionOptions
from distseg.core.paths import PathLike, get_output_directory
from distseg.runtime.executor import Executor, ThreadExecutor
from distseg.runtime.planning import OVERHEAD_BYTES, Resources
from distseg.runtime.resources import count_available_cores, get_available_memory, get_resident_memory
lazy from distseg.runtime.distributed.config import read_cluster_file
lazy from distseg.runtime.distributed.connection import ClusterConnection
lazy from distseg.runtime.distributed.deployment import connect_to_active_client, connect_to_scheduler, start_cluster
lazy from distseg.runtime.distributed.executor import DistributedExecutor


class Session:
    """The threads of this process, or a cluster if there is a `connection`."""

    def __init__(self, options: ExecutionOptions, connection: ClusterConnection | None = None) -> None:
        self.connection = connection
        if connection:
            self.resources = connection.wait_for_resources(options.memory_bytes)
        else:
            self.resources = get_local_resources(options)

    def open_executor(self, thread_count: int) -> AbstractContextManager[Executor]:
        """Return an executor for a ``with`` block. A cluster uses all its threads, whatever `thread_count` is."""
        return closing(DistributedExecutor(self.connection)) if self.connection else ThreadExecutor(thread_count)

    def check_readable(self, files: Sequence[PathLike]) -> None:
        """Raise InputError unless every worker can read the local ones of `files`."""
        if self.connection and files:
            self.connection.require_shared_paths({file: f"the input {os.path.abspath(file)}" for file in files})

    def check_writable(self, new_directory: Path, description: str) -> None:
        """Raise InputError unless every worker can write to a directory, which is new so that no local disk has it."""
        if self.connection:
            self.connection.require_shared_paths({new_directory: description}, is_written=True)

    def check_shared(self, directory: PathLike, description: str) -> None:
        """Raise InputError unless the existing `directory` is the same for every worker, and writable."""
        if self.connection:
            with tempfile.TemporaryDirectory(prefix=".distseg-", dir=directory) as new_directory:
                self.check_writable(Path(new_directory), description)


@contextmanager
def open_session(options: ExecutionOptions, output: PathLike | None = None) -> Iterator[Session]:
    """Yield a session on the cluster or scheduler that `options` name, else on the active Client, else on threads."""
    with ExitStack() as stack:
        session = Session(options, _open_connection(options, output, stack))
        if options.work_dir:
            session.check_shared(options.work_dir, f"the work directory {options.work_dir}")
        yield session


def get_local_resources(options: ExecutionOptions) -> Resources:
    # Memory that the calling program already holds is not available to the plan.
    memory_bytes = options.memory_bytes or get_available_memory() - max(0, get_resident_memory() - OVERHEAD_BYTES)
    thread_count = options.workers or count_available_cores()
    return Resources(thread_count, memory_bytes, is_thread_count_fixed=bool(options.workers))


def _open_connection(options: ExecutionOptions, output: PathLike | None, stack: ExitStack) -> ClusterConnection | None:
    if options.cluster is not None:
        shared_directory = Path(options.work_dir or (get_output_directory(output) if output else ""))
        return start_cluster(read_cluster_file(options.cluster), options, shared_directory, stack)
    if options.scheduler is not None:
        return connect_to_scheduler({"address": options.scheduler}, options.get_worker_timeout(), stack)
    if "distributed" in sys.modules:  # Otherwise no Client can exist, and the import would be wasted.
        return connect_to_active_client(options.get_worker_timeout(), stack)
    return None
