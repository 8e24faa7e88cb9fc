"""Readers of TIFF images that decode only the requested tiles or strips, and what GDAL does not report about them."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.errors import InputError
from distseg.core.paths import is_url, redact_url
from distseg.core.raster import PixelData, RasterReader, ReaderCapabilities
from distseg.core.windows import Shape, Window, ceil_divide
from distseg.io.errors import DAMAGED, translate_read_errors
from distseg.io.readers.drivers.tiff_pages import (
    PageDecoder,
    get_segment_shape,
    has_plain_samples,
    open_tiff,
    validate_page_chain,
    validate_segments,
)
from distseg.io.units import get_microns_per_unit

DEFLATE_COMPRESSIONS = {"ADOBE_DEFLATE", "DEFLATE"}
LOSSLESS_COMPRESSIONS = {"NONE", "LZW", "ZSTD", *DEFLATE_COMPRESSIONS}
UNCONVERTED_PHOTOMETRICS = (0, 1, 2, 3)  # GDAL converts YCbCr, CMYK and Lab to RGB.
RESOLUTION_UNITS = {2: "inch", 3: "cm"}
PRINT_RESOLUTIONS = (1, 2.54, 72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200)  # In dots per inch.
MAX_PRINT_RESOLUTION = 2400


@dataclass(frozen=True)
class TiffLayout:
    """The storage of one pyramid level of a local TIFF that GDAL has opened."""

    block_shape: Shape
    compressed_block_shape: Shape | None  # GDAL reports the rows of one large compressed strip as its blocks.
    is_block_stored: NDArray[np.bool_] | None  # (row, column), or None if the file stores every block.
    orientation: int
    reader: RasterReader | None  # A reader that gives GDAL's values, if it is faster or detects more damage.


def inspect_tiff(path: str, shape: Shape, dtypes: Sequence[str]) -> TiffLayout | None:
    """Validate the page of this shape, and return its layout. An overview in another file has none."""
    with open_tiff(path) as tiff:
        validate_page_chain(path, tiff)
        pages = enumerate(tiff.pages)
        matches = (
            (index, page) for index, page in pages if (page.imagelength, page.imagewidth) == shape and not page.is_mask
        )
        page_index, page = next(matches, (0, None))
        if page is None:
            return None
        validate_segments(path, page)
        block_shape = get_segment_shape(page)[:2]
        is_block_stored = None
        if not all(page.databytecounts):
            grid_shape = tuple(map(ceil_divide, shape, block_shape, strict=True))
            is_block_stored = np.reshape(page.databytecounts, (-1, *grid_shape)).any(axis=0)
        return TiffLayout(
            block_shape,
            block_shape if page.compression != 1 else None,
            is_block_stored,
            tiff.pages.first.tags.valueof("Orientation", 1),
            _PageReader(path, page_index, page) if _is_decoded_directly(page, dtypes) else None,
        )


def compute_pixel_size(resolution: Sequence[float], unit_code: int) -> tuple[float, float] | None:
    """Return a pixel's height and width in microns from the resolution tags, unless they are a default for printing."""
    microns_per_unit = get_microns_per_unit(RESOLUTION_UNITS.get(unit_code))
    if not (microns_per_unit and min(resolution) > 0):
        return None
    width, height = (microns_per_unit / float(value) for value in resolution)
    dots_per_inch = 25_400 / width
    if RESOLUTION_UNITS[unit_code] == "inch" and dots_per_inch <= MAX_PRINT_RESOLUTION:
        return None
    return (
        None
        if any(math.isclose(dots_per_inch, value, rel_tol=1e-3) for value in PRINT_RESOLUTIONS)
        else (height, width)
    )


def _is_decoded_directly(page: Any, dtypes: Sequence[str]) -> bool:
    """GDAL is slower at pixel-interleaved tiles, and does not verify the checksum of deflate data."""
    compression = getattr(page.compression, "name", None)
    return (
        (
            compression in DEFLATE_COMPRESSIONS
            or (compression in LOSSLESS_COMPRESSIONS and page.is_tiled and page.axes == "YXS")
        )
        and page.photometric in UNCONVERTED_PHOTOMETRICS
        and page.imagedepth == 1
        and has_plain_samples(page)
        and list(dtypes) == [str(page.dtype)] * page.samplesperpixel
    )


class _PageReader(RasterReader):
    """Reads one page. A block that is not stored has the page's nodata value, or 0, as in GDAL."""

    def __init__(self, path: str, page_index: int, page: Any) -> None:
        self._path = path
        self._decoder = PageDecoder(os.path.abspath(path), partial(_locate_page, page_index))
        block_shape = get_segment_shape(page)[:2]
        block_bytes = math.prod(block_shape) * page.samplesperpixel * page.dtype.itemsize
        self.capabilities = ReaderCapabilities(block_shape, block_bytes)

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        with translate_read_errors(self._path, DAMAGED):
            return self._decoder.read_page(0, window, band_indices)[0], None


class TiffArray:
    """One level of a series, indexed with an integer or a slice for each axis. Tiles that are not stored are masked."""

    def __init__(self, path: str, series: Any, series_index: int, level: int, ome_xml: str | None) -> None:
        self.shape: Shape = series.shape
        self.dtype: np.dtype[Any] = series.dtype
        self._path = path if is_url(path) else os.path.abspath(path)
        self._decoder = PageDecoder(self._path, partial(_locate_series, series_index, level), ome_xml)
        page = series.keyframe
        self._page_axes: str = page.axes
        self._sample_count: int = page.samplesperpixel
        if self.shape[-len(page.shape) :] != page.shape or page.imagedepth > 1:
            raise InputError(
                f"{redact_url(path)} stores its axes {series.axes} in a layout that distseg does not read; "
                "export it as OME-TIFF."
            )
        self.contiguous_data: tuple[np.dtype[Any], int] | None = None  # The dtype and offset of uncompressed values.
        if series.dataoffset is not None and not is_url(path) and not series.is_multifile and page.is_final:
            self.contiguous_data = self.dtype.newbyteorder(series.parent.byteorder), series.dataoffset
        sizes = dict(zip("YXS", get_segment_shape(page), strict=True))
        sizes |= {"Y": 1, "X": page.imagewidth} if self.contiguous_data else {}
        self.chunks = (1,) * (len(self.shape) - len(page.shape)) + tuple(sizes[axis] for axis in page.axes)

    def __getitem__(self, index: tuple[Any, ...]) -> NDArray[Any]:
        if self.contiguous_data:
            stored_dtype, offset = self.contiguous_data
            return np.array(np.memmap(self._path, stored_dtype, "r", offset, self.shape)[index], self.dtype)
        leading_shape = self.shape[: -len(self._page_axes)]
        page_indices = np.arange(math.prod(leading_shape)).reshape(leading_shape)[index[: len(leading_shape)]]
        pieces = [
            self._read_page(int(page_index), index[len(leading_shape) :]) for page_index in np.ravel(page_indices)
        ]
        stack = np.ma.stack if any(map(np.ma.isMaskedArray, pieces)) else np.stack
        joined: NDArray[Any] = stack(pieces) if len(pieces) > 1 else pieces[0]
        return joined.reshape(np.shape(page_indices) + pieces[0].shape)

    def _read_page(self, page_index: int, index: tuple[Any, ...]) -> NDArray[Any]:
        slices = (slice(item, item + 1) if isinstance(item, int) else item for item in index)
        spans = dict(zip(self._page_axes, slices, strict=True))
        sample_indices = range(self._sample_count)[spans.get("S", slice(None))]
        values, valid = self._decoder.read_page(page_index, (spans["Y"], spans["X"]), sample_indices)
        if valid is not None:
            values = np.ma.MaskedArray(values, np.broadcast_to(~valid[..., None], values.shape))
        values = values.transpose(["YXS".index(axis) for axis in self._page_axes]) if "S" in spans else values[..., 0]
        return values[tuple(0 if isinstance(item, int) else slice(None) for item in index)]


def _locate_page(page_index: int, tiff: Any) -> Sequence[Any]:
    return [tiff.pages[page_index]]


def _locate_series(series_index: int, level: int, tiff: Any) -> Sequence[Any]:
    pages: Sequence[Any] = tiff.series[series_index].levels[level]
    return pages
