"""Detects a raster that is unlike the one that a model was fitted on."""

import math

import numpy as np

from distseg.features.base import FloatArray
from distseg.models.fitted_model import FittedModel
from distseg.models.prediction import compute_centre_distances, compute_pointwise_features

# By Chebyshev's inequality, at most a ninth of the fitted pixels lie beyond this many RMS radii.
DRIFT_RADIUS_FACTOR = 3
DRIFT_FRACTION = 0.25
MIN_SPREAD_IN_RADII = 0.02


def detect_drift(model: FittedModel, k: int, source_name: str, values: FloatArray) -> list[str]:
    """Return a note if probed (point, band) values, in the source's units, lie far from the model's classes."""
    if not len(values):
        return []
    clustering = model.get_clustering(k)
    features = compute_pointwise_features(model, values)
    distances = compute_centre_distances(clustering, features)
    mean_radius = math.sqrt(clustering.intra)
    # Converting to the source's units and back rounds as well, which matters for a class without spread.
    rounding_error = 1e-9 * np.abs(clustering.feature_centres).max()
    if model.step is not None:
        rounding_error += np.abs(model.step * clustering.units.scale).sum()
    limits = DRIFT_RADIUS_FACTOR * np.maximum(clustering.radii, mean_radius) + rounding_error
    distant_fraction = np.mean(distances.min(axis=0) > limits[distances.argmin(axis=0)])
    if distant_fraction > DRIFT_FRACTION:
        evidence = (
            f"{distant_fraction:.0%} of the probed pixels lie over {DRIFT_RADIUS_FACTOR} class radii from their centre"
        )
    elif 0 < np.linalg.norm(np.ptp(features, axis=0)) < MIN_SPREAD_IN_RADII * mean_radius:
        evidence = "all the probed pixels span a tiny part of one class"
    else:
        return []
    return [
        f"{source_name} lies far from what the model was fitted on: {evidence}. Check its units and bands, or fit it."
    ]
