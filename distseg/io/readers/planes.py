"""Stacks files, products or arrays as the slices of a volume or the dates of a time series."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from distseg.core.errors import InputError, format_option
from distseg.core.options import InputOptions
from distseg.core.paths import list_source_paths
from distseg.core.raster import STACK_AXES, PixelData, Raster, RasterReader
from distseg.core.windows import Shape, Window, get_window_shape
from distseg.io.readers.adapters import PixelTransform, TransformedReader
from distseg.io.readers.base import Layer, ProcessLocal, SourceDataset
from distseg.io.readers.drivers.band_files import (
    SUFFIXES,
    DirectoryDriver,
    FileListDriver,
    list_directory,
    order_listed_paths,
)
from distseg.io.readers.grids import find_footprint
from distseg.io.readers.mosaic import (
    align_scene,
    create_loader_cache,
    create_output_grid,
    find_common_bands,
    format_scene_notes,
    validate_same_bands,
)
from distseg.io.readers.registry import select_driver

MAX_OPEN_FILE_COUNT = 128  # With more files than this, only the most recently read scenes stay open.
# A date such as 20230501 or 2023-05-01, with any time of day such as T103021.
DATE_PATTERN = re.compile(r"(?<!\d)((?:19|20)\d\d)([-_.]?)(\d\d)\2(\d\d)(?:T(\d\d):?(\d\d):?(\d\d))?(?!\d)")


class _PlaneStackReader(RasterReader):
    """Reads the scene i at the index i along `axis`."""

    def __init__(self, scenes: Sequence[Raster], axis: int, dtype: np.dtype[Any], is_scaled: bool) -> None:
        self._axis = axis
        self._dtype = dtype
        self._units = [(scene.scale, scene.offset) for scene in scenes] if is_scaled else None
        is_large = sum(len(scene.files) for scene in scenes) > MAX_OPEN_FILE_COUNT
        self._loaders = ProcessLocal(partial(create_loader_cache, scenes, is_large))
        parts = [scene.reader.capabilities for scene in scenes]
        block_shape = parts[0].storage_block_shape
        # A task reads its scenes itself, even if they are arrays.
        self.capabilities = replace(
            parts[0].combine_with(parts[1:]),
            storage_block_shape=_insert_item(block_shape, axis, 1),
            storage_block_bytes=max(part.storage_block_bytes for part in parts),
            is_streaming=True,
        )

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        shape = get_window_shape(window)
        scene_window = _remove_item(window, self._axis)
        values = np.empty((*shape, len(band_indices)), self._dtype)
        valid = None
        for offset, index in enumerate(range(window[self._axis].start, window[self._axis].stop)):
            chunk = self._loaders.get_value()(index).load_chunk(scene_window)
            pixels = chunk.values * self._units[index][0] + self._units[index][1] if self._units else chunk.values
            destination: tuple[Any, ...] = (*[slice(None)] * self._axis, offset)
            values[destination] = (
                pixels if band_indices == tuple(range(pixels.shape[-1])) else pixels[..., band_indices]
            )
            if chunk.valid is not None:
                valid = np.ones(shape, bool) if valid is None else valid
                valid[destination] = chunk.valid
        return values, valid


def list_planes(source: Any) -> list[Any]:
    """Return the slices or dates that `source` consists of, or an empty list if it is one image."""
    paths = list_source_paths(source)
    if not paths:
        return list(source) if isinstance(source, list | tuple) else []
    driver = select_driver(paths if len(paths) > 1 else paths[0])
    if isinstance(driver, FileListDriver):
        return order_listed_paths(paths)
    if not isinstance(driver, DirectoryDriver):
        return []
    entries = list_directory(paths[0])
    images = [path for path in entries if path.is_file() and path.suffix.lower() in SUFFIXES]
    products = [path for path in entries if path.is_dir() or path.suffix.lower() in (".json", ".zip", ".tar")]
    products = [path for path in products if not path.name.endswith(".model.json")]
    if not (images or products):
        raise InputError(f"{paths[0]} holds no raster; name the files, or the directory that they are in.")
    return list(map(os.fspath, images or products))


def stack_scenes(scenes: Sequence[Raster], options: InputOptions) -> Raster:
    """Return `scenes` along the axis that the option `stack` names, on the grid of the first. Dates are sorted."""
    role = options.stack
    assert role
    times = _find_times(scenes) if role == "t" else []
    if times:
        scenes = [scene for _, scene in sorted(zip(times, scenes, strict=True), key=lambda pair: pair[0])]
    first = scenes[0]
    name = f"the stack of {first.name} and {len(scenes) - 1:,} more"
    grid = create_output_grid([first], options) if options.crs or options.resolution else first
    aligned_scenes = [_align_plane(scene, first, grid, role) for scene in scenes]
    stack_axes = tuple(axis for axis in STACK_AXES if axis in (role, *first.stack_axes))
    axis = stack_axes.index(role)
    bands, is_scaled = find_common_bands(scenes)
    resampled_count = sum(is_resampled for _, is_resampled in aligned_scenes)
    return replace(
        grid,
        name=name,
        shape=_insert_item(grid.shape, axis, len(scenes)),
        bands=bands,
        reader=_PlaneStackReader([scene for scene, _ in aligned_scenes], axis, bands[0].dtype, is_scaled),
        georeference=replace(grid.georeference, times=tuple(sorted(times))) if times else grid.georeference,
        is_masked=any(scene.declares_nodata or scene.fill_values for scene, _ in aligned_scenes),
        fill_values=(),
        sentinel_values=first.sentinel_values if len({scene.sentinel_values for scene in scenes}) == 1 else (),
        notes=format_scene_notes(name, scenes, resampled_count),
        files=tuple(file for scene in scenes for file in scene.files),
        stack_axes=stack_axes,
        dim_names=(),
        coords=None,
    )


def convert_bands_to_planes(dataset: SourceDataset, role: str) -> SourceDataset:
    """Return one plane whose bands are slices or dates, as in a GeoTIFF, as a stack of one band."""
    raster = dataset.layers[0].raster if len(dataset.layers) == 1 and not dataset.masks else None
    if raster is None or raster.stack_axes or len(raster.bands) == 1 or raster.colour_band_indices:
        raise InputError(
            f"{dataset.name} is one image, and has no unnamed axis that {format_option('stack', role)} could name; "
            "give several inputs or their directory, or omit the option."
        )
    if len({(band.scale, band.offset, str(band.nodata)) for band in raster.bands}) > 1:
        raise InputError(
            f"the bands of {raster.name} differ in scale, offset or nodata, so {format_option('stack', role)} cannot "
            "take them for the planes of one band; give a file for each plane."
        )
    times = _parse_dates([band.name or "" for band in raster.bands]) if role == "t" else []
    stack = replace(
        raster,
        shape=(len(raster.bands), *raster.shape),
        bands=(replace(raster.bands[0], index=0, name=None, colour=None, common_name=None, dtype=raster.dtype),),
        reader=TransformedReader(raster.reader, _BandsAsPlanes(raster.shape, raster.band_indices)),
        georeference=replace(raster.georeference, times=tuple(times)),
        stack_axes=(role,),
        dim_names=(),
        coords=None,
    )
    return replace(dataset, layers=(Layer(stack),))


def select_plane(raster: Raster, role: str, index: int) -> Raster:
    """Return `raster` at one index along its axis `role`, without that axis."""
    length = raster.stack_lengths[role]
    if not 0 <= index < length:
        raise InputError(f"{role}={index} is outside {raster.name}; select from 0 to {length - 1}.")
    axis = raster.stack_axes.index(role)
    indexers = {raster.dims[axis]: index}
    georeference = raster.georeference
    return replace(
        raster,
        shape=_remove_item(raster.shape, axis),
        reader=TransformedReader(raster.reader, _PlaneSelection(raster.shape, axis, index)),
        georeference=georeference.remove_slices(index) if role == "z" else georeference.remove_times(),
        stack_axes=_remove_item(raster.stack_axes, axis),
        dim_names=_remove_item(raster.dim_names, axis),
        coords=raster.coords
        and {key: item.isel(indexers, missing_dims="ignore") for key, item in raster.coords.items()},
    )


def _remove_item[T](items: tuple[T, ...], index: int) -> tuple[T, ...]:
    return items[:index] + items[index + 1 :]


def _insert_item[T](items: tuple[T, ...], index: int, item: T) -> tuple[T, ...]:
    return *items[:index], item, *items[index:]


class _PlaneSelection(PixelTransform):
    def __init__(self, source_shape: Shape, axis: int, index: int) -> None:
        self.source_shape = source_shape
        self._axis = axis
        self._index = index

    def get_source_window(self, window: Window) -> Window:
        return _insert_item(window, self._axis, slice(self._index, self._index + 1))

    def get_storage_block_shape(self, source_block_shape: Shape) -> Shape:
        return _remove_item(source_block_shape, self._axis)

    def get_source_chunk_shape(self, chunk_shape: Shape) -> Shape:
        return _insert_item(chunk_shape, self._axis, 1)

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        values, mask = pixels
        return values.squeeze(self._axis), None if mask is None else mask.squeeze(self._axis)


class _BandsAsPlanes(PixelTransform):
    def __init__(self, source_shape: Shape, band_indices: tuple[int, ...]) -> None:
        self.source_shape = source_shape
        self._band_indices = band_indices

    def get_source_window(self, window: Window) -> Window:
        return window[1:]

    def get_source_bands(self, band_indices: tuple[int, ...]) -> tuple[int, ...]:
        return self._band_indices

    def get_storage_block_shape(self, source_block_shape: Shape) -> Shape:
        return len(self._band_indices), *source_block_shape

    def get_source_chunk_shape(self, chunk_shape: Shape) -> Shape:
        return chunk_shape[1:]

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        values, mask = pixels
        planes = np.moveaxis(values, -1, 0)[window[0], ..., None]
        return planes, None if mask is None else np.broadcast_to(mask, planes.shape[:-1])


def _align_plane(scene: Raster, first: Raster, grid: Raster, role: str) -> tuple[Raster, bool]:
    """Return `scene` on `grid`, and whether it is resampled."""
    if role in scene.stack_axes:
        raise InputError(
            f"{scene.name} already has the axis {role}, so {format_option('stack', role)} cannot add it; stack along "
            f"the other axis, or take one plane of each input with {format_option('select', f'{role}=0')}."
        )
    validate_same_bands(scene, first)
    if not (scene.georeference.transform and grid.georeference.transform):
        if scene.shape != grid.shape:
            raise InputError(
                f"{scene.name} has the shape {scene.shape}, but {first.name} has {first.shape}; all the planes of "
                f"{format_option('stack', role)} need one shape, so list only those."
            )
        return scene, False
    if not find_footprint(scene, grid):
        raise InputError(
            f"{scene.name} does not overlap {first.name}, so they are not planes of one area; to join adjacent "
            f"scenes, set {format_option('mosaic', True)} instead of {format_option('stack')}."
        )
    reader, is_resampled = align_scene(scene, grid, can_shift=False)
    is_masked = scene.is_masked or reader is not scene.reader
    return replace(scene, shape=grid.shape, reader=reader, is_masked=is_masked), is_resampled


def _find_times(scenes: Sequence[Raster]) -> list[datetime]:
    """Return the date of every scene, from its product's metadata or else from its path, or else no dates."""
    times = [scene.product.acquired for scene in scenes if scene.product and scene.product.acquired]
    if len(times) == len(scenes):
        return [time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time for time in times]
    # The date in a common directory is not that of any scene.
    paths = [scene.name.split("/") for scene in scenes]
    common_count = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
    return _parse_dates(["/".join(path[common_count:]) for path in paths])


def _parse_dates(names: Sequence[str]) -> list[datetime]:
    """Return the first date in each name, or no dates unless every name has one and no two are equal."""
    matches = filter(None, map(DATE_PATTERN.search, names))
    try:
        times = [datetime.fromisoformat("{0}{2}{3}T{4}{5}{6}".format(*match.groups("00"))) for match in matches]
    except ValueError:  # The digits are a serial number.
        return []
    return times if len(set(times)) == len(names) else []
