"""Several scenes as one raster, one below the other, so that one model can be fitted on them all."""

import copy
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from distseg.core.chunk import read_chunk
from distseg.core.errors import InputError, format_option
from distseg.core.georeference import Georeference
from distseg.core.raster import PixelData, Raster, RasterReader, ReaderCapabilities, find_common_dtype
from distseg.core.windows import (
    Window,
    ceil_divide,
    get_full_window,
    get_relative_window,
    get_window_shape,
    intersect_windows,
)
from distseg.io.readers.base import ProcessLocal
from distseg.io.readers.resampling import format_planes
from distseg.io.readers.source import MAX_PIXEL_COUNT

ROW_ALIGNMENT = 1024  # A taller scene starts at a multiple of this, so that chunks stay aligned with its blocks.
MAX_OPEN_SCENE_COUNT = 32  # The number of open files of a process is limited.


class _CollectionReader(RasterReader):
    def __init__(self, scenes: Sequence[Raster], first_rows: list[int], dtype: np.dtype[Any], is_scaled: bool) -> None:
        self._shapes = [scene.shape for scene in scenes]
        self._first_rows = first_rows
        self._dtype = dtype
        self._is_scaled = is_scaled
        self._scene_cache = ProcessLocal(partial(_create_scene_cache, scenes))
        # A task reads its scenes itself, even if a mask of theirs is an array.
        self.capabilities = ReaderCapabilities(
            max(scenes, key=lambda scene: scene.pixel_count).reader.capabilities.storage_block_shape,
            max(scene.reader.capabilities.storage_block_bytes for scene in scenes),
            is_lazy=any(scene.reader.capabilities.is_lazy for scene in scenes),
        )

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        shape = get_window_shape(window)
        values = np.zeros((*shape, len(band_indices)), self._dtype)
        valid = np.zeros(shape, bool)
        first_index, last_index = (
            bisect_right(self._first_rows, row) - 1 for row in (window[-2].start, window[-2].stop - 1)
        )
        for index in range(first_index, last_index + 1):
            *leading_spans, rows, columns = get_full_window(self._shapes[index])
            first_row = self._first_rows[index]
            scene_window = (*leading_spans, slice(first_row, first_row + rows.stop), columns)
            intersection = intersect_windows(scene_window, window)
            if min(get_window_shape(intersection)) > 0:
                scene = self._scene_cache.get_value()(index)
                chunk = read_chunk(scene, get_relative_window(intersection, scene_window))
                scene_values = chunk.values * scene.scale + scene.offset if self._is_scaled else chunk.values
                is_every_band = band_indices == tuple(range(len(scene.bands)))
                destination = get_relative_window(intersection, window)
                values[destination] = scene_values if is_every_band else scene_values[..., band_indices]
                valid[destination] = True if chunk.valid is None else chunk.valid
        return values, valid


def copy_without_handles(raster: Raster) -> Raster:
    """Return a copy of `raster` that holds no file open."""
    return copy.deepcopy(raster)


def concatenate_scenes(scenes: Sequence[Raster], template: Raster, gap_row_count: int) -> Raster:
    """Return the scenes as one raster with the band names of `template`.

    At least `gap_row_count` invalid rows keep each scene out of the next one's context.
    """
    if other := next((scene for scene in scenes if scene.stack_axes != template.stack_axes), None):
        raise InputError(
            f"{other.name} has {format_planes(other)}, but {template.name} has {format_planes(template)}; fit a model "
            f"on the scenes that have the same axes, and use it with {format_option('apply')}."
        )
    first_rows = []
    height = -gap_row_count
    for scene in scenes:
        alignment = ROW_ALIGNMENT if scene.shape[-2] > ROW_ALIGNMENT else 1
        first_rows.append(ceil_divide(height + gap_row_count, alignment) * alignment)
        height = first_rows[-1] + scene.shape[-2]
    *stack_shape, _, width = map(max, zip(*(scene.shape for scene in scenes), strict=True))
    shape = (*stack_shape, height, width)
    if math.prod(shape) > MAX_PIXEL_COUNT:
        raise InputError(
            f"the scenes span {math.prod(shape):,} pixels; the maximum is {MAX_PIXEL_COUNT:,}. "
            f"Fit a model on some of them, and use it with {format_option('apply')}."
        )
    is_scaled = any(
        (scene.scale != template.scale).any() or (scene.offset != template.offset).any() for scene in scenes
    )
    dtype = np.dtype(np.float64) if is_scaled else find_common_dtype([scene.dtype for scene in scenes])
    units: dict[str, Any] = {"scale": 1.0, "offset": 0.0} if is_scaled else {}
    bands = (replace(band, index=index, dtype=dtype, **units) for index, band in enumerate(template.bands))
    return Raster(
        f"the set of {len(scenes)} scenes",
        shape,
        tuple(band.replace_nodata(None) for band in bands),
        _CollectionReader(scenes, first_rows, dtype, is_scaled),
        # The voxel size determines the depth of a neighbourhood.
        Georeference(microns=template.georeference.microns, z_microns=template.georeference.z_microns),
        is_masked=True,
        stack_axes=template.stack_axes,
        files=tuple(file for scene in scenes for file in scene.files),
        source_band_count=template.source_band_count,
    )


def _create_scene_cache(scenes: Sequence[Raster]) -> Callable[[int], Raster]:
    return lru_cache(MAX_OPEN_SCENE_COUNT)(lambda index: copy_without_handles(scenes[index]))
