"""Converts a raster's chunks to the integers that the engine clusters."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.windows import Shape
from distseg.features.base import FloatArray
from distseg.features.kernels import encode_planes
from distseg.features.pipeline import FeaturePipeline
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.quantization import STEP_BITS, Quantizer


@dataclass(frozen=True)
class FeatureEncoder:
    pipeline: FeaturePipeline
    quantizer: Quantizer  # The quantizer of the features.
    shape: Shape

    @classmethod
    def from_pipeline(
        cls,
        pipeline: FeaturePipeline,
        source_quantizer: Quantizer,
        measure_range: Callable[[], tuple[FloatArray, FloatArray]],
        shape: Shape,
    ) -> Self:
        """Return the encoder for a raster of `shape`. `measure_range` gives the bounds of its stored values."""
        if not pipeline.is_derived:
            return cls(pipeline, source_quantizer, shape)
        minimum, maximum = pipeline.transform_bounds(measure_range)
        # One partition of a histogram may represent the whole raster, and its sums must fit in 64 bits.
        bit_count = min(STEP_BITS, 62 - math.prod(shape).bit_length())
        quantizer = Quantizer.from_range(minimum.dtype, np.ones(len(minimum)), minimum, maximum, bit_count)
        return cls(pipeline, quantizer, shape)

    @property
    def rounding_step(self) -> FloatArray | None:
        """The (feature,) steps to which features are rounded, or None for integer features."""
        return np.abs(self.quantizer.step) if self.quantizer.is_rounding else None

    def create_metric(self, is_absolute: bool) -> DistanceMetric:
        return self.quantizer.create_metric(self.pipeline.get_units(is_absolute).scale, is_absolute)

    def has_bands_of(self, source_quantizer: Quantizer) -> bool:
        """Return whether the first encoded features equal, to the bit, the bands that `source_quantizer` encodes."""
        pipeline = self.pipeline
        if not pipeline.keeps_bands or (pipeline.scale != 1).any() or pipeline.offset.any():
            return False
        steps = self.quantizer.step[: len(pipeline.scale)]
        return bool((steps == source_quantizer.step if source_quantizer.is_rounding else steps <= 1).all())

    def __call__(self, chunk: Chunk) -> NDArray[Any]:
        """Return the (point, feature) stored values of the chunk's valid pixels."""
        return self.pipeline.transform_chunk(chunk, self.shape, np.asarray, self._encode_features)

    def _encode_features(self, features: NDArray[Any]) -> NDArray[Any]:
        if self.pipeline.is_derived:
            return encode_planes(features.T, self.quantizer).T
        return self.quantizer.encode_points(features)
