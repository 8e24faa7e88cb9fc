import numpy as np
import pytest
from helpers import make_multispectral_image
from hypothesis import given, settings
from hypothesis import strategies as st

import distseg
from distseg.scan.saturation import measure_peaks

LEVEL = 16_000


def add_saturation(image, row_count=3, level=LEVEL):
    """Saturate the first band in `row_count` rows, and the second band in half of those pixels."""
    image = image.copy()
    image[:row_count, :, 0] = image[:row_count, ::2, 1] = level
    return image


@settings(max_examples=40)
@given(st.integers(1, 900), st.integers(1, 4), st.sampled_from([1, 2, 3, 60_000]))
def test_measure_peaks_finds_smallest_second_largest_and_largest(point_count, band_count, value_count):
    points = np.random.default_rng(point_count).integers(value_count, size=(point_count, band_count), dtype=np.uint16)
    expected = [(values[0], values[-2:][0], values[-1]) for values in map(np.unique, points.T)]
    np.testing.assert_array_equal(measure_peaks(points).T, expected)


@pytest.mark.parametrize("options", [{}, {"preset": "thematic", "mnf": 3}, {"context": 1}], ids=str)
def test_fit_excludes_saturated_pixels_as_if_they_were_masked(options):
    image = add_saturation(make_multispectral_image(64))
    result = distseg.segment(image, k_max=6, chunks=30, **options)
    expected = distseg.fit(image, k_max=6, mask=image[..., 0] != LEVEL, **options)
    assert result.model.summary()["sweep"] == expected.summary()["sweep"]
    assert result.model.pixels == 64 * 64
    assert "excluded 192 saturated pixels, whose value of 16000" in result.notes[0]
    assert result.labels.values.all()


@pytest.mark.parametrize(
    ("image", "options"),
    [
        pytest.param(add_saturation(make_multispectral_image(64)), {"outliers": "keep"}, id="kept"),
        pytest.param(add_saturation(make_multispectral_image(64), 7), {}, id="over a tenth"),
        pytest.param(add_saturation(make_multispectral_image(64) // 500), {}, id="few values"),
        pytest.param(
            add_saturation(
                make_multispectral_image(64) // 20 + 15_500,
                3,
                15_500 + make_multispectral_image(64)[..., :2].max() // 20,
            ),
            {},
            id="no gap",
        ),
        pytest.param(
            np.pad(make_multispectral_image(64), ((0, 3), (0, 0), (0, 0)), constant_values=LEVEL), {}, id="constant"
        ),
        pytest.param(add_saturation(make_multispectral_image(64) / np.float32(100), 3, 255), {}, id="white"),
    ],
)
def test_fit_keeps_bright_pixels_that_are_not_saturated(image, options):
    assert distseg.fit(image, k=2, **options).counts.sum() == image[..., 0].size


def test_fit_keeps_white_background_of_real_slide(data):
    model = distseg.fit(data / "micro/CMU-1-Small-Region.svs", k=2)
    assert model.counts.sum() == model.pixels


def test_default_map_of_saturated_real_scene_agrees_with_reference(data):
    scene = data / "chiapas/LE70220492002106EDC00_stack.gtif"
    polygons = data / "chiapas/training_data.shp"
    model = distseg.fit(scene, bands="1-6")
    distseg.legend(model, scene, "legend.csv", reference=polygons)
    distseg.apply(model, scene, "labels.tif", legend="legend.csv")
    assert distseg.assess("labels.tif", polygons).kappa >= 0.4
