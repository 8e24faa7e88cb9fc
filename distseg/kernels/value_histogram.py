"""Histograms and lookup tables over all the values of points of up to 24 bits."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from distseg.kernels.array_types import IntArray, ValueArray, WeightArray
from distseg.kernels.jit import inline_kernel, kernel

MAX_KEY_BITS = 24
MAX_WEIGHT = 2**32 - 1  # The pixels that one weighted point can represent.
SLAB_LENGTH = 2**12  # The consecutive histogram bins that stay in one partition.


def count_possible_values(band_count: int, dtype: np.dtype[Any]) -> int | None:
    """Return how many values a point can have, or None if they are too many for a table."""
    bit_count = 8 * dtype.itemsize * band_count
    return 1 << bit_count if bit_count <= MAX_KEY_BITS else None


def count_values(pieces: Iterable[ValueArray], histogram: ValueArray) -> None:
    """Add `pieces` of stored (point, band) values to `histogram`."""
    # Counting in single bytes, and carrying into the histogram, touches a quarter of the memory.
    low_bytes = np.zeros(len(histogram), np.uint8)
    for points in pieces:
        _count_keys(points.reshape(-1), _list_bands(points), low_bytes, histogram)
    histogram += low_bytes


def look_up_values(points: ValueArray, table: ValueArray) -> ValueArray:
    """Return the element of `table` for each of the stored (point, band) values."""
    results = np.empty(len(points), table.dtype)
    _look_up_keys(points.reshape(-1), _list_bands(points), table, results)
    return results


def decode_keys(keys: ValueArray, band_count: int, dtype: np.dtype[Any]) -> ValueArray:
    """Return the (point, band) values, in the source's `dtype`, that have the table indices `keys`."""
    digits = keys.astype(">u4").view(f">u{dtype.itemsize}").reshape(len(keys), 4 // dtype.itemsize)
    values: ValueArray = digits[:, -band_count:].astype(dtype, order="C")
    return values + dtype.type(np.iinfo(dtype).min) if dtype.kind == "i" else values


def count_distinct_per_slab(histogram: ValueArray) -> IntArray:
    """Return the number of non-empty bins in each slab of `histogram`."""
    starts = range(0, len(histogram), SLAB_LENGTH)
    return np.array([np.count_nonzero(histogram[start : start + SLAB_LENGTH]) for start in starts])


def extract_weighted_points(
    histogram: ValueArray, slabs: range, band_count: int, dtype: np.dtype[Any]
) -> tuple[ValueArray, WeightArray]:
    """Return the values counted in `slabs`, and their counts. A count above `MAX_WEIGHT` gives several points."""
    start = slabs.start * SLAB_LENGTH
    keys = np.flatnonzero(histogram[start : slabs.stop * SLAB_LENGTH] > 0) + start
    counts = histogram[keys]
    if counts.max(initial=0) > MAX_WEIGHT:
        full_counts, remainders = np.divmod(counts - 1, MAX_WEIGHT)
        keys = np.concatenate([keys, keys.repeat(full_counts.astype(np.intp))])
        counts = np.concatenate([remainders + 1, np.full(full_counts.sum(), MAX_WEIGHT, remainders.dtype)])
    return decode_keys(keys, band_count, dtype), counts.astype(np.uint32)


def _list_bands(points: ValueArray) -> tuple[int, ...]:
    """The length of a tuple is a constant to the compiler, which then unrolls the loop over the bands."""
    return tuple(range(points.shape[1]))


@inline_kernel
def _compute_key(values: ValueArray, bands: tuple[int, ...], point: int) -> np.uint64:
    key = 0
    for band in range(len(bands)):  # A point of several bands has 8 bits in each.
        key = key << 8 | values[np.uint64(point * len(bands) + band)]
    return np.uint64(key)


@kernel
def _count_keys(values: ValueArray, bands: tuple[int, ...], low_bytes: ValueArray, histogram: ValueArray) -> None:
    for point in range(len(values) // len(bands)):
        key = _compute_key(values, bands, point)
        low_bytes[key] += 1
        if not low_bytes[key]:
            histogram[key] += 256


@kernel
def _look_up_keys(values: ValueArray, bands: tuple[int, ...], table: ValueArray, results: ValueArray) -> None:
    for point in range(len(results)):
        results[point] = table[_compute_key(values, bands, point)]
