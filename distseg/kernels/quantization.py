"""The integer grid on which the engine stores a raster's values."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from distseg.kernels.array_types import FloatArray, ValueArray
from distseg.kernels.jit import kernel
from distseg.kernels.metric import DistanceMetric

STEP_BITS = 30  # The range of a float band spans about 2**30 steps.
MIN_STEP = 2.0**-200  # This keeps every squared distance above the underflow threshold of float64.


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Maps a band's value, before the source's scale and offset, to a stored integer: `(stored + origin) * step`.

    A step is a power of two, so the conversion is exact. It has the sign of the band's scale, so that a larger
    stored value is also larger in the source's units.
    """

    step: FloatArray  # (band,)
    origin: FloatArray  # (band,), integer-valued
    dtype: np.dtype[Any]  # The unsigned type of the stored values.
    is_rounding: bool  # Whether values can lie between steps.

    @classmethod
    def from_integer_dtype(cls, dtype: np.dtype[Any], scale: FloatArray) -> Self | None:
        """Return the quantizer that `dtype` alone determines, or None if it depends on the values."""
        if dtype.kind == "f" or dtype.itemsize > 4 or (scale < 0).any():
            return None
        origin = np.full(len(scale), float(np.iinfo(dtype).min))
        return cls(np.ones(len(scale)), origin, np.dtype(f"u{dtype.itemsize}"), is_rounding=False)

    @classmethod
    def from_range(
        cls, dtype: np.dtype[Any], scale: FloatArray, low: FloatArray, high: FloatArray, bits: int = STEP_BITS
    ) -> Self:
        """Return the quantizer for bands that range from `low` to `high`, with about `2**bits` steps if it rounds."""
        is_exact = dtype.kind != "f" and (high - low).max() < 2**32 and max(-low.min(), high.max()) < 2**53
        magnitudes = [1.0 if is_exact else _compute_step(*ends, bits) for ends in zip(low, high, strict=True)]
        step = np.sign(scale) * magnitudes
        return cls(step, np.rint(np.minimum(low / step, high / step)), np.dtype(np.uint32), is_rounding=not is_exact)

    @property
    def max_value(self) -> int:
        """An upper bound on the stored values."""
        return int(np.iinfo(self.dtype).max)

    def create_metric(self, scale: FloatArray, is_absolute: bool = False) -> DistanceMetric:
        """Return the metric in which stored values are as far apart as the values times `scale`, up to a factor."""
        return DistanceMetric(self.origin, compute_feature_weights(self.step, scale), is_absolute)

    def decode_points(self, stored: ValueArray) -> FloatArray:
        """Return the values of `stored` (..., band) integers."""
        values: FloatArray = (stored + self.origin) * self.step
        return values

    def encode_points(self, points: ValueArray) -> ValueArray:
        """Return the stored form of (point, band) values, which must lie within the quantizer's range."""
        if points.dtype.kind != "f" and points.itemsize == self.dtype.itemsize and (self.step == 1).all():
            # Unsigned subtraction wraps, which also turns two's complement into an offset from the origin.
            origin = self.origin.astype(np.int64).astype(self.dtype)
            offset = origin[0] if (origin == origin[0]).all() else origin  # NumPy subtracts a scalar much faster.
            return points.view(self.dtype) - offset if origin.any() else points.view(self.dtype)
        stored = np.empty(points.shape, self.dtype)
        _encode_points(points, 1 / self.step, self.origin, stored)
        return stored


def compute_feature_weights(step: FloatArray, scale: FloatArray) -> FloatArray:
    """Return each band's weight in a distance. The largest is 1, so a scale common to all bands changes no tie."""
    step_lengths: FloatArray = np.abs(step * scale)
    return step_lengths / float(step_lengths.max())


def find_extremes(points: ValueArray) -> tuple[FloatArray, FloatArray]:
    """Return the minimum and the maximum of each band of (point, band) values."""
    low = np.full(points.shape[1], np.inf)
    high = np.full(points.shape[1], -np.inf)
    _update_extremes(points, low, high)
    return low, high


def find_extreme_outlier(sample: ValueArray, low: float, high: float, step: float) -> float | None:
    """Return the extreme `low` or `high` of a band if it makes `step` exceed the spread of half the `sample`."""
    values = np.unique(np.concatenate([sample, [low, high]]))
    half_count = len(values) // 2
    is_collapsed = half_count and (values[half_count:] - values[:-half_count]).min() < step
    if not is_collapsed or np.diff(values).max() < (high - low) / 4:
        return None
    return low if values[half_count] - low > high - values[half_count] else high


def _compute_step(low: float, high: float, bits: int) -> float:
    fraction, exponent = math.frexp(high - low)
    range_step = math.ldexp(1, exponent - (fraction == 0.5) - bits) if high > low else 0
    return max(range_step, math.ulp(max(-low, high)), MIN_STEP)


@kernel
def _encode_points(points: ValueArray, inverse_step: FloatArray, origin: FloatArray, stored: ValueArray) -> None:
    for point in range(len(points)):
        for band in range(points.shape[1]):
            stored[point, band] = np.rint(points[point, band] * inverse_step[band]) - origin[band]


@kernel
def _update_extremes(points: ValueArray, low: FloatArray, high: FloatArray) -> None:
    for point in range(len(points)):
        for band in range(points.shape[1]):
            value = points[point, band]
            if value < low[band]:
                low[band] = value
            if value > high[band]:
                high[band] = value
