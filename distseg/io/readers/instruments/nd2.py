"""Nikon ND2 files, through nd2."""

import math
import os
import weakref
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import nd2

from distseg.core.options import InputOptions
from distseg.core.raster import RGB
from distseg.core.windows import Shape, Window, get_window_shape
from distseg.io.readers.axes import select_image, validate_level
from distseg.io.readers.base import Layer, ProcessLocal
from distseg.io.readers.instruments.base import FrameArray, InstrumentDriver, create_calibration, create_layer

FRAME_DIMS = ("Y", "X", "C", "S")  # In the stored order. nd2 returns a view that has C first.


class Nd2Driver(InstrumentDriver):
    description = "a Nikon ND2 file"
    module_names = ("nd2",)
    suffixes = (".nd2",)

    def open_layer(self, source: str, options: InputOptions) -> Layer:
        validate_level(source, options.level, 1)
        file = ProcessLocal(partial(_OpenFile, os.path.abspath(source)))
        image = file.get_value().image
        loops = {loop.type: loop.parameters for loop in image.experiment}
        if "XYPosLoop" in loops:  # This lists the positions, unless one is selected.
            select_image(source, [point.name or "unnamed" for point in loops["XYPosLoop"].points], options)
        outer_sizes = {dim: size for dim, size in image.sizes.items() if dim not in FRAME_DIMS}
        frame_sizes = {dim: image.sizes[dim] for dim in FRAME_DIMS if dim in image.sizes}
        dims = [dim.lower() for dim in outer_sizes | frame_sizes]
        outer_shape = tuple(outer_sizes.values())
        frame_shape = tuple(frame_sizes.values())
        chunks = (1,) * len(outer_shape) + frame_shape
        read_frame = partial(_read_frame, file, outer_shape)
        array = FrameArray(outer_shape + frame_shape, image.dtype, chunks, len(outer_shape), read_frame)
        channels = image.metadata.channels or []
        volume = channels[0].volume if channels else None
        steps = zip("xyz", volume.axesCalibration, volume.axesCalibrated, strict=True) if volume else ()
        microns = {axis: step for axis, step, is_calibrated in steps if is_calibrated}
        frame_seconds = loops["TimeLoop"].periodMs / 1000 if "TimeLoop" in loops else None
        channel_names = [channel.channel.name for channel in channels]
        georeference = create_calibration(microns, frame_seconds)
        colours = RGB if image.is_legacy else RGB[::-1]
        layer = create_layer(source, array, dims, options, georeference, {"c": channel_names}, colours)
        return layer.replace_raster(is_masked=image.attributes.sequenceCount < math.prod(outer_shape))


class _OpenFile:
    def __init__(self, path: str) -> None:
        self.image: Any = nd2.ND2File(path)
        weakref.finalize(self, self.image.close)


def _read_frame(
    file: ProcessLocal[_OpenFile], outer_shape: Shape, indices: tuple[int, ...], window: Window
) -> NDArray[Any]:
    image = file.get_value().image
    frame_index = int(np.ravel_multi_index(indices, outer_shape)) if indices else 0
    if frame_index >= image.attributes.sequenceCount:  # The acquisition was stopped, and nd2 would return zeros.
        return np.ma.masked_array(np.zeros(get_window_shape(window), image.dtype), True)
    frame: NDArray[Any] = image.read_frame(frame_index)
    return (np.moveaxis(frame, 0, 2) if "C" in image.sizes else frame)[window]
