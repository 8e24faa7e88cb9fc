"""The valid pixel count and value range of a raster, and the quantizer that follows from them."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk, read_chunk
from distseg.core.errors import InputError, format_option
from distseg.core.raster import Raster
from distseg.core.windows import Shape, create_probe_windows
from distseg.kernels.quantization import Quantizer, find_extreme_outlier, find_extremes
from distseg.scan.context import RunContext
from distseg.scan.point_sources import PointSource, RasterPointSource, sample_chunk

PROBE_VALUE_COUNT = 2**18  # The size of the sample that is searched for an extreme outlier.
# An extreme value is refused if it leaves the values between these quantiles fewer quantization steps than this.
CENTRAL_QUANTILES = (0.01, 0.99)
MIN_CENTRAL_STEP_COUNT = 2**10
MAX_EXACT_INTEGER = 2**53  # float64 holds every integer below this magnitude.


class BandStatistics(NamedTuple):
    valid_pixel_count: int
    minimum: NDArray[np.float64]  # (band,)
    maximum: NDArray[np.float64]
    probe: NDArray[Any]  # (point, band): a sample whose members do not depend on the chunking.
    sentinel_values: frozenset[float]  # Those of the raster that occur in it.

    def merge_statistics(self, other: BandStatistics) -> BandStatistics:
        return BandStatistics(
            self.valid_pixel_count + other.valid_pixel_count,
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
            np.concatenate([self.probe, other.probe]),
            self.sentinel_values | other.sentinel_values,
        )


class SourceEncoding(NamedTuple):
    """How a raster's own values are stored as integers."""

    quantizer: Quantizer
    valid_pixel_count: int  # An upper bound, unless the raster was measured.
    sentinel_values: frozenset[float] | None = None  # Those that occur in the raster, if it was measured.


def compute_band_statistics(raster: Raster, source: PointSource, with_probe: bool = False) -> BandStatistics:
    probe_fraction = PROBE_VALUE_COUNT / len(raster.bands) / raster.pixel_count if with_probe else 0
    measure_chunk = partial(_measure_chunk, raster.shape, probe_fraction)
    statistics = source.reduce_chunks("measuring", measure_chunk, BandStatistics.merge_statistics)
    validate_pixel_count(raster, statistics.valid_pixel_count)
    return statistics


def validate_pixel_count(raster: Raster, valid_pixel_count: int) -> None:
    if valid_pixel_count:
        return
    empty_band_names = _find_empty_bands(raster)
    if 0 < len(empty_band_names) < len(raster.bands):
        raise InputError(
            f"{raster.name} has no valid pixel, because every sampled value of {', '.join(empty_band_names)} is "
            f"nodata; select the other bands with {format_option('bands')}."
        )
    if raster.product:
        raise InputError(
            f"{raster.name} has no valid pixel; if it is all cloud, set {format_option('clouds', 'keep')}."
        )
    raise InputError(
        f"{raster.name} has no valid pixel; check its nodata value and mask, or try {format_option('nodata', 'none')}."
    )


def _find_empty_bands(raster: Raster) -> list[str]:
    """Return the names of the bands that have no valid value in any probe window."""
    empty_bands = list(raster.bands)
    for window in create_probe_windows(raster.shape, 4, 256):
        chunks = ((band, read_chunk(replace(raster, bands=(band,), fill_values=()), window)) for band in empty_bands)
        empty_bands = [band for band, chunk in chunks if chunk.valid is not None and not chunk.valid.any()]
    return [band.display_name for band in empty_bands]


def determine_encoding(raster: Raster, context: RunContext, needs_exact_count: bool = False) -> SourceEncoding:
    """Return the encoding of `raster`. It takes a pass only if the dtype and the metadata do not determine it."""
    quantizer = Quantizer.from_integer_dtype(raster.dtype, raster.scale)
    if quantizer and not (needs_exact_count and raster.may_have_nodata):
        return SourceEncoding(quantizer, raster.pixel_count)
    return measure_raster(raster, context)


def measure_raster(raster: Raster, context: RunContext) -> SourceEncoding:
    """Read every pixel of `raster`, and return its encoding with the exact valid pixel count."""
    quantizer = Quantizer.from_integer_dtype(raster.dtype, raster.scale)
    plan = context.plan_pass(raster, tile_side=1)
    with context.session.open_executor(plan.thread_count) as executor:
        source = RasterPointSource(raster, plan, executor, context.options.progress_callback)
        statistics = compute_band_statistics(raster, source, with_probe=not quantizer)
    quantizer = quantizer or _create_range_quantizer(raster, statistics)
    return SourceEncoding(quantizer, statistics.valid_pixel_count, statistics.sentinel_values)


def _create_range_quantizer(raster: Raster, statistics: BandStatistics) -> Quantizer:
    quantizer = Quantizer.from_range(raster.dtype, raster.scale, statistics.minimum, statistics.maximum)
    for index, band in enumerate(raster.bands):
        step = abs(quantizer.step[index])
        sample = statistics.probe[:, index]
        minimum = statistics.minimum[index]
        maximum = statistics.maximum[index]
        outlier = find_extreme_outlier(sample, minimum, maximum, step)
        outlier = _find_coarsening_value(sample, minimum, maximum, step) if outlier is None else outlier
        if outlier is not None:
            # This is the shortest decimal that gives the stored value.
            value = float(str(raster.dtype.type(outlier))) if raster.dtype.kind == "f" else float(outlier)
            raise InputError(
                f"{raster.name}: band {band.display_name!r} contains the outlier {value}. The resulting quantization "
                f"step ({step:.3g}) is too coarse for most values in the band. If {value} is a fill value, "
                f"set {format_option('nodata', value)}."
            )
        magnitude = max(-minimum, maximum)
        if band.dtype.kind in "iu" and magnitude >= MAX_EXACT_INTEGER and step <= math.ulp(magnitude):
            raise InputError(
                f"{raster.name}: band {band.display_name!r} holds integers of magnitude {magnitude:.3g}, which float64 "
                f"rounds to multiples of {step:g}; the limit for exact values is 2**53. Subtract the band's minimum."
            )
    return quantizer


def _find_coarsening_value(sample: NDArray[Any], minimum: float, maximum: float, step: float) -> float | None:
    """Return the band's extreme, if it is so far out that the central values are rounded to too few steps."""
    if not len(sample):
        return None
    values = sample.astype(np.float64)
    lower = np.quantile(values, CENTRAL_QUANTILES[0], method="higher")
    upper = np.quantile(values, CENTRAL_QUANTILES[1], method="lower")
    if not (0 < upper - lower < MIN_CENTRAL_STEP_COUNT * step) or (maximum - minimum) / step < 2**28:
        return None
    if not np.fmod(values[(values >= lower) & (values <= upper)], step).any():
        return None  # The central values are multiples of the step, so they lose nothing.
    return minimum if lower - minimum > maximum - upper else maximum


def _measure_chunk(shape: Shape, probe_fraction: float, chunk: Chunk) -> BandStatistics:
    points = chunk.extract_points()
    pixel_count = len(points) if chunk.weights is None else int(chunk.weights.sum())
    probe = sample_chunk(shape, probe_fraction, 0, chunk).extract_points() if probe_fraction else points[:0].copy()
    return BandStatistics(pixel_count, *find_extremes(points), probe, chunk.sentinel_values)
