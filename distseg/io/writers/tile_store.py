"""Pyramids of compressed tiles in scratch files, from which a TIFF is assembled in order."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
lazy import imagecodecs

from distseg.core.raster import PixelData, RasterReader, ReaderCapabilities
from distseg.core.windows import ChunkGrid, Window, get_window_shape, halve_shape
from distseg.io.destinations.base import PendingOutput
from distseg.io.shared_directory import SharedDirectory
from distseg.io.writers.writing_pass import WrittenPass, run_writing_pass
from distseg.scan.context import RunContext, States
from distseg.scan.lazy_raster import TILE_SIDE, LazyRaster

TILE_SHAPE = (TILE_SIDE, TILE_SIDE)
# Every TIFF reader has deflate. This level of ISA-L is two to three times as fast as libdeflate's fastest, for files
# that are a tenth larger.
DEFLATE_LEVEL = 1


class CompressedTile(NamedTuple):
    level: int
    tile_index: int
    data: bytes


@dataclass(eq=False)
class TileStore(RasterReader):
    """The tiles of one pyramid level, plane by plane."""

    grid: ChunkGrid
    pixel_dtype: np.dtype[Any]
    directory: SharedDirectory
    file_names: list[str]
    locations: NDArray[np.int64]  # (tile, 3): the file index, byte offset and byte count.

    def __post_init__(self) -> None:
        self.capabilities = ReaderCapabilities(self.grid.chunk_shape)

    @classmethod
    def from_pass(cls, written: WrittenPass, level: int, grid: ChunkGrid, pixel_dtype: np.dtype[Any]) -> Self:
        locations = np.empty((len(grid), 3), np.int64)
        for file_index, segment in enumerate(written.segments):
            entries = segment.content_index[segment.content_index[:, 0] == level]
            locations[entries[:, 1], 0] = file_index
            locations[entries[:, 1], 1:] = entries[:, 2:]
        file_names = [name for segment in written.segments for name in segment.checksums]
        return cls(grid, pixel_dtype, written.directory, file_names, locations)

    @property
    def byte_counts(self) -> NDArray[np.int64]:
        return self.locations[:, 2]

    def read_compressed_tiles(self, tile_indices: list[int] | None = None) -> Iterator[bytes]:
        locations = self.locations if tile_indices is None else self.locations[tile_indices]
        for file_index, file_locations in groupby(map(np.ndarray.tolist, locations), itemgetter(0)):
            yield from self.directory.read_ranges(self.file_names[file_index], map(itemgetter(1, 2), file_locations))

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        values = np.empty(get_window_shape(window), self.pixel_dtype)
        tile = np.empty(self.grid.chunk_shape, self.pixel_dtype)
        overlaps = list(self.grid.find_overlapping_chunks(window))
        compressed_tiles = self.read_compressed_tiles([overlap.chunk_index for overlap in overlaps])
        for overlap, data in zip(overlaps, compressed_tiles, strict=True):
            imagecodecs.deflate_decode(data, out=tile.reshape(-1).view(np.uint8).data)
            values[overlap.in_window] = tile[overlap.in_chunk]
        return values if self.pixel_dtype.shape else values[..., None], None


def write_tile_stores(
    raster: LazyRaster, output: PendingOutput, context: RunContext, with_overviews: bool
) -> tuple[list[TileStore], States]:
    """Return the levels, full resolution first. One pass makes all the levels that have whole tiles in each chunk."""
    pixel_dtype = np.dtype((raster.dtype, raster.pixel_shape))
    chunk_shape = context.plan_pass(raster.source, raster.halo).grid.chunk_shape
    divided_sides = [side for side, size in zip(chunk_shape[-2:], raster.shape[-2:], strict=True) if side < size]
    tile_shape = (*[1] * (len(raster.shape) - 2), *TILE_SHAPE)
    grids = [ChunkGrid(raster.shape, tile_shape)]

    def needs_overview() -> bool:
        return with_overviews and max(grids[-1].shape[-2:]) > TILE_SIDE

    while needs_overview() and not any(side % (TILE_SIDE << len(grids)) for side in divided_sides):
        grids.append(ChunkGrid(halve_shape(grids[-1].shape), tile_shape))
    written = run_writing_pass(raster, partial(_compress_tiles, pixel_dtype, grids), _pack_tiles, output, context)
    levels = [TileStore.from_pass(written, level, grid, pixel_dtype) for level, grid in enumerate(grids)]
    overviews: list[TileStore] = []
    if needs_overview():
        overview = raster.create_overview(levels[-1], grids[-1].shape)
        overviews, _ = write_tile_stores(overview, output, context, with_overviews)
    # The assembly reads tile by tile, which in S3 would take a request for each.
    directory = written.directory.download_files(levels[0].file_names, output.path.with_name(uuid.uuid4().hex))
    return [*(replace(level, directory=directory) for level in levels), *overviews], written.states


def _compress_tiles(
    pixel_dtype: np.dtype[Any], grids: list[ChunkGrid], window: Window, values: NDArray[Any]
) -> list[CompressedTile]:
    tiles = []
    for offsets in np.ndindex(get_window_shape(window)[:-2]):
        plane_index = 0
        for offset, span, size in zip(offsets, window, grids[0].shape, strict=False):
            plane_index = plane_index * size + span.start + offset
        tiles += _compress_plane(pixel_dtype, grids, plane_index, window[-2:], values[offsets])
    return tiles


def _compress_plane(
    pixel_dtype: np.dtype[Any], grids: list[ChunkGrid], plane_index: int, window: Window, values: NDArray[Any]
) -> list[CompressedTile]:
    tiles = []
    for level, grid in enumerate(grids):
        if level:
            values = _decimate_values(values)
        # The window starts at a tile boundary of every level.
        first_row, first_column = (span.start // (TILE_SIDE << level) for span in window)
        row_count, column_count = grid.grid_shape[-2:]
        for row, top in enumerate(range(0, values.shape[0], TILE_SIDE), first_row):
            for column, left in enumerate(range(0, values.shape[1], TILE_SIDE), first_column):
                data = _compress_tile(values[top : top + TILE_SIDE, left : left + TILE_SIDE], pixel_dtype)
                tiles.append(CompressedTile(level, (plane_index * row_count + row) * column_count + column, data))
    return tiles


def _decimate_values(values: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous copy of every other row and column."""
    if values.dtype == np.uint8 and values.ndim == 2 and values.flags.c_contiguous and not values.shape[1] % 2:
        # NumPy vectorises this cast of each pair to its first byte, but not a strided copy.
        return values.view("<u2")[::2].astype(np.uint8)
    return np.ascontiguousarray(values[::2, ::2])


def _compress_tile(tile: NDArray[Any], pixel_dtype: np.dtype[Any]) -> bytes:
    if tile.shape[:2] != TILE_SHAPE:
        padded_tile = np.zeros(TILE_SHAPE, pixel_dtype)
        padded_tile[: tile.shape[0], : tile.shape[1]] = tile
        tile = padded_tile
    data = tile.astype(pixel_dtype.base, copy=False).tobytes()
    pixel_bytes = pixel_dtype.itemsize
    # Only a constant tile equals itself shifted by one pixel. The comparison stops at the first difference.
    if data.startswith(memoryview(data)[pixel_bytes:]):
        return _compress_constant_tile(data[:pixel_bytes])
    return bytes(imagecodecs.isal_encode(data, DEFLATE_LEVEL))


@lru_cache(maxsize=256)
def _compress_constant_tile(pixel: bytes) -> bytes:
    return bytes(imagecodecs.isal_encode(pixel * TILE_SIDE**2, DEFLATE_LEVEL))


def _pack_tiles(chunks: list[list[CompressedTile]]) -> tuple[dict[str, bytes], NDArray[np.int64]]:
    """Return one file, and the level, tile index, byte offset and byte count of each tile in it."""
    tiles = [tile for chunk_tiles in chunks for tile in chunk_tiles]
    entries = np.array([(tile.level, tile.tile_index, 0, len(tile.data)) for tile in tiles], np.int64)
    entries[1:, 2] = entries[:-1, 3].cumsum()
    return {f"{uuid.uuid4().hex}.tiles": b"".join(tile.data for tile in tiles)}, entries
