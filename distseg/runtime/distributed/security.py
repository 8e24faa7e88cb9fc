"""Access control for the clusters that distseg starts. Whoever can connect to a Dask port can run code there."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from distributed import Security

from distseg.core.errors import InputError
from distseg.core.paths import PathLike
from distseg.runtime.distributed.config import Settings

LOOPBACK = "127.0.0.1"
HTTP_ADDRESS = f"{LOOPBACK}:0"  # Dask's default is every interface.
TLS_FILE_KEYS = (
    "tls_ca_file",
    *(f"tls_{role}_{part}" for role in ("client", "scheduler", "worker") for part in ("cert", "key")),
)


def create_security(setting: Settings | bool, key_parent: PathLike | None, stack: ExitStack) -> Security | None:
    """Return the TLS configuration for the `security` value of a cluster file.

    True creates a key for this run, in a private directory under `key_parent` that lasts as long as `stack`.
    """
    if setting is not True:
        return load_security(setting)
    generated = Security.temporary()
    parent = key_parent and os.path.abspath(os.path.expanduser(os.path.expandvars(key_parent)))
    key_path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".distseg-", dir=parent)), "key.pem")
    key_path.touch(0o600)
    key_path.write_text(generated.tls_ca_file + generated.tls_worker_key, "ascii")
    return Security(require_encryption=True, **dict.fromkeys(TLS_FILE_KEYS, os.fspath(key_path)))


def load_security(setting: Settings | bool | None) -> Security | None:
    """Return the TLS configuration of a `security` section that names the user's own files."""
    if not isinstance(setting, dict):
        return None
    paths = {key: os.path.abspath(os.path.expanduser(str(setting[key]))) for key in TLS_FILE_KEYS if key in setting}
    for key, path in paths.items():
        if not os.access(path, os.R_OK):
            raise InputError(f"the {key} {path} cannot be read; check the path.")
    return Security(**{"require_encryption": True, **setting, **paths})


def is_dashboard_requested(server_options: Settings) -> bool:
    return bool(server_options.get("dashboard", "dashboard_address" in server_options))


def restrict_http_server(server_options: Settings) -> Settings:
    """Return the options of a scheduler or worker with HTTP on loopback, and no dashboard unless they ask for one."""
    return {"dashboard_address": HTTP_ADDRESS, "dashboard": is_dashboard_requested(server_options), **server_options}


def get_http_route_config(scheduler_options: Settings, worker_options: Settings) -> Settings:
    """Return Dask configuration that removes all HTTP routes from the servers without a dashboard.

    Dask always starts an HTTP server, without authentication, whose default routes show logs, tasks and call stacks.
    """
    options_by_role = {"scheduler": scheduler_options, "worker": worker_options}
    roles = [role for role, options in options_by_role.items() if not is_dashboard_requested(options)]
    return {f"distributed.{role}.http.routes": [] for role in roles}
