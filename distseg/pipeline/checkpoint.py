"""What a stopped run leaves for the next run with the same output.

Each entry is saved with a key, the fingerprint of all that it depends on, and is loaded only for that key.
"""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

lazy import dask

from distseg.core.errors import InputError
from distseg.core.fingerprints import compute_fingerprint
from distseg.core.options import FilterOptions, InputOptions, Options
from distseg.core.paths import OutputPath, PathLike, S3Path, is_url, list_source_paths, make_absolute_path, redact_url
from distseg.core.raster import Raster
from distseg.core.state_codec import decode_state, encode_state
from distseg.core.version import VERSION
from distseg.io.file_state import HIDDEN_PREFIX, fingerprint_status, list_storage_locations
from distseg.io.workspace import Workspace
from distseg.models.fitted_model import FittedModel
from distseg.models.serialization import parse_model, serialize_model
from distseg.scan.lazy_raster import LazyRaster, PassCheckpoint

logger = logging.getLogger("distseg")


@dataclass
class CheckpointStore:
    """The checkpoint of one run. A run without an output keeps none."""

    output: OutputPath | None
    work_dir: PathLike | None
    options_key: str
    input_key: str | None  # The fingerprint of the options and the input's files, if every change shows in those.
    notes: tuple[str, ...] = ()  # What was resumed.

    @classmethod
    def from_run(cls, output: OutputPath | None, image: Any, raster: Raster, options: Options) -> Self:
        options_key = compute_fingerprint(VERSION, options.clustering, options.features)
        files = _fingerprint_files(image, options.input, raster) if output else None
        input_key = compute_fingerprint(options_key, options.input, files) if files else None
        return cls(output, options.execution.work_dir, options_key, input_key)

    @property
    def source_key(self) -> str | None:
        """The key of the saved points. With an output in S3, the workers may share no directory to save them in."""
        return None if isinstance(self.output, S3Path) and not self.work_dir else self.input_key

    def load_entry(self, name: str, key: str | None) -> Any:
        """Return the content that was saved with `key`, or None."""
        if not (self.output and key):
            return None
        try:
            saved_key, content = decode_state(self._get_entry_path(name).read_bytes())
        except OSError, ValueError, TypeError:  # A power failure can leave the name without the content.
            return None
        return content if saved_key == key else None

    def save_entry(self, name: str, key: str | None, content: Any) -> None:
        """Save `content`, which `encode_state` must accept."""
        if self.output and key:
            temporary_path = self._workspace.create_checkpoint_directory() / "entry.partial"
            temporary_path.write_bytes(encode_state([key, content]))
            temporary_path.replace(self._get_entry_path(name))

    def report_resumption(self, progress: str) -> None:
        self.notes += (f"Resumed from a checkpoint: {progress}.",)
        logger.warning(self.notes[-1])

    def load_model(self) -> FittedModel | None:
        if not (text := self.load_entry("model", self.input_key)):
            return None
        self.report_resumption("the fit is done")
        return parse_model(json.loads(text))

    def save_model(self, model: FittedModel) -> None:
        if self.input_key:
            self.save_entry("model", self.input_key, serialize_model(model))

    def make_resumable(self, labels: LazyRaster, model: FittedModel, k: int, filters: FilterOptions) -> LazyRaster:
        """Return labels whose writers keep their finished chunks for a later run."""
        if not self.input_key:
            return labels
        key = compute_fingerprint(self.input_key, serialize_model(model), k, filters)
        return replace(labels, checkpoint=PassCheckpoint(key, self.report_resumption))

    @contextmanager
    def guard_fit(self) -> Iterator[None]:
        """Remove the points after the fit, unless it is interrupted and an entry refers to them."""
        is_first_run = bool(self.output) and not self._workspace.checkpoint_directory.exists()
        try:
            yield
        except BaseException as error:
            # An earlier run's work survives an InputError, which a transient read error can cause.
            if is_first_run and isinstance(error, InputError):
                self._workspace.remove_checkpoint()
            if not self.load_entry("points", self.source_key):
                self.remove_points()
            raise
        self.remove_points()

    @contextmanager
    def create_spill_directory(self) -> Iterator[Path]:
        """Yield a new directory for points, since the workers of a killed run may still write to theirs.

        By default it is beside the output: the system's temporary directory may be in memory, or local to one node.
        """
        if self.output:
            self.remove_points()
            work_directory = self._workspace.create_work_directory(Path(self.work_dir) if self.work_dir else None)
            yield Path(tempfile.mkdtemp(dir=work_directory))
            return
        parent = self.work_dir or dask.config.get("temporary-directory", None)
        with tempfile.TemporaryDirectory(prefix=HIDDEN_PREFIX, dir=parent, ignore_cleanup_errors=True) as directory:
            yield Path(directory).absolute()

    def remove_points(self) -> None:
        if self.output:
            self._get_entry_path("points").unlink(missing_ok=True)
            self._workspace.remove_work_directory()

    @property
    def _workspace(self) -> Workspace:
        assert self.output
        return Workspace.from_target(self.output)

    def _get_entry_path(self, name: str) -> Path:
        return self._workspace.checkpoint_directory / f"{name}.entry"


def _fingerprint_files(image: Any, options: InputOptions, raster: Raster) -> str | None:
    """Return None if an input is an array, or a remote file without a validator."""
    sources = [list_source_paths(source) for source in (image, *options.mask_sources.values())]
    if not all(sources):
        return None
    paths = [path for source in sources for path in source]
    # A directory of bands may receive the outputs, so only the files that are read count.
    locations = list_storage_locations([*(path for path in paths if not os.path.isdir(path)), *raster.files])
    if not locations or not all(is_url(location) or os.path.exists(location) for location in locations):
        return None
    status = fingerprint_status(locations)
    # Two members of one archive have the same location.
    return status and compute_fingerprint(status, [redact_url(make_absolute_path(path)) for path in paths])
