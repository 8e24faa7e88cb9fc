"""Imaris files of version 5.5, which are HDF5 files."""

import os
from functools import partial
from typing import Any

from numpy.typing import NDArray

from distseg.core.options import InputOptions
from distseg.core.windows import Window
from distseg.io.readers.axes import validate_level
from distseg.io.readers.base import Layer, ProcessLocal
from distseg.io.readers.instruments.base import FrameArray, InstrumentDriver, create_calibration, create_layer
from distseg.io.readers.instruments.hdf5_file import Hdf5File, get_chunk_shape, get_text, validate_file_size
from distseg.io.units import get_microns_per_unit

DIMS = ("t", "c", "z", "y", "x")


class ImarisDriver(InstrumentDriver):
    description = "an Imaris file"
    module_names = ("pyfive",)
    suffixes = (".ims",)

    def open_layer(self, source: str, options: InputOptions) -> Layer:
        validate_file_size(source)
        file = ProcessLocal(partial(Hdf5File, os.path.abspath(source)))
        root = file.get_value().root
        level_count = len(root["DataSet"])
        validate_level(source, options.level, level_count)
        level_path = f"DataSet/ResolutionLevel {options.level}"
        time_point = root[f"{level_path}/TimePoint 0"]
        channel = time_point["Channel 0"]
        dataset = channel.get_lazy_view("Data")
        # The datasets are padded to whole chunks.
        sizes = {axis: int(get_text(channel, f"ImageSize{axis.upper()}")) for axis in "zyx"}
        shape = (len(root[level_path]), len(time_point), *sizes.values())
        read_frame = partial(_read_channel, file, level_path)
        array = FrameArray(shape, dataset.dtype.newbyteorder("="), (1, 1, *get_chunk_shape(dataset)), 2, read_frame)

        image = root["DataSetInfo/Image"]
        unit_microns = get_microns_per_unit(get_text(image, "Unit") or "um") or 0
        microns = {}
        for index, axis in enumerate("xyz"):
            start, stop = (float(get_text(image, f"Ext{end}{index}") or 0) for end in ("Min", "Max"))
            microns[axis] = (stop - start) / sizes[axis] * unit_microns
        channels = (root["DataSetInfo"].get(f"Channel {index}") for index in range(shape[1]))
        channel_names = ["" if group is None else get_text(group, "Name") for group in channels]
        channel_names = ["" if name == "(name not specified)" else name for name in channel_names]
        layer = create_layer(source, array, DIMS, options, create_calibration(microns), {"c": channel_names})
        return layer.replace_raster(level_count=level_count)


def _read_channel(
    file: ProcessLocal[Hdf5File], level_path: str, indices: tuple[int, ...], window: Window
) -> NDArray[Any]:
    return file.get_value().read_window(f"{level_path}/TimePoint {indices[0]}/Channel {indices[1]}/Data", window)
