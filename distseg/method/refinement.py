"""Gives each class a Gaussian and a prior, by the classification EM algorithm of Celeux and Govaert (1992).

Each point counts for one class only, so every statistic is a sum of integers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from distseg.method.array_types import FloatArray, IntArray
from distseg.method.classifiers import Gaussians

MAX_ITERATIONS = 15
MIN_GAIN = 0.01  # The gain in log-likelihood for each pixel, in nats, below which an iteration is the last.
# These terms are added to each covariance, which would be singular for a flat class or for dependent features.
POOLED_COVARIANCE_FRACTION = 0.01
VARIANCE_FRACTION = 1e-9
ROUNDING_VARIANCE = 1 / 12  # That of a value that is rounded to an integer.


class ClassProducts(NamedTuple):
    """The exact sums of each class's stored values, as Python integers."""

    totals: NDArray[Any]  # (class, feature + 1): the sum of each feature, then the pixel count
    products: NDArray[Any]  # (class, feature, feature)

    @property
    def counts(self) -> IntArray:
        return self.totals[:, -1].astype(np.int64)

    def merge_products(self, other: Self) -> Self:
        """Return the sums over the points of both."""
        return type(self)(self.totals + other.totals, self.products + other.products)

    def compute_means(self, origin: FloatArray) -> FloatArray:
        """Return each class's mean, rounded once, of the stored values plus `origin`."""
        counts = self.totals[:, -1:]
        means: NDArray[Any] = (self.totals[:, :-1] + counts * origin.astype(np.int64)) / counts
        return means.astype(np.float64)

    def compute_covariances(self) -> FloatArray:
        """Return each class's covariance matrix. Each element is rounded once."""
        counts = self.totals[:, -1, None, None]
        sums = self.totals[:, :-1]
        covariances: NDArray[Any] = (counts * self.products - sums[:, :, None] * sums[:, None]) / counts**2
        return covariances.astype(np.float64)


class Refinement(NamedTuple):
    gaussians: Gaussians
    sums: ClassProducts  # Those of the classes that `gaussians` give.
    iteration_count: int


def estimate_gaussians(sums: ClassProducts, origin: FloatArray) -> Gaussians:
    """Return the regularised Gaussians of classes that each hold a point."""
    priors = sums.counts / sums.counts.sum()
    covariances = sums.compute_covariances()
    covariances += POOLED_COVARIANCE_FRACTION * (priors[:, None, None] * covariances).sum(axis=0)
    identity = np.eye(len(origin))
    covariances += identity * (VARIANCE_FRACTION * covariances + ROUNDING_VARIANCE)
    roots = np.linalg.cholesky(covariances)
    biases = 2 * (np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1) - np.log(priors))
    return Gaussians(sums.compute_means(origin), _invert_lower_triangles(roots), biases)


def run_refinement(
    sum_classes: Callable[[Gaussians], ClassProducts], sums: ClassProducts, origin: FloatArray
) -> Refinement | None:
    """Iterate from the classes of `sums`. `sum_classes` assigns every point, and returns the new classes' sums.

    An iteration that empties a class is discarded and ends the refinement. The result is None if that is the first.
    """
    refinement = None
    gaussians = estimate_gaussians(sums, origin)
    for iteration in range(1, MAX_ITERATIONS + 1):
        next_sums = sum_classes(gaussians)
        if not next_sums.counts.all():
            break
        refinement = Refinement(gaussians, next_sums, iteration)
        next_gaussians = estimate_gaussians(next_sums, origin)
        if _compute_log_likelihood(next_gaussians, next_sums) - _compute_log_likelihood(gaussians, sums) < MIN_GAIN:
            break
        gaussians = next_gaussians
        sums = next_sums
    return refinement


def _compute_log_likelihood(gaussians: Gaussians, sums: ClassProducts) -> float:
    """Return the mean for a pixel, up to a constant, under the Gaussians that were estimated from `sums`."""
    return -math.fsum(gaussians.biases * sums.counts) / 2 / int(sums.counts.sum())


def _invert_lower_triangles(matrices: FloatArray) -> FloatArray:
    """Invert by forward substitution. The pivoting of a general solver would leave terms above the diagonal."""
    inverses = np.zeros_like(matrices)
    for row, unit_vector in enumerate(np.eye(matrices.shape[1])):
        known_terms = (matrices[:, row, :row, None] * inverses[:, :row]).sum(axis=1)
        inverses[:, row] = (unit_vector - known_terms) / matrices[:, row, row, None]
    return inverses
