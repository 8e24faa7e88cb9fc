"""Dask arrays with one block for each chunk of a grid."""

import uuid
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
lazy import dask.array as da
lazy from dask.core import flatten
lazy from dask.highlevelgraph import HighLevelGraph
lazy from dask.task_spec import Task, TaskRef
lazy from dask.typing import Key

from distseg.core.raster import PixelData, RasterReader, assemble_window
from distseg.core.windows import ChunkGrid, ChunkOverlap, Halo, Shape, Window, expand_window, get_window_shape
from distseg.runtime.task_graphs import Graph, create_task_name
lazy from distseg.runtime.dask_compat import create_window_argument, rename_tasks


def map_windows(grid: ChunkGrid, function: Callable[..., Any], *arrays: da.Array, dtype: Any = object) -> da.Array:
    """Return an array whose blocks are ``function(window, *blocks)``. An input may have a band axis in one chunk."""
    axes = tuple(range(len(grid.shape)))
    indexed_arrays = [item for array in arrays for item in (array, tuple(range(array.ndim)))]
    lengths = dict(enumerate(grid.chunk_lengths))
    mapped: da.Array = da.blockwise(
        function,
        axes,
        create_window_argument(grid.chunk_lengths),
        axes,
        *indexed_arrays,
        new_axes=None if arrays else lengths,
        adjust_chunks=lengths,
        align_arrays=False,
        concatenate=True,
        meta=_create_meta(grid, dtype),
        name=create_task_name("read"),
    )
    return mapped


def build_from_tasks(grid: ChunkGrid, create_task: Callable[[Window], Callable[[], Any]]) -> da.Array:
    """Return an array in which each block has its own function, which need hold no more than its window."""
    name = create_task_name("piece")
    keys = ((name, *grid.get_coordinates(index)) for index in range(len(grid)))
    graph = {key: Task(key, create_task(window)) for key, window in zip(keys, grid, strict=True)}
    return da.Array(graph, name, grid.chunk_lengths, meta=_create_meta(grid, object))


def extract_block_tasks(array: Any, chunk_indices: Iterable[int]) -> tuple[Graph, list[Key]]:
    """Return an optimised graph of these blocks of `array`, and their keys. It shares no key with another graph.

    Dask fuses a task of the caller's array differently in each pass, and a scheduler that still knows the task's key
    would keep its earlier dependencies.
    """
    all_keys = list(flatten(array.__dask_keys__()))
    keys = [all_keys[index] for index in chunk_indices]
    graph, new_keys = rename_tasks(array.__dask_optimize__(array.__dask_graph__(), keys), uuid.uuid4().hex)
    return graph, [new_keys[key] for key in keys]


def build_pixel_blocks(reader: RasterReader, grid: ChunkGrid, band_indices: tuple[int, ...]) -> da.Array:
    """Return an array whose blocks are the `PixelData` of the grid's chunks."""
    if reader.capabilities.is_streaming:
        return map_windows(grid, lambda window: reader.read_window(window, band_indices))
    return reader.build_blocks(grid, band_indices)


def pad_pixel_blocks(grid: ChunkGrid, pixel_blocks: da.Array, halo: Halo) -> da.Array:
    """Extend each block of `PixelData` by its neighbours' pixels within `halo`."""
    if not any(halo):
        return pixel_blocks
    name = create_task_name("halo")
    graph: dict[Any, Task] = {}
    for index, window in enumerate(grid):
        padded_window = expand_window(window, halo, grid.shape)
        overlaps = list(grid.find_overlapping_chunks(padded_window))
        blocks = (TaskRef((pixel_blocks.name, *grid.get_coordinates(overlap.chunk_index))) for overlap in overlaps)
        key = (name, *grid.get_coordinates(index))
        graph[key] = Task(key, partial(_join_blocks, get_window_shape(padded_window), overlaps), *blocks)
    layers = HighLevelGraph.from_collections(name, graph, [pixel_blocks])
    return da.Array(layers, name, grid.chunk_lengths, meta=_create_meta(grid, object))


def _join_blocks(shape: Shape, overlaps: list[ChunkOverlap], *blocks: PixelData) -> PixelData:
    pieces = (
        (overlap.in_window, (values[overlap.in_chunk], None if mask is None else mask[overlap.in_chunk]))
        for overlap, (values, mask) in zip(overlaps, blocks, strict=True)
    )
    return assemble_window(shape, pieces)


def _create_meta(grid: ChunkGrid, dtype: Any) -> np.ndarray:
    return np.empty((0,) * len(grid.shape), dtype)
