"""The EXIF orientation of a picture. GDAL reports that of a JPEG, but not that of a PNG or a WebP."""

import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
lazy from xml.sax.saxutils import escape

from distseg.io.cf_coordinates import parse_numbers
from distseg.io.readers.drivers.gdal_files import create_environment, open_gdal_dataset

UPRIGHT = 1
ORIENTATION_TAG = 274
MAX_EXIF_BYTES = 2**16  # The limit in a JPEG, from which EXIF data is usually copied.
MAX_CHUNK_COUNT = 256
WEBP_EXIF_FLAG = 0x08

type ByteReader = Callable[[int, int], bytes]  # Its arguments are an offset and a byte count.


def read_orientation(dataset: Any) -> int:
    """Return the value of the orientation tag of a GDAL dataset. Viewers ignore malformed EXIF data, and so do we."""
    if dataset.driver not in ("PNG", "WEBP"):
        return int(next(iter(parse_numbers(dataset.tags().get("EXIF_Orientation"))), UPRIGHT))
    find_exif = _find_png_exif if dataset.driver == "PNG" else _find_webp_exif
    exif = find_exif(partial(_read_bytes, dataset.files[0])).removeprefix(b"Exif\0\0")
    byte_order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        [directory_offset] = struct.unpack_from(f"{byte_order}I", exif, 4)
        [entry_count] = struct.unpack_from(f"{byte_order}H", exif, directory_offset)
        for index in range(entry_count):
            tag, _, _, value = struct.unpack_from(f"{byte_order}HHIH", exif, directory_offset + 2 + 12 * index)
            if tag == ORIENTATION_TAG:
                return int(value)
    return UPRIGHT


def _find_png_exif(read_bytes: ByteReader) -> bytes:
    """The PNG specification puts the eXIf chunk before the pixels."""
    offset = 8
    for _ in range(MAX_CHUNK_COUNT):
        byte_count, chunk_type = struct.unpack(">I4s", read_bytes(offset, 8))
        if chunk_type == b"eXIf":
            return read_bytes(offset + 8, min(byte_count, MAX_EXIF_BYTES))
        if chunk_type == b"IDAT":
            break
        offset += 12 + byte_count
    return b""


def _find_webp_exif(read_bytes: ByteReader) -> bytes:
    """Only the extended format, whose first chunk is VP8X, has metadata."""
    riff_byte_count, chunk_type, flags = struct.unpack("<4xI4x4s4xB", read_bytes(0, 21))
    offset = 12
    for _ in range(MAX_CHUNK_COUNT if chunk_type == b"VP8X" and flags & WEBP_EXIF_FLAG else 0):
        if offset > riff_byte_count:
            break
        chunk_type, byte_count = struct.unpack("<4sI", read_bytes(offset, 8))
        if chunk_type == b"EXIF":
            return read_bytes(offset + 8, min(byte_count, MAX_EXIF_BYTES))
        offset += 8 + byte_count + byte_count % 2
    return b""


def _read_bytes(gdal_path: str, offset: int, byte_count: int) -> bytes:
    """Read through a raw VRT, which is rasterio's only access to the bytes of a URL or of an archive's member."""
    if not byte_count:
        return b""
    description = (
        f'<VRTDataset rasterXSize="{byte_count}" rasterYSize="1">'
        '<VRTRasterBand dataType="Byte" band="1" subClass="VRTRawRasterBand">'
        f'<SourceFilename relativeToVRT="0">{escape(gdal_path)}</SourceFilename><ImageOffset>{offset}</ImageOffset>'
        "</VRTRasterBand></VRTDataset>"
    )
    with create_environment(GDAL_VRT_RAWRASTERBAND_ALLOWED_SOURCE="ALL"), open_gdal_dataset(description) as dataset:
        return bytes(dataset.read(1).tobytes())
