import json
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from click.testing import CliRunner
from helpers import UTM, write_image
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import distseg
from distseg.cli.commands import cli
from distseg.postprocessing.accuracy import compute_adjusted_rand_index, compute_kappa, estimate_from_sample


def create_points(rows, columns, classes):
    x, y = UTM["transform"] @ (np.add(columns, 0.5), np.add(rows, 0.5))
    return gpd.GeoDataFrame({"class": classes}, geometry=shapely.points(x, y), crs=UTM["crs"]).to_crs(4326)


@settings(max_examples=6)
@given(st.integers(0, 2**32), st.sampled_from([1, 700]))
def test_assess_agrees_with_scikit_learn(seed, spacing):
    generator = np.random.default_rng(seed)
    labels = generator.integers(5, size=(20, 300), dtype=np.uint16) * spacing
    truth = np.where(generator.random(labels.shape) < 0.6, labels, generator.integers(6, size=labels.shape) * spacing)
    assessment = distseg.assess(labels, truth, chunks=256)
    predicted, expected = (array[(labels > 0) & (truth > 0)] for array in (labels, truth))
    np.testing.assert_array_equal(assessment.confusion_matrix, metrics.confusion_matrix(expected, predicted).T)
    assert assessment.overall_accuracy == pytest.approx(metrics.accuracy_score(expected, predicted))
    assert assessment.kappa == pytest.approx(metrics.cohen_kappa_score(expected, predicted))
    assert assessment.adjusted_rand_index == pytest.approx(metrics.adjusted_rand_score(expected, predicted))
    scores = metrics.precision_recall_fscore_support(expected, predicted, average=None, zero_division=np.nan)
    np.testing.assert_allclose([assessment.users_accuracy, assessment.producers_accuracy], scores[:2])


def test_measures_do_not_overflow_on_gigapixel_counts():
    matrix = np.array([[3, 1], [1, 3]]) * 10**11
    assert (compute_kappa(matrix), compute_adjusted_rand_index(matrix)) == pytest.approx((0.5, 0.25))


def test_assess_reproduces_worked_example_of_olofsson():
    """Section 5 of Olofsson et al. (2014). Each pixel here stands for 50,000 of theirs, which have 0.09 ha."""
    matrix = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    labels = np.repeat([1, 2, 3, 4], [4, 3, 64, 129]).astype(np.uint8)[None]
    map_classes, true_classes = (indices.ravel().repeat(matrix.ravel()) + 1 for indices in np.indices(matrix.shape))
    points = create_points(0, labels[0].searchsorted(map_classes), true_classes)
    assessment = distseg.assess(write_image("map.tif", labels, **UTM), points, report="page.html")
    np.testing.assert_array_equal(assessment.confusion_matrix, matrix)
    overall, users, producers, area = assessment.estimates
    hectares = np.array(area) / 100 * 50_000 * 0.09
    np.testing.assert_allclose(hectares, [[21_158, 11_686, 285_770, 581_386], [6158, 3756, 15_510, 16_282]], atol=0.6)
    assert np.round(overall, 2).tolist() == [0.95, 0.02]
    assert np.round(users, 2).tolist() == [[0.88, 0.73, 0.93, 0.96], [0.07, 0.10, 0.04, 0.02]]
    assert np.round(producers.value, 2).tolist() == [0.75, 0.85, 0.93, 0.96]
    assert "94.7% +/- 1.8%" in Path("page.html").read_text("utf-8")


def test_producers_interval_agrees_with_resampling():
    matrix = np.array([[660, 0, 50], [30, 550, 80], [40, 25, 1530]])
    areas = np.array([2.0, 1.5, 6.0])
    generator = np.random.default_rng(0)
    samples = generator.multinomial(matrix.sum(axis=1), matrix / matrix.sum(axis=1)[:, None], (2000, 3))
    spread = np.std([estimate_from_sample(sample, areas).producers_accuracy.value for sample in samples], axis=0)
    np.testing.assert_allclose(estimate_from_sample(matrix, areas).producers_accuracy.ci95, 1.96 * spread, rtol=0.05)


def test_assess_gives_change_in_area_across_grids():
    first = write_image("first.tif", np.repeat([[1, 1, 2, 2]], 4, axis=0).astype(np.uint8), **UTM)
    coarse = UTM | {"transform": UTM["transform"] @ rasterio.Affine.scale(2)}
    second = write_image("second.tif", np.array([[1, 2], [0, 9]], np.uint8), nodata=9, **coarse)
    result = CliRunner().invoke(cli, ["assess", first, second, "--table", "change.csv", "--json"])
    summary = json.loads(result.stdout)
    assert summary["classes"] == ["1", "2", "0"]
    assert summary["area_matrix"] == [[400, 0, 400], [0, 400, 0], [0, 0, 0]]
    assert pd.read_csv("change.csv", index_col=0).loc["1"].tolist() == [400, 0, 400, 800, 0.5]


def test_assess_without_matching_names_gives_only_rand_index():
    labels = write_image("map.tif", np.array([[1, 1, 2, 0]], np.uint8), **UTM)
    summary = distseg.assess(labels, create_points(0, [0, 1, 2, 3], list("aabb"))).summary()
    assert (summary["overall_accuracy"], summary["kappa"], summary["adjusted_rand_index"]) == (None, None, 1)
    assert "name its classes with a legend" in summary["notes"][0]
    assert "1 reference samples lie on nodata" in summary["notes"][1]


def test_assess_estimates_no_area_from_unsampled_class():
    labels = write_image("map.tif", np.array([[1, 1, 2]], np.uint8), **UTM)
    assessment = distseg.assess(labels, create_points(0, [0, 1], [1, 2]))
    assert (assessment.estimates, assessment.overall_accuracy) == (None, 0.5)
    assert "no point lies in the map's classes: 2" in assessment.notes[0]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (np.ones((40, 40, 3), np.uint8), "has 3 bands"),
        (np.full((40, 40), 0.5), "fractional values"),
        (np.arange(1600).reshape(40, 40), "more than 1,000 distinct values"),
        (np.zeros((40, 40), np.uint8), "check that they overlap"),
        (np.ones((40, 13), np.uint8), "not a pyramid level"),
        (gpd.GeoDataFrame({"cover": ["a"]}, geometry=[shapely.box(0, 0, 9, 9)]), "its fields are: cover"),
        (gpd.GeoDataFrame({"class": ["a"]}, geometry=[shapely.box(0, 0, 160, 9)]), "full resolution"),
    ],
)
def test_assess_refuses_unsuitable_reference(reference, message):
    with pytest.raises(distseg.InputError, match=message):
        distseg.assess(np.ones((40, 40), np.uint8), reference)
