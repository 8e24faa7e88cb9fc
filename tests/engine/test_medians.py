"""Median centres and absolute distances."""

import numpy as np
import oracle
import pytest
from helpers import make_multispectral_image
from hypothesis import given, settings
from hypothesis import strategies as st

import distseg

VARIANTS = [("median", "euclidean"), ("mean", "absolute"), ("median", "absolute")]


@settings(max_examples=50)
@given(st.integers(0, 2**32), st.sampled_from(VARIANTS), st.sampled_from(["u1", "i2", "u4"]), st.integers(2, 31))
def test_segment_equals_the_oracle(seed, variant, dtype, bits):
    rng = np.random.default_rng(seed)
    limits = np.iinfo(dtype)
    points = (rng.integers(2 ** min(bits, limits.bits), size=(700, rng.integers(1, 4))) + limits.min).astype(dtype)
    image = points.reshape(20, 35, -1)
    options = {"band_axis": -1, "nodata": "none"}
    result = distseg.segment(image, k_max=6, centre=variant[0], distance=variant[1], **options)
    expected = oracle.run_sweep(points, 6, median=variant[0] == "median", absolute=variant[1] == "absolute")
    assert {
        k: (clustering.fitted.tolist(), clustering.iterations, clustering.cycled)
        for k, clustering in result.model.sweep.items()
    } == {
        k: (clustering.centres.tolist(), clustering.iterations, clustering.cycled) for k, clustering in expected.items()
    }
    np.testing.assert_array_equal(result.labels.values.ravel(), oracle.compute_labels(expected[result.k]))


@pytest.mark.parametrize(("centre", "distance"), VARIANTS)
def test_validity_uses_the_same_distance_for_points_and_between_centres(centre, distance):
    image = make_multispectral_image()
    result = distseg.segment(image, k=4, centre=centre, distance=distance)
    order = 2 if distance == "euclidean" else 1
    clustering = result.model.sweep[4]
    centres = clustering.centres
    points = image.reshape(-1, 6)
    labels = result.labels.values.ravel() - 1
    intra = np.square(np.linalg.norm(points - centres[labels], order, axis=1)).mean()
    inter = np.linalg.norm(centres[:, None] - centres, order, axis=2)[np.triu_indices(4, 1)].min() ** 2
    assert clustering.validity == pytest.approx(intra / inter, rel=1e-12)
    expected_means = [points[labels == label].mean(axis=0) for label in range(4)]
    np.testing.assert_allclose(clustering.means, expected_means, rtol=1e-14)


CYCLES = {
    "centre": ("median", 2, "4 19 6 11; 1 13 3 5; 4 13 14 16; 1 3 3 19; 17 7 1 4; 5 8 19 5"),
    "distance": (
        "absolute",
        3,
        "17 10 17 7 13; 15 16 9 7 11; 10 8 0 15 3; 15 10 5 12 9; 7 1 7 8 18; 0 19 4 14 16; 11 14 0 5 1; "
        "3 1 10 15 5; 1 8 18 19 9; 10 3 10 17 17",
    ),
}


@pytest.mark.parametrize("option", CYCLES)
def test_segment_stops_at_a_cycle_and_reports_it(option):
    """These points cycle when the first K of them are the start, which one of these seeds draws."""
    value, k, rows = CYCLES[option]
    image = np.array([[row.split() for row in rows.split(";")]], np.uint8)
    options = {"k": k, "init": "random", "band_axis": -1, "workers": 1, option: value}
    results = (distseg.segment(image, seed=seed, **options) for seed in range(2000))
    result = next(result for result in results if result.model.sweep[k].cycled)
    assert "cycle" in result.notes[0]
    np.testing.assert_array_equal(np.bincount(result.labels.values[0])[1:], result.model.counts)
