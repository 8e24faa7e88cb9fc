"""The distance between a stored point and a centre."""

from typing import NamedTuple

import numpy as np

from distseg.kernels.array_types import FloatArray


class DistanceMetric(NamedTuple):
    """In each band, a stored value `v` differs from a centre `z` by `(v + origin - z) * feature_weights`."""

    origin: FloatArray  # (band,), integer-valued
    feature_weights: FloatArray  # (band,), at most 1
    is_absolute: bool = False  # L1 distance if true, Euclidean distance otherwise

    def compute_norms(self, differences: FloatArray) -> FloatArray:
        """Return the weighted norm of each vector in `differences`, of shape (..., band)."""
        norms: FloatArray = np.linalg.norm(differences * self.feature_weights, 1 if self.is_absolute else 2, axis=-1)
        return norms
