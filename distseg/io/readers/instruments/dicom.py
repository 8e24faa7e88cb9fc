"""DICOM images and series, through pydicom."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pydicom
lazy from pydicom.pixels.decoders.base import get_decoder
lazy from pydicom.pixels.utils import pixel_array, pixel_dtype

from distseg.core.errors import InputError
from distseg.core.georeference import Georeference
from distseg.core.options import InputOptions
from distseg.core.paths import get_natural_sort_key
from distseg.core.windows import Window
from distseg.io.errors import DAMAGED, UNREADABLE, translate_read_errors
from distseg.io.readers.axes import select_image, validate_level
from distseg.io.readers.base import Layer
from distseg.io.readers.drivers.band_files import SUFFIXES as RASTER_SUFFIXES
from distseg.io.readers.instruments.base import (
    FrameArray,
    InstrumentDriver,
    create_calibration,
    create_layer,
    read_header,
)
from distseg.io.readers.instruments.slides import open_slide

WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
MICRONS_PER_MILLIMETRE = 1000
POSITION_DECIMALS = 4  # Of a millimetre. Frames that agree to this many are the same slice.
MAX_SPACING_DEVIATION = 0.05  # Of the mean distance between slices. Files round their positions.
LPS_TO_RAS = np.array([[-1], [-1], [1]])


class _Frame(NamedTuple):
    path: str
    frame_index: int  # In its file.
    orientation: tuple[float, ...] | None  # The directions in which the column index and the row index increase.
    position: tuple[float, ...] | None  # Of the first pixel's centre, in millimetres.
    slope: float
    intercept: float
    temporal_index: int
    instance_number: int


class _Series(NamedTuple):
    header: Any  # That of the first file.
    frames: list[_Frame]


class DicomDriver(InstrumentDriver):
    """Opens one file, a list of files, or a directory in which they outnumber other rasters."""

    description = "DICOM data"
    module_names = ("pydicom", "openslide", "openslide_bin")
    suffixes = (".dcm", ".dicom")

    def can_open(self, source: object) -> bool:
        if isinstance(source, list):
            return bool(source) and all(isinstance(item, str) and _is_dicom_file(item) for item in source)
        if not isinstance(source, str):
            return False
        if not os.path.isdir(source):
            return super().can_open(source) or _is_dicom_file(source)
        paths = _list_directory(source)
        other_paths = [path for path in paths if os.path.splitext(path)[1].lower() not in RASTER_SUFFIXES]
        surplus_paths = itertools.islice(filter(_is_dicom_file, other_paths), len(paths) - len(other_paths), None)
        return any(surplus_paths)

    def open_layer(self, source: str | list[str], options: InputOptions) -> Layer:
        if isinstance(source, list):
            name, paths = f"the series of {source[0]}", source
        else:
            name = source
            paths = list(filter(_is_dicom_file, _list_directory(source))) if os.path.isdir(source) else [source]
        all_series = _group_series(paths)
        if not all_series:
            raise InputError(f"{name} holds no image; pass the directory that holds the files of a series.")
        index, options = select_image(name, list(map(_describe_series, all_series)), options)
        series = all_series[index]
        if series.header.get("SOPClassUID") != WHOLE_SLIDE_CLASS:
            return _open_series(name, series, options).replace_raster(files=tuple(paths))
        # OpenSlide finds the other levels in the directory of the file.
        path = series.frames[0].path
        files = filter(_is_dicom_file, _list_directory(os.path.dirname(path)))
        return open_slide(name, path, options).replace_raster(files=tuple(files))


def _list_directory(directory: str) -> list[str]:
    names = sorted((name for name in os.listdir(directory) if not name.startswith(".")), key=get_natural_sort_key)
    return [os.path.join(directory, name) for name in names]


def _is_dicom_file(path: str) -> bool:
    """A TIFF can be a DICOM file too, and is then read as one only if it is named so."""
    header = read_header(path, 132)
    is_tiff = header.startswith((b"II", b"MM")) and not path.lower().endswith(DicomDriver.suffixes)
    return header[128:] == b"DICM" and not is_tiff


def _group_series(paths: Sequence[str]) -> list[_Series]:
    """Group the frames that can be stacked. A series may also hold a localizer in another orientation."""
    groups: dict[Any, _Series] = {}
    for path in paths:
        with translate_read_errors(path, UNREADABLE):
            header = pydicom.dcmread(path, stop_before_pixels=True)
            series_uid = header.get("SeriesInstanceUID")
            if header.get("SOPClassUID") == WHOLE_SLIDE_CLASS:
                groups.setdefault(series_uid, _Series(header, [next(_iterate_frames(path, header))]))
            elif "Rows" in header:
                layout = header.Rows, header.Columns, header.SamplesPerPixel, pixel_dtype(header)
                for frame in _iterate_frames(path, header):
                    key = series_uid, layout, frame.orientation and tuple(np.round(frame.orientation, 2))
                    groups.setdefault(key, _Series(header, [])).frames.append(frame)
    return sorted(groups.values(), key=lambda series: int(series.header.get("SeriesNumber") or 0))


def _iterate_frames(path: str, header: Any) -> Iterator[_Frame]:
    for index in range(int(header.get("NumberOfFrames") or 1)):
        get_value = partial(_get_frame_value, header, index)
        orientation = get_value("PlaneOrientationSequence", "ImageOrientationPatient")
        position = get_value("PlanePositionSequence", "ImagePositionPatient")
        temporal_index = get_value("FrameContentSequence", "TemporalPositionIndex")
        yield _Frame(
            os.path.abspath(path),
            index,
            tuple(map(float, orientation)) if orientation else None,
            tuple(map(float, position)) if position and orientation else None,
            float(get_value("PixelValueTransformationSequence", "RescaleSlope") or 1),
            float(get_value("PixelValueTransformationSequence", "RescaleIntercept") or 0),
            int(temporal_index or header.get("TemporalPositionIdentifier") or 0),
            int(header.get("InstanceNumber") or 0),
        )


def _get_frame_value(header: Any, index: int, sequence_name: str, keyword: str) -> Any:
    """An enhanced image has the attribute in the frame's functional groups, or in those that its frames share."""
    frame_groups = header.get("PerFrameFunctionalGroupsSequence") or ()
    for groups in (*frame_groups[index : index + 1], *(header.get("SharedFunctionalGroupsSequence") or ())):
        if (items := groups.get(sequence_name)) and keyword in items[0]:
            return items[0].get(keyword)
    return header.get(keyword)


def _describe_series(series: _Series) -> str:
    header = series.header
    title = f"series {header.get('SeriesNumber') or '?'} {header.get('SeriesDescription') or ''}".strip()
    is_slide = header.get("SOPClassUID") == WHOLE_SLIDE_CLASS
    return f"{title}, {'a slide' if is_slide else f'{len(series.frames)} x {header.Rows} x {header.Columns}'}"


def _open_series(name: str, series: _Series, options: InputOptions) -> Layer:
    validate_level(name, options.level, 1)
    header = series.header
    _validate_encoding(name, header)
    slices = _sort_frames(name, series.frames)
    first = slices[0][0]
    if len({frame.temporal_index for frame in slices[0]}) == len(slices[0]) or "FrameTime" in header:
        repetition_axis = "t"
    else:
        repetition_axis = "page"  # These may be echoes, cardiac phases or slices without a position.
    frame_shape = (header.Rows, header.Columns, *[header.SamplesPerPixel] * (header.SamplesPerPixel > 1))
    dims = [repetition_axis, "z", *"yxs"[: len(frame_shape)]]
    outer_shape = len(slices[0]), len(slices)
    if first.position is None:
        dims[1] = "scene"  # This leaves z to the option `stack`.
    # A PET series has a slope for each slice, which a band cannot declare.
    is_rescaled = len({(frame.slope, frame.intercept) for frame in series.frames}) > 1
    dtype = np.dtype(np.float32) if is_rescaled else pixel_dtype(header).newbyteorder("=")
    padding = header.get("PixelPaddingValue")
    if padding is not None:  # Its value representation is often unsigned although the pixels are signed.
        padding = np.array(int(padding)).astype(pixel_dtype(header)).item()
    read_frame = partial(_read_frame, slices, is_rescaled, padding)
    array = FrameArray((*outer_shape, *frame_shape), dtype, (1, 1, *frame_shape), 2, read_frame)
    georeference, notes = _calibrate_series(name, header, slices)
    is_compressed = header.file_meta.TransferSyntaxUID.is_compressed
    layer = create_layer(name, array, dims, options, georeference, is_slow_to_decode=is_compressed)
    units = {} if is_rescaled else {"scale": first.slope, "offset": first.intercept, "nodata": padding}
    return layer.replace_raster(bands=tuple(replace(band, **units) for band in layer.raster.bands), notes=notes)


def _validate_encoding(name: str, header: Any) -> None:
    syntax = header.file_meta.TransferSyntaxUID
    if not (decoder := get_decoder(syntax)).is_available:
        raise InputError(
            f"{name} is compressed as {syntax.name}, for which pydicom needs one of these plugins: "
            f"{'; '.join(decoder.missing_dependencies)}."
        )
    if header.get("PhotometricInterpretation") == "PALETTE COLOR":
        raise InputError(f"{name} holds the indices of a palette, which distseg does not read; convert it to RGB.")


def _sort_frames(name: str, frames: list[_Frame]) -> list[list[_Frame]]:
    """Return the frames of each slice, by ascending position along the normal of their plane."""
    frames_by_distance = defaultdict(list)
    normal = _compute_normal(frames[0])
    for frame in sorted(frames, key=lambda frame: (frame.temporal_index, frame.instance_number, frame.frame_index)):
        distance = 0 if frame.position is None else round(float(normal @ frame.position), POSITION_DECIMALS)
        frames_by_distance[distance].append(frame)
    counts = set(map(len, frames_by_distance.values()))
    if len(counts) > 1:
        raise InputError(
            f"{name} has {min(counts)} images at one position and {max(counts)} at another; "
            "remove the duplicate files, or add the missing ones."
        )
    return [frames_by_distance[distance] for distance in sorted(frames_by_distance)]


def _compute_normal(frame: _Frame) -> NDArray[Any]:
    return np.cross(*np.reshape(frame.orientation, (2, 3))) if frame.orientation else np.zeros(3)


def _calibrate_series(name: str, header: Any, slices: list[list[_Frame]]) -> tuple[Georeference, tuple[str, ...]]:
    """Return the calibration, and a note if the slices have no common spacing."""
    first = slices[0][0]
    spacing = _get_frame_value(header, first.frame_index, "PixelMeasuresSequence", "PixelSpacing") or (0, 0)
    height, width = map(float, spacing)
    microns = {"y": height * MICRONS_PER_MILLIMETRE, "x": width * MICRONS_PER_MILLIMETRE}
    frame_seconds = float(header.get("FrameTime") or 0) / 1000
    if not (first.orientation and first.position and height and width):
        return create_calibration(microns, frame_seconds), ()
    normal = _compute_normal(first)
    steps = np.diff([frames[0].position for frames in slices], axis=0) if len(slices) > 1 else normal[None]
    distances = steps @ normal
    if np.ptp(distances) > MAX_SPACING_DEVIATION * distances.mean():
        note = (
            f"{name}: its slices are {distances.min():.4g} to {distances.max():.4g} mm apart, so files may be missing, "
            "and a voxel's depth is unknown."
        )
        return create_calibration(microns, frame_seconds), (note,)
    # With a tilted gantry the step between slices is not along the normal.
    column_step, row_step = np.reshape(first.orientation, (2, 3)) * [[width], [height]]
    matrix = LPS_TO_RAS * np.column_stack([column_step, row_step, steps.mean(axis=0), first.position])
    georeference = create_calibration(microns | {"z": distances.mean() * MICRONS_PER_MILLIMETRE}, frame_seconds)
    return replace(georeference, world_matrix=tuple(matrix.ravel().tolist())), ()


def _read_frame(
    slices: list[list[_Frame]], is_rescaled: bool, padding: int | None, indices: tuple[int, ...], window: Window
) -> NDArray[Any]:
    frame = slices[indices[1]][indices[0]]
    with translate_read_errors(frame.path, DAMAGED):
        values: NDArray[Any] = pixel_array(frame.path, index=frame.frame_index)[window]
    return np.where(values == padding, math.nan, values * frame.slope + frame.intercept) if is_rescaled else values
