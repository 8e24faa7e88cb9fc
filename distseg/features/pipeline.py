"""The sequence of transforms from a source's values to features. *Stored* values are before its scale and offset."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.options import FeatureOptions
from distseg.core.raster import Raster, compute_halo
from distseg.core.windows import (
    Halo,
    Shape,
    expand_window,
    get_relative_window,
    get_window_shape,
    split_into_strips,
)
from distseg.features.base import FeaturePlanes, FeatureTransform, FloatArray, ValueBounds
from distseg.features.transforms import FEATURE_TRANSFORMS
from distseg.method.clustering import Units
lazy from distseg.features.kernels import convert_to_planes

RELATIVE_BOUNDS_MARGIN = 1e-9  # It covers the rounding errors of derived features.

type PointFunction = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True, eq=False)
class FeaturePipeline:
    """Transforms, with the scale and offset of the fitted raster. Only the `transform_` methods need them fitted."""

    scale: FloatArray  # (band,)
    offset: FloatArray
    transforms: tuple[FeatureTransform, ...] = ()
    slice_spacing: float | None = None  # That of the raster that is transformed, which need not be the fitted one.

    @classmethod
    def from_options(cls, options: FeatureOptions, raster: Raster) -> Self:
        """Return the unfitted pipeline that `options` select."""
        transforms = tuple(transform.adapt_to_raster(raster) for transform in create_transforms(options))
        return cls(raster.scale, raster.offset, transforms, raster.slice_spacing)

    def bind_raster(self, raster: Raster) -> Self:
        """Return this fitted pipeline for the voxels of `raster`, or raise `InputError` if its axes do not suit."""
        for transform in self.transforms:
            transform.validate_raster(raster)
        return replace(self, slice_spacing=raster.slice_spacing)

    @property
    def is_pointwise(self) -> bool:
        """Whether equal pixels have equal features."""
        return all(transform.is_pointwise for transform in self.transforms)

    @property
    def is_derived(self) -> bool:
        """Whether the features are other than stored values, to which `get_units` gives their meaning."""
        return any(transform.is_derived for transform in self.transforms)

    @property
    def keeps_bands(self) -> bool:
        """Whether the first features are the bands in the source's units."""
        return all(transform.keeps_input for transform in self.transforms)

    @property
    def keeps_band_weights(self) -> bool:
        return all(transform.keeps_band_weights for transform in self.transforms)

    @property
    def changes_stored_values(self) -> bool:
        return any(transform.is_derived or transform.takes_stored_values for transform in self.transforms)

    @property
    def radius(self) -> int:
        """The distance, in pixels in the plane, up to which a pixel's features depend on its neighbours."""
        return sum(transform.radius for transform in self.transforms)

    @property
    def feature_count(self) -> int:
        return len(self.get_feature_names([""] * len(self.scale)))

    def get_feature_names(self, band_names: Sequence[str]) -> list[str]:
        names = list(band_names)
        for transform in self.transforms:
            names = transform.get_feature_names(names)
        return names

    def iterate_transforms(self) -> Iterator[tuple[FeatureTransform, int]]:
        """Yield each transform with the number of features that it receives."""
        for index, transform in enumerate(self.transforms):
            yield transform, replace(self, transforms=self.transforms[:index]).feature_count

    def validate_input(self, source_name: str) -> None:
        for transform, input_count in self.iterate_transforms():
            transform.validate_input(input_count, source_name)

    def get_units(self, is_absolute: bool) -> Units:
        if self.is_derived:
            return Units(np.ones(self.feature_count), np.zeros(self.feature_count), None, is_absolute)
        scale = self.scale
        offset = self.offset
        for transform in self.transforms:
            scale, offset = transform.transform_units(scale, offset)
        return Units(scale, offset, (self.scale, self.offset), is_absolute)

    def transform_points(self, points: NDArray[Any]) -> NDArray[Any]:
        """Return the (point, feature) values of (point, band) stored values. Only pointwise transforms take part."""
        points = self._transform_stored_points(points)
        if not self.is_derived:
            return points
        values = convert_to_planes(points, self.scale, self.offset)
        planes = FeaturePlanes(values, (slice(0, len(points)),), None, (len(points),))
        for transform in self.transforms:
            if transform.is_pointwise:
                planes = transform.transform_planes(planes)
        return planes.values.T

    def transform_chunk(
        self, chunk: Chunk, raster_shape: Shape, rescale_points: PointFunction, map_features: PointFunction
    ) -> NDArray[Any]:
        """Return `map_features` of the (point, feature) values of a chunk's valid pixels.

        `map_features` receives a part of the points at a time, so that they stay in the processor's cache.
        `rescale_points` converts the chunk's (point, band) values to those that the fitted raster would store.
        """
        if not self.is_derived:
            return map_features(self.transform_points(rescale_points(chunk.extract_points())))
        if self.is_pointwise:
            points = chunk.extract_points()
            strips = split_into_strips((slice(0, len(points)),), len(self.scale), (0,))
            parts = (self.transform_points(rescale_points(points[strip])) for strip in strips)
        else:
            halo = compute_halo(self.radius, len(raster_shape), self.slice_spacing)
            strips = split_into_strips(chunk.window, self.feature_count, halo)
            parts = (
                self._transform_strip(chunk.select_window(strip), halo, raster_shape, rescale_points)
                for strip in strips
            )
        point_count = math.prod(chunk.shape) if chunk.valid is None else int(np.count_nonzero(chunk.valid))
        return _concatenate_lazily(map(map_features, parts), point_count)

    def transform_bounds(
        self, measure_range: Callable[[], tuple[FloatArray, FloatArray]]
    ) -> tuple[FloatArray, FloatArray]:
        """Return bounds of the derived features. `measure_range` gives those of the stored values, if needed."""
        bounds = None
        for transform, input_count in self.iterate_transforms():
            fixed_bounds = transform.get_fixed_bounds(input_count)
            if fixed_bounds is None:
                bounds = transform.transform_bounds(bounds or self._scale_bounds(*measure_range()))
            elif transform.takes_stored_values:
                bounds = self._scale_bounds(fixed_bounds.minimum, fixed_bounds.maximum)
            else:
                bounds = fixed_bounds
        assert bounds is not None
        margin = RELATIVE_BOUNDS_MARGIN * bounds.magnitude
        return bounds.minimum - margin, bounds.maximum + margin

    def _scale_bounds(self, minimum: FloatArray, maximum: FloatArray) -> ValueBounds:
        return ValueBounds.from_interval(*np.sort(np.array([minimum, maximum]) * self.scale + self.offset, axis=0))

    def _transform_stored_points(self, points: NDArray[Any]) -> NDArray[Any]:
        for transform in self.transforms:
            points = transform.transform_stored_points(points)
        return points

    def _transform_strip(
        self, strip: Chunk, halo: Halo, raster_shape: Shape, rescale_points: PointFunction
    ) -> FloatArray:
        padded_strip = strip.expand_by_halo(halo) if any(halo) else strip
        window = expand_window(strip.window, halo)
        pixels = padded_strip.values
        valid = padded_strip.valid
        if valid is not None and pixels.dtype.kind == "f":
            pixels = np.where(valid[..., None], pixels, 0)
        if padded_strip.window != window:
            index = get_relative_window(padded_strip.window, window)
            pixels = _embed_in_zeros(pixels, index, (*get_window_shape(window), pixels.shape[-1]))
            valid = _embed_in_zeros(np.array(True) if valid is None else valid, index, get_window_shape(window))
        points = self._transform_stored_points(rescale_points(pixels.reshape(-1, pixels.shape[-1])))
        values = convert_to_planes(points, self.scale, self.offset).reshape(pixels.shape[-1], *pixels.shape[:-1])
        planes = FeaturePlanes(values, window, valid, raster_shape, self.slice_spacing)
        for transform in self.transforms:
            planes = transform.transform_planes(planes)
        features = planes.values.reshape(len(planes.values), -1)
        return (features if strip.valid is None else features.compress(strip.valid.reshape(-1), axis=1)).T


def create_transforms(options: FeatureOptions) -> tuple[FeatureTransform, ...]:
    """Return the unfitted transforms that `options` select, in the order in which they run."""
    constructors: dict[str, Callable[..., FeatureTransform]] = {
        transform_type.get_option_name(): transform_type for transform_type in FEATURE_TRANSFORMS
    }
    return tuple(create(value) for name, create in constructors.items() if (value := getattr(options, name)))


def _concatenate_lazily(parts: Iterator[NDArray[Any]], total_length: int) -> NDArray[Any]:
    """Concatenate one or more arrays while only one is in memory. The result keeps each feature contiguous."""
    first = next(parts)
    result = np.empty((total_length, *first.shape[1:]), first.dtype, order="F")
    start = 0
    for part in itertools.chain([first], parts):
        result[start : start + len(part)] = part
        start += len(part)
    return result


def _embed_in_zeros(array: NDArray[Any], index: tuple[slice, ...], shape: Shape) -> NDArray[Any]:
    embedded = np.zeros(shape, array.dtype)
    embedded[index] = array
    return embedded
