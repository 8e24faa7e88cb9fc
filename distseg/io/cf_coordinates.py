"""Converts between a `Georeference` and CF coordinates, as xarray, rioxarray, stackstac and GDAL write them."""

import json
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pyproj
lazy from rasterio.crs import CRS

from distseg.core.georeference import AxisMapping, Georeference, Transform
from distseg.core.windows import Shape
from distseg.io.units import MICRONS_PER_METRE, get_microns_per_unit

GRID_MAPPING = "spatial_ref"
PIXEL_INDEX_COORDINATES = ("source_row", "source_column")  # These track slices where y and x cannot.
MAX_SPACING_ERROR = 0.01  # In pixels. Coordinates that deviate further from a line are not a regular grid.
MAX_MICROSCOPY_UNIT_MICRONS = 1e3  # Coordinates in larger units are positions on the ground.
AXES_BY_STANDARD_NAME = {
    **dict.fromkeys(["projection_x_coordinate", "projection_x_angular_coordinate", "longitude", "grid_longitude"], "x"),
    **dict.fromkeys(["projection_y_coordinate", "projection_y_angular_coordinate", "latitude", "grid_latitude"], "y"),
    **dict.fromkeys(["altitude", "height", "depth", "air_pressure", "model_level_number"], "z"),
    "time": "t",
}

type Attributes = Mapping[Any, Any]


class Variable(NamedTuple):
    """A named array of an xarray object, a NetCDF file or a Zarr group."""

    dims: tuple[Any, ...]
    data: Any  # Has `shape` and `dtype`. Indexing it, or converting it to NumPy, may read a file.
    attrs: Attributes
    encoding: Attributes = frozendict()  # The attributes that xarray has already applied to `data`.

    def get_attribute(self, name: str, default: Any = None) -> Any:
        return self.attrs.get(name, self.encoding.get(name, default))


type Variables = Mapping[Hashable, Variable]


def create_coordinates(georeference: Georeference, shape: Shape) -> dict[str, tuple[Any, NDArray[Any], dict[str, Any]]]:
    """Return the dimensions, values and attributes of each coordinate that expresses `georeference`."""
    coordinates: dict[str, tuple[Any, NDArray[Any], dict[str, Any]]] = {}
    attributes = {"crs_wkt": georeference.crs, "spatial_ref": georeference.crs} if georeference.crs else {}
    if georeference.transform:
        a, b, c, d, e, f = map(float, georeference.transform)
        attributes["GeoTransform"] = " ".join(map(repr, (c, a, b, f, d, e)))
        if not georeference.is_rotated:
            coordinates["y"] = ("y",), f + e * (np.arange(shape[-2]) + 0.5), {"axis": "Y"}
            coordinates["x"] = ("x",), c + a * (np.arange(shape[-1]) + 0.5), {"axis": "X"}
    elif microns := georeference.microns:
        translation = georeference.translation or (microns[0] / 2, microns[1] / 2)
        for dim, size, step, start in zip("yx", shape[-2:], microns, translation, strict=True):
            coordinates[dim] = (dim,), start + step * np.arange(size), {"units": "micrometer"}
    if georeference.gcps:
        features = list(map(_encode_gcp, georeference.gcps))
        attributes["gcps"] = json.dumps({"type": "FeatureCollection", "features": features})
    if georeference.rpcs:
        attributes["rpcs"] = json.dumps(georeference.rpcs)
    if attributes:
        coordinates[GRID_MAPPING] = (), np.array(0), attributes
    return coordinates


def identify_axis(coordinate: Variable | None) -> str | None:
    """Return "x", "y", "z" or "t" if the attributes of a coordinate identify it as that axis (CF chapter 4)."""
    if coordinate is None:
        return None
    if (axis := str(coordinate.attrs.get("axis", "")).lower()) in ("x", "y", "z", "t"):
        return axis
    if coordinate.data.dtype.kind == "M" or " since " in str(coordinate.get_attribute("units")):
        return "t"
    if "positive" in coordinate.attrs:
        return "z"
    return _identify_geographic_axis(coordinate) or AXES_BY_STANDARD_NAME.get(coordinate.attrs.get("standard_name", ""))


def get_grid_mapping_name(variable: Variable, dims: tuple[Any, Any]) -> str:
    """Return the name of the grid mapping of `dims`. The extended form is ``"osgb: x y wgs84: lat lon"``."""
    text = str(variable.get_attribute("grid_mapping", GRID_MAPPING))
    entries = re.findall(r"(\S+):((?:\s+[^\s:]+(?!\S))*)", text)
    return next((name for name, coordinates in entries if set(dims) <= set(coordinates.split())), text)


def parse_georeference(variable: Variable, siblings: Variables, dims: tuple[Any, Any]) -> Georeference:
    """Return the georeference of `variable`, whose rows and columns are `dims`."""
    mapping_name = get_grid_mapping_name(variable, dims)
    mapping = siblings[mapping_name].attrs if mapping_name in siblings else {}
    y, x = (siblings.get(dim) for dim in dims)
    crs = _parse_crs(variable, mapping, y, x)
    corner_transform = parse_transform_attribute({**variable.attrs, **mapping})
    transform: Transform | None = None
    if "GeoTransform" in mapping:
        c, a, b, f, d, e = parse_numbers(mapping["GeoTransform"]).astype(float).tolist()
        transform = a, b, c, d, e, f
    if y and x and not Georeference(transform=transform).is_rotated:
        # Slicing an array updates its coordinates but not its attributes, so the coordinates take precedence.
        unit = _compute_unit_factor(x, mapping, crs)
        rows, columns = _get_axis_mappings(transform)
        row_corners, column_corners = _get_axis_mappings(corner_transform)
        rows = fit_axis(np.asarray(y.data), rows, unit, row_corners)
        columns = fit_axis(np.asarray(x.data), columns, unit, column_corners)
        transform = None
        if rows and columns:
            microns = get_microns_per_unit(x.attrs.get("units"))
            if not crs and microns and microns <= MAX_MICROSCOPY_UNIT_MICRONS:
                return _create_microscopy_georeference(rows, columns, microns)
            if crs or (rows.step, columns.step) != (1, 1):  # Otherwise the coordinates are pixel indices.
                transform = columns.step, 0, columns.start, 0, rows.step, rows.start
    gcps = tuple(map(_decode_gcp, (_decode_json(mapping.get("gcps")) or {}).get("features", ())))
    if gcps or transform == (1, 0, 0, 0, 1, 0):
        transform = None
    georeference = Georeference(crs, transform, gcps, _decode_json(mapping.get("rpcs")))
    if georeference.is_rectilinear or not all(name in siblings for name in PIXEL_INDEX_COORDINATES):
        return georeference
    identity = AxisMapping(1, 0)
    rows, columns = (fit_axis(np.asarray(siblings[name].data) + 0.5, identity) for name in PIXEL_INDEX_COORDINATES)
    if not (rows and columns):
        return Georeference(crs)
    return georeference if rows == columns == identity else georeference.select_grid(rows, columns)


def parse_transform_attribute(attributes: Attributes) -> Transform | None:
    """Return the ``transform`` attribute of stackstac and of old xarray releases, if there is a valid one."""
    coefficients = parse_numbers(attributes.get("transform"))
    if len(coefficients) not in (6, 9):
        return None
    a, b, c, d, e, f = coefficients[:6].astype(float).tolist()
    return a, b, c, d, e, f


def parse_numbers(value: Any) -> NDArray[Any]:
    """Return an attribute as a one-dimensional numeric array, which is empty if the attribute is not numeric."""
    try:
        if isinstance(value, str):
            return np.array(value.strip("{}[]()").replace(",", " ").split(), float)
        numbers = np.ravel(list(value) if hasattr(value, "determinant") else value)
    except ValueError:
        return np.empty(0)
    return numbers if numbers.dtype.kind in "iuf" else np.empty(0)


def _identify_geographic_axis(coordinate: Variable) -> str | None:
    units = re.fullmatch(r"degrees?_?(north|east|n|e)", str(coordinate.attrs.get("units")).lower())
    if units:
        return "y" if units[1].startswith("n") else "x"
    return {"latitude": "y", "longitude": "x"}.get(coordinate.attrs.get("standard_name", ""))


def _parse_crs(variable: Variable, mapping: Attributes, y: Variable | None, x: Variable | None) -> str | None:
    """Return the WKT of the first of the conventions that `variable` follows."""
    if wkt := mapping.get("crs_wkt") or mapping.get("spatial_ref") or variable.attrs.get("_CRS", {}).get("wkt"):
        return str(wkt)
    if "grid_mapping_name" in mapping:
        # CF gives the false origin in the unit of the coordinates, and pyproj expects metres.
        metres = ((x and get_microns_per_unit(x.attrs.get("units"))) or MICRONS_PER_METRE) / MICRONS_PER_METRE
        false_origin = {key: mapping[key] * metres for key in ("false_easting", "false_northing") if key in mapping}
        try:
            return str(pyproj.CRS.from_cf({**mapping, **false_origin}).to_wkt())
        except pyproj.exceptions.CRSError, KeyError:
            return None
    text = str(variable.attrs.get("crs") or variable.attrs.get("proj:code"))
    # The attribute may hold anything, and GDAL would fetch a URL or open a file.
    if not re.match(r"(?i)epsg:\d+$|\+\w+=|[a-z]+\[", text):
        is_geographic = y and x and (_identify_geographic_axis(y), _identify_geographic_axis(x)) == ("y", "x")
        if not is_geographic:
            return None
        text = "EPSG:4326"
    try:
        return str(CRS.from_string(text).to_wkt())
    except ValueError:
        return None


def _compute_unit_factor(coordinate: Variable, mapping: Attributes, crs: str | None) -> float:
    """Return the factor that converts `coordinate` to the unit of `crs`."""
    units = coordinate.attrs.get("units")
    if str(units).startswith("rad") and "perspective_point_height" in mapping:
        return float(mapping["perspective_point_height"])  # PROJ scales a geostationary scan angle by the height.
    microns = get_microns_per_unit(units)
    if not (crs and microns) or microns == MICRONS_PER_METRE or not (projection := CRS.from_wkt(crs)).is_projected:
        return 1.0
    factor = microns / MICRONS_PER_METRE / float(projection.linear_units_factor[1])
    return 1.0 if abs(factor - 1) < 1e-5 else factor  # "feet" also names the US survey foot.


def _get_axis_mappings(transform: Transform | None) -> tuple[AxisMapping | None, AxisMapping | None]:
    if transform is None:
        return None, None
    return AxisMapping(transform[4], transform[5]), AxisMapping(transform[0], transform[2])


def fit_axis(
    coordinates: NDArray[Any], declared: AxisMapping | None, unit: float = 1.0, corners: AxisMapping | None = None
) -> AxisMapping | None:
    """Return the mapping of evenly spaced pixel centres, preferring the `declared` one, which has no rounding error.

    Coordinates that lie on the pixel edges of `corners` are the corners of their pixels, as in stackstac.
    """
    if coordinates.dtype.kind not in "iuf" or coordinates.ndim != 1:
        return None
    rounding_error = 2 * unit * float(np.spacing(np.abs(coordinates).max()))
    centres = coordinates.astype(np.float64) * unit
    indices = np.arange(len(centres))
    if corners and corners.step:
        edges = (centres - corners.start) / corners.step
        if np.abs(edges - np.rint(edges[0]) - indices).max() <= MAX_SPACING_ERROR:
            return AxisMapping(corners.step, corners.start + corners.step * round(float(edges[0])))
    steps = [declared.step] if declared else []
    if len(centres) > 1:
        steps.append(float(centres[-1] - centres[0]) / (len(centres) - 1))
    candidates = [declared, corners, *(AxisMapping(step, float(centres[0]) - step / 2) for step in steps)]
    for step, start in filter(None, candidates):
        error = np.abs(start + step * (indices + 0.5) - centres).max()
        if step and error <= max(MAX_SPACING_ERROR * abs(step), rounding_error):
            return AxisMapping(step, start)
    return None


def _create_microscopy_georeference(rows: AxisMapping, columns: AxisMapping, microns: float) -> Georeference:
    y, x = ((axis.start + axis.step / 2) * microns for axis in (rows, columns))
    is_translated = any(abs(axis.start) > MAX_SPACING_ERROR * abs(axis.step) for axis in (rows, columns))
    return Georeference(
        microns=(abs(rows.step) * microns, abs(columns.step) * microns), translation=(y, x) if is_translated else None
    )


def _decode_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _encode_gcp(gcp: tuple[float, ...]) -> dict[str, Any]:
    properties = {"id": "", "info": "", "row": gcp[0], "col": gcp[1]}
    return {"type": "Feature", "properties": properties, "geometry": {"type": "Point", "coordinates": gcp[2:]}}


def _decode_gcp(feature: Mapping[str, Any]) -> tuple[float, ...]:
    x, y, z = [*feature["geometry"]["coordinates"], 0][:3]
    return feature["properties"]["row"], feature["properties"]["col"], x, y, z or 0
