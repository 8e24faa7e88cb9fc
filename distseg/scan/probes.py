"""Reads a few small windows of a raster. Their pixels depend on its shape alone, and not on how it is chunked."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from dask.base import compute
lazy from dask.delayed import Delayed

from distseg.core.chunk import Chunk, ChunkLoader
from distseg.core.raster import Raster
from distseg.core.windows import ChunkGrid, Shape, Window, create_probe_windows, get_window_shape, intersect_windows
from distseg.scan.chunk_tasks import map_chunks_lazily
from distseg.scan.graphs import extract_block_tasks

PROBE_SIDE = 64
PROBES_PER_AXIS = 3
DENSE_PROBES_PER_AXIS = 9
MIN_VALID_PIXEL_COUNT = 256
MAX_POINT_COUNT = 4096


class ProbedPixels(NamedTuple):
    flat_indices: NDArray[np.intp]  # (pixel,): in the raster's C order.
    values: NDArray[Any]  # (pixel, band): as stored.
    valid: NDArray[np.bool_]  # (pixel,)


def probe_pixels(raster: Raster, windows: Sequence[Window] | None = None) -> ProbedPixels:
    """Return the pixels of `windows`, by default of nine evenly spaced ones, in C order and each once."""
    windows = windows or create_probe_windows(raster.shape, PROBES_PER_AXIS, PROBE_SIDE)
    if raster.reader.capabilities.is_lazy:
        pieces = _compute_lazy_pieces(raster, windows)
    else:
        loader = ChunkLoader(raster)
        pieces = [_extract_pixels(raster.shape, loader.load_chunk(window)) for window in windows]
    pixels = ProbedPixels(*map(np.concatenate, zip(*pieces, strict=True)))
    _, order = np.unique(pixels.flat_indices, return_index=True)
    return ProbedPixels._make(array[order] for array in pixels)


def probe_valid_values(raster: Raster) -> NDArray[np.float64]:
    """Return (point, band) values of some valid pixels, in the source's units.

    If the first probe finds too few, a denser one follows, which includes the raster's edges.
    """
    pixels = probe_pixels(raster)
    points = pixels.values[pixels.valid]
    if len(points) < MIN_VALID_PIXEL_COUNT and len(pixels.valid) < raster.pixel_count:
        pixels = probe_pixels(raster, _create_dense_windows(raster.shape))
        points = np.concatenate([points, pixels.values[pixels.valid]])
    selected = points[np.linspace(0, len(points) - 1, min(len(points), MAX_POINT_COUNT)).astype(np.intp)]
    return np.asarray(selected * raster.scale + raster.offset)


def _create_dense_windows(shape: Shape) -> list[Window]:
    leading_windows = {window[:-2] for window in create_probe_windows(shape, PROBES_PER_AXIS, PROBE_SIDE)}
    spans = []
    for size in shape[-2:]:
        starts = np.linspace(0, max(0, size - PROBE_SIDE), min(DENSE_PROBES_PER_AXIS, -(-size // PROBE_SIDE)))
        spans.append([slice(start, min(size, start + PROBE_SIDE)) for start in map(int, starts)])
    return [(*leading, *plane) for leading in leading_windows for plane in itertools.product(*spans)]


def _compute_lazy_pieces(raster: Raster, windows: Sequence[Window]) -> list[ProbedPixels]:
    """Compute the chunks under `windows` in one call, so that no task of the caller's graph runs twice."""
    *leading_shape, height, width = raster.reader.capabilities.storage_block_shape
    grid = ChunkGrid(raster.shape, (*leading_shape, max(height, PROBE_SIDE), max(width, PROBE_SIDE)))
    chunk_indices = {overlap.chunk_index for window in windows for overlap in grid.find_overlapping_chunks(window)}
    array = map_chunks_lazily(raster, None, grid, partial(_extract_windows, raster.shape, windows))
    graph, keys = extract_block_tasks(array, sorted(chunk_indices))
    results = compute(*(Delayed(key, graph) for key in keys))
    return list(itertools.chain.from_iterable(results))


def _extract_windows(raster_shape: Shape, windows: Sequence[Window], chunk: Chunk) -> list[ProbedPixels]:
    intersections = (intersect_windows(window, chunk.window) for window in windows)
    return [
        _extract_pixels(raster_shape, chunk.select_window(window))
        for window in intersections
        if min(get_window_shape(window)) > 0
    ]


def _extract_pixels(raster_shape: Shape, chunk: Chunk) -> ProbedPixels:
    flat_indices = np.ravel_multi_index(tuple(np.ogrid[chunk.window]), raster_shape).reshape(-1)
    valid = np.ones(len(flat_indices), bool) if chunk.valid is None else chunk.valid.reshape(-1)
    return ProbedPixels(flat_indices, chunk.values.reshape(len(flat_indices), -1), valid)
