import os
import threading
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401
import xarray as xr
import zarr
from helpers import UTM, make_multispectral_image, read_pixels, write_image

import distseg
from distseg.core.options import InputOptions
from distseg.io.readers.source import open_source
from distseg.io.zarr_access import SynchronousArray

IMAGE = make_multispectral_image()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_group_from_xarray_has_its_fill_value_and_georeference(zarr_format):
    """In version 3 this also pins xarray's undocumented base64 form of a float's `_FillValue`."""
    image = IMAGE.astype(np.float32)
    image[3, 4, 0] = -5
    bands = {name: (("y", "x"), image[..., index]) for index, name in enumerate(["B2", "B10", "QA"])}
    dataset = xr.Dataset(bands, {"y": 995.0 - 10 * np.arange(96), "x": 5.0 + 10 * np.arange(96)}).rio.write_crs(32633)
    dataset["B2"].encoding["_FillValue"] = -5
    dataset.to_zarr("a.zarr", zarr_format=zarr_format, consolidated=False)
    # The bands of a Dataset are in its own order, which for an opened store is arbitrary.
    opened_dataset = xr.open_zarr("a.zarr", consolidated=False)[[*bands, "spatial_ref"]]
    for source in ("a.zarr", "a.zarr/B2", zarr.open("a.zarr"), opened_dataset):
        raster = distseg.open_raster(source).compute()
        np.testing.assert_array_equal(raster[4:, :, 0], image[4:, :, 0])
        assert np.argwhere(~raster["valid"].values).tolist() == [[3, 4]]
        assert (raster.rio.crs, raster.rio.transform()) == ("EPSG:32633", rasterio.Affine(10, 0, 0, 0, -10, 1000))
    assert distseg.open_raster("a.zarr")["band"].values.tolist() == ["B2", "B10"]


@pytest.mark.parametrize(("fill_value", "valid_pixel_count"), [(0, 400), (7, 100)])
def test_fill_value_is_nodata_unless_zero(fill_value, valid_pixel_count):
    multiscales = [{"axes": list("yx"), "datasets": [{"path": "0"}]}]
    group = zarr.create_group("a.zarr", zarr_format=2, attributes={"multiscales": multiscales})
    group.create_array("0", shape=(20, 20), chunks=(10, 10), dtype="u2", fill_value=fill_value)[:10, :10] = 3
    assert read_pixels("a.zarr")[1].sum() == read_pixels("a.zarr/0")[1].sum() == valid_pixel_count


def test_ome_transformations_compose_to_pixel_size_and_translation():
    steps = [{"type": "scale", "scale": [5000, 2500]}, {"type": "translation", "translation": [1e4, 2e4]}]
    multiscale = {
        "axes": [{"name": name, "type": "space", "unit": "angstrom"} for name in "yx"],
        "datasets": [{"path": "0", "coordinateTransformations": steps}],
        "coordinateTransformations": [{"type": "scale", "scale": [2, 2]}],
    }
    zarr.create_group("a.zarr", zarr_format=2, attributes={"multiscales": [multiscale]}).create_array(
        "0", data=IMAGE[..., 0]
    )
    for source in ("a.zarr", distseg.open_raster("a.zarr")):
        georeference = open_source(source, InputOptions()).georeference
        assert (georeference.microns, georeference.translation) == (pytest.approx((1, 0.5)), pytest.approx((2, 4)))


def test_damaged_chunk_is_refused():
    zarr.create_array("a.zarr", data=IMAGE, chunks=(48, 48, 6))
    os.truncate("a.zarr/c/1/0/0", 100)
    with pytest.raises(distseg.InputError, match=r"a\.zarr is truncated or damaged"):
        distseg.fit("a.zarr")


@pytest.mark.parametrize(
    "array_path", ["copy.zarr/image", "copy.zarr/valid", "labels.zarr/labels", "labels.ome.zarr/0"]
)
def test_missing_chunk_of_own_store_is_refused(array_path):
    store = os.path.dirname(array_path)
    write_image("a.tif", IMAGE, nodata=0, **UTM)
    if store == "copy.zarr":
        distseg.convert("a.tif", store)
    else:
        distseg.segment("a.tif", store, k=2)
    min(path for path in Path(array_path).rglob("[0-9]*") if path.is_file()).unlink()
    for source in (store, array_path):
        with pytest.raises(distseg.InputError, match="is truncated or damaged"):
            read_pixels(source)


def test_synchronous_array_decodes_in_calling_thread():
    thread_ids = set()

    class RecordingCodec(numcodecs.Zlib):
        codec_id = "recording"

        def decode(self, buffer, out=None):
            thread_ids.add(threading.get_ident())
            return super().decode(buffer, out)

    numcodecs.register_codec(RecordingCodec)
    array = zarr.create_array("a.zarr", data=IMAGE, chunks=(32, 32, 6), compressors=RecordingCodec(), zarr_format=2)
    np.testing.assert_array_equal(SynchronousArray(array)[5:70], IMAGE[5:70])
    assert thread_ids == {threading.get_ident()}
