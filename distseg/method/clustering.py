"""One converged clustering, and what the method measures on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.method.array_types import FloatArray, IntArray
from distseg.method.classifiers import Classifier, MergedCentres
from distseg.method.validity_indices import compute_elbow_scores


class ClusterMoments(NamedTuple):
    """Exact statistics of each cluster, in the engine's integer units. All but `counts` are (k, band) float64."""

    counts: IntArray
    means: FloatArray
    scatter: FloatArray  # The summed squared deviations from the mean, rounded once.
    minimum: FloatArray
    maximum: FloatArray


class Units(NamedTuple):
    """The conversion of a fitted value `v` to the units of the features and of the source."""

    scale: FloatArray  # Distances are measured between values `v * scale + offset`.
    offset: FloatArray
    source: tuple[FloatArray, FloatArray] | None  # The source's scale and offset, if the features are its bands.
    absolute: bool = False  # Whether the distance is L1.


@dataclass(frozen=True, eq=False)
class Clustering:
    """The result for one K. `centres`, `means`, `counts` and `radii` are in label order: row 0 is class 1.

    Attributes
    ----------
    fitted : (k, features) float64
        The centres in the order of the fit, which breaks ties, before any scale and offset.
    sizes : (k,) int64
        The pixels in each cluster, in the order of the fit.
    errors : (k,) float64
        Each cluster's summed squared distance to its centre, in the order of the fit.
    iterations : int
        The iterations that K-means took, counting the last one, in which nothing moved.
    scores : mapping of str to float
        The index that chose K, and those that cost no extra pass.
    cycled : bool
        Whether K-means stopped because its centres returned to an earlier state.
    parent : int or None
        The cluster of K - 1 that was split, in the order of the fit.
    averages : (k, bands) float64 or None
        Each cluster's mean in the source's units, in the order of the fit, if the centres are not those means.
    classifier : MergedCentres, Gaussians or None
        The rule that assigns points, if not that of the nearest centre. With one, the centres are the classes' means.
    refinement_iterations : int
        The iterations that gave the Gaussians, or 0.
    """

    fitted: FloatArray
    sizes: IntArray
    errors: FloatArray
    iterations: int
    units: Units
    scores: Mapping[str, float] = field(default_factory=dict)
    cycled: bool = False
    parent: int | None = None
    averages: FloatArray | None = None
    classifier: Classifier | None = None
    refinement_iterations: int = 0

    def __repr__(self) -> str:
        return f"Clustering(k={self.k}, iterations={self.iterations}, validity={self.validity:.4g})"

    @property
    def k(self) -> int:
        return len(self.fitted)

    @property
    def merged_centres(self) -> MergedCentres:
        """The centres of K-means, and the class of each. They do not describe Gaussian classes."""
        if isinstance(self.classifier, MergedCentres):
            return self.classifier
        return MergedCentres(self.fitted, np.arange(self.k))

    @cached_property
    def _source_centres(self) -> FloatArray:
        if self.units.source:
            return self.fitted * self.units.source[0] + self.units.source[1]
        assert self.averages is not None
        return self.averages

    @cached_property
    def order(self) -> IntArray:
        """The fit's clusters, darkest first: by the sum of a centre's values, then band by band."""
        centres = self._source_centres.tolist()
        return np.array(sorted(range(self.k), key=lambda i: (math.fsum(centres[i]), centres[i])))

    @property
    def labels(self) -> NDArray[np.uint8 | np.uint16]:
        """The label of each cluster of the fit."""
        return (np.argsort(self.order) + 1).astype(np.uint8 if self.k <= 255 else np.uint16)

    @property
    def centres(self) -> FloatArray:
        """The (k, bands) centres in the source's units. With derived features, these are the `means`."""
        return self._source_centres[self.order]

    @property
    def means(self) -> FloatArray:
        """The (k, bands) mean of each class's pixels, in the source's units."""
        return self.centres if self.averages is None else self.averages[self.order]

    @property
    def feature_centres(self) -> FloatArray:
        """The (k, features) centres in the units in which distances are measured."""
        return self.fitted[self.order] * self.units.scale + self.units.offset

    @property
    def counts(self) -> IntArray:
        return self.sizes[self.order]

    @property
    def radii(self) -> FloatArray:
        """Each class's RMS distance to its centre."""
        radii: FloatArray = np.sqrt(self.errors / self.sizes)
        return radii[self.order]

    @cached_property
    def sse(self) -> float:
        """The summed squared distance of the points to their centres."""
        return math.fsum(self.errors)

    @property
    def intra(self) -> float:
        """The mean squared distance of a point to its centre."""
        return self.sse / int(self.sizes.sum())

    @cached_property
    def inter(self) -> float:
        """The smallest squared distance between two centres; NaN for one class."""
        costs = np.zeros((self.k, self.k))
        is_absolute = self.units.absolute
        for values, scale in zip(self.fitted.T, self.units.scale, strict=True):
            costs += (np.abs if is_absolute else np.square)((values[:, None] - values) * scale)
        min_cost = float(costs[np.triu_indices(self.k, 1)].min()) if self.k > 1 else math.nan
        return min_cost * min_cost if is_absolute else min_cost

    @property
    def validity(self) -> float:
        """Ray and Turi's intra / inter. Smaller is better. Merged or Gaussian classes can share their mean."""
        return self.intra / self.inter if self.inter else math.inf


def add_curve_scores(sweep: Mapping[int, Clustering]) -> dict[int, Clustering]:
    """Return `sweep` with the scores that follow from its centres and errors alone."""
    elbow_scores = compute_elbow_scores([clustering.sse for clustering in sweep.values()]).tolist()
    return {
        k: replace(clustering, scores={"ray-turi": clustering.validity, "elbow": elbow_score, **clustering.scores})
        for (k, clustering), elbow_score in zip(sweep.items(), elbow_scores, strict=True)
    }
