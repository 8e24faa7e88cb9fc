"""Reads windows of HDF5 datasets. pyfive locates the chunks, but lacks most codecs and fails at an unwritten chunk."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import imagecodecs
lazy import numcodecs
lazy import pyfive

from distseg.core.windows import ChunkGrid, Shape, Window, get_window_shape
from distseg.io.errors import create_damage_error
from distseg.io.readers.instruments.base import read_header

SIGNATURE = b"\x89HDF\r\n\x1a\n"
END_ADDRESS_OFFSETS = {0: 40, 1: 44, 2: 28, 3: 28}  # By the version of the superblock, if addresses have 8 bytes.
MAX_OPEN_DATASET_COUNT = 64  # Each holds the index of its chunks.
# The decoder of each filter, by its registered identifier. Its arguments are the data and the size of a value.
FILTERS: dict[int, Callable[[Any, int], Any]] = {
    1: lambda data, _: imagecodecs.zlib_decode(data),
    2: lambda data, itemsize: numcodecs.Shuffle(itemsize).decode(data),
    3: lambda data, _: numcodecs.Fletcher32().decode(data),
    32000: lambda data, _: imagecodecs.lzf_decode(data),
    32001: lambda data, _: imagecodecs.blosc_decode(data, numthreads=1),
    32004: lambda data, _: imagecodecs.lz4h5_decode(data),
    32015: lambda data, _: imagecodecs.zstd_decode(data),
}


class Hdf5File:
    """An open file, which several threads may read."""

    def __init__(self, path: str) -> None:
        self.root: Any = pyfive.File(path)
        weakref.finalize(self, self.root.close)
        self._lock = threading.Lock()
        self._open_dataset = lru_cache(MAX_OPEN_DATASET_COUNT)(self.root.__getitem__)

    def read_window(self, dataset_path: str, window: Window) -> NDArray[Any]:
        """Return the values in `window`. A chunk that was never written has the fill value."""
        with self._lock:
            dataset = self._open_dataset(dataset_path)
        if dataset.chunks is None:
            return np.asarray(dataset[window])
        values = np.empty(get_window_shape(window), dataset.dtype)
        grid = ChunkGrid(dataset.shape, dataset.chunks)
        stored_chunks = dataset.id.index
        for overlap in grid.find_overlapping_chunks(window):
            origin = tuple(span.start for span in grid[overlap.chunk_index])
            is_stored = origin in stored_chunks
            values[overlap.in_window] = (
                _read_chunk(dataset, origin)[overlap.in_chunk] if is_stored else dataset.fillvalue
            )
        return values


def validate_file_size(path: str) -> None:
    """Refuse a file that is shorter than its superblock declares, which pyfive does not check."""
    header = read_header(path, 64).ljust(64, b"\0")
    if header.startswith(SIGNATURE) and (offset := END_ADDRESS_OFFSETS.get(header[8])):
        address_bytes = header[13 if header[8] < 2 else 9]
        required_bytes = int.from_bytes(header[offset : offset + 8], "little")
        if address_bytes == 8 and (size := os.path.getsize(path)) < required_bytes:
            raise create_damage_error(path, f"it has {size:,} of {required_bytes:,} bytes")


def _read_chunk(dataset: Any, origin: Shape) -> NDArray[Any]:
    skipped_filters, data = dataset.id.read_direct_chunk(origin)
    for index, entry in reversed(list(enumerate(dataset.id.filter_pipeline or ()))):
        if entry["filter_id"] not in FILTERS:
            raise NotImplementedError(f"the HDF5 filter {entry['filter_id']} is not supported")
        if not skipped_filters >> index & 1:
            data = FILTERS[entry["filter_id"]](data, dataset.dtype.itemsize)
    return np.frombuffer(data, dataset.dtype).reshape(dataset.chunks)


def get_chunk_shape(dataset: Any) -> Shape:
    """Return the shape of a dataset's chunks. Those of a contiguous dataset are its rows."""
    return tuple(dataset.chunks or (*[1] * (dataset.ndim - 1), dataset.shape[-1]))


def get_text(node: Any, attribute: str) -> str:
    """Return an attribute that is a string, or an array of characters as Imaris writes it. A missing one is empty."""
    parts = np.ravel(node.attrs.get(attribute, ""))
    return b"".join(part if isinstance(part, bytes) else str(part).encode() for part in parts).decode(errors="replace")
