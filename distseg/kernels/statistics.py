"""Exact statistics of each class of labelled points."""

from typing import NamedTuple, Self

import numpy as np

from distseg.kernels import simd
from distseg.kernels.array_types import (
    FloatArray,
    IntArray,
    LabelArray,
    LimbArray,
    MaskArray,
    SumArray,
    ValueArray,
    WeightArray,
)
from distseg.kernels.blocks import (
    MEMBER_ROW,
    UNVISITED_ROW,
    PointBlocks,
    allocate_class_masks,
    allocate_selector,
    count_member_pixels,
    expand_member_masks,
    find_next_class,
    pack_points,
    start_class_iteration,
    sum_members,
)
from distseg.kernels.jit import inline_kernel, vector_kernel
from distseg.kernels.lanes import BLOCK_SIZE, LANE_COUNT
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.multiprecision import (
    LIMB_BITS,
    LIMB_COUNT,
    LIMB_MASK,
    TERM_COUNT,
    LimbVectors,
    add_limb_vectors,
    add_terms,
    allocate_limbs,
    convert_to_integers,
    create_limb_vectors,
    normalize_limbs,
)
from distseg.kernels.quantization import Quantizer

_NO_BLOCK_SQUARES = np.empty((0, 0, 0), np.uint64)


class ScatterStatistics(NamedTuple):
    """The sum of squares and the extremes of the stored values, for each (class, band)."""

    squares: LimbArray
    minimum: FloatArray
    maximum: FloatArray

    def merge_statistics(self, other: Self) -> Self:
        """Return the statistics of the points of both."""
        minimum = np.minimum(self.minimum, other.minimum)
        return type(self)(self.squares + other.squares, minimum, np.maximum(self.maximum, other.maximum))

    def compute_scatter(self, sums: SumArray) -> FloatArray:
        """Return the summed squared deviations from each class's mean, rounded once. `sums` are of the same points."""
        exact = sums.astype(object)
        counts = exact[:, -1:]
        scatter: SumArray = (counts * convert_to_integers(self.squares) - exact[:, :-1] ** 2) / np.maximum(counts, 1)
        return scatter.astype(np.float64)


class ClassSums(NamedTuple):
    """The sums and the scatter statistics of each class's stored values."""

    totals: SumArray  # (class, band + 1) Python integers: the sum of each band, then the pixel count
    scatter_statistics: ScatterStatistics

    @property
    def counts(self) -> IntArray:
        return self.totals[:, -1].astype(np.int64)

    def merge_sums(self, other: Self) -> Self:
        """Return the sums of the points of both."""
        statistics = self.scatter_statistics.merge_statistics(other.scatter_statistics)
        return self._replace(totals=self.totals + other.totals, scatter_statistics=statistics)

    def compute_means(self, quantizer: Quantizer) -> FloatArray:
        """Return each class's mean before the source's scale and offset, and 0 for an empty class."""
        return compute_means(self.totals, quantizer.create_metric(np.ones(1)), np.zeros(1)) * quantizer.step

    def compute_variances(self) -> FloatArray:
        """Return each class's variance in stored units."""
        variances: FloatArray = (
            self.scatter_statistics.compute_scatter(self.totals) / np.maximum(self.counts, 1)[:, None]
        )
        return variances


def compute_class_sums(points: ValueArray, weights: WeightArray | None, labels: LabelArray, k: int) -> ClassSums:
    """Return the sums of stored (point, band) values by their `labels`, which are below `k`."""
    blocks = pack_points(points, weights)
    labels = np.pad(labels, (0, -len(labels) % BLOCK_SIZE)).reshape(-1, BLOCK_SIZE)
    totals = compute_class_totals(blocks, labels, k).astype(object)
    return ClassSums(totals, compute_scatter_statistics(blocks, labels, k))


def compute_means(sums: SumArray, metric: DistanceMetric, centres: FloatArray) -> FloatArray:
    """Return each cluster's mean, rounded once. An empty cluster keeps its row of `centres`."""
    counts = sums[:, -1:]
    means = (sums[:, :-1] + counts * metric.origin.astype(np.int64)) / np.maximum(counts, 1)
    return np.where(counts > 0, means.astype(np.float64, copy=False), centres)


def compute_class_totals(blocks: PointBlocks, labels: LabelArray, k: int) -> IntArray:
    """Return the band sums and the pixel count of each class. `labels` has shape (block, BLOCK_SIZE)."""
    sums = np.zeros((k, blocks.totals.shape[1]), np.int64)
    _sum_classes(*blocks[:3], blocks.totals, labels, *_allocate_buffers(blocks), sums)
    return sums


def compute_block_squares(blocks: PointBlocks) -> LimbArray:
    """Return the weighted sum of squares of each (block, band): in one uint64 if that holds it, else in limbs."""
    max_weight = 1 if blocks.weights is None else 2**32
    limb_count = 1 if 256 ** (2 * blocks.values.itemsize) * max_weight * BLOCK_SIZE <= 2**64 else LIMB_COUNT
    squares = np.zeros((*blocks.values.shape[:2], limb_count), np.uint64)
    _sum_block_squares(*blocks[:3], *_allocate_buffers(blocks), squares)
    return squares


def compute_scatter_statistics(
    blocks: PointBlocks, labels: LabelArray, k: int, block_squares: LimbArray | None = None
) -> ScatterStatistics:
    """Return the statistics of each class. With `block_squares`, the points of a one-class block are not read."""
    shape = k, blocks.values.shape[1]
    statistics = ScatterStatistics(allocate_limbs(*shape), np.full(shape, np.inf), np.full(shape, -np.inf))
    known_squares = _NO_BLOCK_SQUARES if block_squares is None else block_squares
    _accumulate_scatter(*blocks[:4], known_squares, labels, *_allocate_buffers(blocks), *statistics)
    return statistics._replace(squares=normalize_limbs(statistics.squares))


def _allocate_buffers(blocks: PointBlocks) -> tuple[MaskArray, ValueArray | None]:
    return allocate_class_masks(), allocate_selector(blocks)


@vector_kernel
def _sum_classes(
    values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    totals: IntArray,
    labels: LabelArray,
    masks: MaskArray,
    selector: ValueArray,
    sums: IntArray,
) -> None:
    band_count = values.shape[1]
    for block in range(len(sizes)):
        start_class_iteration(sizes[block], masks)
        label, member_count = find_next_class(labels, block, masks)
        if member_count == sizes[block]:
            for column in range(band_count + 1):
                sums[label, column] += totals[block, column]
            continue
        while member_count:
            expand_member_masks(masks, MEMBER_ROW, selector)
            for band in range(band_count):
                sums[label, band] += sum_members(values, weights, block, band, selector)
            sums[label, band_count] += count_member_pixels(weights, block, masks, MEMBER_ROW)
            label, member_count = find_next_class(labels, block, masks)


@inline_kernel
def _sum_member_squares(
    values: ValueArray, weights: WeightArray | None, block: int, band: int, selector: ValueArray
) -> LimbVectors:
    limbs: LimbVectors = create_limb_vectors()
    if weights is None and simd.get_item_size(values) <= 2:
        # A square fits in 32 bits. The sum of the upper halves is exact, and determines what the wrapped sum lost.
        wrapped = upper = simd.widen_vector(simd.load_vector(selector, (0,), 32)) & 0
        for start in range(0, len(selector), 32):
            lanes = simd.load_vector(values, (block, band, start), 32) & simd.load_vector(selector, (start,), 32)
            squares = simd.widen_vector(lanes) * simd.widen_vector(lanes)
            wrapped += squares
            upper += squares >> 16
        total = (np.uint64(simd.reduce_sum(upper)) << np.uint64(16)) + simd.reduce_sum(wrapped - (upper << 16))
        first_lane = simd.select_lanes(1, total, limbs[0])
        return first_lane & LIMB_MASK, first_lane >> LIMB_BITS, limbs[2]
    for start in range(0, len(selector), TERM_COUNT):
        terms = simd.load_vector(values, (block, band, start), TERM_COUNT)
        wide = simd.widen_vector(terms & simd.load_vector(selector, (start,), TERM_COUNT))
        limbs = add_terms(limbs, simd.convert_vector(wide * wide, np.uint64), weights, (block, start))
    return limbs


@vector_kernel
def _sum_block_squares(
    values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    masks: MaskArray,
    selector: ValueArray,
    squares: LimbArray,
) -> None:
    for block in range(len(sizes)):
        start_class_iteration(sizes[block], masks)
        expand_member_masks(masks, UNVISITED_ROW, selector)
        for band in range(values.shape[1]):
            limbs = _sum_member_squares(values, weights, block, band, selector)
            if squares.shape[2] == 1:
                squares[block, band, 0] = simd.reduce_sum(limbs[0] + (limbs[1] << LIMB_BITS))
            else:
                add_limb_vectors(squares, block, band, limbs)


@vector_kernel
def _accumulate_scatter(
    values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    boxes: ValueArray,
    block_squares: LimbArray,
    labels: LabelArray,
    masks: MaskArray,
    selector: ValueArray,
    squares: LimbArray,
    minimum: FloatArray,
    maximum: FloatArray,
) -> None:
    for block in range(len(sizes)):
        start_class_iteration(sizes[block], masks)
        label, member_count = find_next_class(labels, block, masks)
        while member_count:
            is_summarized = member_count == sizes[block] and len(block_squares) > 0
            if not is_summarized:
                expand_member_masks(masks, MEMBER_ROW, selector)
            row = np.uint64(label)
            for band in range(values.shape[1]):
                low = boxes[block, 0, band]
                high = boxes[block, 1, band]
                if is_summarized:
                    squares[row, band, 0] += block_squares[block, band, 0] & LIMB_MASK
                    squares[row, band, 1] += block_squares[block, band, 0] >> np.uint64(LIMB_BITS)
                    for limb in range(1, block_squares.shape[2]):
                        squares[row, band, limb] += block_squares[block, band, limb]
                else:
                    add_limb_vectors(squares, row, band, _sum_member_squares(values, weights, block, band, selector))
                    if low < minimum[row, band] or high > maximum[row, band]:
                        low, high = _find_member_extremes(values, block, band, selector, low, high)
                minimum[row, band] = min(minimum[row, band], low)
                maximum[row, band] = max(maximum[row, band], high)
            label, member_count = find_next_class(labels, block, masks)


@inline_kernel
def _find_member_extremes(
    values: ValueArray, block: int, band: int, selector: ValueArray, low: int, high: int
) -> tuple[int, int]:
    """Return the extremes of the selected points, given the extremes `low` and `high` of the whole block."""
    # Unselected lanes become zero, which does not change the maximum of an unsigned distance from either extreme.
    above_low = below_high = simd.fill_vector(low, LANE_COUNT) & 0
    for start in range(0, len(selector), LANE_COUNT):
        lanes = simd.load_vector(values, (block, band, start), LANE_COUNT)
        selected = simd.load_vector(selector, (start,), LANE_COUNT)
        above_low = max(above_low, (lanes - low) & selected)
        below_high = max(below_high, (simd.fill_vector(high, LANE_COUNT) - lanes) & selected)
    lowest = simd.fill_vector(high, LANE_COUNT) - below_high
    return simd.reduce_min(lowest), simd.reduce_max(above_low + low)
