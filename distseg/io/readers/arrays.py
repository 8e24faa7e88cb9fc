"""The readers of N-dimensional arrays, which several drivers share."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import dask.array as da
lazy from dask.base import is_dask_collection

from distseg.core.georeference import Georeference
from distseg.core.raster import RGB, Band, PixelData, Raster, RasterReader, ReaderCapabilities, intersect_masks
from distseg.core.windows import ChunkGrid, Window
from distseg.io.errors import DAMAGED, translate_read_errors
from distseg.io.readers.axes import Axes
from distseg.runtime.planning import CHUNK_PIXELS
from distseg.scan.graphs import build_from_tasks, map_windows

ALL = slice(None)


def is_dask_array(array: object) -> bool:
    """Return whether `array` is a Dask collection, without importing Dask for one that cannot be."""
    return "dask" in sys.modules and is_dask_collection(array)


class _BandRange(NamedTuple):
    """The consecutive bands to read, and the index that selects the requested ones among them."""

    span: slice
    selection: slice | list[int]

    @classmethod
    def from_indices(cls, band_indices: tuple[int, ...]) -> _BandRange:
        span = slice(min(band_indices), max(band_indices) + 1)
        is_consecutive = band_indices == tuple(range(span.start, span.stop))
        return cls(span, ALL if is_consecutive else [index - span.start for index in band_indices])


class StoredArrayReader(RasterReader):
    """Reads an array in storage, which any process can index. A masked result marks invalid pixels."""

    def __init__(self, name: str, array: Any, axes: Axes) -> None:
        self._name = name
        self._array = array
        self._axes = axes
        chunk_shape = array.chunks
        block_bytes = math.prod(chunk_shape) * array.dtype.itemsize
        self.capabilities = ReaderCapabilities(axes.select_entries(chunk_shape), block_bytes)

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        bands = _BandRange.from_indices(band_indices)
        with translate_read_errors(self._name, DAMAGED):
            piece = np.asanyarray(self._array[self._axes.build_index(window, bands.span)])
        return _select_pixels(bands.selection, window, self._axes.transpose_selection(piece))


class InMemoryArrayReader(RasterReader):
    """Reads an array in this process or in a Dask graph.

    `valid` marks the valid pixels. Its axes are (..., y, x, band), and the last one may have the length 1.
    """

    def __init__(self, array: Any, axes: Axes, valid: Any = None) -> None:
        self._array = array
        self._axes = axes
        self._valid = valid
        block_bytes = 0
        block_shape = (*[1] * len(axes.stack), 1, min(array.shape[axes.x], CHUNK_PIXELS // 16))
        if is_dask_array(array):
            block_bytes = math.prod(array.chunksize) * array.dtype.itemsize
            chunk_shape = axes.select_entries(array.chunksize)
            if math.prod(chunk_shape) <= 4 * CHUNK_PIXELS:  # Larger chunks are split, to keep every thread busy.
                block_shape = chunk_shape
        is_lazy = is_dask_array(array) or is_dask_array(valid)
        self.capabilities = ReaderCapabilities(block_shape, block_bytes, is_streaming=False, is_lazy=is_lazy)

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        return self._create_task(band_indices, window)()

    def build_blocks(self, grid: ChunkGrid, band_indices: tuple[int, ...]) -> da.Array:
        if not is_dask_array(self._array):
            return build_from_tasks(grid, partial(self._create_task, band_indices))
        bands = _BandRange.from_indices(band_indices)
        full_window = (ALL,) * len(grid.shape)
        arrays = [self._axes.transpose_selection(self._array[self._axes.build_index(full_window, bands.span)])]
        if self._valid is not None:
            arrays.append(da.asarray(self._select_valid(full_window, bands.span)))
        rechunked = (array.rechunk((*grid.chunk_lengths, -1)) for array in arrays)
        return map_windows(grid, partial(_select_pixels, bands.selection), *rechunked)

    def _create_task(self, band_indices: tuple[int, ...], window: Window) -> partial[PixelData]:
        """Return a function that holds only the window's part of the array."""
        bands = _BandRange.from_indices(band_indices)
        piece = self._array[self._axes.build_index(window, bands.span)]
        valid = None if self._valid is None else self._select_valid(window, bands.span)
        return partial(_load_pixels, self._axes, bands.selection, window, piece, valid)

    def _select_valid(self, window: Window, band_span: slice) -> Any:
        return self._valid[*window, band_span if self._valid.shape[-1] > 1 else ALL]


def describe_array(
    name: str,
    array: Any,
    axes: Axes,
    reader: RasterReader,
    band_names: Sequence[Any] = (),
    georeference: Georeference | None = None,
) -> Raster:
    """Return the raster of an array's shape and dtype. Three unnamed 8-bit bands are red, green and blue.

    `georeference` is that of the whole array, whichever planes `axes` select.
    """
    band_count = 1 if axes.band is None else array.shape[axes.band]
    is_named = len(band_names) == band_count and all(isinstance(band_name, str) for band_name in band_names)
    is_rgb = band_count == 3 and array.dtype == np.uint8 and not band_names
    bands = tuple(
        Band(index, array.dtype, str(band_names[index]) or None if is_named else None, RGB[index] if is_rgb else None)
        for index in range(band_count)
    )
    georeference = axes.select_georeference(georeference or Georeference())
    return Raster(name, axes.select_entries(array.shape), bands, reader, georeference, stack_axes=tuple(axes.stack))


def _load_pixels(axes: Axes, selection: slice | list[int], window: Window, piece: Any, valid: Any) -> PixelData:
    piece = piece.compute() if is_dask_array(piece) else piece
    return _select_pixels(selection, window, axes.transpose_selection(np.asanyarray(piece)), valid)


def _select_pixels(selection: slice | list[int], window: Window, values: NDArray[Any], valid: Any = None) -> PixelData:
    values = values[..., selection]
    mask = None
    if valid is not None:
        valid = np.asarray(valid, bool)
        mask = valid[..., 0] if valid.shape[-1] == 1 else np.asarray(valid[..., selection].all(axis=-1))
    if np.ma.is_masked(values):
        mask = intersect_masks(mask, np.logical_not(np.ma.getmaskarray(values).any(axis=-1)))
    return np.ma.getdata(values), mask
