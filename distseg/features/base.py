"""The interface of a feature transform, and the values that it receives."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from distseg.core.raster import Mask, Raster
from distseg.core.windows import Shape, Window

type FloatArray = NDArray[np.float64]

UNFITTED: FloatArray = np.empty(0)  # The default of a parameter that `fit_parameters` sets.


@dataclass(frozen=True, eq=False)
class FeaturePlanes:
    """The features of a window of pixels, or for a pointwise pipeline those of a list of points."""

    values: FloatArray  # (feature, ..., y, x) or (feature, point). A transform may overwrite them.
    window: Window  # It may extend beyond the raster, where no pixel is valid.
    valid: Mask  # The features of an invalid pixel are finite but meaningless.
    raster_shape: Shape
    slice_spacing: float | None = None  # In pixels, if the axis before y is z.


class ValueBounds(NamedTuple):
    """For each feature, an interval that contains all its values if they are computed exactly."""

    minimum: FloatArray
    maximum: FloatArray
    magnitude: FloatArray  # The rounding error of a feature is proportional to this.

    @classmethod
    def from_interval(cls, minimum: FloatArray, maximum: FloatArray) -> Self:
        return cls(minimum, maximum, np.maximum(np.abs(minimum), np.abs(maximum)))


class Moments(NamedTuple):
    mean: FloatArray  # (feature,)
    variances: FloatArray  # (feature,)
    covariance: FloatArray | None  # (feature, feature), if a transform of the pipeline needs it.


class FitStatistics(Protocol):
    """Statistics of all valid pixels. They do not depend on the chunking, and each takes a pass on first use."""

    raster: Raster
    notes: list[str]  # A transform appends its messages.

    @property
    def has_band_weights(self) -> bool:
        """Whether the preceding transforms have kept the relative weights of the bands."""

    def measure_range(self) -> tuple[FloatArray, FloatArray]:
        """Return the smallest and the largest stored value of each band."""

    def measure_tails(self, percent: float) -> FloatArray:
        """Return the (2, band) stored values that have `percent` of the pixels below and above them."""

    def measure_moments(self) -> Moments:
        """Return the moments of the features that the preceding pointwise transforms give."""

    def measure_noise(self) -> FloatArray:
        """Return half the covariance of the differences of those features between neighbouring valid pixels."""


class FeatureTransform(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True, tag_field="option"):
    """One step from bands to features. Its tag is the name of its option, and its fields are its serialized form.

    The first field is the option's value. The others are the parameters that `fit_parameters` sets. A subclass
    overrides the methods that apply to it; each default is the identity.
    """

    # A transform of stored values acts before the source's scale and offset, through `transform_stored_points`.
    # Any other acts through `transform_planes`.
    takes_stored_values: ClassVar[bool] = False
    # If no transform derives features, the engine clusters the stored values, and `transform_units` does the rest.
    is_derived: ClassVar[bool] = True
    is_pointwise: ClassVar[bool] = True  # Whether equal pixels have equal features.
    keeps_input: ClassVar[bool] = False  # Whether the transform only appends features.
    keeps_band_weights: ClassVar[bool] = False
    needs_covariance: ClassVar[bool] = False

    @classmethod
    def get_option_name(cls) -> str:
        return str(cls.__struct_config__.tag)

    @property
    def option_value(self) -> Any:
        return getattr(self, self.__struct_fields__[0])

    @property
    def radius(self) -> int:
        """The pixels by which `transform_planes` shrinks each side of a window's plane."""
        return 0

    def adapt_to_raster(self, raster: Raster) -> Self:
        """Return this unfitted transform with the fields that follow from the axes of `raster`."""
        return self

    def validate_raster(self, raster: Raster) -> None:
        """Raise `InputError` if this fitted transform cannot apply to the axes of `raster`."""

    def get_feature_names(self, input_names: list[str]) -> list[str]:
        return input_names

    def validate_input(self, input_count: int, source_name: str) -> None:
        """Raise `InputError` if the option does not suit `input_count` features."""

    def validate_parameters(self, input_count: int) -> None:
        """Raise `ValueError` if parameters from a file do not suit `input_count` features. Kernels trust them."""

    def fit_parameters(self, statistics: FitStatistics) -> Self:
        return self

    def transform_stored_points(self, points: NDArray[Any]) -> NDArray[Any]:
        """Transform (point, band) stored values without modifying `points`."""
        return points

    def transform_planes(self, planes: FeaturePlanes) -> FeaturePlanes:
        """Transform features. The rounding must not depend on a pixel's index in `planes`."""
        return planes

    def transform_units(self, scale: FloatArray, offset: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the scale and offset that give this transform's output from stored values, if it is not derived."""
        return scale, offset

    def get_fixed_bounds(self, input_count: int) -> ValueBounds | None:
        """Return the bounds of the output if they do not depend on those of the input, which saves a pass."""
        return None

    def transform_bounds(self, bounds: ValueBounds) -> ValueBounds:
        return bounds

    def transform_moments(self, moments: Moments) -> Moments | None:
        """Return the moments that later transforms receive, or None if they must be measured again."""
        return None


def validate_shape(name: str, array: NDArray[Any] | None, *expected_shape: int) -> None:
    if array is None or array.shape != expected_shape:
        raise ValueError(f"`{name}` must have the shape {expected_shape}, not {None if array is None else array.shape}")


def is_rgb_permutation(indices: tuple[int, ...], band_count: int) -> bool:
    return band_count == 3 and sorted(indices) == [0, 1, 2]
