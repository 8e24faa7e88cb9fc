"""The interfaces of the reading side: source drivers, what they return, and mask providers."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
lazy import dask.array as da

from distseg.core.options import InputOptions
from distseg.core.raster import Band, Product, Raster, ReaderCapabilities
from distseg.core.windows import ChunkGrid, Window
from distseg.scan.graphs import map_windows

type Palette = Mapping[int, tuple[int, int, int, int]]  # The RGBA colour of each value.
type ValuePredicate = Callable[[NDArray[Any]], NDArray[np.bool_]]  # From (..., y, x, band) to (..., y, x).


class MaskProvider(ABC):
    """Supplies the valid pixels of one raster's grid. A provider is thread-safe and can be sent to a worker."""

    capabilities = ReaderCapabilities()
    files: tuple[str, ...] = ()  # These join `Raster.files`.
    notes: tuple[str, ...] = ()

    @abstractmethod
    def read_valid_mask(self, window: Window) -> NDArray[np.bool_]:
        """Return an array of the window's shape that is True where a pixel is valid."""

    def build_mask_blocks(self, grid: ChunkGrid) -> da.Array:
        """Return a Dask array with the mask of each chunk. A provider that is not streaming overrides this."""
        return map_windows(grid, self.read_valid_mask)


# A factory receives the raster of the selected bands, whose grid a driver does not know yet.
type MaskFactory = Callable[[Raster], MaskProvider]


@dataclass(frozen=True)
class Layer:
    """The bands of one file or variable, with the metadata that matters only while the source is being opened."""

    raster: Raster
    auxiliary_band_indices: frozenset[int] = frozenset()  # The `Band.index` of bands that are not used by default.
    palette: Palette | None = None
    has_true_alpha: bool = False  # Whether the format guarantees that a band tagged as alpha is transparency.
    software: str | None = None
    has_dates_as_bands: bool = False

    def replace_raster(self, **changes: Any) -> Self:
        return replace(self, raster=replace(self.raster, **changes))

    def name_single_band(self, name: str) -> Self:
        """Return this layer with its band named `name`, if it has only one."""
        bands = self.raster.bands
        return self.replace_raster(bands=(replace(bands[0], name=name),)) if len(bands) == 1 else self


@dataclass(frozen=True)
class DeferredLayer:
    """One band of a product, whose file is opened only if the band is selected."""

    band: Band  # Only its names are known before the layer is opened.
    is_default: bool
    open_layer: Callable[[], Layer]


@dataclass(frozen=True)
class QualityLayer:
    """A product's layer of flags, which invalidate pixels in all bands."""

    source: DeferredLayer
    create_defect_predicate: Callable[[Sequence[Band]], ValuePredicate]  # It receives the selected bands.
    is_cloud: ValuePredicate | None  # It covers cirrus and shadow too.


@dataclass(frozen=True)
class SourceDataset:
    """An opened source, before its bands are selected and resampled to one grid."""

    name: str  # The redacted name that messages use.
    layers: tuple[Layer, ...]
    masks: tuple[MaskFactory, ...] = ()  # The source's own masks, such as sparse tiles. They apply to all bands.
    files: tuple[str, ...] = ()  # Files that belong to no layer, such as a product's metadata.
    notes: tuple[str, ...] = ()
    fill_needs_border: bool = True  # If False, one corner pixel is evidence enough of undeclared fill.
    product: Product | None = None
    deferred_layers: tuple[DeferredLayer, ...] = ()  # A product has these instead of `layers`.
    quality_layers: tuple[QualityLayer, ...] = ()


class SourceDriver(Protocol):
    """Opens one format. `registry.DRIVERS` lists the implementations, whose modules import their libraries lazily."""

    def can_open(self, source: object) -> bool:
        """Return whether `source` is in this format, without decoding pixels. A path is a `str`, several a list."""

    def open_dataset(self, source: Any, options: InputOptions) -> SourceDataset:
        """Read the metadata of `source`, applying `options.level`, `options.select` and `options.band_axis`."""


class ProcessLocal[T]:
    """A value, such as an open file, that is created on first use and that copies and pickles do not carry."""

    def __init__(self, create_value: Callable[[], T]) -> None:
        self._create_value = create_value
        self._values: list[T] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, (self._create_value,)

    def get_value(self) -> T:
        with self._lock:
            if not self._values:
                self._values.append(self._create_value())
            return self._values[0]
