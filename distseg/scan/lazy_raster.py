"""Rasters that are computed chunk by chunk while they are written."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.legend import ClassLegend
from distseg.core.raster import Band, PixelData, Raster, RasterReader, ReaderAdapter
from distseg.core.windows import Halo, Shape, Window, halve_shape
from distseg.scan.accumulator import Accumulator
from distseg.scan.chunk_tasks import ChunkFunction

TILE_SIDE = 256  # The chunks of a writing pass consist of whole tiles, so no two tasks write to one tile.


class BandLayout(NamedTuple):
    """The bands of a lazy raster that holds values other than labels."""

    bands: tuple[Band, ...]
    nodata: float | None


class PassCheckpoint(NamedTuple):
    """Lets a writer keep its finished chunks for a later run."""

    key: str  # The fingerprint of all that the values depend on.
    report_resumption: Callable[[str], None]


@dataclass(frozen=True)
class LazyRaster:
    """A function of the chunks of `source`, with the shape and georeference of `source`.

    Without a `band_layout` it holds labels: 0 is nodata, and `legend` describes the classes from 1.
    """

    source: Raster
    compute_chunk: ChunkFunction[NDArray[Any]]
    dtype: np.dtype[Any]
    legend: ClassLegend
    halo: Halo | None = None  # The neighbouring pixels that `compute_chunk` reads.
    band_layout: BandLayout | None = None
    stage: str = "labelling"  # The name that the progress callback receives.
    accumulators: tuple[Accumulator[Any, Any], ...] = ()  # These receive every chunk of a pass with its result.
    checkpoint: PassCheckpoint | None = None

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def pixel_shape(self) -> Shape:
        return (len(self.band_layout.bands),) if self.band_layout else ()

    def create_overview(self, written_level: RasterReader, shape: Shape) -> LazyRaster:
        """Return the pyramid level above an already written one of `shape`. Decimation invents no class."""
        return self.create_level(_DecimatingReader(written_level, shape), halve_shape(shape))

    def create_level(self, reader: RasterReader, shape: Shape) -> LazyRaster:
        """Return a pyramid level of `shape` whose values `reader` supplies."""
        bands = tuple(Band(index, self.dtype) for index in range(math.prod(self.pixel_shape)))
        source = Raster(self.source.name, shape, bands, reader, stack_axes=self.source.stack_axes)
        compute_chunk = partial(_get_values, self.pixel_shape)
        return replace(self, source=source, compute_chunk=compute_chunk, halo=None, stage="overviews", accumulators=())


def _get_values(pixel_shape: Shape, chunk: Chunk) -> NDArray[Any]:
    return chunk.values.reshape(*chunk.shape, *pixel_shape)


class _DecimatingReader(ReaderAdapter):
    """Reads every other row and column."""

    def __init__(self, inner: RasterReader, inner_shape: Shape) -> None:
        super().__init__(inner)
        self.inner_shape = inner_shape

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        plane = zip(window[-2:], self.inner_shape[-2:], strict=True)
        inner_window = (*window[:-2], *(slice(2 * span.start, min(2 * span.stop, size)) for span, size in plane))
        values, _ = self.inner.read_window(inner_window, band_indices)
        return values[..., ::2, ::2, :], None
