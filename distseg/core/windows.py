"""N-dimensional windows, halos and chunk grids. The last two axes are y and x; bands are not an axis here."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

type Shape = tuple[int, ...]
type Window = tuple[slice, ...]  # One slice for each axis, with a start and a stop.
type Halo = tuple[int, ...]  # For each axis, the pixels added on both sides of a window.

STRIP_VALUE_COUNT = 2**17  # This many floats stay in the processor's cache.


class ChunkOverlap(NamedTuple):
    """The intersection of one chunk of a grid with a window."""

    chunk_index: int
    in_chunk: Window
    in_window: Window


@dataclass(frozen=True)
class ChunkGrid:
    """A raster divided into equal chunks, indexed in C order. The last chunk along each axis may be smaller."""

    shape: Shape
    chunk_shape: Shape

    @property
    def grid_shape(self) -> Shape:
        return tuple(map(ceil_divide, self.shape, self.chunk_shape, strict=True))

    @property
    def largest_chunk_shape(self) -> Shape:
        return tuple(map(min, self.shape, self.chunk_shape, strict=True))

    @property
    def chunk_pixel_count(self) -> int:
        """The pixel count of the largest chunk."""
        return math.prod(self.largest_chunk_shape)

    @property
    def chunk_lengths(self) -> tuple[tuple[int, ...], ...]:
        """The lengths of the chunks along each axis, as in `dask.array.Array.chunks`."""
        axes = zip(self.shape, self.chunk_shape, strict=True)
        return tuple(tuple(min(step, size - start) for start in range(0, size, step)) for size, step in axes)

    def __len__(self) -> int:
        return math.prod(self.grid_shape)

    def __getitem__(self, chunk_index: int) -> Window:
        axes = zip(self.get_coordinates(chunk_index), self.chunk_shape, self.shape, strict=True)
        return tuple(slice(coordinate * step, min((coordinate + 1) * step, size)) for coordinate, step, size in axes)

    def __iter__(self) -> Iterator[Window]:
        return map(self.__getitem__, range(len(self)))

    def get_coordinates(self, chunk_index: int) -> tuple[int, ...]:
        """Return a chunk's index along each axis of the grid."""
        coordinates = []
        for chunk_count in reversed(self.grid_shape):
            chunk_index, coordinate = divmod(chunk_index, chunk_count)
            coordinates.append(coordinate)
        return tuple(reversed(coordinates))

    def split_into_batches(self, max_batch_size: int, thread_count: int) -> list[range]:
        """Divide the chunk indices into ranges of nearly equal length, the same number for each thread."""
        chunk_count = len(self)
        batch_count = min(chunk_count, ceil_divide(chunk_count, max_batch_size * thread_count) * thread_count)
        boundaries = (chunk_count * batch // batch_count for batch in range(batch_count + 1))
        return list(itertools.starmap(range, itertools.pairwise(boundaries)))

    def find_overlapping_chunks(self, window: Window) -> Iterator[ChunkOverlap]:
        chunk_indices = [0]
        for span, step, chunk_count in zip(window, self.chunk_shape, self.grid_shape, strict=True):
            coordinates = range(span.start // step, ceil_divide(span.stop, step))
            chunk_indices = [index * chunk_count + coordinate for index in chunk_indices for coordinate in coordinates]
        for chunk_index in chunk_indices:
            chunk_window = self[chunk_index]
            intersection = intersect_windows(chunk_window, window)
            yield ChunkOverlap(
                chunk_index, get_relative_window(intersection, chunk_window), get_relative_window(intersection, window)
            )


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def get_full_window(shape: Shape) -> Window:
    return tuple(slice(0, size) for size in shape)


def get_window_shape(window: Window) -> Shape:
    return tuple(span.stop - span.start for span in window)


def halve_shape(shape: Shape) -> Shape:
    """Return the shape that remains of every other row and column."""
    *leading, height, width = shape
    return *leading, ceil_divide(height, 2), ceil_divide(width, 2)


def intersect_windows(first: Window, second: Window) -> Window:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def expand_window(window: Window, halo: Halo, shape: Shape | None = None) -> Window:
    """Add `halo` to both sides of each axis, and clip the result to `shape` if one is given."""
    expanded = tuple(slice(span.start - width, span.stop + width) for span, width in zip(window, halo, strict=True))
    return intersect_windows(expanded, get_full_window(shape)) if shape else expanded


def add_halos(first: Halo, second: Halo) -> Halo:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def get_relative_window(inner: Window, outer: Window) -> Window:
    """Return `inner` as an index into an array that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def get_strip_height(row_pixel_count: int, band_count: int, halo_height: int) -> int:
    """Return the row count of a strip that fits the processor's cache, unless its halo would then dominate."""
    return max(1, 4 * halo_height, STRIP_VALUE_COUNT // band_count // row_pixel_count)


def split_into_strips(window: Window, band_count: int, halo: Halo) -> list[Window]:
    """Divide `window` along its first axis, so that the strips' pixels are in the window's C order."""
    rows, *other_axes = window
    height = get_strip_height(max(1, math.prod(get_window_shape(window)[1:])), band_count, halo[0])
    starts = range(rows.start, rows.stop, height)
    return [(slice(start, min(start + height, rows.stop)), *other_axes) for start in starts] or [window]


def create_probe_windows(shape: Shape, max_count_per_axis: int, side: int) -> list[Window]:
    """Return evenly spaced windows of at most `side` x `side` pixels, and one pixel along any further axis."""
    spans = []
    for size, length in zip(shape, (*[1] * (len(shape) - 2), side, side), strict=True):
        count = min(max_count_per_axis, ceil_divide(size, length))
        starts = [max(0, (2 * index + 1) * size // (2 * count) - length // 2) for index in range(count)]
        spans.append([slice(start, min(size, start + length)) for start in starts])
    return list(itertools.product(*spans))
