"""An array whose values are consecutive in a file, which may be compressed with gzip."""

import math
import os
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.windows import Shape, Window, get_window_shape
from distseg.io.errors import create_damage_error
from distseg.io.readers.base import ProcessLocal
from distseg.io.readers.instruments.base import IndexedArray, read_header
from distseg.io.readers.instruments.gzip_file import SeekableGzipFile

GZIP_SIGNATURE = b"\x1f\x8b"


class RawArray(IndexedArray):
    """The values are in C order from the byte `offset`. `stored_shape` includes any padding at the ends of axes."""

    def __init__(
        self, path: str, dtype: np.dtype[Any], offset: int, shape: Shape, row_axis: int, stored_shape: Shape = ()
    ) -> None:
        self.shape = shape
        self.dtype = dtype.newbyteorder("=")
        self.is_compressed = read_header(path, len(GZIP_SIGNATURE)) == GZIP_SIGNATURE
        first_whole_axis = row_axis if self.is_compressed else row_axis + 1
        self.chunks = (1,) * first_whole_axis + shape[first_whole_axis:]
        self._path = os.path.abspath(path)
        self._stored_dtype = dtype
        self._stored_shape = stored_shape or shape
        self._offset = offset
        self._row_axis = row_axis
        self._end = offset + math.prod(self._stored_shape) * dtype.itemsize
        self._gzip_file = ProcessLocal(partial(SeekableGzipFile, self._path, self._end))
        if not self.is_compressed and (size := os.path.getsize(path)) < self._end:
            raise create_damage_error(path, f"it has {size:,} of {self._end:,} bytes")

    def read_window(self, window: Window) -> NDArray[Any]:
        if not self.is_compressed:
            stored = np.memmap(self._path, self._stored_dtype, "r", self._offset, self._stored_shape)
            return np.array(stored[window], self.dtype)
        *outer_window, rows = window[: self._row_axis + 1]
        row_shape = self._stored_shape[self._row_axis + 1 :]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        values = np.empty(get_window_shape(window), self.dtype)
        for offsets in np.ndindex(values.shape[: self._row_axis]):
            indices = (*(span.start + offset for span, offset in zip(outer_window, offsets, strict=True)), rows.start)
            start = self._offset + int(np.ravel_multi_index(indices, self._stored_shape[: len(indices)])) * row_bytes
            data = self._gzip_file.get_value().read_bytes(start, (rows.stop - rows.start) * row_bytes)
            stored_rows = np.frombuffer(data, self._stored_dtype).reshape(-1, *row_shape)
            values[offsets] = stored_rows[:, *window[len(indices) :]]
        return values
