import os
import subprocess
import sys

import numpy as np
import pytest

from distseg.kernels import simd
from distseg.kernels.jit import kernel
from distseg.kernels.lanes import create_prefix_mask, limit_lanes

MASKS = np.array([0, 1, 2**63, 2**64 - 1, *np.random.default_rng(0).integers(2**63, size=20).tolist()], np.uint64)


def unpack_mask(mask):
    return np.array([int(mask) >> lane & 1 for lane in range(64)], bool)


@kernel
def apply_integer_operations(values, mask, results):
    lanes = simd.load_vector(values, (0,), 64)
    simd.store_compressed(results, (0, 0), lanes, mask)
    simd.store_vector(results, (1, 0), simd.select_lanes(mask, lanes, 7))
    simd.store_vector(results, (2, 0), lanes & simd.expand_mask(mask, values))
    simd.store_vector(results, (3, 0), simd.fold_vector(lanes))
    is_large = simd.compare_deinterleaved(simd.convert_deinterleaved(lanes), np.float32(values[0]), values)
    total = simd.reduce_sum(simd.widen_vector(lanes))
    return is_large, lanes > values[0], lanes < values[0], total, simd.reduce_min(lanes), simd.reduce_max(lanes)


@kernel
def apply_float_operations(values, results):
    lanes = simd.convert_vector(simd.load_vector(values, (0,), 8), np.float32)
    simd.store_vector(results, (0,), simd.compute_sqrt(simd.compute_abs(lanes * 4 - 20)))
    gathered = simd.gather_vector(values, (1,), 3, 1, 4)
    with_nan = simd.select_lanes(1, np.nan, lanes)
    return simd.reduce_sum(lanes), simd.get_lane(gathered, 0), simd.get_lane(gathered, 3), with_nan > 2


@kernel
def apply_mask_operations(mask, count):
    return create_prefix_mask(count), limit_lanes(mask, max(count, 0)), simd.count_set_lanes(mask)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_integer_vectors_equal_numpy(dtype):
    values = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=64, dtype=dtype)
    folded = values.reshape(-1, 32 // values.itemsize).sum(axis=0, dtype=dtype)
    for mask in MASKS:
        is_set = unpack_mask(mask)
        results = np.zeros((4, 64 + simd.COMPRESS_WIDTH), dtype)
        float_above, above, below, *reductions = apply_integer_operations(values, mask, results)
        np.testing.assert_array_equal(results[0, : is_set.sum()], values[is_set])
        assert not results[0, is_set.sum() + simd.COMPRESS_WIDTH :].any()
        np.testing.assert_array_equal(results[1:3, :64], [np.where(is_set, values, 7), values * is_set])
        np.testing.assert_array_equal(results[3, : len(folded)], folded)
        np.testing.assert_array_equal(
            [unpack_mask(above), unpack_mask(below)], [values > values[0], values < values[0]]
        )
        assert float_above == above
        assert reductions == [values.sum(), values.min(), values.max()]


def test_integer_vectors_equal_numpy_without_avx2(tmp_path):
    code = "import numpy, runpy, sys; runpy.run_path(sys.argv[1])['test_integer_vectors_equal_numpy'](numpy.uint16)"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code, __file__], env=environment, check=True)


def test_float_vectors_equal_numpy_and_comparisons_with_nan_are_false():
    values = np.arange(8, 0, -1, dtype=np.uint16)
    results = np.empty(8, np.float32)
    assert apply_float_operations(values, results) == (36, 7, 4, 0b00111110)
    np.testing.assert_array_equal(results, np.sqrt(np.abs(values * np.float32(4) - 20)))


@pytest.mark.parametrize(
    ("count", "prefix", "limited"),
    [(-3, 0, 0), (2, 0b11, 0b1100000), (64, 2**64 - 1, 0b1100101), (70, 2**64 - 1, 0b1100101)],
)
def test_mask_operations(count, prefix, limited):
    assert apply_mask_operations(np.uint64(0b1100101), count) == (prefix, limited, 4)
