"""K-means for successive K: each split from the previous result (Ray and Turi), or from initial centres of its own."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from distseg.method.array_types import FloatArray
from distseg.method.clustering import ClusterMoments

TIE_TOLERANCE = 1e-9  # Variances within this fraction of the largest are tied.


class KMeansResult(NamedTuple):
    centres: FloatArray  # (k, band)
    iterations: int
    moments: ClusterMoments
    cycled: bool = False  # Whether K-means stopped because its centres returned to an earlier state.


class InsufficientPointsError(ValueError):
    """There are only `distinct_count` distinct points, which is fewer than K."""

    def __init__(self, distinct_count: int) -> None:
        self.distinct_count = distinct_count


type CentreInitializer = Callable[[int, KMeansResult], FloatArray]  # It receives K and the previous result.


def run_sweep(
    run_kmeans: Callable[[FloatArray], KMeansResult],
    previous: KMeansResult,
    initialize_centres: CentreInitializer,
    ks: Iterable[int],
) -> Iterator[KMeansResult]:
    """Yield the result for each of `ks` after `previous`, and stop early when every point equals its centre."""
    for k in ks:
        if not previous.moments.scatter.any():
            return
        previous = run_kmeans(initialize_centres(k, previous))
        yield previous


def find_widest_cluster(moments: ClusterMoments, feature_weights: FloatArray) -> int:
    """Return the index of the cluster with the largest variance, averaged over the weighted bands."""
    return find_first_maximum((moments.scatter * feature_weights**2).mean(axis=1) / moments.counts)


def find_first_maximum(variances: FloatArray) -> int:
    """Return the lowest index whose variance ties with the largest."""
    return int(np.argmax(variances >= (1 - TIE_TOLERANCE) * variances.max()))


def split_cluster(result: KMeansResult, feature_weights: FloatArray) -> FloatArray:
    """Return the centres of `result` with the centre z of its widest cluster replaced by z - a, and z + a appended."""
    parent = find_widest_cluster(result.moments, feature_weights)
    z = result.centres[parent]
    a = np.minimum(z - result.moments.minimum[parent], result.moments.maximum[parent] - z) / 2
    centres = np.vstack([result.centres, z + a])
    centres[parent] = z - a
    return centres
