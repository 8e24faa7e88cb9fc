"""Reads and validates a cluster file: YAML with a `type`, and the keyword arguments of that type's Dask class."""

import difflib
import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import yaml

from distseg.core.errors import InputError
from distseg.core.options import ExecutionOptions
from distseg.core.paths import PathLike

type Settings = dict[str, Any]

# The keys are listed, and not derived from Dask's signatures, so that none by which Dask imports code is accepted.
_SERVER_KEYS = "host port protocol interface dashboard dashboard_address http_prefix contact_address"
_WORKER_KEYS = "memory_limit local_directory death_timeout resources lifetime lifetime_stagger lifetime_restart"
_JOB_KEYS = """n_workers cores memory processes nanny queue account walltime interface protocol security name job_name
    shared_temp_directory scheduler_options death_timeout local_directory log_directory worker_extra_args
    job_extra_directives job_directives_skip job_script_prologue shebang python config_name"""
KEYS_BY_CLUSTER_TYPE = {
    "local": f"""n_workers threads_per_worker processes host interface scheduler_port dashboard_address
        worker_dashboard_address protocol security name {_WORKER_KEYS}""",
    "slurm": f"{_JOB_KEYS} job_cpu job_mem",
    "pbs": f"{_JOB_KEYS} resource_spec",
    "ssh": "hosts connect_options worker_options scheduler_options remote_python security shared_temp_directory",
    "scheduler": "address scheduler_file timeout security direct_to_workers",
}
KEYS_BY_SECTION = {
    "scheduler_options": f"{_SERVER_KEYS} scheduler_file allowed_failures worker_ttl idle_timeout",
    "worker_options": f"{_SERVER_KEYS} {_WORKER_KEYS} n_workers nthreads worker_port",
    "connect_options": "username password port client_keys passphrase known_hosts connect_timeout tunnel",
    "security": """require_encryption tls_ca_file tls_ciphers tls_min_version tls_max_version tls_client_cert
        tls_client_key tls_scheduler_cert tls_scheduler_key tls_worker_cert tls_worker_key""",
}
IMPORTING_KEY_PATTERN = re.compile(r"preload.*|worker_(class|command)|.*_cls|plugins|.*services|extensions")
IMPORTING_VALUE_PATTERN = re.compile(r"--preload|--worker-class|DASK_\w*PRELOAD", re.IGNORECASE)


class ClusterFile(NamedTuple):
    name: str
    type: str
    settings: Settings
    worker_timeout: float | None


class _ClusterFileLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject a duplicate key, which PyYAML would silently overwrite."""
        keys = [_normalize_key(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise yaml.MarkedYAMLError(problem=f"{max(keys, key=keys.count)} is given twice")
        return super().construct_mapping(node, deep)

    def construct_decimal_integer(self, node: yaml.ScalarNode) -> int | str:
        """Keep as text the walltime 1:30:00 and the account 0123, which YAML 1.1 reads as 5400 and 83."""
        return str(node.value) if re.search(r":|^0\d", node.value) else self.construct_yaml_int(node)


_ClusterFileLoader.add_constructor("tag:yaml.org,2002:int", _ClusterFileLoader.construct_decimal_integer)


def read_cluster_file(path: PathLike) -> ClusterFile:
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            document = yaml.load(file, _ClusterFileLoader)
    except OSError as error:
        raise InputError(f"the cluster file {name} cannot be read ({error.strerror}); check the path.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML ({' '.join(str(error).split())}); correct it.") from error
    if not isinstance(document, dict):
        raise InputError(f"{name} contains no keys; write lines such as `type: local` and `n_workers: 4`.")
    cluster_type = str(document.get("type", "")).lower()
    if cluster_type not in KEYS_BY_CLUSTER_TYPE:
        problem = f"the unknown type {_format_unknown(cluster_type, KEYS_BY_CLUSTER_TYPE)}"
        raise InputError(
            f"{name} has {problem if cluster_type else 'no `type`'}; choose one of {', '.join(KEYS_BY_CLUSTER_TYPE)}."
        )
    settings = _parse_settings(name, document, f"{KEYS_BY_CLUSTER_TYPE[cluster_type]} type worker_timeout".split())
    del settings["type"]
    worker_timeout = ExecutionOptions(worker_timeout=settings.pop("worker_timeout", None)).worker_timeout
    return ClusterFile(name, cluster_type, settings, worker_timeout)


def _parse_settings(file_name: str, mapping: dict[Any, Any], allowed_keys: Collection[str]) -> Settings:
    settings = {_normalize_key(key): value for key, value in mapping.items()}
    for key, value in settings.items():
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        if IMPORTING_KEY_PATTERN.fullmatch(key) or IMPORTING_VALUE_PATTERN.search(text):
            raise InputError(f"{file_name} names code for Dask to import, under {key}; remove it.")
        if key not in allowed_keys:
            raise InputError(
                f"{file_name} has the unknown key {_format_unknown(key, allowed_keys)}; correct or remove it."
            )
        if key in KEYS_BY_SECTION:
            settings[key] = _parse_section(file_name, key, value)
    # An empty value selects the default, except that asyncssh reads `known_hosts=None` as "do not check".
    return {key: value for key, value in settings.items() if value is not None or key == "known_hosts"}


def _parse_section(file_name: str, key: str, value: object) -> object:
    allowed_keys = KEYS_BY_SECTION[key].split()
    if isinstance(value, dict):
        return _parse_settings(file_name, value, allowed_keys)
    if key == "connect_options" and isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [_parse_settings(file_name, host_options, allowed_keys) for host_options in value]
    if value is None or (key == "security" and isinstance(value, bool)):
        return value
    raise InputError(f"{file_name} gives {key} a scalar or a list instead of a mapping; indent its keys below it.")


def _normalize_key(key: object) -> str:
    return str(key).replace("-", "_")


def _format_unknown(word: str, known_words: Collection[str]) -> str:
    return f"{word!r} (the nearest is {difflib.get_close_matches(word, known_words, 1, cutoff=0)[0]!r})"
