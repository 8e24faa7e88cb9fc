"""The source drivers, in the order in which they are tried."""

import os
from dataclasses import replace

from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.core.paths import list_source_paths
from distseg.io.readers.base import SourceDataset, SourceDriver
from distseg.io.readers.drivers.array import ArrayDriver
from distseg.io.readers.drivers.band_files import SUFFIXES, DirectoryDriver, FileListDriver
from distseg.io.readers.drivers.gdal import GdalDriver
from distseg.io.readers.drivers.microscopy import MicroscopyDriver
from distseg.io.readers.drivers.netcdf import NetcdfDriver
from distseg.io.readers.drivers.unsupported import UnsupportedFormatDriver
from distseg.io.readers.drivers.xarray import XarrayDriver
from distseg.io.readers.drivers.zarr import ZarrDriver
from distseg.io.readers.instruments.czi import CziDriver
from distseg.io.readers.instruments.dicom import DicomDriver
from distseg.io.readers.instruments.hdf5 import Hdf5Driver
from distseg.io.readers.instruments.imaris import ImarisDriver
from distseg.io.readers.instruments.lif import LifDriver
from distseg.io.readers.instruments.mrc import MrcDriver
from distseg.io.readers.instruments.nd2 import Nd2Driver
from distseg.io.readers.instruments.nifti import NiftiDriver
from distseg.io.readers.instruments.slides import MiraxDriver
from distseg.io.readers.products.landsat import LandsatDriver
from distseg.io.readers.products.sentinel2 import Sentinel2Driver
from distseg.io.readers.products.stac import StacDriver


def open_dataset(source: object, options: InputOptions) -> SourceDataset:
    """Open `source` with the first driver that accepts it."""
    if paths := list_source_paths(source):
        source = paths if len(paths) > 1 else paths[0]
    if options.band_files and isinstance(source, str) and _holds_band_files(source):
        # A product reserves its fill value, and models of release 0.2.0 were fitted with this rule.
        return replace(DirectoryDriver(open_dataset).open_dataset(source, options), fill_needs_border=False)
    return select_driver(source).open_dataset(source, options)


def _holds_band_files(path: str) -> bool:
    """Return whether `path` is the directory of a product, with rasters directly in it."""
    is_product = os.path.isdir(path) and select_driver(path) in PRODUCT_DRIVERS
    return is_product and any(os.path.splitext(name)[1].lower() in SUFFIXES for name in os.listdir(path))


def select_driver(source: object) -> SourceDriver:
    for driver in DRIVERS:
        if driver.can_open(source):
            return driver
    if isinstance(source, str | os.PathLike):
        raise InputError(f"{source} does not exist; check the path.")
    raise InputError(
        f"a {type(source).__name__} is not an image; pass a path, a URL, a list of those, "
        "or a NumPy, Dask, Zarr or xarray array."
    )


PRODUCT_DRIVERS: list[SourceDriver] = [Sentinel2Driver(), LandsatDriver(), StacDriver()]
INSTRUMENT_DRIVERS: list[SourceDriver] = [
    CziDriver(),
    Nd2Driver(),
    LifDriver(),
    NiftiDriver(),
    MiraxDriver(),
    ImarisDriver(),
    Hdf5Driver(),
    DicomDriver(),
    MrcDriver(),
]
# A driver precedes the more general ones that would also accept its sources.
DRIVERS: list[SourceDriver] = [
    *PRODUCT_DRIVERS,
    ZarrDriver(),
    *INSTRUMENT_DRIVERS,
    FileListDriver(open_dataset),
    UnsupportedFormatDriver(),
    DirectoryDriver(open_dataset),
    MicroscopyDriver(),
    NetcdfDriver(),
    GdalDriver(),
    XarrayDriver(),
    ArrayDriver(),
]
