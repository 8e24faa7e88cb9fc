import dask.array as da
import numpy as np
import pytest
import rasterio
from click.testing import CliRunner
from helpers import UTM, make_multispectral_image, read_labels, read_pixels, write_image

import distseg
from distseg import InputError
from distseg.cli.commands import cli

IMAGE = make_multispectral_image(48) + 1
NAMES = ["blue", "green", "red", "nir", "swir16", "swir22"]


def write_scene(values=IMAGE, scale=1e-4, offset=0):
    with rasterio.open(write_image("scene.tif", values, names=NAMES, **UTM), "r+") as file:
        file.scales = [scale] * 6
        file.offsets = [offset] * 6
    return "scene.tif"


def test_indices_follow_their_definitions():
    blue, green, red, nir, swir16, swir22 = np.moveaxis(IMAGE / 10_000, -1, 0)
    pairs = [(nir, red), (green, nir), (green, swir16), (swir16, nir), (nir, swir22)]
    expected = [(first - second) / (first + second) for first, second in pairs]
    expected += [2.5 * (nir - red) / (nir + 6 * red - 7.5 * blue + 1), 1.5 * (nir - red) / (nir + red + 0.5)]
    values, valid = read_pixels(write_scene(IMAGE + 1000, offset=-0.1), bands="ndvi,ndwi,mndwi,ndbi,nbr,evi,savi")
    assert valid.all()
    np.testing.assert_allclose(values, np.dstack(expected).clip(-1, 1), atol=1e-6)


def test_division_by_zero_is_nodata():
    image = IMAGE + 1000
    image[0, :200, 2] = 1000 - np.arange(48)
    image[0, :200, 3] = 1000 + np.arange(48)  # After the offset, red and nir cancel.
    scene = write_scene(image, offset=-0.1)
    for options in [{"bands": "ndvi"}, {"expression": "x=1/(1/(nir+red))"}, {"expression": "x=(1/(nir+red))**0"}]:
        assert np.argwhere(~read_pixels(scene, **options)[1]).tolist() == [[0, column] for column in range(48)]


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ({"expression": "ratio=nir/red"}, [*NAMES, "ratio"]),
        ({"expression": ["ratio=b4/b3", "d='nir'-ndvi"], "bands": "ratio,1-2"}, ["ratio", "blue", "green", "d"]),
        ({"expression": {"ratio": "nir/red", "root": "sqrt(ratio)"}, "bands": "red"}, ["red", "root"]),
    ],
)
def test_expressions_follow_bands_unless_listed_or_used(options, expected_names):
    assert [band["name"] for band in distseg.info(write_scene(), **options)["bands"]] == expected_names


def test_expressions_name_bands_of_lazy_array():
    values, _ = read_pixels(da.from_array(IMAGE, 20), expression=["nir=b4", "red=b3"], bands="ndvi")
    red, nir = IMAGE[..., 2] * 1.0, IMAGE[..., 3] * 1.0
    np.testing.assert_allclose(values[..., 0], (nir - red) / (nir + red), atol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        "open('f')",
        "red.real",
        "[red][0]",
        "red if nir else 1",
        "lambda: red",
        "red ^ 2",
        "abs(x=red)",
        "red +",
        "1",
        "1j*red",
    ],
)
def test_expression_outside_allowlist_is_refused(formula):
    with pytest.raises(InputError, match="is invalid; use a formula"):
        distseg.info(IMAGE, expression=f"x={formula}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expression": "x=" + "-" * 1900 + "red"}, "at most"),
        ({"expression": ["x0=red", *(f"x{n + 1}=x{n}+x{n}" for n in range(40))]}, "too long"),
        ({"expression": "x=pan/red"}, "needs the band 'pan'"),
        ({"expression": "red=nir*2"}, "has a band 'red' already"),
        ({"bands": "evi"}, "needs reflectance"),
    ],
)
def test_impossible_derived_band_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        distseg.info(write_scene(scale=1), **options)


def test_mixed_bands_are_standardized_and_saved_in_model():
    scene = write_scene(scale=1)
    arguments = ["--bands", "red,ratio,ndvi", "--expression", "ratio=swir16/nir"]
    CliRunner().invoke(cli, ["segment", scene, "-k", "5", "-o", "labels.tif", *arguments], catch_exceptions=False)
    labels = read_labels("labels.tif")
    values, _ = read_pixels(scene, bands=arguments[1], expression=arguments[3])
    np.testing.assert_array_equal(labels, distseg.segment(values, k=5, standardize=True).labels)
    reordered = write_image("reordered.tif", IMAGE[..., ::-1], names=NAMES[::-1], **UTM)
    for options in [{}, {"bands": "red,ratio,ndvi"}]:
        np.testing.assert_array_equal(distseg.apply("labels.model.json", reordered, **options).labels, labels)
