"""The raster that every source becomes, and the interface of its reader."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy import dask.array as da

from distseg.core.georeference import Georeference
from distseg.core.options import MAX_RADIUS
from distseg.core.windows import ChunkGrid, Halo, Shape, Window

RGB = ("red", "green", "blue")
SOFTWARE = "distseg"  # Marks the outputs of distseg, so that they are never taken for a band of a scene.
BAND_AXIS_TAG = "DISTSEG_BAND_AXIS"  # In the metadata of a GeoTIFF, its value "t" says that the bands are dates.
STACK_AXES = ("t", "z")  # The axes that can precede y and x, in their order.

type Mask = NDArray[np.bool_] | None  # True where a pixel is valid. None means that all are.
type PixelData = tuple[NDArray[Any], Mask]  # (..., y, x, band) values and their (..., y, x) mask.


@dataclass(frozen=True)
class ReaderCapabilities:
    """What the planner and the graph builder need to know about a reader."""

    storage_block_shape: Shape = (1, 1)  # Windows that consist of whole blocks decode nothing twice.
    storage_block_bytes: int = 0  # The memory that reading one pixel takes.
    is_streaming: bool = True  # False if the pixels are in this process's memory or in a Dask graph.
    is_lazy: bool = False  # Whether reading computes a caller's Dask graph.
    is_slow_to_decode: bool = False  # Whether decoding takes several times as long as reading raw values from a disk.
    read_pixel_bytes: int = 0  # The bytes that are read for each pixel, if they exceed those of its own values.

    def combine_with(self, others: Iterable[ReaderCapabilities]) -> Self:
        """Return the capabilities of reading `others` along with this reader, whose storage blocks lead."""
        parts: list[ReaderCapabilities] = [self, *others]
        return replace(
            self,
            storage_block_bytes=sum(part.storage_block_bytes for part in parts),
            is_streaming=all(part.is_streaming for part in parts),
            is_lazy=any(part.is_lazy for part in parts),
            is_slow_to_decode=any(part.is_slow_to_decode for part in parts),
            read_pixel_bytes=sum(part.read_pixel_bytes for part in parts),
        )


class RasterReader(ABC):
    """Decodes windows. A reader is thread-safe and can be sent to a worker."""

    capabilities = ReaderCapabilities()

    @abstractmethod
    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData: ...

    def build_blocks(self, grid: ChunkGrid, band_indices: tuple[int, ...]) -> da.Array:
        """Return a Dask array with the `PixelData` of each chunk. Only a reader that is not streaming needs this."""
        raise NotImplementedError


class ReaderAdapter(RasterReader):
    """Reads through another reader, and has its capabilities."""

    def __init__(self, inner: RasterReader) -> None:
        self.inner = inner
        self.capabilities = inner.capabilities


@dataclass(frozen=True)
class Band:
    index: int  # The band's index in its reader.
    dtype: np.dtype[Any]
    name: str | None = None
    colour: str | None = None  # "red", "green", "blue" or "alpha"
    nodata: float | None = None
    scale: float = 1.0
    offset: float = 0.0
    number: int = 0  # The band's number, from 1, among all the bands of the source.
    missing_values: tuple[float, ...] = ()  # Further values that mean the same as `nodata`.
    valid_range: tuple[float, float] | None = None  # The inclusive bounds of the valid stored values.
    common_name: str | None = None  # The name of its spectral range in STAC's electro-optical extension, such as nir.
    expression: str | None = None  # The formula of a derived band, in terms of its source's bands.

    @property
    def declares_nodata(self) -> bool:
        return self.nodata is not None or bool(self.missing_values or self.valid_range)

    def replace_nodata(self, nodata: float | None) -> Self:
        """Return this band with `nodata` as its only invalid value."""
        return replace(self, nodata=nodata, missing_values=(), valid_range=None)

    @property
    def display_name(self) -> str:
        return self.name or self.colour or f"band_{self.number}"

    @property
    def full_name(self) -> str:
        """The display name with any common name, as in "B04 (red)"."""
        has_two_names = self.common_name not in (None, self.display_name)
        return f"{self.display_name} ({self.common_name})" if has_two_names else self.display_name


@dataclass(frozen=True)
class Product:
    """What a satellite product's metadata says of it."""

    description: str
    acquired: datetime | None  # In UTC.


@dataclass(frozen=True)
class Raster:
    name: str  # The redacted name that messages use.
    shape: Shape  # The lengths of `stack_axes`, y and x.
    bands: tuple[Band, ...]
    reader: RasterReader
    georeference: Georeference = field(default_factory=Georeference)
    is_masked: bool = False  # Whether the source declares a mask.
    fill_values: tuple[float, ...] = ()  # Undeclared fill: a pixel with one of these in every band is invalid.
    sentinel_values: tuple[float, ...] = ()  # Undeclared fill in any one band. It need not occur in the raster.
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # Every file or store that the pixels or the metadata come from, however indirectly.
    source_band_count: int = 0  # The number of bands that the source uses by default.
    level_count: int = 1
    stack_axes: tuple[str, ...] = ()  # Those of `STACK_AXES` that the raster has.
    dim_names: tuple[Any, ...] = ()  # The names that an xarray source gives the axes.
    coords: Mapping[Any, Any] | None = None  # The coordinates of an xarray source.
    product: Product | None = None  # Of a mosaic, that of its first scene.

    @property
    def dims(self) -> tuple[Any, ...]:
        return self.dim_names or (*self.stack_axes, "y", "x")

    @property
    def stack_lengths(self) -> dict[str, int]:
        return dict(zip(self.stack_axes, self.shape, strict=False))

    @property
    def slice_spacing(self) -> float | None:
        """The distance between slices in pixels: 1 if it is unknown, and None without a z axis."""
        if "z" not in self.stack_axes:
            return None
        microns = self.georeference.microns
        z_microns = self.georeference.z_microns
        return z_microns / math.sqrt(math.prod(microns)) if microns and z_microns else 1.0

    @property
    def time_labels(self) -> list[str]:
        """A distinct name for each index along t: its date, its date and time, or else "t" and the index."""
        count = self.stack_lengths.get("t", 0)
        for length in (len("2000-01-01"), len("2000-01-01T00:00:00")):
            labels = [time.isoformat()[:length] for time in self.georeference.times]
            if len(set(labels)) == count:
                return labels
        return [f"t{index}" for index in range(count)]

    @property
    def dtype(self) -> np.dtype[Any]:
        return find_common_dtype([band.dtype for band in self.bands])

    @property
    def band_indices(self) -> tuple[int, ...]:
        return tuple(band.index for band in self.bands)

    @property
    def pixel_count(self) -> int:
        return math.prod(self.shape)

    @property
    def scale(self) -> NDArray[np.float64]:
        return np.array([band.scale for band in self.bands], np.float64)

    @property
    def offset(self) -> NDArray[np.float64]:
        return np.array([band.offset for band in self.bands], np.float64)

    @property
    def declares_nodata(self) -> bool:
        """Whether the source has a mask, or a band has a nodata value or a valid range."""
        return self.is_masked or any(band.declares_nodata for band in self.bands)

    @property
    def may_have_nodata(self) -> bool:
        """Whether any pixel can be invalid."""
        return self.declares_nodata or bool(self.fill_values or self.sentinel_values) or self.dtype.kind == "f"

    @property
    def colour_band_indices(self) -> tuple[int, ...] | None:
        """The indices in `bands` of red, green and blue, if the raster has such bands."""
        colours = [band.colour or (band.name or "").lower() for band in self.bands]
        return tuple(map(colours.index, RGB)) if set(colours) >= set(RGB) else None

    @property
    def rgb_indices(self) -> tuple[int, ...] | None:
        """The `colour_band_indices` of an 8-bit raster that has no other bands."""
        return self.colour_band_indices if self.dtype == np.uint8 and len(self.bands) == 3 else None

    def compute_halo(self, radius: int) -> Halo:
        """Return the extent, along each axis, of a neighbourhood of `radius` pixels in the plane."""
        return compute_halo(radius, len(self.shape), self.slice_spacing)


def compute_halo(radius: int, axis_count: int, slice_spacing: float | None) -> Halo:
    """Return a halo that spans the same distance along z as in the plane, to the nearest slice, and no other date."""
    z_radii = [] if slice_spacing is None else [min(MAX_RADIUS, math.floor(radius / slice_spacing + 0.5))]
    return *[0] * (axis_count - 2 - len(z_radii)), *z_radii, radius, radius


def find_common_dtype(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    """Return a dtype in native byte order that holds all of `dtypes` and that the kernels accept."""
    dtype = np.result_type(*dtypes).newbyteorder("=")
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def assemble_window(shape: Shape, pieces: Iterable[tuple[Window, PixelData]]) -> PixelData:
    """Join pieces that together cover an array of `shape`."""
    values = None
    valid = np.ones(shape, bool)
    for window, (piece_values, piece_mask) in pieces:
        if values is None:
            values = np.empty((*shape, piece_values.shape[-1]), piece_values.dtype)
        values[window] = piece_values
        valid[window] = True if piece_mask is None else piece_mask
    assert values is not None
    return values, valid


def intersect_masks(first: Mask, second: Mask) -> Mask:
    if first is None or second is None:
        return second if first is None else first
    return first & second
