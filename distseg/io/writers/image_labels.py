"""The writer of labels that have the axes, levels and coordinates of the OME-Zarr image that holds them."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from distseg.core.errors import InputError
from distseg.core.paths import OutputPath
from distseg.core.raster import SOFTWARE, PixelData, Raster
from distseg.core.windows import Shape, Window
from distseg.io.destinations.base import PendingOutput
from distseg.io.destinations.image_labels import NGFF_VERSIONS, ParentImage
from distseg.io.readers.adapters import PixelTransform, TransformedReader
from distseg.io.writers.base import RasterWriter
from distseg.io.writers.chunk_files import ChunkFileReader
from distseg.io.writers.zarr import describe_classes, write_chunks
from distseg.scan.context import RunContext, States
from distseg.scan.lazy_raster import LazyRaster


class ImageLabelsWriter(RasterWriter):
    """OME-NGFF requires a level for each of the image's, so labels of a coarse level are also enlarged."""

    def validate_target(self, path: OutputPath, raster: Raster) -> None:
        assert isinstance(path, Path)
        _find_level(ParentImage.from_labels_path(path), raster)

    def write_raster(self, raster: LazyRaster, output: PendingOutput, context: RunContext) -> States:
        assert isinstance(output.destination.target, Path)
        image = ParentImage.from_labels_path(output.destination.target)
        first_level, raster_axes = _find_level(image, raster.source)
        level_count = len(image.level_shapes)
        singleton_axes = tuple(axis for axis in range(len(image.level_shapes[0])) if axis not in raster_axes)
        readers: dict[int, ChunkFileReader] = {}

        def write_level(level: int, labels: LazyRaster) -> States:
            readers[level], states = write_chunks(labels, str(level), "/", output, context, singleton_axes)
            return states

        states = write_level(first_level, raster)
        for level in [*range(first_level + 1, level_count), *range(first_level)]:
            source = readers[max(level - 1, first_level)]
            shape = tuple(image.level_shapes[level][axis] for axis in raster_axes)
            reader = TransformedReader(source, _LevelResampling(source.layout.grid.shape, shape))
            write_level(level, replace(raster.create_level(reader, shape), checkpoint=None))

        attributes = _describe_labels(image, output.path.name, raster)
        group = zarr.create_group(output.path, zarr_format=image.zarr_format, attributes=attributes)
        dims = [axis["name"] for axis in image.multiscale["axes"]] if image.zarr_format == 3 else None
        for written_level in readers.values():
            written_level.layout.write_metadata(group, dims, {}, fill_value=0)
        return states


def _find_level(image: ParentImage, raster: Raster) -> tuple[int, list[int]]:
    """Return the level that has the shape of `raster`, and the indices of the raster's axes among the image's."""
    axis_entries = image.multiscale["axes"]
    axes = [axis for axis, entry in enumerate(axis_entries) if entry.get("type") != "channel" and entry["name"] != "c"]
    for level, shape in enumerate(image.level_shapes):
        raster_axes = [*(axis for axis in axes[:-2] if shape[axis] > 1), *axes[-2:]]
        if tuple(shape[axis] for axis in raster_axes) == raster.shape:
            return level, raster_axes
    names = ", ".join(axis_entries[axis]["name"] for axis in axes)
    raise InputError(
        f"the labels have the shape {raster.shape}, which no level of {image.path} has along {names}; "
        "segment all of one level, or write a separate .ome.zarr."
    )


def _describe_labels(image: ParentImage, name: str, raster: LazyRaster) -> dict[str, Any]:
    version: dict[str, Any] = {"version": NGFF_VERSIONS[2]} if image.zarr_format == 2 else {}
    multiscale = {
        key: image.multiscale[key] for key in ("axes", "coordinateTransformations") if key in image.multiscale
    }
    datasets = [{**dataset, "path": str(level)} for level, dataset in enumerate(image.multiscale["datasets"])]
    metadata: dict[str, Any] = {
        "multiscales": [{**version, **multiscale, "name": name, "datasets": datasets, "type": "nearest"}],
        "image-label": {**version, **describe_classes(raster.legend), "source": {"image": "../../"}},
    }
    return {**image.wrap_metadata(metadata), "software": SOFTWARE}


class _LevelResampling(PixelTransform):
    """Takes the source pixel under the centre of each pixel of another level, along every axis."""

    source_shape: Shape

    def __init__(self, source_shape: Shape, shape: Shape) -> None:
        self.source_shape = source_shape
        self.shape = shape

    def get_source_window(self, window: Window) -> Window:
        return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in self._compute_indices(window))

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        values, _ = pixels
        for axis, indices in enumerate(self._compute_indices(window)):
            values = values.take(indices - indices[0], axis)
        return values, None

    def _compute_indices(self, window: Window) -> list[Any]:
        indices = []
        for span, source_size, size in zip(window, self.source_shape, self.shape, strict=True):
            centres = np.arange(span.start + 0.5, span.stop) * _compute_step(source_size, size)
            indices.append(np.minimum(centres.astype(int), source_size - 1))
        return indices


def _compute_step(source_size: int, size: int) -> float:
    """A pyramid rounds the sizes of its levels, so their ratio only approximates an integer factor."""
    coarse_size, fine_size = sorted([source_size, size])
    factor = round(fine_size / coarse_size)
    is_integer = abs(fine_size / factor - coarse_size) < 1
    return math.pow(factor if is_integer else fine_size / coarse_size, 1 if source_size > size else -1)
