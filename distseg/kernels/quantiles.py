"""Histograms of blocks of points, and the exact order statistics that follow from them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distseg.kernels import simd
from distseg.kernels.array_types import FloatArray, IntArray, LabelArray, MaskArray, ValueArray, WeightArray
from distseg.kernels.blocks import (
    MEMBER_ROW,
    UNVISITED_ROW,
    PointBlocks,
    allocate_class_masks,
    count_group_pixels,
    count_member_pixels,
    find_next_class,
    start_class_iteration,
)
from distseg.kernels.jit import kernel
from distseg.kernels.lanes import GROUP_COUNT, LANE_COUNT, pop_first_lane

LEVEL_COUNT = 256


class HistogramBins(NamedTuple):
    """For each (class, band), `length` bins of `2**shift` stored values each, of which the first begins at `start`."""

    start: IntArray
    shift: IntArray
    length: int


def find_order_statistics(
    count_bins: Callable[[HistogramBins], IntArray],
    ranks: IntArray,
    max_value: int,
    bin_count: int,
    expected_range: tuple[ValueArray, ValueArray] | None = None,
) -> IntArray:
    """Return the stored value at each (class, band) rank, counted from 0.

    Each call of `count_bins` is a pass over the points that narrows the range in which the values lie.
    The first pass covers `expected_range`, which need not contain them.
    """
    low = np.zeros(ranks.shape, np.int64)
    high = np.full(ranks.shape, max_value, np.int64)
    start, stop = (end.clip(0, max_value).astype(np.int64) for end in expected_range or (low, high))
    while (low < high).any():
        shift = np.frexp((stop - start) // bin_count)[1].astype(np.int64)
        column = locate_ranks(count_bins(HistogramBins(start, shift, bin_count)), ranks)
        start, stop = low, high = (
            np.where(column > 0, np.maximum(low, start + ((column - 1) << shift)), low),
            np.where(column <= bin_count, np.minimum(high, start + (column << shift) - 1), high),
        )
    return low


def locate_ranks(histograms: IntArray, ranks: IntArray) -> IntArray:
    """Return the column of each (class, band) histogram that holds its rank, or the column count if none does."""
    columns: IntArray = (histograms.cumsum(axis=2) <= ranks[..., None]).sum(axis=2)
    return columns


def compute_class_histograms(
    blocks: PointBlocks, labels: LabelArray, bins: HistogramBins, other_labels: LabelArray | None = None
) -> IntArray:
    """Return pixel counts of shape (class, band, 1 + bins.length). Column 0 counts the values below the bins.

    With `other_labels`, only the points whose two labels differ are counted.
    """
    histograms = np.zeros((*bins.start.shape, 1 + bins.length), np.int64)
    other_labels = labels[:0] if other_labels is None else other_labels
    _count_bins(*blocks[:4], labels, other_labels, bins.start, bins.shift, allocate_class_masks(), histograms)
    return histograms


def compute_level_histograms(blocks: PointBlocks, start: FloatArray, span: FloatArray) -> IntArray:
    """Return pixel counts of shape (band, LEVEL_COUNT), in equal bins that cover `span` stored values from `start`."""
    histograms = np.zeros((len(start), LEVEL_COUNT), np.int64)
    _count_levels(*blocks[:3], start, span, histograms)
    return histograms


@kernel
def _count_bins(
    values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    boxes: ValueArray,
    labels: LabelArray,
    other_labels: LabelArray,
    starts: IntArray,
    shifts: IntArray,
    masks: MaskArray,
    histograms: IntArray,
) -> None:
    for block in range(len(sizes)):
        start_class_iteration(sizes[block], masks)
        for group in range(GROUP_COUNT if len(other_labels) else 0):
            group_labels = simd.load_vector(labels, (block, group * LANE_COUNT), LANE_COUNT)
            is_equal = group_labels == simd.load_vector(other_labels, (block, group * LANE_COUNT), LANE_COUNT)
            masks[UNVISITED_ROW, group] &= ~is_equal
        label, member_count = find_next_class(labels, block, masks)
        while member_count:
            pixel_count = count_member_pixels(weights, block, masks, MEMBER_ROW)
            for band in range(values.shape[1]):
                start = starts[label, band]
                shift = shifts[label, band]
                high = np.int64(boxes[block, 1, band])
                last = min(high, start + ((histograms.shape[2] - 1) << shift) - 1)
                if high < start:
                    histograms[label, band, 0] += pixel_count
                elif np.int64(boxes[block, 0, band]) <= last:
                    histogram = histograms[label, band]
                    for group in range(GROUP_COUNT):
                        members = masks[MEMBER_ROW, group]
                        lanes = simd.load_vector(values, (block, band, group * LANE_COUNT), LANE_COUNT)
                        is_below = lanes < start
                        histogram[0] += count_group_pixels(weights, block, group, members & is_below)
                        inside = members & ~is_below & ~(lanes > last)
                        while inside:
                            lane, inside = pop_first_lane(inside)
                            position = np.uint64(group * LANE_COUNT + lane)
                            column = np.uint64(1 + ((np.int64(values[block, band, position]) - start) >> shift))
                            histogram[column] += 1 if weights is None else weights[block, position]
            label, member_count = find_next_class(labels, block, masks)


@kernel
def _count_levels(
    values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    start: FloatArray,
    span: FloatArray,
    histograms: IntArray,
) -> None:
    for block in range(len(sizes)):
        for band in range(values.shape[1]):
            for position in range(sizes[block]):
                # Rounding never moves a quotient of 32-bit integers across an integer.
                level = min(LEVEL_COUNT - 1.0, (values[block, band, position] - start[band]) * LEVEL_COUNT / span[band])
                histograms[band, np.uint32(level)] += 1 if weights is None else weights[block, position]
