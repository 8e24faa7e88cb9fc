"""Computes a raster's features and classes by a fitted model."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.raster import Raster
from distseg.core.windows import Shape
from distseg.engine.predictor import NearestCentrePredictor
from distseg.features.base import FloatArray
from distseg.features.pipeline import FeaturePipeline, PointFunction
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.quantization import compute_feature_weights
from distseg.method.classifiers import Gaussians
from distseg.method.clustering import Clustering
from distseg.models.band_matching import validate_band_count
from distseg.models.fitted_model import FittedModel
lazy from distseg.engine.gaussians import GaussianPredictor


@dataclass(frozen=True)
class RasterFeatureExtractor:
    """Computes the features of a raster by a model's pipeline."""

    pipeline: FeaturePipeline
    shape: Shape
    # The fitted raster would store a value v of this raster as v * gain + shift.
    gain: FloatArray
    shift: FloatArray

    @classmethod
    def from_model(cls, model: FittedModel, raster: Raster) -> Self:
        validate_band_count(model, raster)
        return cls.from_pipeline(model.feature_pipeline.bind_raster(raster), raster)

    @classmethod
    def from_pipeline(cls, pipeline: FeaturePipeline, raster: Raster) -> Self:
        gain = raster.scale / pipeline.scale
        return cls(pipeline, raster.shape, gain, (raster.offset - pipeline.offset) / pipeline.scale)

    def rescale_points(self, points: NDArray[Any]) -> NDArray[Any]:
        return points * self.gain + self.shift if (self.gain != 1).any() or self.shift.any() else points

    def transform_points(self, points: NDArray[Any]) -> NDArray[Any]:
        return self.pipeline.transform_points(self.rescale_points(points))

    def transform_chunk(self, chunk: Chunk, map_features: PointFunction) -> NDArray[Any]:
        """Return `map_features` of the features of the chunk's points. It receives a part of them at a time."""
        return self.pipeline.transform_chunk(chunk, self.shape, self.rescale_points, map_features)


def create_predictor(model: FittedModel, k: int | None, extractor: RasterFeatureExtractor) -> NearestCentrePredictor:
    clustering = model.get_clustering(k)
    return create_clustering_predictor(clustering, clustering.labels, model.step, extractor)


def create_clustering_predictor(
    clustering: Clustering,
    label_values: NDArray[Any],
    rounding_step: FloatArray | None,
    extractor: RasterFeatureExtractor,
) -> NearestCentrePredictor:
    """Return a predictor that gives each class, in the order of the fit, its element of `label_values`."""
    units = clustering.units
    step = np.ones(len(units.scale)) if rounding_step is None else rounding_step
    metric = DistanceMetric(np.zeros(len(step)), compute_feature_weights(step, units.scale), units.absolute)
    shared_fields = metric, rounding_step, extractor.transform_points, math.prod(extractor.shape)
    if isinstance(clustering.classifier, Gaussians):
        gaussians = clustering.classifier.scale_features(1 / step)
        return GaussianPredictor(gaussians.means, label_values, *shared_fields, gaussians=gaussians)
    centres, classes = clustering.merged_centres
    return NearestCentrePredictor(centres / step, label_values[classes], *shared_fields)


def label_chunk(extractor: RasterFeatureExtractor, predictor: NearestCentrePredictor, chunk: Chunk) -> NDArray[Any]:
    """Return the labels of a chunk's pixels, and 0 for the invalid ones."""
    if extractor.pipeline.is_pointwise:
        return chunk.expand_to_plane(predictor(chunk.extract_points()))
    return chunk.expand_to_plane(extractor.transform_chunk(chunk, predictor.label_features))


def compute_pointwise_features(model: FittedModel, values: FloatArray) -> FloatArray:
    """Return the leading columns of `Clustering.feature_centres` for (point, band) values in the source's units."""
    pipeline = model.feature_pipeline
    features = pipeline.transform_points((values - pipeline.offset) / pipeline.scale)
    units = model.get_clustering().units
    feature_count = features.shape[1]
    return np.asarray(features * units.scale[:feature_count] + units.offset[:feature_count])


def compute_centre_distances(clustering: Clustering, features: FloatArray) -> FloatArray:
    """Return the (class, point) distances of the values that `compute_pointwise_features` gives."""
    centres = clustering.feature_centres[:, : features.shape[1]]
    order = 1 if clustering.units.absolute else 2
    return np.array([np.linalg.norm(features - centre, order, axis=1) for centre in centres])
