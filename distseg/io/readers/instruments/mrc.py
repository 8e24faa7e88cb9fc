"""MRC and CCP4 volumes, whose header mrcfile reads."""

import struct
import warnings
from typing import Any

import numpy as np
lazy import mrcfile

from distseg.core.options import InputOptions
from distseg.io.readers.axes import validate_level
from distseg.io.readers.base import Layer
from distseg.io.readers.instruments.base import InstrumentDriver, create_calibration, create_layer, read_header
from distseg.io.readers.instruments.raw import RawArray

SIGNATURE_OFFSET = 208
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MICRONS_PER_ANGSTROM = 1e-4
IMOD_STAMP_OFFSET = 152
IMOD_STAMP = 1146047817
IMOD_SIGNED_FLAG = 1


class MrcDriver(InstrumentDriver):
    description = "an MRC volume"
    module_names = ("mrcfile", "zlib_ng")
    suffixes = (".mrc", ".mrcs", ".mrc.gz", ".map.gz")  # PCRaster's files end with .map too.

    def can_open(self, source: object) -> bool:
        header = read_header(source, SIGNATURE_OFFSET + 4) if isinstance(source, str) else b""
        return super().can_open(source) or (header[SIGNATURE_OFFSET:] == b"MAP " and header[:4] not in TIFF_SIGNATURES)

    def open_layer(self, source: str, options: InputOptions) -> Layer:
        validate_level(source, options.level, 1)
        # Files from before 2014 often lack the signature or the machine stamp. The file's size is validated below.
        with (
            warnings.catch_warnings(action="ignore"),
            mrcfile.open(source, header_only=True, permissive=True) as file,
        ):
            header = file.header
            voxel_size = file.voxel_size.item()
        shape = tuple(map(int, mrcfile.utils.data_shape_from_header(header)))
        # Space group 0 marks separate images, such as a tilt series, and groups from 401 a stack of volumes.
        dims = ["p", "z" if header.ispg else "page", "y", "x"][-len(shape) :]
        array = RawArray(source, _get_dtype(header), header.nbytes + int(header.nsymbt), shape, len(shape) - 2)
        cell_axes = [int(header.mapc), int(header.mapr), int(header.maps)]
        cell_axes = cell_axes if sorted(cell_axes) == [1, 2, 3] else [1, 2, 3]
        microns = {
            axis: voxel_size[index - 1] * MICRONS_PER_ANGSTROM for axis, index in zip("xyz", cell_axes, strict=True)
        }
        georeference = create_calibration(microns)
        return create_layer(source, array, dims, options, georeference, is_slow_to_decode=array.is_compressed)


def _get_dtype(header: Any) -> np.dtype[Any]:
    """MRC2014 defines bytes as signed, but IMOD's are unsigned unless it sets a flag."""
    dtype: np.dtype[Any] = mrcfile.utils.data_dtype_from_header(header)
    stamp, flags = struct.unpack_from(f"{header.mode.dtype.byteorder}2i", header.tobytes(), IMOD_STAMP_OFFSET)
    is_unsigned = dtype == np.int8 and stamp == IMOD_STAMP and not flags & IMOD_SIGNED_FLAG
    return np.dtype(np.uint8) if is_unsigned else dtype
