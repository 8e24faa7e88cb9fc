"""The engine's backend for the CPU."""

from collections.abc import Sequence

import numpy as np

from distseg.engine.backend import SelectionSize
from distseg.engine.backends.cpu.assignment import assign_clusters, compute_cluster_sums
from distseg.engine.backends.cpu.buffer_pool import BufferPool
from distseg.engine.backends.cpu.candidates import MANY_CANDIDATES
from distseg.engine.backends.cpu.selection import select_active_blocks
from distseg.engine.partitions import HostPartition, load_points
from distseg.engine.tuning import EngineTuning
from distseg.kernels.array_types import FloatArray, IntArray, PairArray
from distseg.kernels.blocks import IndexedBlocks, concatenate_blocks
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.statistics import ScatterStatistics, compute_scatter_statistics


class CpuBackend:
    """Implements `EngineBackend` directly on host partitions."""

    tuning = EngineTuning()
    prefers_one_partition = False

    def __init__(self) -> None:
        self._pool = BufferPool()

    def open_device(self) -> str:
        return "CPU"

    def load_partition(self, host_partition: HostPartition) -> HostPartition:
        return host_partition

    def get_host_partition(self, partition: HostPartition) -> HostPartition:
        return partition

    def compute_cluster_sums(self, partition: HostPartition, metric: DistanceMetric, centres: FloatArray) -> IntArray:
        return compute_cluster_sums(load_points(partition), metric, centres)

    def compute_cluster_scatter(
        self, partition: HostPartition, metric: DistanceMetric, centres: FloatArray
    ) -> ScatterStatistics:
        points = load_points(partition)
        labels = assign_clusters(points, metric, centres)
        return compute_scatter_statistics(points.blocks, labels, len(centres), points.squares)

    def select_active_points(
        self,
        partition: HostPartition,
        metric: DistanceMetric,
        centres: FloatArray,
        radii: FloatArray,
        max_fraction: float,
    ) -> tuple[HostPartition, SelectionSize]:
        points = load_points(partition)
        max_block_count = int(max_fraction * len(points.blocks.sizes))
        selection, active_count = select_active_blocks(points, metric, centres, radii, max_block_count, self._pool)
        if selection is None:
            return partition, SelectionSize(active_count, points.blocks.point_count, points.nbytes, 0)
        nbytes = selection.nbytes
        return selection, SelectionSize(active_count, active_count, nbytes, nbytes)

    def merge_partitions(self, partitions: Sequence[HostPartition]) -> HostPartition:
        pieces = [load_points(partition) for partition in partitions]
        if len(pieces) == 1:
            return pieces[0]
        blocks = concatenate_blocks([piece.blocks for piece in pieces])
        return IndexedBlocks(blocks, pairs=np.concatenate([_get_pairs(piece) for piece in pieces]))


def _get_pairs(points: IndexedBlocks) -> PairArray:
    return np.full((len(points.blocks.sizes), 2), MANY_CANDIDATES, np.int16) if points.pairs is None else points.pairs
