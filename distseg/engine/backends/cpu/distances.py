"""Distances by the method's own arithmetic: in float64, band by band, without fused multiply-add.

A *cost* is what K-means compares: the squared Euclidean distance, or the L1 distance.
"""

from typing import NamedTuple

import numpy as np

from distseg.kernels import simd
from distseg.kernels.array_types import FloatArray, IntArray, LabelArray, LimbArray, MaskArray, ValueArray, WeightArray
from distseg.kernels.blocks import MEMBER_ROW, PointBlocks, allocate_class_masks, find_next_class, start_class_iteration
from distseg.kernels.jit import inline_kernel, kernel
from distseg.kernels.lanes import BLOCK_SIZE, GROUP_COUNT, LANE_COUNT, allocate_aligned, pop_first_lane
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.multiprecision import (
    TERM_COUNT,
    add_limb_vectors,
    add_terms,
    allocate_limbs,
    create_limb_vectors,
    normalize_limbs,
)

type MetricFields = tuple[FloatArray, FloatArray, bool]  # Numba dispatches faster on a plain tuple.
type CostBuffers = tuple[MaskArray, FloatArray, FloatArray]  # class masks, scratch costs, result costs

FIXED_POINT_BITS = 62  # A distance is summed as an integer of this many bits.


class DistanceStatistics(NamedTuple):
    """The sum, minimum and maximum of the scaled distances from each class's points to each target."""

    sums: LimbArray
    minimum: FloatArray
    maximum: FloatArray


def compute_fixed_point_scales(upper_bounds: FloatArray) -> FloatArray:
    """Return the powers of two that scale numbers up to `upper_bounds` to the largest integers that can be summed."""
    scales: FloatArray = np.ldexp(1.0, FIXED_POINT_BITS - np.frexp(upper_bounds)[1])
    return scales


def compute_distance_statistics(
    blocks: PointBlocks, labels: LabelArray, metric: DistanceMetric, targets: FloatArray, scales: FloatArray, power: int
) -> DistanceStatistics:
    """Measure the distances to the `power` 1 or 2, times (class, target) `scales`. A scale of 0 skips its pair."""
    statistics = DistanceStatistics(
        allocate_limbs(*scales.shape), np.full(scales.shape, np.inf), np.zeros(scales.shape)
    )
    buffers = allocate_cost_buffers()
    _accumulate_distances(*blocks[:3], labels, tuple(metric), targets, scales, power, buffers, *statistics)
    return statistics._replace(sums=normalize_limbs(statistics.sums))


def find_farthest_point(
    blocks: PointBlocks, labels: LabelArray, metric: DistanceMetric, centres: FloatArray
) -> tuple[float, list[float]]:
    """Return the largest cost of a point to its assigned centre, and the lexicographically smallest such point."""
    cost, block, position = _find_max_cost(
        blocks.values, blocks.sizes, blocks.boxes, labels, tuple(metric), centres, allocate_cost_buffers()
    )
    return cost, (blocks.values[block, :, position] + metric.origin).tolist()


def assign_labels_in_float64(
    blocks: PointBlocks, metric: DistanceMetric, centres: FloatArray, label_values: LabelArray
) -> LabelArray:
    """Return the element of `label_values` for each point's nearest centre, by either distance."""
    labels = np.empty((len(blocks.sizes), BLOCK_SIZE), label_values.dtype)
    buffers = np.empty(len(centres)), *allocate_cost_buffers()[1:]
    _assign_by_cost(blocks.values, blocks.boxes, tuple(metric), centres, label_values, *buffers, labels)
    return labels


def allocate_cost_buffers() -> CostBuffers:
    """Return the working arrays of `compute_assigned_costs`."""
    scratch_costs, costs = allocate_aligned((2, BLOCK_SIZE), np.float64)
    return allocate_class_masks(), scratch_costs, costs


@inline_kernel
def _compute_band_cost(value: float, centre_value: float, metric: MetricFields, band: int) -> float:
    origin, feature_weights, is_absolute = metric
    difference: float = (value + origin[band] - centre_value) * feature_weights[band]
    return abs(difference) if is_absolute else difference * difference


@inline_kernel
def _compute_costs(
    values: ValueArray, block: int, metric: MetricFields, centres: FloatArray, centre: int, costs: FloatArray
) -> None:
    """Store each point's cost to one centre. These are plain loops, because explicit vectors may fuse operations."""
    origin, feature_weights, is_absolute = metric
    for position in range(BLOCK_SIZE):
        costs[position] = 0.0
    for band in range(len(origin)):
        band_origin = origin[band]
        centre_value = centres[centre, band]
        weight = feature_weights[band]
        for position in range(BLOCK_SIZE):
            difference = (values[block, band, position] + band_origin - centre_value) * weight
            costs[position] += abs(difference) if is_absolute else difference * difference


@inline_kernel
def compute_assigned_costs(
    values: ValueArray,
    block: int,
    size: int,
    labels: LabelArray,
    metric: MetricFields,
    centres: FloatArray,
    buffers: CostBuffers,
) -> None:
    """Store each point's cost to its assigned centre in the last of the `buffers`."""
    masks, scratch_costs, costs = buffers
    start_class_iteration(size, masks)
    label, member_count = find_next_class(labels, block, masks)
    while member_count:
        _compute_costs(values, block, metric, centres, label, scratch_costs)
        for group in range(GROUP_COUNT):
            index = (group * LANE_COUNT,)
            member_costs = simd.load_vector(scratch_costs, index, LANE_COUNT)
            other_costs = simd.load_vector(costs, index, LANE_COUNT)
            simd.store_vector(costs, index, simd.select_lanes(masks[MEMBER_ROW, group], member_costs, other_costs))
        label, member_count = find_next_class(labels, block, masks)


@inline_kernel
def _bound_box_costs(
    boxes: ValueArray, block: int, metric: MetricFields, centres: FloatArray, centre: int
) -> tuple[float, float]:
    """Return the minimum and maximum cost of any point in a box. Rounding is monotonic, so they need no margin."""
    min_cost = max_cost = 0.0
    for band in range(boxes.shape[2]):
        centre_value = centres[centre, band]
        low_cost = _compute_band_cost(boxes[block, 0, band], centre_value, metric, band)
        high_cost = _compute_band_cost(boxes[block, 1, band], centre_value, metric, band)
        if not boxes[block, 0, band] + metric[0][band] <= centre_value <= boxes[block, 1, band] + metric[0][band]:
            min_cost += min(low_cost, high_cost)
        max_cost += max(low_cost, high_cost)
    return min_cost, max_cost


@inline_kernel
def _is_dominated(
    boxes: ValueArray, block: int, metric: MetricFields, centres: FloatArray, centre: int, nearest_centre: int
) -> bool:
    """Return whether `centre` costs more than `nearest_centre` everywhere in a box.

    In each band, the difference of the two costs is smallest at one end of the box.
    """
    min_excess = magnitude = 0.0
    for band in range(boxes.shape[2]):
        band_excess = np.inf
        for end in range(2):
            cost = _compute_band_cost(boxes[block, end, band], centres[centre, band], metric, band)
            nearest_cost = _compute_band_cost(boxes[block, end, band], centres[nearest_centre, band], metric, band)
            band_excess = min(band_excess, cost - nearest_cost)
            magnitude += cost + nearest_cost
        min_excess += band_excess
    return min_excess > 1e-9 * magnitude


@kernel
def _assign_by_cost(
    values: ValueArray,
    boxes: ValueArray,
    metric: MetricFields,
    centres: FloatArray,
    label_values: LabelArray,
    lower_bounds: FloatArray,
    min_costs: FloatArray,
    costs: FloatArray,
    labels: LabelArray,
) -> None:
    for block in range(len(labels)):
        nearest_centre = 0
        upper_bound = np.inf
        for centre in range(len(centres)):
            lower_bounds[centre], max_cost = _bound_box_costs(boxes, block, metric, centres, centre)
            if max_cost < upper_bound:
                nearest_centre = centre
                upper_bound = max_cost
        candidate_count = 0
        for centre in range(len(centres)):
            if lower_bounds[centre] > upper_bound or _is_dominated(
                boxes, block, metric, centres, centre, nearest_centre
            ):
                lower_bounds[centre] = np.inf
            else:
                candidate_count += 1
        simd.store_vector(labels, (block, 0), simd.fill_vector(label_values[nearest_centre], BLOCK_SIZE))
        if candidate_count == 1:
            continue
        for position in range(BLOCK_SIZE):
            min_costs[position] = np.inf
        for centre in range(len(centres)):
            if lower_bounds[centre] == np.inf:
                continue
            _compute_costs(values, block, metric, centres, centre, costs)
            for start in range(0, len(costs), LANE_COUNT):
                cost = simd.load_vector(costs, (start,), LANE_COUNT)
                min_cost = simd.load_vector(min_costs, (start,), LANE_COUNT)
                previous = simd.load_vector(labels, (block, start), LANE_COUNT)
                simd.store_vector(
                    labels, (block, start), simd.select_lanes(cost < min_cost, label_values[centre], previous)
                )
                simd.store_vector(min_costs, (start,), min(cost, min_cost))


@kernel
def _accumulate_distances(
    values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    labels: LabelArray,
    metric: MetricFields,
    targets: FloatArray,
    scales: FloatArray,
    power: int,
    buffers: CostBuffers,
    sums: LimbArray,
    minimum: FloatArray,
    maximum: FloatArray,
) -> None:
    masks, _, costs = buffers
    cost_power = 1 if metric[2] else 2
    for block in range(len(sizes)):
        start_class_iteration(sizes[block], masks)
        label, member_count = find_next_class(labels, block, masks)
        while member_count:
            for target in range(len(targets)):
                scale = scales[label, target]
                if not scale:
                    continue
                _compute_costs(values, block, metric, targets, target, costs)
                limbs = create_limb_vectors()
                low = simd.fill_vector(np.inf, TERM_COUNT)
                high = simd.fill_vector(0.0, TERM_COUNT)
                for start in range(0, len(costs), TERM_COUNT):
                    lanes = simd.load_vector(costs, (start,), TERM_COUNT)
                    members = masks[MEMBER_ROW, np.uint64(start // LANE_COUNT)] >> np.uint64(start % LANE_COUNT)
                    if power > cost_power:
                        lanes = lanes * lanes
                    elif power < cost_power:
                        lanes = simd.compute_sqrt(lanes)
                    lanes = simd.select_lanes(members, lanes * scale, 0.0)
                    low = simd.select_lanes(members, min(low, lanes), low)
                    high = max(high, lanes)
                    limbs = add_terms(limbs, simd.convert_vector(lanes, np.uint64), weights, (block, start))
                add_limb_vectors(sums, label, target, limbs)
                minimum[label, target] = min(minimum[label, target], simd.reduce_min(low))
                maximum[label, target] = max(maximum[label, target], simd.reduce_max(high))
            label, member_count = find_next_class(labels, block, masks)


@kernel
def _find_max_cost(
    values: ValueArray,
    sizes: IntArray,
    boxes: ValueArray,
    labels: LabelArray,
    metric: MetricFields,
    centres: FloatArray,
    buffers: CostBuffers,
) -> tuple[float, int, int]:
    costs = buffers[2]
    max_cost = -1.0
    best_block = best_position = 0
    for block in range(len(sizes)):
        # A point is no farther from its assigned centre than from the centre of the block's first point.
        if _bound_box_costs(boxes, block, metric, centres, labels[block, 0])[1] < max_cost:
            continue
        compute_assigned_costs(values, block, sizes[block], labels, metric, centres, buffers)
        for group in range(GROUP_COUNT):
            candidates = ~(simd.load_vector(costs, (group * LANE_COUNT,), LANE_COUNT) < max_cost)
            while candidates:
                lane, candidates = pop_first_lane(candidates)
                position = group * LANE_COUNT + lane
                is_better = position < sizes[block] and costs[position] > max_cost
                if position < sizes[block] and costs[position] == max_cost:
                    for band in range(values.shape[1]):
                        if values[block, band, position] != values[best_block, band, best_position]:
                            is_better = values[block, band, position] < values[best_block, band, best_position]
                            break
                if is_better:
                    max_cost = costs[position]
                    best_block = block
                    best_position = position
    return max_cost, best_block, best_position
