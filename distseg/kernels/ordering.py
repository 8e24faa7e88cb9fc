"""In-place sorting of blocks of points into the order of a k-d tree's leaves.

Every order gives the same clustering. This one keeps bounding boxes small, so that most blocks are assigned
to a centre by their box alone.
"""

import numpy as np

from distseg.kernels import simd
from distseg.kernels.array_types import Float32Array, FloatArray, IntArray, MaskArray, ValueArray, WeightArray
from distseg.kernels.blocks import PointBlocks
from distseg.kernels.jit import inline_kernel, vector_kernel
from distseg.kernels.lanes import (
    BATCH_SIZE,
    BLOCK_SIZE,
    EMPTY_MASK,
    GROUP_COUNT,
    LANE_COUNT,
    allocate_aligned,
    limit_lanes,
)

MAX_TREE_DEPTH = 256
MAX_BAND_COUNT = 32  # The bands that a node can be split along. A tree is seldom deeper than this.
PROBE_LENGTH = 8
SAMPLE_LANE_COUNT = 32
MAX_PROBE_COUNT = 64  # The runs of points from which a node's variances are estimated.
# A point's key is one byte: its projection onto the direction of the split, standardised within the node.
MEAN_KEY = 128
KEYS_PER_DEVIATION = 48
MIN_CHILD_FRACTION = 1 / 8  # This bounds the depth of the tree.
# The search for a threshold stops when this fraction of the node's points lies between its bounds.
THRESHOLD_TOLERANCE = 1 / 32
# A child has fewer than two blocks of points waiting when it receives one more, and a store can overrun.
STAGING_LENGTH = 3 * BLOCK_SIZE + LANE_COUNT


def sort_blocks(
    blocks: PointBlocks, feature_weights: FloatArray, directions: FloatArray | None = None, leaf_block_count: int = 1
) -> None:
    """Sort the values and weights of the full blocks, in place. Only the last block may be partly filled.

    The blocks become about equally wide in their projections onto each of the (direction, band) `directions`,
    which are the bands by default. A node of up to `leaf_block_count` blocks is not split.
    """
    if directions is None:
        directions = _select_widest_bands(blocks, feature_weights)
    block_count = int(np.count_nonzero(blocks.sizes == BLOCK_SIZE))
    # An array without rows stands for absent weights, so that one compiled kernel serves both cases.
    weights = np.empty((0, 0, BLOCK_SIZE), np.uint32) if blocks.weights is None else blocks.weights[:, None]
    _build_tree(
        blocks.values,
        weights,
        block_count,
        leaf_block_count,
        (directions * feature_weights).astype(np.float32),
        allocate_aligned((blocks.values.shape[1], MAX_PROBE_COUNT * PROBE_LENGTH), np.float32),
        allocate_aligned((block_count, BLOCK_SIZE), np.uint8),
        allocate_aligned((2, blocks.values.shape[1], STAGING_LENGTH), blocks.values.dtype),
        allocate_aligned((2, weights.shape[1], STAGING_LENGTH), np.uint32),
        np.empty((block_count, GROUP_COUNT), np.uint64),
        np.empty((MAX_TREE_DEPTH, 2), np.int64),
        np.empty((3, 2), np.int64),
    )


def _select_widest_bands(blocks: PointBlocks, feature_weights: FloatArray) -> FloatArray:
    """Return the unit vectors of up to `MAX_BAND_COUNT` bands, by their deviations over the blocks' first points."""
    bands = np.arange(len(feature_weights))
    if len(bands) <= MAX_BAND_COUNT or not len(blocks.values):
        return np.eye(min(len(bands), MAX_BAND_COUNT), len(bands))
    sample = blocks.values[:: len(blocks.values) // MAX_PROBE_COUNT + 1, :, 0]
    widest = np.argsort(sample.std(axis=0) * feature_weights)[-MAX_BAND_COUNT:]
    return np.asarray(np.equal.outer(widest, bands), np.float64)


@vector_kernel
def _build_tree(
    values: ValueArray,
    weights: WeightArray,
    block_count: int,
    leaf_block_count: int,
    directions: Float32Array,
    sample: Float32Array,
    keys: ValueArray,
    staged_values: ValueArray,
    staged_weights: WeightArray,
    masks: MaskArray,
    stack: IntArray,
    cursors: IntArray,
) -> None:
    """Split ranges of blocks depth first, each near the mean of its widest direction."""
    stack[0, 0] = 0
    stack[0, 1] = block_count
    depth = 1
    while depth:
        depth -= 1
        start = stack[depth, 0]
        stop = stack[depth, 1]
        if stop - start <= leaf_block_count:
            continue
        direction, mean, deviation = _find_widest_direction(values, start, stop, directions, sample)
        _compute_keys(values, start, stop, directions, direction, mean, deviation, keys)
        middle = _mark_left_child(keys, start, stop, masks)
        _partition_points(values, weights, start, stop, masks, staged_values, staged_weights, cursors)
        stack[depth, 0] = stack[depth + 1, 1] = middle
        stack[depth + 1, 0] = start
        depth += 2


@inline_kernel
def _find_widest_direction(
    values: ValueArray, start: int, stop: int, directions: Float32Array, sample: Float32Array
) -> tuple[int, float, float]:
    """Return the direction with the largest deviation in a sample of the node, and its mean and deviation.

    The mean is relative to the node's first point.
    """
    probe_count = min(MAX_PROBE_COUNT, 4 * (stop - start))
    stride = (stop - start) * BLOCK_SIZE // probe_count & -PROBE_LENGTH
    for band in range(values.shape[1]):
        pivot = np.float32(values[start, band, 0])
        for probe in range(probe_count):
            index = start + probe * stride // BLOCK_SIZE, band, probe * stride % BLOCK_SIZE
            lanes = simd.convert_vector(simd.load_vector(values, index, PROBE_LENGTH), np.float32) - pivot
            simd.store_vector(sample, (band, probe * PROBE_LENGTH), lanes)
    sample_size = probe_count * PROBE_LENGTH
    widest = (0, 0.0, 0.0)
    for direction in range(len(directions)):
        sums = squares = simd.fill_vector(np.float32(0), SAMPLE_LANE_COUNT)
        for position in range(0, sample_size, SAMPLE_LANE_COUNT):
            projections = simd.fill_vector(np.float32(0), SAMPLE_LANE_COUNT)
            for band in range(values.shape[1]):
                if directions[direction, band]:
                    offsets = simd.load_vector(sample, (band, position), SAMPLE_LANE_COUNT)
                    projections += offsets * directions[direction, band]
            sums += projections
            squares += projections * projections
        mean = simd.reduce_sum(sums) / sample_size
        variance = simd.reduce_sum(squares) / sample_size - mean * mean
        if variance > widest[2]:
            widest = (direction, mean, variance)
    return widest[0], widest[1], np.sqrt(widest[2])


@inline_kernel
def _compute_keys(
    values: ValueArray,
    start: int,
    stop: int,
    directions: Float32Array,
    direction: int,
    mean: float,
    deviation: float,
    keys: ValueArray,
) -> None:
    for band in range(values.shape[1]):
        mean += values[start, band, 0] * np.float64(directions[direction, band])
    scale = np.float32(KEYS_PER_DEVIATION / deviation)
    for block in range(start, stop):
        for group in range(GROUP_COUNT):
            projections = simd.fill_vector(np.float32(-mean), LANE_COUNT)
            for band in range(values.shape[1]):
                if directions[direction, band]:
                    lanes = simd.load_vector(values, (block, band, group * LANE_COUNT), LANE_COUNT)
                    projections += simd.convert_vector(lanes, np.float32) * directions[direction, band]
            # A constant node gives NaN, which `max` replaces.
            clipped = min(max(projections * scale + MEAN_KEY, 0), 255)
            simd.store_vector(keys, (block, group * LANE_COUNT), simd.convert_vector(clipped, np.uint8))


@inline_kernel
def _mark_at_most(keys: ValueArray, block: int, group: int, threshold: int) -> np.uint64:
    exceeds = simd.load_vector(keys, (block, group * LANE_COUNT), LANE_COUNT) > threshold
    mask: np.uint64 = ~exceeds if threshold >= 0 else EMPTY_MASK
    return mask


@inline_kernel
def _mark_left_child(keys: ValueArray, start: int, stop: int, masks: MaskArray) -> int:
    """Mark whole blocks' worth of the points with the smallest keys. Return the end of those blocks."""
    point_count = (stop - start) * BLOCK_SIZE
    # At most `left_count` keys are at or below `lower`, and more are at or below `upper`.
    lower = -1
    upper = 255
    lower_count = left_count = 0
    upper_count = point_count
    guess = MEAN_KEY
    step = KEYS_PER_DEVIATION // 16
    while upper - lower > 1 and upper_count - lower_count > point_count * THRESHOLD_TOLERANCE:
        threshold = guess if lower < guess < upper else (lower + upper) >> 1
        count = 0
        for block in range(start, stop):
            for group in range(GROUP_COUNT):
                count += simd.count_set_lanes(_mark_at_most(keys, block, group, threshold))
        if not left_count:
            left_count = _round_child_size(count, point_count)
        if count <= left_count:
            lower = threshold
            lower_count = count
            guess = threshold + step
        else:
            upper = threshold
            upper_count = count
            guess = threshold - step
        step = min(2 * step, upper)
    shortfall = left_count - lower_count
    for block in range(start, stop):
        for group in range(GROUP_COUNT):
            mask = _mark_at_most(keys, block, group, lower)
            if shortfall:
                undecided = limit_lanes(_mark_at_most(keys, block, group, upper) & ~mask, shortfall)
                shortfall -= simd.count_set_lanes(undecided)
                mask |= undecided
            masks[block, group] = mask
    return start + left_count // BLOCK_SIZE


@inline_kernel
def _round_child_size(preferred_count: int, point_count: int) -> int:
    """Round a child's point count to whole batches or, within a batch, to whole blocks."""
    unit = BATCH_SIZE * BLOCK_SIZE if point_count > BATCH_SIZE * BLOCK_SIZE else BLOCK_SIZE
    fraction = min(max(preferred_count / point_count, MIN_CHILD_FRACTION), 1 - MIN_CHILD_FRACTION)
    return min(max(int(fraction * point_count / unit + 0.5), 1), (point_count - 1) // unit) * unit


@inline_kernel
def _partition_points(
    values: ValueArray,
    weights: WeightArray,
    start: int,
    stop: int,
    masks: MaskArray,
    staged_values: ValueArray,
    staged_weights: WeightArray,
    cursors: IntArray,
) -> None:
    """Move the marked points to the first blocks of the range, and the others to the last.

    Blocks are read from both ends into one staging buffer per child. A child writes a block when it has the points
    and its end has a block that was read. A child that has only the points gets the next read.
    """
    next_read = cursors[0]
    next_write = cursors[1]
    staged_counts = cursors[2]
    next_read[0] = next_write[0] = start
    next_read[1] = next_write[1] = stop - 1
    staged_counts[0] = staged_counts[1] = 0
    for unread_count in range(stop - start - 1, -1, -1):
        end = np.uint64(staged_counts[1] > staged_counts[0])
        block = next_read[end]
        next_read[end] += 1 - 2 * np.int64(end)
        for child in range(2):
            for group in range(GROUP_COUNT):
                mask = ~masks[block, group] if child else masks[block, group]
                _stage_points(values, block, group, mask, staged_values, child, staged_counts[child])
                _stage_points(weights, block, group, mask, staged_weights, child, staged_counts[child])
                staged_counts[child] += simd.count_set_lanes(mask)
        for child in range(2):
            while staged_counts[child] >= BLOCK_SIZE and (next_write[child] != next_read[child] or not unread_count):
                staged_counts[child] -= BLOCK_SIZE
                _write_block(staged_values, child, staged_counts[child], values, next_write[child])
                _write_block(staged_weights, child, staged_counts[child], weights, next_write[child])
                next_write[child] += 1 - 2 * child


@inline_kernel
def _stage_points(
    array: ValueArray, block: int, group: int, mask: np.uint64, staged: ValueArray, child: int, position: int
) -> None:
    for row in range(array.shape[1]):
        lanes = simd.load_vector(array, (block, row, group * LANE_COUNT), LANE_COUNT)
        simd.store_compressed(staged, (child, row, position), lanes, mask)


@inline_kernel
def _write_block(staged: ValueArray, child: int, position: int, array: ValueArray, block: int) -> None:
    for row in range(array.shape[1]):
        simd.store_vector(array, (block, row, 0), simd.load_vector(staged, (child, row, position), BLOCK_SIZE))
