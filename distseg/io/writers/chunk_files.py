"""The chunk files of a Zarr array. Zarr writes only the metadata, so workers need no access to the store."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy import numcodecs
lazy import zarr
lazy from zarr.codecs import ZstdCodec

from distseg.core.raster import PixelData, RasterReader, ReaderCapabilities
from distseg.core.windows import ChunkGrid, Shape, Window, get_window_shape
from distseg.io.shared_directory import SharedDirectory

MAX_STORED_CHUNK_SIDE = 1024
MAX_STORED_CHUNK_PIXELS = 2**21
ZSTD_LEVEL = 1


@dataclass(frozen=True)
class ArrayLayout:
    """An array with the axes of a raster, after leading axes of which each chunk holds the whole."""

    name: str
    grid: ChunkGrid  # The stored chunks along the raster's axes.
    dtype: np.dtype[Any]
    leading_shape: Shape = ()
    separator: str = "."
    singleton_axes: tuple[int, ...] = ()  # The ascending indices of further axes of length 1.

    @classmethod
    def from_pass(cls, name: str, pass_grid: ChunkGrid, dtype: np.dtype[Any], **fields: Any) -> Self:
        """Choose stored chunks that divide those of the pass, so that no two tasks write to one file."""
        chunk_shape = tuple(
            min(MAX_STORED_CHUNK_SIDE, size) if side >= size else math.gcd(side, MAX_STORED_CHUNK_SIDE)
            for side, size in zip(pass_grid.chunk_shape[-2:], pass_grid.shape[-2:], strict=True)
        )
        for pass_depth in reversed(pass_grid.largest_chunk_shape[:-2]):
            depths = range(1, min(pass_depth, MAX_STORED_CHUNK_PIXELS // math.prod(chunk_shape)) + 1)
            chunk_shape = (max(depth for depth in depths if pass_depth % depth == 0), *chunk_shape)
        return cls(name, ChunkGrid(pass_grid.shape, chunk_shape), dtype, **fields)

    def write_metadata(
        self, group: zarr.Group, dims: Sequence[str] | None, attributes: dict[str, Any], fill_value: int | None = None
    ) -> None:
        group.create_array(
            self.name,
            shape=self._insert_singletons((*self.leading_shape, *self.grid.shape), 1),
            chunks=self._insert_singletons((*self.leading_shape, *self.grid.chunk_shape), 1),
            dtype=self.dtype,
            filters=None,
            compressors=ZstdCodec(level=ZSTD_LEVEL) if group.metadata.zarr_format == 3 else numcodecs.Zstd(ZSTD_LEVEL),
            order=None if group.metadata.zarr_format == 3 else "C",
            chunk_key_encoding={"name": "v2", "separator": "/" if self.separator == "/" else "."},
            fill_value=fill_value,
            **describe_dimensions(group, dims, attributes),
        )

    def get_file_name(self, chunk_index: int) -> str:
        coordinates = (*[0] * len(self.leading_shape), *self.grid.get_coordinates(chunk_index))
        return f"{self.name}/{self.separator.join(map(str, self._insert_singletons(coordinates, 0)))}"

    def _insert_singletons(self, entries: Shape, value: int) -> Shape:
        for axis in self.singleton_axes:
            entries = (*entries[:axis], value, *entries[axis:])
        return entries

    def list_file_names(self) -> list[str]:
        return list(map(self.get_file_name, range(len(self.grid))))

    def encode_window(self, window: Window, values: NDArray[Any]) -> dict[str, bytes]:
        """Return the files of the chunks that `window` consists of. Zarr pads the chunks at the array's edge."""
        codec = numcodecs.Zstd(ZSTD_LEVEL)
        chunk_shape = (*self.leading_shape, *self.grid.chunk_shape)
        files = {}
        for overlap in self.grid.find_overlapping_chunks(window):
            chunk = values[*[slice(None)] * len(self.leading_shape), *overlap.in_window]
            if chunk.shape != chunk_shape:
                chunk = np.pad(chunk, [(0, side - size) for side, size in zip(chunk_shape, chunk.shape, strict=True)])
            files[self.get_file_name(overlap.chunk_index)] = codec.encode(np.ascontiguousarray(chunk, self.dtype))
        return files


def describe_dimensions(group: zarr.Group, dims: Sequence[str] | None, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `create_array` for `attributes` and dimension names, as xarray and GDAL read them."""
    if group.metadata.zarr_format == 3:
        return {"attributes": attributes, "dimension_names": dims}
    return {"attributes": attributes if dims is None else {**attributes, "_ARRAY_DIMENSIONS": list(dims)}}


class ChunkFileReader(RasterReader):
    """Reads an array that a pass has written."""

    def __init__(self, layout: ArrayLayout, directory: SharedDirectory) -> None:
        self.layout = layout
        self.directory = directory
        self.capabilities = ReaderCapabilities(layout.grid.chunk_shape)

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        layout = self.layout
        values = np.empty(get_window_shape(window), layout.dtype)
        chunk = np.empty(layout.grid.chunk_shape, layout.dtype)
        overlaps = list(layout.grid.find_overlapping_chunks(window))
        files = self.directory.read_files(layout.get_file_name(overlap.chunk_index) for overlap in overlaps)
        for overlap, data in zip(overlaps, files, strict=True):
            numcodecs.Zstd().decode(data, chunk)
            values[overlap.in_window] = chunk[overlap.in_chunk]
        return values[..., None], None
