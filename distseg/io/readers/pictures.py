"""What makes a picture differ from its stored values: a palette, an alpha band, and an orientation tag."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from distseg.core.raster import RGB, Band, PixelData, Raster, RasterReader, ReaderAdapter, intersect_masks
from distseg.core.windows import Shape, Window, create_probe_windows, get_full_window
from distseg.io.readers.adapters import PixelTransform, TransformedReader
from distseg.io.readers.base import Layer, ProcessLocal

MIN_RAMP_COLOUR_COUNT = 64  # A monotonic palette of this many colours only displays intensities.
ALPHA_PROBES_PER_AXIS = 4
ALPHA_PROBE_SIDE = 64
# For each value of the EXIF and TIFF tag: whether to reverse the stored rows, to reverse the columns, and to transpose.
ORIENTATIONS = {
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


@dataclass(frozen=True, eq=False)
class _PaletteLookup(PixelTransform):
    colours: NDArray[np.uint8]  # (value, 3)
    is_opaque: NDArray[np.bool_] | None  # (value,), or None if every entry is.

    def get_source_bands(self, band_indices: tuple[int, ...]) -> tuple[int, ...]:
        return (0,)

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        values, mask = pixels
        opaque = None if self.is_opaque is None else self.is_opaque[values[..., 0]]
        return self.colours[:, band_indices].take(values[..., 0], axis=0), intersect_masks(mask, opaque)


def expand_palette(layer: Layer) -> Layer:
    """Return an indexed picture as its RGB colours, and any other layer unchanged."""
    if not layer.palette:
        return layer
    raster = layer.raster
    entries = np.array([layer.palette[index] for index in range(len(layer.palette))], np.uint8)
    differences = np.diff(entries[:, :3].astype(int), axis=0)
    is_monotonic = ((differences >= 0).all(axis=0) | (differences <= 0).all(axis=0)).all()
    if is_monotonic and differences.any(axis=1).sum() >= MIN_RAMP_COLOUR_COUNT - 1:
        return layer
    table = np.full((np.iinfo(raster.dtype).max + 1, 4), (0, 0, 0, 255), np.uint8)
    table[: len(entries)] = entries[: len(table)]
    is_opaque = (table[:, 3] > 0) & (np.arange(len(table)) != raster.bands[0].nodata)
    reader = TransformedReader(raster.reader, _PaletteLookup(table[:, :3], None if is_opaque.all() else is_opaque))
    bands = tuple(Band(index, table.dtype, colour=colour) for index, colour in enumerate(RGB))
    # The palette declares which entries are invalid, so no colour is taken for undeclared fill.
    return replace(layer, palette=None).replace_raster(bands=bands, reader=reader, is_masked=True)


@dataclass(frozen=True)
class _AlphaMask(PixelTransform):
    """Masks the transparent pixels, unless the user has selected the alpha band as data."""

    alpha_index: int

    def get_source_bands(self, band_indices: tuple[int, ...]) -> tuple[int, ...]:
        return band_indices if self.alpha_index in band_indices else (*band_indices, self.alpha_index)

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        if self.alpha_index in band_indices:
            return pixels
        values, mask = pixels
        return values[..., :-1], intersect_masks(mask, values[..., -1] != 0)


def apply_alpha(layer: Layer) -> Layer:
    """Turn an alpha band into the mask, or remove the alpha tag from a band that holds measurements."""
    raster = layer.raster
    alpha = next((band for band in raster.bands[1:] if band.colour == "alpha"), None)
    if alpha is None:
        return layer
    if layer.has_true_alpha or _is_mostly_opaque(raster, alpha):
        return layer.replace_raster(reader=TransformedReader(raster.reader, _AlphaMask(alpha.index)), is_masked=True)
    note = f"{raster.name}: band {alpha.index + 1} is tagged as alpha but holds measurements, so it stays a band."
    bands = tuple(replace(band, colour=None) if band is alpha else band for band in raster.bands)
    return layer.replace_raster(bands=bands, notes=(*raster.notes, note))


def _is_mostly_opaque(raster: Raster, alpha: Band) -> bool:
    """Return whether half of the band's non-zero values equal their maximum, as those of near-infrared do not."""
    windows = create_probe_windows(raster.shape, ALPHA_PROBES_PER_AXIS, ALPHA_PROBE_SIDE)
    probes = [raster.reader.read_window(window, (alpha.index,))[0] for window in windows]
    visible = np.concatenate([probe[probe != 0] for probe in probes])
    return bool(2 * np.count_nonzero(visible == visible.max(initial=0)) >= len(visible))


class _Orientation(PixelTransform):
    source_shape: Shape

    def __init__(self, source_shape: Shape, orientation: int) -> None:
        self.source_shape = source_shape
        *self.is_reversed, self.is_transposed = ORIENTATIONS[orientation]

    def get_source_window(self, window: Window) -> Window:
        axes = zip(window[::-1] if self.is_transposed else window, self.source_shape, self.is_reversed, strict=True)
        return tuple(slice(size - span.stop, size - span.start) if flag else span for span, size, flag in axes)

    def get_storage_block_shape(self, source_block_shape: Shape) -> Shape:
        return source_block_shape[::-1] if self.is_transposed else source_block_shape

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        values, mask = pixels
        return self._orient_array(values), None if mask is None else self._orient_array(mask)

    def _orient_array[T: np.generic](self, array: NDArray[T]) -> NDArray[T]:
        array = np.flip(array, tuple(axis for axis, flag in enumerate(self.is_reversed) if flag))
        return array.swapaxes(0, 1) if self.is_transposed else array


class _WholeImageReader(ReaderAdapter):
    """Decodes an image once and keeps it. A JPEG decoder would restart for each window that lies further up."""

    def __init__(self, raster: Raster) -> None:
        super().__init__(raster.reader)
        byte_count = raster.pixel_count * len(raster.bands) * raster.dtype.itemsize
        self.capabilities = replace(self.capabilities, storage_block_shape=raster.shape, storage_block_bytes=byte_count)
        self._pixels = ProcessLocal(partial(self.inner.read_window, get_full_window(raster.shape), raster.band_indices))

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        values, mask = self._pixels.get_value()
        return values[window].take(band_indices, axis=-1), None if mask is None else mask[window]


def apply_orientation(raster: Raster, orientation: int, is_sequential: bool) -> Raster:
    """Return `raster` as viewers display it. `is_sequential` is true for a format that decodes only downwards."""
    if orientation not in ORIENTATIONS:
        return raster
    transform = _Orientation(raster.shape, orientation)
    reader: RasterReader = _WholeImageReader(raster) if is_sequential else raster.reader
    if transform.is_transposed:
        microns = raster.georeference.microns
        georeference = replace(raster.georeference, microns=microns and (microns[1], microns[0]))
        raster = replace(raster, shape=raster.shape[::-1], georeference=georeference)
    return replace(raster, reader=TransformedReader(reader, transform))
