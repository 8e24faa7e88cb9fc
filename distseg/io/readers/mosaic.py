"""Joins scenes lazily on one grid. Where they overlap, the first valid pixel wins."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from distseg.core.bands import NEAR_INFRARED_NAMES
from distseg.core.chunk import ChunkLoader
from distseg.core.errors import InputError, format_option
from distseg.core.options import InputOptions
from distseg.core.raster import Band, PixelData, Raster, RasterReader, find_common_dtype
from distseg.core.windows import Window, get_relative_window, get_window_shape, intersect_windows
from distseg.io.readers.adapters import TransformedReader
from distseg.io.readers.areas import WindowShift
from distseg.io.readers.base import ProcessLocal
from distseg.io.readers.grids import create_common_grid, find_footprint
from distseg.io.readers.resampling import EDGE_TOLERANCE, compute_grid_mapping, resample_reader, warp_reader

MAX_OPEN_SCENE_COUNT = 16  # A product has a dozen files, and the number of open files of a process is limited.


class _MosaicReader(RasterReader):
    """Reads `scenes`, which are on the mosaic's grid, each only inside its footprint."""

    def __init__(self, scenes: Sequence[Raster], footprints: Sequence[Window], dtype: np.dtype[Any], is_scaled: bool):
        self._footprints = footprints
        # (scene, 4): the first and the last row, and the first and the last column.
        self._extents = np.array([[end for span in box[-2:] for end in (span.start, span.stop)] for box in footprints])
        self._dtype = dtype
        self._units = [(scene.scale, scene.offset) for scene in scenes] if is_scaled else None
        self._loaders = ProcessLocal(partial(create_loader_cache, scenes, len(scenes) > MAX_OPEN_SCENE_COUNT))
        parts = [scene.reader.capabilities for scene in scenes]
        # A task reads its scenes itself, even if they are arrays.
        self.capabilities = replace(
            parts[0].combine_with(parts[1:]),
            storage_block_bytes=max(part.storage_block_bytes for part in parts),
            is_streaming=True,
        )

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        shape = get_window_shape(window)
        rows, columns = window[-2:]
        top, bottom, left, right = self._extents.T
        is_overlapping = (top < rows.stop) & (bottom > rows.start) & (left < columns.stop) & (right > columns.start)
        values = np.zeros((*shape, len(band_indices)), self._dtype)
        valid = np.zeros(shape, bool)
        for index in np.flatnonzero(is_overlapping).tolist():
            scene_window = intersect_windows(self._footprints[index], window)
            destination = get_relative_window(scene_window, window)
            is_filled = valid[destination]
            if is_filled.all():
                continue
            chunk = self._loaders.get_value()(index).load_chunk(scene_window)
            pixels = chunk.values * self._units[index][0] + self._units[index][1] if self._units else chunk.values
            pixels = pixels if band_indices == tuple(range(pixels.shape[-1])) else pixels[..., band_indices]
            if scene_window == window and chunk.valid is None and not valid.any():
                return pixels.astype(self._dtype, copy=False), None
            if is_filled.any():
                # Each pixel is one item, since NumPy is slow to broadcast a mask along a short last axis.
                pixel_dtype = np.dtype((np.void, values.strides[-2]))
                source = np.ascontiguousarray(pixels, self._dtype).view(pixel_dtype)[..., 0]
                np.copyto(values.view(pixel_dtype)[..., 0][destination], source, where=~is_filled)
            else:
                values[destination] = pixels
            is_filled |= True if chunk.valid is None else chunk.valid
        return values, None if valid.all() else valid


def join_scenes(scenes: Sequence[Raster], options: InputOptions) -> tuple[Raster, bool]:
    """Return `scenes` on the grid that `crs`, `resolution` and the first one define, and whether any is warped."""
    first = scenes[0]
    grid = create_output_grid(scenes, options)
    plane_shape = grid.shape[-2:]
    name = first.name if len(scenes) == 1 else f"the mosaic of {first.name} and {len(scenes) - 1:,} more"
    grid = replace(grid, name=name)
    is_warped = any(compute_grid_mapping(grid, scene) is None for scene in scenes)
    if len(scenes) == 1:
        reader, is_resampled = align_scene(first, grid, can_shift=False)
        notes = (f"{name}: resampled to {plane_shape[1]:,} x {plane_shape[0]:,} pixels by nearest neighbour.",)
        return replace(grid, reader=reader, is_masked=True, notes=first.notes + notes * is_resampled), is_warped
    aligned_scenes = []
    footprints = []
    resampled_count = 0
    for scene in scenes:
        if footprint := find_footprint(scene, grid):
            reader, is_resampled = align_scene(scene, grid, can_shift=True)
            aligned_scenes.append(replace(scene, shape=grid.shape, reader=reader))
            footprints.append(footprint)
            resampled_count += is_resampled
    bands, is_scaled = find_common_bands(scenes)
    mosaic = replace(
        grid,
        bands=bands,
        reader=_MosaicReader(aligned_scenes, footprints, bands[0].dtype, is_scaled),
        is_masked=True,
        fill_values=(),
        sentinel_values=(),
        files=tuple(file for scene in scenes for file in scene.files),
        notes=format_scene_notes(name, scenes, resampled_count),
    )
    return mosaic, is_warped


def find_common_bands(scenes: Sequence[Raster]) -> tuple[tuple[Band, ...], bool]:
    """Return bands without nodata that hold the values of all `scenes`, and whether their scales must be applied."""
    first = scenes[0]
    is_scaled = any((scene.scale != first.scale).any() or (scene.offset != first.offset).any() for scene in scenes)
    dtype = find_common_dtype([*{scene.dtype for scene in scenes}] + [np.dtype(np.float32)] * is_scaled)
    units: dict[str, Any] = {"scale": 1.0, "offset": 0.0} if is_scaled else {}
    bands = (replace(band, index=index, dtype=dtype, **units) for index, band in enumerate(first.bands))
    return tuple(band.replace_nodata(None) for band in bands), is_scaled


def create_output_grid(scenes: Sequence[Raster], options: InputOptions) -> Raster:
    """Return the first scene with the shape and the georeference of the grid that holds all `scenes`."""
    first = scenes[0]
    for scene in scenes:
        _validate_scene(scene, first, options)
    plane_shape, plane = create_common_grid(scenes, options.crs, options.resolution)
    georeference = replace(first.georeference, crs=plane.crs, transform=plane.transform, gcps=(), rpcs=None)
    shape = (*first.shape[:-2], *plane_shape)
    return replace(first, shape=shape, georeference=georeference, level_count=1, dim_names=(), coords=None)


def _validate_scene(scene: Raster, first: Raster, options: InputOptions) -> None:
    if not scene.georeference.transform:
        name = next(name for name in ("mosaic", "crs", "resolution") if getattr(options, name))
        raise InputError(
            f"{format_option(name, getattr(options, name))} needs a transform, and {scene.name} has none; "
            "georeference it, for example with gdalwarp."
        )
    if not scene.georeference.crs and (options.crs or first.georeference.crs):
        raise InputError(f"{scene.name} has no CRS, so its position on the output's grid is unknown; assign one.")
    if scene.georeference.crs and not first.georeference.crs:
        _validate_scene(first, scene, options)
    validate_same_bands(scene, first)


def validate_same_bands(scene: Raster, first: Raster) -> None:
    """Raise `InputError` unless two scenes have the same bands, and the same planes along t and z."""
    if len(scene.bands) != len(first.bands) or scene.stack_lengths != first.stack_lengths:
        raise InputError(
            f"{scene.name} has {len(scene.bands)} bands and the shape {scene.shape}, but {first.name} has "
            f"{len(first.bands)} and {first.shape}; select the same bands of both with {format_option('bands')}."
        )
    for band, first_band in zip(scene.bands, first.bands, strict=True):
        names = {band.common_name, first_band.common_name}
        if None not in names and len(names) > 1 and names != set(NEAR_INFRARED_NAMES):
            raise InputError(
                f"{scene.name} has {band.full_name} where {first.name} has {first_band.full_name}; give "
                f"{format_option('bands')} common names, such as red and nir."
            )


def align_scene(scene: Raster, grid: Raster, can_shift: bool) -> tuple[RasterReader, bool]:
    """Return a reader of `scene` on `grid`, and whether it resamples. A shifted one reads only inside the scene."""
    mapping = compute_grid_mapping(grid, scene)
    if mapping is None:
        reader = warp_reader(grid, scene)
        reader.capabilities = replace(reader.capabilities, is_slow_to_decode=True)
        return reader, True
    axes = mapping.rows, mapping.columns
    is_shift = all(
        abs(step - 1) * size + abs(start - round(start)) < 1000 * EDGE_TOLERANCE
        for (step, start), size in zip(axes, grid.shape[-2:], strict=True)
    )
    if is_shift and can_shift:
        offsets = round(mapping.rows.start), round(mapping.columns.start)
        return TransformedReader(scene.reader, WindowShift(scene.shape, offsets)), False
    return resample_reader(grid, scene, mapping), not is_shift


def format_scene_notes(name: str, scenes: Sequence[Raster], resampled_count: int) -> tuple[str, ...]:
    """Return each note that does not repeat that of an earlier scene under another name."""
    notes: dict[str, str] = {}
    for scene in scenes:
        for note in scene.notes:
            notes.setdefault(note.replace(scene.name, ""), note)
    summary = f"{name}: {resampled_count:,} of the scenes are resampled to the output's grid by nearest neighbour."
    return *notes.values(), *[summary] * bool(resampled_count)


def create_loader_cache(scenes: Sequence[Raster], is_large: bool) -> Callable[[int], ChunkLoader]:
    """Of many scenes only copies are read, whose files close when the cache drops them."""

    def create_loader(index: int) -> ChunkLoader:
        scene = scenes[index]
        needs_copy = is_large and scene.reader.capabilities.is_streaming
        return ChunkLoader(copy.deepcopy(scene) if needs_copy else scene)

    return lru_cache(MAX_OPEN_SCENE_COUNT if is_large else None)(create_loader)
