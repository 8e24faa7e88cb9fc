"""The painted image, in which each pixel has the mean of its class."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.bands import normalize_band_name
from distseg.core.chunk import Chunk
from distseg.core.nodata import cast_nodata
from distseg.core.raster import RGB, Band, Raster
from distseg.scan.chunk_tasks import ChunkFunction
from distseg.scan.lazy_raster import BandLayout, LazyRaster

TRUE_COLOUR_BANDS = ("b4", "b3", "b2")  # Sentinel-2, and Landsat from 8 on.
MAX_MULTISPECTRAL_BAND_COUNT = 16


def render_class_means(labels: LazyRaster, means: NDArray[np.float64]) -> LazyRaster:
    """Return an image with the source's bands, dtype and scale. `means` are (class, band), in the source's units."""
    raster = labels.source
    dtype = raster.dtype
    stored_means = (means - raster.offset) / raster.scale
    if dtype.kind == "f":
        layout = BandLayout(raster.bands, np.nan if raster.may_have_nodata else None)
        return _map_labels(labels, stored_means.astype(dtype), layout)
    limits = np.iinfo(dtype)
    candidates = (cast_nodata(value, dtype) for value in (*(band.nodata for band in raster.bands), *raster.fill_values))
    nodata = next((value for value in candidates if value is not None), limits.min) if raster.may_have_nodata else None
    values = np.rint(stored_means).clip(limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype)
    if nodata is not None:
        # A class whose mean equals the nodata value would disappear.
        values[values == nodata] = nodata - 1 if nodata == limits.max else nodata + 1
    return _map_labels(labels, values, BandLayout(raster.bands, nodata))


def render_display_image(labels: LazyRaster, means: NDArray[np.float64]) -> LazyRaster:
    """Return the class means as 8-bit grey or RGB. Any other source is stretched for display."""
    raster = labels.source
    if raster.dtype == np.uint8 and (len(raster.bands) == 1 or raster.rgb_indices == (0, 1, 2)):
        return render_class_means(labels, means)
    values = means[:, select_display_bands(raster)]
    colours = (
        np.rint(values) if raster.rgb_indices else stretch_contrast(values, values.min(axis=0), values.max(axis=0))
    )
    bands = tuple(Band(index, np.dtype(np.uint8), colour=colour) for index, colour in enumerate(RGB))
    return _map_labels(labels, colours.clip(1, 255).astype(np.uint8), BandLayout(bands, 0))


def select_display_bands(raster: Raster) -> list[int]:
    """Return the indices of the bands to display as red, green and blue."""
    if raster.colour_band_indices:
        return list(raster.colour_band_indices)
    names = [normalize_band_name(band.name or "") for band in raster.bands]
    band_count = len(names)
    if band_count > 3 and set(TRUE_COLOUR_BANDS) <= set(names):
        return list(map(names.index, TRUE_COLOUR_BANDS))
    if band_count <= 3:
        return [[0, 0, 0], [0, 1, 0], [0, 1, 2]][band_count - 1]  # Two channels are magenta and green.
    if band_count <= MAX_MULTISPECTRAL_BAND_COUNT:
        return [2, 1, 0]
    return [band_count * 5 // 6, band_count // 2, band_count // 6]


def stretch_contrast(values: NDArray[Any], minimum: NDArray[Any], maximum: NDArray[Any]) -> NDArray[np.float64]:
    """Map each band's range from `minimum` to `maximum` onto 0 to 255."""
    fractions: NDArray[np.float64] = (values - minimum) / np.where(maximum > minimum, maximum - minimum, 1)
    return np.asarray(np.rint(255 * fractions.clip(0, 1)))


def _map_labels(labels: LazyRaster, class_values: NDArray[Any], layout: BandLayout) -> LazyRaster:
    lookup_table = np.vstack([np.full_like(class_values[:1], layout.nodata or 0), class_values])
    compute_chunk = partial(look_up_values, labels.compute_chunk, lookup_table)
    return replace(labels, compute_chunk=compute_chunk, dtype=lookup_table.dtype, band_layout=layout, stage="painting")


def look_up_values(
    compute_labels: ChunkFunction[NDArray[Any]], lookup_table: NDArray[Any], chunk: Chunk
) -> NDArray[Any]:
    return lookup_table.take(compute_labels(chunk), axis=0)
