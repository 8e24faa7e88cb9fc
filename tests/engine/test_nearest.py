import numpy as np
import pytest
from engine_helpers import compute_expected_labels, create_unit_metric

from distseg.engine.nearest import find_nearest_centres, sum_by_nearest_centre


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("extreme", [1e25, -1e38, 1e60, 1e-30])
def test_find_nearest_centres_survives_float32_overflow_and_underflow(extreme, k):
    scale = min(1, abs(extreme))
    points = np.array([[1.0, 0], [extreme, 3], [9, 1], [4, extreme]]) * scale
    centres = np.array([[0.0, 0], [10, 1], [1e12, 0]])[:k] * scale
    metric = create_unit_metric(2)
    np.testing.assert_array_equal(
        find_nearest_centres(points, metric, centres), compute_expected_labels(points, metric, centres)
    )


@pytest.mark.parametrize("clustering_count", [1, 6])
def test_sum_by_nearest_centre_pairs_each_point_with_its_values(clustering_count):
    rng = np.random.default_rng(0)
    points, values = rng.integers(999, size=(2, 3000, 2), dtype=np.uint16)
    metric = create_unit_metric(2)
    centre_sets = [rng.uniform(0, 999, (k, 2)) for k in range(2, 2 + clustering_count)]
    expected = [
        [*values[is_member].sum(axis=0), is_member.sum()]
        for centres in centre_sets
        for is_member in compute_expected_labels(points, metric, centres) == np.arange(len(centres))[:, None]
    ]
    assert sum_by_nearest_centre(points, values, None, metric, centre_sets).tolist() == expected
