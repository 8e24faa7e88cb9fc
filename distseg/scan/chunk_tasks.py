"""A raster's chunks as Dask tasks: in batches for an executor, or as a lazy array."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

lazy import dask.array as da

from distseg.core.chunk import Chunk, ChunkBuilder, ChunkLoader
from distseg.core.raster import PixelData, Raster
from distseg.core.windows import ChunkGrid, Halo, Window
from distseg.runtime.executor import TaskInput, create_task_inputs
from distseg.runtime.planning import ScanPlan, StorageLayout
from distseg.scan.graphs import extract_block_tasks, map_windows, pad_pixel_blocks

type ChunkFunction[T] = Callable[[Chunk], T]


def describe_storage(raster: Raster, halo: Halo | None = None) -> StorageLayout:
    """Return what the planner needs to know about a pass over `raster`."""
    capabilities = raster.reader.capabilities
    return StorageLayout(
        name=raster.name,
        shape=raster.shape,
        pixel_bytes=max(len(raster.bands) * raster.dtype.itemsize, capabilities.read_pixel_bytes),
        storage_block_shape=capabilities.storage_block_shape,
        storage_block_bytes=capabilities.storage_block_bytes,
        is_streaming=capabilities.is_streaming,
        band_count=len(raster.bands),
        halo=halo or raster.compute_halo(0),
    )


def build_batches(
    raster: Raster,
    halo: Halo | None,
    plan: ScanPlan,
    function: ChunkFunction[Any],
    skipped_indices: Collection[int] = (),
) -> list[TaskInput]:
    """Return one iterable of ``function(chunk)`` for each batch. A streaming source is read as it is iterated."""
    batches: Sequence[Sequence[int]] = plan.batches
    if skipped_indices:
        # The remaining chunks are divided anew, so that every thread gets a part of them.
        remaining = [index for index in range(len(plan.grid)) if index not in skipped_indices]
        ranges = (
            ChunkGrid((len(remaining),), (1,)).split_into_batches(plan.batch_size, plan.thread_count)
            if remaining
            else []
        )
        batches = [remaining[indices.start : indices.stop] for indices in ranges]
    if raster.reader.capabilities.is_streaming:
        process_window = partial(_load_and_map, ChunkLoader(raster, halo), function)
        return create_task_inputs(_StreamingBatch(process_window, plan.grid, indices) for indices in batches)
    graph, keys = extract_block_tasks(map_chunks_lazily(raster, halo, plan.grid, function), range(len(plan.grid)))
    return [TaskInput([keys[index] for index in indices], graph) for indices in batches]


def map_chunks_lazily(
    raster: Raster, halo: Halo | None, grid: ChunkGrid, function: ChunkFunction[Any], dtype: Any = object
) -> da.Array:
    """Return a Dask array whose blocks are ``function(chunk)``."""
    if raster.reader.capabilities.is_streaming:
        return map_windows(grid, partial(_load_and_map, ChunkLoader(raster, halo), function), dtype=dtype)
    builder = ChunkBuilder.from_raster(raster, halo)
    pixel_blocks = pad_pixel_blocks(grid, raster.reader.build_blocks(grid, raster.band_indices), builder.halo)
    return map_windows(grid, partial(_build_and_map, builder, function), pixel_blocks, dtype=dtype)


def _load_and_map[T](loader: ChunkLoader, function: ChunkFunction[T], window: Window) -> T:
    return function(loader.load_chunk(window))


def _build_and_map[T](builder: ChunkBuilder, function: ChunkFunction[T], window: Window, pixels: PixelData) -> T:
    return function(builder.build_chunk(window, pixels))


@dataclass(frozen=True)
class _StreamingBatch[T]:
    process_window: Callable[[Window], T]
    grid: ChunkGrid
    chunk_indices: Sequence[int]

    def __iter__(self) -> Iterator[T]:
        return (self.process_window(self.grid[index]) for index in self.chunk_indices)
