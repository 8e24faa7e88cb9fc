"""Keeps the decoded blocks of a slow codec in an anonymous file, so that later passes do not decode them again."""

import math
import shutil
import tempfile
import threading
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.paths import PathLike
from distseg.core.raster import PixelData, Raster, RasterReader, ReaderAdapter, assemble_window
from distseg.core.windows import ChunkGrid, Shape, Window, ceil_divide, get_window_shape

MIN_FREE_DISK_FRACTION = 0.75  # The cache leaves this much of the disk's initially free space to points and outputs.
MIN_BLOCK_PIXEL_COUNT = 2**16  # Strips of a few rows are cached in groups.


class _StoredArray(NamedTuple):
    offset: int
    shape: Shape
    dtype: np.dtype[Any]


def cache_decoded_blocks(raster: Raster, directory: PathLike) -> Raster:
    """Return `raster` with a cache in `directory`, if its reader is slow to decode."""
    if not raster.reader.capabilities.is_slow_to_decode:
        return raster
    return replace(raster, reader=_CachingReader(raster.reader, raster.shape, directory))


class _CachingReader(ReaderAdapter):
    """The file has no name, so the system frees it when the reader or the process ends, however it ends."""

    def __init__(self, inner: RasterReader, shape: Shape, directory: PathLike) -> None:
        super().__init__(inner)
        *leading_shape, height, width = inner.capabilities.storage_block_shape
        height *= ceil_divide(MIN_BLOCK_PIXEL_COUNT, height * width) if width >= shape[-1] else 1
        self._grid = ChunkGrid(shape, (*leading_shape, height, width))
        self._directory = directory
        self._min_free_bytes = MIN_FREE_DISK_FRACTION * shutil.disk_usage(directory).free
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file_lock = threading.Lock()
        self._block_locks: dict[int, threading.Lock] = {}
        self._entries: dict[tuple[int, tuple[int, ...]], list[_StoredArray]] = {}  # The values, and any mask.
        self._is_full = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the plain reader, since a worker cannot reach the file."""
        return _get_reader, (self.inner,)

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        pieces = [
            (destination, self._read_block(index, band_indices, source))
            for index, source, destination in self._grid.find_overlapping_chunks(window)
        ]
        return pieces[0][1] if len(pieces) == 1 else assemble_window(get_window_shape(window), pieces)

    def _read_block(self, block_index: int, band_indices: tuple[int, ...], window: Window) -> PixelData:
        with self._block_locks.setdefault(block_index, threading.Lock()):
            entry = self._entries.get((block_index, band_indices))
            if entry is None:
                values, mask = self.inner.read_window(self._grid[block_index], band_indices)
                if entry := self._write_arrays([values] if mask is None else [values, mask]):
                    self._entries[block_index, band_indices] = entry
                return values[window], None if mask is None else mask[window]
        values, *masks = (self._read_array(stored, window) for stored in entry)
        return values, masks[0] if masks else None

    def _write_arrays(self, arrays: list[NDArray[Any]]) -> list[_StoredArray] | None:
        """Append `arrays` to the file, or return None if the disk has too little space."""
        entry = []
        with self._file_lock:
            self._is_full = self._is_full or shutil.disk_usage(self._directory).free < self._min_free_bytes
            for array in [] if self._is_full else arrays:
                entry.append(_StoredArray(self._file.seek(0, 2), array.shape, array.dtype))
                try:
                    self._is_full |= self._file.write(np.ascontiguousarray(array).data) != array.nbytes
                except OSError:  # A quota was reached, and the run can do without the cache.
                    self._is_full = True
            return None if self._is_full else entry

    def _read_array(self, stored: _StoredArray, window: Window) -> NDArray[Any]:
        first_span, *other_spans = window
        array = np.empty((first_span.stop - first_span.start, *stored.shape[1:]), stored.dtype)
        with self._file_lock:
            self._file.seek(stored.offset + first_span.start * math.prod(stored.shape[1:]) * stored.dtype.itemsize)
            self._file.readinto(array.data)
        return array[:, *other_spans]


def _get_reader(reader: RasterReader) -> RasterReader:
    return reader
