"""How much nearer a point is to its own class than to the next. Labelling prunes the second-nearest centre."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.kernels.jit import kernel

type FloatArray = NDArray[np.float64]

BLOCK_LENGTH = 256  # The distances of this many points stay in the processor's cache.
MIN_CONFIDENCE = 1
MAX_CONFIDENCE = 100


def compute_confidence(
    points: NDArray[Any], weights: FloatArray, centres: FloatArray, centre_labels: NDArray[Any], is_absolute: bool
) -> NDArray[np.uint16]:
    """Return the (point, 2) nearest label and confidence. Centres of one label count as one class.

    `points` (point, feature) are multiplied by `weights`, and `centres` (centre, feature) already are.
    """
    nearest = np.empty((3, len(points)))
    features = np.multiply(points.T, weights[:, None], dtype=np.float64, order="C")
    _find_two_nearest(features, centres, centre_labels.astype(np.float64), is_absolute, np.empty(BLOCK_LENGTH), nearest)
    labels, own_distances, other_distances = nearest
    ratios = np.divide(own_distances, other_distances, out=np.ones(len(points)), where=other_distances > 0)
    margins = 1 - (ratios if is_absolute else np.sqrt(ratios))
    return np.stack([labels, np.rint(MAX_CONFIDENCE * margins).clip(MIN_CONFIDENCE)], axis=1).astype(np.uint16)


@kernel
def _find_two_nearest(
    features: FloatArray,
    centres: FloatArray,
    centre_labels: FloatArray,
    is_absolute: bool,
    distances: FloatArray,
    nearest: FloatArray,
) -> None:
    """Write the nearest label, its distance, and the distance of the nearest other label. L2 distances are squared."""
    for start in range(0, features.shape[1], BLOCK_LENGTH):
        labels = nearest[0, start : start + BLOCK_LENGTH]
        own = nearest[1, start : start + BLOCK_LENGTH]
        other = nearest[2, start : start + BLOCK_LENGTH]
        for point in range(len(labels)):
            labels[point] = -1
            own[point] = other[point] = np.inf
            distances[point] = 0
        for centre in range(len(centres)):
            for feature in range(len(features)):
                values = features[feature, start : start + BLOCK_LENGTH]
                coordinate = centres[centre, feature]
                for point in range(len(values)):
                    difference = values[point] - coordinate
                    distances[point] += abs(difference) if is_absolute else difference * difference
            label = centre_labels[centre]
            for point in range(len(labels)):
                distance = distances[point]
                own_distance = own[point]
                other_distance = other[point]
                own_label = labels[point]
                other[point] = (
                    other_distance if own_label == label else min(other_distance, max(distance, own_distance))
                )
                labels[point] = label if distance < own_distance else own_label
                own[point] = min(distance, own_distance)
                distances[point] = 0
