"""Finds saturated pixels: those to which a product gives one fixed value, far above all its measurements."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.raster import Raster, intersect_masks
from distseg.core.windows import get_relative_window
from distseg.kernels.jit import kernel
from distseg.kernels.quantization import find_extremes
from distseg.runtime.executor import PersistResult
from distseg.scan.chunk_tasks import ChunkFunction
from distseg.scan.point_sources import BatchFunction, PointSource

MAX_SATURATED_FRACTION = 0.1
MIN_MEASURED_VALUE_COUNT = 100  # A band with fewer distinct values may hold codes, of which the largest is a class.
MAX_WHITE_LEVEL = 255  # An integer up to this is the white of a picture or a slide, whatever the dtype.
RUN_VALUE_COUNT = 512

type FloatArray = NDArray[np.float64]
# Rows of (band,) values among which are each band's smallest, largest and second largest. Concatenation merges them.
type PeakRows = NDArray[Any]
type Levels = list[tuple[int, float]]  # Band indices, each with the stored value that marks saturation.


class Saturation(NamedTuple):
    levels: Levels
    pixel_count: int

    def exclude_pixels(self, chunk: Chunk) -> Chunk:
        """Return `chunk` with the saturated pixels invalid, in its halo too, so that they are no pixel's neighbours."""
        padded_chunk = chunk.padded_chunk or chunk
        is_kept = ~_mark_saturated(self.levels, padded_chunk.values)
        if is_kept.all():
            return chunk
        return replace(
            chunk,
            valid=intersect_masks(chunk.valid, is_kept[get_relative_window(chunk.window, padded_chunk.window)]),
            padded_chunk=replace(padded_chunk, valid=intersect_masks(padded_chunk.valid, is_kept)),
        )


class PeakRecorder(PointSource):
    """The points of another source. Each pass also measures their `peak_rows`, which costs far less than another."""

    peak_rows: PeakRows

    def __init__(self, source: PointSource) -> None:
        self._source = source

    def persist_batches[T, Summary](
        self, stage: str, map_function: ChunkFunction[T], reduce_function: BatchFunction[T, Summary]
    ) -> PersistResult[Summary]:
        handles, summaries = self._source.persist_batches(
            stage, partial(_map_with_peaks, map_function), partial(_reduce_with_peaks, reduce_function)
        )
        self.peak_rows = np.concatenate([peak_rows for _, peak_rows in summaries])
        return handles, [summary for summary, _ in summaries]


class _CandidateStatistics(NamedTuple):
    pixel_count: int
    minimum: FloatArray  # (band,): of the pixels that hold a candidate level.
    maximum: FloatArray
    distinct_values: list[NDArray[Any]]  # For each candidate band, its smallest distinct values.

    def merge_statistics(self, other: _CandidateStatistics) -> _CandidateStatistics:
        pairs = zip(self.distinct_values, other.distinct_values, strict=True)
        return _CandidateStatistics(
            self.pixel_count + other.pixel_count,
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
            [_list_distinct_values(np.concatenate(pair)) for pair in pairs],
        )


def can_saturate(raster: Raster) -> bool:
    """Return whether `find_saturation` could find any. On one band, saturated pixels are all equal."""
    return len(raster.bands) > 1 and raster.dtype.itemsize > 1


def measure_peaks(points: NDArray[Any]) -> PeakRows:
    """Return at most three rows that summarise (point, band) values."""
    band_count = points.shape[1]
    # A loop over the few bands of one point would not be vectorised, so the kernel takes a run of points at a time.
    run_length = -(-RUN_VALUE_COUNT // band_count)
    if end := len(points) - len(points) % run_length:
        runs = np.ascontiguousarray(points[:end]).reshape(-1, run_length * band_count)
        peaks = np.tile(runs[0], (3, 1))
        _update_peaks(runs, *peaks)
        points = np.concatenate([peaks.reshape(-1, band_count), points[end:]])
    if not len(points):
        return points.copy()
    minimum = points.min(axis=0)
    maximum = points.max(axis=0)
    return np.array([minimum, np.where(points < maximum, points, minimum).max(axis=0), maximum])


def find_saturation(peak_rows: PeakRows, source: PointSource, pixel_count: int) -> Saturation | None:
    """Return the saturation among the `pixel_count` points of `source`. Only a candidate level takes a pass.

    Saturated pixels that are all equal stay in the fit: they take one class at most, and may be a real object.
    """
    if not pixel_count:
        return None
    minimum, second, maximum = measure_peaks(peak_rows).astype(np.float64)
    is_white = (maximum % 1 == 0) & (maximum <= MAX_WHITE_LEVEL)
    is_candidate = (minimum < second) & (maximum - second > second - minimum) & ~is_white
    levels = [(band, float(maximum[band])) for band in np.flatnonzero(is_candidate).tolist()]
    while levels:
        measure_chunk = partial(_measure_candidates, levels)
        statistics = source.reduce_chunks("measuring", measure_chunk, _CandidateStatistics.merge_statistics)
        is_measured = [len(values) > MIN_MEASURED_VALUE_COUNT for values in statistics.distinct_values]
        if all(is_measured):
            is_rare = statistics.pixel_count < MAX_SATURATED_FRACTION * pixel_count
            is_varied = (statistics.minimum < statistics.maximum).any()
            return Saturation(levels, statistics.pixel_count) if is_rare and is_varied else None
        levels = list(compress(levels, is_measured))
    return None


def _map_with_peaks[T](map_function: ChunkFunction[T], chunk: Chunk) -> tuple[T, PeakRows]:
    return map_function(chunk), measure_peaks(chunk.extract_points())


def _reduce_with_peaks[T, Summary](
    reduce_function: BatchFunction[T, Summary], batch: Iterable[tuple[T, PeakRows]]
) -> tuple[Any, tuple[Summary, PeakRows]]:
    pieces = []

    def iterate_results() -> Iterator[T]:
        for result, peak_rows in batch:
            pieces.append(peak_rows)
            yield result

    value, summary = reduce_function(iterate_results())
    return value, (summary, measure_peaks(np.concatenate(pieces)))


def _mark_saturated(levels: Levels, values: NDArray[Any]) -> NDArray[np.bool_]:
    is_saturated = np.zeros(values.shape[:-1], bool)
    for band, level in levels:
        is_saturated |= values[..., band] == level
    return is_saturated


def _list_distinct_values(values: NDArray[Any]) -> NDArray[Any]:
    return np.unique(values)[: MIN_MEASURED_VALUE_COUNT + 1].copy()


def _measure_candidates(levels: Levels, chunk: Chunk) -> _CandidateStatistics:
    points = chunk.extract_points()
    saturated_points = points[_mark_saturated(levels, points)]
    distinct_values = [_list_distinct_values(points[:, band]) for band, _ in levels]
    return _CandidateStatistics(len(saturated_points), *find_extremes(saturated_points), distinct_values)


@kernel
def _update_peaks(runs: NDArray[Any], minimum: NDArray[Any], second: NDArray[Any], maximum: NDArray[Any]) -> None:
    """Update the peaks of each column. `second` equals `maximum` until the column has had two distinct values."""
    for run in range(len(runs)):
        for column in range(len(minimum)):
            value = runs[run, column]
            largest = maximum[column]
            previous = second[column]
            smaller = min(value, largest)
            updated = smaller if previous == largest else max(previous, smaller)
            second[column] = previous if value == largest else updated
            maximum[column] = max(value, largest)
            minimum[column] = min(value, minimum[column])
