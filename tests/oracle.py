"""The method by brute force. It shares no code with distseg."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np


class OracleResult(NamedTuple):
    centres: np.ndarray  # In the order of the fit.
    assignments: np.ndarray
    iterations: int
    cycled: bool = False


def compute_distances(points, centres, absolute=False):
    distances = np.zeros((len(points), len(centres)))
    for band in range(points.shape[1]):
        distances += np.abs(np.subtract.outer(points[:, band], centres[:, band])) ** (1 if absolute else 2)
    return distances


def compute_lower_median(points):
    return np.sort(points, axis=0)[(len(points) - 1) // 2]


def compute_mean(points):
    """Return the mean, rounded once: the second sum is the rounding error of the first."""
    sums = [(total := math.fsum(band), math.fsum([-total, *band])) for band in points.T.tolist()]
    return [float((Fraction(total) + Fraction(error)) / len(points)) for total, error in sums]


def run_lloyd(points, centres, median=False, absolute=False):
    compute_centre = compute_lower_median if median else compute_mean
    history = []
    cycled = False
    for iteration in range(1, 100_000):
        distances = compute_distances(points, centres, absolute)
        cycled = cycled or centres.tolist() in history
        history.append(centres.tolist())
        assignments = distances.argmin(axis=1)
        next_centres = np.array(
            [
                compute_centre(points[assignments == index]) if index in assignments and not cycled else centre
                for index, centre in enumerate(centres)
            ]
        )
        if empty_indices := sorted(set(range(len(centres))) - set(assignments.tolist())):
            errors = distances.min(axis=1)
            next_centres[empty_indices[0]] = min(points[errors == errors.max()].tolist())
        if (next_centres == centres).all():
            return OracleResult(centres, assignments, iteration, cycled)
        centres = next_centres
    raise AssertionError("K-means does not converge")


def run_sweep(points, k_max, median=False, absolute=False):
    points = points.astype(np.float64)
    compute_centre = compute_lower_median if median else compute_mean
    result = OracleResult(np.array([compute_centre(points)]), np.zeros(len(points), int), 0)
    results = {}
    while len(result.centres) < k_max and (points != result.centres[result.assignments]).any():
        clusters = [points[result.assignments == index] for index in range(len(result.centres))]
        variances = [(cluster - cluster[0]).var(axis=0).mean() for cluster in clusters]
        widest = next(index for index, variance in enumerate(variances) if variance >= max(variances) * (1 - 1e-9))
        z = result.centres[widest]
        a = np.minimum(z - clusters[widest].min(axis=0), clusters[widest].max(axis=0) - z) / 2
        centres = np.array([*result.centres[:widest], z - a, *result.centres[widest + 1 :], z + a])
        result = run_lloyd(points, centres, median, absolute)
        results[len(result.centres)] = result
    return results or {1: result}


def quantize_points(points):
    """Round floats to multiples of the power of two that divides each band's range into about 2**30 steps."""
    if points.dtype.kind != "f":
        return points
    points = points.astype(np.float64)
    for band in points.T:
        if span := np.ptp(band):
            step = 2.0 ** (math.ceil(math.log2(span)) - 30)
            band[:] = np.round(band / step) * step
    return points


def compute_labels(result):
    darkest_first = sorted(result.centres.tolist(), key=lambda centre: (math.fsum(centre), centre))
    return np.array([darkest_first.index(centre) + 1 for centre in result.centres.tolist()])[result.assignments]
