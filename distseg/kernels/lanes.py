"""The sizes of point blocks and lane groups, and operations on the masks of a lane group."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from distseg.kernels import simd
from distseg.kernels.array_types import ValueArray
from distseg.kernels.jit import inline_kernel
from distseg.kernels.simd import CACHE_LINE_BYTES

LANE_COUNT = 64  # The points in a lane group, and the bits in a mask.
GROUP_COUNT = 4  # The lane groups in a point block.
BLOCK_SIZE = GROUP_COUNT * LANE_COUNT  # The points that share a bounding box.
BATCH_SIZE = 16  # The blocks whose boxes are tested in one vector.

EMPTY_MASK = np.uint64(0)
FULL_MASK = ~EMPTY_MASK
FIRST_LANE_MASK = np.uint64(1)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialised array that starts on a cache line."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.__array_interface__["data"][0] % CACHE_LINE_BYTES)


@inline_kernel
def create_prefix_mask(lane_count: int) -> np.uint64:
    """Return the mask of the first `lane_count` lanes. The count is clipped to the range 0 to 64."""
    if lane_count >= LANE_COUNT:
        return FULL_MASK
    return (FIRST_LANE_MASK << np.uint64(lane_count)) - FIRST_LANE_MASK if lane_count > 0 else EMPTY_MASK


@inline_kernel
def pop_first_lane(mask: np.uint64) -> tuple[int, np.uint64]:
    """Return the index of the lowest set lane of `mask`, and `mask` without that lane."""
    return simd.find_first_lane(mask), mask & (mask - FIRST_LANE_MASK)


@inline_kernel
def compress_rows(
    source: ValueArray,
    source_index: int,
    source_stride: int,
    destination: ValueArray,
    destination_index: int,
    destination_stride: int,
    row_count: int,
    mask: np.uint64,
    free_count: int,
) -> None:
    """Copy the lanes that `mask` marks from `row_count` rows of one flat array to consecutive positions in another.

    Each destination row has `free_count` writable elements from its index on.
    """
    if simd.count_set_lanes(mask) + simd.COMPRESS_WIDTH <= free_count:
        for row in range(row_count):
            lanes = simd.load_vector(source, (source_index + row * source_stride,), LANE_COUNT)
            simd.store_compressed(destination, (destination_index + row * destination_stride,), lanes, mask)
        return
    while mask:
        lane, mask = pop_first_lane(mask)
        for row in range(row_count):
            value = source[np.uint64(source_index + row * source_stride + lane)]
            destination[np.uint64(destination_index + row * destination_stride)] = value
        destination_index += 1


@inline_kernel
def limit_lanes(mask: np.uint64, max_count: int) -> np.uint64:
    """Return the highest `max_count` set lanes of `mask`."""
    for _ in range(simd.count_set_lanes(mask) - max_count):
        mask &= mask - FIRST_LANE_MASK
    return mask
