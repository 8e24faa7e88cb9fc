"""Numba kernels of the feature transforms. Each adds in a fixed order, so that the chunking changes no rounding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.raster import Mask
from distseg.core.windows import Halo
from distseg.features.base import FloatArray
from distseg.kernels.jit import inline_kernel, kernel
from distseg.kernels.quantization import Quantizer

RUN_LENGTH = 256  # The planes of this many points stay in the first-level cache.


def clip_points(points: NDArray[Any], limits: NDArray[Any]) -> NDArray[Any]:
    """Clamp (point, band) values to (2, band) `limits`. The result has the dtype of `limits`."""
    clipped = np.empty(points.shape, limits.dtype)
    # A loop over the few bands of one point would not be vectorised, so the limits are repeated for a run of points.
    minimum, maximum = np.tile(limits, -(-RUN_LENGTH // points.shape[1]))
    _clip_values(points.reshape(-1), minimum, maximum, clipped.reshape(-1))
    return clipped


def convert_to_planes(points: NDArray[Any], scale: FloatArray, offset: FloatArray) -> FloatArray:
    """Return the (band, point) values, in the source's units, of (point, band) stored values."""
    planes = np.empty(points.shape[::-1])
    _convert_to_planes(np.ascontiguousarray(points), scale, offset, planes)
    return planes


def encode_planes(planes: FloatArray, quantizer: Quantizer) -> NDArray[Any]:
    """Return the stored form of (feature, point) values."""
    stored = np.empty(planes.shape, quantizer.dtype)
    _encode_planes(np.ascontiguousarray(planes), 1 / quantizer.step, quantizer.origin, stored)
    return stored


def project_planes(planes: FloatArray, mean: FloatArray, axes: FloatArray) -> FloatArray:
    """Return the coordinates of (feature, ...) values along (component, feature) `axes` through `mean`."""
    components = np.empty((len(axes), *planes.shape[1:]))
    # The kernel adds three terms at a time. The terms that complete the last three are zero.
    padded_axes = np.zeros((len(axes), -(-len(planes) // 3) * 3))
    padded_axes[:, : len(planes)] = axes
    centred = np.zeros((padded_axes.shape[1], RUN_LENGTH))
    _project_planes(planes.reshape(len(planes), -1), mean, padded_axes, centred, components.reshape(len(axes), -1))
    return components


def append_neighbourhood_means(planes: FloatArray, valid: Mask, halo: Halo) -> FloatArray:
    """Return (feature, ..., y, x) values without their `halo`, followed by their means.

    A mean is over the valid pixels of a box. The function overwrites the invalid pixels of `planes`.
    """
    feature_count = len(planes)
    z_radius, _, radius = (0, *halo)[-3:]
    side = 2 * radius + 1
    inner_planes = planes[:, *(slice(width, -width or None) for width in halo)]
    result = np.empty((2 * feature_count, *inner_planes.shape[1:]))
    result[:feature_count] = inner_planes
    counts = np.empty(result.shape[-2:])
    column_sums = np.empty(planes.shape[-1])
    if valid is None:
        counts.fill(side * side * (2 * z_radius + 1))
    else:
        np.copyto(planes, 0, where=~valid)
    for index in np.ndindex(result.shape[1:-2]):
        if valid is not None:
            _sum_squares(_sum_slices(valid, index, z_radius), side, column_sums, None, counts)
            np.maximum(counts, 1, out=counts)
        for feature in range(feature_count):
            plane = _sum_slices(planes[feature], index, z_radius)
            _sum_squares(plane, side, column_sums, counts, result[feature_count + feature][index])
    return result


def _sum_slices(padded: NDArray[Any], index: tuple[int, ...], z_radius: int) -> FloatArray:
    """Return the sum, from the lowest slice up, of the slices around the plane `index` of a window with a halo."""
    total: FloatArray = padded[index].astype(np.float64, copy=z_radius > 0)
    for offset in range(1, 2 * z_radius + 1):
        total += padded[*index[:-1], index[-1] + offset]
    return total


def sum_narrow_products(points: NDArray[Any]) -> NDArray[np.uint64]:
    """Return the sums of products between the columns, and a column of ones, of fewer than 2**32 16-bit points."""
    column_count = points.shape[1] + 1
    sums = np.zeros((column_count, column_count), np.uint64)
    _sum_narrow_products(np.ascontiguousarray(points), np.ones((column_count, RUN_LENGTH), np.uint32), sums)
    return sums + np.tril(sums, -1).T


def count_band_values(
    points: NDArray[Any], weights: NDArray[Any] | None, start: NDArray[Any], shift: NDArray[Any], bin_count: int
) -> NDArray[np.int64]:
    """Count stored (point, band) values in bins of ``2**shift`` values from `start`.

    Returns the (band, bin_count + 2) pixel counts. The first and last columns count the values outside the bins.
    """
    counts = np.zeros((points.shape[1], bin_count + 2), np.int64)
    _count_band_values(points, weights, start, shift, counts)
    return counts


@kernel
def _clip_values(values: NDArray[Any], minimum: NDArray[Any], maximum: NDArray[Any], clipped: NDArray[Any]) -> None:
    for start in range(0, len(values), len(minimum)):
        for index in range(min(len(minimum), len(values) - start)):
            flat_index = np.uint64(start + index)
            clipped[flat_index] = min(max(values[flat_index], minimum[index]), maximum[index])


@kernel
def _convert_to_planes(points: NDArray[Any], scale: FloatArray, offset: FloatArray, planes: FloatArray) -> None:
    for start in range(0, len(points), RUN_LENGTH):
        for band in range(len(planes)):
            band_scale = scale[band]
            band_offset = offset[band]
            for index in range(min(RUN_LENGTH, len(points) - start)):
                point = np.uint64(start + index)
                planes[band, point] = points[point, band] * band_scale + band_offset


@kernel
def _encode_planes(planes: FloatArray, inverse_step: FloatArray, origin: FloatArray, stored: NDArray[Any]) -> None:
    for feature in range(len(planes)):
        factor = inverse_step[feature]
        feature_origin = origin[feature]
        # Stored features are below 2**31, and processors convert vectors of floats only to signed integers.
        for point in range(planes.shape[1]):
            stored[feature, point] = np.int32(np.rint(planes[feature, point] * factor) - feature_origin)


@kernel
def _project_planes(
    planes: FloatArray, mean: FloatArray, axes: FloatArray, centred: FloatArray, components: FloatArray
) -> None:
    for start in range(0, planes.shape[1], RUN_LENGTH):
        length = min(RUN_LENGTH, planes.shape[1] - start)
        for feature in range(len(planes)):
            feature_mean = mean[feature]
            for index in range(length):
                centred[feature, index] = planes[feature, np.uint64(start + index)] - feature_mean
        for component in range(len(axes)):
            sums = components[component, start : start + length]
            for index in range(length):
                sums[index] = 0
            for feature in range(0, len(centred), 3):
                terms = centred[feature : feature + 3]
                first, second, third = axes[component, feature : feature + 3]
                for index in range(length):
                    partial_sum = sums[index] + first * terms[0, index]
                    sums[index] = partial_sum + second * terms[1, index] + third * terms[2, index]


@kernel
def _sum_squares(
    plane: FloatArray, side: int, column_sums: FloatArray, divisors: FloatArray | None, sums: FloatArray
) -> None:
    """Sum each square of `plane`: first each of its columns from the top, then those sums from the left."""
    for row in range(len(sums)):
        for column in range(len(column_sums)):
            column_sums[column] = plane[row, column]
        for offset in range(1, side, 2):
            _add_two_rows(plane, np.uint64(row + offset), column_sums)
        for column in range(sums.shape[1]):
            sums[row, column] = column_sums[column]
        for offset in range(1, side, 2):
            for column in range(sums.shape[1]):
                partial_sum = sums[row, column] + column_sums[np.uint64(column + offset)]
                sums[row, column] = partial_sum + column_sums[np.uint64(column + offset + 1)]
        if divisors is not None:
            for column in range(sums.shape[1]):
                sums[row, column] /= divisors[row, column]


@inline_kernel
def _add_two_rows(plane: FloatArray, row: np.uint64, column_sums: FloatArray) -> None:
    for column in range(len(column_sums)):
        column_sums[column] = (column_sums[column] + plane[row, column]) + plane[row + np.uint64(1), column]


@kernel
def _sum_narrow_products(points: NDArray[Any], run: NDArray[np.uint32], sums: NDArray[np.uint64]) -> None:
    for start in range(0, len(points), RUN_LENGTH):
        length = min(RUN_LENGTH, len(points) - start)
        for band in range(points.shape[1]):
            for index in range(length):
                run[band, index] = points[np.uint64(start + index), band]
        for row in range(len(run)):
            for column in range(row + 1):
                total = np.uint64(0)
                for index in range(length):
                    total += np.uint64(run[row, index]) * np.uint64(run[column, index])
                sums[row, column] += total


@kernel
def _count_band_values(
    points: NDArray[Any], weights: NDArray[Any] | None, start: NDArray[Any], shift: NDArray[Any], counts: NDArray[Any]
) -> None:
    last_column = counts.shape[1] - 1
    for point in range(len(points)):
        for band in range(points.shape[1]):
            column = ((np.int64(points[point, band]) - start[band]) >> shift[band]) + 1
            counts[band, np.uint64(min(max(column, 0), last_column))] += 1 if weights is None else weights[point]
