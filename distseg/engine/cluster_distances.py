"""The distances that the validity indices need, in the engine's units."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from distseg.engine.backends.cpu.distances import compute_distance_statistics, compute_fixed_point_scales
from distseg.engine.dataset import PartitionedPoints
from distseg.engine.nearest import find_nearest_centres
from distseg.kernels.array_types import FloatArray, IntArray, LabelArray, LimbArray, ValueArray
from distseg.kernels.blocks import PointBlocks, pack_points
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.multiprecision import convert_to_floats
from distseg.method.sweep import KMeansResult
from distseg.method.validity_indices import PairwiseDistances, compute_silhouettes
from distseg.runtime.executor import create_task_inputs

SLAB_LENGTH = 256  # The points whose distances to every class are held at a time.
TASK_COUNT = 16


class _SlabDistances(NamedTuple):
    """The distances from a slab of points of the class `label` to the points of every class."""

    label: int
    sums: FloatArray
    minimum: FloatArray
    maximum: FloatArray
    silhouette_sum: float


@dataclass(frozen=True)
class ClusterDistances:
    """Implements `Geometry` for one clustering. Pairwise distances are those within the stored values `sample`."""

    dataset: PartitionedPoints
    result: KMeansResult
    sample: ValueArray | None = None

    def compute_centre_distances(self) -> FloatArray:
        centres = self.result.centres
        return np.array([self.dataset.metric.compute_norms(centres - centre) for centre in centres])

    def sum_distances_to_centres(self, includes_others: bool, power: int = 1) -> FloatArray:
        metric = self.dataset.metric
        centres = self.result.centres
        moments = self.result.moments
        upper_bounds = [metric.compute_norms(np.maximum(z - moments.minimum, moments.maximum - z)) for z in centres]
        scales = compute_fixed_point_scales(np.transpose(upper_bounds) ** power)
        used_scales = np.ascontiguousarray(scales if includes_others else np.diag(scales.diagonal()))
        sums = self.dataset.reduce_by_cluster(centres, _sum_distances, metric, centres, used_scales, power)
        return convert_to_floats(sums) / scales

    def compute_pairwise_distances(self) -> PairwiseDistances:
        assert self.sample is not None
        metric = self.dataset.metric
        k = len(self.result.centres)
        labels = find_nearest_centres(self.sample, metric, self.result.centres)
        order = labels.argsort(kind="stable")
        counts = np.bincount(labels, minlength=k)
        slabs = [
            slice(start, min(end, start + SLAB_LENGTH))
            for end, count in zip(counts.cumsum().tolist(), counts.tolist(), strict=True)
            for start in range(end - count, end, SLAB_LENGTH)
        ]
        measure = partial(_measure_slabs, metric, self.sample[order], labels[order], counts)
        tasks = create_task_inputs([slabs[index::TASK_COUNT] for index in range(TASK_COUNT)])
        rows = [row for task_rows in self.dataset.executor.map_items(measure, tasks) for row in task_rows]
        sums = np.zeros((k, k))
        minimum = np.full((k, k), np.inf)
        maximum = np.zeros((k, k))
        for row in rows:
            sums[row.label] += row.sums
            minimum[row.label] = np.minimum(minimum[row.label], row.minimum)
            maximum[row.label] = np.maximum(maximum[row.label], row.maximum)
        silhouette = math.fsum(row.silhouette_sum for row in rows) / max(1, len(order))
        return PairwiseDistances(counts, sums, minimum, maximum, silhouette)


def _sum_distances(
    blocks: PointBlocks, labels: LabelArray, metric: DistanceMetric, centres: FloatArray, scales: FloatArray, power: int
) -> LimbArray:
    return compute_distance_statistics(blocks, labels, metric, centres, scales, power).sums


def _measure_slabs(
    metric: DistanceMetric, sample: ValueArray, labels: LabelArray, counts: IntArray, slabs: list[slice]
) -> list[_SlabDistances]:
    blocks = pack_points(sample)
    block_labels = np.resize(labels, blocks.values[:, 0].shape)
    rows = []
    for slab in slabs:
        scale = float(compute_fixed_point_scales(metric.compute_norms(np.ptp(sample, axis=0))))
        targets = sample[slab] + metric.origin
        label = int(labels[slab.start])
        scales = np.full((len(counts), len(targets)), scale)
        sums, minimum, maximum = compute_distance_statistics(blocks, block_labels, metric, targets, scales, 1)
        silhouette_sum = math.fsum(compute_silhouettes(label, convert_to_floats(sums), counts))
        class_sums = convert_to_floats(sums.sum(axis=1, dtype=np.uint64)) / scale
        rows.append(
            _SlabDistances(label, class_sums, minimum.min(axis=1) / scale, maximum.max(axis=1) / scale, silhouette_sum)
        )
    return rows
