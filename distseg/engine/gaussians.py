"""Gaussian classes on the engine: their refinement on all the points of a fit, and their labels for any points."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from distseg.engine.backends.cpu.gaussians import assign_gaussian_labels, compute_class_products
from distseg.engine.dataset import PartitionedPoints
from distseg.engine.predictor import NearestCentrePredictor
from distseg.kernels.array_types import FloatArray, LabelArray, ValueArray
from distseg.kernels.blocks import IndexedBlocks, PointBlocks, pack_points
from distseg.kernels.lanes import BLOCK_SIZE
from distseg.method.classifiers import Gaussians, MergedCentres
from distseg.method.refinement import ClassProducts, Refinement, run_refinement


def refine_classes(
    dataset: PartitionedPoints, start: MergedCentres, report_iteration: Callable[[int], None]
) -> Refinement | None:
    """Refine the classes of `start`. Its centres and the result are in steps of the stored values."""
    origin = dataset.metric.origin
    merge = ClassProducts.merge_products
    iterations = itertools.count(1)

    def sum_classes(gaussians: Gaussians) -> ClassProducts:
        report_iteration(next(iterations))
        return dataset.reduce_partitions(_sum_gaussian_classes, origin, gaussians, merge=merge)

    k = int(start.classes.max()) + 1
    classes = start.classes.astype(np.min_scalar_type(k - 1))
    initial_sums = dataset.reduce_by_cluster(start.centres, _sum_merged_classes, classes, k, merge=merge)
    return run_refinement(sum_classes, initial_sums, origin)


def assign_gaussian_classes(blocks: PointBlocks, origin: FloatArray, gaussians: Gaussians) -> LabelArray:
    """Return the index of each point's class, of shape (block, BLOCK_SIZE)."""
    k = len(gaussians.means)
    return assign_gaussian_labels(blocks.values, origin, gaussians, np.arange(k, dtype=np.min_scalar_type(k - 1)))


@dataclass(frozen=True)
class GaussianPredictor(NearestCentrePredictor):
    """Measures the distance to each centre by its class's own covariance and prior, instead of by `metric`."""

    gaussians: Gaussians = field(compare=False, kw_only=True)  # In steps.

    def label_features(self, features: ValueArray) -> LabelArray:
        """Return the labels of (point, feature) values."""
        labels = assign_gaussian_labels(*self._pack_features(features), self.gaussians, self.label_values)
        return labels.reshape(-1)[: len(features)]

    def compare_classes(self, features: ValueArray) -> tuple[LabelArray, FloatArray]:
        """Return the labels of (point, feature) values, and the next label's posterior over that of each."""
        values, origin = self._pack_features(features)
        margins = np.empty((len(values), BLOCK_SIZE))
        labels = assign_gaussian_labels(values, origin, self.gaussians, self.label_values, margins)
        return labels.reshape(-1)[: len(features)], np.exp(margins.reshape(-1)[: len(features)] / -2)

    def _pack_features(self, features: ValueArray) -> tuple[ValueArray, FloatArray]:
        stored = features.astype(np.float64) if self.step is None else np.rint(features * (1 / self.step))
        return pack_points(stored).values, self.metric.origin


def _sum_merged_classes(blocks: PointBlocks, clusters: LabelArray, classes: LabelArray, k: int) -> ClassProducts:
    return compute_class_products(blocks, classes.take(clusters), k)


def _sum_gaussian_classes(points: IndexedBlocks, origin: FloatArray, gaussians: Gaussians) -> ClassProducts:
    labels = assign_gaussian_classes(points.blocks, origin, gaussians)
    return compute_class_products(points.blocks, labels, len(gaussians.means))
