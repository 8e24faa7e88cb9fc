"""The contract of every source driver, and of the readers that it returns."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import dask.array as da
import instrument_scenes as scenes
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from helpers import UTM, make_multispectral_image, write_image
from product_scenes import write_layer, write_stac_item

import distseg
from distseg.core.options import InputOptions
from distseg.core.windows import ChunkGrid
from distseg.io.readers.drivers.unsupported import UnsupportedFormatDriver
from distseg.io.readers.registry import DRIVERS, select_driver
from distseg.io.readers.source import open_source
from distseg.scan.graphs import build_pixel_blocks

IMAGE = make_multispectral_image()[:40, :56, :3]
VOLUME = np.moveaxis(IMAGE, -1, 0)[:, None]
LIMITED_IMAGES = {"MrcDriver": IMAGE[..., :1], "MiraxDriver": IMAGE.astype(np.uint8)}  # What these formats can hold.
DATASET = xr.Dataset({f"B{index + 1}": (("y", "x"), IMAGE[..., index]) for index in range(3)})


def write_band_files():
    os.mkdir("scene")
    return [write_image(f"scene/B{index + 1}.tif", IMAGE[..., index], **UTM) for index in range(3)]


def write_named_bands(*names):
    for index, name in enumerate(names):
        write_layer(Path("product", name), IMAGE[..., index], 10)
    return "product"


def write_item():
    write_image("a.tif", IMAGE, **UTM)
    bands = [{"name": name} for name in ("blue", "green", "red")]
    return str(write_stac_item(Path("item.json"), {"image": {"href": "a.tif", "bands": bands}}))


def write_with(function, path):
    function(path)
    return path


SOURCES = {
    "Sentinel2Driver": lambda: write_named_bands(*(f"T33TWK_20250615T100000_B0{n}_10m.tif" for n in (2, 3, 4))),
    "LandsatDriver": lambda: write_named_bands(
        *(f"LC08_L2SP_190028_20250615_20250620_02_T1_SR_B{n}.TIF" for n in (1, 2, 3))
    ),
    "StacDriver": write_item,
    "FileListDriver": write_band_files,
    "DirectoryDriver": lambda: os.path.dirname(write_band_files()[0]),
    "ZarrDriver": lambda: write_with(lambda path: zarr.create_array(path, data=IMAGE, chunks=(16, 16, 1)), "a.zarr"),
    "MicroscopyDriver": lambda: write_with(
        lambda path: tifffile.imwrite(path, np.moveaxis(IMAGE, -1, 0), tile=(16, 16), photometric="minisblack"),
        "a.ome.tif",
    ),
    "NetcdfDriver": lambda: write_with(DATASET.to_netcdf, "a.nc"),
    "GdalDriver": lambda: write_image("a.img", IMAGE, "ENVI"),
    "CziDriver": lambda: str(scenes.write_czi(Path("a.czi"), VOLUME)),
    "Nd2Driver": lambda: str(scenes.write_nd2(Path("a.nd2"), VOLUME)),
    "LifDriver": lambda: str(scenes.write_lif(Path("a.lif"), VOLUME)),
    "NiftiDriver": lambda: str(scenes.write_nifti(Path("a.nii.gz"), VOLUME)),
    "ImarisDriver": lambda: str(scenes.write_imaris(Path("a.ims"), VOLUME)),
    "Hdf5Driver": lambda: str(scenes.write_hdf5(Path("a.h5"), VOLUME)),
    "DicomDriver": lambda: str(scenes.write_dicom_series(Path("series"), VOLUME)),
    "MrcDriver": lambda: str(scenes.write_mrc(Path("a.mrc"), VOLUME[:1])),
    "MiraxDriver": lambda: str(scenes.write_mirax(Path("a.mrxs"), IMAGE.astype(np.uint8), 8)),
    "XarrayDriver": lambda: DATASET.chunk(y=16),
    "ArrayDriver": lambda: da.from_array(IMAGE, 16),
}


@pytest.mark.parametrize(
    "driver",
    [driver for driver in DRIVERS if not isinstance(driver, UnsupportedFormatDriver)],
    ids=lambda driver: type(driver).__name__,
)
def test_driver_fulfils_contract(driver, tmp_path_factory, monkeypatch):
    source = SOURCES[type(driver).__name__]()
    image = LIMITED_IMAGES.get(type(driver).__name__, IMAGE)
    band_indices = (2, 0) if image.shape[-1] > 1 else (0,)
    written_paths = [path.absolute() for path in Path().rglob("*") if path.is_file()]
    assert select_driver(source) is driver
    assert not any(map(driver.can_open, [None, 3, [], "missing.tif", "missing.ome.tif", "missing.nc", "missing.zarr"]))
    with pytest.raises(distseg.InputError, match="has no level 9"):
        open_source(source, InputOptions(level=9))
    raster = open_source(source, InputOptions())
    assert (raster.shape, raster.dtype) == ((40, 56), image.dtype)
    assert [band.number for band in raster.bands] == [1, 2, 3][: image.shape[-1]]
    assert all(any(map(path.is_relative_to, raster.files)) for path in written_paths)
    assert raster.reader.capabilities.is_streaming == bool(written_paths)
    assert raster.reader.capabilities.is_lazy != bool(written_paths)

    monkeypatch.chdir(tmp_path_factory.mktemp("worker"))
    reader = pickle.loads(cloudpickle.dumps(raster.reader))
    grid = ChunkGrid(raster.shape, (25, 30))
    blocks = build_pixel_blocks(reader, grid, band_indices).to_delayed().ravel()
    for window, block in zip(grid, blocks, strict=True):
        for values, mask in (reader.read_window(window, band_indices), block.compute(scheduler="sync")):
            np.testing.assert_array_equal(values, image[window][..., band_indices])
            assert mask is None or mask.all()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.vsi", b"", "is an Olympus VSI slide, which distseg does not read; convert it"),
        ("a.xyz1", b"text", "is not in a format that distseg reads"),
    ],
)
def test_open_source_names_unsupported_format(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(distseg.InputError, match=message):
        open_source(name, InputOptions())


def test_open_source_does_not_guess_first_axis_of_hdf5():
    xr.Dataset({"volume": (("a", "b", "c"), np.moveaxis(IMAGE, -1, 0))}).to_netcdf("a.h5")
    with pytest.raises(distseg.InputError, match=r"more than one image along page \(0 to 2\)"):
        open_source("a.h5", InputOptions())
    assert len(open_source("a.h5", InputOptions(band_axis=0)).bands) == 3
    np.testing.assert_array_equal(distseg.open_raster("a.h5", select="page=1"), IMAGE[..., 1:2])


def test_open_source_imports_no_cf_library_for_tiff_or_zarr():
    write_image("a.tif", IMAGE, **UTM)
    distseg.convert("a.tif", "a.zarr")
    script = (
        "import sys; from distseg.core.options import InputOptions; from distseg.io.readers.source import open_source;"
        "[open_source(path, InputOptions()) for path in ('a.tif', 'a.zarr')];"
        "print(sorted({'xarray', 'rioxarray', 'pyproj', 'netCDF4', 'dask', 'aiohttp'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
