"""The adapter that applies a transform to another reader's pixels, whether they are streamed or in a Dask graph."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
lazy import dask.array as da
lazy from dask.highlevelgraph import HighLevelGraph
lazy from dask.task_spec import Task, TaskRef

from distseg.core.raster import PixelData, RasterReader, ReaderAdapter, assemble_window
from distseg.core.windows import ChunkGrid, ChunkOverlap, Shape, Window, get_relative_window, get_window_shape
from distseg.runtime.task_graphs import create_task_name
from distseg.scan.graphs import map_windows

MAX_SOURCE_PIXEL_COUNT = 2**22  # A transform that reduces the resolution reads at most this many pixels at a time.
LAZY_SOURCE_CHUNK_SIDE = 1024


class PixelTransform(ABC):
    """Computes a window from a window of a source. It holds no reader, so a task that has it carries no pixels."""

    source_shape: Shape | None = None  # A transform that changes the grid sets this.
    max_source_pixel_count = MAX_SOURCE_PIXEL_COUNT

    def get_source_window(self, window: Window) -> Window:
        return window

    def get_source_bands(self, band_indices: tuple[int, ...]) -> tuple[int, ...]:
        return band_indices

    def get_storage_block_shape(self, source_block_shape: Shape) -> Shape:
        return source_block_shape

    def get_source_chunk_shape(self, chunk_shape: Shape) -> Shape:
        """Return the chunks in which a Dask graph reads the source, if the transform changes the grid."""
        return *chunk_shape[:-2], LAZY_SOURCE_CHUNK_SIDE, LAZY_SOURCE_CHUNK_SIDE

    @abstractmethod
    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        """Return the pixels of `window`, given those of the source window and the source bands."""


class TransformedReader(ReaderAdapter):
    def __init__(self, inner: RasterReader, transform: PixelTransform) -> None:
        super().__init__(inner)
        self.transform = transform
        block_shape = transform.get_storage_block_shape(inner.capabilities.storage_block_shape)
        self.capabilities = replace(inner.capabilities, storage_block_shape=block_shape)

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        shape = get_window_shape(window)
        source_window = self.transform.get_source_window(window)
        max_pixel_count = max(self.transform.max_source_pixel_count, 2 * math.prod(shape))
        if math.prod(get_window_shape(source_window)) > max_pixel_count and (halves := _split_rows(window)):
            pieces = ((get_relative_window(half, window), self.read_window(half, band_indices)) for half in halves)
            return assemble_window(shape, pieces)
        pixels = self.inner.read_window(source_window, self.transform.get_source_bands(band_indices))
        return self.transform.transform_pixels(window, band_indices, pixels)

    def build_blocks(self, grid: ChunkGrid, band_indices: tuple[int, ...]) -> da.Array:
        transform = self.transform
        source_bands = transform.get_source_bands(band_indices)
        if transform.source_shape is None:
            blocks = self.inner.build_blocks(grid, source_bands)
            return map_windows(grid, partial(_transform_block, transform, band_indices), blocks)
        source_grid = ChunkGrid(transform.source_shape, transform.get_source_chunk_shape(grid.chunk_shape))
        blocks = self.inner.build_blocks(source_grid, source_bands)
        name = create_task_name("resample")
        tasks: dict[Any, Task] = {}
        for index, window in enumerate(grid):
            overlaps = list(source_grid.find_overlapping_chunks(transform.get_source_window(window)))
            inputs = (TaskRef((blocks.name, *source_grid.get_coordinates(item.chunk_index))) for item in overlaps)
            key = (name, *grid.get_coordinates(index))
            tasks[key] = Task(key, partial(_transform_overlaps, transform, band_indices, window, overlaps), *inputs)
        graph = HighLevelGraph.from_collections(name, tasks, [blocks])
        meta = np.empty((0,) * len(grid.shape), object)
        return da.Array(graph, name, grid.chunk_lengths, meta=meta)


def _split_rows(window: Window) -> list[Window]:
    """Return the upper and the lower half of `window`, or nothing if it is one row."""
    *leading, rows, columns = window
    middle = (rows.start + rows.stop) // 2
    halves = slice(rows.start, middle), slice(middle, rows.stop)
    return [(*leading, half, columns) for half in halves] if middle > rows.start else []


def _transform_block(
    transform: PixelTransform, band_indices: tuple[int, ...], window: Window, pixels: PixelData
) -> PixelData:
    return transform.transform_pixels(window, band_indices, pixels)


def _transform_overlaps(
    transform: PixelTransform,
    band_indices: tuple[int, ...],
    window: Window,
    overlaps: list[ChunkOverlap],
    *blocks: PixelData,
) -> PixelData:
    pieces = [
        (overlap.in_window, (values[overlap.in_chunk], None if mask is None else mask[overlap.in_chunk]))
        for overlap, (values, mask) in zip(overlaps, blocks, strict=True)
    ]
    shape = get_window_shape(transform.get_source_window(window))
    pixels = pieces[0][1] if len(pieces) == 1 else assemble_window(shape, pieces)
    return transform.transform_pixels(window, band_indices, pixels)
