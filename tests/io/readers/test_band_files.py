"""Scenes with one file for each band."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import UTM, make_multispectral_image, make_rgb_image, read_pixels, write_image
from rasterio import Affine

import distseg

IMAGE = make_multispectral_image()


def write_band(path, band_index=0, step=1, **profile):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    profile = {**UTM, "transform": UTM["transform"] @ Affine.scale(step), **profile}
    return write_image(path, IMAGE[::step, ::step, band_index], **profile)


def list_band_names(source, **options):
    return [band["name"] for band in distseg.info(source, **options)["bands"]]


def test_directory_gives_only_its_bands_in_natural_order():
    for name in ["B10.TIF", "B2.tif", "B8A.tiff", "B8.tif", "QA_PIXEL.TIF", "SCL.tif"]:
        write_band(f"scene/T33_{name}")
    write_image("scene/T33_TCI.tif", make_rgb_image(), **UTM)
    Path("scene/T33_MTL.txt").write_text("metadata")
    Path("scene/._T33_B2.tif").write_text("a macOS resource fork")
    for output in ("labels.tif", "labels2.png", "labels3.ome.tif", "labels4.zarr"):
        result = distseg.segment("scene", f"scene/{output}", k=3)
        assert result.notes == ("scene: the bands are T33_B2.tif, T33_B8.tif, T33_B8A.tiff, T33_B10.TIF.",)
    assert list_band_names("scene", bands="b02,SCL") == ["B2", "SCL"]


def test_listed_files_keep_their_order_unless_alphabetical():
    paths = [write_band(f"B{number}.tif") for number in (10, 2, 1)]
    assert list_band_names(paths) == ["B10", "B2", "B1"]
    assert list_band_names(sorted(paths)) == ["B1", "B2", "B10"]


def test_bands_may_differ_in_dtype_and_nodata():
    first = IMAGE[..., 0].astype(np.float32)
    second = IMAGE[..., 1].astype(np.int16)
    first[0, 0] = -99999
    second[1, 1] = -1
    first[2, 2] = -1
    paths = [write_image("a.tif", first, nodata=-99999, **UTM), write_image("b.tif", second, nodata=-1, **UTM)]
    values, valid = read_pixels(paths)
    np.testing.assert_array_equal(values, np.dstack([first, second]))
    assert np.argwhere(~valid).tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("chunks", [None, 7])
def test_stack_has_finest_grid_that_two_bands_use(chunks):
    paths = [
        write_band(f"{name}.tif", index, step)
        for index, (name, step) in enumerate(zip("abcd", (1, 3, 3, 6), strict=True))
    ]
    values, _ = read_pixels(paths, chunks=chunks)
    np.testing.assert_array_equal(values[..., 0], IMAGE[1::3, 1::3, 0])
    np.testing.assert_array_equal(values[..., 3], IMAGE[::6, ::6, 3].repeat(2, 0).repeat(2, 1))
    assert distseg.open_raster(paths, bands="a,d").shape == (96, 96, 2)


@pytest.mark.parametrize("profile", [{"transform": UTM["transform"] @ Affine.translation(5, 0)}, {"crs": "EPSG:32634"}])
def test_files_of_different_extents_are_refused(profile):
    with pytest.raises(distseg.InputError, match=r"b\.tif and a\.tif .*distseg batch"):
        distseg.fit([write_band("a.tif"), write_band("b.tif", **profile)])


def test_separate_pictures_are_refused():
    paths = [write_image(f"{seed}.png", make_rgb_image(seed=seed), "PNG", **UTM) for seed in range(2)]
    for source in (paths, "."):
        with pytest.raises(distseg.InputError, match=r"separate pictures.*distseg batch"):
            distseg.fit(source)


@pytest.mark.parametrize(
    ("pattern", "count", "is_refused"),
    [("slice_{}", 3, True), ("s1_z{}_c0", 3, True), ("rec{}", 24, True), ("rec{}", 6, False), ("band_{}", 24, False)],
)
def test_directory_of_slices_is_refused_unless_listed(pattern, count, is_refused):
    paths = [f"{pattern.format(index)}.tif" for index in range(count)]
    for path in paths:
        tifffile.imwrite(path, IMAGE[:8, :8, 0])
    assert len(list_band_names(paths)) == count
    if is_refused:
        with pytest.raises(distseg.InputError, match=r"look like the slices of a volume.*stack='z'.*list the files"):
            distseg.info(".")
    else:
        assert len(list_band_names(".")) == count


def test_directory_with_damaged_band_is_refused():
    paths = [write_band(f"B{number}.tif") for number in (1, 2, 3)]
    os.truncate(paths[-1], 5000)
    with pytest.raises(distseg.InputError, match=r"B3\.tif is truncated"):
        distseg.fit(".")


@pytest.mark.parametrize(
    ("bands", "message"), [("7", "no band '7'"), ("0", "no band '0'"), ("nir", "from red"), ("1,red", "twice")]
)
def test_fit_refuses_invalid_band_selection(bands, message):
    with pytest.raises(distseg.InputError, match=message):
        distseg.fit(make_rgb_image(), bands=bands)
