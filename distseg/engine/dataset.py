"""All the points of a fit, as partitions that an executor holds."""

__lazy_modules__ = ["distseg.engine.backends.cuda.backend"]

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from distseg.engine.backend import EngineBackend
from distseg.engine.backends.cpu.assignment import assign_clusters
from distseg.engine.backends.cpu.backend import CpuBackend
from distseg.engine.backends.cpu.distances import find_farthest_point
from distseg.engine.backends.cuda.backend import CudaBackend
from distseg.engine.partitions import (
    PartitionSize,
    SpilledPartition,
    build_host_partition,
    load_points,
    restore_host_partition,
    save_host_partition,
)
from distseg.engine.tuning import BAND_ORDER, EngineTuning, PointOrder
from distseg.kernels.array_types import FloatArray, IntArray, SumArray
from distseg.kernels.blocks import IndexedBlocks, WeightedPoints
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.quantiles import compute_level_histograms
from distseg.kernels.statistics import ScatterStatistics, compute_means
from distseg.method.clustering import ClusterMoments
from distseg.method.sweep import InsufficientPointsError
from distseg.runtime.executor import Executor

type Backend = EngineBackend[Any]


def create_backend(device: str = "cpu") -> Backend:
    """Return the backend that computes the K-means iterations on `device`, which is "cpu" or "cuda"."""
    return CudaBackend() if device == "cuda" else CpuBackend()


def build_partition(
    backend: Backend,
    metric: DistanceMetric,
    expected_count: int,
    spill_directory: Path | None,
    pieces: Iterable[WeightedPoints],
    order: PointOrder = BAND_ORDER,
) -> tuple[Any, PartitionSize]:
    """Build one partition from `pieces` of about `expected_count` points in all."""
    host_partition, size = build_host_partition(pieces, expected_count, metric, spill_directory, order)
    return backend.load_partition(host_partition), size


def restore_partition(
    backend: Backend, is_in_memory: bool, saved: SpilledPartition
) -> tuple[Any, PartitionSize | None]:
    """Load a partition that `PartitionedPoints.save_partitions` wrote. The size is None if the file is damaged."""
    restored = restore_host_partition(saved, is_in_memory)
    return (backend.load_partition(restored[0]), restored[1]) if restored else (None, None)


@dataclass(frozen=True)
class PartitionedPoints:
    """The non-empty partitions of a fit, and the passes over all their points."""

    executor: Executor
    partitions: list[Any]  # The executor's handles.
    size: PartitionSize
    metric: DistanceMetric
    max_value: int  # An upper bound on the stored values.
    available_bytes: int  # The memory that active sets may take.
    backend: Backend = field(default_factory=create_backend)
    tuning: EngineTuning = field(default_factory=EngineTuning)

    @property
    def sum_dtype(self) -> type:
        """int64 if every sum converts to float64 exactly, so that a mean is rounded once; else Python's integer."""
        is_exact = (np.abs(self.metric.origin).max() + self.max_value) * self.size.pixel_count < 2**53
        return np.int64 if is_exact else object

    @cached_property
    def iteration_partitions(self) -> list[Any]:
        """The handles that K-means iterates on. The passes on the host keep `partitions`, for their threads."""
        if self.backend.prefers_one_partition and self.executor.is_in_process:
            return [self.backend.merge_partitions(self.partitions)]
        return self.partitions

    def map_partitions[T](self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Return `function(points, *arguments)` for the `IndexedBlocks` of each partition."""
        return self.executor.map_items(partial(call_on_host, self.backend, function, arguments), self.partitions)

    def reduce_partitions[T](
        self, function: Callable[..., T], *arguments: Any, merge: Callable[[T, T], T] = operator.add
    ) -> T:
        """Merge the results of `map_partitions` in any order."""
        task = partial(call_on_host, self.backend, function, arguments)
        return self.executor.reduce_results(task, self.partitions, merge)

    def reduce_by_cluster[T](
        self,
        centres: FloatArray,
        function: Callable[..., T],
        *arguments: Any,
        merge: Callable[[T, T], T] = operator.add,
    ) -> T:
        """Merge `function(blocks, labels, *arguments)` over the partitions. A label is a nearest centre's index."""
        return self.reduce_partitions(_call_with_labels, self.metric, centres, function, arguments, merge=merge)

    def save_partitions(self, directory: Path) -> list[SpilledPartition]:
        """Write the partitions that are in memory to `directory`, and return the files of all."""
        return self.executor.map_items(partial(_save_partition, self.backend, directory), self.partitions)

    def compute_level_histograms(self, start: FloatArray, span: FloatArray) -> IntArray:
        """Return each band's pixel counts in 256 equal bins that cover `span` stored values from `start`."""
        return self.reduce_partitions(_count_levels, start, span)

    def compute_moments(self, centres: FloatArray, sums: SumArray) -> ClusterMoments:
        """Return the statistics of the clusters of `centres`, whose `sums` are known."""
        task = partial(self.backend.compute_cluster_scatter, metric=self.metric, centres=centres)
        statistics = self.executor.reduce_results(task, self.iteration_partitions, ScatterStatistics.merge_statistics)
        return ClusterMoments(
            sums[:, -1].astype(np.int64),
            compute_means(sums, self.metric, centres),
            statistics.compute_scatter(sums),
            statistics.minimum + self.metric.origin,
            statistics.maximum + self.metric.origin,
        )

    def relocate_empty_cluster(self, centres: FloatArray, sums: SumArray, next_centres: FloatArray) -> FloatArray:
        """Return `next_centres` with the first empty cluster of `centres` at the point farthest from its centre."""
        cost, point = self.reduce_by_cluster(centres, find_farthest_point, self.metric, centres, merge=_select_farther)
        if not cost:
            raise InsufficientPointsError(int(np.count_nonzero(sums[:, -1])))
        relocated = next_centres.copy()
        relocated[sums[:, -1].argmin()] = point
        return relocated


def call_on_host[T](backend: Backend, function: Callable[..., T], arguments: tuple[Any, ...], partition: Any) -> T:
    """Return `function(points, *arguments)` for the points of a backend's `partition`."""
    return function(load_points(backend.get_host_partition(partition)), *arguments)


def _call_with_labels[T](
    points: IndexedBlocks,
    metric: DistanceMetric,
    centres: FloatArray,
    function: Callable[..., T],
    arguments: tuple[Any, ...],
) -> T:
    return function(points.blocks, assign_clusters(points, metric, centres), *arguments)


def _save_partition(backend: Backend, directory: Path, partition: Any) -> SpilledPartition:
    return save_host_partition(backend.get_host_partition(partition), directory)


def _count_levels(points: IndexedBlocks, start: FloatArray, span: FloatArray) -> IntArray:
    return compute_level_histograms(points.blocks, start, span)


def _select_farther(*candidates: tuple[float, list[float]]) -> tuple[float, list[float]]:
    return min(candidates, key=lambda candidate: (-candidate[0], candidate[1]))
