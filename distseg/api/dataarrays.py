"""Converts rasters and labels to the lazy DataArrays that the API returns, and arrays of labels back."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.colours import generate_distinct_colours, parse_hex_colour
from distseg.core.errors import InputError
from distseg.core.legend import ClassLegend
from distseg.core.options import ExecutionOptions, InputOptions
from distseg.core.raster import Raster
from distseg.core.windows import ChunkGrid, Halo
from distseg.io.cf_coordinates import GRID_MAPPING, PIXEL_INDEX_COORDINATES
from distseg.io.class_names import CLASS_NAMES, read_class_names
from distseg.io.readers.drivers.xarray import SAVED_ATTRIBUTES, SOURCES
from distseg.io.readers.source import open_source
from distseg.io.readers.variables import COMMON_NAME, VALID
from distseg.io.stack_coordinates import create_raster_coordinates
from distseg.runtime.planning import plan_scan
from distseg.runtime.session import get_local_resources
from distseg.runtime.task_graphs import create_task_name
from distseg.scan.chunk_tasks import describe_storage, map_chunks_lazily
from distseg.scan.lazy_raster import TILE_SIDE, LazyRaster


def convert_raster_to_dataarray(raster: Raster, chunks: int | None) -> xr.DataArray:
    """Return the (..., y, x, band) values. Validity and scales are coordinates, so that they follow a selection."""
    grid = _plan_grid(raster, None, chunks, tile_side=1)
    chunk_blocks: Any = map_chunks_lazily(raster, None, grid, _get_chunk)
    axis_count = len(raster.shape)
    values = chunk_blocks.map_blocks(
        _get_values,
        new_axis=axis_count,
        chunks=(*grid.chunk_lengths, (len(raster.bands),)),
        meta=np.empty((0,) * (axis_count + 1), raster.dtype),
        name=create_task_name("values"),
    )
    valid = chunk_blocks.map_blocks(
        _get_valid_mask, meta=np.empty((0,) * axis_count, bool), name=create_task_name(VALID)
    )
    is_named = any(band.name or band.colour for band in raster.bands)
    coordinates: dict[str, Any] = {
        "band": [band.display_name if is_named else band.number for band in raster.bands],
        VALID: (raster.dims, valid),
    }
    if (raster.scale != 1).any() or raster.offset.any():
        coordinates |= {"band_scale": ("band", raster.scale), "band_offset": ("band", raster.offset)}
    if any(band.common_name for band in raster.bands):
        coordinates[COMMON_NAME] = ("band", [band.common_name or "" for band in raster.bands])
    return _create_dataarray(raster, values, "image", coordinates, {})


def convert_labels_to_dataarray(labels: LazyRaster, chunks: int | None) -> xr.DataArray:
    grid = _plan_grid(labels.source, labels.halo, chunks, tile_side=1 if chunks else TILE_SIDE)
    values = map_chunks_lazily(labels.source, labels.halo, grid, labels.compute_chunk, labels.dtype)
    attributes = {"nodata": 0, "palette": labels.legend.hex_colours}
    if labels.legend.names:
        attributes[CLASS_NAMES] = list(labels.legend.names)
    return _create_dataarray(labels.source, values, "labels", {}, attributes)


def convert_array_to_labels(array: Any) -> LazyRaster:
    error = InputError(
        "labels must be a 2-D array of integers, or a DataArray whose further axes are named t and z, such as "
        "result.labels; fill any NaN with 0 and cast."
    )
    if not (getattr(array, "ndim", None) == 2 or isinstance(array, xr.DataArray)) or array.dtype.kind not in "biu":
        raise error
    raster = open_source(array, InputOptions(nodata="none"))
    if len(raster.bands) > 1:
        raise error
    if raster.coords and GRID_MAPPING in raster.coords and not raster.coords[GRID_MAPPING].attrs:
        raise InputError(
            f"the coordinate {GRID_MAPPING} of the labels has lost its attributes, and with them the CRS, as happens "
            "in xarray.where; use the array's own where method, or restore the coordinate with assign_coords."
        )
    colours = list(map(parse_hex_colour, getattr(array, "attrs", {}).get("palette", ())))
    dtype = np.dtype(np.uint8 if raster.dtype == np.uint8 or 0 < len(colours) <= 255 else np.uint16)
    names = tuple(read_class_names(array).values())
    legend = ClassLegend(
        tuple(colours or generate_distinct_colours(255)), names if len(names) == len(colours) > 0 else None
    )
    return LazyRaster(raster, partial(_cast_labels, dtype), dtype, legend)


def _cast_labels(dtype: np.dtype[Any], chunk: Chunk) -> NDArray[Any]:
    values = chunk.values[..., 0] if chunk.valid is None else chunk.values[..., 0] * chunk.valid
    labels = values.astype(dtype, copy=False)
    if labels is not values and (labels != values).any():
        raise InputError(f"these labels must lie from 0 to {np.iinfo(dtype).max}, and some do not; renumber them.")
    return labels


def _plan_grid(raster: Raster, halo: Halo | None, chunks: int | None, tile_side: int) -> ChunkGrid:
    return plan_scan(describe_storage(raster, halo), get_local_resources(ExecutionOptions()), chunks, tile_side).grid


def _create_dataarray(
    raster: Raster, values: da.Array, name: str, coordinates: dict[str, Any], attributes: dict[str, Any]
) -> xr.DataArray:
    """Return `values` with the raster's own coordinates, or else with those of its georeference."""
    grid_coordinates = dict(create_raster_coordinates(raster) if raster.coords is None else raster.coords)
    if raster.coords is None and not raster.georeference.is_rectilinear:
        axes = zip(PIXEL_INDEX_COORDINATES, raster.dims[-2:], raster.shape[-2:], strict=True)
        coordinates = coordinates | {key: (dim, np.arange(size)) for key, dim, size in axes}
    array = xr.DataArray(
        values, grid_coordinates | coordinates, (*raster.dims, "band")[: values.ndim], name, attributes
    )
    for key in grid_coordinates:
        coordinate = array.coords.variables[key]
        coordinate.encoding = {**coordinate.encoding, SAVED_ATTRIBUTES: dict(coordinate.attrs)}
    array.encoding[SOURCES] = raster.files
    if GRID_MAPPING in grid_coordinates:
        array.encoding["grid_mapping"] = GRID_MAPPING
    return array


def _get_chunk(chunk: Chunk) -> Chunk:
    return chunk


def _get_values(chunk: Chunk) -> NDArray[Any]:
    return chunk.values


def _get_valid_mask(chunk: Chunk) -> NDArray[np.bool_]:
    return np.ones(chunk.shape, bool) if chunk.valid is None else chunk.valid
