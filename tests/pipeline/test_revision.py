"""Gaussian refinement, merging by adjacency and the preset, against plain NumPy."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from helpers import UTM, make_multispectral_image, make_rgb_image, make_volume, read_labels, write_image
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score

import distseg
from distseg.cli.commands import cli
from distseg.core.options import PRESETS
from distseg.method import refinement
from distseg.method.adjacency import iterate_groupings
from distseg.models.serialization import parse_model

IMAGE = make_multispectral_image(64)
VALID = np.random.default_rng(0).random(IMAGE.shape[:2]) < 0.9
MASKED_IMAGE = np.ma.masked_array(IMAGE, np.repeat(~VALID[..., None], 6, axis=2))


def refine_by_brute_force(points, labels):
    """Return the (point, class) log posteriors, up to a constant for each point, and the iteration count."""

    def estimate_classes(labels):
        members = [points[labels == label] for label in np.unique(labels)]
        priors = np.array([len(member) for member in members]) / len(points)
        covariances = np.array([np.atleast_2d(np.cov(member.T, bias=True)) for member in members])
        covariances += refinement.POOLED_COVARIANCE_FRACTION * np.average(covariances, 0, priors)
        covariances += np.eye(points.shape[1]) * (1e-9 * covariances + 1 / 12)
        densities = [
            multivariate_normal(m.mean(axis=0), c).logpdf(points) for m, c in zip(members, covariances, strict=True)
        ]
        return np.transpose(densities) + np.log(priors), priors @ (
            np.log(priors) - np.linalg.slogdet(covariances)[1] / 2
        )

    next_scores, next_likelihood = estimate_classes(labels)
    for iteration in itertools.count(1):
        scores, likelihood = next_scores, next_likelihood
        next_scores, next_likelihood = estimate_classes(scores.argmax(axis=1))
        if next_likelihood - likelihood < refinement.MIN_GAIN or iteration == refinement.MAX_ITERATIONS:
            return scores, iteration


def compute_modularity(labels, axes=(0, 1)):
    pairs = np.hstack([[np.delete(labels, end, axis).ravel() for end in (0, -1)] for axis in axes])
    pairs = pairs[:, pairs.all(axis=0)]
    return np.mean(pairs[0] == pairs[1]) - ((np.bincount(pairs.ravel()) / pairs.size) ** 2).sum()


def assert_describes_labels(clustering, points, labels):
    np.testing.assert_array_equal(clustering.counts, np.bincount(labels)[1:])
    np.testing.assert_allclose(clustering.means, [points[labels == i + 1].mean(axis=0) for i in range(clustering.k)])
    assert (np.diff(clustering.means.sum(axis=1)) >= 0).all()


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., :1], make_rgb_image(64)], ids=["six bands", "one band", "rgb"])
def test_refinement_and_its_confidence_equal_brute_force(image):
    points = image.reshape(-1, image.shape[2]).astype(float)
    scores, iteration_count = refine_by_brute_force(points, distseg.segment(image, k=4).labels.values.ravel())
    result = distseg.segment(image, "labels.tif", k=4, refine="gaussian", confidence="confidence.tif")
    labels = result.labels.values.ravel()
    clustering = result.model.get_clustering()
    assert adjusted_rand_score(labels, scores.argmax(axis=1)) == 1
    assert clustering.refinement_iterations == iteration_count
    assert_describes_labels(clustering, points, labels)
    np.testing.assert_allclose(clustering.radii**2, [points[labels == i + 1].var(axis=0).sum() for i in range(4)])
    margins = np.diff(np.sort(scores)[:, -2:]).ravel()
    confidence = distseg.open_raster("confidence.tif").values.ravel()
    np.testing.assert_allclose(confidence, (100 * (1 - np.exp(-margins))).clip(1), atol=0.501)


def test_refinement_separates_elongated_classes_that_kmeans_cuts():
    rng = np.random.default_rng(0)
    expected = np.arange(4096) < 1000
    image = (
        rng.normal(size=(4096, 2)) * np.where(expected[:, None], 15, [150, 10]) + 2000 + np.outer(expected, [300, 150])
    )
    image = image.astype(np.uint16).reshape(64, 64, 2)
    assert adjusted_rand_score(expected, distseg.segment(image, k=2).labels.values.ravel()) < 0.6
    assert adjusted_rand_score(expected, distseg.segment(image, k=2, refine="gaussian").labels.values.ravel()) > 0.99


@pytest.mark.parametrize(
    "options", [{"refine": "gaussian", "k": 3}, {"preset": "thematic"}, {"mnf": 4, "k": 3}], ids=str
)
def test_fit_accepts_constant_classes_and_dependent_bands(options):
    band = IMAGE[..., 3].copy()
    band[:20] = 9000
    image = np.dstack([band, band, 2 * band, np.full_like(band, 7)])
    labels = distseg.segment(image, **options | {"majority": 0}).labels.values
    assert (labels[:20] == labels.max()).all()
    assert (labels[20:] < labels.max()).all()
    assert distseg.segment(np.full((9, 9, 4), 7, np.uint16), **options | {"k": None}).k == 1


def test_refinement_keeps_kmeans_classes_if_one_would_be_empty():
    image = np.where(np.arange(4096) < 4095, 10, 11).astype(np.uint16).reshape(64, 64)
    image[0, :2] = 9
    sums = refinement.ClassProducts(np.array([[10, 1], [33, 3]], object), np.array([[[100]], [[365]]], object))
    emptied = refinement.ClassProducts(np.array([[0, 0], [43, 4]], object), np.array([[[0]], [[465]]], object))
    assert refinement.run_refinement(lambda gaussians: emptied, sums, np.zeros(1)) is None
    model = distseg.fit(image, k=3, refine="gaussian", outliers="keep")
    assert model.counts.tolist() == [2, 4093, 1]
    assert "not refined" in model.notes[0]


def test_refinement_reduces_many_bands_first():
    image = np.dstack([IMAGE, IMAGE[::-1]])
    assert distseg.fit(image, k=3, refine="gaussian").features == [f"PC{i}" for i in range(1, 11)]
    assert len(distseg.fit(image, k=3, refine="gaussian", pca=12).features) == 12
    with pytest.raises(distseg.InputError, match=r"refine='gaussian' takes at most 64 features.* has 72"):
        distseg.fit(np.tile(image, 6), refine="gaussian", pca=36, context=1, band_axis=-1)


def test_iterate_groupings_merges_the_pair_that_gains_most():
    pair_counts = np.array([[4, 0, 6, 1], [0, 5, 0, 3], [0, 0, 4, 0], [0, 0, 0, 5]])
    groupings = list(iterate_groupings(pair_counts))
    assert [grouping.classes.tolist() for grouping in groupings] == [[0, 1, 2, 3], [0, 1, 0, 2], [0, 1, 0, 1]]
    assert groupings[-1].modularity == pytest.approx(27 / 28 - (29 / 56) ** 2 - (27 / 56) ** 2)


def test_adjacency_rule_merges_greedily_and_chooses_largest_modularity():
    model = distseg.fit(MASKED_IMAGE, rule="adjacency", k_max=7, chunks=23)
    labels = distseg.segment(MASKED_IMAGE, k=7).labels.values
    modularities = {}
    for k in range(7, 1, -1):
        actual = model.predict(MASKED_IMAGE, k=k).values
        assert adjusted_rand_score(labels.ravel(), actual.ravel()) == 1
        assert_describes_labels(model.sweep[k], IMAGE[VALID], actual[VALID])
        modularities[k] = compute_modularity(labels)
        merges = (np.where(labels == a, b, labels) for a, b in itertools.combinations(np.unique(labels)[1:], 2))
        labels = max(merges, key=compute_modularity)
    assert {k: model.sweep[k].scores["modularity"] for k in modularities} == pytest.approx(modularities)
    assert (model.k, model.rule) == (max(modularities, key=modularities.get), "adjacency")
    fixed = distseg.segment(MASKED_IMAGE, rule="adjacency", k=5, k_max=7)
    np.testing.assert_array_equal(fixed.labels, model.predict(MASKED_IMAGE, k=5))


@pytest.mark.parametrize("options", [{}, {"mnf": 3, "context": 1, "sample": 3000}], ids=str)
def test_preset_is_independent_of_chunks_and_processes(options, cluster):
    path = write_image(Path("scene.tif").absolute(), MASKED_IMAGE.filled(0), nodata=0, **UTM)
    options = {"preset": "thematic", "k_max": 6, **options}
    expected = distseg.segment(path, **options)
    for execution in [{"chunks": 13}, {"chunks": 40, "scheduler": cluster.scheduler_address}]:
        actual = distseg.segment(path, **options, **execution)
        assert actual.model.to_json() == expected.model.to_json()
        np.testing.assert_array_equal(actual.labels, expected.labels)


@pytest.mark.slow
def test_refinement_of_counted_and_spilled_points_equals_that_of_plain_ones():
    image = make_rgb_image(100)
    tiled = np.tile(image, (11, 11, 1))
    assert distseg.info(tiled)["plan"]["counted"]
    options = {"k": 3, "refine": "gaussian"}
    np.testing.assert_array_equal(distseg.fit(tiled, **options).centres, distseg.fit(image, **options).centres)
    large = np.tile(IMAGE, (40, 40, 1))
    assert distseg.info(large, memory_limit="430MB")["plan"]["spilled"]
    spilled = distseg.fit(large, memory_limit="430MB", **options)
    np.testing.assert_array_equal(spilled.centres, distseg.fit(IMAGE, **options).centres)


def test_saved_preset_model_reproduces_every_output():
    write_image("scene.tif", IMAGE, **UTM)
    result = distseg.segment(
        "scene.tif", "a.tif", preset="thematic", table="a.csv", report="a.html", confidence="ac.tif"
    )
    fitted = distseg.fit("scene.tif", "fit.json", preset="thematic")
    assert distseg.Model.load("fit.json").to_json() == fitted.to_json() == result.model.to_json()
    distseg.apply("fit.json", "scene.tif", "b.tif", table="b.csv", confidence="bc.tif")
    assert [
        Path(f"a{suffix}").read_bytes() == Path(f"b{suffix}").read_bytes() for suffix in (".csv", ".tif", "c.tif")
    ] == [True] * 3
    assert "modularity" in Path("a.html").read_text("utf-8")
    for k in (fitted.k, 9):
        labels = fitted.predict(IMAGE, k=k, majority=0).values.ravel()
        assert_describes_labels(fitted.sweep[k], IMAGE.reshape(-1, 6), labels)
    assert f"Only K = {fitted.k} of the model is refined" in distseg.apply(fitted, IMAGE, k=9).notes[0]


@pytest.mark.parametrize("key", ["means", "factors", "biases", "merged_classes", "merged_centres"])
def test_parse_model_rejects_classifier_of_wrong_shape(key):
    document = json.loads(distseg.fit(IMAGE, preset="thematic", k=2, k_max=3).to_json())
    next(node for node in (document["sweep"][0]["gaussians"], document["sweep"][1], document) if key in node)[key].pop()
    with pytest.raises(ValueError, match=f"`{key}`"):
        parse_model(document)


def test_preset_merges_no_classes_of_one_band():
    assert distseg.fit(IMAGE[..., 0], preset="thematic").rule == "marriott"
    assert distseg.fit(IMAGE[..., 0], preset="thematic", rule="adjacency").rule == "adjacency"


def test_explicit_options_override_preset():
    expected = distseg.segment(IMAGE, **PRESETS["thematic"]).model
    assert distseg.fit(IMAGE, preset="thematic").to_json() == expected.to_json()
    assert distseg.fit(IMAGE, preset="thematic", index="elbow", k_max=4).rule == "global"
    assert distseg.fit(IMAGE[:16, :16], band_axis=-1, preset="thematic", k=30).k == 30
    flags = ["--preset=thematic", "--rule=auto", "--refine=none", "--majority=0", "--k-max=6"]
    write_image("scene.tif", IMAGE, **UTM)
    assert CliRunner().invoke(cli, ["segment", "scene.tif", "-o", "labels.tif", "-q", *flags]).exit_code == 0
    np.testing.assert_array_equal(read_labels("labels.tif"), distseg.segment(IMAGE, k_max=6).labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refine": "gaussian", "distance": "absolute"}, "refine='gaussian' needs Euclidean distances"),
        ({"rule": "adjacency", "index": "elbow"}, "cannot use index='elbow'"),
        ({"preset": "best"}, "preset='best' is invalid; use one of thematic"),
    ],
)
def test_fit_rejects_conflicting_options(options, message):
    with pytest.raises(distseg.InputError, match=message):
        distseg.fit(IMAGE, **options)


def test_adjacency_rule_pairs_slices_and_not_dates():
    movie = make_volume((2, 5, 20, 20))
    data_array = xr.DataArray(movie, dims=("time", "z", "y", "x"))
    model = distseg.fit(data_array, rule="adjacency", k_max=4, chunks=9)
    labels = model.predict(data_array, k=4).values
    assert model.sweep[4].scores["modularity"] == pytest.approx(compute_modularity(labels, axes=(1, 2, 3)))
    options = {"preset": "thematic", "rule": "adjacency", "mnf": 1, "context": 1, "k_max": 4}
    expected = distseg.segment(data_array, **options).labels
    np.testing.assert_array_equal(distseg.segment(data_array, chunks=9, **options).labels, expected)


def test_shared_model_counts_no_neighbours_across_scenes():
    scenes = [write_image(f"{name}.tif", image, **UTM) for name, image in {"a": IMAGE[:32], "b": IMAGE[32:]}.items()]
    distseg.batch(scenes, "output", shared=True, rule="adjacency", k_max=4)
    model = distseg.Model.load("output/shared.model.json")
    labels = np.insert(model.predict(IMAGE, k=4).values, 32, 0, axis=0)
    assert model.sweep[4].scores["modularity"] == pytest.approx(compute_modularity(labels))
