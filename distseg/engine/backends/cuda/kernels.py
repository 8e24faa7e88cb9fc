"""The CUDA kernels. One warp processes one block of points at a time, with `SLOT_COUNT` points in each lane.

The lanes first test the centres against the block's bounding box. If only one centre can be nearest, the block's points
are not read. Otherwise their costs for the remaining centres are computed by the method's own float64 arithmetic.

`parameters` has shape (band + 1, k + 2). A band's row holds the coordinates of the centres, the origin and the feature
weight, and the last row holds the radii. The compiler's cache detects changes to this file only, so it is not split.
"""

import math
from typing import Any

import numpy as np

from distseg.engine.backends.cuda.compiler import (
    ALL_LANES,
    WARP_SIZE,
    collect_votes,
    cuda,
    cuda_kernel,
    device_function,
    multiply_unfused,
)
from distseg.kernels.array_types import FloatArray, IntArray, ValueArray, WeightArray
from distseg.kernels.lanes import BLOCK_SIZE

SLOT_COUNT = BLOCK_SIZE // WARP_SIZE
SHUFFLE_STEP_COUNT = WARP_SIZE.bit_length() - 1
VALUE_LIMIT = 2**32  # Stored values and weights are below this.
RUN_LENGTH = 32  # The consecutive blocks whose active points are counted together.
# Times the band count plus 8, this exceeds the relative rounding error of a cost several times over.
ERROR_PER_BAND = 2.0**-49
MIN_DISTANCE = 1e-140  # Its square exceeds the error of any underflow.


@device_function
def _sum_lanes(value: Any) -> Any:
    for step in range(SHUFFLE_STEP_COUNT):
        value += cuda.shfl_xor_sync(ALL_LANES, value, 1 << step)
    return value


@device_function
def _find_lane_maximum(value: Any) -> Any:
    for step in range(SHUFFLE_STEP_COUNT):
        value = max(value, cuda.shfl_xor_sync(ALL_LANES, value, 1 << step))
    return value


@device_function
def _compute_corner_costs(
    boxes: ValueArray, block: int, band: int, parameters: FloatArray, centre: int, is_absolute: bool
) -> tuple[float, float]:
    """Return the terms that `band` adds to the costs of the box's lower and upper corner."""
    k = parameters.shape[1] - 2
    origin = parameters[band, k]
    lower = (np.float64(boxes[block, 0, band]) + origin - parameters[band, centre]) * parameters[band, k + 1]
    upper = (np.float64(boxes[block, 1, band]) + origin - parameters[band, centre]) * parameters[band, k + 1]
    return abs(lower) if is_absolute else lower * lower, abs(upper) if is_absolute else upper * upper


@device_function
def _find_reference_centre(boxes: ValueArray, block: int, lane: int, parameters: FloatArray, is_absolute: bool) -> Any:
    """Return the centre whose farthest corner of the box is nearest. The choice affects speed only."""
    min_cost = math.inf
    nearest = np.int32(0)
    for centre in range(lane, parameters.shape[1] - 2, WARP_SIZE):
        cost = 0.0
        for band in range(boxes.shape[2]):
            lower, upper = _compute_corner_costs(boxes, block, band, parameters, centre, is_absolute)
            cost += lower if lower > upper else upper
        if cost < min_cost:
            min_cost = cost
            nearest = np.int32(centre)
    score = np.float32(-min_cost)
    is_best = score == _find_lane_maximum(score)
    # A conditional expression here makes Python copy the shuffles into both branches, where the lanes diverge.
    return np.int64(_find_lane_maximum(cuda.selp(is_best, nearest, np.int32(0))))


@device_function
def _find_other_candidates(
    boxes: ValueArray, block: int, centre: int, parameters: FloatArray, reference: int, is_absolute: bool
) -> Any:
    """Return the mask of the lanes whose `centre` is not `reference` and may be as near to some point in the box."""
    band_count = boxes.shape[2]
    is_candidate = False
    if centre < parameters.shape[1] - 2 and centre != reference:
        # In each band the difference of the two costs is monotonic, so its minimum is at a corner of the box.
        min_difference = 0.0
        max_cost = 0.0
        max_reference_cost = 0.0
        for band in range(band_count):
            lower, upper = _compute_corner_costs(boxes, block, band, parameters, centre, is_absolute)
            reference_lower, reference_upper = _compute_corner_costs(
                boxes, block, band, parameters, reference, is_absolute
            )
            at_lower = lower - reference_lower
            at_upper = upper - reference_upper
            min_difference += at_lower if at_lower < at_upper else at_upper
            max_cost += lower if lower > upper else upper
            max_reference_cost += reference_lower if reference_lower > reference_upper else reference_upper
        tolerance = (band_count + 8) * ERROR_PER_BAND * (max_cost + max_reference_cost) + MIN_DISTANCE * MIN_DISTANCE
        radius = parameters[band_count, centre] + parameters[band_count, reference]
        if radius > 0:  # A difference of squared distances is the distances' difference times their sum.
            tolerance += radius * (math.sqrt(max_cost) + math.sqrt(max_reference_cost) + MIN_DISTANCE)
        is_candidate = min_difference <= tolerance
    return np.int64(collect_votes(is_candidate)) & ALL_LANES


@device_function
def _compute_costs(
    values: ValueArray, block: int, lane: int, parameters: FloatArray, centre: int, is_absolute: bool, costs: FloatArray
) -> None:
    """Store the cost of each of the lane's points, exactly as the method defines it."""
    k = parameters.shape[1] - 2
    for slot in range(SLOT_COUNT):
        costs[slot] = 0.0
    for band in range(values.shape[1]):
        coordinate = parameters[band, centre]
        origin = parameters[band, k]
        feature_weight = parameters[band, k + 1]
        row = values[block, band]
        for slot in range(SLOT_COUNT):
            difference = (np.float64(row[slot * WARP_SIZE + lane]) + origin - coordinate) * feature_weight
            costs[slot] += abs(difference) if is_absolute else multiply_unfused(difference, difference)


@device_function
def _assign_points(
    values: ValueArray,
    sizes: IntArray,
    boxes: ValueArray,
    block: int,
    lane: int,
    parameters: FloatArray,
    reference: int,
    is_absolute: bool,
    labels: IntArray,
    costs: FloatArray,
    min_costs: FloatArray,
) -> bool:
    """Store the nearest centres of the lane's points, and -1 for absent ones. Return whether the points were read."""
    is_mixed = False
    for slot in range(SLOT_COUNT):
        labels[slot] = reference if slot * WARP_SIZE + lane < sizes[block] else -1
    for first_centre in range(0, parameters.shape[1] - 2, WARP_SIZE):
        candidates = _find_other_candidates(boxes, block, first_centre + lane, parameters, reference, is_absolute)
        if candidates and not is_mixed:
            is_mixed = True
            _compute_costs(values, block, lane, parameters, reference, is_absolute, min_costs)
        while candidates:
            centre = first_centre + cuda.ffs(candidates) - 1
            candidates &= candidates - 1
            _compute_costs(values, block, lane, parameters, centre, is_absolute, costs)
            for slot in range(SLOT_COUNT):
                wins_tie = (costs[slot] == min_costs[slot]) & (centre < labels[slot])
                if (labels[slot] >= 0) & ((costs[slot] < min_costs[slot]) | wins_tie):
                    min_costs[slot] = costs[slot]
                    labels[slot] = centre
    return is_mixed


@device_function
def _find_next_label(labels: IntArray, previous_label: int, skipped_label: int) -> Any:
    """Return the warp's largest label below `previous_label` other than `skipped_label`, or -1."""
    label = np.int32(-1)
    for slot in range(SLOT_COUNT):
        if (labels[slot] != skipped_label) & (labels[slot] < previous_label):
            label = max(label, labels[slot])
    return np.int64(_find_lane_maximum(label))


@device_function
def _load_weights(
    weights: WeightArray, is_weighted: bool, block: int, lane: int, labels: Any, label: int, member_weights: IntArray
) -> Any:
    """Store the weights of the lane's points that have `label`, and 0 for the others. Return the warp's total."""
    total = np.int64(0)
    for slot in range(SLOT_COUNT):
        member_weights[slot] = 0
        if labels[slot] == label:
            member_weights[slot] = weights[block, slot * WARP_SIZE + lane] if is_weighted else np.uint32(1)
        total += np.int64(member_weights[slot])
    return _sum_lanes(total)


@device_function
def _sum_band(values: ValueArray, block: int, band: int, lane: int, member_weights: IntArray) -> Any:
    row = values[block, band]
    total = np.int64(0)
    for slot in range(SLOT_COUNT):
        total += np.int64(row[slot * WARP_SIZE + lane]) * np.int64(member_weights[slot])
    return _sum_lanes(total)


@device_function
def _multiply_limbs(left: Any, right: Any) -> tuple[Any, Any]:
    """Return the lower and the upper 32 bits of the product of two numbers below 2**32."""
    product = np.uint64(left) * np.uint64(right)
    return np.int64(product & np.uint64(VALUE_LIMIT - 1)), np.int64(product >> np.uint64(32))


@device_function
def _get_lane() -> Any:
    return np.int64(cuda.threadIdx.x) & (WARP_SIZE - 1)


@cuda_kernel
def sum_clusters(
    values: ValueArray,
    weights: WeightArray,
    sizes: IntArray,
    boxes: ValueArray,
    totals: IntArray,
    is_weighted: bool,
    parameters: FloatArray,
    is_absolute: bool,
    sums: IntArray,
) -> None:
    """Add each point to its nearest centre's row in one replica of `sums`, of shape (replica, centre, band + 1)."""
    lane = _get_lane()
    warp = cuda.grid(1) // WARP_SIZE
    replica = warp % sums.shape[0]
    band_count = values.shape[1]
    costs = cuda.local.array(SLOT_COUNT, np.float64)
    min_costs = cuda.local.array(SLOT_COUNT, np.float64)
    labels = cuda.local.array(SLOT_COUNT, np.int32)
    member_weights = cuda.local.array(SLOT_COUNT, np.uint32)
    for block in range(warp, len(sizes), cuda.gridsize(1) // WARP_SIZE):
        # The whole block goes to the reference centre, and the points that are nearer to another one then move.
        reference = _find_reference_centre(boxes, block, lane, parameters, is_absolute)
        for column in range(lane, band_count + 1, WARP_SIZE):
            cuda.atomic.add(sums, (replica, reference, column), totals[block, column])
        is_mixed = _assign_points(
            values, sizes, boxes, block, lane, parameters, reference, is_absolute, labels, costs, min_costs
        )
        moved_label = sums.shape[1]
        while is_mixed:
            moved_label = _find_next_label(labels, moved_label, reference)
            if moved_label < 0:
                break
            amount = _load_weights(weights, is_weighted, block, lane, labels, moved_label, member_weights)
            for column in range(band_count, -1, -1):
                if column < band_count:
                    amount = _sum_band(values, block, column, lane, member_weights)
                if lane == 0:
                    cuda.atomic.add(sums, (replica, moved_label, column), amount)
                    cuda.atomic.add(sums, (replica, reference, column), -amount)


@cuda_kernel
def compute_scatter(
    values: ValueArray,
    weights: WeightArray,
    sizes: IntArray,
    boxes: ValueArray,
    totals: IntArray,
    is_weighted: bool,
    parameters: FloatArray,
    is_absolute: bool,
    statistics: IntArray,
) -> None:
    """Update one replica of `statistics`, of shape (replica, centre, band, 5), which starts as zeros.

    The last axis holds three limbs of the sum of squares, the maximum, and `VALUE_LIMIT` minus the minimum.
    """
    lane = _get_lane()
    warp = cuda.grid(1) // WARP_SIZE
    replica = warp % statistics.shape[0]
    costs = cuda.local.array(SLOT_COUNT, np.float64)
    min_costs = cuda.local.array(SLOT_COUNT, np.float64)
    labels = cuda.local.array(SLOT_COUNT, np.int32)
    member_weights = cuda.local.array(SLOT_COUNT, np.uint32)
    for block in range(warp, len(sizes), cuda.gridsize(1) // WARP_SIZE):
        reference = _find_reference_centre(boxes, block, lane, parameters, is_absolute)
        _assign_points(values, sizes, boxes, block, lane, parameters, reference, is_absolute, labels, costs, min_costs)
        label = _find_next_label(labels, statistics.shape[1], -1)
        while label >= 0:
            _load_weights(weights, is_weighted, block, lane, labels, label, member_weights)
            for band in range(values.shape[1]):
                low = middle = high = maximum = complement = np.int64(0)
                for slot in range(SLOT_COUNT):
                    if labels[slot] == label:
                        value = np.int64(values[block, band, slot * WARP_SIZE + lane])
                        square_low, square_high = _multiply_limbs(value, value)
                        low_low, low_high = _multiply_limbs(square_low, member_weights[slot])
                        high_low, high_high = _multiply_limbs(square_high, member_weights[slot])
                        low += low_low
                        middle += low_high + high_low
                        high += high_high
                        maximum = max(maximum, value)
                        complement = max(complement, VALUE_LIMIT - value)
                low, middle, high = _sum_lanes(low), _sum_lanes(middle), _sum_lanes(high)
                maximum, complement = _find_lane_maximum(maximum), _find_lane_maximum(complement)
                if lane == 0:
                    cuda.atomic.add(statistics, (replica, label, band, 0), low)
                    cuda.atomic.add(statistics, (replica, label, band, 1), middle)
                    cuda.atomic.add(statistics, (replica, label, band, 2), high)
                    cuda.atomic.max(statistics, (replica, label, band, 3), maximum)
                    cuda.atomic.max(statistics, (replica, label, band, 4), complement)
            label = _find_next_label(labels, label, -1)


@cuda_kernel
def mark_active_points(
    values: ValueArray,
    sizes: IntArray,
    boxes: ValueArray,
    parameters: FloatArray,
    masks: WeightArray,
    block_counts: IntArray,
    run_counts: IntArray,
) -> None:
    """Mark the points that two or more centres can be nearest to, in `masks` of shape (block, slot), and count them."""
    lane = _get_lane()
    band_count = values.shape[1]
    error = (band_count + 8) * ERROR_PER_BAND
    costs = cuda.local.array(SLOT_COUNT, np.float64)
    # Each centre's distance lies in an interval. These are the lowest upper end and the two lowest lower ends.
    min_upper = cuda.local.array(SLOT_COUNT, np.float64)
    min_lower = cuda.local.array(SLOT_COUNT, np.float64)
    second_lower = cuda.local.array(SLOT_COUNT, np.float64)
    for block in range(cuda.grid(1) // WARP_SIZE, len(sizes), cuda.gridsize(1) // WARP_SIZE):
        reference = _find_reference_centre(boxes, block, lane, parameters, False)
        is_mixed = False
        for first_centre in range(0, parameters.shape[1] - 2, WARP_SIZE):
            candidates = _find_other_candidates(boxes, block, first_centre + lane, parameters, reference, False)
            while candidates:
                if is_mixed:
                    centre = first_centre + cuda.ffs(candidates) - 1
                    candidates &= candidates - 1
                else:
                    is_mixed = True
                    centre = reference
                    for slot in range(SLOT_COUNT):
                        min_upper[slot] = math.inf
                        min_lower[slot] = math.inf
                        second_lower[slot] = math.inf
                _compute_costs(values, block, lane, parameters, centre, False, costs)
                radius = parameters[band_count, centre] * (1 + error) + MIN_DISTANCE
                for slot in range(SLOT_COUNT):
                    distance = math.sqrt(costs[slot])
                    lower = distance * (1 - error) - radius
                    min_upper[slot] = min(min_upper[slot], distance * (1 + error) + radius)
                    second_lower[slot] = min(second_lower[slot], max(min_lower[slot], lower))
                    min_lower[slot] = min(min_lower[slot], lower)
        count = np.int64(0)
        if is_mixed:
            for slot in range(SLOT_COUNT):
                mask = collect_votes(second_lower[slot] <= min_upper[slot] and slot * WARP_SIZE + lane < sizes[block])
                count += np.int64(cuda.popc(mask))
                if lane == 0:
                    masks[block, slot] = mask
        if lane == 0:
            block_counts[block] = count
            if count:
                cuda.atomic.add(run_counts, block // RUN_LENGTH, count)


@cuda_kernel
def copy_marked_points(
    values: ValueArray,
    weights: WeightArray,
    is_weighted: bool,
    masks: WeightArray,
    block_counts: IntArray,
    run_offsets: IntArray,
    output_values: ValueArray,
    output_weights: WeightArray,
) -> None:
    """Copy the marked points to consecutive positions. Keeping their order keeps the new bounding boxes small."""
    lane = _get_lane()
    for block in range(cuda.grid(1) // WARP_SIZE, len(block_counts), cuda.gridsize(1) // WARP_SIZE):
        if block_counts[block] == 0:
            continue
        preceding_count = np.int64(0)
        for preceding_block in range(block - block % RUN_LENGTH + lane, block, WARP_SIZE):
            preceding_count += block_counts[preceding_block]
        offset = run_offsets[block // RUN_LENGTH] + _sum_lanes(preceding_count)
        for slot in range(SLOT_COUNT):
            mask = np.int64(masks[block, slot])
            if mask >> lane & 1:
                index = offset + np.int64(cuda.popc(mask & ((1 << lane) - 1)))
                position = slot * WARP_SIZE + lane
                for band in range(values.shape[1]):
                    output_values[index // BLOCK_SIZE, band, index % BLOCK_SIZE] = values[block, band, position]
                if is_weighted:
                    output_weights[index // BLOCK_SIZE, index % BLOCK_SIZE] = weights[block, position]
            offset += np.int64(cuda.popc(mask))


@cuda_kernel
def summarize_blocks(
    values: ValueArray,
    weights: WeightArray,
    sizes: IntArray,
    boxes: ValueArray,
    totals: IntArray,
    is_weighted: bool,
    point_count: int,
) -> None:
    """Store the sizes, boxes and totals of blocks that hold `point_count` consecutive points."""
    lane = _get_lane()
    band_count = values.shape[1]
    is_present = cuda.local.array(SLOT_COUNT, np.int32)
    member_weights = cuda.local.array(SLOT_COUNT, np.uint32)
    for block in range(cuda.grid(1) // WARP_SIZE, len(sizes), cuda.gridsize(1) // WARP_SIZE):
        size = min(BLOCK_SIZE, point_count - block * BLOCK_SIZE)
        for slot in range(SLOT_COUNT):
            is_present[slot] = 1 if slot * WARP_SIZE + lane < size else 0
        pixel_count = _load_weights(weights, is_weighted, block, lane, is_present, 1, member_weights)
        if lane == 0:
            sizes[block] = size
            totals[block, band_count] = pixel_count
        for band in range(band_count):
            minimum = maximum = np.int64(values[block, band, 0])
            for slot in range(SLOT_COUNT):
                if is_present[slot]:
                    value = np.int64(values[block, band, slot * WARP_SIZE + lane])
                    minimum = min(minimum, value)
                    maximum = max(maximum, value)
            minimum = -_find_lane_maximum(-minimum)
            maximum = _find_lane_maximum(maximum)
            total = _sum_band(values, block, band, lane, member_weights)
            if lane == 0:
                boxes[block, 0, band] = minimum
                boxes[block, 1, band] = maximum
                totals[block, band] = total
