"""The feature transforms. To add one, write its class, list it in `FEATURE_TRANSFORMS` and declare its option."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from distseg.core.errors import InputError, format_option
from distseg.core.raster import Raster, compute_halo
from distseg.core.windows import Shape, expand_window, get_relative_window
from distseg.features.base import (
    UNFITTED,
    FeaturePlanes,
    FeatureTransform,
    FitStatistics,
    FloatArray,
    Moments,
    ValueBounds,
    is_rgb_permutation,
    validate_shape,
)
from distseg.features.colour_spaces import COLOUR_SPACES
from distseg.features.projections import MinimumNoiseFraction, PrincipalComponents, Whiten
lazy from distseg.features.kernels import append_neighbourhood_means, clip_points


class Clip(FeatureTransform, frozen=True, tag="clip"):
    percent: float
    limits: FloatArray = UNFITTED  # (2, band)

    takes_stored_values: ClassVar[bool] = True
    is_derived: ClassVar[bool] = False
    keeps_band_weights: ClassVar[bool] = True

    def validate_parameters(self, input_count: int) -> None:
        validate_shape("limits", self.limits, 2, input_count)

    def fit_parameters(self, statistics: FitStatistics) -> Self:
        return replace(self, limits=statistics.measure_tails(self.percent))

    def transform_stored_points(self, points: NDArray[Any]) -> NDArray[Any]:
        limits = self.limits
        if points.dtype.kind != "f":
            dtype_range = np.iinfo(points.dtype)
            is_in_range = dtype_range.min <= limits.min() and limits.max() < min(dtype_range.max + 1, 2**53)
            if is_in_range and (limits % 1 == 0).all():
                return clip_points(points, limits.astype(points.dtype))
        return clip_points(points, limits)

    def get_fixed_bounds(self, input_count: int) -> ValueBounds:
        return ValueBounds.from_interval(*self.limits)


class ColourConversion(FeatureTransform, frozen=True, tag="space"):
    space: str
    white: float = 1.0  # In the source's units.
    rgb: tuple[int, ...] = (0, 1, 2)  # The indices of the bands that are taken for red, green and blue.

    def get_feature_names(self, input_names: list[str]) -> list[str]:
        return list(COLOUR_SPACES[self.space].names) or [f"{self.space}_{name}" for name in input_names]

    def validate_input(self, input_count: int, source_name: str) -> None:
        if COLOUR_SPACES[self.space].names and input_count != 3:
            raise InputError(
                f"{format_option('space', self.space)} needs three bands, and {source_name} has {input_count}; "
                f"select red, green and blue, in that order, with {format_option('bands')}."
            )

    def validate_parameters(self, input_count: int) -> None:
        if not 1 <= self.white < math.inf:
            raise ValueError(f"`white` must be finite and at least 1, not {self.white}")
        if COLOUR_SPACES[self.space].names and not is_rgb_permutation(self.rgb, input_count):
            raise ValueError(f"`rgb` of the colour space must order three bands, not {self.rgb}")

    def fit_parameters(self, statistics: FitStatistics) -> Self:
        raster = statistics.raster
        max_value = (np.array(statistics.measure_range()) * raster.scale + raster.offset).max()
        return replace(self, white=_determine_white(raster, max_value), rgb=raster.colour_band_indices or (0, 1, 2))

    def transform_planes(self, planes: FeaturePlanes) -> FeaturePlanes:
        space = COLOUR_SPACES[self.space]
        values = planes.values[list(self.rgb)] if space.names else planes.values
        converted = space.convert((values.reshape(len(values), -1) / self.white).clip(0, 1), self.white)
        return dataclasses.replace(planes, values=converted.reshape(len(converted), *values.shape[1:]))

    def get_fixed_bounds(self, input_count: int) -> ValueBounds:
        space = COLOUR_SPACES[self.space]
        feature_count = len(space.names) or input_count
        minimum = np.full(feature_count, space.minimum, np.float64)
        return ValueBounds.from_interval(minimum, np.full(feature_count, space.maximum, np.float64))


class Standardize(FeatureTransform, frozen=True, tag="standardize"):
    enabled: bool
    mean: FloatArray = UNFITTED  # (feature,)
    deviation: FloatArray = UNFITTED  # (feature,): 1 for a constant feature.

    is_derived: ClassVar[bool] = False

    def validate_parameters(self, input_count: int) -> None:
        validate_shape("mean", self.mean, input_count)
        validate_shape("deviation", self.deviation, input_count)
        if self.deviation.min() <= 0:
            raise ValueError("`deviation` must be positive")

    def fit_parameters(self, statistics: FitStatistics) -> Self:
        mean, variances, _ = statistics.measure_moments()
        return replace(self, mean=mean, deviation=np.where(variances > 0, np.sqrt(variances), 1.0))

    def transform_planes(self, planes: FeaturePlanes) -> FeaturePlanes:
        features_last = np.moveaxis(planes.values, 0, -1)
        features_last -= self.mean
        features_last *= 1 / self.deviation
        return planes

    def transform_units(self, scale: FloatArray, offset: FloatArray) -> tuple[FloatArray, FloatArray]:
        return scale / self.deviation, (offset - self.mean) / self.deviation

    def transform_bounds(self, bounds: ValueBounds) -> ValueBounds:
        return ValueBounds.from_interval(*(np.array([bounds.minimum, bounds.maximum]) - self.mean) / self.deviation)

    def transform_moments(self, moments: Moments) -> Moments:
        _, variances, covariance = moments
        if covariance is not None:
            covariance = covariance / np.outer(self.deviation, self.deviation)
        return Moments(np.zeros(len(variances)), variances / self.deviation**2, covariance)


class Context(FeatureTransform, frozen=True, tag="context"):
    """Appends each feature's mean over the valid pixels of a square, or along z of a box."""

    square_radius: int

    is_pointwise: ClassVar[bool] = False
    keeps_input: ClassVar[bool] = True
    keeps_band_weights: ClassVar[bool] = True

    @property
    def radius(self) -> int:
        return self.square_radius

    def get_feature_names(self, input_names: list[str]) -> list[str]:
        return [*input_names, *(f"context_{name}" for name in input_names)]

    def transform_planes(self, planes: FeaturePlanes) -> FeaturePlanes:
        halo = compute_halo(self.radius, len(planes.window), planes.slice_spacing)
        window = expand_window(planes.window, tuple(-radius for radius in halo))
        valid = None if planes.valid is None else planes.valid[get_relative_window(window, planes.window)]
        values = append_neighbourhood_means(planes.values, planes.valid, halo)
        return dataclasses.replace(planes, values=values, window=window, valid=valid)

    def transform_bounds(self, bounds: ValueBounds) -> ValueBounds:
        return ValueBounds(*np.tile(bounds, 2))


class Position(FeatureTransform, frozen=True, tag="spatial"):
    """Appends the position along any z, y and x. At a weight of 1 it varies as much as the pixels' own features."""

    weight: float
    side: float = 0.0  # The length of the raster's longest side, in the features' units.
    has_z: bool = False

    is_pointwise: ClassVar[bool] = False
    keeps_input: ClassVar[bool] = True
    keeps_band_weights: ClassVar[bool] = True

    def adapt_to_raster(self, raster: Raster) -> Self:
        return replace(self, has_z="z" in raster.stack_axes)

    def validate_raster(self, raster: Raster) -> None:
        if self.has_z and "z" not in raster.stack_axes:
            raise InputError(
                f"the model was fitted on a volume with {format_option('spatial', self.weight)}, so it needs positions "
                f"along z, and {raster.name} has no z axis; apply it to a volume."
            )

    def get_feature_names(self, input_names: list[str]) -> list[str]:
        return [*input_names, *("zyx" if self.has_z else "yx")]

    def validate_parameters(self, input_count: int) -> None:
        if not 0 < self.side < math.inf:
            raise ValueError(f"`side` must be finite and positive, not {self.side}")

    def fit_parameters(self, statistics: FitStatistics) -> Self:
        _, extents = self._measure_axes(statistics.raster.shape, statistics.raster.slice_spacing)
        position_deviation = math.hypot(*extents) / math.sqrt(12) / max(extents)
        feature_deviation = math.sqrt(max(math.fsum(statistics.measure_moments().variances), 0)) or 1
        return replace(self, side=self.weight * feature_deviation / position_deviation)

    def transform_planes(self, planes: FeaturePlanes) -> FeaturePlanes:
        steps, extents = self._measure_axes(planes.raster_shape, planes.slice_spacing)
        pixel_length = self.side / max(extents)
        values = np.empty((len(planes.values) + len(steps), *planes.values.shape[1:]))
        values[: len(planes.values)] = planes.values
        for axis, step in enumerate(steps, -len(steps)):
            positions = np.arange(planes.window[axis].start + 0.5, planes.window[axis].stop) * (step * pixel_length)
            values[axis] = positions.reshape(-1, *[1] * (-axis - 1))
        return dataclasses.replace(planes, values=values)

    def transform_bounds(self, bounds: ValueBounds) -> ValueBounds:
        return ValueBounds(*np.hstack([bounds, np.tile([[0], [self.side], [0]], 2 + self.has_z)]))

    def _measure_axes(self, shape: Shape, slice_spacing: float | None) -> tuple[list[float], list[float]]:
        """Return the step and the extent, in pixels, along each axis that has a feature."""
        steps = [slice_spacing or 1.0, 1.0, 1.0] if self.has_z else [1.0, 1.0]
        return steps, [step * size for step, size in zip(steps, shape[-len(steps) :], strict=True)]


# Transforms run in this order. Those of stored values come first, and those that are not pointwise come last.
FEATURE_TRANSFORMS: tuple[type[FeatureTransform], ...] = (
    Clip,
    ColourConversion,
    Standardize,
    PrincipalComponents,
    MinimumNoiseFraction,
    Whiten,
    Context,
    Position,
)


def _determine_white(raster: Raster, max_value: float) -> float:
    """Return the value of white. It follows the values, since a 12-bit camera stores them in 16 bits."""
    if raster.dtype.kind == "f" or (raster.scale != 1).any():
        return max(1.0, float(max_value))
    return float(2 ** max(8, int(max_value).bit_length()) - 1)
