import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import UTM, make_multispectral_image, write_image
from reproduce_papers import generate_synthetic_image

import distseg
from distseg.method.clustering import Clustering, Units, add_curve_scores
from distseg.method.k_selection import select_k


def create_sweep(*validities, bands=2):
    """Return a sweep from K = 2 whose centres lie 1 apart, so that each validity is the mean error."""
    units = Units(np.ones(bands), np.zeros(bands), (np.ones(bands), np.zeros(bands)))
    return add_curve_scores(
        {
            k: Clustering(np.outer(range(k), np.eye(bands)[0]), np.ones(k, int), np.full(k, value), 1, units)
            for k, value in enumerate(validities, 2)
        }
    )


@pytest.mark.parametrize(
    ("sweep", "rule", "k_min", "expected"),
    [
        (create_sweep(0.1, 0.5, 0.3, 0.2, 0.4), "global", 2, (2, "global")),
        (create_sweep(0.1, 0.5, 0.3, 0.2, 0.4), "global", 3, (5, "global")),
        (create_sweep(0.1, 0.5, 0.3, 0.2, 0.4), "modified", 2, (5, "modified")),
        (create_sweep(0.1, 0.5, 0.3, 0.2, 0.4), "modified", 6, (6, "modified")),
        (create_sweep(0.1, 0.2, 0.3), "modified", 2, (2, "modified")),
        (create_sweep(0.1, 0.5, 0.3, 0.2, 0.4), "auto", 2, (5, "modified")),
        (create_sweep(1 / 64, 0.5, 0.3), "auto", 2, (2, "global")),
        (create_sweep(1 / 63, 0.5, 0.3), "auto", 2, (4, "modified")),
        (create_sweep(0.1, 0.5, 0.0), "auto", 2, (4, "global")),
        (create_sweep(9.0, 2.0, 1.0, 0.9, 0.8, bands=1), "auto", 2, (3, "marriott")),
        (create_sweep(9.0, 4.0, 2.0, 1.5, 1.0, bands=1), "auto", 2, (2, "marriott")),
        (create_sweep(9.0, 4.0, 2.0, 1.5, 1.0, bands=1), "auto", 3, (3, "marriott")),
    ],
)
def test_select_k_follows_each_rule(sweep, rule, k_min, expected):
    assert select_k(sweep, "ray-turi", rule, k_min)[:2] == expected


def test_defaults_find_the_true_k_of_synthetic_images():
    rng = np.random.default_rng(0)
    success_counts = {
        k: sum(distseg.fit(generate_synthetic_image(rng, rng.uniform(1, 3, k), 128)).k == k for _ in range(40))
        for k in (2, 3, 4, 9, 16)
    }
    assert sum(success_counts.values()) >= 190


@pytest.mark.parametrize("true_k", [2, 3, 4, 5])
def test_select_k_finds_overlapping_modes_of_one_band(true_k):
    rng = np.random.default_rng(true_k)
    image = rng.normal(100 + 40 * rng.integers(true_k, size=(100, 100)), 10).astype(np.uint16)
    model = distseg.fit(image)
    assert (model.k, model.rule) == (true_k, "marriott")


def test_report_shows_the_marriott_curve_and_its_range():
    distseg.segment(make_multispectral_image(32)[..., 0], report="report.html", k_max=8)
    assert re.search(r"marriott score of each K; smaller.*only K = 2 to", Path("report.html").read_text("utf-8"), re.S)


def test_select_k_does_not_approach_the_distinct_value_count_of_one_band():
    image = np.random.default_rng(0).normal(100, 4, (200, 200)).clip(86, 114).astype(np.uint8)
    assert distseg.fit(image).k == 2


def test_select_k_finds_nuclei_and_background(data):
    assert distseg.fit(tifffile.imread(data / "labelled/nuclei.tif").squeeze()).k == 2


def add_artifacts(image, artifact):
    if artifact == "hot pixels":
        image[50::60, 40::70] = 65535
    else:
        image[{"collar": np.s_[:, :60], "hole": np.s_[60:160, 60:160]}[artifact]] = 65535 if artifact == "hole" else 0
    return write_image("scene.tif", image, **UTM)


@pytest.mark.parametrize("artifact", ["hot pixels", "collar", "hole"])
def test_select_k_ignores_hot_pixels_and_fill(artifact):
    assert distseg.fit(add_artifacts(make_multispectral_image(256), artifact)).k > 3


@pytest.mark.parametrize("artifact", ["hot pixels", "collar", "hole"])
def test_select_k_ignores_hot_pixels_and_fill_in_a_real_scene(data, artifact):
    image = tifffile.imread(data / "multi/s2_1024_6band.tif")
    assert distseg.fit(add_artifacts(np.moveaxis(image, np.argmin(image.shape), -1), artifact)).k > 3


def test_a_constant_image_is_one_class():
    result = distseg.segment(np.full((9, 9), 7))
    assert (result.k, result.model.centres.tolist(), np.unique(result.labels).tolist()) == (1, [[7]], [1])
    assert result.model.summary()["sweep"][0]["validity"] is None


def test_a_fixed_k_is_the_sweep_stopped_there():
    np.testing.assert_array_equal(
        distseg.fit(make_multispectral_image(), k=5).centres, distseg.fit(make_multispectral_image()).sweep[5].centres
    )


def test_a_choice_at_k_max_is_reported():
    assert "K = 2 is the largest" in distseg.fit(make_multispectral_image(), k_max=2).notes[0]


def test_fit_rejects_more_classes_than_distinct_points():
    with pytest.raises(distseg.InputError, match="k=12, but the array has only 7 distinct points; use k=7 or less"):
        distseg.fit(np.arange(400).reshape(20, 20) % 7, k=12)
