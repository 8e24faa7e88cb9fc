"""Describes the variables of xarray objects, NetCDF files and Zarr groups by their CF attributes."""

import base64
import math
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.bands import (
    detect_auxiliary_bands,
    normalize_band_name,
    normalize_common_name,
    split_band_list,
    split_words,
)
from distseg.core.options import InputOptions
from distseg.core.raster import PixelData, Raster, RasterReader
from distseg.core.windows import Window
from distseg.io.cf_coordinates import Variable, Variables, identify_axis, parse_georeference, parse_numbers
from distseg.io.readers.adapters import PixelTransform, TransformedReader
from distseg.io.readers.arrays import describe_array
from distseg.io.readers.axes import Axes, find_axes, normalize_axis_name
from distseg.io.readers.base import Layer
from distseg.io.stack_coordinates import parse_stack_coordinates, parse_world_matrix

COMMON_NAME = "common_name"  # The coordinate that holds the common name of each band.
VALID = "valid"  # The name of a boolean array that marks the valid pixels of the images beside it.
COORDINATE_NAMES = {VALID, "y", "x", "yc", "xc", "lat", "lon", "latitude", "longitude", "northing", "easting"}
GRID_STANDARD_NAMES = ("latitude", "longitude", "cell_area", "projection_x_coordinate", "projection_y_coordinate")
GRID_REFERENCE_ATTRIBUTES = ("coordinates", "cell_measures", "bounds", "climatology", "grid_mapping")
NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata")


def select_image_variables(variables: Variables, options: InputOptions) -> dict[Hashable, InputOptions]:
    """Return the names of the variables that are images, each with the options that apply to it."""
    grid_names = _list_referenced_names(variables, GRID_REFERENCE_ATTRIBUTES)
    requested = set(map(normalize_band_name, [] if options.bands is None else split_band_list(options.bands)))
    axes_by_name = {
        name: {*map(normalize_axis_name, variable.dims), *(identify_axis(variables.get(dim)) for dim in variable.dims)}
        for name, variable in variables.items()
        if _is_image(name, variable) and (name not in grid_names or normalize_band_name(str(name)) in requested)
    }
    if requested and requested <= {normalize_band_name(str(name)) for name in axes_by_name}:
        axes_by_name = {
            name: axes for name, axes in axes_by_name.items() if normalize_band_name(str(name)) in requested
        }
    # A variable that lacks an axis of the others is constant along it.
    all_axes = set().union(*axes_by_name.values())
    selection = options.axis_indices.items()
    return {
        name: replace(
            options, select={key: index for key, index in selection if normalize_axis_name(key) not in all_axes - axes}
        )
        for name, axes in axes_by_name.items()
    }


def name_variable_layers(layers: dict[Any, Layer], variables: Variables) -> tuple[Layer, ...]:
    """Name each single band after its variable, and leave flags and ancillary data out of the default bands."""
    ancillary_names = _list_referenced_names(variables, ["ancillary_variables"])
    named_layers = []
    for name, layer in layers.items():
        if name in ancillary_names or "flag_meanings" in variables[name].attrs:
            layer = replace(layer, auxiliary_band_indices=frozenset(layer.raster.band_indices))
        named_layers.append(layer.name_single_band(str(name)))
    return mark_auxiliary_layers(named_layers)


def mark_auxiliary_layers(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Leave the bands whose names mark them as quality, angle or preview layers out of the default bands."""
    if len(layers) == 1:
        return tuple(layers)
    flags = iter(detect_auxiliary_bands([band.name or "" for layer in layers for band in layer.raster.bands]))
    indices = [{band.index for band in layer.raster.bands if next(flags)} for layer in layers]
    return tuple(
        replace(layer, auxiliary_band_indices=layer.auxiliary_band_indices | layer_indices)
        for layer, layer_indices in zip(layers, indices, strict=True)
    )


def find_variable_axes(name: str, variable: Variable, siblings: Variables, options: InputOptions) -> Axes:
    roles = [identify_axis(siblings.get(dim)) for dim in variable.dims]
    return find_axes(name, variable.dims, variable.data.shape, options, roles)


def describe_variable(name: str, variable: Variable, siblings: Variables, axes: Axes, reader: RasterReader) -> Raster:
    """Return the raster of `variable`, whose coordinates and grid mapping are among `siblings`."""
    band_count = 1 if axes.band is None else variable.data.shape[axes.band]
    coordinate = siblings.get("band" if axes.band is None else variable.dims[axes.band])
    labels = np.ravel(coordinate.data).tolist() if coordinate else []
    names = labels if axes.band is not None and labels and isinstance(labels[0], str) else None
    names = names or _select_band_values(variable.attrs.get("long_name"), labels, band_count)
    georeference = parse_georeference(variable, siblings, (variable.dims[axes.y], variable.dims[axes.x]))
    stack_coordinates = {role: siblings.get(variable.dims[axis]) for role, axis in axes.stack.items()}
    georeference = parse_stack_coordinates(georeference, stack_coordinates.get("t"), stack_coordinates.get("z"))
    plane_coordinates = (siblings.get(variable.dims[axis]) for axis in (axes.y, axes.x))
    georeference = parse_world_matrix(georeference, siblings, stack_coordinates.get("z"), *plane_coordinates)
    raster = describe_array(name, variable.data, axes, reader, names or (), georeference)

    dtype = _get_unsigned_dtype(variable.attrs, variable.data.dtype)
    if dtype != variable.data.dtype:
        reader = TransformedReader(reader, _Cast(dtype))
    scales = _get_band_numbers(variable, siblings, labels, band_count, "scale")
    offsets = _get_band_numbers(variable, siblings, labels, band_count, "offset")
    nodata_values = [
        value
        for key in NODATA_ATTRIBUTES
        for value in _parse_stored_values(variable.attrs.get(key), dtype, dtype != variable.data.dtype).tolist()
    ]
    nodata, *missing_values = sorted(dict.fromkeys(nodata_values), key=math.isnan) or [None]
    valid_range = _get_valid_range(variable, dtype)
    bands = [
        replace(band, dtype=dtype, nodata=nodata, missing_values=tuple(missing_values), valid_range=valid_range)
        for band in raster.bands
    ]
    if (common_names := siblings.get(COMMON_NAME)) and math.prod(common_names.data.shape) == band_count:
        texts = np.ravel(common_names.data).tolist()
        bands = [replace(band, common_name=normalize_common_name(str(texts[band.index]))) for band in bands]
    return replace(
        raster,
        bands=tuple(replace(band, scale=scales[band.index], offset=offsets[band.index]) for band in bands),
        reader=reader,
        # xarray has replaced these values with NaN.
        is_masked=any(variable.encoding.get(key) is not None for key in NODATA_ATTRIBUTES),
    )


@dataclass(frozen=True)
class _Cast(PixelTransform):
    dtype: np.dtype[Any]

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        return pixels[0].astype(self.dtype), pixels[1]


def _is_image(name: Hashable, variable: Variable) -> bool:
    return (
        len(variable.dims) >= 2
        and variable.data.dtype.kind in "biufc"
        and name not in variable.dims
        and str(name).lower() not in COORDINATE_NAMES
        and {"bnds", "bounds"}.isdisjoint(split_words(str(name)))
        and variable.attrs.get("standard_name") not in GRID_STANDARD_NAMES
    )


def _list_referenced_names(variables: Variables, attribute_names: Sequence[str]) -> set[str]:
    """Return the variable names in these attributes. A word that ends in a colon is a key, as in ``area: name``."""
    texts = (str(variable.get_attribute(key, "")) for variable in variables.values() for key in attribute_names)
    return {word for text in texts for word in text.split() if not word.endswith(":")}


def _select_band_values(values: Any, labels: list[Any], band_count: int) -> list[Any] | None:
    """Return the entries of a per-band attribute that belong to the array's bands.

    rioxarray lists them in the file's order, and selecting bands updates only the band numbers in `labels`.
    """
    if not isinstance(values, list | tuple | np.ndarray):
        return None
    are_numbers = all(isinstance(label, int) and 1 <= label <= len(values) for label in labels)
    if are_numbers and len(set(labels)) == len(labels) == band_count:
        return [values[label - 1] for label in labels]
    return list(values) if len(values) == band_count else None


def _get_band_numbers(
    variable: Variable, siblings: Variables, labels: list[Any], band_count: int, quantity: str
) -> list[float]:
    """Return each band's "scale" or "offset": from our coordinate, from rioxarray's list, or from CF's attribute."""
    if (coordinate := siblings.get(f"band_{quantity}")) and math.prod(coordinate.data.shape) == band_count:
        return list(map(float, np.ravel(coordinate.data)))
    if values := _select_band_values(variable.attrs.get(f"{quantity}s"), labels, band_count):
        return list(map(float, values))
    key, default = ("scale_factor", 1.0) if quantity == "scale" else ("add_offset", 0.0)
    return [_get_scalar(variable.attrs, key, default)] * band_count


def _get_scalar(attributes: Any, key: str, default: float) -> float:
    return float(next(iter(parse_numbers(attributes.get(key))), default))


def _get_unsigned_dtype(attributes: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return `dtype` with the signedness that the NetCDF attribute ``_Unsigned`` declares."""
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{dtype.itemsize}") if kind and dtype.kind in "iu" else dtype


def _parse_stored_values(value: Any, dtype: np.dtype[Any], is_reinterpreted: bool) -> NDArray[Any]:
    """Return the numbers of an attribute. If ``_Unsigned`` reinterprets a variable as `dtype`, it does them too."""
    if isinstance(value, str) and value.endswith("="):  # xarray encodes a float's _FillValue so in Zarr version 3.
        return np.array(struct.unpack("<d", base64.b64decode(value)))
    numbers = parse_numbers(value)
    return numbers.astype(dtype) if is_reinterpreted and numbers.dtype.kind in "iu" else numbers


def _get_valid_range(variable: Variable, dtype: np.dtype[Any]) -> tuple[float, float] | None:
    """Return the valid range (CF 2.5.1) in the units of `variable.data`, which xarray may have unpacked."""
    attributes = variable.attrs
    encoding = variable.encoding
    is_unpacked = "scale_factor" in encoding or "add_offset" in encoding
    stored_dtype = _get_unsigned_dtype(encoding, np.dtype(encoding.get("dtype", dtype))) if dtype.kind == "f" else dtype
    is_reinterpreted = variable.get_attribute("_Unsigned") is not None and stored_dtype.kind in "iu"
    declared, minimum, maximum = (
        _parse_stored_values(attributes.get(key), stored_dtype, is_reinterpreted)
        for key in ("valid_range", "valid_min", "valid_max")
    )
    limits = [declared[:1], declared[1:]] if len(declared) == 2 else [minimum[:1], maximum[:1]]
    if not any(map(len, limits)):
        return None
    bounds = np.array([*(limits[0].tolist() or [-math.inf]), *(limits[1].tolist() or [math.inf])], float)
    packing = encoding if is_unpacked else attributes
    scale = _get_scalar(packing, "scale_factor", 1)
    offset = _get_scalar(packing, "add_offset", 0)
    if stored_dtype.kind in "iu":
        # Float limits of packed integers are in unpacked units, as in the NetCDF User Guide.
        if scale and any(limit.dtype.kind == "f" and len(limit) for limit in limits):
            bounds = np.sort((bounds - offset) / scale)
        # Limits halfway between integers are safe from the rounding of unpacked values.
        bounds = np.array([np.ceil(bounds[0] - 1e-3) - 0.5, np.floor(bounds[1] + 1e-3) + 0.5])
        if bounds[0] < np.iinfo(stored_dtype).min and bounds[1] > np.iinfo(stored_dtype).max:
            return None  # GDAL declares the whole range of an 8-bit variable.
    lower_bound, upper_bound = np.sort(bounds * scale + offset).tolist() if is_unpacked else bounds.tolist()
    return lower_bound, upper_bound
