"""Finds the invalid pixels of a chunk from its values."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.raster import Mask, Raster, intersect_masks

MAX_VALID_MAGNITUDE = 1e30


@dataclass(frozen=True)
class NodataRule:
    """The values that make a pixel invalid. Band indices are those of a chunk's last axis."""

    bands_by_nodata: Mapping[float, Sequence[int]]  # A value in any one of its bands is invalid.
    valid_ranges: Mapping[int, tuple[float, float]]
    invalid_pixels: tuple[tuple[float, ...], ...]  # A pixel is invalid if it equals one of these in all bands.
    sentinel_values: tuple[float, ...]  # These are negative, and invalid in any band.

    @classmethod
    def from_raster(cls, raster: Raster) -> Self:
        nodata = [cast_nodata(band.nodata, band.dtype) for band in raster.bands]
        invalid_pixels = [(value,) * len(nodata) for value in raster.fill_values]
        if raster.dtype == np.uint8 and len(nodata) == 3 and None not in nodata:
            # In 8-bit RGB, shadows reach the nodata value in one band.
            invalid_pixels.append(tuple(value or 0 for value in nodata))
            nodata = [None] * 3
        bands_by_nodata = defaultdict(list)
        for index, band in enumerate(raster.bands):
            for value in {nodata[index], *(cast_nodata(missing, band.dtype) for missing in band.missing_values)}:
                if value is not None:
                    bands_by_nodata[value].append(index)
        valid_ranges = {index: band.valid_range for index, band in enumerate(raster.bands) if band.valid_range}
        return cls(dict(bands_by_nodata), valid_ranges, tuple(invalid_pixels), raster.sentinel_values)

    def compute_validity(self, values: NDArray[Any], mask: Mask) -> tuple[Mask, frozenset[float]]:
        """Return the mask of the valid pixels among those of `mask`, and the sentinel values that `values` hold."""
        is_float = values.dtype.kind == "f"
        # The extremes spare most chunks the comparisons by pixel. NaN propagates to them, and fails every test.
        minimum = values.min() if is_float or self.sentinel_values else 0
        if is_float and not (minimum > -MAX_VALID_MAGNITUDE and values.max() < MAX_VALID_MAGNITUDE):
            mask = intersect_masks(mask, _reduce_over_bands(np.abs(values) < MAX_VALID_MAGNITUDE))
            minimum = np.fmin.reduce(values, axis=None) if self.sentinel_values else 0
        present_sentinels = set()
        for value in self.sentinel_values:
            if minimum <= value and (sentinel_mask := _exclude_value(values, value)) is not None:
                mask = intersect_masks(mask, sentinel_mask)
                present_sentinels.add(value)
        for value, band_indices in self.bands_by_nodata.items():
            mask = intersect_masks(mask, _exclude_value(values, value, band_indices))
        for index, (lower_bound, upper_bound) in self.valid_ranges.items():
            mask = intersect_masks(mask, (values[..., index] >= lower_bound) & (values[..., index] <= upper_bound))
        for pixel in self.invalid_pixels:
            is_equal = values == (values.dtype.type(pixel[0]) if len(set(pixel)) == 1 else np.array(pixel))
            if is_equal.any():
                mask = intersect_masks(mask, ~_reduce_over_bands(is_equal))
        return None if mask is None or mask.all() else mask, frozenset(present_sentinels)


def cast_nodata(value: float | None, dtype: np.dtype[Any]) -> float | None:
    """Return `value` as a band of `dtype` stores it, or None if no otherwise valid pixel can equal it."""
    if value is None or not abs(value) < MAX_VALID_MAGNITUDE:
        return None
    if dtype.kind == "f":
        return float(dtype.type(value))
    minimum, maximum = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return int(value) if value == math.floor(value) and minimum <= value <= maximum else None


def format_sentinel_notes(raster: Raster, present_values: Iterable[float]) -> tuple[str, ...]:
    """Return a note for each sentinel value that occurs in `raster`, unless the raster already has that note."""
    notes = (
        f"{raster.name}: pixels with {value} in any band are taken for fill; --nodata none keeps them."
        for value in sorted(present_values, reverse=True)
    )
    return tuple(note for note in notes if note not in raster.notes)


def _exclude_value(values: NDArray[Any], value: float, band_indices: Sequence[int] = ()) -> Mask:
    """Return the mask of the pixels without `value` in `band_indices`, or None if `values` do not hold it."""
    is_different = values != values.dtype.type(value)
    return None if is_different.all() else _reduce_over_bands(is_different, band_indices)


def _reduce_over_bands(flags: NDArray[np.bool_], band_indices: Sequence[int] = ()) -> NDArray[np.bool_]:
    """Return ``flags.all(axis=-1)``, which NumPy computes several times more slowly along a short last axis."""
    first_index, *other_indices = band_indices or range(flags.shape[-1])
    result = flags[..., first_index].copy()
    for index in other_indices:
        result &= flags[..., index]
    return result
