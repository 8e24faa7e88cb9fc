"""DataArrays and Datasets."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
lazy import xarray as xr

from distseg.core.errors import InputError
from distseg.core.georeference import Georeference
from distseg.core.options import InputOptions
from distseg.core.raster import Raster
from distseg.io.cf_coordinates import (
    GRID_MAPPING,
    Variable,
    Variables,
    create_coordinates,
    get_grid_mapping_name,
    parse_transform_attribute,
)
from distseg.io.readers.arrays import InMemoryArrayReader
from distseg.io.readers.axes import Axes, validate_level
from distseg.io.readers.base import Layer, SourceDataset
from distseg.io.readers.drivers.gdal_files import list_path_files
from distseg.io.readers.variables import (
    VALID,
    describe_variable,
    find_variable_axes,
    name_variable_layers,
    select_image_variables,
)

SOURCES = "sources"  # The key in `encoding` of the files that a lazy array reads, which no output may replace.
SAVED_ATTRIBUTES = "saved_attributes"  # The key in `encoding` of a copy of attributes that `xarray.where` drops.


class XarrayDriver:
    def can_open(self, source: object) -> bool:
        return "xarray" in sys.modules and isinstance(source, xr.DataArray | xr.Dataset)

    def open_dataset(self, source: xr.DataArray | xr.Dataset, options: InputOptions) -> SourceDataset:
        name = f"the {type(source).__name__}"
        validate_level(name, options.level, 1)
        if isinstance(source, xr.DataArray):
            return SourceDataset(
                name, (_open_data_array(name, source, _convert_variables(source.coords.variables), options),)
            )
        variables = _convert_variables(source.variables)
        images = select_image_variables(variables, options)
        layers = {
            key: _open_data_array(f"the Dataset's {key}", source[key], variables, variable_options)
            for key, variable_options in images.items()
            if key in source.data_vars
        }
        if not layers:
            raise InputError("the Dataset holds no variable with rows and columns; pass one that does.")
        return SourceDataset(name, name_variable_layers(layers, variables), files=_list_source_files(source))


def _convert_variables(variables: Mapping[Any, Any]) -> dict[Hashable, Variable]:
    """Return xarray's variables as ours, with any attributes of coordinates that an operation has dropped."""
    return {
        name: Variable(
            variable.dims, variable, variable.attrs or variable.encoding.get(SAVED_ATTRIBUTES, {}), variable.encoding
        )
        for name, variable in variables.items()
    }


def _open_data_array(name: str, array: xr.DataArray, siblings: Variables, options: InputOptions) -> Layer:
    variable = Variable(array.dims, array.variable, array.attrs, array.encoding)
    axes = find_variable_axes(name, variable, siblings, options)
    valid = _get_valid_array(array, axes)
    # A Variable indexes a file lazily, whereas its `data` would load all of it.
    reader = InMemoryArrayReader(array.data if array.chunks else array.variable, axes, valid)
    raster = describe_variable(name, variable, siblings, axes, reader)
    if array.dtype.kind == "f" and not {"dtype", "rasterio_dtype"} & array.encoding.keys():
        raster = _discard_packing(raster, variable, siblings)
    dims = axes.select_entries(array.dims)
    return Layer(
        replace(
            raster,
            is_masked=raster.is_masked or valid is not None,
            files=_list_source_files(array),
            dim_names=dims,
            coords=_get_label_coordinates(array, variable, siblings, dims, raster.georeference),
        )
    )


def _get_valid_array(array: xr.DataArray, axes: Axes) -> Any:
    """Return the (..., y, x, band) values of the coordinate `valid` at the selected indices, if there is one."""
    dims = axes.select_entries(array.dims)
    if VALID not in array.coords or array[VALID].dtype != bool or not set(dims[-2:]) <= set(array[VALID].dims):
        return None
    selection = {dim: index for dim, index in zip(array.dims, axes.fixed, strict=True) if index is not None}
    valid: Any = array[VALID].variable.isel(selection, missing_dims="ignore")
    sizes = {dim: array.sizes[dim] for dim in (*dims, *valid.dims)}
    return valid.set_dims(sizes).data if len(sizes) > len(dims) else valid.set_dims(sizes).data[..., None]


def _discard_packing(raster: Raster, variable: Variable, siblings: Variables) -> Raster:
    """Ignore the attributes that describe a file's packed values, in floats that were computed from those.

    Arithmetic keeps an array's attributes and drops its encoding, so ``open_rasterio(path) * 0.0001`` still has a
    scale factor. Our own coordinates `band_scale` and `band_offset` always apply.
    """
    is_scaled = (raster.scale != 1).any() or raster.offset.any()
    if not is_scaled or "band_scale" in siblings or "band_offset" in siblings:
        return raster
    bands = []
    for band in raster.bands:
        stored_values = [*([] if band.nodata is None else [band.nodata]), *band.missing_values]
        unpacked_values = (value * band.scale + band.offset for value in stored_values)
        missing_values = (*band.missing_values, *unpacked_values)
        bands.append(replace(band, scale=1.0, offset=0.0, valid_range=None, missing_values=missing_values))
    note = (
        f"{raster.name} holds computed floats, so the scale, offset and valid range in its attributes are not applied."
    )
    return replace(raster, bands=tuple(bands), notes=(*raster.notes, note))


def _get_label_coordinates(
    array: xr.DataArray, variable: Variable, siblings: Variables, dims: tuple[Any, ...], georeference: Georeference
) -> dict[Hashable, Any]:
    """Return the coordinates along `dims`, with a grid mapping that holds what the array's attributes held."""
    coordinates = {
        name: coordinate
        for name, coordinate in array.coords.variables.items()
        if set(coordinate.dims) <= set(dims) and name != VALID
    }
    mapping_name = get_grid_mapping_name(variable, (dims[-2], dims[-1]))
    mapping = siblings.get(mapping_name)
    attributes = dict(mapping.attrs) if mapping else {}
    if georeference.crs and not attributes.keys() & {"crs_wkt", "spatial_ref"}:
        attributes |= create_coordinates(georeference, (1, 1))[GRID_MAPPING][2]
    if corner_transform := parse_transform_attribute(array.attrs):
        attributes["transform"] = list(corner_transform)
    if mapping or attributes:
        coordinates.pop(mapping_name, None)
        coordinates[GRID_MAPPING] = xr.Variable((), np.asarray(mapping.data).ravel()[0] if mapping else 0, attributes)
    return coordinates


def _list_source_files(source: xr.DataArray | xr.Dataset) -> tuple[str, ...]:
    path = source.encoding.get("source")
    return tuple(source.encoding.get(SOURCES) or (list_path_files(path) if isinstance(path, str) else ()))
