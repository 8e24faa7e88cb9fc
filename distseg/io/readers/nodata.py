"""Applies the `nodata` option, or else the rule for undeclared fill."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.errors import InputError, format_option
from distseg.core.nodata import cast_nodata, format_sentinel_notes
from distseg.core.raster import Raster
from distseg.core.windows import Window

SENTINEL_VALUES = (-9999, -32768)
# A border starts in a corner, and runs along this fraction of an edge, clamped to the two lengths in pixels.
BORDER_FRACTION = 0.25
MIN_BORDER_LENGTH = 2
MAX_BORDER_LENGTH = 64


@dataclass(frozen=True)
class SentinelAccumulator:
    """Collects the sentinel values that a pass meets, and returns their notes."""

    notes_by_value: dict[float, tuple[str, ...]]

    @classmethod
    def from_raster(cls, raster: Raster) -> Self:
        return cls({value: format_sentinel_notes(raster, [value]) for value in raster.sentinel_values})

    def compute_state(self, chunk: Chunk, labels: NDArray[Any]) -> frozenset[float]:
        return chunk.sentinel_values

    def merge_states(self, left: frozenset[float], right: frozenset[float]) -> frozenset[float]:
        return left | right

    def finalize_state(self, state: frozenset[float]) -> tuple[str, ...]:
        return tuple(note for value, notes in self.notes_by_value.items() if value in state for note in notes)


def override_nodata(raster: Raster, nodata: float | str) -> Raster:
    """Replace the source's nodata values with `nodata`, or remove them if it is "none". Masks still apply."""
    value = None if isinstance(nodata, str) else nodata
    if value is not None and raster.dtype.kind != "f" and cast_nodata(value, raster.dtype) is None:
        option = format_option("nodata", int(value) if float(value).is_integer() else value)
        raise InputError(f"{option} cannot occur in the {raster.dtype} values of {raster.name}; choose another.")
    return replace(raster, bands=tuple(band.replace_nodata(value) for band in raster.bands))


def add_nodata(raster: Raster, value: float) -> Raster:
    """Make `value` invalid as the `nodata` option would, in addition to the raster's own nodata and fill."""
    if cast_nodata(value, raster.dtype) is None:
        return raster
    if raster.dtype == np.uint8 and len(raster.bands) == 3:
        return replace(raster, fill_values=(*raster.fill_values, int(value)))
    bands = tuple(replace(band, missing_values=(*band.missing_values, value)) for band in raster.bands)
    return replace(raster, bands=bands)


def detect_undeclared_fill(raster: Raster, needs_border: bool = True, seeks_sentinels: bool = True) -> Raster:
    """Set the fill and sentinel values of a raster that declares neither nodata nor a mask.

    Only the corners are read here. A pass reports the sentinel values that lie elsewhere.
    """
    if raster.declares_nodata:
        return raster
    sentinel_values = tuple(value for value in SENTINEL_VALUES if cast_nodata(value, raster.dtype) is not None)
    raster = replace(raster, sentinel_values=sentinel_values)
    candidates = []
    if raster.georeference.is_georeferenced and len(raster.bands) > 1:
        candidates = [0] if raster.dtype.kind == "f" else [0, np.iinfo(raster.dtype).max]
    if not candidates and (raster.reader.capabilities.is_lazy or not (sentinel_values and seeks_sentinels)):
        return raster
    corners = [(window, raster.reader.read_window(window, raster.band_indices)[0]) for window in _list_corners(raster)]
    fill_values = tuple(
        value
        for value in candidates
        if any(
            (pixel == value).all() and (not needs_border or _starts_border(raster, window, value))
            for window, pixel in corners
        )
    )
    corner_sentinels = (value for value in sentinel_values if any((pixel == value).any() for _, pixel in corners))
    notes = format_sentinel_notes(raster, corner_sentinels)
    if fill_values:
        values = " or ".join(map(str, fill_values))
        notes += (f"{raster.name}: pixels with {values} in every band are taken for fill; --nodata none keeps them.",)
    return replace(raster, fill_values=fill_values, notes=raster.notes + notes)


def _list_corners(raster: Raster) -> list[Window]:
    """Return the windows of the four corner pixels of the first plane."""
    plane = [[slice(0, 1)]] * (len(raster.shape) - 2)
    return list(itertools.product(*plane, *([slice(0, 1), slice(size - 1, size)] for size in raster.shape[-2:])))


def _starts_border(raster: Raster, corner: Window, value: float) -> bool:
    """Return whether `value` fills all bands along one of the two edges that meet in `corner`."""
    for axis in (-1, -2):
        size = raster.shape[axis]
        length = min(max(MIN_BORDER_LENGTH, int(BORDER_FRACTION * size)), MAX_BORDER_LENGTH)
        window = list(corner)
        window[axis] = slice(size - length, size) if corner[axis].start else slice(0, length)
        if length <= size and (raster.reader.read_window(tuple(window), raster.band_indices)[0] == value).all():
            return True
    return False
