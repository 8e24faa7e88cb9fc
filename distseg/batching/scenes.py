"""The scenes of a batch, and the names of their outputs."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from distseg.batching.provenance import has_record
from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.core.paths import PathLike, get_file_name, is_url, make_absolute_path, redact_url
from distseg.io.destinations.base import SIDECAR_SUFFIXES
from distseg.io.readers.planes import list_planes
from distseg.io.readers.plates import list_plate_fields
from distseg.io.readers.registry import open_dataset
from distseg.io.writers.registry import get_model_path, replace_suffix
from distseg.pipeline.outputs import OUTPUT_PRODUCTS

logger = logging.getLogger("distseg")

# GDAL reads these files with the raster whose name, or whose stem, they extend.
INPUT_SIDECAR_SUFFIXES = (
    *SIDECAR_SUFFIXES,
    *(".aux", ".hdr", ".prj", ".rpb", ".imd", ".tab", ".rrd", "_rpc.txt"),
    *(".wld", ".tfw", ".tifw", ".pgw", ".pngw", ".jgw", ".jpgw", ".j2w"),
)
# Checksums, signatures, documents, styles and the files of file browsers.
NON_RASTER_NAME = re.compile(
    r"(\.(md5|sha\d*|sig|crc|cksum|md|rst|log|html?|ya?ml|toml|jsonl|geojson|qml|sld|dbf|cpg|ds_store)"
    r"|(md5|sha\d+|check)sums?|^(readme|licen[cs]e|manifest|thumbs\.db|desktop\.ini))$"
)
# Such a file can be a product or a text grid, but beside another raster it is taken for that raster's description.
METADATA_SUFFIXES = (".json", ".xml", ".txt", ".csv", ".pdf")


class Outcome(NamedTuple):
    """What became of one scene of a batch.

    Attributes
    ----------
    scene, output : str
        The scene as it was given, without credentials, and the path of its labels.
    status : str
        "done", "skipped" or "failed".
    k : int or None
        The number of classes, if the scene was done.
    error : str or None
        The cause of the failure.
    seconds : float
        The time that the scene took.
    notes : tuple of str
        The scene's messages.
    well, field : str or None
        For an image of a plate, its well, such as "B3", and its name in that well.
    """

    scene: str
    output: str
    status: str
    k: int | None = None
    error: str | None = None
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
    well: str | None = None
    field: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes, without `well` and `field` unless the scene is part of a plate."""
        return {key: value for key, value in self._asdict().items() if self.well or key not in ("well", "field")}


@dataclass(frozen=True)
class Scene:
    source: str
    labels_path: Path
    well: str | None = None
    field: str | None = None

    @property
    def identifiers(self) -> dict[str, Any]:
        """The scene's position in its plate, if it has one."""
        return {"well": self.well, "field": self.field} if self.well else {}

    @property
    def is_virtual(self) -> bool:
        """Whether the source is a URL or a member of a container, and so no path of the file system."""
        return is_url(self.source) or self.source.lower().startswith(("/vsi", "netcdf:"))

    @property
    def identity(self) -> str:
        """The name that records hold: the absolute path, or the redacted URL."""
        return redact_url(self.source) if self.is_virtual else os.path.abspath(self.source)

    def get_output_path(self, product_name: str) -> Path:
        if product_name == "labels":
            return self.labels_path
        if product_name == "model":
            return get_model_path(self.labels_path)
        if product_name == "confidence":
            return replace_suffix(self.labels_path, ".confidence{}")
        return replace_suffix(self.labels_path, OUTPUT_PRODUCTS[product_name].suffixes[0])

    def create_outcome(self, status: str, **details: Any) -> Outcome:
        return Outcome(redact_url(self.source), os.fspath(self.labels_path), status, **self.identifiers, **details)

    def make_absolute(self) -> Scene:
        """Return the scene for a worker, which may have another working directory."""
        return replace(self, source=make_absolute_path(self.source), labels_path=self.labels_path.absolute())


class _Image(NamedTuple):
    source: str
    stem: str  # Of the names of its outputs.
    well: str | None = None
    field: str | None = None


def discover_scenes(
    sources: Sequence[PathLike], output_directory: Path, known_outputs: Collection[str], options: InputOptions
) -> list[Scene]:
    """Return the scenes among `sources`. The labels of ``a.jp2``, or of the directory ``a``, are ``a.tif``.

    `known_outputs` are the names of earlier labels in `output_directory` that have no record.
    """
    paths = {make_absolute_path(source): os.fspath(source) for source in sources}
    absolute_paths = _select_rasters(list(paths), output_directory, known_outputs)
    real_paths = set(map(os.path.realpath, absolute_paths))
    scenes: dict[str, Scene] = {}
    for image in (image for path in absolute_paths for image in _list_images(paths[path])):
        labels_path = select_labels_path(image.source, output_directory / image.stem, options)
        scene = Scene(image.source, labels_path, image.well, image.field)
        # Some file systems ignore case.
        if (first := scenes.setdefault(image.stem.casefold(), scene)) is not scene:
            raise InputError(
                f"{redact_url(first.source)} and {redact_url(scene.source)} would both become {scene.labels_path}; "
                "rename one."
            )
        if os.path.realpath(scene.labels_path) in real_paths:
            raise InputError(f"{scene.labels_path} is one of the scenes; choose another directory for the labels.")
    return list(scenes.values())


def _list_images(source: str) -> list[_Image]:
    """Return the image `source`, or if it is a plate or a well, its fields."""
    images = []
    for field_source, plate_name, well, field in list_plate_fields(source):
        stem = "_".join(filter(None, [_remove_inner_suffix(PurePosixPath(plate_name).stem), well, field]))
        images.append(_Image(field_source, stem, well, field))
    name = get_file_name(make_absolute_path(source))
    is_band_directory = os.path.isdir(source) and not name.lower().endswith(".zarr")
    return images or [_Image(source, _remove_inner_suffix(name if is_band_directory else PurePosixPath(name).stem))]


def _remove_inner_suffix(stem: str) -> str:
    return stem.removesuffix(".ome").removesuffix(".nii")


def select_labels_path(source: str, stem: Path, options: InputOptions) -> Path:
    """Return the GeoTIFF `stem`.tif, or `stem`.ome.tif for slices, and for frames that are not georeferenced."""
    plane_path, stack_path = (stem.with_name(stem.name + suffix) for suffix in (".tif", ".ome.tif"))
    existing_paths = [path for path in (plane_path, stack_path) if path.exists()]
    # With these options the scene's axes may differ from those of an earlier run.
    if len(existing_paths) == 1 and not (options.select or options.stack or options.time):
        return existing_paths[0]
    if options.stack == "z":
        return stack_path
    try:
        if options.stack and (planes := list_planes(source)):
            dataset = open_dataset(planes[0], replace(options, stack=None))
        else:
            dataset = open_dataset(source, options)
    except Exception:  # The scene reports its error when it is processed.
        return plane_path
    rasters = [layer.raster for layer in dataset.layers]
    axes = {options.stack, *(axis for raster in rasters for axis in raster.stack_axes)}
    has_frames = "t" in axes and options.time in (None, "keep")
    is_georeferenced = dataset.product or any(raster.georeference.is_georeferenced for raster in rasters)
    return stack_path if "z" in axes or (has_frames and not is_georeferenced) else plane_path


def _select_rasters(paths: list[str], output_directory: Path, known_outputs: Collection[str]) -> list[str]:
    """Remove what a glob matches besides scenes: sidecars, checksums, documents and the batch's own outputs."""
    real_directory = Path(os.path.realpath(output_directory))

    def is_own_output(path: str) -> bool:
        real_path = Path(os.path.realpath(path))
        if real_path.parent == real_directory:
            return has_record(real_path) or real_path.name in known_outputs or real_path.name.endswith(".model.json")
        return real_path == real_directory and len(paths) > 1

    def get_name(path: str) -> str:
        return "" if os.path.isdir(path) else get_file_name(path).lower()

    candidates = [
        path for path in paths if not (get_name(path).endswith(INPUT_SIDECAR_SUFFIXES) or is_own_output(path))
    ]
    rasters = [path for path in candidates if not NON_RASTER_NAME.search(get_name(path))]
    parents = {os.path.dirname(path) for path in rasters if not get_name(path).endswith(METADATA_SUFFIXES)}
    rasters = [
        path
        for path in rasters
        if not (get_name(path).endswith(METADATA_SUFFIXES) and os.path.dirname(path) in parents)
    ]
    if ignored_names := sorted(map(get_file_name, set(candidates) - set(rasters))):
        remainder = f" and {len(ignored_names) - 1:,} more" * (len(ignored_names) > 1)
        logger.warning(f"Ignored as metadata, checksums or documents: {ignored_names[0]}{remainder}.")
    return rasters
