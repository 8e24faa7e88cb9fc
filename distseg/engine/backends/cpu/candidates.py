"""Selection of the centres that can be nearest to a point of each block, from the block's bounding box.

Each centre may move by up to its radius. The test runs in float32 on 16 blocks at a time, and keeps every centre that
rounding leaves in doubt.
"""

import numpy as np
from numpy.typing import NDArray

from distseg.kernels import simd
from distseg.kernels.array_types import Float32Array, FloatArray, PairArray, ValueArray
from distseg.kernels.blocks import IndexedBlocks
from distseg.kernels.jit import inline_kernel, vector_kernel
from distseg.kernels.lanes import BATCH_SIZE, EMPTY_MASK, create_prefix_mask
from distseg.kernels.metric import DistanceMetric

MANY_CANDIDATES = -1  # The block has more than two candidates.
PAIR_LANE_COUNT = 2 * BATCH_SIZE
MIN_DISTANCE = np.float32(1e-15)  # The square of this distance does not underflow in float32.
FLOAT32_EPSILON = 2.0**-23  # Twice the relative rounding error.


# (block, 2): the lowest and the highest candidate of each block, or MANY_CANDIDATES
# (batch, centre): one bit per block of the batch, valid for the blocks with MANY_CANDIDATES
type Candidates = tuple[PairArray, NDArray[np.uint16]]

_NO_PARENTS: Candidates = np.empty((0, 2), np.int16), np.empty((0, 0), np.uint16)


def find_candidates(
    points: IndexedBlocks, metric: DistanceMetric, centres: FloatArray, radii: FloatArray
) -> Candidates:
    """Return the candidates of each block. A block that already has a pair keeps it."""
    if points.projection:
        metric, centres, radii = points.projection.project_centres(metric, centres, radii)
    k, band_count = centres.shape
    buffers = (
        np.empty(k + 1, np.uint32),
        np.empty((k, band_count), np.float32),
        np.empty((3, band_count, BATCH_SIZE), np.float32),
        np.empty((k, BATCH_SIZE), np.float32),
    )
    candidates = _NO_PARENTS
    for boxes, known_pairs in (points.batch_boxes, None), ((points.projection or points.blocks).boxes, points.pairs):
        if boxes is not None:
            parents = candidates
            pairs = np.full((len(boxes), 2), MANY_CANDIDATES, np.int16) if known_pairs is None else known_pairs.copy()
            candidates = pairs, np.empty((-(-len(boxes) // BATCH_SIZE), k), np.uint16)
            _find_candidates(
                boxes, metric.origin, metric.feature_weights, centres, radii, *parents, *buffers, *candidates
            )
    return candidates


@inline_kernel
def get_relative_error(band_count: int) -> np.float32:
    """Return a bound on the relative error of a float32 sum of `band_count` products."""
    return np.float32((band_count + 16) * FLOAT32_EPSILON)


@inline_kernel
def list_candidates(pairs: PairArray, masks: NDArray[np.uint16], block: int, indices: NDArray[np.uint32]) -> int:
    """Store the candidates of `block` in `indices`, in ascending order, and return their count."""
    if pairs[block, 0] != MANY_CANDIDATES:
        indices[0] = pairs[block, 0]
        indices[1] = pairs[block, 1]
        return 1 if pairs[block, 0] == pairs[block, 1] else 2
    count = 0
    for centre in range(masks.shape[1]):
        indices[np.uint64(count)] = centre
        count += masks[block // BATCH_SIZE, centre] >> block % BATCH_SIZE & 1
    return count


@inline_kernel
def is_uniform_batch(pairs: PairArray, block: int) -> bool:
    """Return whether the `BATCH_SIZE` blocks from `block` on all have the same single candidate."""
    centre = pairs[np.uint64(block), 0]
    matches = simd.load_vector(pairs, (block, 0), PAIR_LANE_COUNT) == centre
    return bool(centre != MANY_CANDIDATES and matches == create_prefix_mask(PAIR_LANE_COUNT))


@inline_kernel
def find_next_mixed_block(pairs: PairArray, block: int) -> int:
    """Return the first block from `block` on that has several candidates, or the block count."""
    while block < len(pairs) and pairs[np.uint64(block), 0] == pairs[np.uint64(block), 1] != MANY_CANDIDATES:
        block += BATCH_SIZE if block + BATCH_SIZE <= len(pairs) and is_uniform_batch(pairs, block) else 1
    return block


@vector_kernel
def _find_candidates(
    boxes: ValueArray,
    origin: FloatArray,
    feature_weights: FloatArray,
    centres: FloatArray,
    radii: FloatArray,
    parent_pairs: PairArray,
    parent_masks: NDArray[np.uint16],
    indices: NDArray[np.uint32],
    positions: Float32Array,
    geometry: Float32Array,
    squared_distances: Float32Array,
    pairs: PairArray,
    masks: NDArray[np.uint16],
) -> None:
    """Drop each centre that loses, everywhere in a box, to the centre nearest the middle of that box.

    Only the candidates of a batch's own box, its parent, are considered, if they are given.
    `positions` holds the centres, and `geometry` the middles, half-widths and nearest centres of a batch of boxes.
    All are weighted and relative to centre 0, so that an offset common to all values costs no precision.
    """
    k, band_count = centres.shape
    error = get_relative_error(band_count)
    for centre in range(k):
        indices[centre] = centre
        for band in range(band_count):
            positions[centre, band] = (centres[centre, band] - centres[0, band]) * feature_weights[band]
    for start in range(0, len(boxes), BATCH_SIZE):
        size = min(BATCH_SIZE, len(boxes) - start)
        batch = start // BATCH_SIZE
        centre_count = list_candidates(parent_pairs, parent_masks, batch, indices) if len(parent_pairs) else k
        if centre_count == 1 and size == BATCH_SIZE:
            simd.store_vector(pairs, (start, 0), simd.fill_vector(np.int16(indices[0]), PAIR_LANE_COUNT))
            continue
        unknown = EMPTY_MASK
        for lane in range(size):
            unknown |= np.uint64(pairs[np.uint64(start + lane), 0] == MANY_CANDIDATES) << np.uint64(lane)
        if not unknown:
            continue
        half_diagonal, position_error = _load_boxes(boxes, start, origin, feature_weights, centres, geometry)
        min_squared, nearest_radius = _find_nearest_centres(
            indices, centre_count, positions, radii, geometry, squared_distances
        )
        # The nearest centre is within this distance of every point in the box, and another centre
        # is within its own distance from the middle plus the half-diagonal.
        nearest_bound = simd.compute_sqrt(min_squared) + half_diagonal + half_diagonal
        slack = nearest_radius + position_error
        count = first = last = simd.fill_vector(np.uint16(0), BATCH_SIZE)
        for centre in range(k):
            masks[batch, centre] = 0
        for slot in range(centre_count):
            centre = indices[slot]
            squared = simd.load_vector(squared_distances, (centre, 0), BATCH_SIZE)
            radius = np.float32(radii[centre])
            distance_limit = (nearest_bound + slack + radius) * (np.float32(1) + error + error)
            # A comparison with NaN or between infinities is false, which keeps the centre after an overflow.
            keeps = unknown & ~(squared > distance_limit * distance_limit)
            if keeps:
                # The difference of two squared distances is linear in the point, so it is smallest at a corner of
                # the box (Kanungo et al., 2002). Divided by the sum of the distances, it must exceed both radii.
                variation = simd.fill_vector(np.float32(0), BATCH_SIZE)
                for band in range(band_count):
                    difference = simd.load_vector(geometry, (2, band, 0), BATCH_SIZE) - positions[centre, band]
                    variation += simd.compute_abs(difference) * simd.load_vector(geometry, (1, band, 0), BATCH_SIZE)
                distance_sum = simd.compute_sqrt(squared) + nearest_bound
                tolerance = distance_sum * (error + error) + slack + radius
                keeps &= ~(squared - min_squared - variation - variation > tolerance * distance_sum)
                first = simd.select_lanes(keeps & (count == 0), centre, first)
                last = simd.select_lanes(keeps, centre, last)
                count = simd.select_lanes(keeps, count + 1, count)
                masks[batch, centre] = keeps
        has_pair = unknown & (count < 3) & create_prefix_mask(size)
        for lane in range(size):
            if has_pair >> np.uint64(lane) & np.uint64(1):
                pairs[np.uint64(start + lane), 0] = simd.get_lane(first, lane)
                pairs[np.uint64(start + lane), 1] = simd.get_lane(last, lane)


@inline_kernel
def _load_boxes(
    boxes: ValueArray,
    start: int,
    origin: FloatArray,
    feature_weights: FloatArray,
    centres: FloatArray,
    geometry: Float32Array,
) -> tuple[simd.Vector, simd.Vector]:
    """Store the middles and half-widths of a batch of boxes. Return their half-diagonals and rounding errors."""
    squared_diagonal = squared_norm = simd.fill_vector(np.float32(0), BATCH_SIZE)
    for band in range(len(origin)):
        minimum = simd.gather_vector(boxes, (start, 0, band), 2 * len(origin), len(boxes) - 1 - start, BATCH_SIZE)
        maximum = simd.gather_vector(boxes, (start, 1, band), 2 * len(origin), len(boxes) - 1 - start, BATCH_SIZE)
        lower = simd.convert_vector(minimum, np.float64) + origin[band] - centres[0, band]
        upper = simd.convert_vector(maximum, np.float64) + origin[band] - centres[0, band]
        middle = simd.convert_vector((upper + lower) * (0.5 * feature_weights[band]), np.float32)
        half_width = simd.convert_vector((upper - lower) * (0.5 * feature_weights[band]), np.float32)
        simd.store_vector(geometry, (0, band, 0), middle)
        simd.store_vector(geometry, (1, band, 0), half_width)
        squared_norm += middle * middle
        squared_diagonal += half_width * half_width
    # Rounding moves the middle, and a centre near it, by less than 2**-23 times the norm of the middle.
    position_error = simd.compute_sqrt(squared_norm) * np.float32(4 * FLOAT32_EPSILON) + MIN_DISTANCE
    return simd.compute_sqrt(squared_diagonal), position_error


@inline_kernel
def _find_nearest_centres(
    indices: NDArray[np.uint32],
    centre_count: int,
    positions: Float32Array,
    radii: FloatArray,
    geometry: Float32Array,
    squared_distances: Float32Array,
) -> tuple[simd.Vector, simd.Vector]:
    """Store each listed centre's squared distance to each middle, and the position of the nearest centre.

    Return the squared distance and the radius of the nearest centre.
    """
    band_count = positions.shape[1]
    min_squared = simd.fill_vector(np.float32(np.inf), BATCH_SIZE)
    nearest = simd.fill_vector(indices[0], BATCH_SIZE)
    for slot in range(centre_count):
        centre = indices[slot]
        squared = simd.fill_vector(np.float32(0), BATCH_SIZE)
        for band in range(band_count):
            difference = simd.load_vector(geometry, (0, band, 0), BATCH_SIZE) - positions[centre, band]
            squared += difference * difference
        simd.store_vector(squared_distances, (centre, 0), squared)
        nearest = simd.select_lanes(squared < min_squared, centre, nearest)
        min_squared = min(squared, min_squared)
    nearest_radius = simd.fill_vector(np.float32(0), BATCH_SIZE)
    remaining = create_prefix_mask(BATCH_SIZE)
    while remaining:
        centre = simd.get_lane(nearest, simd.find_first_lane(remaining))
        matches = nearest == centre
        remaining &= ~matches
        nearest_radius = simd.select_lanes(matches, radii[centre], nearest_radius)
        for band in range(band_count):
            previous = simd.load_vector(geometry, (2, band, 0), BATCH_SIZE)
            simd.store_vector(geometry, (2, band, 0), simd.select_lanes(matches, positions[centre, band], previous))
    return min_squared, nearest_radius
