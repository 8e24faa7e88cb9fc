from pathlib import Path

import numpy as np
import psutil
import pytest
import rasterio
from affine import Affine
from helpers import UTM, get_fit_results, make_multispectral_image, read_labels, read_pixels, write_image
from product_scenes import create_sentinel2_layers, write_sentinel2_product
from rasterio.vrt import WarpedVRT

import distseg
from distseg import InputError

IMAGE = make_multispectral_image()
NAMES = ["a", "b", "c", "d", "e", "f"]


def write_piece(name, values, top, left, **profile):
    transform = UTM["transform"] @ Affine.translation(left, top)
    return write_image(Path(name).absolute(), values, **{**UTM, "transform": transform, **profile})


@pytest.mark.parametrize("run", ["one chunk", "small chunks", "cluster"])
def test_mosaic_of_overlapping_pieces_gives_labels_of_scene(request, run):
    image = IMAGE.copy()
    image[40:50, 30:70, 2] = 0
    boxes = [(37, 96, 41, 96), (0, 60, 0, 55), (0, 50, 45, 96), (45, 96, 0, 50)]
    pieces = [write_piece(f"{t}-{x}.tif", image[t:b, x:right], t, x, nodata=0) for t, b, x, right in boxes]
    options = {"chunks": 23} if run != "one chunk" else {}
    if run == "cluster":
        options["scheduler"] = request.getfixturevalue("cluster").scheduler_address
    expected = distseg.segment(write_image("scene.tif", image, nodata=0, **UTM), "expected.tif", k_max=5)
    result = distseg.segment(pieces, "labels.tif", mosaic=True, k_max=5, **options)
    assert get_fit_results(result.model) == get_fit_results(expected.model)
    np.testing.assert_array_equal(read_labels("labels.tif"), read_labels("expected.tif"))
    assert distseg.info("labels.tif")["transform"] == distseg.info("scene.tif")["transform"]


def test_mosaic_takes_first_valid_pixel():
    first = write_piece("first.tif", np.array([[1, 0, 1]], "u2"), 0, 0, nodata=0)
    second = write_piece("second.tif", np.array([[2, 2, 2], [2, 9, 2]], "u2"), 0, 1, nodata=9)
    values, valid = read_pixels([first, second], mosaic=True)
    assert (values[..., 0] * valid).tolist() == [[1, 2, 1, 2], [0, 2, 0, 2]]


def test_mosaic_matches_bands_by_name():
    first = write_piece("first.tif", IMAGE[:48], 0, 0, names=NAMES)
    second = write_piece("second.tif", IMAGE[48:, :, ::-1], 48, 0, names=NAMES[::-1])
    np.testing.assert_array_equal(read_pixels([first, second], mosaic=True)[0], IMAGE)
    with pytest.raises(InputError, match="lacks the band f"):
        distseg.info([first, write_piece("third.tif", IMAGE[..., :5], 0, 0, names=NAMES[:5])], mosaic=True)


def test_mosaic_of_two_baselines_is_in_reflectance():
    layers = create_sentinel2_layers(IMAGE[:48, :48])
    products = [
        write_sentinel2_product(Path(), layers, baseline, suffix=".tif", origin=(500_000 + east, 5_000_000))
        for baseline, east in [("03.01", 0), ("05.11", 480)]
    ]
    values, valid = read_pixels(products, mosaic=True, bands="red,ndvi")
    np.testing.assert_allclose(values[valid][:, 0], np.tile(layers["B04"], 2)[4:].ravel() / 10_000, atol=1e-7)
    np.testing.assert_allclose(values[:, :48], values[:, 48:], atol=1e-6)


def test_mosaic_across_utm_zones_equals_gdal_for_any_chunking():
    grids = {32633: Affine(100, 0, 730_000, 0, -100, 5_000_000), 32634: Affine(100, 0, 265_000, 0, -100, 5_000_000)}
    paths = [write_image(f"{code}.tif", IMAGE, crs=f"EPSG:{code}", transform=grid) for code, grid in grids.items()]
    description = distseg.info(paths, mosaic=True)
    grid = {"crs": "EPSG:32633", "transform": Affine(*description["transform"]), "tolerance": 1e-9}
    expected = 0
    for path in reversed(paths):
        with (
            rasterio.open(path) as file,
            WarpedVRT(file, width=description["width"], height=description["height"], nodata=0, **grid) as warped,
        ):
            expected = np.where(warped.read(4), warped.read(4), expected)
    assert np.count_nonzero(expected) > 1.5 * 96 * 96
    for chunks in (None, 29):
        values, valid = read_pixels(paths, mosaic=True, chunks=chunks)
        np.testing.assert_array_equal(values[..., 3] * valid, expected)


def test_resolution_and_crs_set_output_grid():
    scene = write_image("scene.tif", IMAGE, **UTM)
    np.testing.assert_array_equal(read_pixels(scene, resolution=30)[0], IMAGE[1::3, 1::3])
    assert distseg.info(scene, resolution=30)["transform"] == (30, 0, 500_000, 0, -30, 5_000_000)
    assert distseg.info(scene, crs=3035)["transform"][0] == 10
    assert read_pixels(scene, crs="EPSG:4326")[1].sum() == pytest.approx(96 * 96, rel=0.03)


def test_mosaic_of_many_scenes_keeps_few_files_open():
    corners = [(top, left) for top in range(0, 96, 12) for left in range(0, 96, 12)]
    pieces = [write_piece(f"{y}-{x}.tif", IMAGE[y : y + 12, x : x + 12], y, x, nodata=0) for y, x in corners]
    raster = distseg.open_raster(pieces, mosaic=True)
    np.testing.assert_array_equal(raster.values, IMAGE)
    assert len([file for file in psutil.Process().open_files() if Path(file.path) in pieces]) <= 16


def test_adjacent_scenes_without_mosaic_suggest_it():
    with pytest.raises(InputError, match=r"set mosaic=True|set --mosaic"):
        distseg.info([write_piece("first.tif", IMAGE, 0, 0), write_piece("second.tif", IMAGE, 0, 96)])


@pytest.mark.parametrize(
    ("profile", "options", "message"),
    [
        ({}, {"mosaic": True}, "needs a transform"),
        (UTM, {"crs": "somewhere"}, "is not a CRS"),
        (UTM, {"resolution": 0}, "a positive number"),
        (UTM, {"resolution": 1e5}, "exceeds the size"),
        (UTM, {"resolution": 1e-5}, "the limits are"),
    ],
)
def test_impossible_grid_is_refused(profile, options, message):
    with pytest.raises(InputError, match=message):
        distseg.info(write_image("scene.tif", IMAGE, **profile), **options)
