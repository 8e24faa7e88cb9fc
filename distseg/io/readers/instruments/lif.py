"""Leica LIF files, whose metadata liffile reads."""

import math
from typing import Any

lazy import liffile

from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.core.raster import RGB
from distseg.io.readers.axes import select_image, validate_level
from distseg.io.readers.base import Layer
from distseg.io.readers.instruments.base import InstrumentDriver, create_calibration, create_layer, format_shape
from distseg.io.readers.instruments.raw import RawArray
from distseg.io.units import MICRONS_PER_METRE

AXIS_NAMES = {"λ": "wavelength", "Λ": "excitation", "A": "angle", "M": "tile", "L": "loop"}
BLUE_CHANNEL_TAG = "3"
NANOMETRES_PER_METRE = 1e9


class LifDriver(InstrumentDriver):
    description = "a Leica LIF file"
    module_names = ("liffile",)
    suffixes = (".lif",)

    def open_layer(self, source: str, options: InputOptions) -> Layer:
        validate_level(source, options.level, 1)
        with liffile.LifFile(source) as file:
            images = list(filter(_is_plane_image, file.images))
            if not images:
                raise InputError(f"{source} holds no image with x and y axes; export one as OME-TIFF.")
            descriptions = [f"{image.path}, {format_shape(_get_dims(image), image.shape)}" for image in images]
            index, options = select_image(source, descriptions, options)
            return _open_image(source, images[index], options)


def _is_plane_image(image: Any) -> bool:
    return not image.is_flim and {"X", "Y"} <= set(image.dims) and image.memory_block.size > 0


def _get_dims(image: Any) -> list[str]:
    return [AXIS_NAMES.get(dim, dim.lower()) for dim in image.dims]


def _open_image(path: str, image: Any, options: InputOptions) -> Layer:
    """liffile copies a whole frame, which for a stitched scan is gigabytes, so its bytes are mapped instead."""
    dims = _get_dims(image)
    description = image.xml_element.find("Data/Image/ImageDescription")
    stored_sizes = dict(image.sizes)
    colours = RGB
    if "S" in image.dims:
        # The rows of a colour image may be padded.
        row_bytes = int(description.find("Dimensions/DimensionDescription[@DimID='2']").get("BytesInc"))
        stored_sizes["X"] = row_bytes // (image.sizes["S"] * image.dtype.itemsize)
        first_channel = min(description.iterfind("Channels/*"), key=lambda channel: int(channel.get("BytesInc")))
        colours = RGB[::-1] if first_channel.get("ChannelTag") == BLUE_CHANNEL_TAG else RGB
    stored_shape = tuple(stored_sizes.values())
    if (required_bytes := math.prod(stored_shape) * image.dtype.itemsize) > image.memory_block.size:
        raise ValueError(f"{image.path} has {image.memory_block.size:,} of {required_bytes:,} bytes")
    array = RawArray(path, image.dtype, image.memory_block.offset, image.shape, dims.index("y"), stored_shape)

    coordinates = {AXIS_NAMES.get(dim, dim.lower()): values for dim, values in image.coords.items()}
    steps = {dim: coordinates[dim][1] - coordinates[dim][0] for dim in "xyzt" if dim in coordinates}
    frame_seconds = steps.pop("t", None)
    georeference = create_calibration({dim: step * MICRONS_PER_METRE for dim, step in steps.items()}, frame_seconds)
    band_names = {"c": list(map(str, coordinates.get("c", ())))} | {
        dim: [f"{metres * NANOMETRES_PER_METRE:g}nm" for metres in coordinates.get(dim, ())]
        for dim in ("wavelength", "excitation")
    }
    return create_layer(path, array, dims, options, georeference, band_names, colours)
