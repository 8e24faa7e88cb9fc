"""Reads a raster on the grid of another, by nearest neighbour."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyproj
lazy from affine import Affine
lazy from rasterio.crs import CRS
lazy from rasterio.warp import transform_bounds

from distseg.core.errors import InputError
from distseg.core.georeference import AxisMapping, Georeference
from distseg.core.raster import PixelData, Raster, RasterReader
from distseg.core.windows import Shape, Window, ceil_divide, get_window_shape
from distseg.io.readers.adapters import PixelTransform, TransformedReader

EDGE_TOLERANCE = 1e-6  # In pixels. A centre on an edge goes right and down, however it was rounded.
MAX_ALIGNED_OFFSET = 0.4  # In pixels. Grids of one shape that differ by less have the same nearest neighbours.
WARP_MARGIN = 2  # In source pixels. Bounds are transformed only at sampled points.
WARP_NODE_SPACING = 16  # In target pixels.


@dataclass(frozen=True)
class GridMapping:
    """Maps the pixel edges of a target grid to those of a source grid with parallel axes."""

    rows: AxisMapping
    columns: AxisMapping

    def compute_edge_offset(self, target_shape: Shape, source_shape: Shape) -> float:
        """Return the largest distance between corresponding edges of the two grids, in the coarser one's pixels."""
        offsets = []
        for (step, start), target_size, source_size in zip(
            (self.rows, self.columns), target_shape[-2:], source_shape[-2:], strict=True
        ):
            lower, upper = sorted([start, start + step * target_size])
            offsets.append(max(abs(lower), abs(upper - source_size)) / max(1, abs(step)))
        return max(offsets)


def has_same_crs(first: Georeference, second: Georeference) -> bool:
    """Return whether the coordinate systems are equivalent. A missing one matches any."""
    if first.crs == second.crs or not (first.crs and second.crs):
        return True
    return bool(CRS.from_user_input(first.crs) == CRS.from_user_input(second.crs))


def compute_grid_mapping(target: Raster, source: Raster) -> GridMapping | None:
    """Return the mapping between two rasters that have transforms, or None if their axes are not parallel."""
    assert source.georeference.transform and target.georeference.transform
    if not has_same_crs(source.georeference, target.georeference):
        return None
    matrix = ~Affine(*source.georeference.transform) @ Affine(*target.georeference.transform)
    if max(abs(matrix.b), abs(matrix.d)) * max(target.shape) > 0.5:
        return None
    return GridMapping(AxisMapping(matrix.e, matrix.f), AxisMapping(matrix.a, matrix.c))


def infer_level_mapping(target_shape: Shape, source_shape: Shape) -> GridMapping | None:
    """Return the mapping between two levels of one pyramid, or None if no common scale gives the two shapes."""
    coarse_shape, fine_shape = sorted([target_shape[-2:], source_shape[-2:]], key=math.prod)
    sizes = list(zip(coarse_shape, fine_shape, strict=True))
    if max((coarse - 1) / fine for coarse, fine in sizes) > min((coarse + 1) / fine for coarse, fine in sizes):
        return None
    # A pyramid rounds the sizes of its levels, so the ratio of two sizes only approximates an integer factor.
    factor = round(max(fine_shape) / max(coarse_shape))
    is_integer = all(abs(fine / factor - coarse) < 1 for coarse, fine in sizes)
    factors = [factor if is_integer else fine / coarse for coarse, fine in sizes]
    steps = factors if fine_shape == source_shape[-2:] else [1 / factor for factor in factors]
    return GridMapping(*(AxisMapping(step, 0) for step in steps))


def resample_reader(target: Raster, source: Raster, mapping: GridMapping, extend_edges: bool = False) -> RasterReader:
    """Return a reader of `source` on the grid of `target`. Pixels outside it are invalid, unless `extend_edges`."""
    is_aligned = (
        source.shape[-2:] == target.shape[-2:]
        and min(mapping.rows.step, mapping.columns.step) > 0
        and mapping.compute_edge_offset(target.shape, source.shape) < MAX_ALIGNED_OFFSET
    )
    return (
        source.reader
        if is_aligned
        else TransformedReader(source.reader, _Resampling(source.shape, mapping, extend_edges))
    )


def warp_reader(target: Raster, source: Raster) -> RasterReader:
    """Return a reader of `source` on the grid of `target`, which is rotated against it or has another CRS."""
    return TransformedReader(source.reader, _Warping(source.shape, source.georeference, target.georeference))


def repeat_planes(target: Raster, source: Raster, reader: RasterReader) -> RasterReader:
    """Repeat the planes of `reader`, which has `source` on the grid of `target`, along the axes that it lacks."""
    if not source.stack_lengths.items() <= target.stack_lengths.items():
        raise InputError(
            f"{source.name} has {format_planes(source)}, but {target.name} has {format_planes(target)}; "
            "give both the same planes, or give the first a single plane."
        )
    if source.stack_axes == target.stack_axes:
        return reader
    is_shared = (*(axis in source.stack_axes for axis in target.stack_axes), True, True)
    return TransformedReader(reader, _Repetition(target.shape, is_shared))


def format_planes(raster: Raster) -> str:
    lengths = (f"{length:,} planes along {axis}" for axis, length in raster.stack_lengths.items())
    return " and ".join(lengths) or "one plane"


class _Repetition(PixelTransform):
    def __init__(self, shape: Shape, is_shared: tuple[bool, ...]) -> None:
        self.source_shape = tuple(compress(shape, is_shared))
        self._is_shared = is_shared

    def get_source_window(self, window: Window) -> Window:
        return tuple(compress(window, self._is_shared))

    def get_source_chunk_shape(self, chunk_shape: Shape) -> Shape:
        return tuple(compress(chunk_shape, self._is_shared))

    def get_storage_block_shape(self, source_block_shape: Shape) -> Shape:
        sizes = iter(source_block_shape)
        return tuple(next(sizes) if is_shared else 1 for is_shared in self._is_shared)

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        values, mask = pixels
        shape = get_window_shape(window)
        index = tuple(slice(None) if is_shared else None for is_shared in self._is_shared)
        values = np.broadcast_to(values[index], (*shape, values.shape[-1]))
        return values, None if mask is None else np.broadcast_to(mask[index], shape)


class _Resampling(PixelTransform):
    source_shape: Shape

    def __init__(self, source_shape: Shape, mapping: GridMapping, extend_edges: bool) -> None:
        self.source_shape = source_shape
        self._axes = mapping.rows, mapping.columns
        self._extend_edges = extend_edges

    def get_source_window(self, window: Window) -> Window:
        indices, _ = self._find_nearest_indices(window)
        return *window[:-2], *(slice(int(axis.min()), int(axis.max()) + 1) for axis in indices)

    def get_storage_block_shape(self, source_block_shape: Shape) -> Shape:
        plane = zip(source_block_shape[-2:], self._axes, strict=True)
        return *source_block_shape[:-2], *(max(1, round(size / abs(axis.step))) for size, axis in plane)

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        (rows, columns), is_inside = self._find_nearest_indices(window)
        row_axis = len(window) - 2

        def resample_array(array: NDArray[Any]) -> NDArray[Any]:
            return array.take(columns - columns.min(), axis=row_axis + 1).take(rows - rows.min(), axis=row_axis)

        values, mask = pixels
        mask = None if mask is None else resample_array(mask)
        if not (self._extend_edges or all(axis.all() for axis in is_inside)):
            inside = np.broadcast_to(np.outer(*is_inside), get_window_shape(window))
            mask = inside if mask is None else mask & inside
        return resample_array(values), mask

    def _find_nearest_indices(self, window: Window) -> tuple[list[NDArray[np.intp]], list[NDArray[np.bool_]]]:
        """Return the source rows and columns of a window, clipped to the source, and whether each lies inside it."""
        indices = []
        is_inside = []
        for span, (step, start), size in zip(window[-2:], self._axes, self.source_shape[-2:], strict=True):
            nearest = np.floor(start + (np.arange(span.start, span.stop) + 0.5) * step + EDGE_TOLERANCE).astype(np.intp)
            indices.append(nearest.clip(0, size - 1))
            is_inside.append(indices[-1] == nearest)
        return indices, is_inside


class _Warping(PixelTransform):
    source_shape: Shape

    def __init__(self, source_shape: Shape, source: Georeference, target: Georeference) -> None:
        assert source.transform and target.transform
        self.source_shape = source_shape
        self._source_transform = Affine(*source.transform)
        self._target_transform = Affine(*target.transform)
        # PROJ needs a CRS even for an affine mapping, and any one serves if it is that of both grids.
        self._source_crs = source.crs or target.crs or "EPSG:3857"
        self._target_crs = target.crs or self._source_crs

    def get_source_window(self, window: Window) -> Window:
        *leading, rows, columns = window
        bounds = _transform_box(self._target_transform, columns.start, rows.start, columns.stop, rows.stop)
        bounds = transform_bounds(self._target_crs, self._source_crs, *bounds)
        if not np.isfinite(bounds).all():
            return *leading, slice(0, 1), slice(0, 1)
        left, top, right, bottom = _transform_box(~self._source_transform, *bounds)
        if bounds[0] > bounds[2]:  # The window crosses the antimeridian.
            left = 0
            right = self.source_shape[-1]
        spans = []
        for lower, upper, size in zip((top, left), (bottom, right), self.source_shape[-2:], strict=True):
            start = min(max(0, math.floor(lower) - WARP_MARGIN), size - 1)
            spans.append(slice(start, max(start + 1, min(size, math.ceil(upper) + WARP_MARGIN))))
        return *leading, *spans

    def get_storage_block_shape(self, source_block_shape: Shape) -> Shape:
        return *source_block_shape[:-2], 256, 256

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        values, mask = pixels
        source_window = self.get_source_window(window)
        *leading_shape, height, width = get_window_shape(source_window)
        columns, rows = self._find_nearest_pixels(window[-2:])
        rows -= source_window[-2].start
        columns -= source_window[-1].start
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        flat_indices = np.where(is_inside, rows * width + columns, 0).astype(np.intp)
        valid = np.broadcast_to(is_inside, get_window_shape(window))
        valid = valid if mask is None else valid & mask.reshape(*leading_shape, -1).take(flat_indices, axis=-1)
        return values.reshape(*leading_shape, height * width, -1).take(flat_indices, axis=-2), valid

    def _find_nearest_pixels(self, window: Window) -> NDArray[np.float64]:
        """Return the (2, y, x) source columns and rows of a window's pixels, or -1 where they are undefined.

        Positions are interpolated between projected nodes. One that lies nearer to a pixel edge than the interpolation
        can err is projected itself, so the result does not depend on the window.
        """
        rows, columns = window
        height, width = get_window_shape(window)
        row_nodes, column_nodes = (
            span.start + WARP_NODE_SPACING * np.arange(ceil_divide(span.stop - span.start, WARP_NODE_SPACING) + 2)
            for span in window
        )
        with np.errstate(invalid="ignore"):
            nodes = self._project_centres(*np.meshgrid(column_nodes, row_nodes))
            # For a smooth mapping the error is an eighth of this sum. At a discontinuity the sum exceeds a pixel.
            max_error = EDGE_TOLERANCE + sum(np.abs(np.diff(nodes, 2, axis)).max() for axis in (1, 2))
            fractions = np.arange(WARP_NODE_SPACING) / WARP_NODE_SPACING
            node_rows = nodes[..., :-1, None] + np.diff(nodes, axis=2)[..., None] * fractions
            node_rows = node_rows.reshape(2, len(row_nodes), -1)[..., :width]
            positions = np.diff(node_rows, axis=1)[:, :, None] * fractions[:, None]
            positions += node_rows[:, :-1, None]
            positions = positions.reshape(2, -1, width)[:, :height]
            nearest: NDArray[np.float64] = np.floor(positions)
            positions -= nearest
            is_certain = (positions > max_error) & (positions < 1 - max_error)
            y, x = np.nonzero(~(is_certain[0] & is_certain[1]))
            exact = np.floor(self._project_centres(x + columns.start, y + rows.start))
        nearest[:, y, x] = np.where(np.isfinite(exact), exact, -1)
        return nearest

    def _project_centres(self, columns: NDArray[Any], rows: NDArray[Any]) -> NDArray[np.float64]:
        """Return the source columns and rows, as pixel edges count them, of the centres of target pixels."""
        centres: Any = columns + 0.5, rows + 0.5
        projected = _create_transformer(self._target_crs, self._source_crs).transform(*self._target_transform @ centres)
        coordinates: NDArray[np.float64] = np.array(~self._source_transform @ projected)
        return coordinates + EDGE_TOLERANCE


@lru_cache(16)
def _create_transformer(source_crs: str, target_crs: str) -> Any:
    return pyproj.Transformer.from_crs(source_crs, target_crs, always_xy=True)


def _transform_box(matrix: Affine, left: float, top: float, right: float, bottom: float) -> tuple[float, ...]:
    """Return the smallest and then the largest x and y of a transformed rectangle."""
    x, y = zip(*(matrix @ (column, row) for column in (left, right) for row in (top, bottom)), strict=True)
    return min(x), min(y), max(x), max(y)
