"""The confidence image: how much nearer each pixel is to its own class than to the next."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.legend_table import LegendTable
from distseg.core.raster import Band
from distseg.kernels.confidence import MAX_CONFIDENCE, MIN_CONFIDENCE, compute_confidence
from distseg.models.fitted_model import FittedModel
from distseg.models.prediction import RasterFeatureExtractor, create_clustering_predictor
from distseg.scan.chunk_tasks import ChunkFunction
from distseg.scan.lazy_raster import BandLayout, LazyRaster
lazy from distseg.engine.gaussians import GaussianPredictor

DTYPE = np.dtype(np.uint8)


def render_confidence(labels: LazyRaster, model: FittedModel, k: int, legend: LegendTable | None) -> LazyRaster:
    """Return ``100 (1 - own distance / next distance)``, at least 1. Classes that `legend` merges count as one.

    For Gaussian classes the ratio is that of the next class's posterior probability to the own one's.
    """
    clustering = model.get_clustering(k)
    extractor = RasterFeatureExtractor.from_model(model, labels.source)
    label_values = np.array((0, *legend.label_values), np.uint16)[clustering.labels] if legend else clustering.labels
    predictor = create_clustering_predictor(clustering, label_values, model.step, extractor)
    if isinstance(predictor, GaussianPredictor):
        score_features = partial(_compare_posteriors, predictor)
    else:
        weights = np.asarray(clustering.units.scale, np.float64)
        score_features = partial(
            compute_confidence,
            weights=weights,
            centres=clustering.merged_centres.centres * weights,
            centre_labels=predictor.label_values,
            is_absolute=clustering.units.absolute,
        )
    return replace(
        labels,
        compute_chunk=partial(_score_chunk, labels.compute_chunk, extractor, score_features),
        dtype=DTYPE,
        band_layout=BandLayout((Band(0, DTYPE, "confidence"),), 0),
        stage="confidence",
    )


def _compare_posteriors(predictor: GaussianPredictor, features: NDArray[Any]) -> NDArray[np.uint16]:
    labels, ratios = predictor.compare_classes(features)
    return np.stack([labels, np.rint(MAX_CONFIDENCE * (1 - ratios)).clip(MIN_CONFIDENCE)], axis=1).astype(np.uint16)


def _score_chunk(
    compute_labels: ChunkFunction[NDArray[Any]],
    extractor: RasterFeatureExtractor,
    score_features: Callable[[NDArray[Any]], NDArray[np.uint16]],
    chunk: Chunk,
) -> NDArray[np.uint8]:
    labels = chunk.compress_plane(compute_labels(chunk))
    nearest_labels, scores = extractor.transform_chunk(chunk, score_features).T
    # A filter may have moved a pixel to a class that is not its nearest.
    scores = np.where(labels == nearest_labels, scores, MIN_CONFIDENCE) * (labels > 0)
    return chunk.expand_to_plane(scores.astype(DTYPE))[..., None]
