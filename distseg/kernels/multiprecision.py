"""Exact sums that exceed 64 bits, held in three limbs of 32 bits each.

A limb is stored in a uint64, so billions of normalised numbers can be added limb by limb without overflow.
"""

import numpy as np

from distseg.kernels import simd
from distseg.kernels.array_types import FloatArray, LimbArray, SumArray, WeightArray
from distseg.kernels.jit import inline_kernel

type LimbVectors = tuple[simd.Vector, simd.Vector, simd.Vector]

LIMB_BITS = 32
LIMB_COUNT = 3
LIMB_MASK = np.uint64(2**LIMB_BITS - 1)
TERM_COUNT = 8  # The lanes of the vectors that `add_terms` takes.


def allocate_limbs(*shape: int) -> LimbArray:
    """Return an array of `shape` zeros."""
    return np.zeros((*shape, LIMB_COUNT), np.uint64)


def shift_to_limbs(values: LimbArray, shift: int) -> LimbArray:
    """Return `values << shift` as limbs, for uint64 `values` and a `shift` below 32."""
    limbs = allocate_limbs(*values.shape)
    limbs[..., 0] = (values & LIMB_MASK) << shift
    limbs[..., 1] = values >> LIMB_BITS << shift
    return normalize_limbs(limbs)


def normalize_limbs(limbs: LimbArray) -> LimbArray:
    """Propagate the carries, which gives each number a unique representation."""
    middle = limbs[..., 1] + (limbs[..., 0] >> LIMB_BITS)
    return np.stack([limbs[..., 0] & LIMB_MASK, middle & LIMB_MASK, limbs[..., 2] + (middle >> LIMB_BITS)], axis=-1)


def convert_to_integers(limbs: LimbArray) -> SumArray:
    """Return the numbers as Python integers."""
    exact = limbs.astype(object)
    integers: SumArray = exact[..., 0] + (exact[..., 1] << LIMB_BITS) + (exact[..., 2] << 2 * LIMB_BITS)
    return integers


def convert_to_floats(limbs: LimbArray) -> FloatArray:
    """Return the numbers in float64. Equal numbers round equally, whatever their representation."""
    low, middle, high = np.moveaxis(normalize_limbs(limbs).astype(np.float64), -1, 0)
    floats: FloatArray = (high * 2.0**LIMB_BITS + middle) * 2.0**LIMB_BITS + low
    return floats


@inline_kernel
def create_limb_vectors() -> LimbVectors:
    """Return an accumulator of zeros for `add_terms`."""
    zeros = simd.fill_vector(np.uint64(0), TERM_COUNT)
    return zeros, zeros, zeros


@inline_kernel
def add_terms(
    limbs: LimbVectors, terms: simd.Vector, weights: WeightArray | None, index: tuple[int, int]
) -> LimbVectors:
    """Add `TERM_COUNT` uint64 `terms` to `limbs`, each multiplied by its weight from `index` on."""
    lower = terms & LIMB_MASK
    upper = terms >> LIMB_BITS
    if weights is None:
        return limbs[0] + lower, limbs[1] + upper, limbs[2]
    lower = simd.apply_weights(lower, weights, index)
    upper = simd.apply_weights(upper, weights, index)
    middle = (lower >> LIMB_BITS) + (upper & LIMB_MASK)
    return limbs[0] + (lower & LIMB_MASK), limbs[1] + middle, limbs[2] + (upper >> LIMB_BITS)


@inline_kernel
def add_limb_vectors(sums: LimbArray, row: int, column: int, limbs: LimbVectors) -> None:
    """Add all the lanes of `limbs` to `sums[row, column]`."""
    sums[row, column, 0] += simd.reduce_sum(limbs[0])
    sums[row, column, 1] += simd.reduce_sum(limbs[1])
    sums[row, column, 2] += simd.reduce_sum(limbs[2])
