"""Reductions of each pixel's values over its valid dates."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from distseg.kernels.array_types import ValueArray
from distseg.kernels.jit import kernel

RUN_LENGTH = 128  # The series of this many pixels or values stay in the processor's cache.


def interpolate_series(values: ValueArray, valid: NDArray[np.bool_], times: NDArray[np.float64]) -> ValueArray:
    """Return the (pixel, date, band) series of (date, pixel, band) `values` that have (date, pixel) validity.

    An invalid date is interpolated linearly in the monotonic `times`, and rounded if the values are integers.
    Before the first valid date and after the last it takes that date's values.
    """
    date_count, pixel_count, band_count = values.shape
    series = np.empty((pixel_count, date_count, band_count), values.dtype)
    # The bands of a pixel are moved as one or a few wide items.
    item_dtype = np.dtype(f"u{np.gcd(band_count * values.itemsize, 8)}")
    _transpose_items(np.ascontiguousarray(values).view(item_dtype), series.view(item_dtype))
    if not valid.all():
        _fill_gaps(np.ascontiguousarray(valid), times, values.dtype.kind != "f", series)
    return series


def compute_medians(values: ValueArray, valid: NDArray[np.bool_], dtype: np.dtype[np.floating]) -> ValueArray:
    """Return the (pixel, band) medians of the valid dates of (date, pixel, band) `values`, as `numpy.median` does."""
    date_count, pixel_count, band_count = values.shape
    medians = np.empty((pixel_count, band_count), dtype)
    run = np.empty((date_count, RUN_LENGTH * band_count), dtype)
    arrays = np.ascontiguousarray(values).reshape(date_count, -1), np.ascontiguousarray(valid)
    _compute_medians(*arrays, _create_sorting_network(date_count), run, medians)
    return medians


@cache
def _create_sorting_network(length: int) -> NDArray[np.int64]:
    """Return the (comparison, 2) indices of Batcher's merge exchange sort (Knuth, TAOCP 5.2.2, algorithm M)."""
    pairs = []
    powers = [2**exponent for exponent in reversed(range((length - 1).bit_length()))]
    for bit in powers:
        rounds = [(bit, 0), *((power - bit, bit) for power in powers if power > bit)]
        for distance, remainder in rounds:
            pairs += [(index, index + distance) for index in range(length - distance) if index & bit == remainder]
    return np.array(pairs, np.int64).reshape(-1, 2)


@kernel
def _transpose_items(values: ValueArray, series: ValueArray) -> None:
    date_count, pixel_count, item_count = values.shape
    for start in range(0, pixel_count, RUN_LENGTH):
        for date in range(date_count):
            for item in range(item_count):
                for offset in range(min(RUN_LENGTH, pixel_count - start)):
                    pixel = np.uint64(start + offset)
                    series[pixel, date, item] = values[date, pixel, item]


@kernel
def _fill_gaps(valid: NDArray[np.bool_], times: NDArray[np.float64], is_rounded: bool, series: ValueArray) -> None:
    pixel_count, date_count, band_count = series.shape
    for pixel in range(pixel_count):
        gap_start = 0
        for gap_stop in range(date_count + 1):
            if gap_stop < date_count and not valid[gap_stop, pixel]:
                continue
            if 0 < gap_stop - gap_start < date_count:
                before = gap_start - 1 if gap_start else gap_stop
                after = gap_stop if gap_stop < date_count else before
                duration = times[after] - times[before]
                for date in range(gap_start, gap_stop):
                    fraction = (times[date] - times[before]) / duration if duration else 0.0
                    for band in range(band_count):
                        start_value = np.float64(series[pixel, before, band])
                        value = start_value + fraction * (np.float64(series[pixel, after, band]) - start_value)
                        series[pixel, date, band] = np.rint(value) if is_rounded else value
            gap_start = gap_stop + 1


@kernel
def _compute_medians(
    values: ValueArray, valid: NDArray[np.bool_], network: NDArray[np.int64], run: ValueArray, medians: ValueArray
) -> None:
    """Sort a run of series at once, with the invalid dates last. A sorting network has no branch to mispredict."""
    pixel_count, band_count = medians.shape
    for start in range(0, pixel_count, RUN_LENGTH):
        length = min(RUN_LENGTH, pixel_count - start)
        for date in range(len(run)):
            for index in range(length * band_count):
                run[date, index] = values[date, np.uint64(start * band_count + index)]
            for offset in range(length):
                if not valid[date, start + offset]:
                    for band in range(band_count):
                        run[date, offset * band_count + band] = np.inf
        for comparison in range(len(network)):
            lower = run[network[comparison, 0]]
            upper = run[network[comparison, 1]]
            for index in range(length * band_count):
                first = lower[index]
                second = upper[index]
                lower[index] = first if first < second else second
                upper[index] = second if first < second else first
        for offset in range(length):
            count = 0
            for date in range(len(run)):
                count += valid[date, start + offset]
            for band in range(band_count):
                index = offset * band_count + band
                median = (np.float64(run[(count - 1) // 2, index]) + run[count // 2, index]) / 2
                medians[start + offset, band] = median if count else 0
