"""The float32 test of which of a block's candidates can be nearest to each of its points.

Each `screen_` function stores one row of masks per candidate in `members`. A point is marked for every candidate that
can be its nearest centre, given the rounding errors and the radius by which each centre may move. Coordinates are
relative to the lower corner of the block's box, so that the errors scale with distances and not with values.

`next_block` is prefetched, because the processor cannot predict which blocks a pass skips.
Every test is written so that an overflow, which makes its comparison false, marks the point.
"""

import numpy as np
from numpy.typing import NDArray

from distseg.engine.backends.cpu.candidates import MIN_DISTANCE, get_relative_error
from distseg.kernels import simd
from distseg.kernels.array_types import Float32Array, FloatArray, MaskArray, ValueArray
from distseg.kernels.jit import inline_kernel
from distseg.kernels.lanes import GROUP_COUNT, LANE_COUNT, allocate_aligned

# values, boxes, origin, feature_weights, centres
type ScreeningInputs = tuple[ValueArray, ValueArray, FloatArray, FloatArray, FloatArray]
# candidate indices, members, per-band coefficients, per-lane values
type ScreeningBuffers = tuple[NDArray[np.uint32], MaskArray, Float32Array, Float32Array]

HALF_GROUP = LANE_COUNT // 2
HALF_GROUP_MASK = np.uint64(2**HALF_GROUP - 1)
FLOAT64_ERROR_RATIO = 2.0**-27  # Times the float32 error bound, this exceeds the method's own float64 error.
MIN_NORMAL = np.float32(1e-30)  # This exceeds the error of any float32 underflow.


def allocate_screening_buffers(k: int, band_count: int) -> ScreeningBuffers:
    """Return the working arrays for `k` centres."""
    return (
        np.empty(k + 1, np.uint32),
        np.empty((k + 1, GROUP_COUNT), np.uint64),
        np.empty((k + 2, band_count), np.float32),
        allocate_aligned((band_count + k, HALF_GROUP), np.float32),
    )


@inline_kernel
def _load_half_group(inputs: ScreeningInputs, block: int, next_block: int, band: int, start: int) -> simd.Vector:
    values, boxes = inputs[:2]
    simd.prefetch_vector(values, (next_block, band, start), HALF_GROUP)
    return simd.convert_deinterleaved(
        simd.load_vector(values, (block, band, start), HALF_GROUP) - boxes[block, 0, band]
    )


@inline_kernel
def _store_unmarked(members: MaskArray, slot: int, start: int, mask: np.uint64) -> None:
    """Mark the points of the half group at `start` that `mask` does not. The lower half must be stored first."""
    group = np.uint64(start) // np.uint64(LANE_COUNT)
    if start & HALF_GROUP:
        members[slot, group] |= ~mask << np.uint64(HALF_GROUP)
    else:
        members[slot, group] = ~mask & HALF_GROUP_MASK


@inline_kernel
def _compute_bisector(inputs: ScreeningInputs, buffers: ScreeningBuffers, block: int) -> tuple[np.float32, np.float32]:
    """Express half the difference of the squared distances to two candidates as `normal @ offsets - threshold`.

    Store `normal` in row 0 of the coefficients. Return `threshold` and a bound on the error of the expression.
    """
    _, boxes, origin, feature_weights, centres = inputs
    indices, _, coefficients, _ = buffers
    threshold = squared_scale = 0.0
    magnitude = np.float32(0)
    for band in range(len(origin)):
        corner = boxes[block, 0, band] + origin[band]
        first = (centres[indices[0], band] - corner) * feature_weights[band]
        second = (centres[indices[1], band] - corner) * feature_weights[band]
        width = np.float64(boxes[block, 1, band] - boxes[block, 0, band])
        coefficients[0, band] = (second - first) * feature_weights[band]
        threshold += 0.5 * (second - first) * (second + first)
        squared_scale += first * first + second * second + (width * feature_weights[band]) ** 2
        magnitude += np.float32(width) * (abs(coefficients[0, band]) + MIN_NORMAL)
    magnitude += np.float32(abs(threshold) + squared_scale * FLOAT64_ERROR_RATIO)
    # Doubling makes the bound overflow before any partial sum does.
    return np.float32(threshold), (magnitude + magnitude) * (
        get_relative_error(len(origin)) / np.float32(4)
    ) + MIN_NORMAL


@inline_kernel
def screen_fixed_pair(
    inputs: ScreeningInputs, buffers: ScreeningBuffers, block: int, next_block: int, size: int
) -> None:
    """Screen a block against two candidates that do not move, with one dot product per point."""
    values, boxes = inputs[:2]
    _, members, coefficients, _ = buffers
    threshold, error = _compute_bisector(inputs, buffers, block)
    for group in range((size + LANE_COUNT - 1) // LANE_COUNT):
        margin = simd.fill_vector(-threshold, LANE_COUNT)
        for band in range(values.shape[1]):
            simd.prefetch_vector(values, (next_block, band, group * LANE_COUNT), LANE_COUNT)
            lanes = simd.load_vector(values, (block, band, group * LANE_COUNT), LANE_COUNT) - boxes[block, 0, band]
            margin += simd.convert_deinterleaved(lanes) * coefficients[0, band]
        members[0, group] = ~simd.compare_deinterleaved(margin, error, values)
        members[1, group] = ~simd.compare_deinterleaved(simd.fill_vector(-error, LANE_COUNT), margin, values)


@inline_kernel
def screen_moving_pair(
    inputs: ScreeningInputs, radii: FloatArray, buffers: ScreeningBuffers, block: int, next_block: int, size: int
) -> None:
    """Screen a block against two candidates that can move. A point with only one possible centre stays unmarked.

    With distances `a` and `b`, the margin is `(a - b) * (a + b) / 2`, and `(a + b) / 2` is at most the root of the
    squared distance to the midpoint plus a quarter of the squared distance between the candidates.
    """
    values, boxes, origin, feature_weights, centres = inputs
    indices, members, coefficients, _ = buffers
    threshold, error = _compute_bisector(inputs, buffers, block)
    squared_half_gap = extent = 0.0
    for band in range(len(origin)):
        first = centres[indices[0], band]
        half_gap = 0.5 * (centres[indices[1], band] - first)
        coefficients[1, band] = feature_weights[band]
        coefficients[2, band] = (first - (boxes[block, 0, band] + origin[band]) + half_gap) * feature_weights[band]
        squared_half_gap += (half_gap * feature_weights[band]) ** 2
        extent += (boxes[block, 1, band] - boxes[block, 0, band]) * feature_weights[band]
    relative_error = get_relative_error(len(origin))
    radius = np.float32(radii[indices[0]] + radii[indices[1]]) * (np.float32(1) + relative_error)
    error += radius * (np.float32(extent) * relative_error + MIN_DISTANCE)
    squared_radius = max(radius * radius, MIN_NORMAL)
    for start in range(0, size, HALF_GROUP):
        margin = simd.fill_vector(-threshold, HALF_GROUP)
        squared = simd.fill_vector(np.float32(squared_half_gap), HALF_GROUP)
        for band in range(len(origin)):
            offsets = _load_half_group(inputs, block, next_block, band, start)
            margin += offsets * coefficients[0, band]
            difference = offsets * coefficients[1, band] - coefficients[2, band]
            squared += difference * difference
        excess = max(simd.compute_abs(margin) - error, np.float32(0))
        is_inactive = simd.compare_deinterleaved(excess * excess, squared * squared_radius + MIN_NORMAL, values)
        _store_unmarked(members, 0, start, is_inactive)
        _store_unmarked(members, 1, start, is_inactive)


@inline_kernel
def screen_candidates(
    inputs: ScreeningInputs,
    radii: FloatArray,
    buffers: ScreeningBuffers,
    candidate_count: int,
    block: int,
    next_block: int,
    size: int,
) -> None:
    """Screen a block against any number of candidates, by their distances."""
    values, boxes, origin, feature_weights, centres = inputs
    indices, members, positions, lane_values = buffers
    band_count = len(origin)
    squared_diagonal = 0.0
    for band in range(band_count):
        squared_diagonal += ((boxes[block, 1, band] - boxes[block, 0, band]) * feature_weights[band]) ** 2
        corner = boxes[block, 0, band] + origin[band]
        for slot in range(candidate_count):
            positions[slot, band] = (centres[indices[slot], band] - corner) * feature_weights[band]
    relative_error = get_relative_error(band_count)
    absolute_error = relative_error * np.float32(np.sqrt(squared_diagonal)) + MIN_DISTANCE
    stretch = np.float32(1) + relative_error
    for start in range(0, size, HALF_GROUP):
        for band in range(band_count):
            offsets = _load_half_group(inputs, block, next_block, band, start)
            simd.store_vector(lane_values, (band, 0), offsets * feature_weights[band])
        min_squared = simd.fill_vector(np.float32(np.inf), HALF_GROUP)
        nearest_radius = simd.fill_vector(np.float32(0), HALF_GROUP)
        for slot in range(candidate_count):
            squared = simd.fill_vector(np.float32(0), HALF_GROUP)
            for band in range(band_count):
                difference = simd.fill_vector(positions[slot, band], HALF_GROUP) - simd.load_vector(
                    lane_values, (band, 0), HALF_GROUP
                )
                squared += difference * difference
            simd.store_vector(lane_values, (band_count + slot, 0), squared)
            nearest_radius = simd.select_lanes(squared < min_squared, radii[indices[slot]], nearest_radius)
            min_squared = min(squared, min_squared)
        max_nearest_distance = (simd.compute_sqrt(min_squared) + nearest_radius + absolute_error) * stretch
        for slot in range(candidate_count):
            limit = max_nearest_distance + np.float32(radii[indices[slot]]) * stretch
            squared = simd.load_vector(lane_values, (band_count + slot, 0), HALF_GROUP)
            _store_unmarked(members, slot, start, simd.compare_deinterleaved(squared, limit * limit, values))
