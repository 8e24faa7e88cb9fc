"""The option `time`: replaces the axis t by a band for each date, or by the median over the dates."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.bands import name_dated_band
from distseg.core.errors import InputError, format_option
from distseg.core.nodata import NodataRule
from distseg.core.raster import PixelData, Raster, find_common_dtype
from distseg.core.windows import Shape, Window, get_window_shape
from distseg.io.readers.adapters import PixelTransform, TransformedReader
lazy from distseg.kernels.time_series import compute_medians, interpolate_series

MAX_READ_BYTES = 2**27  # A window whose dates take more is read in parts.


class _TimeReduction(PixelTransform):
    """A pixel is valid if any of its dates is. With `times` its series is interpolated, or else its median taken."""

    def __init__(self, raster: Raster, times: NDArray[np.float64] | None, dtype: np.dtype[Any]) -> None:
        self.source_shape = raster.shape
        self.max_source_pixel_count = MAX_READ_BYTES // (len(raster.bands) * raster.dtype.itemsize)
        self._date_count = raster.shape[0]
        self._source_bands = raster.band_indices
        self._source_dtype = raster.dtype
        self._nodata_rule = NodataRule.from_raster(raster)
        self._times = times
        self._dtype = dtype

    def get_source_window(self, window: Window) -> Window:
        return slice(0, self._date_count), *window

    def get_source_bands(self, band_indices: tuple[int, ...]) -> tuple[int, ...]:
        return self._source_bands

    def get_storage_block_shape(self, source_block_shape: Shape) -> Shape:
        return source_block_shape[1:]

    def get_source_chunk_shape(self, chunk_shape: Shape) -> Shape:
        return self._date_count, *chunk_shape

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        shape = get_window_shape(window)
        values = np.ascontiguousarray(pixels[0], self._source_dtype)
        mask, _ = self._nodata_rule.compute_validity(values, pixels[1])
        values = values.reshape(self._date_count, math.prod(shape), -1)
        valid = np.ones(values.shape[:2], bool) if mask is None else mask.reshape(values.shape[:2])
        if self._times is None:
            reduced = compute_medians(values, valid, self._dtype).reshape(*shape, -1)
        else:
            reduced = interpolate_series(values, valid, self._times).reshape(*shape, -1)
        is_every_band = band_indices == tuple(range(reduced.shape[-1]))
        return reduced if is_every_band else reduced[..., band_indices], None if mask is None else mask.any(axis=0)


def reduce_time(raster: Raster, mode: str) -> Raster:
    """Return `raster` without its axis t. `mode` is "features" or "median"."""
    if "t" not in raster.stack_axes:
        raise InputError(
            f"{format_option('time', mode)} needs a time axis, and {raster.name} has none; give the dates as inputs "
            f"with {format_option('stack', 't')}, or set {format_option('time', 'keep')}."
        )
    if mode == "median":
        dtype = find_common_dtype([raster.dtype, np.dtype(np.float32)])
        bands = list(raster.bands)
        reduction = _TimeReduction(raster, None, dtype)
    else:
        dtype = raster.dtype
        bands = [name_dated_band(band, label) for label in raster.time_labels for band in raster.bands]
        reduction = _TimeReduction(raster, _compute_elapsed_times(raster), dtype)
    reader = TransformedReader(raster.reader, reduction)
    reader.capabilities = replace(
        reader.capabilities,
        is_slow_to_decode=mode == "median",
        read_pixel_bytes=raster.shape[0] * (len(raster.bands) * raster.dtype.itemsize + 1),
    )
    time_dim = raster.dims[0]
    return replace(
        raster,
        shape=raster.shape[1:],
        bands=tuple(replace(band, index=index, dtype=dtype).replace_nodata(None) for index, band in enumerate(bands)),
        reader=reader,
        georeference=raster.georeference.remove_times(),
        is_masked=True,
        fill_values=(),
        sentinel_values=(),
        stack_axes=raster.stack_axes[1:],
        dim_names=raster.dim_names[1:],
        coords=raster.coords and {key: value for key, value in raster.coords.items() if time_dim not in value.dims},
    )


def _compute_elapsed_times(raster: Raster) -> NDArray[np.float64]:
    """Return the seconds since the first date, or else the indices along t."""
    times = raster.georeference.times
    seconds = np.array([(time - times[0]).total_seconds() for time in times])
    intervals = np.diff(seconds)
    if (intervals < 0).any() and (intervals > 0).any():
        raise InputError(
            f"the dates of {raster.name} are not in order, which {format_option('time', 'features')} needs to "
            "interpolate; sort them, for example with xarray's sortby."
        )
    return seconds if intervals.any() else np.arange(raster.shape[0], dtype=np.float64)
