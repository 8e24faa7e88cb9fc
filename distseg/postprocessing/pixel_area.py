"""The area that each pixel covers on the ground or on a slide, or the volume of a voxel."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
lazy import pyproj

from distseg.core.georeference import Georeference, Transform
from distseg.core.raster import Raster
from distseg.core.windows import Shape

NODE_COUNT = 257  # Areas are computed at this many pixels along each side, and interpolated between them.
# The nominal area of a projection is used, as a GIS uses it, if it is within this fraction of the true area everywhere.
MAX_NOMINAL_AREA_ERROR = 0.01
GAUSS_OFFSETS = np.array([-0.5, 0.5]) / math.sqrt(3)  # Two-point Gauss quadrature along the diagonal of a pixel.
DIFFERENCE_STEP = 0.01  # pixels

type FloatArray = NDArray[np.float64]


class AreaNodes(NamedTuple):
    rows: FloatArray
    columns: FloatArray
    multiples: FloatArray  # (row, column): areas in units of `PixelAreas.area_quantum`.


@dataclass(frozen=True, eq=False)
class PixelAreas:
    unit: str  # "m2" or "mm2", or for volumes "mm3"
    area_quantum: float  # Every pixel's area is an integer multiple of this. It is NaN if the areas are unknown.
    nodes: AreaNodes | None = None

    @classmethod
    def from_raster(cls, raster: Raster) -> Self:
        """Return the volumes of the voxels if `raster` has a z axis, or else the areas of its pixels."""
        georeference = raster.georeference
        if "z" not in raster.stack_axes:
            return cls.from_georeference(georeference, raster.shape)
        return cls("mm3", math.prod(georeference.microns or [math.nan]) * (georeference.z_microns or math.nan) / 1e9)

    @classmethod
    def from_georeference(cls, georeference: Georeference, shape: Shape) -> Self:
        """Return the areas of the pixels within a plane."""
        if not (georeference.crs and georeference.transform):
            return cls("mm2", math.prod(georeference.microns) / 1e6) if georeference.microns else cls("m2", math.nan)
        crs = pyproj.CRS(georeference.crs)
        a, b, _, d, e, _ = georeference.transform
        metres_per_unit = crs.axis_info[0].unit_conversion_factor if crs.axis_info else math.nan
        nominal_area = abs(a * e - b * d) * metres_per_unit**2
        if not (crs.is_geographic or crs.is_projected):
            return cls("m2", nominal_area)
        rows, columns = (np.unique(np.linspace(0, size - 1, NODE_COUNT).round()) for size in shape[-2:])
        if crs.is_geographic and not d:
            columns = columns[:1]  # The area depends only on the latitude.
        areas = _compute_ellipsoid_areas(crs, georeference.transform, rows, columns)
        finite_areas = areas[np.isfinite(areas)]
        if crs.is_projected and (np.abs(finite_areas / nominal_area - 1) <= MAX_NOMINAL_AREA_ERROR).all():
            return cls("m2", nominal_area)
        # Integers whose total is below 2**53 add up exactly in float64, in any order.
        quantum = finite_areas.max(initial=0) / 2 ** min(30, 53 - math.prod(shape).bit_length()) or math.nan
        return cls("m2", quantum, AreaNodes(rows, columns, np.where(np.isfinite(areas), areas / quantum, np.nan)))

    @property
    def is_uniform(self) -> bool:
        return self.nodes is None

    def compute_multiples(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> FloatArray:
        """Return the (row, column) areas of a grid of pixels, in units of `area_quantum`."""
        if self.nodes is None:
            return np.ones((len(rows), len(columns)))
        at_rows = _interpolate_rows(self.nodes.rows, self.nodes.multiples, rows)
        if len(self.nodes.columns) == 1:
            return np.rint(at_rows).repeat(len(columns), axis=1)
        return np.rint(_interpolate_rows(self.nodes.columns, at_rows.T, columns).T)


def get_quantity_name(unit: str) -> str:
    return "volume" if unit == "mm3" else "area"


def _interpolate_rows(node_positions: FloatArray, values: FloatArray, positions: NDArray[np.intp]) -> FloatArray:
    fractional_indices = np.interp(positions, node_positions, np.arange(len(node_positions)))
    lower = np.floor(fractional_indices).astype(int)
    upper = np.ceil(fractional_indices).astype(int)
    interpolated: FloatArray = values[lower] + (values[upper] - values[lower]) * (fractional_indices - lower)[:, None]
    return interpolated


def _compute_ellipsoid_areas(
    crs: pyproj.CRS, transform: Transform, rows: FloatArray, columns: FloatArray
) -> FloatArray:
    """Return the areas of a grid of pixels in m². Geocentric coordinates have no seam at a pole or the date line."""
    a, b, c, d, e, f = transform
    geodetic_crs = crs.geodetic_crs
    assert geodetic_crs and geodetic_crs.ellipsoid
    transformer = pyproj.Transformer.from_crs(crs, geodetic_crs, always_xy=True) if crs.is_projected else None
    semi_major = geodetic_crs.ellipsoid.semi_major_metre
    squared_axis_ratio = geodetic_crs.ellipsoid.semi_minor_metre**2 / semi_major**2

    def convert_to_geocentric(row: FloatArray, column: FloatArray) -> FloatArray:
        x = a * column + b * row + c
        y = d * column + e * row + f
        angles = np.array(transformer.transform(x, y) if transformer else (x, y))
        longitude, latitude = angles * geodetic_crs.axis_info[0].unit_conversion_factor
        sine = np.sin(latitude)
        cosine = np.cos(latitude)
        normal_radius: FloatArray = semi_major / np.sqrt(cosine**2 + squared_axis_ratio * sine**2)
        direction = np.stack([cosine * np.cos(longitude), cosine * np.sin(longitude), squared_axis_ratio * sine], -1)
        return np.asarray(normal_radius[..., None] * direction)

    def compute_jacobian(row: FloatArray, column: FloatArray) -> FloatArray:
        step = DIFFERENCE_STEP
        down = convert_to_geocentric(row + step, column) - convert_to_geocentric(row - step, column)
        across = convert_to_geocentric(row, column + step) - convert_to_geocentric(row, column - step)
        return np.linalg.norm(np.cross(down, across), axis=-1) / (2 * step) ** 2

    with np.errstate(invalid="ignore"):  # Pixels beyond the globe's disc give NaN.
        row, column = np.meshgrid(rows + 0.5, columns + 0.5, indexing="ij")
        areas: FloatArray = np.mean(
            [compute_jacobian(row + offset, column + offset) for offset in GAUSS_OFFSETS], axis=0
        )
    return areas
