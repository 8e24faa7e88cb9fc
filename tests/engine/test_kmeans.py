"""`run_kmeans` against the oracle, with several partitions and nested active sets."""

import numpy as np
import oracle
import pytest
from engine_helpers import BACKENDS, EAGER_TUNING, CountingBackend, build_dataset, create_unit_metric
from helpers import make_multispectral_image, make_rgb_image
from hypothesis import given, settings
from hypothesis import strategies as st

from distseg.engine.kmeans import run_kmeans
from distseg.engine.tuning import EngineTuning
from distseg.method.sweep import run_sweep, split_cluster
from distseg.runtime.executor import ThreadExecutor

generators = st.integers(0, 2**32).map(np.random.default_rng)
SCENE = make_multispectral_image(96).reshape(-1, 6)


class RecordingCpuBackend(BACKENDS["cpu"]):
    has_selected = False

    def select_active_points(self, *arguments):
        self.has_selected = True
        return super().select_active_points(*arguments)


def cluster_points(points, centres, weights=None, dtype=np.uint16):
    return run_kmeans(build_dataset(np.array(points, dtype), weights), np.array(centres, float), lambda _: None)


def assert_sweep_equals_oracle(dataset, points, k_max, uses_medians=False):
    def run_from(centres):
        return run_kmeans(dataset, centres, lambda _: None, uses_medians)

    def split_previous(_, previous):
        return split_cluster(previous, dataset.metric.feature_weights)

    results = run_sweep(run_from, run_from(np.zeros((1, points.shape[1]))), split_previous, range(2, k_max + 1))
    expected_results = oracle.run_sweep(points, k_max, uses_medians, dataset.metric.is_absolute).values()
    for result, expected in zip(results, expected_results, strict=True):
        assert (result.centres.tolist(), result.iterations) == (expected.centres.tolist(), expected.iterations)
        clusters = [points[expected.assignments == index].astype(float) for index in range(len(result.centres))]
        assert result.moments.minimum.tolist() == [cluster.min(axis=0).tolist() for cluster in clusters]
        assert result.moments.maximum.tolist() == [cluster.max(axis=0).tolist() for cluster in clusters]
        np.testing.assert_allclose(result.moments.scatter, [cluster.var(axis=0) * len(cluster) for cluster in clusters])


@pytest.mark.parametrize("create_backend", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize("points", [SCENE, SCENE.astype(np.uint32) * 400_001], ids=["uint16", "uint32"])
def test_run_kmeans_equals_the_oracle_with_nested_active_sets(create_backend, points):
    backend = CountingBackend(create_backend())
    dataset = build_dataset(points, partition_count=3, backend=backend)
    assert_sweep_equals_oracle(dataset, points, 8)
    assert len(dataset.partitions) == 3
    assert min(backend.selection_counts[1], backend.selection_counts[2]) >= 3


@pytest.mark.parametrize("create_backend", BACKENDS.values(), ids=BACKENDS)
def test_run_kmeans_equals_the_oracle_with_weighted_points(create_backend):
    pixels = make_rgb_image(128).reshape(-1, 3)
    points, counts = np.unique(pixels, axis=0, return_counts=True)
    backend = CountingBackend(create_backend())
    assert_sweep_equals_oracle(build_dataset(points, counts.astype(np.uint32), backend=backend), pixels, 7)
    assert counts.max() > 1
    assert backend.selection_counts[1]


@pytest.mark.parametrize("value_counts", [(SCENE.size // 2, 0), (0, SCENE.size // 6)], ids=["round", "tasks"])
def test_run_kmeans_equals_the_oracle_when_threads_merge_small_active_sets(tmp_path, value_counts):
    backend = CountingBackend(BACKENDS["cpu"]())
    with ThreadExecutor(2) as executor:
        executor.min_task_value_count, executor.serial_task_value_count = value_counts
        dataset = build_dataset(SCENE, partition_count=3, backend=backend, executor=executor, spill_directory=tmp_path)
        assert_sweep_equals_oracle(dataset, SCENE, 7)
    assert backend.merge_count
    assert backend.selection_counts[2]


def test_run_kmeans_selects_active_sets_with_the_default_tuning():
    backend = CountingBackend(BACKENDS["cpu"]())
    points = make_multispectral_image(160).reshape(-1, 6)
    assert_sweep_equals_oracle(build_dataset(points, backend=backend, tuning=EngineTuning()), points, 6)
    assert backend.selection_counts[1]


def test_run_kmeans_selects_nothing_without_available_memory():
    backend = CountingBackend(BACKENDS["cpu"]())
    assert_sweep_equals_oracle(build_dataset(SCENE, backend=backend, available_bytes=0), SCENE, 4)
    assert not backend.selection_counts


def test_run_kmeans_selects_nothing_with_few_points_per_pair_of_centres():
    backend = CountingBackend(BACKENDS["cpu"]())
    result = run_kmeans(build_dataset(SCENE, backend=backend), SCENE[::40].astype(float), lambda _: None)
    assert result.iterations > 10
    assert not backend.selection_counts


def test_run_kmeans_is_exact_when_sums_exceed_53_bits():
    origin = 2.0**45
    dataset = build_dataset(SCENE, metric=create_unit_metric(6)._replace(origin=np.full(6, origin)))
    centres = SCENE[:5] + origin
    result = run_kmeans(dataset, centres, lambda _: None)
    expected = oracle.run_lloyd(SCENE + origin, centres)
    assert dataset.sum_dtype is object
    assert (result.centres.tolist(), result.iterations) == (expected.centres.tolist(), expected.iterations)


@pytest.mark.parametrize("bin_count", [4, 256])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_run_kmeans_finds_medians_with_any_bin_count(bin_count, is_absolute):
    tuning = EngineTuning(**vars(EAGER_TUNING) | {"median_bin_count": bin_count})
    backend = RecordingCpuBackend()
    dataset = build_dataset(SCENE, metric=create_unit_metric(6, is_absolute), backend=backend, tuning=tuning)
    assert_sweep_equals_oracle(dataset, SCENE, 6, uses_medians=True)
    assert backend.has_selected != is_absolute


def test_run_kmeans_breaks_ties_by_lowest_index():
    assert cluster_points([[0], [1], [2]], [[0], [2]]).centres.tolist() == [[0.5], [2]]
    assert cluster_points([[0], [1], [2]], [[2], [0]]).centres.tolist() == [[1.5], [0]]


def test_run_kmeans_moves_an_empty_cluster_to_the_smallest_of_the_farthest_points():
    result = cluster_points([[5, 9], [5, 1], [9, 5], [5, 5]], [[5, 5], [100, 100]])
    assert result.centres[1].tolist() == [5, 1]


@settings(max_examples=50)
@given(generators, st.integers(2, 7))
def test_run_kmeans_relocates_one_empty_cluster_per_iteration(rng, k):
    points = rng.integers(9, size=(60, 2))
    centres = rng.integers(0, 60, size=(k, 2)).astype(float)
    result = cluster_points(points, centres)
    expected = oracle.run_lloyd(points.astype(float), centres)
    assert (result.centres.tolist(), result.iterations) == (expected.centres.tolist(), expected.iterations)


def test_run_kmeans_sums_squares_beyond_64_bits():
    weights = np.full(1800, 2**20, np.uint32)
    result = cluster_points([[2**32 - 1], [2**32 - 3], [1]] * 600, [[0], [2**31]], weights, np.uint32)
    assert result.centres.tolist() == [[1], [2**32 - 2]]
    assert result.moments.scatter.tolist() == [[0], [1200 * 2**20]]


def test_run_kmeans_counts_the_largest_weights():
    weights = np.full(1800, 2**32 - 1, np.uint32)
    result = cluster_points([[255], [253], [1]] * 600, [[0], [200]], weights, np.uint8)
    assert result.moments.counts.tolist() == [600 * (2**32 - 1), 1200 * (2**32 - 1)]
    assert result.moments.scatter.tolist() == [[0], [1200 * (2**32 - 1)]]
