"""The CF conventions, and those of xarray, rioxarray, stackstac and GDAL."""

import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
import rioxarray
import xarray as xr
from helpers import UTM, make_multispectral_image, write_image
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import CRS, Affine
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

import distseg
from distseg.core.chunk import read_chunk
from distseg.core.options import InputOptions
from distseg.core.windows import get_full_window
from distseg.io.readers.source import open_source

IMAGE = make_multispectral_image()[:20, :30]
VALUES = IMAGE[..., 0].astype(np.int16)


def read_image(source, **options):
    """Return the raster, its unpacked values, and its mask."""
    raster = open_source(source, InputOptions(**options))
    chunk = read_chunk(raster, get_full_window(raster.shape))
    valid = np.ones(raster.shape, bool) if chunk.valid is None else chunk.valid
    return raster, chunk.values * raster.scale + raster.offset, valid


def create_dataset(values, attributes=(), transform=UTM["transform"], crs=UTM["crs"], unit=("m", 1), has_wkt=True):
    planes = np.moveaxis(np.atleast_3d(values), -1, 0)
    x = transform.c + transform.a * (np.arange(values.shape[1]) + 0.5)
    y = transform.f + transform.e * (np.arange(values.shape[0]) + 0.5)
    mapping = pyproj.CRS(crs).to_cf()
    if not has_wkt:
        mapping = {key: value for key, value in mapping.items() if key != "crs_wkt"}
        mapping |= {key: mapping[key] / unit[1] for key in ("false_easting", "false_northing")}
    attributes = {"grid_mapping": "crs", **dict(attributes)}
    variables = {f"B{number}": (("y", "x"), plane, attributes) for number, plane in enumerate(planes, 1)}
    coordinates = {
        name: (name, centres / unit[1], {"standard_name": f"projection_{name}_coordinate", "units": unit[0]})
        for name, centres in {"y": y, "x": x}.items()
    }
    return xr.Dataset({**variables, "crs": ((), 0, mapping)}, coordinates)


def store_in_each_container(dataset):
    """Return the Dataset itself, its NetCDF file and Zarr stores, and the decoded Dataset."""
    directory = Path(tempfile.mkdtemp(dir="."))
    dataset.to_netcdf(directory / "a.nc")
    for zarr_format in (2, 3):
        dataset.to_zarr(directory / f"v{zarr_format}.zarr", zarr_format=zarr_format, consolidated=False)
    return [dataset, *directory.iterdir(), xr.load_dataset(directory / "a.nc")]


@settings(max_examples=2)
@given(
    seed=st.integers(0, 100),
    pixel_size=st.sampled_from([0.5, 10, 30]),
    y_sign=st.sampled_from([-1, 1]),
    epsg=st.sampled_from([32633, 32718]),
)
def test_every_convention_gives_same_labels_and_georeference(seed, pixel_size, y_sign, epsg):
    image = make_multispectral_image(32, seed)[:24, :, :2]
    is_valid = np.random.default_rng(seed).random(image.shape[:2]) > 0.1
    transform = Affine(pixel_size, 0, 400_000 + seed, 0, y_sign * pixel_size, 5_000_000)
    grid = {"crs": f"EPSG:{epsg}", "transform": transform}

    def fill_image(value):
        return np.where(is_valid[..., None], image, value).astype(image.dtype)

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        path = write_image("a.tif", fill_image(0), nodata=0, **grid)
        expected = distseg.segment(path, k=4).labels.values
        distseg.convert(path, "converted.zarr")
        with rioxarray.open_rasterio(path) as array:
            opened = array.load()
        corners = {"x": opened.x.values - transform.a / 2, "y": opened.y.values - transform.e / 2}
        flagged = create_dataset(fill_image(60_000).view("i2"), {"_Unsigned": "true", "valid_max": 50_000}, **grid)
        kilometres = create_dataset(fill_image(1), {"missing_value": 1}, unit=("km", 1000), has_wkt=False, **grid)
        sources = [
            write_image("a.img", fill_image(0), "ENVI", nodata=0, **grid),
            "converted.zarr",
            distseg.open_raster(path),
            opened,
            xr.DataArray(opened.values, corners, opened.dims, attrs={**grid, "nodata": 0}),
            *store_in_each_container(flagged),
            *store_in_each_container(kilometres.rename(x="i", y="j").transpose("i", "j")),
        ]
        for source in sources:
            distseg.segment(source, "labels.tif", k=4, overwrite=True)
            with rasterio.open("labels.tif") as labels:
                np.testing.assert_array_equal(labels.read(1), expected, str(source))
                assert labels.transform.almost_equals(transform, 1e-6), source
                assert labels.crs.to_epsg(25) == epsg, source


@pytest.mark.parametrize(
    ("attributes", "is_invalid"),
    [
        ({"_FillValue": np.int16(0), "missing_value": np.int16(1)}, lambda values: values < 2),
        ({"valid_range": np.int16([2, 3])}, lambda values: (values < 2) | (values > 3)),
        ({"valid_min": np.int16(3), "scale_factor": 0.1, "add_offset": 273.15}, lambda values: values < 3),
        ({"valid_max": np.int16(3), "scale_factor": np.float32(-0.1)}, lambda values: values > 3),
        ({"valid_range": [0.1, 0.3], "scale_factor": 0.1}, lambda values: (values < 1) | (values > 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:variable 'B1' has multiple fill values")
def test_cf_attributes_define_invalid_values(attributes, is_invalid):
    values = VALUES % 6
    expected = values * attributes.get("scale_factor", 1) + attributes.get("add_offset", 0)
    for source in store_in_each_container(create_dataset(values, attributes)):
        _, unpacked, valid = read_image(source)
        np.testing.assert_array_equal(~valid, is_invalid(values), str(source))
        np.testing.assert_allclose(unpacked[valid, 0], expected[valid], rtol=1e-6)


def test_grid_variables_and_flags_are_not_default_bands():
    dataset = create_dataset(VALUES, {"cell_measures": "area: area", "ancillary_variables": "error"})
    dataset = dataset.assign(area=dataset.B1 * 2, error=dataset.B1 * 3).assign_coords(nav_lat=dataset.B1.variable * 4)
    for source in store_in_each_container(dataset):
        assert [band.name for band in read_image(source)[0].bands] == ["B1"]
        np.testing.assert_array_equal(read_image(source, bands="error")[1][..., 0], VALUES * 3)


def test_latitude_and_longitude_give_geographic_crs():
    coordinates = {
        "a": ("a", 50 - np.arange(20.0), {"units": "degrees_north"}),
        "b": ("b", 10 + np.arange(30.0), {"units": "degree_E"}),
    }
    for source in store_in_each_container(xr.Dataset({"signal": (("b", "a"), VALUES.T)}, coordinates)):
        georeference = read_image(source)[0].georeference
        assert (CRS.from_wkt(georeference.crs).to_epsg(), georeference.transform) == (4326, (1, 0, 9.5, 0, -1, 50.5))


def test_extended_grid_mapping_selects_mapping_of_plane():
    dataset = create_dataset(VALUES, {"grid_mapping": "wgs84: lat lon crs: x y"})
    assert CRS.from_wkt(read_image(dataset)[0].georeference.crs) == UTM["crs"]


def test_vertical_axis_is_not_taken_for_bands():
    dataset = xr.Dataset({"signal": (("k", "y", "x"), IMAGE.transpose(2, 0, 1))}, {"k": ("k", range(6), {"axis": "Z"})})
    assert distseg.info(dataset)["axes"] == ["z", "y", "x"]
    np.testing.assert_array_equal(read_image(dataset, select="z=2")[1], IMAGE[..., 2:3])


@pytest.mark.parametrize("group", [None, "measurements/surface"])
def test_netcdf_rows_keep_stored_order(group):
    xr.Dataset({"signal": (("y", "x"), VALUES)}).to_netcdf("a.nc", group=group)
    for source in ("a.nc", f'NETCDF:"a.nc":{group or ""}/signal'):
        np.testing.assert_array_equal(read_image(source)[1][..., 0], VALUES)


def test_netcdf_file_is_closed_with_its_raster_and_read_under_lock_of_xarray():
    xr.Dataset({"signal": (("y", "x"), VALUES + 1)}).to_netcdf("a.nc")
    read_image("a.nc")
    xr.Dataset({"signal": (("y", "x"), VALUES)}).to_netcdf("a.nc")  # HDF5 refuses to replace an open file.
    raster = open_source("a.nc", InputOptions())
    with ThreadPoolExecutor(1) as pool:
        with NETCDF4_PYTHON_LOCK:
            future = pool.submit(read_image, raster)
            assert wait([future], timeout=0.1).not_done
        np.testing.assert_array_equal(future.result()[1][..., 0], VALUES)


def test_rioxarray_band_selection_keeps_names_and_scales():
    with rasterio.open(write_image("a.tif", IMAGE[..., :3], names=["blue", "green", "red"], **UTM), "r+") as dataset:
        dataset.scales = (1, 2, 3)
    with pytest.warns(UserWarning, match="Scales differ"), rioxarray.open_rasterio("a.tif") as array:
        for selection in ([3, 2, 1], [1, 3], 3):
            np.testing.assert_array_equal(read_image(array.sel(band=selection), bands="red")[1], 3 * IMAGE[..., 2:3])


def test_scaled_rioxarray_is_not_scaled_again():
    image = IMAGE.copy()
    image[3, 4] = 9999
    with rasterio.open(write_image("a.tif", image, nodata=9999, **UTM), "r+") as dataset:
        dataset.scales = [0.0001] * 6
    with rioxarray.open_rasterio("a.tif") as array, rioxarray.open_rasterio("a.tif", masked=True) as masked:
        for source in (array, masked, array * 0.0001, masked * 0.0001):
            _, values, valid = read_image(source)
            assert np.argwhere(~valid).tolist() == [[3, 4]]
            np.testing.assert_allclose(values[valid], image[valid] * 0.0001, rtol=1e-6)


def test_corner_coordinates_follow_slices_and_labels():
    coordinates = {"x": 500_000 + 10.0 * np.arange(30), "y": 5_000_000 - 10.0 * np.arange(20)}
    array = xr.DataArray(IMAGE, coordinates, ("y", "x", "band"), attrs=UTM)
    distseg.write(distseg.segment(array[2:, 5:], k=2).labels[1:], "labels.tif")
    with rasterio.open("labels.tif") as dataset:
        assert (dataset.crs, dataset.transform) == (UTM["crs"], UTM["transform"] @ Affine.translation(5, 3))


@pytest.mark.parametrize(("dim", "options"), [("time", {"select": "time=1"}), ("band", {"bands": "2"})])
def test_concatenated_rasters_keep_their_validity(dim, options):
    rasters = []
    for index in range(2):
        values = IMAGE[..., index].copy()
        values[index, 4] = 0
        rasters.append(distseg.open_raster(write_image(f"{index}.tif", values, nodata=0, **UTM)))
    cube = xr.concat(rasters, dim, coords="different", compat="equals")
    assert np.argwhere(~read_image(cube, **options)[2]).tolist() == [[1, 4]]
    assert distseg.fit(cube, k=2, **options).pixels == 20 * 30 - 1


@pytest.mark.parametrize("transform", [UTM["transform"], UTM["transform"] @ Affine.rotation(10)])
def test_write_keeps_georeference_after_xarray_where(transform):
    labels = distseg.segment(write_image("a.tif", IMAGE, crs=UTM["crs"], transform=transform), k=3).labels
    distseg.write(xr.where(labels == 2, 1, 2), "labels.tif")
    with rasterio.open("labels.tif") as dataset:
        assert (dataset.crs, dataset.transform) == (UTM["crs"], transform)


def test_write_refuses_labels_whose_crs_is_lost():
    with rioxarray.open_rasterio(write_image("a.tif", VALUES, **UTM)) as array:
        labels = xr.where(array[0] > 500, 1, 2)
    with pytest.raises(distseg.InputError, match="has lost its attributes"):
        distseg.write(labels, "labels.tif")


def test_envi_bad_bands_are_not_default_bands():
    write_image("a.bsq", IMAGE[..., :3], "ENVI", **UTM)
    with Path("a.hdr").open("a") as header:
        header.write("bbl = {1.0, 0.0,\n 1}\n")
    Path("a.bsq.aux.xml").unlink(missing_ok=True)
    raster, values, _ = read_image("a.bsq")
    np.testing.assert_array_equal(values, IMAGE[..., [0, 2]])
    assert raster.notes == ("a.bsq: its header lists bad bands, which are left out: 2.",)
    np.testing.assert_array_equal(read_image("a.bsq", bands="2")[1], IMAGE[..., 1:2])


def test_crs_of_gdal_zarr_is_read_from_sidecar(data):
    assert CRS.from_wkt(read_image(data / "formats/gdal_6band.zarr")[0].georeference.crs).to_epsg() == 32618
