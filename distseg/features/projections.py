"""The feature transforms that project onto axes: principal components, the minimum noise fraction and whitening."""

import dataclasses
import math
from typing import ClassVar, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
lazy from threadpoolctl import threadpool_limits

from distseg.core.errors import InputError, format_option
from distseg.features.base import (
    UNFITTED,
    FeaturePlanes,
    FeatureTransform,
    FitStatistics,
    FloatArray,
    Moments,
    ValueBounds,
    validate_shape,
)
lazy from distseg.features.kernels import project_planes

MAX_INPUT_COUNT = 1024
DOMINANT_VARIANCE_FRACTION = 0.9
# Below this fraction of the largest variance, an axis holds only the rounding errors of dependent bands.
MIN_VARIANCE_FRACTION = 1e-12
MIN_NOISE_FRACTION = 1e-6  # This bounds the scale of a component that has no noise.


class Projection(FeatureTransform, frozen=True, kw_only=True):
    """The base of the transforms whose features are uncorrelated coordinates along axes through the mean."""

    mean: FloatArray = UNFITTED  # (feature,)
    axes: FloatArray = UNFITTED  # (component, feature): the term of largest magnitude in each is positive.
    variances: FloatArray | None = None  # (component,). Model files before version 3 lack them.

    needs_covariance: ClassVar[bool] = True

    def validate_input(self, input_count: int, source_name: str) -> None:
        option = format_option(self.get_option_name(), self.option_value)
        if self._count_components(input_count) > input_count:
            raise InputError(f"{option} exceeds the {input_count} bands of {source_name}; use {input_count} or fewer.")
        if input_count > MAX_INPUT_COUNT:
            raise InputError(
                f"{option} takes at most {MAX_INPUT_COUNT} bands, and {source_name} has {input_count}; "
                f"select fewer with {format_option('bands')}."
            )

    def validate_parameters(self, input_count: int) -> None:
        validate_shape("mean", self.mean, input_count)
        validate_shape("axes", self.axes, self._count_components(input_count), input_count)

    def transform_planes(self, planes: FeaturePlanes) -> FeaturePlanes:
        return dataclasses.replace(planes, values=project_planes(planes.values, self.mean, self.axes))

    def transform_bounds(self, bounds: ValueBounds) -> ValueBounds:
        centred = ValueBounds.from_interval(bounds.minimum - self.mean, bounds.maximum - self.mean)
        minimum, maximum = np.sort([self.axes * centred.minimum, self.axes * centred.maximum], axis=0).sum(axis=2)
        return ValueBounds(minimum, maximum, self._bound_magnitudes(centred.magnitude))

    def transform_moments(self, moments: Moments) -> Moments:
        assert self.variances is not None
        return Moments(np.zeros(len(self.variances)), self.variances, np.diag(self.variances))

    def _count_components(self, input_count: int) -> int:
        return len(self.get_feature_names([""] * input_count))

    def _bound_magnitudes(self, input_magnitudes: FloatArray) -> FloatArray:
        magnitudes: FloatArray = (np.abs(self.axes) * input_magnitudes).sum(axis=1)
        return magnitudes

    def _set_axes(self, mean: FloatArray, axes: FloatArray, variances: FloatArray) -> Self:
        signs = np.sign(axes[range(len(axes)), np.abs(axes).argmax(axis=1)])
        return replace(self, mean=mean, axes=np.ascontiguousarray(axes * signs[:, None]), variances=variances)


class PrincipalComponents(Projection, frozen=True, tag="pca"):
    component_count: int

    def get_feature_names(self, input_names: list[str]) -> list[str]:
        return [f"PC{index + 1}" for index in range(self.component_count)]

    def fit_parameters(self, statistics: FitStatistics) -> Self:
        mean, input_variances, covariance = statistics.measure_moments()
        count = self.component_count
        variances, axes = _find_principal_axes(covariance)
        if total_variance := math.fsum(input_variances):
            fraction = math.fsum(variances[:count]) / total_variance
            statistics.notes.append(f"PCA: {count} of {len(mean)} components hold {fraction:.2%} of the variance.")
        if statistics.has_band_weights:
            band_names = [band.display_name for band in statistics.raster.bands]
            statistics.notes += check_variance_dominance(band_names, input_variances)
        return self._set_axes(mean, axes[:count], variances[:count])

    def _bound_magnitudes(self, input_magnitudes: FloatArray) -> FloatArray:
        """The quantization steps of released versions follow from this looser bound, which holds for unit axes."""
        return np.full(len(self.axes), input_magnitudes.sum())


class MinimumNoiseFraction(Projection, frozen=True, tag="mnf"):
    """The components of the highest signal-to-noise ratios, each with a noise variance of 1 (Green et al., 1988)."""

    component_count: int

    def get_feature_names(self, input_names: list[str]) -> list[str]:
        return [f"MNF{index + 1}" for index in range(self.component_count)]

    def fit_parameters(self, statistics: FitStatistics) -> Self:
        mean, _, covariance = statistics.measure_moments()
        noise = statistics.measure_noise()
        # In whitened coordinates the noise's eigenvalues are the noise fractions, even if the noise is singular.
        whitening_axes, is_varying = _find_whitening_axes(covariance)
        whitening_axes = whitening_axes[is_varying]
        with threadpool_limits(1, "blas"):
            fractions, rotation = np.linalg.eigh(whitening_axes @ noise @ whitening_axes.T)
            axes = rotation.T @ whitening_axes
        count = self.component_count
        variances = 1 / np.maximum(fractions[:count], MIN_NOISE_FRACTION)
        axes = axes[:count] * np.sqrt(variances)[:, None]
        missing_count = count - len(axes)
        return self._set_axes(mean, np.pad(axes, ((0, missing_count), (0, 0))), np.pad(variances, (0, missing_count)))


class Whiten(Projection, frozen=True, tag="whiten"):
    """All the principal components, each with a variance of 1. A component without variance becomes 0."""

    enabled: bool

    def get_feature_names(self, input_names: list[str]) -> list[str]:
        return [f"whitened{index + 1}" for index in range(len(input_names))]

    def fit_parameters(self, statistics: FitStatistics) -> Self:
        mean, _, covariance = statistics.measure_moments()
        axes, is_varying = _find_whitening_axes(covariance)
        return self._set_axes(mean, axes, is_varying.astype(np.float64))


def check_variance_dominance(band_names: list[str], variances: FloatArray) -> list[str]:
    """Return a note if one of several bands holds nearly all the variance."""
    fraction = variances.max() / (math.fsum(variances) or 1)
    if len(band_names) < 2 or fraction <= DOMINANT_VARIANCE_FRACTION:
        return []
    # A note spells an option as a flag, so that a model does not depend on its caller.
    return [
        f"{band_names[variances.argmax()]} holds {math.floor(1000 * fraction) / 10:g}% of the variance, and so "
        "dominates the classes; --standardize gives every band the same weight."
    ]


def _find_principal_axes(covariance: FloatArray | None) -> tuple[FloatArray, FloatArray]:
    """Return the descending variances, and the (component, feature) unit axes."""
    assert covariance is not None
    # The rounding of BLAS depends on its thread count.
    with threadpool_limits(1, "blas"):
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvalues[::-1], eigenvectors.T[::-1]


def _find_whitening_axes(covariance: FloatArray | None) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Return the principal axes over their deviations, and which of them have any. The others are zero."""
    variances, axes = _find_principal_axes(covariance)
    is_varying = variances > MIN_VARIANCE_FRACTION * variances[0]
    return axes / np.sqrt(np.where(is_varying, variances, np.inf))[:, None], is_varying
