"""The indices that score a clustering."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from distseg.method.array_types import FloatArray, IntArray

SMALLER_IS_BETTER = ("ray-turi", "davies-bouldin")
PASS_FREE_INDICES = ("ray-turi", "calinski-harabasz", "elbow")  # These need no pass over the points.
SINGLE_PASS_INDICES = ("davies-bouldin", "dunn-43", "dunn-53")  # All other indices need the pairs of points.
MAX_PAIRWISE_POINTS = 2**14
MAX_PAIRWISE_OPERATIONS = 2**34  # Pairs times bands; this is the tighter limit above 64 bands.


class PairwiseDistances(NamedTuple):
    """The sum, minimum and maximum of the distances between the points of each (class, class), and the silhouette."""

    counts: IntArray  # (class,); a sample can miss a class
    sums: FloatArray
    minimum: FloatArray
    maximum: FloatArray
    silhouette: float


class Geometry(Protocol):
    """The distances of one clustering."""

    def compute_centre_distances(self) -> FloatArray:
        """Return the (centre, centre) distances."""

    def sum_distances_to_centres(self, includes_others: bool, power: int = 1) -> FloatArray:
        """Return the (class, centre) sums of distances to the `power` 1 or 2; off the diagonal if `includes_others`."""

    def compute_pairwise_distances(self) -> PairwiseDistances:
        """Measure all pairs of points, or of a sample of them."""


def needs_pairs(index: str) -> bool:
    """Return whether `index` needs the distances between pairs of points."""
    return index not in PASS_FREE_INDICES + SINGLE_PASS_INDICES


def get_max_pairwise_points(band_count: int) -> int:
    """Return the point count above which pairwise indices are estimated from a sample."""
    return min(MAX_PAIRWISE_POINTS, math.isqrt(MAX_PAIRWISE_OPERATIONS // band_count))


def compute_calinski_harabasz(means: FloatArray, counts: IntArray | FloatArray, within_scatter: float) -> float:
    """Return the index, given the summed squared distance `within_scatter` of the points to their class `means`."""
    k = len(counts)
    pixel_count = int(counts.sum())
    overall_mean = np.array([math.fsum(band_means * counts) for band_means in means.T]) / pixel_count
    between_scatter = math.fsum((np.square(means - overall_mean) * counts[:, None]).ravel())
    if not within_scatter and k > 1:
        return math.inf
    return _divide_scores(between_scatter * (pixel_count - k), within_scatter * (k - 1))


def compute_elbow_scores(errors: Sequence[float]) -> FloatArray:
    """Return how far each error lies below the straight line from the first to the last."""
    return np.linspace(errors[0], errors[-1], len(errors)) - errors


def compute_validity_index(index: str, geometry: Geometry, counts: IntArray) -> float:
    """Return the value of an `index` that is not in `PASS_FREE_INDICES`."""
    if len(counts) < 2:
        return math.nan
    if index == "silhouette":
        pairs = geometry.compute_pairwise_distances()
        return pairs.silhouette if np.count_nonzero(pairs.counts) > 1 else math.nan
    if index == "davies-bouldin":
        radii = geometry.sum_distances_to_centres(includes_others=False).diagonal() / counts
        centre_distances = geometry.compute_centre_distances()
        np.fill_diagonal(centre_distances, np.inf)
        return math.fsum(((radii[:, None] + radii) / centre_distances).max(axis=1)) / len(counts)
    return _DunnIndex(geometry, counts, *map(int, index.removeprefix("dunn-"))).compute_value()


def compute_silhouettes(label: int, sums: FloatArray, counts: IntArray) -> FloatArray:
    """Return the silhouettes of points of the class `label`, from their (class, point) summed distances.

    The only point of a class scores 0.
    """
    is_other = (counts > 0) & (np.arange(len(counts)) != label)
    if counts[label] < 2 or not is_other.any():
        return np.zeros(sums.shape[1])
    within = sums[label] / (counts[label] - 1)
    nearest_other = (sums[is_other] / counts[is_other, None]).min(axis=0)
    silhouettes: FloatArray = (nearest_other - within) / np.maximum(within, nearest_other)
    return silhouettes


@dataclass
class _DunnIndex:
    """The smallest separation of two classes, divided by the largest diameter of one (Bezdek and Pal, 1998)."""

    geometry: Geometry
    counts: IntArray
    separation_variant: int
    diameter_variant: int

    @cached_property
    def pairs(self) -> PairwiseDistances:
        return self.geometry.compute_pairwise_distances()

    @cached_property
    def centre_distance_sums(self) -> FloatArray:
        return self.geometry.sum_distances_to_centres(includes_others=self.separation_variant == 5)

    def compute_value(self) -> float:
        with np.errstate(invalid="ignore", divide="ignore"):
            separations = self._compute_separations()
            diameters = self._compute_diameters()
        is_present = self.pairs.counts > 0 if self.separation_variant <= 3 else self.counts > 0
        separations = separations[np.triu(np.outer(is_present, is_present), 1)]
        return _divide_scores(separations.min(), diameters.max()) if len(separations) else math.nan

    def _compute_separations(self) -> FloatArray:
        match self.separation_variant:
            case 1:
                return self.pairs.minimum
            case 2:
                return self.pairs.maximum
            case 3:
                return self.pairs.sums / np.outer(self.pairs.counts, self.pairs.counts)
            case 4:
                return self.geometry.compute_centre_distances()
        sums = self.centre_distance_sums
        mean_distances: FloatArray = (sums + sums.T) / (self.counts[:, None] + self.counts)
        return mean_distances

    def _compute_diameters(self) -> FloatArray:
        match self.diameter_variant:
            case 1:
                return self.pairs.maximum.diagonal()
            case 2:
                pair_counts: IntArray = np.maximum(1, self.pairs.counts * (self.pairs.counts - 1))
                return self.pairs.sums.diagonal() / pair_counts
        return 2 * self.centre_distance_sums.diagonal() / self.counts


def _divide_scores(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else math.inf if numerator else math.nan
