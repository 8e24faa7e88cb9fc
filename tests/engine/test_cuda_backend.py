"""The CUDA backend, on inputs that are small enough for the simulator."""

import pickle

import numpy as np
import oracle
import pytest
import test_backend_contract as contract
from engine_helpers import CountingBackend, build_dataset, compute_expected_sums, create_unit_metric
from helpers import make_multispectral_image, make_rgb_image
from test_kmeans import assert_sweep_equals_oracle

from distseg.engine.backends.cuda.backend import CudaBackend, open_gpu
from distseg.engine.backends.cuda.device_assignment import claim_device
from distseg.engine.kmeans import run_kmeans

UINT8_WEIGHTED, UINT16, UINT32 = contract.POINT_TYPES


def run_contract_example(test, *arguments):
    """Run one example of a property test of the contract."""
    test.hypothesis.inner_test(CudaBackend, np.random.default_rng(0), *arguments)


@pytest.mark.parametrize(
    ("point_type", "band_count", "k", "point_count", "is_absolute"),
    [
        (UINT8_WEIGHTED, 3, 9, 700, False),
        (UINT16, 70, 2, 40, False),
        (UINT16, 1, 1000, 3, False),
        (UINT16, 2, 7, 700, True),
        (UINT32, 6, 1, 300, False),
        (UINT32, 2, 9, 700, False),
    ],
)
def test_compute_cluster_sums_equals_brute_force(point_type, band_count, k, point_count, is_absolute):
    backend = CudaBackend()
    rng = np.random.default_rng(0)
    points, weights, metric, centres = contract.generate_problem(rng, point_type, band_count, k, point_count)
    metric = metric._replace(is_absolute=is_absolute)
    sums = backend.compute_cluster_sums(contract.load_points_into(backend, points, weights, metric), metric, centres)
    np.testing.assert_array_equal(sums, compute_expected_sums(points, weights, metric, centres))


@pytest.mark.parametrize("arguments", [(1, 3, 0, 9), (2, 32, 31, 1), (6, 8, 30, 1)])
def test_compute_cluster_sums_resolves_ties(arguments):
    run_contract_example(contract.test_compute_cluster_sums_resolves_ties_below_float32_precision, *arguments)


@pytest.mark.parametrize("arguments", [(UINT8_WEIGHTED, 3, 5), (UINT32, 1, 5)])
def test_compute_cluster_scatter_equals_brute_force(arguments):
    run_contract_example(contract.test_compute_cluster_scatter_equals_brute_force, *arguments)


@pytest.mark.parametrize("arguments", [(UINT8_WEIGHTED, 2, 2), (UINT32, 1, 5)])
def test_select_active_points_keeps_every_point_that_can_change(arguments):
    run_contract_example(contract.test_select_active_points_keeps_every_point_that_can_change, *arguments)


@pytest.mark.parametrize(
    "test",
    [
        contract.test_select_active_points_omits_points_far_from_the_bisector,
        contract.test_select_active_points_returns_the_source_if_the_copy_is_too_large,
        contract.test_an_empty_selection_supports_every_operation,
        contract.test_get_host_partition_returns_the_loaded_points,
    ],
)
def test_backend_meets_the_contract(test):
    test(CudaBackend)


def test_merge_partitions_adds_loaded_selected_and_pickled_partitions(tmp_path):
    contract.test_merge_partitions_adds_loaded_selected_and_pickled_partitions(CudaBackend, tmp_path)


def test_merge_partitions_joins_selections_on_the_gpu():
    backend = CudaBackend()
    metric = create_unit_metric(1)
    centres = np.array([[100.0], [300.0]])
    partition = contract.load_points_into(backend, np.arange(400, dtype=np.uint16)[:, None])
    selections = [backend.select_active_points(partition, metric, centres, np.full(2, r), 1)[0] for r in (1.5, 2.5)]
    merged = backend.merge_partitions(selections)
    expected = [[199 + 200 + 198 + 199 + 200, 5], [201 + 201 + 202, 3]]
    assert backend.compute_cluster_sums(merged, metric, centres).tolist() == expected
    assert backend.compute_cluster_sums(pickle.loads(pickle.dumps(merged)), metric, centres).tolist() == expected


def test_run_kmeans_equals_the_oracle_with_nested_active_sets():
    points = make_multispectral_image(24).reshape(-1, 6)[:, 2:4]
    backend = CountingBackend(CudaBackend())
    assert_sweep_equals_oracle(build_dataset(points, backend=backend), points, 5)
    assert backend.selection_counts[2]


def test_run_kmeans_equals_the_oracle_with_weighted_points():
    pixels = make_rgb_image(24).reshape(-1, 3) // 4
    points, counts = np.unique(pixels, axis=0, return_counts=True)
    assert_sweep_equals_oracle(build_dataset(points, counts.astype(np.uint32), backend=CudaBackend()), pixels, 4)
    assert counts.max() > 1


def test_run_kmeans_finds_medians_on_the_host():
    points = make_multispectral_image(12).reshape(-1, 6)[:, 2:4]
    dataset = build_dataset(points, metric=create_unit_metric(2, is_absolute=True), backend=CudaBackend())
    assert_sweep_equals_oracle(dataset, points, 3, uses_medians=True)


@pytest.mark.parametrize("memory_limit", [1, 20_000], ids=["nothing fits", "a part fits"])
def test_run_kmeans_streams_points_beyond_the_memory_limit(memory_limit):
    gpu, _ = open_gpu()
    previous_bytes = gpu.allocated_bytes
    points = (np.random.default_rng(0).random((1500, 1)) ** 2 * 60_000).astype(np.uint16)
    backend = CountingBackend(CudaBackend(memory_limit))
    dataset = build_dataset(points, partition_count=6, backend=backend)
    centres = np.array([[5000.0], [30_000.0]])
    result = run_kmeans(dataset, centres, lambda _: None)
    expected = oracle.run_lloyd(points.astype(float), centres)
    assert (result.centres.tolist(), result.iterations) == (expected.centres.tolist(), expected.iterations)
    assert backend.selection_counts[1]
    assert gpu.allocated_bytes - previous_bytes <= 0.6 * memory_limit


def test_compute_cluster_sums_is_exact_beyond_63_bits():
    backend = CudaBackend()
    partition = contract.load_points_into(
        backend, np.full((1, 1), 2**32 - 1, np.uint32), np.full(1, 2**31 - 1, np.uint32)
    )
    sums = backend.compute_cluster_sums(
        backend.merge_partitions([partition] * 3), create_unit_metric(1), np.zeros((1, 1))
    )
    assert sums.tolist() == [[3 * (2**32 - 1) * (2**31 - 1), 3 * (2**31 - 1)]]


def test_claim_device_takes_the_least_used_gpu(tmp_path):
    claims = [claim_device(["first", "second", "third"], tmp_path) for _ in range(5)]
    assert [index for index, _ in claims] == [0, 1, 2, 0, 1]
    claims[1][1].release()
    assert claim_device(["first", "second", "third"], tmp_path)[0] == 1
