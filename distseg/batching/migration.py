"""Continues the batch directories of release 0.2.0, whose only record of an output is a line of summary.jsonl.

The fingerprints here are frozen: they must stay those that 0.2.0 computed, whatever options are added.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distseg.batching.provenance import OutputState, Provenance
from distseg.batching.scene_inputs import SceneInputs
from distseg.core.options import Options
from distseg.core.paths import is_url
from distseg.models.fitted_model import FittedModel

# The options of the method, the features and the input, in the order of 0.2.0's fingerprint.
RELEASED_OPTIONS = (
    ("k", "k_min", "k_max", "rule", "sample", "seed", "init", "index", "distance", "centre"),
    ("space", "clip", "standardize", "pca", "context", "spatial"),
    ("bands", "nodata", "mask", "level", "select", "band_axis"),
)
RELEASED_DEFAULTS = {
    **{"k_min": 2, "rule": "auto", "seed": 0, "init": "split", "index": "ray-turi", "distance": "euclidean"},
    **{"centre": "mean", "standardize": False, "level": 0},
}
TIME_TOLERANCE_SECONDS = 2  # A line's time is truncated to seconds, and so are the times of some file systems.


class ReleasedEntry(NamedTuple):
    """The line with which 0.2.0 recorded a finished scene."""

    path: str
    files: str
    options: str
    start_time: float
    end_time: float


def find_released_entries(entries: Iterable[dict[str, Any]]) -> dict[str, ReleasedEntry]:
    """Return, by the name of the labels, the scenes that were last done by 0.2.0. Its lines have no version."""
    last_entries = {Path(entry["output"]).name: entry for entry in entries if entry["status"] == "done"}
    released_entries = {}
    for name, entry in last_entries.items():
        with suppress(ValueError, LookupError, TypeError):
            if "version" not in entry:
                time = datetime.fromisoformat(entry["time"]).timestamp()
                times = time - entry["seconds"] - TIME_TOLERANCE_SECONDS, time + TIME_TOLERANCE_SECONDS
                released_entries[name] = ReleasedEntry(entry["path"], entry["files"], entry["options"], *times)
    return released_entries


def fingerprint_released_options(options: Options, model: FittedModel | None) -> str | None:
    """Return the fingerprint that 0.2.0 gave these options, or None if it lacked one of them.

    `outliers` does not count: the labels of 0.2.0 remain current although its default has changed.
    """
    groups = (options.clustering, options.features, options.input, options.filters, options.zones)
    released_names = {"majority", "outliers", *(name for names in RELEASED_OPTIONS for name in names)}
    if any(group.get_non_default_values().keys() - released_names for group in groups):
        return None
    values = [
        {name: getattr(group, name) for name in names if not _is_released_default(name, getattr(group, name))}
        for group, names in zip(groups, RELEASED_OPTIONS, strict=False)
    ]
    centres = model.get_clustering(options.clustering.k).fitted if model else None
    return _hash_values(*values, options.filters.majority or 0, centres)


def infer_output_state(path: Path, entry: ReleasedEntry, inputs: SceneInputs) -> OutputState | None:
    """Return the state of an existing output, or None if the run of `entry` cannot have written it."""
    modification_time = path.stat().st_mtime
    # 0.2.0 wrote a scene's other outputs after its labels.
    labels_path = inputs.scene.labels_path
    if modification_time < min(entry.start_time, labels_path.stat().st_mtime if labels_path.exists() else np.inf):
        return None
    fingerprint = inputs.fingerprint if _are_inputs_unchanged(entry, inputs) else None
    return OutputState(Provenance(entry.path, fingerprint, entry.options), modification_time > entry.end_time)


def _are_inputs_unchanged(entry: ReleasedEntry, inputs: SceneInputs) -> bool:
    scene = inputs.scene
    is_moved = entry.files and not os.path.exists(entry.path)
    if not (entry.path == scene.identity or is_moved):
        return False
    if entry.files != _fingerprint_released_files(scene.source, os.path.realpath(scene.labels_path.parent)):
        return False
    # 0.2.0 recorded nothing of masks, sidecars and indirect sources, so those must be older than the labels.
    others = (path for path in inputs.locations if not is_url(path) and path != scene.identity)
    return all(os.stat(path).st_mtime <= entry.end_time for path in filter(os.path.exists, others))


def _fingerprint_released_files(source: str, output_directory: str) -> str:
    paths = [source] if os.path.isfile(source) else []
    for directory, directory_names, file_names in os.walk(source):
        directory_names[:] = [
            name for name in directory_names if os.path.realpath(os.path.join(directory, name)) != output_directory
        ]
        paths += [os.path.join(directory, name) for name in file_names]
    statuses = {path: os.stat(path) for path in sorted(paths) if os.path.exists(path)}
    rows = [(os.path.relpath(path, source), status.st_size, status.st_mtime_ns, 0) for path, status in statuses.items()]
    return _hash_values(rows) if rows else ""


def _is_released_default(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str | None) and value == RELEASED_DEFAULTS.get(name)


def _hash_values(*values: Any) -> str:
    def convert_to_json(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if not hasattr(value, "__array__"):
            return repr(value)
        array = np.ascontiguousarray(value)
        return [array.dtype.str, array.shape, hashlib.sha256(array.data).hexdigest()]

    return hashlib.sha256(json.dumps(values, default=convert_to_json).encode()).hexdigest()[:32]
