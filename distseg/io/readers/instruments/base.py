"""What the drivers of instruments' formats share."""

import importlib.util
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.errors import InputError
from distseg.core.georeference import Georeference
from distseg.core.options import InputOptions
from distseg.core.paths import get_file_name, is_url, redact_url
from distseg.core.raster import RGB
from distseg.core.windows import Shape, Window, get_window_shape
from distseg.io.errors import UNREADABLE, translate_read_errors
from distseg.io.readers.arrays import StoredArrayReader, describe_array
from distseg.io.readers.axes import find_axes
from distseg.io.readers.base import Layer, SourceDataset


class InstrumentDriver(ABC):
    """A driver that recognises its format without its library, so that the error can name what to install."""

    description: str
    module_names: tuple[str, ...]
    suffixes: tuple[str, ...]

    def can_open(self, source: object) -> bool:
        is_named = isinstance(source, str) and get_file_name(source).lower().endswith(self.suffixes)
        return is_named and (is_url(str(source)) or os.path.isfile(str(source)))

    def open_dataset(self, source: Any, options: InputOptions) -> SourceDataset:
        path = source if isinstance(source, str) else source[0]
        if is_url(path):
            raise InputError(f"{redact_url(path)} is {self.description}, which must be a local file; download it.")
        if not all(map(importlib.util.find_spec, self.module_names)):
            raise InputError(
                f"{path} is {self.description}, which needs further packages; run pip install 'distseg[microscopy]'."
            )
        with translate_read_errors(path, UNREADABLE):
            layer = self.open_layer(source, options)
        return SourceDataset(layer.raster.name, (layer.replace_raster(files=layer.raster.files or (path,)),))

    @abstractmethod
    def open_layer(self, source: Any, options: InputOptions) -> Layer: ...


class IndexedArray(ABC):
    """An array for `StoredArrayReader`, of which a subclass reads windows."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    def __getitem__(self, index: tuple[int | slice, ...]) -> NDArray[Any]:
        window = tuple(
            slice(*item.indices(size)[:2]) if isinstance(item, slice) else slice(item, item + 1)
            for item, size in zip(index, self.shape, strict=True)
        )
        return self.read_window(window)[tuple(slice(None) if isinstance(item, slice) else 0 for item in index)]

    @abstractmethod
    def read_window(self, window: Window) -> NDArray[Any]:
        """Return the values in one slice of every axis. Pixels that the file does not store may be masked."""


@dataclass(frozen=True)
class FrameArray(IndexedArray):
    """An array that is stored as a frame for each index along its first `outer_axis_count` axes."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    outer_axis_count: int
    read_frame: Callable[[tuple[int, ...], Window], NDArray[Any]]  # From those indices and a window of the frame.

    def read_window(self, window: Window) -> NDArray[Any]:
        shape = get_window_shape(window)
        values = np.empty(shape, self.dtype)
        for offsets in np.ndindex(shape[: self.outer_axis_count]):
            indices = tuple(span.start + offset for span, offset in zip(window, offsets, strict=False))
            frame = self.read_frame(indices, window[self.outer_axis_count :])
            if np.ma.is_masked(frame):
                values = np.ma.asarray(values)
            values[offsets] = frame
        return values


def read_header(path: str, byte_count: int) -> bytes:
    """Return the start of a local file, or nothing if `path` is not a readable file."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(byte_count)


def create_calibration(microns: Mapping[str, float | None], frame_seconds: float | None = None) -> Georeference:
    """Return the calibration with these steps along x, y and z. A step that is 0 or not finite is unknown."""
    steps = [*map(microns.get, "yxz"), frame_seconds]
    height, width, depth, seconds = (abs(float(step)) if step and math.isfinite(step) else None for step in steps)
    return Georeference(microns=(height, width) if height and width else None, z_microns=depth, frame_seconds=seconds)


def create_layer(
    name: str,
    array: Any,
    dims: Sequence[str | None],
    options: InputOptions,
    georeference: Georeference,
    band_names: Mapping[str, Sequence[str]] = frozendict(),
    colours: Sequence[str] = RGB,
    is_slow_to_decode: bool = False,
) -> Layer:
    """Return the layer of `array`. `band_names` are by axis, and `colours` are those of the samples along s."""
    axes = find_axes(name, dims, array.shape, options)
    reader = StoredArrayReader(name, array, axes)
    reader.capabilities = replace(reader.capabilities, is_slow_to_decode=is_slow_to_decode)
    band_dim = "c" if axes.band is None or array.shape[axes.band] == 1 else dims[axes.band] or ""
    raster = describe_array(name, array, axes, reader, band_names.get(band_dim, ()), georeference)
    band_colours = dict(enumerate([*colours, "alpha"] if band_dim == "s" else []))
    bands = tuple(replace(band, colour=band_colours.get(band.index)) for band in raster.bands)
    return Layer(replace(raster, bands=bands))


def format_shape(dims: Sequence[str | None], shape: Sequence[int]) -> str:
    """Return a text such as "z=2 y=251 x=251", without the axes of length 1."""
    return " ".join(f"{dim}={size}" if dim else str(size) for dim, size in zip(dims, shape, strict=True) if size > 1)
