"""Areas of interest and polygon masks."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import dask.array as da
lazy import shapely
lazy from affine import Affine

from distseg.core.errors import InputError, format_option
from distseg.core.georeference import AxisMapping
from distseg.core.options import InputOptions
from distseg.core.raster import PixelData, Raster, RasterReader, ReaderAdapter
from distseg.core.windows import (
    ChunkGrid,
    Shape,
    Window,
    ceil_divide,
    get_full_window,
    get_window_shape,
    intersect_windows,
)
from distseg.io.readers.adapters import PixelTransform, TransformedReader
from distseg.io.readers.base import MaskProvider
from distseg.io.readers.grids import select_pixel_span, transform_points
from distseg.io.readers.masks import apply_mask
from distseg.io.vectors import PixelFeatures, VectorLayer, project_layer, read_features, require_vector_extra

MIN_READ_SIDE = 256  # Smaller storage blocks are read in groups.
CLASS_FIELD = "class"

type Bounds = tuple[float, ...]  # West, south, east and north.


class PolygonMask(MaskProvider):
    """Keeps the pixels whose centres lie in any polygon, in every plane."""

    def __init__(self, features: PixelFeatures) -> None:
        is_polygon = shapely.area(features.geometries) > 0
        if not is_polygon.any():
            raise InputError(f"{features.layer.name} has no polygon on the image; buffer its points or lines.")
        # Only the geometries travel to the workers.
        layer = replace(features.layer, geometries=np.empty(0, object), fields={})
        self._features = replace(features, layer=layer, geometries=features.geometries[is_polygon])
        self.files = layer.files

    def find_window(self) -> Window:
        """Return the rows and columns of the parts of the polygons that lie on the raster."""
        height, width = self._features.shape
        parts = shapely.clip_by_rect(self._features.geometries, 0, 0, width, height)
        left, top, right, bottom = np.nan_to_num(shapely.total_bounds(parts))
        return select_pixel_span(top, bottom), select_pixel_span(left, right)

    def read_valid_mask(self, window: Window) -> NDArray[np.bool_]:
        return np.broadcast_to(self._features.rasterize_window(window) != 0, get_window_shape(window)).copy()


class WindowShift(PixelTransform):
    """Adds `offsets` to the rows and the columns of a window. The result must lie inside the source."""

    def __init__(self, source_shape: Shape, offsets: tuple[int, int]) -> None:
        self.source_shape = source_shape
        self._offsets = offsets

    def get_source_window(self, window: Window) -> Window:
        spans = zip(window[-2:], self._offsets, strict=True)
        return *window[:-2], *(slice(span.start + offset, span.stop + offset) for span, offset in spans)

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        return pixels


def apply_vector_mask(raster: Raster, options: InputOptions, full_shape: Shape) -> Raster:
    """Apply a `mask` of polygons. `mask_values` selects among them by their field ``class``."""
    features = read_features(options.mask, raster, full_shape)
    if ranges := options.mask_value_ranges:
        texts = features.layer.get_field_values(CLASS_FIELD)
        is_kept = np.array([text.isdecimal() and any(a <= int(text) <= b for a, b in ranges) for text in texts])
        if not (is_kept & ~shapely.is_missing(features.geometries)).any():
            raise InputError(
                f"{format_option('mask_values', options.mask_values)} matches the field {CLASS_FIELD!r} of no polygon "
                f"of {features.layer.name} on the image; list values that occur there."
            )
        features = replace(features, geometries=np.where(is_kept, features.geometries, np.array(None)))
    return _apply_polygons(raster, PolygonMask(features))


def crop_to_area(raster: Raster, options: InputOptions, full_shape: Shape) -> Raster:
    """Apply `aoi` and `bounds`. Pixel coordinates refer to an image of `full_shape`, of which `raster` is a level."""
    window = get_full_window(raster.shape[-2:])
    masks = [] if options.aoi is None else [PolygonMask(read_features(options.aoi, raster, full_shape))]
    if bounds := options.bounding_box:
        bounds_window = _find_bounds_window(raster, bounds, full_shape)
        if bounds_window and not raster.georeference.is_rotated:
            window = bounds_window
        else:
            masks.append(_create_bounds_mask(raster, bounds, is_in_degrees=not bounds_window))
    for mask in masks:
        raster = _apply_polygons(raster, mask)
        window = intersect_windows(window, mask.find_window())
    if min(get_window_shape(window)) <= 0:
        names = (format_option(name) for name in ("aoi", "bounds") if getattr(options, name) is not None)
        raise InputError(f"the area of {' and '.join(names)} holds no pixel of {raster.name}; enlarge or move it.")
    return crop_raster(raster, window)


def crop_raster(raster: Raster, window: Window) -> Raster:
    """Return the rows and columns of `window`, with the georeference and the coordinates that they have in `raster`."""
    rows, columns = window
    georeference = raster.georeference.select_grid(AxisMapping(1, rows.start), AxisMapping(1, columns.start))
    if microns := georeference.microns:
        y, x = georeference.translation or (microns[0] / 2, microns[1] / 2)
        georeference = replace(georeference, translation=(y + rows.start * microns[0], x + columns.start * microns[1]))
    coordinates = None
    if raster.coords is not None:
        indexers = dict(zip(raster.dims[-2:], window, strict=True))
        coordinates = {key: value.isel(indexers, missing_dims="ignore").copy() for key, value in raster.coords.items()}
        for coordinate in coordinates.values():
            if "GeoTransform" in coordinate.attrs and georeference.transform:
                coordinate.attrs["GeoTransform"] = " ".join(map(str, Affine(*georeference.transform).to_gdal()))
    return replace(
        raster,
        shape=(*raster.shape[:-2], *get_window_shape(window)),
        reader=TransformedReader(raster.reader, WindowShift(raster.shape, (rows.start, columns.start))),
        georeference=georeference,
        coords=coordinates,
    )


def _find_bounds_window(raster: Raster, bounds: Bounds, full_shape: Shape) -> Window | None:
    """Return the window of `bounds` in the raster's own coordinates, or None if they miss the raster."""
    west, south, east, north = bounds
    height, width = raster.shape[-2:]
    transform = raster.georeference.transform
    to_world = Affine(*transform) if transform else Affine.scale(full_shape[-1] / width, full_shape[-2] / height)
    columns, rows = transform_points(~to_world, [west, west, east, east], [south, north, south, north])
    window = tuple(select_pixel_span(axis.min(), axis.max()) for axis in (rows, columns))
    window = intersect_windows(window, get_full_window((height, width)))
    return window if min(get_window_shape(window)) > 0 else None


def _create_bounds_mask(raster: Raster, bounds: Bounds, is_in_degrees: bool) -> PolygonMask:
    """Return the mask of bounds whose edges are not parallel to the raster's."""
    option = format_option("bounds", ",".join(f"{value:.12g}" for value in bounds))
    transform = raster.georeference.transform
    height, width = raster.shape[-2:]
    x, y = transform_points(Affine(*transform or (1, 0, 0, 0, 1, 0)), [0, 0, width, width], [0, height, 0, height])
    error = InputError(
        f"{option} holds no pixel of {raster.name}, whose bounds are {x.min():.12g},{y.min():.12g},{x.max():.12g},"
        f"{y.max():.12g}; give {'them in its CRS or in degrees' if raster.georeference.crs else 'its own coordinates'}."
    )
    could_be_degrees = raster.georeference.crs and transform and (np.abs(bounds) <= (180, 90, 180, 90)).all()
    if is_in_degrees and not could_be_degrees:
        raise error
    require_vector_extra(option)
    layer = VectorLayer(option, np.array([shapely.box(*bounds)], object), {}, "EPSG:4326" if is_in_degrees else None)
    try:
        return PolygonMask(project_layer(layer, raster))
    except InputError:
        raise error from None


def _apply_polygons(raster: Raster, mask: PolygonMask) -> Raster:
    masked = apply_mask(raster, mask)
    return replace(masked, reader=_SparseReader(masked.reader, raster, mask))


class _SparseReader(ReaderAdapter):
    """Reads only the storage blocks in which a mask keeps a pixel. `inner` is the masked reader, for Dask graphs."""

    def __init__(self, inner: RasterReader, raster: Raster, mask: MaskProvider) -> None:
        super().__init__(inner)
        self._reader = raster.reader
        self._mask = mask
        self._dtype: np.dtype[Any] = raster.dtype
        plane_block_shape = self.capabilities.storage_block_shape[-2:]
        read_shape = tuple(side * ceil_divide(MIN_READ_SIDE, side) for side in plane_block_shape)
        self._blocks = ChunkGrid(raster.shape[-2:], read_shape)

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        valid = self._mask.read_valid_mask(window)
        leading_axes = (slice(None),) * (len(window) - 2)
        overlaps = list(self._blocks.find_overlapping_chunks(window[-2:]))
        touched = [overlap for overlap in overlaps if valid[*leading_axes, *overlap.in_window].any()]
        if len(touched) == len(overlaps):
            values, mask = self._reader.read_window(window, band_indices)
            return values, valid if mask is None else valid & mask
        values = np.zeros((*valid.shape, len(band_indices)), self._dtype)
        for block_index, _, destination in touched:
            block_window = *window[:-2], *intersect_windows(self._blocks[block_index], window[-2:])
            values[*leading_axes, *destination], mask = self._reader.read_window(block_window, band_indices)
            if mask is not None:
                valid[*leading_axes, *destination] &= mask
        return values, valid

    def build_blocks(self, grid: ChunkGrid, band_indices: tuple[int, ...]) -> da.Array:
        return self.inner.build_blocks(grid, band_indices)
