import numpy as np
import pytest
import rasterio
from helpers import UTM, make_multispectral_image, make_rgb_image, read_pixels, write_image

import distseg
from distseg.core.chunk import read_chunk
from distseg.core.options import InputOptions
from distseg.core.windows import get_full_window
from distseg.io.readers.nodata import add_nodata
from distseg.io.readers.source import open_source


def list_invalid_pixels(source, **options):
    raster = open_source(source, InputOptions(**options))
    valid = read_chunk(raster, get_full_window(raster.shape)).valid
    return [] if valid is None else np.argwhere(~valid).tolist()


def test_nodata_in_any_selected_band_is_invalid():
    image = make_multispectral_image()
    image[1, 2, 5] = 0
    assert list_invalid_pixels(write_image("a.tif", image, nodata=0, **UTM)) == [[1, 2]]
    assert list_invalid_pixels("a.tif", bands="1,2") == list_invalid_pixels("a.tif", nodata="none") == []


def test_nodata_of_8_bit_rgb_must_fill_all_bands():
    image = make_rgb_image() | 1
    image[1, 1, 0] = 0
    image[2, 2] = 0
    assert list_invalid_pixels(write_image("a.tif", image, nodata=0, **UTM)) == [[2, 2]]
    assert list_invalid_pixels(image, nodata=0) == [[2, 2]]
    assert list_invalid_pixels(add_nodata(open_source(image, InputOptions()), 0)) == [[2, 2]]


def test_add_nodata_keeps_declared_value():
    image = make_multispectral_image()
    image[1, 1, 0] = 7
    image[2, 2, 3] = 9
    raster = open_source(image, InputOptions(nodata=7))
    assert list_invalid_pixels(add_nodata(raster, 9)) == [[1, 1], [2, 2]]
    assert list_invalid_pixels(add_nodata(raster, -1)) == [[1, 1]]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, -3.4e38])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_and_huge_values_are_invalid(value, dtype):
    image = make_multispectral_image().astype(dtype)
    image[3, 4, 1] = value
    assert list_invalid_pixels(image, nodata="none") == [[3, 4]]


def test_nodata_is_rounded_to_float32():
    image = make_multispectral_image().astype(np.float32)
    image[3, 4] = -9999.9
    assert list_invalid_pixels(write_image("a.tif", image, nodata=-9999.9, **UTM)) == [[3, 4]]
    assert list_invalid_pixels(image, nodata="-9999.9") == [[3, 4]]


def test_open_source_refuses_nodata_that_dtype_cannot_hold():
    with pytest.raises(distseg.InputError, match="nodata=-1 cannot occur in the uint16"):
        list_invalid_pixels(make_multispectral_image(), nodata=-1)


@pytest.mark.parametrize(("value", "dtype"), [(-9999, "f4"), (-32768, "i2"), (-9999, "i2")])
@pytest.mark.parametrize("options", [{}, {"chunks": 17}, {"sample": 500}, {"mask": np.tri(96, dtype=bool)}], ids=str)
def test_sentinel_is_invalid_anywhere_and_noted_only_if_present(value, dtype, options):
    def list_fill_notes(model):
        return [note for note in model.notes if "fill" in note]

    image = make_multispectral_image().astype(dtype)
    if dtype == "f4":
        image[50, 41] = np.nan
    clean_model = distseg.fit(image, k=2, **options)
    assert list_fill_notes(clean_model) == []
    image[50, 40, 2] = value
    model = distseg.fit(image, k=2, **options)
    assert model.pixels == clean_model.pixels - 1
    assert list_fill_notes(model) == [
        f"the array: pixels with {value} in any band are taken for fill; --nodata none keeps them."
    ]
    assert [50, 40] not in list_invalid_pixels(image, nodata="none") + list_invalid_pixels(image, nodata=7)


@pytest.mark.parametrize("pixel", [(0, 0), (50, 40)])
def test_apply_notes_sentinel_once(pixel):
    image = make_multispectral_image().astype(np.int16)
    model = distseg.fit(image, k=2)
    assert distseg.apply(model, image, "clean.tif").notes == ()
    image[pixel] = -9999
    for result in (distseg.apply(model, image, "applied.tif"), distseg.segment(image, "fitted.tif", k=2)):
        assert ["-9999" in note for note in result.notes] == [True]


@pytest.mark.parametrize(
    ("value", "profile", "band_count", "is_fill"),
    [(0, UTM, 6, True), (65535, UTM, 6, True), (0, UTM, 1, False), (0, {**UTM, "nodata": 60_000}, 6, False)],
)
@pytest.mark.parametrize(
    "border", [np.s_[-1, :30], np.s_[:, -1:], np.tri(96, k=-66, dtype=bool)], ids=["row", "column", "wedge"]
)
def test_extreme_value_is_fill_only_if_it_forms_border(value, profile, band_count, is_fill, border):
    image = make_multispectral_image()[..., :band_count]
    image[5, 5] = value
    image[:3, :3] = value
    image[7, 7, 1:2] = value
    assert list_invalid_pixels(write_image("a.tif", image, **profile)) == []
    image[border] = value
    expected = np.argwhere((image == value).all(axis=-1)).tolist() if is_fill else []
    assert list_invalid_pixels(write_image("a.tif", image, **profile)) == expected
    assert len(open_source("a.tif", InputOptions()).notes) == is_fill
    assert list_invalid_pixels("a.tif", nodata="none") == list_invalid_pixels(image) == []


def test_opened_raster_keeps_fill_that_nodata_none_kept():
    image = make_multispectral_image()
    image[0] = 0
    assert list_invalid_pixels(distseg.open_raster(write_image("a.tif", image, **UTM), nodata="none")) == []


@pytest.mark.parametrize("is_internal", [True, False])
@pytest.mark.parametrize("compress", [None, "deflate"])
def test_internal_and_sidecar_masks_apply(is_internal, compress):
    image = make_multispectral_image()
    write_image("a.tif", image, compress=compress, **UTM)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal), rasterio.open("a.tif", "r+") as dataset:
        dataset.write_mask(np.tri(96, dtype=bool))
    values, valid = read_pixels("a.tif", chunks=30)
    np.testing.assert_array_equal(values, image)
    np.testing.assert_array_equal(valid, np.tri(96))


def test_fit_names_band_without_valid_value():
    image = make_multispectral_image()
    image[..., 4] = 0
    with pytest.raises(distseg.InputError, match=r"every sampled value of band_5 is nodata.*bands="):
        distseg.fit(image, nodata=0)


@pytest.mark.parametrize("value", [1e10, -1e12, 1e20])
def test_fit_refuses_value_that_coarsens_band(value):
    image = np.random.default_rng(0).normal(3000, 1000, (48, 48)).astype(np.float32)
    image[5, 5] = value
    with pytest.raises(distseg.InputError, match="contains the outlier") as error:
        distseg.fit(image, k=2)
    assert f"nodata={value}" in str(error.value)
    assert distseg.fit(image, k=2, nodata=value).pixels == 48 * 48 - 1


def test_fit_refuses_integers_that_float64_rounds():
    image = np.full((8, 8), 2**60, np.int64)
    image[:, 4:] += 100
    with pytest.raises(distseg.InputError, match=r"the limit for exact values is 2\*\*53"):
        distseg.fit(image)
