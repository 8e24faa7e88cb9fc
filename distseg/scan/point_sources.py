"""Passes over the valid pixels of a raster: by reading it, or through the histogram of its values."""

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.progress import ProgressCallback, create_progress_counter
from distseg.core.raster import Raster
from distseg.core.windows import Halo, Shape
from distseg.kernels.quantization import Quantizer
from distseg.kernels.sampling import compute_sample_mask
from distseg.kernels.value_histogram import (
    count_distinct_per_slab,
    count_possible_values,
    count_values,
    extract_weighted_points,
)
from distseg.runtime.executor import Executor, PersistResult, TaskCallback, TaskInput
from distseg.runtime.planning import FitPlan, ScanPlan
from distseg.scan.chunk_tasks import ChunkFunction, build_batches

type BatchFunction[T, Summary] = Callable[[Iterable[T]], tuple[Any, Summary]]


class PointSource(ABC):
    """The points of a fit, as chunks. `stage` is the name that the progress callback receives."""

    @abstractmethod
    def persist_batches[T, Summary](
        self, stage: str, map_function: ChunkFunction[T], reduce_function: BatchFunction[T, Summary]
    ) -> PersistResult[Summary]:
        """Apply `map_function` to every chunk and `reduce_function` to every batch of results.

        `reduce_function` returns ``(value, summary)``. The value remains on the worker that computed it.
        """

    def reduce_chunks[T](self, stage: str, map_function: ChunkFunction[T], merge: Callable[[T, T], T]) -> T:
        """Apply `map_function` to every chunk, and merge the results in any order."""
        _, summaries = self.persist_batches(stage, map_function, partial(_reduce_to_summary, merge))
        return reduce(merge, summaries)


@dataclass(frozen=True)
class RasterPointSource(PointSource):
    """Reads the raster in every pass. Each valid pixel takes part with the probability `sample_fraction`."""

    raster: Raster
    plan: ScanPlan
    executor: Executor
    progress_callback: ProgressCallback
    halo: Halo | None = None
    sample_fraction: float = 1.0
    seed: int = 0

    def persist_batches[T, Summary](
        self, stage: str, map_function: ChunkFunction[T], reduce_function: BatchFunction[T, Summary]
    ) -> PersistResult[Summary]:
        return self.executor.persist_results(reduce_function, *self.build_tasks(stage, map_function))

    def reduce_chunks[T](self, stage: str, map_function: ChunkFunction[T], merge: Callable[[T, T], T]) -> T:
        batches, count_batch = self.build_tasks(stage, map_function)
        return self.executor.reduce_results(partial(reduce, merge), batches, merge, count_batch)

    def build_tasks(self, stage: str, map_function: ChunkFunction[Any]) -> tuple[list[TaskInput], TaskCallback]:
        """Return the batches of a pass, and the callback that reports each finished one."""
        select_sample = partial(sample_chunk, self.raster.shape, self.sample_fraction, self.seed)
        batches = build_batches(self.raster, self.halo, self.plan, partial(_map_selection, select_sample, map_function))
        return batches, create_progress_counter(self.progress_callback, stage, len(batches))


class HistogramPointSource(PointSource):
    """Counts a raster's values once. Its chunks are one-dimensional: distinct values, weighted by their counts."""

    def __init__(self, source: RasterPointSource, quantizer: Quantizer, plan: FitPlan) -> None:
        raster = source.raster
        self._executor = source.executor
        self._band_count = len(raster.bands)
        self._dtype = raster.dtype

        bin_count = count_possible_values(self._band_count, quantizer.dtype) or 0
        count_dtype = np.dtype(np.uint32 if raster.pixel_count < 2**32 else np.uint64)
        batches, count_batch = source.build_tasks("counting", partial(_encode_chunk, quantizer))
        build_histogram = partial(_build_histogram, bin_count, count_dtype)
        self._histogram = self._executor.reduce_to_handle(build_histogram, batches, operator.add, count_batch)

        [distinct_counts] = self._executor.map_items(count_distinct_per_slab, [self._histogram])
        distinct_count = distinct_counts.sum()
        partition_count = max(plan.scan.thread_count, math.ceil(distinct_count / plan.partition_point_count))
        targets = distinct_count * np.arange(1, partition_count) / partition_count
        boundaries = [0, *np.searchsorted(distinct_counts.cumsum(), targets).tolist(), len(distinct_counts)]
        self._slab_ranges = list(itertools.starmap(range, itertools.pairwise(boundaries)))

    def persist_batches[T, Summary](
        self, stage: str, map_function: ChunkFunction[T], reduce_function: BatchFunction[T, Summary]
    ) -> PersistResult[Summary]:
        process_slabs = partial(_process_slabs, self._band_count, self._dtype, map_function, reduce_function)
        return self._executor.split_partition(process_slabs, self._histogram, self._slab_ranges)


@dataclass(frozen=True)
class FilteredPointSource(PointSource):
    """The points of another source that `select_points` leaves valid in each chunk."""

    source: PointSource
    select_points: ChunkFunction[Chunk]

    def persist_batches[T, Summary](
        self, stage: str, map_function: ChunkFunction[T], reduce_function: BatchFunction[T, Summary]
    ) -> PersistResult[Summary]:
        return self.source.persist_batches(
            stage, partial(_map_selection, self.select_points, map_function), reduce_function
        )

    def reduce_chunks[T](self, stage: str, map_function: ChunkFunction[T], merge: Callable[[T, T], T]) -> T:
        return self.source.reduce_chunks(stage, partial(_map_selection, self.select_points, map_function), merge)


def sample_chunk(shape: Shape, sample_fraction: float, seed: int, chunk: Chunk) -> Chunk:
    """Keep each pixel with the probability `sample_fraction`, by its position in a raster of `shape`."""
    if sample_fraction >= 1:
        return chunk
    return chunk.select_pixels(compute_sample_mask(chunk.window, shape, sample_fraction, seed))


def _map_selection[T](select_points: ChunkFunction[Chunk], map_function: ChunkFunction[T], chunk: Chunk) -> T:
    return map_function(select_points(chunk))


def _reduce_to_summary[T](merge: Callable[[T, T], T], results: Iterable[T]) -> tuple[None, T]:
    return None, reduce(merge, results)


def _encode_chunk(quantizer: Quantizer, chunk: Chunk) -> NDArray[Any]:
    return quantizer.encode_points(chunk.extract_points())


def _build_histogram(bin_count: int, count_dtype: np.dtype[Any], batch: Iterable[NDArray[Any]]) -> NDArray[Any]:
    histogram = np.zeros(bin_count, count_dtype)
    count_values(batch, histogram)
    return histogram


def _process_slabs[T, Summary](
    band_count: int,
    dtype: np.dtype[Any],
    map_function: ChunkFunction[T],
    reduce_function: BatchFunction[T, Summary],
    histogram: NDArray[Any],
    slabs: range,
) -> tuple[Any, Summary]:
    points, weights = extract_weighted_points(histogram, slabs, band_count, dtype)
    return reduce_function([map_function(Chunk((slice(0, len(points)),), points, None, weights=weights))])
