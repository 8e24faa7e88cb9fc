"""Labels as run-length encoded tiles in a temporary directory, for algorithms that take several passes."""

import itertools
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.progress import create_progress_counter
from distseg.core.windows import ChunkGrid, Window, ceil_divide, get_window_shape
from distseg.kernels.regions import Runs
from distseg.runtime.executor import create_task_inputs
from distseg.scan.context import RunContext
from distseg.scan.lazy_raster import LazyRaster

MAX_TILE_SIDE = 1024
TASKS_PER_THREAD = 8


@dataclass(frozen=True, eq=False)
class RunStore:
    """The directory is removed when the store that created it is garbage-collected. Copies do not own it.

    Rewriting a tile creates a new version, so that a cluster can repeat the task.
    """

    directory: Path
    grid: ChunkGrid
    dtype: np.dtype[Any]
    versions: NDArray[np.int32]  # (tile,)

    @classmethod
    def create_empty(cls, labels: LazyRaster, context: RunContext, max_tile_side: int = MAX_TILE_SIDE) -> Self:
        """Return a store whose tiles subdivide the chunks of a pass over `labels`."""
        # The workers of a cluster seldom share the system's temporary directory.
        parent = context.options.work_dir or (os.curdir if context.session.connection else None)
        directory = Path(tempfile.mkdtemp(prefix=".distseg-labels-", dir=parent)).absolute()
        chunk_shape = context.plan_pass(labels.source, labels.halo).grid.chunk_shape
        tile_shape = tuple(map(partial(_choose_tile_length, max_tile_side), chunk_shape, labels.shape, strict=True))
        grid = ChunkGrid(labels.shape, tile_shape)
        store = cls(directory, grid, labels.dtype, np.zeros(len(grid), np.int32))
        weakref.finalize(store, shutil.rmtree, directory, ignore_errors=True)
        context.session.check_writable(directory, f"the work directory {directory.parent}")
        return store

    def write_labels[T](
        self, labels: LazyRaster, inspect_tile: Callable[[Window, Runs], T], context: RunContext
    ) -> list[T]:
        """Compute and store `labels`, and return the result of `inspect_tile` for each tile."""
        write_chunk = partial(self._write_chunk, inspect_tile)
        batches = context.compute_raster(replace(labels, accumulators=()), write_chunk, _join_lists).batch_results
        results = dict(_join_lists(batches))
        return [results[index] for index in range(len(self.grid))]

    def write_tile(self, tile_index: int, runs: Runs, version: int) -> None:
        # A repeated task must not truncate a file that a later pass is reading.
        with tempfile.NamedTemporaryFile(dir=self.directory, delete=False) as file:
            np.save(file, runs.lengths.astype(np.min_scalar_type(runs.shape[-1])))
            np.save(file, runs.labels.astype(self.dtype))
        os.replace(file.name, self._get_path(tile_index, version))

    def advance_version(self, tile_index: int) -> None:
        """Make the next version of a tile, which must have been written, the current one."""
        self._get_path(tile_index, self.versions[tile_index]).unlink()
        self.versions[tile_index] += 1

    def read_tile(self, tile_index: int) -> Runs:
        with self._get_path(tile_index, self.versions[tile_index]).open("rb") as file:
            lengths = np.load(file)
            labels = np.load(file)
        bounds = np.zeros(len(lengths) + 1, np.uint32)
        np.cumsum(lengths, dtype=np.uint32, out=bounds[1:])
        return Runs(get_window_shape(self.grid[tile_index]), bounds, labels.astype(np.uint16))

    def read_window(self, window: Window) -> NDArray[Any]:
        labels = np.empty(get_window_shape(window), self.dtype)
        for tile_index, in_tile, in_window in self.grid.find_overlapping_chunks(window):
            labels[in_window] = self.read_tile(tile_index).decode_window(in_tile, self.dtype)
        return labels

    def __call__(self, chunk: Chunk) -> NDArray[Any]:
        """Serve as the `compute_chunk` of a lazy raster."""
        return self.read_window(chunk.window)

    def _get_path(self, tile_index: int, version: int) -> Path:
        return self.directory / f"{tile_index}.{version}.runs"

    def _write_chunk[T](
        self, inspect_tile: Callable[[Window, Runs], T], window: Window, labels: NDArray[Any]
    ) -> list[tuple[int, T]]:
        results = []
        for tile_index, _, in_window in self.grid.find_overlapping_chunks(window):
            runs = Runs.from_labels(labels[in_window])
            self.write_tile(tile_index, runs, 0)
            results.append((tile_index, inspect_tile(self.grid[tile_index], runs)))
        return results


def map_in_batches[Item, T](
    stage: str, function: Callable[[Item], T], items: Sequence[Item], thread_count: int, context: RunContext
) -> list[T]:
    """Return ``function(item)`` for each item, computed on the run's threads or workers."""
    batches = list(itertools.batched(items, ceil_divide(len(items), TASKS_PER_THREAD * thread_count), strict=False))
    count_batch = create_progress_counter(context.options.progress_callback, stage, len(batches))
    with context.session.open_executor(thread_count) as executor:
        return _join_lists(executor.map_items(partial(_map_batch, function), create_task_inputs(batches), count_batch))


def _map_batch[Item, T](function: Callable[[Item], T], batch: Iterable[Item]) -> list[T]:
    return list(map(function, batch))


def _join_lists[T](lists: Iterable[list[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(lists))


def _choose_tile_length(max_length: int, chunk_length: int, size: int) -> int:
    """Return a tile length, along one axis, such that no tile lies in two chunks."""
    if chunk_length >= size:
        return min(size, max_length)
    return max(math.gcd(chunk_length, length) for length in range(1, max_length + 1))
