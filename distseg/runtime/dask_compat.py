"""Every use of a part of `dask` that is not documented as public. `distributed` has its own such module."""

from collections.abc import Mapping
from typing import Any

from dask._task_spec import convert_legacy_graph
from dask.layers import ArraySliceDep
from dask.typing import Key


def create_window_argument(chunk_lengths: tuple[tuple[int, ...], ...]) -> object:
    """Return an argument of `dask.array.blockwise` that passes each block's window as a tuple of slices.

    It has no task of its own, so Dask fuses all the steps of one window into one task.
    """
    return ArraySliceDep(chunk_lengths)


def rename_tasks(graph: Mapping[Key, Any], token: str) -> tuple[dict[Key, Any], dict[Key, Key]]:
    """Return `graph` with `token` in the key of every task, and the new key of each. A future keeps its key."""
    tasks = convert_legacy_graph(dict(graph))  # This omits the entries of futures, to which tasks still refer.
    new_keys: dict[Key, Any] = {
        key: (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key!s}-{token}" for key in tasks
    }
    return {new_keys[key]: task.substitute(new_keys, key=new_keys[key]) for key, task in tasks.items()}, new_keys
