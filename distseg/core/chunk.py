"""Chunks: windows of a raster with their values and their valid pixels."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.nodata import NodataRule
from distseg.core.raster import PixelData, Raster, assemble_window, intersect_masks
from distseg.core.windows import (
    ChunkGrid,
    Halo,
    Shape,
    Window,
    expand_window,
    get_relative_window,
    get_window_shape,
    intersect_windows,
)

# Zarr decodes all the storage blocks under a window at once, so larger blocks under a halo are read one at a time.
MAX_JOINTLY_READ_BLOCK_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class Chunk:
    window: Window
    values: NDArray[Any]  # (..., y, x, band)
    valid: NDArray[np.bool_] | None  # (..., y, x), or None if every pixel is valid.
    padded_chunk: Chunk | None = None  # This chunk with the halo of its pass.
    weights: NDArray[np.uint32] | None = None  # (point,): in a chunk of a histogram, the pixel count of each point.
    sentinel_values: frozenset[float] = frozenset()  # The raster's sentinel values in this chunk or its halo.

    @property
    def shape(self) -> Shape:
        return self.values.shape[:-1]

    def select_window(self, window: Window) -> Chunk:
        """Return a part of this chunk, whose halo is the rest."""
        index = get_relative_window(window, self.window)
        valid = None if self.valid is None else self.valid[index]
        return Chunk(window, self.values[index], valid, self.padded_chunk or self, sentinel_values=self.sentinel_values)

    def select_pixels(self, mask: NDArray[np.bool_]) -> Chunk:
        """Return this chunk with only the pixels of `mask` valid. The others remain their neighbours' context."""
        weights = None if self.weights is None else self.weights[self.compress_plane(mask)]
        padded_chunk = self.padded_chunk or self
        return replace(self, valid=intersect_masks(self.valid, mask), padded_chunk=padded_chunk, weights=weights)

    def expand_by_halo(self, halo: Halo) -> Chunk:
        """Return this chunk with its neighbouring pixels, as far as the raster has them."""
        padded_chunk = self.padded_chunk or self
        return padded_chunk.select_window(intersect_windows(expand_window(self.window, halo), padded_chunk.window))

    def extract_points(self) -> NDArray[Any]:
        """Return the (point, band) values of the valid pixels, in C order."""
        points = self.values.reshape(-1, self.values.shape[-1])
        return points if self.valid is None else points.compress(self.valid.reshape(-1), axis=0)

    def compress_plane[T: np.generic](self, plane: NDArray[T]) -> NDArray[T]:
        """Return the (point,) values at the valid pixels of an array of this chunk's shape."""
        return plane.reshape(-1) if self.valid is None else plane[self.valid]

    def expand_to_plane[T: np.generic](self, point_values: NDArray[T]) -> NDArray[T]:
        """Invert `compress_plane`. Invalid pixels get 0."""
        if self.valid is None:
            return point_values.reshape(self.shape)
        plane = np.zeros(self.shape, point_values.dtype)
        plane[self.valid] = point_values
        return plane


@dataclass(frozen=True)
class ChunkBuilder:
    """Turns decoded pixels into chunks. It holds no reader, so a Dask task that has it carries no pixels."""

    nodata_rule: NodataRule
    dtype: np.dtype[Any]
    shape: Shape
    halo: Halo

    @classmethod
    def from_raster(cls, raster: Raster, halo: Halo | None = None) -> Self:
        return cls(NodataRule.from_raster(raster), raster.dtype, raster.shape, halo or raster.compute_halo(0))

    def build_chunk(self, window: Window, padded_pixels: PixelData) -> Chunk:
        """Build the chunk of `window` from the pixels of that window and its halo."""
        values, mask = padded_pixels
        values = np.ascontiguousarray(values, self.dtype)
        padded_window = expand_window(window, self.halo, self.shape)
        valid, sentinel_values = self.nodata_rule.compute_validity(values, mask)
        chunk = Chunk(padded_window, values, valid, sentinel_values=sentinel_values)
        return chunk.select_window(window) if any(self.halo) else chunk


class ChunkLoader:
    """Reads the chunks of a raster, each with a halo."""

    def __init__(self, raster: Raster, halo: Halo | None = None) -> None:
        self._builder = ChunkBuilder.from_raster(raster, halo)
        self._reader = raster.reader
        self._band_indices = raster.band_indices

    def load_chunk(self, window: Window) -> Chunk:
        builder = self._builder
        capabilities = self._reader.capabilities
        padded_window = expand_window(window, builder.halo, builder.shape)
        if not any(builder.halo) or capabilities.storage_block_bytes < MAX_JOINTLY_READ_BLOCK_BYTES:
            return builder.build_chunk(window, self._reader.read_window(padded_window, self._band_indices))
        blocks = ChunkGrid(builder.shape, capabilities.storage_block_shape)
        pieces = (
            (destination, self._reader.read_window(intersect_windows(blocks[index], padded_window), self._band_indices))
            for index, _, destination in blocks.find_overlapping_chunks(padded_window)
        )
        return builder.build_chunk(window, assemble_window(get_window_shape(padded_window), pieces))


def read_chunk(raster: Raster, window: Window, halo: Halo | None = None) -> Chunk:
    return ChunkLoader(raster, halo).load_chunk(window)
