"""Decodes the tiles and strips of TIFF pages. Every use of tifffile's undocumented attributes is in this module."""

import math
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import fsspec
lazy import imagecodecs
lazy import tifffile

from distseg.core.paths import get_file_name, is_url
from distseg.core.raster import PixelData
from distseg.core.windows import Window, ceil_divide, get_window_shape
from distseg.io.errors import create_damage_error
from distseg.io.readers.base import ProcessLocal
from distseg.io.remote import get_storage_options

READ_AHEAD_BYTES = 2**18  # fsspec's default of many megabytes suits only reading a whole file.
MIN_RETAINED_SEGMENT_BYTES = 2**24  # A segment this large spans several chunks, so the last one of each plane is kept.
HORIZONTAL_PREDICTOR = 2
FLOAT_PREDICTOR = 3

type PageLocator = Callable[[Any], Sequence[Any]]  # From a `TiffFile` to the pages of one image.


@contextmanager
def open_tiff(path: str, ome_xml: str | None = None) -> Iterator[Any]:
    with ExitStack() as stack:
        file: Any = path
        if is_url(path):
            file_system, _ = fsspec.url_to_fs(path, **get_storage_options(path))
            file = stack.enter_context(file_system.open(path, block_size=READ_AHEAD_BYTES))
        yield stack.enter_context(tifffile.TiffFile(file, name=get_file_name(path), omexml=ome_xml))


def validate_page_chain(path: str, tiff: Any) -> None:
    """Refuse a file whose later pages are cut off. Readers only warn, and offer the bands or masks that remain."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    if len(link) < tiff.tiff.offsetsize or struct.unpack(tiff.tiff.offsetformat, link)[0]:
        raise create_damage_error(path, "its list of pages is incomplete")


def validate_segments(path: str, page: Any) -> None:
    """Refuse a page that lists too few tiles or strips, or ones that extend past the end of the file."""
    offsets = np.array(page.dataoffsets, np.uint64)
    byte_counts = np.array(page.databytecounts, np.uint64)
    if len(offsets) != len(byte_counts) or len(offsets) < math.prod(page.keyframe.chunked):
        raise create_damage_error(path, "it declares more pixels than it holds")
    required_bytes = int((offsets + byte_counts).max(initial=0))
    if required_bytes > (size := page.parent.filehandle.size):
        raise create_damage_error(path, f"it has {size:,} of {required_bytes:,} bytes")


def get_segment_shape(page: Any) -> tuple[int, int, int]:
    """Return the rows, columns and samples of a tile or strip."""
    plane_shape = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
    return *plane_shape, page.shaped[-1]


def has_plain_samples(page: Any) -> bool:
    """Return whether a decompressed segment is an array of whole samples, after any predictor."""
    return (
        page.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS
        and page.dtype is not None
        and page.bitspersample == 8 * page.dtype.itemsize
        and page.dtype.kind in "iuf"
        and page.fillorder == 1
        and page.predictor in (1, HORIZONTAL_PREDICTOR, FLOAT_PREDICTOR)
        and not page.is_subsampled
    )


class PageDecoder:
    """Reads windows of the pages that `locate_pages` finds. It opens the file once in each process."""

    def __init__(self, path: str, locate_pages: PageLocator, ome_xml: str | None = None) -> None:
        self._file = ProcessLocal(partial(_OpenFile, path, locate_pages, ome_xml))

    def read_page(self, page_index: int, window: Window, sample_indices: Sequence[int]) -> PixelData:
        """Return the (y, x, sample) values of a window, and a mask that excludes the segments that are not stored."""
        file = self._file.get_value()
        page, decode_segment = file.get_page(page_index)
        plane_count, _, height, width, sample_count = page.keyframe.shaped
        segment_height, segment_width, _ = get_segment_shape(page.keyframe)
        segments_per_row = ceil_divide(width, segment_width)
        segments_per_plane = segments_per_row * ceil_divide(height, segment_height)
        planes = sample_indices if plane_count > 1 else [0]
        values = np.empty((len(planes), *get_window_shape(window), sample_count), page.keyframe.dtype)
        valid = None
        column_overlaps = _list_overlaps(window[1], segment_width)
        for plane_values, plane in zip(values, planes, strict=True):
            for row, source_rows, rows in _list_overlaps(window[0], segment_height):
                stored_row_count = min(segment_height, height - row * segment_height)
                for column, source_columns, columns in column_overlaps:
                    index = plane * segments_per_plane + row * segments_per_row + column
                    segment = file.read_segment(page, index, (page_index, plane), decode_segment, stored_row_count)
                    if segment is None:
                        valid = np.ones(values.shape[1:3], bool) if valid is None else valid
                        valid[rows, columns] = False
                        plane_values[rows, columns] = page.keyframe.nodata
                    else:
                        plane_values[rows, columns] = segment[source_rows, source_columns]
        if plane_count > 1:
            return np.moveaxis(values[..., 0], 0, -1), valid
        is_every_sample = list(sample_indices) == list(range(sample_count))
        return values[0] if is_every_sample else values[0].take(sample_indices, axis=-1), valid


type _SegmentDecoder = Callable[[bytes, int, int], NDArray[Any]]  # From the bytes, the index and the stored row count.


class _OpenFile:
    def __init__(self, path: str, locate_pages: PageLocator, ome_xml: str | None) -> None:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        self._pages = locate_pages(stack.enter_context(open_tiff(path, ome_xml)))
        self._lock = threading.Lock()
        self._retained_segments: dict[tuple[int, int], tuple[int, NDArray[Any]]] = {}

    def get_page(self, page_index: int) -> tuple[Any, _SegmentDecoder]:
        with self._lock:
            page = self._pages[page_index]
            return page, _create_segment_decoder(page)

    def read_segment(
        self, page: Any, index: int, plane_key: tuple[int, int], decode_segment: _SegmentDecoder, row_count: int
    ) -> NDArray[Any] | None:
        """Return the (y, x, sample) values of a tile or strip, or None if the file does not store it."""
        offset = page.dataoffsets[index]
        byte_count = page.databytecounts[index]
        if not (offset and byte_count):
            return None
        if (retained := self._retained_segments.get(plane_key)) and retained[0] == index:
            return retained[1]
        with self._lock:
            handle = page.parent.filehandle
            if handle.closed:
                handle.open()  # tifffile closes the other files of a series once it has parsed them.
            handle.seek(offset)
            data = handle.read(byte_count)
        segment = decode_segment(data, index, row_count)
        if segment.nbytes >= MIN_RETAINED_SEGMENT_BYTES:
            self._retained_segments[plane_key] = index, segment
        return segment


def _create_segment_decoder(page: Any) -> _SegmentDecoder:
    """Return a decoder that refuses a segment with too few samples, which tifffile's own would pad with zeros."""
    keyframe = page.keyframe
    height, width, sample_count = get_segment_shape(keyframe)
    row_bytes = ceil_divide(width * sample_count * int(np.max(keyframe.bitspersample)), 8)

    def decompress_segment(data: bytes, index: int, row_count: int) -> Any:
        # A buffer of the segment's size bounds the memory, and makes a longer deflate stream an error.
        samples = data if keyframe.compression == 1 else decompress(data, out=height * row_bytes)
        if len(samples) < row_count * row_bytes:
            raise ValueError(f"segment {index} decodes to {len(samples):,} of {row_count * row_bytes:,} bytes")
        return samples

    def decode_plain_segment(data: bytes, index: int, row_count: int) -> NDArray[Any]:
        samples = decompress_segment(data, index, row_count)
        values: NDArray[Any] = np.frombuffer(samples, stored_dtype, row_count * width * sample_count)
        values = values.reshape(row_count, width, sample_count)
        if keyframe.predictor == 1:
            return values
        values = values.astype(stored_dtype.newbyteorder("="), copy=False)
        if keyframe.predictor == FLOAT_PREDICTOR:
            return _reverse_float_predictor(values)
        restored: NDArray[Any] = imagecodecs.delta_decode(values, axis=-2).view(keyframe.dtype)
        return restored

    def decode_other_segment(data: bytes, index: int, row_count: int) -> NDArray[Any]:
        if is_bit_packed:
            decompress_segment(data, index, row_count)
        decoded: NDArray[Any] = decode(data, index, jpegtables=page.jpegtables, jpegheader=keyframe.jpegheader)[0][0]
        return decoded

    if keyframe.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise NotImplementedError(f"its compression, {keyframe.compression!r}, is not supported")
    decompress = tifffile.TIFF.DECOMPRESSORS[keyframe.compression]
    if not has_plain_samples(keyframe):
        decode = keyframe.decode
        is_bit_packed = keyframe.compression in (1, 5, 8, 32773, 32946) and keyframe.fillorder == 1
        is_bit_packed = is_bit_packed and not keyframe.is_subsampled and np.ndim(keyframe.bitspersample) == 0
        return decode_other_segment
    stored_dtype = keyframe.dtype.newbyteorder(page.parent.byteorder)
    if keyframe.predictor == HORIZONTAL_PREDICTOR:  # libtiff differences even floats as unsigned integers.
        stored_dtype = np.dtype(f"{page.parent.byteorder}u{stored_dtype.itemsize}")
    elif keyframe.predictor == FLOAT_PREDICTOR:  # That predictor defines the order of the bytes itself.
        stored_dtype = keyframe.dtype
    return decode_plain_segment


def _reverse_float_predictor(encoded: NDArray[Any]) -> NDArray[Any]:
    """Return ``imagecodecs.floatpred_decode(encoded, axis=-2)``, in half its time.

    Each row holds the differences of the samples' most significant bytes, then of the next bytes, and so on.
    """
    row_count, _, sample_count = encoded.shape
    differences = encoded.view(np.uint8).reshape(row_count, -1, sample_count)
    byte_planes = imagecodecs.delta_decode(differences, axis=1).reshape(row_count, encoded.itemsize, -1)
    sample_bytes = np.empty((row_count, byte_planes.shape[-1], encoded.itemsize), np.uint8)
    for index in range(encoded.itemsize):
        sample_bytes[..., -1 - index] = byte_planes[:, index]
    return sample_bytes.view(encoded.dtype.newbyteorder("<")).reshape(encoded.shape)


def _list_overlaps(span: slice, segment_size: int) -> list[tuple[int, slice, slice]]:
    """Return each segment along one axis of a window, with their intersection as an index into each of the two."""
    overlaps = []
    for index in range(span.start // segment_size, ceil_divide(span.stop, segment_size)):
        origin = index * segment_size
        start = max(span.start, origin)
        stop = min(span.stop, origin + segment_size)
        overlaps.append((index, slice(start - origin, stop - origin), slice(start - span.start, stop - span.start)))
    return overlaps
