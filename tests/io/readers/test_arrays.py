import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.diagnostics import ProgressBar
from helpers import UTM, get_fit_results, make_multispectral_image, write_image

import distseg

IMAGE = make_multispectral_image()[:80]
COORDINATES = {"lat": np.linspace(60, 59, 80), "lon": np.linspace(10, 12, 96)}
DATA_ARRAY = xr.DataArray(IMAGE, COORDINATES, ("lat", "lon", "band"))
DATASET = DATA_ARRAY.assign_coords(band=list("abcdef")).to_dataset("band")

SOURCES = {
    "bands first": lambda: IMAGE.transpose(2, 0, 1),
    "read-only": lambda: np.frombuffer(IMAGE.tobytes(), IMAGE.dtype).reshape(IMAGE.shape),
    "singleton axes": lambda: IMAGE.transpose(2, 0, 1)[None, :, None],
    "dask, uneven chunks": lambda: da.from_array(IMAGE, ((7, 50, 23), (90, 6), (1, 5))),
    "zarr in memory": lambda: zarr.array(IMAGE, chunks=(32, 32, 2)),
    "DataArray": lambda: DATA_ARRAY,
    "DataArray, transposed and chunked": lambda: DATA_ARRAY.transpose("lon", "band", "lat").chunk(lon=40),
    "Dataset": lambda: DATASET,
    "Dataset, chunked": lambda: DATASET.chunk(lat=33),
    "open_raster": lambda: distseg.open_raster(write_image("a.tif", IMAGE, **UTM), chunks=33),
}


@pytest.mark.parametrize("name", SOURCES)
def test_segment_gives_same_result_for_every_kind_of_array(name):
    result = distseg.segment(SOURCES[name](), k=4)
    expected = distseg.segment(IMAGE, k=4)
    assert get_fit_results(result.model) == get_fit_results(expected.model)
    np.testing.assert_array_equal(result.labels, expected.labels)


def test_labels_are_lazy_and_keep_coordinates():
    labels = distseg.segment(DATA_ARRAY.assign_coords(site="north"), k=3).labels
    assert isinstance(labels.data, da.Array)
    xr.testing.assert_equal(labels.coords.to_dataset(), xr.Dataset(coords={**COORDINATES, "site": "north"}))
    assert DATA_ARRAY["lat"].encoding == {}


def test_validity_follows_slice_of_opened_raster():
    image = IMAGE.copy()
    image[:10] = 0
    raster = distseg.open_raster(write_image("a.tif", image, nodata=0, **UTM))
    assert get_fit_results(distseg.fit(raster[5:50, 20:], k=3)) == get_fit_results(distseg.fit(IMAGE[10:50, 20:], k=3))


@pytest.mark.parametrize("shape", [(3, 50, 3), (204, 83, 86), (83, 86, 204), (10, 10, 200)])
def test_ambiguous_shape_needs_band_axis(shape):
    with pytest.raises(distseg.InputError, match="band_axis="):
        distseg.info(np.zeros(shape))
    assert len(distseg.info(np.zeros(shape), band_axis=-1)["bands"]) == shape[-1]


def test_time_axis_is_kept_unless_selected():
    series = DATA_ARRAY.rename(band="time")
    np.testing.assert_array_equal(distseg.open_raster(series)[..., 0], IMAGE.transpose(2, 0, 1))
    np.testing.assert_array_equal(distseg.open_raster(series, select={"time": 2}), IMAGE[..., 2:3])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros(5), "needs rows and columns"),
        (np.zeros((0, 5)), "needs rows and columns"),
        (np.zeros((5, 5), complex), "complex"),
        (np.full((5, 5), "a"), "integers and floats"),
        (np.full((5, 5), np.nan), "no valid pixel"),
        (np.ma.masked_all((5, 5), np.uint8), "no valid pixel"),
        (da.from_array(np.ma.masked_all((5, 5), np.uint8), asarray=False), "no valid pixel"),
        (np.zeros((2, 9, 9, 9)), "select="),
        (None, "not an image"),
        ([], "not an image"),
    ],
)
def test_fit_refuses_source_that_is_no_image(source, message):
    with pytest.raises(distseg.InputError, match=message):
        distseg.fit(source)


def test_variable_without_time_axis_applies_at_every_time():
    variables = {"ndvi": (("time", "y", "x"), IMAGE.transpose(2, 0, 1)), "height": (("y", "x"), IMAGE[..., 0])}
    dataset = xr.Dataset(variables)
    np.testing.assert_array_equal(distseg.open_raster(dataset, select="time=3"), IMAGE[..., [3, 0]])
    np.testing.assert_array_equal(distseg.open_raster(dataset, bands="height"), IMAGE[..., :1])
    with pytest.raises(distseg.InputError, match="no axis 'z'"):
        distseg.open_raster(dataset, select="time=3,z=1")


def test_fit_does_not_draw_registered_progress_bar(capsys):
    with ProgressBar():
        distseg.fit(IMAGE, k=3)
    assert capsys.readouterr().out == ""


def test_fit_suggests_nearest_option_name():
    with pytest.raises(TypeError, match="did you mean 'k_max'"):
        distseg.fit(IMAGE, kmax=5)
