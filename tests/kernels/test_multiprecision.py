import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distseg.kernels import simd
from distseg.kernels.jit import kernel
from distseg.kernels.multiprecision import (
    TERM_COUNT,
    add_limb_vectors,
    add_terms,
    allocate_limbs,
    convert_to_floats,
    convert_to_integers,
    create_limb_vectors,
    normalize_limbs,
    shift_to_limbs,
)

uint64_lists = st.lists(st.integers(0, 2**64 - 1), min_size=1, max_size=8)


@kernel
def sum_weighted_terms(terms, weights, sums):
    limbs = create_limb_vectors()
    for start in range(0, len(terms), TERM_COUNT):
        limbs = add_terms(limbs, simd.load_vector(terms, (start,), TERM_COUNT), weights, (0, start))
    add_limb_vectors(sums, 0, 0, limbs)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_add_terms_equals_python_integers(is_weighted):
    rng = np.random.default_rng(0)
    terms = np.array([2**64 - 1, *rng.integers(2**63, size=255).tolist()], np.uint64)
    weights = np.array([[2**32 - 1, *rng.integers(2**32, size=255)]], np.uint32)
    sums = allocate_limbs(1, 1)
    sum_weighted_terms(terms, weights if is_weighted else None, sums)
    assert (
        convert_to_integers(sums)[0, 0] == (terms.astype(object) * (weights.astype(object) if is_weighted else 1)).sum()
    )


@given(uint64_lists, st.integers(0, 31))
def test_sums_of_shifted_limbs_are_exact(values, shift):
    total = shift_to_limbs(np.array(values, np.uint64), shift).sum(axis=0, keepdims=True)
    expected = sum(values) << shift
    assert normalize_limbs(total).tolist() == [[expected % 2**32, (expected >> 32) % 2**32, expected >> 64]]
    assert convert_to_integers(total).tolist() == [expected]
    assert convert_to_floats(total)[0] == pytest.approx(expected, rel=2**-52)
