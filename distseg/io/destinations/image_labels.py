"""An output at IMAGE/labels/NAME, which joins the `labels` group of an OME-Zarr image."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import zarr
from filelock import FileLock

from distseg.core.errors import InputError
from distseg.core.paths import LABELS_GROUP, is_url, is_zarr_node
from distseg.core.windows import Shape
from distseg.io.destinations.base import PendingOutput
from distseg.io.destinations.local import LocalDestination
from distseg.io.errors import UNREADABLE, translate_read_errors
from distseg.io.file_state import HIDDEN_PREFIX
from distseg.io.zarr_access import get_ome_attributes

logger = logging.getLogger("distseg")

NGFF_VERSIONS = {2: "0.4", 3: "0.5"}  # By the version of Zarr.


@dataclass(frozen=True)
class ParentImage:
    """The OME-Zarr image to which labels are added."""

    path: Path
    zarr_format: Literal[2, 3]
    multiscale: dict[str, Any]
    level_shapes: list[Shape]

    @classmethod
    def from_labels_path(cls, labels_path: Path) -> Self:
        path = Path(os.path.normpath(labels_path / ".." / ".."))
        with translate_read_errors(os.fspath(path), UNREADABLE):
            group: Any = zarr.open_group(path, mode="r")
            ome = get_ome_attributes(group)
            multiscale = ome.get("multiscales", [{}])[0]
            version = ome.get("version") or multiscale.get("version", "0.4")
            if "axes" not in multiscale or version != NGFF_VERSIONS[group.metadata.zarr_format]:
                raise InputError(
                    f"{path} is not an image of OME-Zarr 0.4 or 0.5, so {labels_path} cannot be added to it; "
                    "write a separate .ome.zarr."
                )
            level_shapes = [group[level["path"]].shape for level in multiscale["datasets"]]
        return cls(path, group.metadata.zarr_format, multiscale, level_shapes)

    def wrap_metadata(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """Return the group attributes that hold `metadata` in the image's version of OME-NGFF."""
        return {"ome": {"version": NGFF_VERSIONS[3], **metadata}} if self.zarr_format == 3 else metadata


class ImageLabelsDestination(LocalDestination):
    def __init__(self, target: Path) -> None:
        super().__init__(target)
        self._image = ParentImage.from_labels_path(target)
        self._group_path = self._image.path / LABELS_GROUP
        self._read_attributes()  # A damaged group must fail before the fit.

    def overlaps_input(self, location: str) -> bool:
        """The target may be inside an input, since it replaces no part of the image."""
        if is_url(location):
            return False
        source = Path(os.path.realpath(location))
        return not Path(os.path.realpath(self._image.path)).is_relative_to(source) and super().overlaps_input(location)

    def publish_output(self, output: PendingOutput, overwrite: bool) -> None:
        """Publish the labels, and then list them. The lock orders the runs that add other names."""
        self._group_path.mkdir(exist_ok=True)
        super().publish_output(output, overwrite)
        lock_path = self._group_path / f"{HIDDEN_PREFIX}lock"
        with FileLock(lock_path):
            try:
                self._register_name()
            finally:
                with suppress(OSError):
                    lock_path.unlink()  # A process that waits for the file notices that it is gone.

    def _register_name(self) -> None:
        attributes = self._read_attributes()
        metadata = attributes.get("ome", {}) if self._image.zarr_format == 3 else attributes
        names = list(dict.fromkeys([*metadata.get("labels", []), self.target.name]))
        group = zarr.open_group(self._group_path, mode="a", zarr_format=self._image.zarr_format)
        group.update_attributes(self._image.wrap_metadata({**metadata, "labels": names}))
        if zarr.open_group(self._image.path, mode="r").metadata.consolidated_metadata:
            logger.warning(
                f"{self._image.path} has consolidated metadata, which does not describe the new labels; "
                "run zarr.consolidate_metadata on it."
            )

    def _read_attributes(self) -> dict[str, Any]:
        if not is_zarr_node(self._group_path):
            return {}
        with translate_read_errors(os.fspath(self._group_path), UNREADABLE):
            group = zarr.open_group(self._group_path, mode="r", zarr_format=self._image.zarr_format)
            if not isinstance(get_ome_attributes(group).get("labels", []), list):
                raise ValueError("its attribute `labels` is not a list")
            return dict(group.attrs)
