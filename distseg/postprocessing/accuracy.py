"""Measures of agreement. A matrix has a row for each class of the map and a column for each class of the reference."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CONFIDENCE_Z = 1.96  # The standard errors in half of a 95% confidence interval.

type FloatArray = NDArray[np.float64]


class Estimate(NamedTuple):
    value: Any
    ci95: Any  # Half the width of the 95% confidence interval.


class StratifiedEstimates(NamedTuple):
    overall_accuracy: Estimate
    users_accuracy: Estimate  # Of each class.
    producers_accuracy: Estimate
    area: Estimate  # Of each reference class, in the unit of the mapped areas.


def divide_or_nan(dividend: Any, divisor: Any) -> FloatArray:
    quotient = np.full(np.broadcast_shapes(np.shape(dividend), np.shape(divisor)), math.nan)
    np.divide(dividend, divisor, out=quotient, where=np.not_equal(divisor, 0))
    return quotient


def compute_kappa(matrix: NDArray[np.int64]) -> float:
    """Return Cohen's kappa."""
    counts = matrix.astype(object)  # Products of pixel counts overflow 64 bits.
    total = counts.sum()
    chance = counts.sum(axis=0) @ counts.sum(axis=1)
    return float((total * counts.trace() - chance) / (total**2 - chance)) if total**2 != chance else math.nan


def compute_adjusted_rand_index(matrix: NDArray[np.int64]) -> float:
    """Return the index of Hubert and Arabie, which needs no correspondence between rows and columns."""
    counts = matrix.astype(object)
    in_cells, in_rows, in_columns, in_all = (
        int(np.sum(item * (item - 1)))
        for item in (counts, counts.sum(axis=1), counts.sum(axis=0), counts.sum(keepdims=True))
    )
    denominator = (in_rows + in_columns) * in_all - 2 * in_rows * in_columns
    return 2 * (in_cells * in_all - in_rows * in_columns) / denominator if denominator else 1.0


def estimate_from_sample(matrix: NDArray[np.int64], mapped_areas: FloatArray) -> StratifiedEstimates:
    """Apply the estimators of Olofsson et al. (2014), with the map's classes as strata.

    Every class with a mapped area must have a sample. A stratum with one sample makes the intervals NaN.
    """
    sample_counts = matrix.sum(axis=1, keepdims=True)
    is_stratum = (mapped_areas > 0)[:, None]
    proportions = divide_or_nan(matrix, sample_counts)
    variances = divide_or_nan(proportions * (1 - proportions), sample_counts - 1)
    cell_areas = np.where(is_stratum, mapped_areas[:, None] * proportions, 0)
    cell_variances = np.where(is_stratum, mapped_areas[:, None] ** 2 * variances, 0)
    areas = cell_areas.sum(axis=0)
    area_variances = cell_variances.sum(axis=0)
    producers = divide_or_nan(cell_areas.diagonal(), areas)
    own_variances = cell_variances.diagonal()
    producers_variances = (1 - producers) ** 2 * own_variances + producers**2 * (area_variances - own_variances)
    total_area = mapped_areas.sum()

    def create_estimate(value: Any, variance: Any) -> Estimate:
        return Estimate(value, CONFIDENCE_Z * np.sqrt(variance))

    return StratifiedEstimates(
        overall_accuracy=create_estimate(cell_areas.trace() / total_area, own_variances.sum() / total_area**2),
        users_accuracy=create_estimate(proportions.diagonal(), variances.diagonal()),
        producers_accuracy=create_estimate(producers, divide_or_nan(producers_variances, areas**2)),
        area=create_estimate(areas, area_variances),
    )
