"""Initial centres from histograms (Bhavani and Subhash Chandra, 2022) or from random draws."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from distseg.method.array_types import FloatArray, IntArray
from distseg.method.sweep import CentreInitializer, InsufficientPointsError, KMeansResult


def equalize_histograms(histograms: IntArray) -> IntArray:
    """Return the (band, level) histograms after each level l has become floor(255 CDF(l))."""
    max_level = histograms.shape[1] - 1
    return np.array(
        [np.bincount(max_level * counts.cumsum() // counts.sum(), counts, max_level + 1) for counts in histograms]
    )


def create_histogram_initializer(histograms: IntArray, level_values: FloatArray) -> CentreInitializer:
    """Give centre i each band's i-th most frequent level. Both arguments have shape (band, level)."""
    ranked_values = [
        values[np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]]
        for counts, values in zip(histograms, level_values, strict=True)
    ]
    return lambda k, _: np.stack([np.resize(values, k) for values in ranked_values], axis=1)


def create_draw_initializer(draws: Iterator[FloatArray]) -> CentreInitializer:
    """Use the first K `draws` for every K, so that a fixed K gives the same result as that K of a sweep."""
    drawn_points: list[FloatArray] = []

    def get_first_draws(k: int, _: KMeansResult) -> FloatArray:
        drawn_points.extend(islice(draws, k - len(drawn_points)))
        if len(drawn_points) < k:
            raise InsufficientPointsError(len(drawn_points))
        return np.array(drawn_points)

    return get_first_draws
