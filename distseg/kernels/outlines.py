"""The outlines of regions, as polygons in well-known binary (WKB).

A *corner* is a vertex of a region's outline: (2 x + side, y, region), where the side of its vertical edge is 0 at the
region's left and 1 at its right. If a region's corners are sorted by y and then by 2 x + side, each two consecutive
ones are the ends of a horizontal edge. That order also decides how the edges continue where a region touches itself
diagonally, such that no ring touches itself, which is what makes the polygon valid.
"""

import numpy as np
from numpy.typing import NDArray

from distseg.core.georeference import Transform
from distseg.kernels.jit import inline_kernel, kernel
from distseg.kernels.regions import Indices

type Corners = NDArray[np.int32]  # (corner, 3)

NO_REGION = -1
WKB_LITTLE_ENDIAN = 1
WKB_POLYGON = 3
POLYGON_HEADER_BYTES = 9
MAX_CORNER_BYTES = 21  # Its coordinates, and a quarter of a ring's count and closing point.


def find_corners(bounds: Indices, run_regions: NDArray[np.int32], width: int, first_y: int) -> Corners:
    """Return the sorted corners between consecutive rows of runs. The first two rows meet at `first_y`."""
    corners = np.empty((4 * len(run_regions) + 1, 3), np.int32)
    return corners[: _find_corners(bounds, run_regions, width, first_y, corners)]


def encode_polygons(
    corners: Corners, region_count: int, width: int, transform: Transform
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the WKB of each region and its (region + 1,) byte offsets. Shells are counterclockwise.

    `corners` has all the corners of regions from 0 to `region_count`, those of each region in sorted order.
    """
    corner_offsets = np.zeros(region_count + 1, np.int64)
    np.cumsum(np.bincount(corners[:, 2], minlength=region_count), out=corner_offsets[1:])
    grouped = np.empty((len(corners), 2), np.int32)
    _group_corners(corners, corner_offsets.copy(), grouped)
    partners = np.empty(len(corners), np.int32)
    _pair_vertically(grouped, np.full(2 * width + 2, -1, np.int32), partners)
    wkb = np.empty(POLYGON_HEADER_BYTES * region_count + MAX_CORNER_BYTES * len(corners), np.uint8)
    byte_offsets = np.zeros(region_count + 1, np.int64)
    _trace_rings(grouped, partners, corner_offsets, np.array(transform, np.float64), wkb, byte_offsets)
    return wkb[: byte_offsets[-1]], byte_offsets


@inline_kernel
def _add_corner(corners: Corners, count: int, column_side: int, y: int, region: int, is_corner: bool) -> int:
    corners[count, 0] = column_side
    corners[count, 1] = y
    corners[count, 2] = region
    return count + (is_corner & (region != NO_REGION))


@kernel
def _find_corners(bounds: Indices, run_regions: NDArray[np.int32], width: int, first_y: int, corners: Corners) -> int:
    count = upper = lower = 0
    while bounds[lower] < width:
        lower += 1
    for row in range(bounds[-1] // width - 1):
        y = first_y + row
        x = 0
        upper_left = lower_left = NO_REGION
        while True:
            upper_right = run_regions[upper] if x < width else NO_REGION
            lower_right = run_regions[lower] if x < width else NO_REGION
            has_upper_edge = upper_left != upper_right
            has_lower_edge = lower_left != lower_right
            # A vertical edge that continues with the same region on one side has no corner on that side.
            right_turns = (upper_right != lower_right) | (has_upper_edge != has_lower_edge)
            left_turns = (upper_left != lower_left) | (has_upper_edge != has_lower_edge)
            count = _add_corner(corners, count, 2 * x, y, upper_right, has_upper_edge & right_turns)
            count = _add_corner(corners, count, 2 * x, y, lower_right, has_lower_edge & right_turns)
            count = _add_corner(corners, count, 2 * x + 1, y, upper_left, has_upper_edge & left_turns)
            count = _add_corner(corners, count, 2 * x + 1, y, lower_left, has_lower_edge & left_turns)
            if x == width:
                break
            upper_left = upper_right
            lower_left = lower_right
            upper_end = np.int64(bounds[upper + 1]) - row * width
            lower_end = np.int64(bounds[lower + 1]) - (row + 1) * width
            x = int(min(upper_end, lower_end))
            upper += upper_end == x
            lower += lower_end == x
    return count


@kernel
def _group_corners(corners: Corners, positions: NDArray[np.int64], grouped: NDArray[np.int32]) -> None:
    for corner in range(len(corners)):
        region = corners[corner, 2]
        grouped[positions[region], 0] = corners[corner, 0]
        grouped[positions[region], 1] = corners[corner, 1]
        positions[region] += 1


@kernel
def _pair_vertically(corners: NDArray[np.int32], edge_starts: NDArray[np.int32], partners: NDArray[np.int32]) -> None:
    """Find the other end of each corner's vertical edge. `edge_starts` is -1 wherever no edge is incomplete."""
    for corner in range(len(corners)):
        start = edge_starts[corners[corner, 0]]
        partners[corner] = start
        partners[start if start >= 0 else corner] = corner
        edge_starts[corners[corner, 0]] = -1 if start >= 0 else corner


@inline_kernel
def _write_integer(wkb: NDArray[np.uint8], offset: int, value: int, byte_count: int) -> None:
    for index in range(byte_count):
        wkb[np.uint64(offset + index)] = value >> 8 * index


@inline_kernel
def _write_point(wkb: NDArray[np.uint8], offset: int, column: int, row: int, transform: NDArray[np.float64]) -> int:
    x = np.float64(transform[0] * column + transform[1] * row + transform[2])
    y = np.float64(transform[3] * column + transform[4] * row + transform[5])
    _write_integer(wkb, offset, x.view(np.int64), 8)
    _write_integer(wkb, offset + 8, y.view(np.int64), 8)
    return offset + 16


@kernel
def _trace_rings(
    corners: NDArray[np.int32],
    partners: NDArray[np.int32],
    corner_offsets: NDArray[np.int64],
    transform: NDArray[np.float64],
    wkb: NDArray[np.uint8],
    byte_offsets: NDArray[np.int64],
) -> None:
    """Write each region's rings, of which the first is its shell. A visited corner's partner becomes -1."""
    is_mirrored = transform[0] * transform[4] < transform[1] * transform[3]
    offset = 0
    for region in range(len(corner_offsets) - 1):
        wkb[offset] = WKB_LITTLE_ENDIAN
        _write_integer(wkb, offset + 1, WKB_POLYGON, 4)
        offset += POLYGON_HEADER_BYTES
        ring_count = 0
        for start in range(corner_offsets[region], corner_offsets[region + 1], 2):
            if partners[start] < 0:
                continue
            ring_offset = offset
            offset += 4
            # The start is the west end of a northernmost edge. The other end gives the opposite orientation.
            corner = start + ((ring_count == 0) == is_mirrored)
            while True:
                offset = _write_point(wkb, offset, corners[corner, 0] >> 1, corners[corner, 1], transform)
                if partners[corner] < 0:
                    break
                neighbour = corner ^ 1
                offset = _write_point(wkb, offset, corners[neighbour, 0] >> 1, corners[neighbour, 1], transform)
                next_corner = np.int64(partners[neighbour])
                partners[corner] = partners[neighbour] = -1
                corner = next_corner
            _write_integer(wkb, ring_offset, (offset - ring_offset) // 16, 4)
            ring_count += 1
        _write_integer(wkb, byte_offsets[region] + 5, ring_count, 4)
        byte_offsets[region + 1] = offset
