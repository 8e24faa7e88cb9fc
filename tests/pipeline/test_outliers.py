import numpy as np
import pytest
from helpers import make_multispectral_image

import distseg

HOT_PIXELS = (np.array([3, 17, 40, 41, 90]), np.array([5, 60, 40, 41, 2]))


def add_hot_pixels(image, value):
    hot_image = image.copy()
    hot_image[HOT_PIXELS] = value
    return hot_image


def mask_hot_pixels(image):
    masked_image = np.ma.masked_array(image)
    masked_image[HOT_PIXELS] = np.ma.masked
    return masked_image


@pytest.mark.parametrize(
    "options", [{"k_max": 9}, {"k": 4}, {"k": 4, "centre": "median", "init": "kmeans++"}, {"k": 4, "index": "dunn-11"}]
)
def test_fit_excludes_hot_pixels_as_if_they_were_masked(options):
    image = make_multispectral_image()
    result = distseg.segment(add_hot_pixels(image, 60_000), chunks=40, **options)
    expected = distseg.fit(mask_hot_pixels(image), outliers="keep", **options)
    assert result.model.summary()["sweep"] == expected.summary()["sweep"]
    assert result.model.pixels == 96 * 96
    assert result.model.sample is None
    assert "excluded 5 outlying pixels" in result.notes[0]
    assert (result.labels.values[HOT_PIXELS] == result.k).all()


def test_fit_excludes_hot_pixels_from_histogram_and_on_cluster(cluster):
    colours = np.array([[10, 20, 30], [40, 20, 10], [20, 60, 20]], np.uint8)
    image = add_hot_pixels(colours[np.indices((1100, 1100)).sum(axis=0) % 3], 255)
    assert distseg.info(image)["plan"]["counted"]
    model = distseg.fit(image, scheduler=cluster.scheduler_address)
    np.testing.assert_array_equal(model.centres, colours)
    assert model.counts.sum() == 1100**2 - 5


def test_outliers_keep_gives_hot_pixels_a_class():
    model = distseg.fit(add_hot_pixels(make_multispectral_image(), 60_000), k=4, outliers="keep")
    assert model.counts[-1] == 5


def test_fit_keeps_class_of_one_hundred_pixels():
    image = np.tile(make_multispectral_image(100), (4, 4, 1))
    image[:10, :10] = 60_000
    assert distseg.fit(image, k=3).counts[-1] == 100


def test_fit_keeps_outliers_when_fixed_k_needs_them():
    image = add_hot_pixels(np.tri(96, dtype=np.uint8), 200)
    assert distseg.fit(image, k=3).centres.ravel().tolist() == [0, 1, 200]
    assert distseg.fit(image).centres.ravel().tolist() == [0, 1]


def test_fit_repeats_sweep_at_most_three_times():
    image = np.tri(96, dtype=np.uint16)
    image[0, 1:6] = 8 ** np.arange(1, 6)
    assert distseg.fit(image, k=2).counts.sum() >= 96 * 96 - 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["l7_nc", "l8_elkton", "s2_mixed"])
def test_hot_pixels_leave_k_of_real_scene_unchanged(data, name):
    raster = distseg.open_raster(data / "multi" / name).compute()
    hot_raster = raster.copy(deep=True)
    indices = np.random.default_rng(0).choice(np.flatnonzero(raster["valid"]), 5, replace=False)
    hot_raster.values[np.unravel_index(indices, raster.shape[:2])] = (
        10 * raster.values.max().astype(float) if raster.dtype.kind == "f" else np.iinfo(raster.dtype).max
    )
    assert distseg.fit(hot_raster).k == distseg.fit(raster).k
