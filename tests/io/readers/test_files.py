"""`Raster.files`, on which overwrite protection and provenance rely."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from helpers import UTM, make_multispectral_image, write_image

from distseg.core.options import InputOptions
from distseg.io.readers.source import open_source

IMAGE = make_multispectral_image(16)[..., 0]


def list_files(source, **options):
    return {os.path.relpath(file) for file in open_source(source, InputOptions(**options)).files}


def write_vrt(path, source):
    Path(path).write_text(
        '<VRTDataset rasterXSize="16" rasterYSize="16"><GeoTransform>0,10,0,0,0,-10</GeoTransform>'
        '<VRTRasterBand dataType="UInt16" band="1"><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>'
    )
    return path


def test_files_include_sources_of_nested_vrt_and_their_sidecars():
    write_image("a.img", IMAGE, "ENVI", **UTM)
    write_vrt("outer.vrt", write_vrt("middle.vrt", write_vrt("inner.vrt", "a.img")))
    assert list_files("outer.vrt") == set(os.listdir()) >= {"a.hdr", "inner.vrt"}
    with rioxarray.open_rasterio("outer.vrt") as array:
        assert list_files(array) == set(os.listdir())


def test_files_include_mask_sidecar_overviews_and_mask_option():
    write_image("a.tif", IMAGE, **UTM)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False, TIFF_USE_OVR=True), rasterio.open("a.tif", "r+") as dataset:
        dataset.build_overviews([2])
        dataset.write_mask(np.tri(16, dtype=bool))
    assert list_files("a.tif") == list_files("a.tif", level=1) >= {"a.tif", "a.tif.msk", "a.tif.ovr"}
    write_vrt("mask.vrt", write_image("mask.tif", np.tri(16, dtype=np.uint16), **UTM))
    assert list_files(IMAGE, mask="mask.vrt") == {"mask.vrt", "mask.tif"}


@pytest.mark.parametrize("source", ["/vsizip/a.zip/a.tif", "/vsizip/{}/a.zip/a.tif", "zip://{}/a.zip!a.tif"])
def test_files_include_archive(source):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(write_image("a.tif", IMAGE, **UTM))
    assert list_files(source.format(os.getcwd())) == {"a.zip"}


def test_files_include_targets_of_symbolic_links():
    os.symlink(write_image("a.tif", IMAGE, **UTM), "link.tif")
    assert list_files(write_vrt("a.vrt", "link.tif")) == {"a.vrt", "link.tif", "a.tif"}


def test_files_include_source_of_dataset():
    dataset = xr.Dataset({"signal": (("y", "x"), IMAGE)})
    dataset.to_netcdf("a.nc")
    dataset.to_zarr("a.zarr", zarr_format=2)
    assert list_files("netcdf:a.nc:signal") == {"a.nc"}
    for path in ("a.nc", "a.zarr"):
        with xr.open_dataset(path) as opened:
            assert list_files(opened) == {path}
