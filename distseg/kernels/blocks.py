"""Points stored in blocks, each with its bounding box and its sums."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from distseg.kernels import simd
from distseg.kernels.array_types import IntArray, LabelArray, LimbArray, MaskArray, PairArray, ValueArray, WeightArray
from distseg.kernels.jit import inline_kernel, vector_kernel
from distseg.kernels.lanes import BATCH_SIZE, BLOCK_SIZE, GROUP_COUNT, LANE_COUNT, allocate_aligned, create_prefix_mask
from distseg.kernels.projection import ProjectedBoxes

type WeightedPoints = tuple[ValueArray, WeightArray | None]  # The values have shape (point, band).

GATHER_WIDTH = 8
# The rows of the array that `allocate_class_masks` returns.
UNVISITED_ROW = 0
MEMBER_ROW = 1


class PointBlocks(NamedTuple):
    """Points in blocks of up to `BLOCK_SIZE`. The unused positions of a block repeat its last point."""

    values: ValueArray  # (block, band, BLOCK_SIZE), unsigned; labelling also accepts float64
    weights: WeightArray | None  # (block, BLOCK_SIZE): the pixel count of each point
    sizes: IntArray  # (block,): the point count of each block
    boxes: ValueArray  # (block, 2, band): the minimum and maximum values
    totals: IntArray  # (block, band + 1): the weighted sum of each band, then the pixel count; unset for floats

    @property
    def point_count(self) -> int:
        return int(self.sizes.sum())

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)

    def truncate_blocks(self, block_count: int) -> Self:
        """Return a view of the first `block_count` blocks."""
        arrays: list[Any] = [None if array is None else array[:block_count] for array in self]
        return type(self)(*arrays)


class IndexedBlocks(NamedTuple):
    """Blocks with the optional summaries that let a pass skip work."""

    blocks: PointBlocks
    batch_boxes: ValueArray | None = None  # (batch, 2, band), or in the coordinates of `projection` if there is one
    squares: LimbArray | None = None  # (block, band, limb)
    pairs: PairArray | None = None  # The centres that each block of an active set can be nearest to.
    batch_totals: IntArray | None = None  # (full batch, band + 1)
    projection: ProjectedBoxes | None = None

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self if field is not None)


def allocate_blocks(block_count: int, band_count: int, dtype: DTypeLike, is_weighted: bool) -> PointBlocks:
    """Return uninitialised blocks."""
    return PointBlocks(
        allocate_aligned((block_count, band_count, BLOCK_SIZE), dtype),
        allocate_aligned((block_count, BLOCK_SIZE), np.uint32) if is_weighted else None,
        np.empty(block_count, np.int64),
        np.empty((block_count, 2, band_count), dtype),
        np.empty((block_count, band_count + 1), np.int64),
    )


def pack_points(points: ValueArray, weights: WeightArray | None = None) -> PointBlocks:
    """Copy `points`, of shape (point, band), into blocks in their given order."""
    return summarize_blocks(fill_blocks([(points, weights)], len(points)))


def fill_blocks(pieces: Iterable[WeightedPoints], expected_count: int) -> PointBlocks:
    """Copy one or more `pieces` into consecutive blocks, one piece at a time. `boxes` and `totals` stay uninitialised.

    Memory is reserved for `expected_count` points, and the blocks are copied once more each time they exceed it.
    """
    blocks: PointBlocks | None = None
    point_count = 0
    for points, weights in pieces:
        end = point_count + len(points)
        if blocks is None or end > len(blocks.sizes) * BLOCK_SIZE:
            previous_arrays: Sequence[ValueArray | None] = blocks or ()
            capacity = -(-max(end, expected_count, 2 * point_count) // BLOCK_SIZE)
            blocks = allocate_blocks(capacity, points.shape[1], points.dtype, weights is not None)
            for source, destination in zip(previous_arrays, blocks, strict=False):
                if source is not None and destination is not None:
                    destination[: len(source)] = source
        # Features that were computed plane by plane arrive in Fortran order.
        strides = (1, len(points)) if points.flags.f_contiguous else (points.shape[1], 1)
        _transpose_points(points.ravel("A"), *strides, blocks.values, point_count)
        if blocks.weights is not None and weights is not None:
            blocks.weights.reshape(-1)[point_count:end] = weights
        point_count = end
    assert blocks is not None
    blocks = blocks.truncate_blocks(-(-point_count // BLOCK_SIZE))
    blocks.sizes[:] = BLOCK_SIZE
    blocks.sizes[-1:] = (point_count - 1) % BLOCK_SIZE + 1
    return blocks


def summarize_blocks(blocks: PointBlocks) -> PointBlocks:
    """Fill the unused positions, `boxes` and `totals` of `blocks` from their values, weights and sizes."""
    _summarize_blocks(*blocks, allocate_class_masks(), allocate_selector(blocks))
    return blocks


def concatenate_blocks(pieces: Sequence[PointBlocks]) -> PointBlocks:
    """Copy the blocks of all `pieces` into one set of arrays."""
    first = pieces[0]
    block_count = sum(len(piece.sizes) for piece in pieces)
    blocks = allocate_blocks(block_count, first.values.shape[1], first.values.dtype, first.weights is not None)
    for destination, *arrays in zip(blocks, *pieces, strict=True):
        if destination is not None:
            np.concatenate(arrays, out=destination)
    return blocks


def compute_batch_boxes(boxes: ValueArray) -> ValueArray:
    """Return the bounding box of each `BATCH_SIZE` consecutive boxes."""
    starts = np.arange(0, len(boxes), BATCH_SIZE)
    return np.stack([np.minimum.reduceat(boxes[:, 0], starts), np.maximum.reduceat(boxes[:, 1], starts)], axis=1)


def compute_batch_totals(totals: IntArray) -> IntArray:
    """Return the sum of each `BATCH_SIZE` consecutive rows of `totals`. An incomplete last batch is left out."""
    batch_count = len(totals) // BATCH_SIZE
    return np.asarray(totals[: batch_count * BATCH_SIZE].reshape(batch_count, BATCH_SIZE, totals.shape[1]).sum(axis=1))


def allocate_selector(blocks: PointBlocks) -> ValueArray | None:
    """Return the buffer of `expand_member_masks`, or None for float values, which are labelled but never summed."""
    return None if blocks.values.dtype.kind == "f" else np.empty(BLOCK_SIZE, blocks.values.dtype)


def allocate_class_masks() -> MaskArray:
    """Return the buffer that `start_class_iteration` and `find_next_class` work in."""
    return np.empty((2, GROUP_COUNT), np.uint64)


@inline_kernel
def start_class_iteration(block_size: int, masks: MaskArray) -> None:
    """Prepare `masks` for iterating over the classes of a block of `block_size` points."""
    for group in range(GROUP_COUNT):
        masks[UNVISITED_ROW, group] = create_prefix_mask(block_size - group * LANE_COUNT)


@inline_kernel
def find_next_class(labels: LabelArray, block: int, masks: MaskArray) -> tuple[np.int64, int]:
    """Mark the points of the block's next class in `masks[MEMBER_ROW]`.

    Return the label and the point count of that class. The count is 0 after the last class.
    """
    for first_group in range(GROUP_COUNT):
        if masks[UNVISITED_ROW, first_group]:
            label = labels[block, first_group * LANE_COUNT + simd.find_first_lane(masks[UNVISITED_ROW, first_group])]
            member_count = 0
            for group in range(GROUP_COUNT):
                matches = simd.load_vector(labels, (block, group * LANE_COUNT), LANE_COUNT) == label
                masks[MEMBER_ROW, group] = masks[UNVISITED_ROW, group] & matches
                masks[UNVISITED_ROW, group] &= ~matches
                member_count += simd.count_set_lanes(masks[MEMBER_ROW, group])
            return np.int64(label), member_count
    return np.int64(0), 0


@inline_kernel
def expand_member_masks(masks: MaskArray, row: int, selector: ValueArray) -> None:
    """Set every bit of the elements of `selector`, of shape (BLOCK_SIZE,), that `masks[row]` marks. Clear the rest."""
    for group in range(GROUP_COUNT):
        simd.store_vector(selector, (group * LANE_COUNT,), simd.expand_mask(masks[row, group], selector))


@inline_kernel
def sum_members(values: ValueArray, weights: WeightArray | None, block: int, band: int, selector: ValueArray) -> Any:
    """Return the weighted sum of one band of the block's points that `selector` marks."""
    if weights is None:
        # Two sums in the values' own width replace one in a wider type: the sum of the upper halves is exact,
        # and the sum of the lower halves follows from it and the wrapped sum of the whole values.
        half_width = 4 * simd.get_item_size(values)
        lanes = simd.load_vector(values, (block, band, 0), BLOCK_SIZE) & simd.load_vector(selector, (0,), BLOCK_SIZE)
        upper = simd.fold_vector(lanes >> half_width)
        lower = simd.fold_vector(lanes) - (upper << half_width)
        return np.int64(simd.reduce_sum((simd.widen_vector(upper) << half_width) + simd.widen_vector(lower)))
    total = simd.fill_vector(np.uint64(0), 16)
    for start in range(0, BLOCK_SIZE, 16):
        selected = simd.load_vector(values, (block, band, start), 16) & simd.load_vector(selector, (start,), 16)
        total += simd.apply_weights(selected, weights, (block, start))
    return np.int64(simd.reduce_sum(total))


@inline_kernel
def count_member_pixels(weights: WeightArray | None, block: int, masks: MaskArray, row: int) -> int:
    """Return the pixel count of the block's points that `masks[row]` marks."""
    pixel_count = 0
    for group in range(GROUP_COUNT):
        pixel_count += count_group_pixels(weights, block, group, masks[row, group])
    return pixel_count


@inline_kernel
def count_group_pixels(weights: WeightArray | None, block: int, group: int, mask: np.uint64) -> Any:
    """Return the pixel count of the points that `mask` marks in one lane group."""
    if weights is None:
        return simd.count_set_lanes(mask)
    selected = simd.load_vector(weights, (block, group * LANE_COUNT), LANE_COUNT) & simd.expand_mask(mask, weights)
    return np.int64(simd.reduce_sum(simd.widen_vector(selected)))


@vector_kernel
def _summarize_blocks(
    values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    boxes: ValueArray,
    totals: IntArray,
    masks: MaskArray,
    selector: ValueArray | None,
) -> None:
    for block in range(len(sizes)):
        for band in range(values.shape[1]):
            last_value = values[block, band, sizes[block] - 1]
            for position in range(sizes[block], BLOCK_SIZE):
                values[block, band, np.uint64(position)] = last_value
            lanes = simd.load_vector(values, (block, band, 0), BLOCK_SIZE)
            boxes[block, 0, band] = simd.reduce_min(lanes)
            boxes[block, 1, band] = simd.reduce_max(lanes)
        if selector is not None:
            start_class_iteration(sizes[block], masks)
            expand_member_masks(masks, UNVISITED_ROW, selector)
            for band in range(values.shape[1]):
                totals[block, band] = sum_members(values, weights, block, band, selector)
            totals[block, values.shape[1]] = count_member_pixels(weights, block, masks, UNVISITED_ROW)


@vector_kernel
def _transpose_points(
    flat_points: ValueArray, point_stride: int, band_stride: int, values: ValueArray, start_index: int
) -> None:
    band_count = values.shape[1]
    point_count = len(flat_points) // band_count
    point_index = 0
    while point_index < point_count:
        block, position = divmod(start_index + point_index, BLOCK_SIZE)
        run_length = min(point_count - point_index, BLOCK_SIZE - position)
        for band in range(band_count):
            source = point_index * point_stride + band * band_stride
            gathered_length = run_length & -GATHER_WIDTH
            for offset in range(0, gathered_length, GATHER_WIDTH):
                index = (source + offset * point_stride,)
                if point_stride == 1:
                    lanes = simd.load_vector(flat_points, index, GATHER_WIDTH)
                else:
                    lanes = simd.gather_vector(flat_points, index, point_stride, GATHER_WIDTH, GATHER_WIDTH)
                simd.store_vector(values, (block, band, position + offset), lanes)
            for offset in range(gathered_length, run_length):
                values[block, band, position + offset] = flat_points[source + offset * point_stride]
        point_index += run_length
