"""Assignment of points to their nearest centres.

A block with one candidate centre is assigned whole. The other blocks are screened in float32, and the points that
remain ambiguous are decided by the method's own arithmetic in float64.
"""

import numpy as np
from numpy.typing import NDArray

from distseg.engine.backends.cpu.candidates import (
    find_candidates,
    find_next_mixed_block,
    is_uniform_batch,
    list_candidates,
)
from distseg.engine.backends.cpu.distances import assign_labels_in_float64
from distseg.engine.backends.cpu.screening import (
    ScreeningBuffers,
    ScreeningInputs,
    allocate_screening_buffers,
    screen_candidates,
    screen_fixed_pair,
)
from distseg.kernels import simd
from distseg.kernels.array_types import FloatArray, IntArray, LabelArray, MaskArray, PairArray, ValueArray, WeightArray
from distseg.kernels.blocks import (
    IndexedBlocks,
    allocate_selector,
    count_member_pixels,
    expand_member_masks,
    sum_members,
)
from distseg.kernels.jit import inline_kernel, vector_kernel
from distseg.kernels.lanes import (
    BATCH_SIZE,
    BLOCK_SIZE,
    EMPTY_MASK,
    GROUP_COUNT,
    LANE_COUNT,
    create_prefix_mask,
    pop_first_lane,
)
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.statistics import compute_class_totals

# Empty outputs switch a part of the kernel off, so one compiled kernel computes both sums and labels.
_NO_SUMS = np.empty((0, 0), np.int64)
_NO_LABEL_VALUES = np.empty(0, np.uint8)
_NO_LABELS = np.empty((0, 0), np.uint8)


def compute_cluster_sums(points: IndexedBlocks, metric: DistanceMetric, centres: FloatArray) -> IntArray:
    """Return the band sums and the pixel count of each centre's nearest points, of shape (centre, band + 1)."""
    if metric.is_absolute:
        return compute_class_totals(points.blocks, assign_clusters(points, metric, centres), len(centres))
    sums = np.zeros((len(centres), centres.shape[1] + 1), np.int64)
    _run_assignment(points, metric, centres, sums, _NO_LABEL_VALUES, _NO_LABELS)
    return sums


def assign_labels(
    points: IndexedBlocks, metric: DistanceMetric, centres: FloatArray, label_values: LabelArray
) -> LabelArray:
    """Return the element of `label_values` for each point's nearest centre, of shape (block, BLOCK_SIZE)."""
    if metric.is_absolute:
        return assign_labels_in_float64(points.blocks, metric, centres, label_values)
    labels = np.empty((len(points.blocks.sizes), BLOCK_SIZE), label_values.dtype)
    _run_assignment(points, metric, centres, _NO_SUMS, label_values, labels)
    return labels


def assign_clusters(points: IndexedBlocks, metric: DistanceMetric, centres: FloatArray) -> LabelArray:
    """Return the index of each point's nearest centre, of shape (block, BLOCK_SIZE)."""
    return assign_labels(points, metric, centres, np.arange(len(centres), dtype=np.min_scalar_type(len(centres) - 1)))


def _run_assignment(
    points: IndexedBlocks,
    metric: DistanceMetric,
    centres: FloatArray,
    sums: IntArray,
    label_values: LabelArray,
    labels: LabelArray,
) -> None:
    blocks = points.blocks
    radii = np.zeros(len(centres))
    _assign_blocks(
        (blocks.values, blocks.boxes, metric.origin, metric.feature_weights, centres),
        radii,
        blocks.weights,
        blocks.sizes,
        blocks.totals,
        _NO_SUMS if points.batch_totals is None or len(labels) else points.batch_totals,
        *find_candidates(points, metric, centres, radii),
        allocate_screening_buffers(*centres.shape),
        allocate_selector(blocks),
        sums,
        label_values,
        labels,
    )


@vector_kernel
def _assign_blocks(
    inputs: ScreeningInputs,
    radii: FloatArray,
    weights: WeightArray | None,
    sizes: IntArray,
    totals: IntArray,
    batch_totals: IntArray,
    pairs: PairArray,
    candidate_masks: NDArray[np.uint16],
    buffers: ScreeningBuffers,
    selector: ValueArray | None,
    sums: IntArray,
    label_values: LabelArray,
    labels: LabelArray,
) -> None:
    """Give each block to its first candidate, then move the points of the others."""
    indices, members = buffers[:2]
    block = -1
    while block + 1 < len(sizes):
        block += 1
        if not block % BATCH_SIZE and block // BATCH_SIZE < len(batch_totals) and is_uniform_batch(pairs, block):
            for column in range(sums.shape[1]):
                sums[np.uint64(pairs[block, 0]), column] += batch_totals[block // BATCH_SIZE, column]
            block += BATCH_SIZE - 1
            continue
        candidate_count = list_candidates(pairs, candidate_masks, block, indices)
        for column in range(sums.shape[1]):
            sums[indices[0], column] += totals[block, column]
        if len(labels):
            simd.store_vector(labels, (block, 0), simd.fill_vector(label_values[indices[0]], BLOCK_SIZE))
        if candidate_count == 1:
            continue
        next_block = find_next_mixed_block(pairs, block + 1)
        if candidate_count == 2:
            screen_fixed_pair(inputs, buffers, block, next_block, sizes[block])
        else:
            screen_candidates(inputs, radii, buffers, candidate_count, block, next_block, sizes[block])
        _resolve_ties(inputs, indices, candidate_count, block, sizes[block], members)
        for slot in range(1, candidate_count):
            if not members[slot, 0] | members[slot, 1] | members[slot, 2] | members[slot, 3]:
                continue
            if selector is not None and len(sums):
                expand_member_masks(members, slot, selector)
                for band in range(len(inputs[2])):
                    _move_sum(sums, indices, slot, band, sum_members(inputs[0], weights, block, band, selector))
                _move_sum(sums, indices, slot, len(inputs[2]), count_member_pixels(weights, block, members, slot))
            if len(labels):
                for group in range(GROUP_COUNT):
                    index = block, group * LANE_COUNT
                    previous = simd.load_vector(labels, index, LANE_COUNT)
                    label = label_values[indices[slot]]
                    simd.store_vector(labels, index, simd.select_lanes(members[slot, group], label, previous))


@inline_kernel
def _move_sum(sums: IntArray, indices: NDArray[np.uint32], slot: int, column: int, amount: int) -> None:
    sums[indices[slot], np.uint64(column)] += amount
    sums[indices[0], np.uint64(column)] -= amount


@inline_kernel
def _resolve_ties(
    inputs: ScreeningInputs,
    indices: NDArray[np.uint32],
    candidate_count: int,
    block: int,
    size: int,
    members: MaskArray,
) -> None:
    """Leave each point marked for exactly one candidate: the nearest in float64, and of several the first."""
    values, _, origin, feature_weights, centres = inputs
    for group in range(GROUP_COUNT):
        present = create_prefix_mask(size - group * LANE_COUNT)
        marked = ambiguous = EMPTY_MASK
        for slot in range(candidate_count):
            members[slot, group] &= present
            ambiguous |= marked & members[slot, group]
            marked |= members[slot, group]
        while ambiguous:
            lane, ambiguous = pop_first_lane(ambiguous)
            lane_mask = np.uint64(1) << np.uint64(lane)
            nearest_slot = 0
            min_cost = np.inf
            for slot in range(candidate_count):
                members[slot, group] &= ~lane_mask
                cost = 0.0
                for band in range(len(origin)):
                    value = values[block, band, group * LANE_COUNT + lane] + origin[band]
                    difference = (value - centres[indices[slot], band]) * feature_weights[band]
                    cost += difference * difference
                if cost < min_cost:
                    nearest_slot = slot
                    min_cost = cost
            members[nearest_slot, group] |= lane_mask
