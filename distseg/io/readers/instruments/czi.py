"""Zeiss CZI files. czifile decodes their subblocks, of which a window is composed here."""

import os
import weakref
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import czifile

from distseg.core.options import InputOptions
from distseg.core.windows import Shape, Window, get_relative_window, get_window_shape, intersect_windows
from distseg.io.readers.axes import select_image, validate_level
from distseg.io.readers.base import Layer, ProcessLocal
from distseg.io.readers.instruments.base import (
    IndexedArray,
    InstrumentDriver,
    create_calibration,
    create_layer,
    format_shape,
)
from distseg.io.units import MICRONS_PER_METRE

AXIS_NAMES = {"H": "phase", "R": "angle", "V": "view", "I": "illumination", "B": "block", "M": "tile"}
JPEG_XR_COMPRESSION = 4


class CziDriver(InstrumentDriver):
    description = "a Zeiss CZI file"
    module_names = ("czifile",)
    suffixes = (".czi",)

    def open_layer(self, source: str, options: InputOptions) -> Layer:
        file = ProcessLocal(partial(_OpenFile, os.path.abspath(source)))
        czi = file.get_value().czi
        scenes = dict(czi.scenes)
        descriptions = [f"{scene.name}, {format_shape(_get_dims(scene), scene.shape)}" for scene in scenes.values()]
        index, options = select_image(source, descriptions, options)
        scene_key, scene = list(scenes.items())[index]
        validate_level(source, options.level, len(scene.levels))
        array = _SubblockArray(file, scene_key, options.level)
        dims = _get_dims(scene)

        microns = {
            distance.get("Id").lower(): float(distance.findtext("Value") or 0) * MICRONS_PER_METRE
            for distance in czi.xml_element.iterfind(".//Scaling/Items/Distance")
        }
        microns |= {axis: microns.get(axis, 0) * array.downsampling for axis in "yx"}
        dimensions_path = ".//Information/Image/Dimensions"
        frame_seconds = float(czi.xml_element.findtext(f"{dimensions_path}/T/Positions/Interval/Increment") or 0)
        channels = czi.xml_element.findall(f"{dimensions_path}/Channels/Channel")
        first_channel = dict(zip(scene.dims, scene.start, strict=True)).get("C", 0)
        channel_names = [channel.get("Name", "") for channel in channels[first_channel:][: scene.sizes.get("C", 1)]]
        georeference = create_calibration(microns, frame_seconds)
        is_slow = scene.compression == JPEG_XR_COMPRESSION
        layer = create_layer(
            source, array, dims, options, georeference, {"c": channel_names}, is_slow_to_decode=is_slow
        )
        return layer.replace_raster(level_count=len(scene.levels), is_masked=array.may_have_gaps)


def _get_dims(scene: Any) -> list[str]:
    return [AXIS_NAMES.get(dim, dim.lower()) for dim in scene.dims]


class _OpenFile:
    def __init__(self, path: str) -> None:
        self.czi: Any = czifile.CziFile(path, squeeze=False)
        weakref.finalize(self, self.czi.close)
        self.czi.set_lock(True)


class _SubblockArray(IndexedArray):
    """One pyramid level of a scene. Later subblocks cover earlier ones, and pixels that none covers are masked."""

    def __init__(self, file: ProcessLocal[_OpenFile], scene_key: int, level: int) -> None:
        self._file = file
        self._scene_key = scene_key
        self._level = level
        scene = file.get_value().czi.scenes[scene_key]
        image = scene.levels[level]
        entries = image.directory_entries
        self.dims: tuple[str, ...] = scene.dims
        self.dtype = scene.dtype
        starts = self._tabulate_attribute(entries, "start", 0) - scene.start
        sizes = self._tabulate_attribute(entries, "shape", 1)
        is_plane = np.isin(self.dims, ["Y", "X"])
        self.downsampling = 1.0
        if level:
            stored_sizes = self._tabulate_attribute(entries, "stored_shape", 1)
            self.downsampling = float(round(sizes[:, is_plane].sum() / stored_sizes[:, is_plane].sum()))
            sizes = stored_sizes
        factors = np.where(is_plane, self.downsampling, 1)
        self.shape = tuple(np.ceil(scene.shape / factors).astype(int).tolist())
        self._starts = np.round(starts / factors).astype(int)
        self._stops = self._starts + sizes
        self.chunks = tuple(np.minimum(sizes.max(axis=0), self.shape).tolist())
        plane_count = np.prod(self.shape, where=~is_plane & (np.array(self.dims) != "S"))
        self.may_have_gaps = len(entries) != plane_count or bool((sizes < self.shape)[:, is_plane].any())

    def _tabulate_attribute(self, entries: Any, attribute: str, default: int) -> NDArray[Any]:
        """Return a (subblock, axis) array. A subblock may lack some of the scene's axes."""
        rows = (dict(zip(entry.dims, getattr(entry, attribute), strict=True)) for entry in entries)
        return np.array([[row.get(dim, default) for dim in self.dims] for row in rows])

    def read_window(self, window: Window) -> NDArray[Any]:
        czi = self._file.get_value().czi
        entries = czi.scenes[self._scene_key].levels[self._level].directory_entries
        starts, stops = np.transpose([(span.start, span.stop) for span in window])
        values = np.zeros(get_window_shape(window), self.dtype)
        is_missing = np.ones(values.shape if self.may_have_gaps else 0, bool)
        for index in np.flatnonzero(((self._starts < stops) & (starts < self._stops)).all(axis=1)):
            extent = tuple(map(slice, self._starts[index], self._stops[index], strict=True))
            sizes = get_window_shape(extent)
            source, target = (
                get_relative_window(intersect_windows(extent, window), outer) for outer in (extent, window)
            )
            subblock = entries[index].read_segment_data(czi)
            pixels = self._resize_subblock(subblock.data(copy=False), entries[index].dims, sizes)[source]
            mask = subblock.mask()
            valid = True if mask is None else self._resize_subblock(mask, ("Y", "X"), sizes)[source]
            np.copyto(values[target], pixels, where=valid)
            if self.may_have_gaps:
                np.copyto(is_missing[target], False, where=valid)
        return np.ma.MaskedArray(values, is_missing) if is_missing.any() else values

    def _resize_subblock(self, values: NDArray[Any], dims: tuple[str, ...], sizes: Shape) -> NDArray[Any]:
        """Return `values` with the scene's axes. Airyscan and PALM store other sizes than they declare."""
        stored_sizes = dict(zip(dims, values.shape, strict=True))
        values = values.reshape([stored_sizes.get(dim, 1) for dim in self.dims])
        for axis, size in enumerate(sizes):
            if values.shape[axis] != size:
                values = values.take(np.arange(size) * values.shape[axis] // size, axis)
        return values
