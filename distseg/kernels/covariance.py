"""Exact covariances of stored values."""

from typing import NamedTuple, Self

import numpy as np

from distseg.kernels.array_types import FloatArray, LimbArray, SumArray, ValueArray, WeightArray
from distseg.kernels.multiprecision import allocate_limbs, convert_to_integers, shift_to_limbs

VALUE_DIGIT_BITS = 16  # Wider values are split into two digits.
WEIGHT_DIGIT_BITS = 8
# Float64 adds the products of this many rows of digits exactly, so the summation order of BLAS does not matter.
MAX_SLAB_ROWS = 2 ** (53 - 2 * VALUE_DIGIT_BITS - WEIGHT_DIGIT_BITS)
SLAB_VALUE_COUNT = 2**19


class CrossProducts(NamedTuple):
    """Sums of products between columns: the bands' low digits, their high digits if any, and a column of ones."""

    limbs: LimbArray  # (column, column, limb)

    def merge_products(self, other: Self) -> Self:
        """Return the sums over the points of both."""
        return self._replace(limbs=self.limbs + other.limbs)

    def compute_statistics(self, band_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the bands' means and their covariance matrix. Each element is rounded once."""

        def join_digits(rows: SumArray) -> SumArray:
            return rows if len(rows) == band_count else rows[:band_count] + (rows[band_count:] << VALUE_DIGIT_BITS)

        exact = convert_to_integers(self.limbs)
        count = exact[-1, -1]
        sums = join_digits(exact[-1, :-1])
        products = join_digits(join_digits(exact[:-1, :-1]).T)
        return (sums / count).astype(float), ((count * products - np.outer(sums, sums)) / count**2).astype(float)


def compute_cross_products(points: ValueArray, weights: WeightArray | None) -> CrossProducts:
    """Return the weighted sums of products of stored values of shape (point, band)."""
    band_count = points.shape[1]
    has_two_digits = 8 * points.itemsize > VALUE_DIGIT_BITS
    column_count = (2 if has_two_digits else 1) * band_count + 1
    limbs = allocate_limbs(column_count, column_count)
    row_count = min(MAX_SLAB_ROWS, max(column_count, SLAB_VALUE_COUNT // column_count))
    for start in range(0, len(points), row_count):
        slab = points[start : start + row_count]
        columns = np.ones((len(slab), column_count))
        columns[:, :band_count] = slab & (2**VALUE_DIGIT_BITS - 1) if has_two_digits else slab
        if has_two_digits:
            columns[:, band_count:-1] = slab >> VALUE_DIGIT_BITS
        if weights is None:
            limbs += shift_to_limbs((columns.T @ columns).astype(np.uint64), 0)
            continue
        slab_weights = weights[start : start + row_count]
        for shift in range(0, int(slab_weights.max()).bit_length(), WEIGHT_DIGIT_BITS):
            weight_digits = slab_weights >> shift & (2**WEIGHT_DIGIT_BITS - 1)
            limbs += shift_to_limbs(((columns.T * weight_digits) @ columns).astype(np.uint64), shift)
    return CrossProducts(limbs)
