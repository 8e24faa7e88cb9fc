"""The positions of georeferenced grids on each other, and the grid that holds several scenes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import pyproj
lazy from affine import Affine

from distseg.core.errors import InputError, format_option
from distseg.core.georeference import Georeference, get_coefficients
from distseg.core.raster import Raster
from distseg.core.windows import Shape, Window, get_full_window, get_window_shape, intersect_windows
from distseg.io.readers.resampling import EDGE_TOLERANCE, has_same_crs

OUTLINE_POINT_COUNT = 65  # Along each axis of a grid whose outline is projected.
FOOTPRINT_MARGIN = 2  # In pixels. A projected outline is known only at sampled points.


def find_footprint(source: Raster, target: Raster) -> Window | None:
    """Return a window of `target` that holds every pixel that `source` covers, or None if there is none."""
    if not (source.georeference.transform and target.georeference.transform):
        return get_full_window(target.shape)
    columns, rows = _project_points(source, target.georeference)
    if not len(rows):
        return None
    margin = 0 if has_same_crs(source.georeference, target.georeference) else FOOTPRINT_MARGIN
    plane = (select_pixel_span(axis.min() - margin, axis.max() + margin) for axis in (rows, columns))
    full_window = get_full_window(target.shape)
    window = intersect_windows((*full_window[:-2], *plane), full_window)
    return window if min(get_window_shape(window)) > 0 else None


def transform_points(matrix: Affine, x: ArrayLike, y: ArrayLike) -> NDArray[np.float64]:
    """Return the (2, point) images of points under `matrix`."""
    points = np.array([x, y], np.float64)
    return np.asarray(np.array([[matrix.a, matrix.b], [matrix.d, matrix.e]]) @ points + [[matrix.c], [matrix.f]])


def select_pixel_span(lower: float, upper: float) -> slice:
    """Return the pixels whose centres lie from `lower` to below `upper`, which are coordinates of pixel edges."""
    return slice(math.ceil(lower - 0.5 - EDGE_TOLERANCE), math.ceil(upper - 0.5 - EDGE_TOLERANCE))


def create_common_grid(
    scenes: Sequence[Raster], crs: str | None, resolution: float | None
) -> tuple[Shape, Georeference]:
    """Return the (y, x) shape and the georeference of the smallest grid that holds `scenes`.

    In the first scene's CRS the pixel edges pass through its corner. In another they are multiples of the pixel size.
    """
    first = scenes[0].georeference
    assert first.transform
    transform = Affine(*first.transform)
    lattice = Georeference(_parse_crs(crs) if crs else first.crs, first.transform)
    if not has_same_crs(lattice, first):
        size = resolution or _estimate_pixel_size(scenes[0], lattice.crs)
        lattice = replace(lattice, transform=get_coefficients(Affine.scale(size, -size)))
    elif resolution:
        width = math.hypot(transform.a, transform.d)
        height = math.hypot(transform.b, transform.e)
        scaled = transform @ Affine.scale(resolution / width, resolution / height)
        exact_terms = (math.copysign(resolution, scaled.a), 0.0, scaled.c, 0.0, math.copysign(resolution, scaled.e))
        lattice = Georeference(first.crs, get_coefficients(scaled) if first.is_rotated else (*exact_terms, scaled.f))
    else:
        lattice = Georeference(first.crs, first.transform)
    spans = []
    for scene in scenes:
        columns, rows = _project_points(scene, lattice)
        if len(rows) < OUTLINE_POINT_COUNT:
            raise InputError(f"{scene.name} lies outside the area of the output's CRS; set {format_option('crs')}.")
        spans.append([select_pixel_span(axis.min(), axis.max()) for axis in (rows, columns)])
    top, left = (min(span.start for span in axis) for axis in zip(*spans, strict=True))
    bottom, right = (max(span.stop for span in axis) for axis in zip(*spans, strict=True))
    if bottom <= top or right <= left:
        raise InputError(
            f"{format_option('resolution', resolution)} exceeds the size of {scenes[0].name}; give the pixel size in "
            "the units of the output's CRS."
        )
    assert lattice.transform
    origin = Affine(*lattice.transform) @ Affine.translation(left, top)
    return (bottom - top, right - left), replace(lattice, transform=get_coefficients(origin))


def _parse_crs(text: str) -> str:
    try:
        return pyproj.CRS.from_user_input(text).to_wkt()
    except pyproj.exceptions.CRSError:
        raise InputError(f"{format_option('crs', text)} is not a CRS; use a code such as EPSG:32633, or WKT.") from None


def _project_points(source: Raster, target: Georeference) -> NDArray[np.float64]:
    """Return the (2, point) columns and rows in `target` of points that span `source`, without undefined ones."""
    assert source.georeference.transform and target.transform
    height, width = source.shape[-2:]
    columns, rows = np.meshgrid(*(np.linspace(0, size, OUTLINE_POINT_COUNT) for size in (width, height)))
    x, y = transform_points(Affine(*source.georeference.transform), columns.ravel(), rows.ravel())
    if not has_same_crs(source.georeference, target):
        x, y = pyproj.Transformer.from_crs(source.georeference.crs, target.crs, always_xy=True).transform(x, y)
    is_defined = np.isfinite(x) & np.isfinite(y)
    return transform_points(~Affine(*target.transform), x[is_defined], y[is_defined])


def _estimate_pixel_size(scene: Raster, crs: str | None) -> float:
    """Return the side in `crs` of the scene's pixels: their own if the units agree, or else that of an equal area."""
    assert scene.georeference.transform
    transform = Affine(*scene.georeference.transform)
    source_crs = pyproj.CRS(scene.georeference.crs)
    if source_crs.axis_info[0].unit_name == pyproj.CRS(crs).axis_info[0].unit_name:
        return math.sqrt(abs(transform.determinant))
    height, width = scene.shape[-2:]
    corners = transform_points(transform, width / 2 + np.array([0, 1, 0]), height / 2 + np.array([0, 0, 1]))
    x, y = pyproj.Transformer.from_crs(source_crs, crs, always_xy=True).transform(*corners)
    area = abs((x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0]))
    if not 0 < area < math.inf:
        raise InputError(f"{scene.name} lies outside the area of the output's CRS; set {format_option('crs')}.")
    return float(f"{math.sqrt(area):.3g}")
