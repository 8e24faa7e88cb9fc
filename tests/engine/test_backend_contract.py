"""What every `EngineBackend` guarantees."""

import pickle

import numpy as np
import pytest
from engine_helpers import BACKENDS, PROJECTED_ORDER, compute_expected_labels, compute_expected_sums, create_unit_metric
from hypothesis import given, settings
from hypothesis import strategies as st

from distseg.engine.dataset import build_partition
from distseg.engine.partitions import load_points
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.multiprecision import convert_to_integers

pytestmark = pytest.mark.parametrize("create_backend", BACKENDS.values(), ids=BACKENDS)
generators = st.integers(0, 2**32).map(np.random.default_rng)
# Each combination compiles kernels, so these are the ones that rasters produce most often.
POINT_TYPES = [(np.uint8, True), (np.uint16, False), (np.uint32, False)]


def load_points_into(backend, points, weights=None, metric=None, spill_directory=None):
    metric = metric or create_unit_metric(points.shape[1])
    return build_partition(backend, metric, len(points), spill_directory, [(points, weights)], PROJECTED_ORDER)[0]


def generate_problem(rng, point_type, band_count, k, point_count):
    """Return correlated points over the dtype's whole range, their weights, a metric and `k` centres among them."""
    dtype, is_weighted = point_type
    fractions = 0.8 * rng.random((point_count, 1)) + 0.2 * rng.random((point_count, band_count))
    points = (fractions * np.iinfo(dtype).max).astype(dtype)
    weights = rng.integers(1, 2**20, point_count, np.uint32) if is_weighted else None
    feature_weights = rng.choice([1, 0.3, 2.0**-9], band_count)
    metric = DistanceMetric(rng.integers(-9999, 9999, band_count) * 1.0, feature_weights / feature_weights.max())
    return points, weights, metric, rng.choice(points, k) + metric.origin + rng.choice([0, 0.5, 1 / 3], (k, band_count))


def move_centres(rng, centres, radii, metric):
    """Move each centre by almost its radius."""
    directions = rng.normal(size=centres.shape)
    return centres + directions / metric.compute_norms(directions)[:, None] * 0.999 * radii[:, None]


@settings(max_examples=60)
@given(generators, st.sampled_from(POINT_TYPES), st.sampled_from([1, 3, 6, 70]), st.sampled_from([1, 2, 9, 300]))
def test_compute_cluster_sums_equals_brute_force(create_backend, rng, point_type, band_count, k):
    backend = create_backend()
    points, weights, metric, centres = generate_problem(
        rng, point_type, band_count, k, rng.integers(1, 6000 // band_count)
    )
    sums = backend.compute_cluster_sums(load_points_into(backend, points, weights, metric), metric, centres)
    np.testing.assert_array_equal(sums, compute_expected_sums(points, weights, metric, centres))


@settings(max_examples=10)
@given(generators, st.sampled_from(POINT_TYPES), st.sampled_from([1, 3]), st.sampled_from([1, 5, 40]))
def test_compute_cluster_scatter_equals_brute_force(create_backend, rng, point_type, band_count, k):
    backend = create_backend()
    points, weights, metric, centres = generate_problem(rng, point_type, band_count, k, 600)
    centres = np.vstack([centres, centres[0]])  # The last cluster is empty.
    statistics = backend.compute_cluster_scatter(load_points_into(backend, points, weights, metric), metric, centres)
    labels = compute_expected_labels(points, metric, centres)
    squares = points.astype(object) ** 2 * (1 if weights is None else weights[:, None].astype(object))
    for label in range(k + 1):
        members = points[labels == label].astype(float)
        assert convert_to_integers(statistics.squares[label]).tolist() == squares[labels == label].sum(axis=0).tolist()
        assert statistics.minimum[label].tolist() == members.min(axis=0, initial=np.inf).tolist()
        assert statistics.maximum[label].tolist() == members.max(axis=0, initial=-np.inf).tolist()


def test_compute_cluster_sums_supports_absolute_distances(create_backend):
    backend = create_backend()
    points, _, metric, centres = generate_problem(np.random.default_rng(0), (np.uint16, False), 4, 7, 3000)
    metric = metric._replace(is_absolute=True)
    sums = backend.compute_cluster_sums(load_points_into(backend, points, None, metric), metric, centres)
    np.testing.assert_array_equal(sums, compute_expected_sums(points, None, metric, centres))


@settings(max_examples=80)
@given(generators, st.sampled_from([1, 2, 6, 70]), st.integers(1, 32), st.integers(0, 31), st.sampled_from([1, 9]))
def test_compute_cluster_sums_resolves_ties_below_float32_precision(
    create_backend, rng, band_count, bit_count, offset_bits, pair_count
):
    """Each pair of centres is mirrored about a point, exactly or up to a relative difference near 1e-9."""
    backend = create_backend()
    points = np.minimum(rng.integers(2**bit_count, size=(300, band_count)) + 2**offset_bits, 2**32 - 1).astype(
        np.uint32
    )
    offsets = rng.normal(size=(pair_count, band_count)) * 2.0 ** rng.integers(-3, bit_count, (pair_count, 1))
    asymmetry = 1 + rng.normal(0, rng.choice([0, 1e-9]), (pair_count, 1))
    centres = np.vstack([points[:pair_count] + offsets, points[:pair_count] - offsets * asymmetry])
    points = points[np.arange(300) % rng.integers(1, 300)]
    metric = create_unit_metric(band_count)
    sums = backend.compute_cluster_sums(load_points_into(backend, points), metric, centres)
    np.testing.assert_array_equal(sums, compute_expected_sums(points, None, metric, centres))


@settings(max_examples=60)
@given(generators, st.sampled_from(POINT_TYPES), st.sampled_from([1, 2, 6]), st.sampled_from([2, 5, 40]))
def test_select_active_points_keeps_every_point_that_can_change(create_backend, rng, point_type, band_count, k):
    """The points outside each nested selection contribute the same sums wherever the centres move."""
    backend = create_backend()
    points, weights, metric, centres = generate_problem(rng, point_type, band_count, k, 6000)
    partition = load_points_into(backend, points, weights, metric)
    radii = rng.random(k) * np.iinfo(points.dtype).max / k / 8
    for _ in range(3):
        partition, size = backend.select_active_points(partition, metric, centres, radii, rng.choice([1.5, 100]))
        inactive_sums = [
            compute_expected_sums(points, weights, metric, moved)
            - backend.compute_cluster_sums(partition, metric, moved)
            for moved in [centres, *(move_centres(rng, centres, radii, metric) for _ in range(3))]
        ]
        assert (inactive_sums == inactive_sums[0]).all()
        assert size.active_count <= size.point_count <= len(points)
        centres = move_centres(rng, centres, radii / 2, metric)
        radii = radii / 2


def test_select_active_points_omits_points_far_from_the_bisector(create_backend):
    backend = create_backend()
    metric = create_unit_metric(1)
    centres = np.array([[1000.0], [3000.0]])
    partition = load_points_into(backend, np.arange(4000, dtype=np.uint16)[:, None])
    selection, size = backend.select_active_points(partition, metric, centres, np.array([30.0, 10.0]), 1)
    assert 41 <= size.active_count == size.point_count <= 45  # The bisector can move from 1980 to 2020.
    assert backend.compute_cluster_sums(selection, metric, centres)[:, -1].sum() == size.point_count


def test_select_active_points_returns_the_source_if_the_copy_is_too_large(create_backend):
    backend = create_backend()
    partition = load_points_into(backend, np.arange(4000, dtype=np.uint16)[:, None])
    centres = np.array([[1000.0], [3000.0]])
    selection, size = backend.select_active_points(partition, create_unit_metric(1), centres, np.full(2, 900.0), 0.2)
    assert selection is partition
    assert (size.point_count, size.copied_bytes) == (4000, 0)
    assert 1801 <= size.active_count <= 4000


def test_an_empty_selection_supports_every_operation(create_backend):
    backend = create_backend()
    metric = create_unit_metric(1)
    centres = np.array([[0.0], [9000.0]])
    partition = load_points_into(backend, np.arange(600, dtype=np.uint16)[:, None])
    for _ in range(2):
        partition, size = backend.select_active_points(partition, metric, centres, np.ones(2), 1)
        partition = backend.merge_partitions([partition, partition])
        assert size.point_count == 0
        assert not backend.compute_cluster_sums(partition, metric, centres).any()


def test_merge_partitions_adds_loaded_selected_and_pickled_partitions(create_backend, tmp_path):
    backend = create_backend()
    points, _, metric, centres = generate_problem(np.random.default_rng(0), (np.uint16, False), 3, 5, 5000)
    loaded = load_points_into(backend, points, None, metric)
    spilled = load_points_into(backend, points[:700], None, metric, tmp_path)
    selected, _ = backend.select_active_points(loaded, metric, centres, np.full(5, 300.0), 2)
    partitions = [loaded, spilled, selected]
    expected = sum(backend.compute_cluster_sums(partition, metric, centres) for partition in partitions)
    backend, partitions = pickle.loads(pickle.dumps((backend, partitions)))
    merged = backend.merge_partitions(partitions)
    np.testing.assert_array_equal(backend.compute_cluster_sums(merged, metric, centres), expected)


def test_get_host_partition_returns_the_loaded_points(create_backend):
    backend = create_backend()
    points = np.arange(1200, dtype=np.uint16).reshape(-1, 2)
    blocks = load_points(backend.get_host_partition(load_points_into(backend, points))).blocks
    assert blocks.totals.sum(axis=0).tolist() == [*points.sum(axis=0), 600]
