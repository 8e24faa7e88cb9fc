"""Selects the writer of an output by its suffix."""

import os
import re
from pathlib import Path
from typing import overload

from distseg.core.errors import InputError
from distseg.core.paths import OutputPath, PathLike, S3Path, is_image_labels_path, is_zarr_node
from distseg.io.atomic import parse_output_path
from distseg.io.writers.base import RasterWriter
from distseg.io.writers.nifti import NiftiWriter
from distseg.io.writers.tiff import CogWriter, OmeTiffWriter, PngWriter
from distseg.io.writers.zarr import OmeZarrWriter, ZarrWriter
lazy from distseg.io.writers.image_labels import ImageLabelsWriter

RASTER_WRITERS: tuple[RasterWriter, ...] = (
    CogWriter(),
    ZarrWriter(),
    PngWriter(),
    OmeTiffWriter(),
    OmeZarrWriter(),
    NiftiWriter(),
)
_WRITERS_BY_SUFFIX = {suffix: writer for writer in RASTER_WRITERS for suffix in writer.suffixes}
LABEL_SUFFIXES = tuple(_WRITERS_BY_SUFFIX)


def validate_output_path(output: PathLike | OutputPath, suffixes: tuple[str, ...]) -> OutputPath:
    """Return `output` as a local or S3 path that ends with one of `suffixes`."""
    path = parse_output_path(output)
    if is_image_labels_path(path):
        if suffixes != LABEL_SUFFIXES or not re.fullmatch(r"[^\W_][\w-]*", path.name):
            raise InputError(
                f"{output} is in the `labels` group of an OME-Zarr image, which holds only labels whose names "
                "consist of letters, digits, - and _; choose another output."
            )
    elif not path.name.lower().endswith(suffixes):
        raise InputError(
            f"{output} has a suffix that names no format for this output; end it with {' or '.join(suffixes)}."
        )
    return path


def validate_raster_path(output: PathLike) -> OutputPath:
    return validate_output_path(output, LABEL_SUFFIXES)


def select_writer(path: OutputPath) -> RasterWriter:
    return ImageLabelsWriter() if is_image_labels_path(path) else _WRITERS_BY_SUFFIX[_find_suffix(path)]


@overload
def get_model_path(labels_path: Path) -> Path: ...
@overload
def get_model_path(labels_path: OutputPath) -> OutputPath: ...
def get_model_path(labels_path: OutputPath) -> OutputPath:
    """Return labels.model.json for labels.tif, and image.NAME.model.json for image.ome.zarr/labels/NAME."""
    if isinstance(labels_path, Path) and is_image_labels_path(labels_path):
        return _get_image_model_path(labels_path)
    return replace_suffix(labels_path, ".model.json")


def replace_suffix[P: (Path, S3Path, OutputPath)](labels_path: P, suffix: str) -> P:
    """Replace the format's suffix. In `suffix`, {} stands for the present one."""
    stem_length = len(labels_path.name) - len(_find_suffix(labels_path))
    return labels_path.with_name(labels_path.name[:stem_length] + suffix.format(labels_path.name[stem_length:]))


def _find_suffix(path: OutputPath) -> str:
    return max((suffix for suffix in LABEL_SUFFIXES if path.name.lower().endswith(suffix)), key=len, default="")


def _get_image_model_path(labels_path: Path) -> Path:
    """Return a path beside the outermost store, so that the image gains nothing but the labels."""
    store = Path(os.path.abspath(labels_path)).parents[1]
    names = [labels_path.name]
    while is_zarr_node(store.parent):  # The image is a field of a plate, or one of a series.
        names.insert(0, store.name)
        store = store.parent
    path = store.with_name(".".join([re.sub(r"(\.ome)?\.zarr$", "", store.name), *names, "model.json"]))
    return path if labels_path.is_absolute() else Path(os.path.relpath(path))
