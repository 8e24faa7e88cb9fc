"""Selection of the active points: those whose nearest centre can change while each centre moves within its radius.

Most active points lie near the bisector of just two centres. They are grouped into blocks by that pair, so that
assigning one later takes one dot product.
"""

import numpy as np
from numpy.typing import NDArray

from distseg.engine.backends.cpu.buffer_pool import BufferPool
from distseg.engine.backends.cpu.candidates import (
    MANY_CANDIDATES,
    find_candidates,
    find_next_mixed_block,
    list_candidates,
)
from distseg.engine.backends.cpu.screening import (
    ScreeningBuffers,
    ScreeningInputs,
    allocate_screening_buffers,
    screen_candidates,
    screen_moving_pair,
)
from distseg.kernels import simd
from distseg.kernels.array_types import FloatArray, IntArray, MaskArray, PairArray, ValueArray, WeightArray
from distseg.kernels.blocks import IndexedBlocks, PointBlocks, allocate_blocks, summarize_blocks
from distseg.kernels.jit import inline_kernel, vector_kernel
from distseg.kernels.lanes import (
    BLOCK_SIZE,
    EMPTY_MASK,
    GROUP_COUNT,
    LANE_COUNT,
    compress_rows,
    create_prefix_mask,
    limit_lanes,
)
from distseg.kernels.metric import DistanceMetric

NO_BLOCK = -1


def select_active_blocks(
    points: IndexedBlocks,
    metric: DistanceMetric,
    centres: FloatArray,
    radii: FloatArray,
    max_block_count: int,
    pool: BufferPool,
) -> tuple[IndexedBlocks | None, int]:
    """Return a copy of the active points, or None if they need more than `max_block_count` blocks, and their count."""
    blocks = points.blocks
    k, band_count = centres.shape
    # The pages of the blocks that stay unused are never touched, so they take no physical memory.
    output = allocate_blocks(max_block_count, band_count, blocks.values.dtype, blocks.weights is not None)
    if points.pairs is None:  # Selections from a whole partition are large, and all of one size.
        output = output._replace(values=pool.allocate_array(output.values.shape, output.values.dtype))
    output_pairs = np.empty((max_block_count, 2), np.int16)
    block_count, point_count = _select_points(
        (blocks.values, blocks.boxes, metric.origin, metric.feature_weights, centres),
        radii,
        *_flatten_points(blocks),
        blocks.sizes,
        *find_candidates(points, metric, centres, radii),
        allocate_screening_buffers(k, band_count),
        np.empty((2, GROUP_COUNT), np.uint64),
        np.full((k, k), NO_BLOCK, np.int32),
        *_flatten_points(output),
        output.sizes,
        output_pairs,
    )
    if block_count > max_block_count:
        return None, point_count
    output = summarize_blocks(output.truncate_blocks(block_count))
    return IndexedBlocks(output, pairs=output_pairs[:block_count]), point_count


def _flatten_points(blocks: PointBlocks) -> tuple[ValueArray, WeightArray | None]:
    return blocks.values.reshape(-1), None if blocks.weights is None else blocks.weights.reshape(-1)


@vector_kernel
def _select_points(
    inputs: ScreeningInputs,
    radii: FloatArray,
    flat_values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    pairs: PairArray,
    candidate_masks: NDArray[np.uint16],
    buffers: ScreeningBuffers,
    masks: MaskArray,
    open_blocks: NDArray[np.int32],
    output_values: ValueArray,
    output_weights: WeightArray | None,
    output_sizes: IntArray,
    output_pairs: PairArray,
) -> tuple[int, int]:
    """Return the output block count, which exceeds the capacity after an overflow, and the active point count.

    `open_blocks[a, b]` is the block that the pair (a, b) is filling. Points with more candidates use entry (0, 0).
    """
    indices, members = buffers[:2]
    capacity = len(output_sizes)
    # Each pair leaves a partly filled block. Pairs beyond this count share blocks, which bounds that waste.
    remaining_pair_count = capacity // 2
    block_count = point_count = 0
    block = find_next_mixed_block(pairs, 0)
    while block < len(sizes):
        next_block = find_next_mixed_block(pairs, block + 1)
        candidate_count = list_candidates(pairs, candidate_masks, block, indices)
        if candidate_count == 2:
            screen_moving_pair(inputs, radii, buffers, block, next_block, sizes[block])
        else:
            screen_candidates(inputs, radii, buffers, candidate_count, block, next_block, sizes[block])
        slot_count = _separate_pairs(indices, members, candidate_count, sizes[block], masks)
        # Slot pair (0, 0) stands for the points with more than two candidates, which are in `masks[0]`.
        for second_slot in range(slot_count):
            for first_slot in range(max(1, second_slot)):
                count = 0
                for group in range(GROUP_COUNT):
                    if second_slot:
                        masks[0, group] = members[first_slot, group] & members[second_slot, group] & ~masks[1, group]
                    count += simd.count_set_lanes(masks[0, group])
                point_count += count
                if not count or block_count > capacity:
                    continue
                first = indices[first_slot]
                second = indices[second_slot]
                if second_slot and open_blocks[first, second] == NO_BLOCK:
                    remaining_pair_count -= 1
                if not second_slot or (open_blocks[first, second] == NO_BLOCK and remaining_pair_count < 0):
                    first = second = np.uint32(0)
                previous_count = block_count
                open_blocks[first, second], block_count = _append_points(
                    flat_values,
                    len(inputs[2]),
                    weights,
                    block,
                    masks,
                    output_values,
                    output_weights,
                    output_sizes,
                    open_blocks[first, second],
                    block_count,
                )
                for new_block in range(previous_count, min(block_count, capacity)):
                    output_pairs[new_block, 0] = first if second else MANY_CANDIDATES
                    output_pairs[new_block, 1] = second if second else MANY_CANDIDATES
        block = next_block
    return block_count, point_count


@inline_kernel
def _separate_pairs(
    indices: NDArray[np.uint32], members: MaskArray, candidate_count: int, size: int, masks: MaskArray
) -> int:
    """Mark the points with more than two candidates in both rows of `masks`.

    Remove the candidates without any active point from `indices` and `members`, and return how many remain.
    """
    for group in range(GROUP_COUNT):
        present = create_prefix_mask(size - group * LANE_COUNT)
        once = twice = thrice = EMPTY_MASK
        for slot in range(candidate_count):
            marked = members[slot, group] & present
            thrice |= twice & marked
            twice |= once & marked
            once |= marked
        masks[0, group] = masks[1, group] = thrice
        for slot in range(candidate_count):
            members[slot, group] &= twice
    slot_count = 0
    for slot in range(candidate_count):
        if members[slot, 0] | members[slot, 1] | members[slot, 2] | members[slot, 3]:
            indices[slot_count] = indices[slot]
            for group in range(GROUP_COUNT):
                members[slot_count, group] = members[slot, group]
            slot_count += 1
    return slot_count


@inline_kernel
def _append_points(
    flat_values: ValueArray,
    band_count: int,
    weights: WeightArray | None,
    block: int,
    masks: MaskArray,
    output_values: ValueArray,
    output_weights: WeightArray,
    output_sizes: IntArray,
    open_block: int,
    block_count: int,
) -> tuple[int, int]:
    """Append the points that `masks[0]` marks to `open_block` and to new blocks. Return the new state of both."""
    target = open_block
    size = BLOCK_SIZE if target == NO_BLOCK else output_sizes[target]
    for group in range(GROUP_COUNT):
        remaining = masks[0, group]
        while remaining:
            if size == BLOCK_SIZE:
                target = block_count
                size = 0
                block_count += 1
                if block_count > len(output_sizes):
                    return target, block_count
            mask = limit_lanes(remaining, BLOCK_SIZE - size)
            remaining ^= mask
            free_count = BLOCK_SIZE - size
            source = block * band_count * BLOCK_SIZE + group * LANE_COUNT
            destination = target * band_count * BLOCK_SIZE + size
            compress_rows(
                flat_values, source, BLOCK_SIZE, output_values, destination, BLOCK_SIZE, band_count, mask, free_count
            )
            if weights is not None:
                source = block * BLOCK_SIZE + group * LANE_COUNT
                compress_rows(weights, source, 0, output_weights, target * BLOCK_SIZE + size, 0, 1, mask, free_count)
            size += simd.count_set_lanes(mask)
            output_sizes[np.uint64(target)] = size
    return target, block_count
