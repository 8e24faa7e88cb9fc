import warnings

import numpy as np
import pytest
import rasterio
import xarray as xr
from helpers import UTM, get_fit_results, make_volume, read_pixels, write_image
from hypothesis import given, settings
from hypothesis import strategies as st

import distseg
from distseg import InputError
from distseg.kernels.time_series import compute_medians, interpolate_series

DAYS = np.array([0, 5, 30, 35, 80])
DATES = np.datetime64("2023-04-01") + DAYS
SERIES = make_volume((5, 20, 24, 2))
VALID = np.random.default_rng(0).random(SERIES.shape[:-1]) < 0.6


def interpolate_by_pixel(values, valid, times):
    """Return the (pixel, date, band) series of the pixels that have a valid date."""
    pixels = zip(values.swapaxes(0, 1), valid.T, strict=True)
    return (
        np.array(
            [[np.interp(times, times[kept], band[kept]) for band in series.T] for series, kept in pixels if kept.any()]
        )
        .reshape(-1, values.shape[2], len(times))
        .swapaxes(1, 2)
    )


def compute_valid_medians(values, valid):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmedian(np.where(valid[..., None], values, np.nan), axis=0)[valid.any(axis=0)]


def write_dates(year=2023, count=None):
    return [
        write_image(f"{year}{str(date)[4:]}.tif", plane * valid[..., None], names=("red", "nir"), nodata=0, **UTM)
        for date, plane, valid in zip(DATES[:count], SERIES, VALID, strict=False)
    ]


@settings(max_examples=40)
@given(st.integers(1, 34), st.integers(1, 3), st.sampled_from([0.1, 0.7, 1]))
def test_time_kernels_equal_numpy(date_count, band_count, valid_fraction):
    generator = np.random.default_rng(date_count)
    values = generator.integers(2**16, size=(date_count, 140, band_count), dtype=np.uint16)
    valid = generator.random(values.shape[:2]) < valid_fraction
    times = generator.uniform(1, 9, date_count).cumsum()
    has_date = valid.any(axis=0)
    medians = compute_medians(values, valid, np.dtype(np.float32))
    np.testing.assert_array_equal(medians[has_date], compute_valid_medians(values, valid))
    series = interpolate_series(values, valid, times)
    np.testing.assert_allclose(series[has_date], interpolate_by_pixel(values, valid, times), rtol=0, atol=0.500001)


@pytest.mark.parametrize("kind", ["files", "array", "dataset"])
def test_time_option_uses_only_valid_dates(kind):
    options = {"stack": "t"} if kind == "files" else {}
    coordinates = {"time": DATES, "band": ["red", "nir"]}
    cube = xr.DataArray(SERIES * VALID[..., None], coordinates, ("time", "y", "x", "band"), attrs={"nodata": 0})
    source = {
        "files": write_dates(),
        "array": cube.transpose("time", "band", "y", "x").chunk(time=1, band=1, y=8),
        "dataset": xr.Dataset({name: cube.sel(band=name, drop=True) for name in ("red", "nir")}).chunk(time=1),
    }[kind]
    medians, valid = read_pixels(source, time="median", **options)
    np.testing.assert_array_equal(valid, VALID.any(axis=0))
    np.testing.assert_array_equal(medians[valid], compute_valid_medians(SERIES, VALID))
    features = distseg.open_raster(source, time="features", chunks=9, **options)
    assert features["band"].values.tolist() == [f"{date}_{name}" for date in DATES for name in ("red", "nir")]
    expected = interpolate_by_pixel(SERIES.reshape(5, -1, 2), VALID.reshape(5, -1), DAYS)
    np.testing.assert_allclose(features.values[valid], expected.reshape(-1, 10), rtol=0, atol=0.500001)
    result = distseg.segment(source, time="features", k=3, **options)
    assert result.labels.dims == ("y", "x")
    assert get_fit_results(result.model) == get_fit_results(distseg.fit(features, k=3))


@pytest.mark.parametrize("time", ["features", "median"])
@pytest.mark.parametrize("bands", ["nir", "ndvi,red"])
def test_apply_repeats_the_time_option_for_another_year(time, bands):
    result = distseg.segment(write_dates(), "labels.tif", stack="t", time=time, bands=bands, k=3)
    np.testing.assert_array_equal(
        distseg.apply("labels.model.json", write_dates(2025), stack="t").labels, result.labels
    )
    if time == "features":
        with pytest.raises(InputError, match="give 5 dates, as in the fit"):
            result.model.predict(write_dates(2026, count=4), stack="t")


def test_stack_aligns_dates_to_the_first_grid():
    shifted = UTM | {"transform": UTM["transform"] * rasterio.Affine.translation(3, 0)}
    paths = [write_image("a.tif", SERIES[0], **UTM), write_image("b.tif", SERIES[1], **shifted)]
    values, valid = read_pixels(paths, stack="t")
    np.testing.assert_array_equal(values[1, :, 3:], SERIES[1, :, :-3])
    assert valid[0].all() and valid[1, :, 3:].all() and not valid[1, :, :3].any()
    distseg.convert(paths, "cube.zarr", stack="t")
    for source, options in [(paths, {"stack": "t"}), ("cube.zarr", {})]:
        warped, valid = read_pixels(source, crs="EPSG:32634", **options)
        expected, expected_valid = read_pixels("a.tif", crs="EPSG:32634")
        np.testing.assert_array_equal(valid[0], expected_valid)
        np.testing.assert_array_equal(warped[0][valid[0]], expected[expected_valid])


def test_time_option_names_what_it_lacks():
    with pytest.raises(InputError, match=r"time='median' needs a time axis.*stack='t'"):
        distseg.info(write_dates()[0], time="median")
    shuffled = xr.DataArray(SERIES, {"time": DATES[[0, 2, 1, 3, 4]]}, ("time", "y", "x", "band"))
    with pytest.raises(InputError, match="are not in order"):
        distseg.info(shuffled, time="features")
