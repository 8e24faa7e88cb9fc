"""Zarr arrays and groups of versions 2 and 3, including OME-Zarr."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl
lazy from xml.etree import ElementTree

import numpy as np
lazy import zarr

from distseg.core.bands import split_band_list
from distseg.core.errors import InputError, format_option
from distseg.core.georeference import Georeference
from distseg.core.options import InputOptions
from distseg.core.paths import get_natural_sort_key, is_url, is_zarr_node, redact_url
from distseg.core.raster import SOFTWARE
from distseg.io.cf_coordinates import GRID_MAPPING, Variable, Variables
from distseg.io.errors import UNREADABLE, translate_read_errors
from distseg.io.readers.arrays import StoredArrayReader, describe_array
from distseg.io.readers.axes import Axes, find_axes, normalize_axis_name, select_position, validate_level
from distseg.io.readers.base import Layer, MaskFactory, SourceDataset
from distseg.io.readers.masks import RasterMask
from distseg.io.readers.variables import (
    VALID,
    describe_variable,
    find_variable_axes,
    name_variable_layers,
    select_image_variables,
)
from distseg.io.remote import get_storage_options
from distseg.io.stack_coordinates import TIMES
from distseg.io.units import get_microns_per_unit, get_seconds_per_unit
lazy from distseg.io.zarr_access import SynchronousArray, get_ome_attributes

DIMENSIONS = "_ARRAY_DIMENSIONS"  # xarray's attribute for the dimension names in Zarr version 2.


class ZarrDriver:
    def can_open(self, source: object) -> bool:
        if not isinstance(source, str):
            return "zarr" in sys.modules and isinstance(source, zarr.Array | zarr.Group)
        if is_url(source):
            return not source.startswith("/vsi") and ".zarr/" in redact_url(source).lower() + "/"
        return is_zarr_node(source)

    def open_dataset(self, source: Any, options: InputOptions) -> SourceDataset:
        name = redact_url(source) if isinstance(source, str) else "the Zarr store"
        with translate_read_errors(source if isinstance(source, str) else name, UNREADABLE):
            node = open_zarr_path(source) if isinstance(source, str) else source
            dataset = _open_node(name, node, options)
        root = getattr(node.store, "root", None)
        files = (os.fspath(root),) if root else (source,) if isinstance(source, str) else ()
        return replace(dataset, layers=tuple(layer.replace_raster(files=files) for layer in dataset.layers))


def open_zarr_path(path: str) -> Any:
    if not is_url(path):
        return zarr.open(Path(path).absolute(), mode="r")
    storage_options = get_storage_options(path)
    if storage_options and "?" in path:  # The key of each object goes between the URL's path and its query.
        path, _, query = path.partition("?")
        storage_options["params"] = parse_qsl(query, keep_blank_values=True)
    return zarr.open(path, mode="r", storage_options=storage_options or None)


def _open_node(name: str, node: Any, options: InputOptions) -> SourceDataset:
    if isinstance(node, zarr.Array):
        return _open_single_array(name, node, options)
    ome = get_ome_attributes(node)
    if "plate" in ome:
        example_path = f"{name.rstrip('/')}/{ome['plate']['wells'][0]['path']}/0"
        raise InputError(f"{name} is a plate; use `distseg batch`, or name one field, such as {example_path}.")
    if "bioformats2raw.layout" in ome and "multiscales" not in ome:
        position, options = select_position(name, sum(key.isdecimal() for key in node.group_keys()) or 1, options)
        return _open_node(name, node[str(position)], options)
    if isinstance(ome.get("multiscales"), list):
        return SourceDataset(name, (_open_multiscale_image(name, node, ome, options),))
    validate_level(name, options.level, 1)
    variables = _list_variables(node, options)
    images = select_image_variables(variables, options)
    if not images:
        raise InputError(f"{name} {_explain_empty_group(node)}.")
    layers = {
        key: _open_variable(name if len(images) == 1 else f"{name}/{key}", variables[key], variables, variable_options)
        for key, variable_options in images.items()
    }
    return SourceDataset(
        name, name_variable_layers(layers, variables), _list_masks(name, variables, layers.values(), options)
    )


def _open_single_array(name: str, array: Any, options: InputOptions) -> SourceDataset:
    """Open an array. If it is a member of a local group, its coordinates and its mask are those of the group."""
    validate_level(name, options.level, 1)
    siblings: Variables = {}
    variable = _convert_array(array)
    if (root := getattr(array.store, "root", None)) and is_zarr_node(parent := Path(root, array.path).parent):
        group = zarr.open_group(parent, mode="r")
        variable = _convert_array(_require_all_chunks(array, group))
        siblings = _list_variables(group, InputOptions()) if any(variable.dims) else {}
    layer = _open_variable(name, variable, siblings, options)
    return SourceDataset(name, (layer,), _list_masks(name, siblings, [layer], options))


def _list_variables(group: Any, options: InputOptions) -> dict[Any, Variable]:
    arrays = dict(sorted(group.arrays(), key=lambda item: get_natural_sort_key(item[0])))
    if not arrays and options.bands is not None:
        # HTTP cannot list a group, but its named members can be opened, and they name their coordinates.
        arrays = {
            key: array for key in split_band_list(options.bands) if isinstance(array := group.get(key), zarr.Array)
        }
        keys = {key for array in arrays.values() for key in (*_get_dims(array), array.attrs.get("grid_mapping"))}
        members = ((key, group.get(key)) for key in sorted({*filter(None, keys), GRID_MAPPING, VALID}))
        arrays |= {key: member for key, member in members if isinstance(member, zarr.Array)}
    crs_by_array = _read_gdal_sidecar(group)
    variables = {key: _convert_array(_require_all_chunks(array, group)) for key, array in arrays.items()}
    for key in crs_by_array.keys() & variables.keys():
        variables[key] = variables[key]._replace(attrs={"_CRS": {"wkt": crs_by_array[key]}, **variables[key].attrs})
    return variables


def _read_gdal_sidecar(group: Any) -> dict[str, str]:
    """Return the WKT of each array for which GDAL has stored it in the group's pam.aux.xml."""
    root = getattr(group.store, "root", None)
    if not (root and (path := Path(root, group.path, "pam.aux.xml")).is_file()):
        return {}
    entries = (
        (re.search(r"/([^/]+?)( \(.*)?$", item.get("name", "")), item) for item in ElementTree.parse(path).iter("Array")
    )
    return {match[1]: wkt for match, item in entries if match and (wkt := item.findtext("SRS"))}


def _explain_empty_group(group: Any) -> str:
    if group_names := sorted(group.group_keys())[:10]:
        return f"holds no image; name one of its groups: {', '.join(group_names)}"
    if group.metadata.consolidated_metadata is None and not hasattr(group.store, "root"):
        return (
            f"has no consolidated metadata, and lists no image; name its arrays with {format_option('bands')}"
            ", or run zarr.consolidate_metadata on it"
        )
    return "holds no image"


def _require_all_chunks(array: Any, group: Any) -> Any:
    """Make a missing chunk an error if distseg wrote `group`, since it stores every chunk."""
    multiscales = group.attrs.get("multiscales")
    # The OME-Zarr labels of version 0.2.0 have no `software` attribute.
    is_own_pyramid = (
        isinstance(multiscales, list) and {"name": "labels", "type": "nearest"}.items() <= multiscales[0].items()
    )
    is_own = group.attrs.get("software") == SOFTWARE or is_own_pyramid
    return array.with_config({"read_missing_chunks": False}) if is_own else array


def _get_dims(array: Any) -> tuple[Any, ...]:
    return tuple(getattr(array.metadata, "dimension_names", None) or array.attrs.get(DIMENSIONS) or [None] * array.ndim)


def _get_nodata(array: Any) -> float | None:
    """Return the array's fill value, unless it is 0 or NaN, which are the defaults of Zarr's writers."""
    is_chosen = array.dtype.kind in "iuf" and array.fill_value and not np.isnan(array.fill_value)
    return array.fill_value.item() if is_chosen else None


def _convert_array(array: Any) -> Variable:
    # In version 2, xarray and GDAL store `_FillValue` as the fill value, and null if there is none.
    is_cf_fill = DIMENSIONS in array.attrs and array.metadata.zarr_format == 2 and array.dtype.kind in "iuf"
    fill_value = array.fill_value if is_cf_fill else _get_nodata(array)
    return Variable(_get_dims(array), array, {"_FillValue": fill_value, **array.attrs})


def _open_variable(name: str, variable: Variable, siblings: Variables, options: InputOptions) -> Layer:
    axes = find_variable_axes(name, variable, siblings, options)
    reader = StoredArrayReader(name, SynchronousArray(variable.data), axes)
    raster = describe_variable(name, variable, siblings, axes, reader)
    return Layer(replace(raster, is_masked=variable.attrs.get(VALID) == "all"))


def _list_masks(name: str, variables: Variables, layers: Any, options: InputOptions) -> tuple[MaskFactory, ...]:
    """Return the mask of the group's boolean array `valid`, if there is one with the shape of the images."""
    valid = variables.get(VALID)
    if not (valid and valid.data.dtype == bool and len(valid.dims) >= 2):
        return ()
    axis_names = set(map(normalize_axis_name, valid.dims))
    selection = {key: index for key, index in options.axis_indices.items() if normalize_axis_name(key) in axis_names}
    mask = _open_variable(name, valid, {}, InputOptions(select=selection, stack=options.stack)).raster
    return (partial(RasterMask, mask),) if all(layer.raster.shape == mask.shape for layer in layers) else ()


def _open_multiscale_image(name: str, group: Any, ome: Mapping[str, Any], options: InputOptions) -> Layer:
    multiscale = ome["multiscales"][0]
    validate_level(name, options.level, len(multiscale["datasets"]))
    level = multiscale["datasets"][options.level]
    array = _require_all_chunks(group[level["path"]], group)
    axis_entries = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")]
    dims = [{"channel": "c", "time": "t"}.get(axis.get("type", ""), axis["name"]) for axis in axis_entries]
    axes = find_axes(name, dims, array.shape, options)
    band_names = [channel.get("label", "") for channel in ome.get("omero", {}).get("channels", [{}])]
    steps = level.get("coordinateTransformations", []) + multiscale.get("coordinateTransformations", [])
    georeference = _parse_calibration(axis_entries, steps, axes)
    if group.attrs.get("software") == SOFTWARE:
        georeference = replace(georeference, times=tuple(map(datetime.fromisoformat, group.attrs.get(TIMES, ()))))
    reader = StoredArrayReader(name, SynchronousArray(array), axes)
    raster = describe_array(name, array, axes, reader, band_names, georeference)
    return Layer(raster).replace_raster(
        bands=tuple(band.replace_nodata(_get_nodata(array)) for band in raster.bands),
        level_count=len(multiscale["datasets"]),
    )


def _parse_calibration(axis_entries: list[dict[str, Any]], steps: list[dict[str, Any]], axes: Axes) -> Georeference:
    """Return what the units of OME-Zarr's axes and its coordinate transformations `steps` declare."""
    scale = np.ones(len(axis_entries))
    translation = np.zeros(len(axis_entries))
    for step in steps:
        scale = scale * step.get("scale", 1)
        translation = translation * step.get("scale", 1) + step.get("translation", 0)
    units = np.array([get_microns_per_unit(axis.get("unit")) or 0 for axis in axis_entries])
    height, width, y, x = (
        float(values[axis] * units[axis]) for values in (scale, translation) for axis in (axes.y, axes.x)
    )
    georeference = Georeference(microns=(height, width), translation=(y, x) if y or x else None)
    georeference = georeference if height and width else Georeference()
    if (axis := axes.stack.get("z")) is not None:
        z_microns, z = (float(values[axis] * units[axis]) for values in (scale, translation))
        georeference = replace(georeference, z_microns=z_microns or None, z_translation=z or None)
    if (axis := axes.stack.get("t")) is not None:
        seconds = float(scale[axis]) * (get_seconds_per_unit(axis_entries[axis].get("unit")) or 0)
        georeference = replace(georeference, frame_seconds=seconds or None)
    return georeference
