"""Slides, OME-TIFF, ImageJ hyperstacks and other TIFFs of several pages, of which GDAL reads only the first."""

import os
import re
from dataclasses import replace
from typing import Any
lazy from xml.etree import ElementTree

lazy import fsspec

from distseg.core.errors import InputError
from distseg.core.georeference import Georeference
from distseg.core.options import InputOptions
from distseg.core.paths import get_file_name, is_url, redact_url
from distseg.core.raster import RGB, Raster
from distseg.io.errors import UNREADABLE, create_damage_error, translate_read_errors
from distseg.io.readers.arrays import StoredArrayReader, describe_array
from distseg.io.readers.axes import Axes, find_axes, select_position, validate_level
from distseg.io.readers.base import Layer, SourceDataset
from distseg.io.readers.drivers.tiff import TiffArray, compute_pixel_size
from distseg.io.readers.drivers.tiff_pages import open_tiff, validate_page_chain, validate_segments
from distseg.io.remote import get_storage_options
from distseg.io.units import get_microns_per_unit, get_seconds_per_unit

SLIDE_SUFFIXES = (".svs", ".ndpi", ".scn", ".bif", ".qptiff", ".lsm")
SUFFIXES = (*SLIDE_SUFFIXES, ".ome.tif", ".ome.tiff", ".ome.btf", ".ome.tf8", ".ome.tf2")
AXIS_NAMES = {"Q": None, "I": "page", "R": "p", "M": "tile", "A": "angle", "P": "phase", "E": "wavelength"}
PREVIEW_NAMES = {"thumbnail", "label", "macro", "overview", "label image", "macro image"}
MICRO_MANAGER_KINDS = ("mmstack", "ndtiff")  # tifffile finds their planes by an index, and not by OME-XML.
RGB_PHOTOMETRICS = (2, 6)  # RGB, and YCbCr, which the JPEG decoder converts.
ALPHA_SAMPLES = ((1,), (2,))  # Associated and unassociated alpha.
SLOW_COMPRESSIONS = (33003, 33004, 33005, 34712, 34925, 50001, 50002, 52546)  # JPEG 2000, LZMA, WebP and JPEG XL.

type PixelSize = tuple[float, float] | None  # The height and width in microns.


class MicroscopyDriver:
    def can_open(self, source: object) -> bool:
        is_named_slide = isinstance(source, str) and get_file_name(source).lower().endswith(SUFFIXES)
        return is_named_slide and (is_url(str(source)) or os.path.isfile(str(source)))

    def open_dataset(self, source: str, options: InputOptions) -> SourceDataset:
        with translate_read_errors(source, UNREADABLE):
            with open_tiff(source) as tiff:
                companion_path = _find_companion_path(source, tiff)
                if companion_path is None:
                    return SourceDataset(redact_url(source), (_open_layer(source, tiff, None, options),))
            ome_xml = _read_ome_xml(source, companion_path)
            with open_tiff(source, ome_xml) as tiff:
                return SourceDataset(
                    redact_url(source), (_open_layer(source, tiff, ome_xml, options),), files=(companion_path,)
                )


def _find_companion_path(path: str, tiff: Any) -> str | None:
    """Return the file that holds the OME-XML of an OME-TIFF that has only a BinaryOnly element."""
    if tiff.is_micromanager or "BinaryOnly" not in (tiff.ome_metadata or ""):
        return None
    element = ElementTree.fromstring(tiff.ome_metadata).find("{*}BinaryOnly")
    if element is None:
        return None
    file_name = get_file_name(element.get("MetadataFile", ""))  # Metadata must not direct a read to another location.
    if is_url(path):
        return re.sub(r"[^/?]*(?=\?|$)", lambda _: file_name, path, count=1)
    return os.path.join(os.path.dirname(path), file_name)


def _read_ome_xml(path: str, companion_path: str) -> str:
    try:
        if companion_path.lower().partition("?")[0].endswith(SUFFIXES):
            with open_tiff(companion_path) as tiff:
                return str(tiff.ome_metadata)
        with fsspec.open(companion_path, encoding="utf-8", mode="rt", **get_storage_options(companion_path)) as file:
            return str(file.read())
    except FileNotFoundError:
        raise InputError(
            f"{redact_url(path)} keeps its metadata in the companion file {get_file_name(companion_path)}, which is "
            "missing; put it in the same directory."
        ) from None


def _open_layer(path: str, tiff: Any, ome_xml: str | None, options: InputOptions) -> Layer:
    name = redact_url(path)
    if not tiff.is_micromanager:
        validate_page_chain(path, tiff)
    series_indices = [
        index for index, series in enumerate(tiff.series) if series.name.lower() not in PREVIEW_NAMES
    ] or [0]
    if not (tiff.is_ome or tiff.is_shaped):
        series_indices = series_indices[:1]  # The other series are a scanner's previews.
    position, options = select_position(name, len(series_indices), options)
    series_index = series_indices[position]
    pyramid = tiff.series[series_index]
    validate_level(name, options.level, len(pyramid.levels))
    series = pyramid.levels[options.level]
    files = _list_series_files(path, tiff, series)

    dims: list[str | None] = [AXIS_NAMES.get(axis, axis) for axis in series.axes]
    has_one_column = series.axes == "IYX" and series.shape[-1] == 1  # A (y, x, 1) array without metadata.
    if has_one_column or (series.kind == "shaped" and "Q" in series.axes):
        dims = [None] * series.ndim  # tifffile has split an array without axis names into pages by its shape alone.
    axes = find_axes(name, dims, series.shape, options)
    array = TiffArray(path, series, series_index, options.level, ome_xml)
    reader = StoredArrayReader(path, array, axes)
    reader.capabilities = replace(
        reader.capabilities, is_slow_to_decode=series.keyframe.compression in SLOW_COMPRESSIONS
    )
    microns = _get_pixel_size(tiff, pyramid, series_index)
    if microns:
        y_factor, x_factor = (pyramid.shape[axis] / series.shape[axis] for axis in (axes.y, axes.x))
        microns = microns[0] * y_factor, microns[1] * x_factor
    z_microns, frame_seconds = _get_stack_spacing(tiff, pyramid, series_index)
    if z_microns and "z" in axes.stack:
        z_microns *= pyramid.shape[axes.stack["z"]] / series.shape[axes.stack["z"]]
    georeference = Georeference(microns=microns, z_microns=z_microns, frame_seconds=frame_seconds)
    channel_names = _get_channel_names(tiff, pyramid, series_index, axes)
    raster = describe_array(name, array, axes, reader, channel_names, georeference)
    return Layer(_assign_colours(raster, series, axes), software=tiff.pages.first.software).replace_raster(
        files=(path,) if is_url(path) else files,
        is_masked=not array.contiguous_data and any(0 in page.databytecounts for page in series),
        level_count=len(pyramid.levels),
    )


def _assign_colours(raster: Raster, series: Any, axes: Axes) -> Raster:
    colours: list[str | None] = [None] * len(raster.bands)
    if axes.band is not None and series.axes[axes.band] == "S":
        if series.keyframe.photometric in RGB_PHOTOMETRICS:
            colours[:3] = RGB
        if series.keyframe.extrasamples[-1:] in ALPHA_SAMPLES:
            colours[-1] = "alpha"
    bands = tuple(replace(band, colour=colour) for band, colour in zip(raster.bands, colours, strict=True))
    return replace(raster, bands=bands)


def _list_series_files(path: str, tiff: Any, series: Any) -> tuple[str, ...]:
    """Return the files of a complete series. tifffile would fill what is missing with zeros, or offer fewer axes."""
    if series.kind not in MICRO_MANAGER_KINDS:
        plane_size = series.keyframe.imagelength * series.keyframe.imagewidth
        declared_size = 0 if series.kind == "ome" else (tiff.imagej_metadata or {}).get("images", 1) * plane_size
        is_parsed = (not tiff.is_ome or series.kind == "ome") and (not tiff.is_shaped or series.kind == "shaped")
        if series.size < declared_size or not is_parsed:
            raise create_damage_error(path, "it holds fewer images than its metadata declares")
    if series.dataoffset is not None and not series.is_multifile:
        if (required_bytes := series.dataoffset + series.nbytes) > tiff.filehandle.size:
            raise create_damage_error(path, f"it has {tiff.filehandle.size:,} of {required_bytes:,} bytes")
        return (os.path.abspath(path),)
    pages = list(series)
    # tifffile represents a plane that Micro-Manager indexed but did not write as a frame without bytes.
    is_indexed = series.kind in MICRO_MANAGER_KINDS
    if any(page is None or (is_indexed and not any(page.databytecounts)) for page in pages):
        raise InputError(
            f"{redact_url(path)} lacks some of its planes; keep all its files complete, in one directory and under "
            "their original names."
        )
    for page in pages:
        validate_segments(path, page)
    return tuple(
        dict.fromkeys([os.path.abspath(path), *(os.path.abspath(page.parent.filehandle.path) for page in pages)])
    )


def _get_ome_pixels(tiff: Any, series_index: int) -> Any:
    return ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")[series_index]


def _get_channel_names(tiff: Any, series: Any, series_index: int, axes: Axes) -> list[Any]:
    if series.kind == "ome":
        return [channel.get("Name", "") for channel in _get_ome_pixels(tiff, series_index).findall("{*}Channel")]
    if series.kind in MICRO_MANAGER_KINDS:
        return list(tiff.micromanager_metadata.get("Summary", {}).get("ChNames") or ())
    if isinstance(labels := (tiff.imagej_metadata or {}).get("Labels"), list):
        return labels
    is_page_per_band = axes.band == 0 and series.ndim == 3 and len(series) == series.shape[0] and series.axes[0] != "S"
    if not is_page_per_band or not (tiff.is_qpi or "PageName" in series.keyframe.tags):
        return []
    pages = [page.aspage() for page in series]
    if tiff.is_qpi:
        return [ElementTree.fromstring(page.description).findtext("Name", "") for page in pages]
    return [page.tags.valueof("PageName", "") for page in pages]


def _get_stack_spacing(tiff: Any, series: Any, series_index: int) -> tuple[float | None, float | None]:
    """Return the microns between two slices and the seconds between two frames, as far as they are declared."""
    imagej = tiff.imagej_metadata or {}
    if series.kind == "ome":
        pixels = _get_ome_pixels(tiff, series_index)
        spacing = pixels.get("PhysicalSizeZ", 0), pixels.get("PhysicalSizeZUnit", "um")
        interval = pixels.get("TimeIncrement", 0), pixels.get("TimeIncrementUnit", "s")
    elif tiff.is_lsm:
        spacing = tiff.lsm_metadata["VoxelSizeZ"], "m"
        interval = tiff.lsm_metadata["TimeIntervall"], "s"
    else:
        # ImageJ omits a spacing of 1.
        spacing = imagej.get("spacing", 1), imagej.get("zunit", imagej.get("unit"))
        interval = imagej.get("finterval", 0), imagej.get("tunit", "sec")
    microns = abs(float(spacing[0])) * (get_microns_per_unit(spacing[1]) or 0)
    seconds = float(interval[0]) * (get_seconds_per_unit(interval[1]) or 0)
    return microns if microns > 0 else None, seconds if seconds > 0 else None


def _get_pixel_size(tiff: Any, series: Any, series_index: int) -> PixelSize:
    """Return the size of a pixel at full resolution."""
    page = tiff.pages.first
    imagej = tiff.imagej_metadata or {}
    if series.kind == "ome":
        pixels = _get_ome_pixels(tiff, series_index)
        sizes = [
            (float(pixels.get(f"PhysicalSize{axis}", 0)), pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "YX"
        ]
    elif tiff.is_svs:
        fields = dict(part.split(" = ", 1) for part in page.description.split("|") if " = " in part)
        sizes = [(float(fields.get("MPP", "0").replace(",", ".")), "um")] * 2
    elif "unit" in imagej and all(page.resolution):
        x_resolution, y_resolution = page.resolution
        sizes = [(1 / y_resolution, imagej.get("yunit", imagej["unit"])), (1 / x_resolution, imagej["unit"])]
    else:
        return compute_pixel_size(page.resolution, page.resolutionunit)
    height, width = (size * (get_microns_per_unit(unit) or 0) for size, unit in sizes)
    return (height, width) if height > 0 and width > 0 else None
