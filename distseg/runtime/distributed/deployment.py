"""Connects to a cluster, or starts the one that a file describes, with Dask's own classes and safer defaults."""

import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import dask.config
import distributed
from distributed import Client, Security
lazy import dask_jobqueue

from distseg.core.errors import InputError, RunError
from distseg.core.options import ExecutionOptions
from distseg.runtime.distributed import compat
from distseg.runtime.distributed.config import ClusterFile, Settings
from distseg.runtime.distributed.connection import ClusterConnection
from distseg.runtime.distributed.security import (
    HTTP_ADDRESS,
    LOOPBACK,
    TLS_FILE_KEYS,
    create_security,
    get_http_route_config,
    load_security,
    restrict_http_server,
)
from distseg.runtime.distributed.tls_isolation import isolate_tls_errors
from distseg.runtime.resources import count_available_cores, get_available_memory

CONNECT_TIMEOUT_SECONDS = 10


def connect_to_active_client(worker_timeout: float, stack: ExitStack) -> ClusterConnection | None:
    """Return a connection through the caller's own Client, or through the worker that runs the calling task."""
    try:
        distributed.get_worker()
    except ValueError:
        try:
            return ClusterConnection(Client.current(), worker_timeout)
        except ValueError:
            return None
    # The task leaves the worker's thread pool while it waits, so that even a single thread can run the passes.
    return ClusterConnection(stack.enter_context(distributed.worker_client()), worker_timeout)


def connect_to_scheduler(settings: Settings, worker_timeout: float, stack: ExitStack) -> ClusterConnection:
    """Connect to a scheduler that is already running. `settings` are keyword arguments of `Client`."""
    if not (location := settings.get("address") or settings.get("scheduler_file")):
        raise InputError("a cluster of type scheduler needs an address or a scheduler_file; add one.")
    if not settings.get("address") and not os.path.isfile(location):
        raise InputError(f"the scheduler_file {location} does not exist; start the scheduler first.")
    settings = {"timeout": CONNECT_TIMEOUT_SECONDS, **settings, "security": load_security(settings.get("security"))}
    try:
        return ClusterConnection(stack.enter_context(Client(**settings, set_as_default=False)), worker_timeout)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"no Dask scheduler answers at {location}; check the address and that it runs. If it requires TLS, "
            "name its keys in a cluster file of type scheduler."
        ) from error


def start_cluster(
    file: ClusterFile, options: ExecutionOptions, shared_directory: Path, stack: ExitStack
) -> ClusterConnection:
    """Start a cluster that lasts as long as `stack`. Its workers must be able to read `shared_directory`."""
    worker_timeout = options.get_worker_timeout(file.worker_timeout)
    settings = dict(file.settings)
    if file.type == "scheduler":
        return connect_to_scheduler(settings, worker_timeout, stack)
    isolate_tls_errors()  # The scheduler runs in this process, and workers connect before the session starts.
    try:
        if file.type == "local":
            cluster = stack.enter_context(_create_local_cluster(settings, options, stack))
            return ClusterConnection(_open_client(cluster, stack), worker_timeout, len(cluster.worker_spec))
        key_parent = settings.pop("shared_temp_directory", shared_directory)
        security = create_security(settings.pop("security", True), key_parent, stack)
        if file.type == "ssh":
            cluster = stack.enter_context(_create_ssh_cluster(settings, security, stack))
            worker_count = len(cluster.worker_spec) * settings.get("worker_options", {}).get("n_workers", 1)
            return ClusterConnection(_open_client(cluster, stack, is_direct=False), worker_timeout, worker_count)
        worker_count = settings.pop("n_workers", 1)
        cluster = stack.enter_context(create_job_cluster(file.type, settings, security))
        stack.callback(compat.mark_rejected_jobs_failed, cluster)
        submit_jobs = partial(cluster.scale, worker_count)
        submit_jobs()
        compat.wait_for_job_submission(cluster)
        return ClusterConnection(_open_client(cluster, stack), worker_timeout, worker_count, submit_jobs)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{file.name} needs more packages; install distseg with its [cluster] extra.") from error
    except Exception as error:  # Dask, SSH and each queue's commands raise their own exception types.
        cause = error.__cause__ or error
        error_type = InputError if isinstance(cause, ValueError | TypeError) else RunError
        reason = " ".join(str(cause).split()).rstrip(".")
        remedy = "check the file" + (", and that every host has this version of distseg" if file.type == "ssh" else "")
        raise error_type(f"the cluster of {file.name} did not start ({reason}); {remedy}.") from error


def create_job_cluster(cluster_type: str, settings: Settings, security: Security | None) -> Any:
    """Return a SLURMCluster or a PBSCluster that has not submitted any job."""
    cluster_class = getattr(dask_jobqueue, f"{cluster_type.upper()}Cluster")

    def get_setting(key: str, default: Any) -> Any:
        config_name = settings.get("config_name", cluster_type)
        return settings.get(key, dask.config.get(f"jobqueue.{config_name}.{key}", None) or default)

    scheduler_options = get_setting("scheduler_options", {})
    worker_arguments = ["--no-dashboard", "--dashboard-address", HTTP_ADDRESS, *get_setting("worker_extra_args", [])]
    prologue = ["export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'", *get_setting("job_script_prologue", [])]
    overrides: Settings = {
        "security": security,
        "processes": get_setting("processes", 1),  # Few workers with many threads make the shallowest tree.
        "scheduler_options": restrict_http_server(scheduler_options),
        "worker_extra_args": list(map(str, worker_arguments)),
        "job_script_prologue": prologue,
    }
    with dask.config.set(get_http_route_config(scheduler_options, {})):
        return cluster_class(**settings | overrides)


def _open_client(cluster: Any, stack: ExitStack, is_direct: bool = True) -> Client:
    client: Client = stack.enter_context(Client(cluster, set_as_default=False, direct_to_workers=is_direct))
    return client


def _create_local_cluster(settings: Settings, options: ExecutionOptions, stack: ExitStack) -> Any:
    if not dask.config.get("temporary-directory", None):  # Dask would not remove its default scratch directory.
        scratch_directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        stack.enter_context(dask.config.set(temporary_directory=scratch_directory))
    # The nanny would make the allocator return freed memory at once, and a sweep would then pay for page faults.
    stack.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}))
    scheduler_options = _pop_dashboard_options(settings, "dashboard_address")
    worker_options = _pop_dashboard_options(settings, "worker_dashboard_address")
    stack.enter_context(dask.config.set(get_http_route_config(scheduler_options, worker_options)))

    has_processes = settings.get("processes", True)
    worker_class = distributed.Nanny if has_processes else distributed.Worker
    core_count = count_available_cores()
    worker_count = settings.get("n_workers") or max(1, core_count // settings.get("threads_per_worker", 1))
    defaults: Settings = {
        "processes": has_processes,
        "n_workers": worker_count,
        "threads_per_worker": max(1, core_count // worker_count),
        "memory_limit": (options.memory_bytes or get_available_memory()) // worker_count,
        "scheduler_kwargs": restrict_http_server(scheduler_options),
        "worker_class": partial(_create_worker, worker_class, restrict_http_server(worker_options)),
    }
    if has_processes:
        defaults["plugins"] = [_IgnoreInterruptsPlugin()]
        if "interface" not in settings:
            defaults["host"] = LOOPBACK
    return distributed.LocalCluster(**defaults | settings | {"security": _create_local_security(settings, stack)})


def _create_local_security(settings: Settings, stack: ExitStack) -> Security | None:
    """Return the TLS configuration of a local cluster, since every user of a machine can connect to loopback."""
    has_sockets = settings.get("processes", True) or settings.get("scheduler_port")
    host_protocol = str(settings.get("host", "")).rpartition("://")[0]
    protocol = str(settings.get("protocol") or host_protocol or ("tls" if has_sockets else "inproc"))
    protocol = protocol.removesuffix("://")
    setting = settings.get("security", protocol != "inproc")
    if setting is True and protocol not in ("tls", "wss", "inproc"):
        raise InputError(
            f"a local cluster with the protocol {protocol} would accept every user of this machine; "
            "remove the protocol to use TLS, or add `security: false`."
        )
    return create_security(setting, None, stack)


def _pop_dashboard_options(settings: Settings, key: str) -> Settings:
    return {"dashboard_address": settings.pop(key)} if key in settings else {}


def _create_worker(worker_class: Callable[..., Any], overrides: Settings, *args: Any, **kwargs: Any) -> Any:
    """Create a worker with `overrides`. LocalCluster itself enables the dashboard of any worker with an address."""
    return worker_class(*args, **kwargs | overrides)


class _IgnoreInterruptsPlugin(distributed.WorkerPlugin):
    """Keeps each worker from printing a traceback on Ctrl-C. The run closes the workers itself."""

    def setup(self, worker: distributed.Worker) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _create_ssh_cluster(settings: Settings, security: Security | None, stack: ExitStack) -> Any:
    tls_options: Settings = {}
    if security:
        # The remote processes receive their options as JSON.
        values = {key: getattr(security, key) for key in (*TLS_FILE_KEYS, "tls_ciphers")}
        tls_options = {"protocol": "tls", "security": {key: value for key, value in values.items() if value}}
    scheduler_options = settings.get("scheduler_options", {})
    worker_options = settings.get("worker_options", {})
    # SSHCluster passes this process's Dask configuration to the remote ones.
    stack.enter_context(dask.config.set(get_http_route_config(scheduler_options, worker_options)))
    # Workers connect before the session can send a function to the remote scheduler.
    preload = {"preload": [isolate_tls_errors.__module__]}
    overrides: Settings = {
        "scheduler_options": tls_options | preload | restrict_http_server(scheduler_options),
        "worker_options": tls_options | restrict_http_server(worker_options),
        "security": security,
    }
    return distributed.SSHCluster(**settings | overrides)
