"""The formats that GDAL reads."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
lazy from rasterio.cache import invalidate as invalidate_cache

from distseg.core.errors import InputError, format_option
from distseg.core.georeference import Georeference, get_coefficients
from distseg.core.options import InputOptions
from distseg.core.paths import is_url, redact_url
from distseg.core.raster import BAND_AXIS_TAG, RGB, Band, PixelData, Raster, RasterReader, ReaderCapabilities
from distseg.core.windows import Shape, Window, get_window_shape
from distseg.io.cf_coordinates import Variable, parse_numbers
from distseg.io.errors import DAMAGED, UNREADABLE, create_damage_error, translate_read_errors
from distseg.io.readers.axes import find_axes, normalize_axis_name, validate_level
from distseg.io.readers.base import Layer, ProcessLocal, SourceDataset
from distseg.io.readers.drivers.exif import read_orientation
from distseg.io.readers.drivers.gdal_files import (
    GDAL_SETTINGS,
    create_environment,
    list_dataset_files,
    make_absolute_name,
    open_gdal_dataset,
)
from distseg.io.readers.drivers.microscopy import MicroscopyDriver
from distseg.io.readers.drivers.tiff import compute_pixel_size, inspect_tiff
from distseg.io.readers.drivers.unsupported import create_format_error
from distseg.io.readers.masks import BlockMask, apply_mask
from distseg.io.readers.pictures import apply_orientation
from distseg.io.readers.variables import name_variable_layers, select_image_variables
from distseg.io.remote import is_remote

__all__ = ["GDAL_SETTINGS", "GdalDriver"]

COLOURS = {*RGB, "alpha"}
# With other mask flags a band's mask follows from nodata or alpha, for which distseg has its own rules.
STORED_MASK_FLAGS = [set(), {"per_dataset"}, {"per_dataset", "nodata"}]
SLOW_DRIVERS = ("JP2OpenJPEG", "JP2KAK", "JP2ECW", "JPEGXL", "WEBP", "AVIF", "HEIF")
SLOW_TIFF_COMPRESSIONS = ("JXL", "LZMA", "WEBP")
MICROSCOPY_SOFTWARE = ("PerkinElmer-QPI",)


class GdalDriver:
    def can_open(self, source: object) -> bool:
        if not isinstance(source, str):
            return False
        return (
            is_url(source)
            or source.startswith("/vsi")
            or os.path.exists(source)
            or make_absolute_name(source) != source
        )

    def open_dataset(self, source: str, options: InputOptions) -> SourceDataset:
        if is_remote(source):
            invalidate_cache(source)  # GDAL would serve the content that the URL had earlier in this process.
        with translate_read_errors(source, UNREADABLE), create_environment(), open_gdal_dataset(source) as dataset:
            if dataset.driver == "SENTINEL2":
                raise create_format_error(
                    source, "a part of a Sentinel-2 product, or a remote one", "pass its local zip or .SAFE"
                )
            if not _is_microscopy(dataset):
                layers = (
                    (_open_layer(source, dataset, options),)
                    if dataset.count
                    else _open_subdatasets(source, dataset, options)
                )
                return SourceDataset(redact_url(source), layers)
        return MicroscopyDriver().open_dataset(source, options)


class GdalReader(RasterReader):
    """Reads through a pool of datasets. With a `value_reader`, GDAL reads only the masks."""

    def __init__(
        self, path: str, level: int, dataset: Any, block_shape: Shape, value_reader: RasterReader | None = None
    ) -> None:
        self._path = make_absolute_name(path)
        self._level = level
        self._value_reader = value_reader
        self._dtypes = [_parse_dtype(name) for name in dataset.dtypes]
        self._mask_flags = _get_mask_flags(dataset)
        # GDAL reverses the rows of a NetCDF variable, which only a transform would record.
        self._settings = {"GDAL_NETCDF_BOTTOMUP": "NO"} if dataset.transform.is_identity else {}
        self._pool = ProcessLocal(_DatasetPool)
        compression = dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION")
        self.capabilities = ReaderCapabilities(
            block_shape,
            math.prod(block_shape) * sum(dtype.itemsize for dtype in self._dtypes),
            is_slow_to_decode=dataset.driver in SLOW_DRIVERS or compression in SLOW_TIFF_COMPRESSIONS,
        )

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        bounds = tuple((span.start, span.stop) for span in window)
        masked_indices = [index for index in band_indices if self._mask_flags[index] in STORED_MASK_FLAGS]
        if masked_indices and "per_dataset" in self._mask_flags[masked_indices[0]]:
            masked_indices = masked_indices[:1]
        with (
            translate_read_errors(self._path, DAMAGED),
            create_environment(**self._settings),
            self._pool.get_value().acquire_dataset(self._path, self._level, window[0]) as dataset,
        ):
            if self._value_reader:
                values, _ = self._value_reader.read_window(window, band_indices)
            else:
                dtypes = {self._dtypes[index] for index in band_indices}
                values = np.empty((*get_window_shape(window), len(band_indices)), np.result_type(*dtypes))
                if len(dtypes) == 1:
                    dataset.read([index + 1 for index in band_indices], window=bounds, out=values.transpose(2, 0, 1))
                else:
                    for destination, index in enumerate(band_indices):
                        values[..., destination] = dataset.read(index + 1, window=bounds)
            if not masked_indices:
                return values, None
            return values, dataset.read_masks([index + 1 for index in masked_indices], window=bounds).all(axis=0)


class _DatasetPool:
    """The open datasets of one file that no thread is using, each with the row that it has reached."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[tuple[int, Any]] = []

    @contextmanager
    def acquire_dataset(self, path: str, level: int, rows: slice) -> Iterator[Any]:
        """Prefer the nearest dataset above `rows`: a PNG or JPEG decodes from the top to reach an earlier row."""
        with self._lock:
            self._entries.sort(key=lambda entry: (entry[0] <= rows.start, entry[0]))
            dataset = self._entries.pop()[1] if self._entries else None
        dataset = dataset or open_gdal_dataset(path, level)
        yield dataset
        with self._lock:
            self._entries.append((rows.stop, dataset))


def _is_microscopy(dataset: Any) -> bool:
    """Return whether the dataset is a TIFF that GDAL would read only in part."""
    if dataset.driver != "GTiff" or dataset.crs or not dataset.transform.is_identity:
        return False
    tags = dataset.tags()
    description = tags.get("TIFFTAG_IMAGEDESCRIPTION", "")
    is_described = description.startswith(("ImageJ=", "Aperio")) or "<OME" in description
    return bool(dataset.subdatasets) or is_described or tags.get("TIFFTAG_SOFTWARE", "").startswith(MICROSCOPY_SOFTWARE)


def _open_subdatasets(path: str, container: Any, options: InputOptions) -> tuple[Layer, ...]:
    """Open the variables of an HDF5 file, a remote NetCDF file or another container."""
    paths = {name.rpartition(":")[2].strip("/"): name for name in container.subdatasets}
    if len(paths) < len(container.subdatasets):
        description = f"a {container.driver} container of {len(container.subdatasets)} images"
        raise create_format_error(path, description, "extract one with gdal_translate")
    with ExitStack() as stack:
        datasets = {name: stack.enter_context(open_gdal_dataset(subdataset)) for name, subdataset in paths.items()}
        variables: dict[Any, Variable] = {
            name: Variable((*_get_leading_axes(dataset), "y", "x"), np.empty(0), dataset.tags(1))
            for name, dataset in datasets.items()
        }
        images: dict[Any, InputOptions] = select_image_variables(variables, options)
        if not images:
            raise InputError(f"{redact_url(path)} holds no image.")
        layers = {name: _open_layer(paths[name], datasets[name], images[name]) for name in images}
    return name_variable_layers(layers, variables)


def _open_layer(path: str, dataset: Any, options: InputOptions) -> Layer:
    """Describe a dataset that has bands. An overview has no metadata of its own, apart from its grid."""
    name = redact_url(path)
    level_count = 1 + len(dataset.overviews(1))
    validate_level(name, options.level, level_count)
    _validate_file_size(path, dataset)
    bands = _describe_bands(dataset)
    bands = [bands[index] for index in _select_band_indices(name, dataset, options)]
    with ExitStack() as stack:
        level = stack.enter_context(open_gdal_dataset(path, options.level)) if options.level else dataset
        raster = _create_raster(path, dataset, level, tuple(bands), options)
    is_indexed = dataset.count == 1 and dataset.colorinterp[0].name == "palette" and raster.dtype.kind == "u"
    bad_band_indices = _get_bad_band_indices(dataset)
    if bad_band_indices and options.bands is None:
        numbers = ", ".join(str(index + 1) for index in sorted(bad_band_indices))
        raster = replace(
            raster, notes=(*raster.notes, f"{name}: its header lists bad bands, which are left out: {numbers}.")
        )
    return Layer(
        replace(raster, level_count=level_count, files=(path,) * is_remote(path) or list_dataset_files(dataset)),
        auxiliary_band_indices=bad_band_indices,
        palette=dataset.colormap(1) if is_indexed else None,
        has_true_alpha=dataset.driver in {"PNG", "WEBP"},
        software=dataset.tags().get("TIFFTAG_SOFTWARE"),
        has_dates_as_bands=len(bands) > 1 and dataset.tags().get(BAND_AXIS_TAG) == "t",
    )


def _create_raster(path: str, dataset: Any, level: Any, bands: tuple[Band, ...], options: InputOptions) -> Raster:
    """Return the raster of one pyramid level, with the reader that suits its storage."""
    name = redact_url(path)
    is_masked = any(flags in STORED_MASK_FLAGS for flags in _get_mask_flags(level))
    is_tiff_file = dataset.driver == "GTiff" and os.path.isfile(path)
    tiff = inspect_tiff(path, level.shape, level.dtypes) if is_tiff_file else None
    # GDAL reports rows as the blocks of some images that must be decoded whole.
    is_one_block = dataset.driver in {"WEBP", "GIF"} or (dataset.driver == "JPEG" and _is_progressive_jpeg(path))
    block_shape = level.shape if is_one_block else (tiff and tiff.compressed_block_shape) or level.block_shapes[0]
    reader = tiff.reader if tiff else None
    if reader is None or is_masked:
        reader = GdalReader(path, options.level, level, block_shape, reader)
    georeference = _describe_georeference(dataset, level)
    raster = Raster(name, level.shape, bands, reader, georeference, is_masked)
    if tiff and tiff.is_block_stored is not None and options.nodata != "none":
        note = f"{name}: tiles that the file does not store are nodata; --nodata none reads them as 0."
        raster = apply_mask(
            raster, BlockMask(tiff.is_block_stored, tiff.block_shape, () if raster.declares_nodata else (note,))
        )
    if georeference.is_georeferenced:
        return raster
    orientation = int(tiff.orientation) if tiff else read_orientation(dataset)
    return apply_orientation(raster, orientation, is_sequential=dataset.driver in ("JPEG", "PNG"))


def _get_mask_flags(dataset: Any) -> list[set[str]]:
    return [{flag.name for flag in flags} for flags in dataset.mask_flag_enums]


def _describe_bands(dataset: Any) -> list[Band]:
    dtypes = map(_parse_dtype, dataset.dtypes)
    names = (name or None for name in dataset.descriptions)
    colours = (colour.name if colour.name in COLOURS else None for colour in dataset.colorinterp)
    # The one transparent colour of a PNG is a mask, and not a nodata value in each band.
    has_colour_key = {"per_dataset", "nodata"} <= _get_mask_flags(dataset)[0]
    nodata = [None] * dataset.count if has_colour_key else dataset.nodatavals
    fields = range(dataset.count), dtypes, names, colours, nodata, dataset.scales, dataset.offsets
    return list(map(Band, *fields, strict=True))


def _get_bad_band_indices(dataset: Any) -> frozenset[int]:
    """Return the bands that the `bbl` field of an ENVI header marks with 0."""
    multipliers = parse_numbers(dataset.tags(ns="ENVI").get("bbl"))
    return frozenset(np.flatnonzero(multipliers == 0).tolist() if len(multipliers) == dataset.count else ())


def _get_leading_axes(dataset: Any) -> dict[str, int]:
    """Return the names and lengths of the axes that GDAL has flattened into bands."""
    tags = dataset.tags()
    if dataset.driver == "netCDF":
        dims = filter(None, tags.get("NETCDF_DIM_EXTRA", "").strip("{}").split(","))
        lengths = {dim: int(parse_numbers(tags.get(f"NETCDF_DIM_{dim}_DEF", "0"))[0]) for dim in dims}
        if math.prod(lengths.values()) == dataset.count:
            return lengths
    # Nothing says whether the first axis of an HDF5 dataset holds bands, slices or dates.
    return {"page" if dataset.driver in ("HDF5Image", "netCDF") else "band": dataset.count}


def _select_band_indices(name: str, dataset: Any, options: InputOptions) -> list[int]:
    lengths = _get_leading_axes(dataset)
    if dataset.tags().get(BAND_AXIS_TAG) == "t" and "t" in map(normalize_axis_name, options.axis_indices):
        lengths = {"t": dataset.count}
    options = replace(options, band_axis=None) if "band" in lengths else options
    axes = find_axes(name, [*lengths, "y", "x"], [*lengths.values(), *dataset.shape], options)
    if (axes.y, axes.x) != (len(lengths), len(lengths) + 1):
        raise create_format_error(name, "an array whose last two axes are not rows and columns", "convert it to Zarr")
    if axes.stack:
        selection = format_option("select", ",".join(f"{axis}=0" for axis in axes.stack))
        raise InputError(
            f"{name} has several planes along {' and '.join(axes.stack)}, and is read through GDAL one plane at a "
            f"time; choose one with {selection}, or use a local NetCDF file or a Zarr store."
        )
    indices = np.arange(dataset.count).reshape(*lengths.values(), 1, 1)
    return list(map(int, np.ravel(indices[axes.build_index((0, 0), slice(None))])))


def _is_progressive_jpeg(path: str) -> bool:
    """Return whether a local JPEG's frame marker, the first from C0 to C2, is C2."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        file.seek(2)
        while len(header := file.read(4)) == 4 and header[1] not in (0xC0, 0xC1, 0xC2):
            file.seek(max(0, int.from_bytes(header[2:]) - 2), os.SEEK_CUR)
    return header[:2] == b"\xff\xc2"


def _validate_file_size(path: str, dataset: Any) -> None:
    """Refuse a truncated ENVI file, whose missing part GDAL reads as zeros."""
    header = dataset.tags(ns="ENVI")
    if dataset.driver != "ENVI" or header.get("file_compression", "0") != "0" or not os.path.isfile(dataset.files[0]):
        return
    pixel_bytes = sum(_parse_dtype(name).itemsize for name in dataset.dtypes)
    required_bytes = int(header.get("header_offset", 0)) + math.prod(dataset.shape) * pixel_bytes
    if (size := os.path.getsize(dataset.files[0])) < required_bytes:
        raise create_damage_error(path, f"it has {size:,} bytes, and its header needs {required_bytes:,}")


def _parse_dtype(name: str) -> np.dtype[Any]:
    return np.dtype("complex64" if name == "complex_int16" else name)


def _describe_georeference(dataset: Any, level: Any) -> Georeference:
    transform = None if dataset.transform.is_identity else get_coefficients(level.transform)
    gcps, gcp_crs = ((), None) if transform else level.gcps
    crs = gcp_crs or dataset.crs
    georeference = Georeference(
        crs.to_wkt() if crs else None,
        transform,
        tuple((gcp.row, gcp.col, gcp.x, gcp.y, gcp.z or 0) for gcp in gcps),
        level.rpcs.to_dict() if level.rpcs else None,
    )
    tags = dataset.tags()
    resolution = [next(iter(parse_numbers(tags.get(f"TIFFTAG_{axis}RESOLUTION"))), 0) for axis in "XY"]
    microns = compute_pixel_size(resolution, int(tags.get("TIFFTAG_RESOLUTIONUNIT", "2")[:1]))
    if georeference.is_georeferenced or not microns:
        return georeference
    return Georeference(microns=(microns[0] * dataset.height / level.height, microns[1] * dataset.width / level.width))
