"""Builds the engine's inputs directly, without a raster."""

from collections import Counter

import numpy as np

from distseg.engine.backends.cpu.backend import CpuBackend
from distseg.engine.backends.cuda.backend import CudaBackend
from distseg.engine.backends.cuda.gpu import IS_SIMULATED
from distseg.engine.dataset import PartitionedPoints, build_partition
from distseg.engine.partitions import PartitionSize
from distseg.engine.tuning import EngineTuning, PointOrder
from distseg.kernels.metric import DistanceMetric
from distseg.runtime.executor import SERIAL_EXECUTOR

# Every implementation of `EngineBackend`, by the name that its tests carry.
BACKENDS = {"cpu": CpuBackend}
# The simulator is too slow for these tests' sizes, so test_cuda_backend.py runs them on smaller inputs.
if not IS_SIMULATED:
    BACKENDS["cuda"] = CudaBackend
PROJECTED_ORDER = PointOrder(uses_principal_axes=True)
# With these thresholds, a few thousand points are enough for several levels of active sets.
EAGER_TUNING = EngineTuning(
    first_active_fraction=0.25,
    nested_active_fraction=0.35,
    min_horizon=1.0,
    min_remaining_steps=0.5,
    min_selection_value_count=100,
)


class CountingBackend:
    """Delegates to a real backend, and counts the selections by their depth and the merges."""

    def __init__(self, backend):
        self.backend = backend
        self.prefers_one_partition = backend.prefers_one_partition
        self.selection_counts = Counter()
        self.merge_count = 0

    def load_partition(self, host_partition):
        return self.backend.load_partition(host_partition), 0

    def get_host_partition(self, partition):
        return self.backend.get_host_partition(partition[0])

    def compute_cluster_sums(self, partition, *arguments):
        return self.backend.compute_cluster_sums(partition[0], *arguments)

    def compute_cluster_scatter(self, partition, metric, centres):
        return self.backend.compute_cluster_scatter(partition[0], metric, centres)

    def select_active_points(self, partition, *arguments):
        source, depth = partition
        selection, size = self.backend.select_active_points(source, *arguments)
        if selection is not source:
            depth += 1
            self.selection_counts[depth] += 1
        return (selection, depth), size

    def merge_partitions(self, partitions):
        self.merge_count += len(partitions) > 1
        sources, depths = zip(*partitions, strict=True)
        return self.backend.merge_partitions(sources), max(depths)


def create_unit_metric(band_count, is_absolute=False):
    return DistanceMetric(np.zeros(band_count), np.ones(band_count), is_absolute)


def build_dataset(
    points,
    weights=None,
    *,
    partition_count=2,
    metric=None,
    backend=None,
    executor=SERIAL_EXECUTOR,
    tuning=EAGER_TUNING,
    available_bytes=10**9,
    spill_directory=None,
    order=PROJECTED_ORDER,
):
    """Deal (point, band) stored values into `partition_count` partitions."""
    backend = backend or CpuBackend()
    metric = metric or create_unit_metric(points.shape[1])
    slices = [slice(start, None, partition_count) for start in range(partition_count)]
    pieces = [(points[rows], None if weights is None else weights[rows]) for rows in slices]
    built = [build_partition(backend, metric, len(piece[0]), spill_directory, [piece], order) for piece in pieces]
    partitions, sizes = zip(*built, strict=True)
    size = PartitionSize(*np.sum(sizes, axis=0).tolist())
    max_value = np.iinfo(points.dtype).max
    return PartitionedPoints(executor, list(partitions), size, metric, max_value, available_bytes, backend, tuning)


def compute_expected_labels(points, metric, centres):
    """Return the nearest centres by the method's arithmetic."""
    costs = np.zeros((len(points), len(centres)))
    for band, (origin, weight) in enumerate(zip(metric.origin, metric.feature_weights, strict=True)):
        differences = np.subtract.outer(points[:, band] + origin, centres[:, band]) * weight
        costs += np.abs(differences) if metric.is_absolute else differences * differences
    return costs.argmin(axis=1)


def compute_expected_sums(points, weights, metric, centres):
    terms = np.column_stack([points, np.ones(len(points), points.dtype)]).astype(np.int64)
    sums = np.zeros((len(centres), terms.shape[1]), np.int64)
    np.add.at(
        sums, compute_expected_labels(points, metric, centres), terms if weights is None else terms * weights[:, None]
    )
    return sums
