"""The rules that give a point its class, where that is not simply the class of the nearest mean."""

from typing import NamedTuple

from distseg.method.array_types import FloatArray, IntArray


class MergedCentres(NamedTuple):
    """A point belongs to the class that holds its nearest centre."""

    centres: FloatArray  # (centre, feature), in the units of `Clustering.fitted`
    classes: IntArray  # (centre,): the class of each centre, in the order of the fit


class Gaussians(NamedTuple):
    """A point x belongs to the class of the least cost, ``|factor @ (x - mean)|² + bias``; of several, to the first.

    The cost is -2 log(prior * density), up to a constant that all classes share.
    """

    means: FloatArray  # (class, feature), in the units of `Clustering.fitted`
    factors: FloatArray  # (class, feature, feature): the inverse of each covariance's lower Cholesky factor
    biases: FloatArray  # (class,)

    def scale_features(self, scale: FloatArray) -> Gaussians:
        """Return the same rule for features that are multiplied by `scale`. Powers of two change no rounding."""
        return Gaussians(self.means * scale, self.factors / scale, self.biases)


type Classifier = MergedCentres | Gaussians
