"""Nearest centres of stored points that are in no partition."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.engine.backends.cpu.assignment import assign_clusters
from distseg.kernels.blocks import IndexedBlocks, fill_blocks, pack_points, summarize_blocks
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.ordering import sort_blocks
from distseg.kernels.statistics import compute_class_totals

MIN_CLUSTERINGS_FOR_ORDERING = 5  # With fewer, ordering the points costs more than it saves.


def find_nearest_centres(points: NDArray[Any], metric: DistanceMetric, centres: NDArray[np.float64]) -> NDArray[Any]:
    """Return the index of the nearest centre for each of the (point, feature) stored values."""
    return assign_clusters(IndexedBlocks(pack_points(points)), metric, centres).reshape(-1)[: len(points)]


def sum_by_nearest_centre(
    points: NDArray[Any],
    values: NDArray[Any],
    weights: NDArray[np.uint32] | None,
    metric: DistanceMetric,
    centre_sets: Sequence[NDArray[np.float64]],
) -> NDArray[Any]:
    """Sum the (point, band) `values` by the centre that is nearest to `points`, for each of several clusterings.

    Returns the (centre, band + 1) sums and counts of all the clusterings, concatenated, as Python integers.
    """
    is_sorted = len(centre_sets) >= MIN_CLUSTERINGS_FOR_ORDERING
    blocks = fill_blocks([(points, np.arange(len(points), dtype=np.uint32) if is_sorted else None)], len(points))
    if blocks.weights is not None:
        sort_blocks(blocks, metric.feature_weights)
        order = blocks.weights.reshape(-1)[: len(points)]  # The indices were sorted in the role of weights.
        values = values.take(order, axis=0)
        weights = None if weights is None else weights[order]
    point_blocks = IndexedBlocks(summarize_blocks(blocks._replace(weights=None)))
    value_blocks = pack_points(values, weights)
    sums = [
        compute_class_totals(value_blocks, assign_clusters(point_blocks, metric, centres), len(centres))
        for centres in centre_sets
    ]
    return np.concatenate(sums).astype(object)
