"""Converts between a `Georeference` and the CF coordinates of the axes t and z."""

from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import cftime

from distseg.core.georeference import AxisMapping, Georeference
from distseg.core.raster import Raster
from distseg.io.cf_coordinates import Variable, Variables, create_coordinates, fit_axis, parse_numbers
from distseg.io.units import get_microns_per_unit, get_seconds_per_unit

# The attributes of this scalar coordinate hold the matrix from the coordinates x, y and z to anatomical space.
# Unlike a matrix of indices, it remains true for any part of an array.
WORLD = "world"
TIMES = "times"  # OME-Zarr has only a frame interval, so distseg lists the dates in this attribute.
TIME_UNITS = "microseconds since 1970-01-01"

type Coordinates = dict[str, tuple[Any, NDArray[Any], dict[str, Any]]]  # The dimensions, values and attributes.


def create_raster_coordinates(raster: Raster, encodes_times: bool = False) -> Coordinates:
    """Return the coordinates of all the axes. With `encodes_times`, dates are integers with CF's units."""
    georeference = raster.georeference
    lengths = raster.stack_lengths
    coordinates = create_coordinates(georeference, raster.shape)
    if georeference.times:
        times = np.array(georeference.times, "datetime64[us]")
        encoding = {"units": TIME_UNITS, "calendar": "proleptic_gregorian"}
        coordinates["t"] = (("t",), times.astype(np.int64), encoding) if encodes_times else (("t",), times, {})
    elif georeference.frame_seconds:
        coordinates["t"] = ("t",), georeference.frame_seconds * np.arange(float(lengths["t"])), {"units": "s"}
    if step := georeference.z_microns:
        start = step / 2 if georeference.z_translation is None else georeference.z_translation
        coordinates["z"] = ("z",), start + step * np.arange(lengths["z"]), {"units": "micrometer"}
    if georeference.world_matrix and georeference.microns and georeference.z_microns:
        # These map the edges of a grid whose voxel centres are at whole microns to the edges of the voxels.
        steps = zip((georeference.z_microns, *georeference.microns), "zyx", strict=True)
        mappings = (AxisMapping(1 / step, 0.5 - (coordinates[dim][1][0] + 0.5) / step) for step, dim in steps)
        matrix = georeference.select_voxels(*mappings).world_matrix or ()
        coordinates[WORLD] = (), np.array(0), {"matrix": list(matrix), "space": georeference.world_space}
    return coordinates


def parse_stack_coordinates(georeference: Georeference, t: Variable | None, z: Variable | None) -> Georeference:
    """Return `georeference` with the dates or the interval of `t`, and the spacing of `z`."""
    if t and (times := _parse_times(t)):
        georeference = replace(georeference, times=times)
    elif t and (seconds := _fit_seconds(t)):
        georeference = replace(georeference, frame_seconds=seconds)
    if slices := _fit_microns(z):
        is_translated = abs(slices.start) > 1e-6 * abs(slices.step)
        z_translation = slices.start + slices.step / 2 if is_translated else None
        georeference = replace(georeference, z_microns=abs(slices.step), z_translation=z_translation)
    return georeference


def parse_world_matrix(georeference: Georeference, siblings: Variables, *coordinates: Variable | None) -> Georeference:
    """Return `georeference` with the matrix of the coordinate `WORLD`. The `coordinates` are z, y and x."""
    attributes = siblings[WORLD].attrs if WORLD in siblings else {}
    matrix = parse_numbers(attributes.get("matrix"))
    mappings = list(filter(None, map(_fit_microns, coordinates))) if len(matrix) == 12 else []
    if len(mappings) < 3:
        return georeference
    georeference = replace(georeference, world_matrix=tuple(matrix), world_space=int(attributes.get("space", 1)))
    return georeference.select_voxels(*(AxisMapping(step, start + 0.5) for step, start in mappings))


def _fit_microns(coordinate: Variable | None) -> AxisMapping | None:
    if coordinate is None or not (microns := get_microns_per_unit(coordinate.attrs.get("units"))):
        return None
    return fit_axis(np.asarray(coordinate.data), None, microns)


def _fit_seconds(coordinate: Variable) -> float | None:
    values = np.asarray(coordinate.data)
    if values.dtype.kind == "m":
        frames = fit_axis(values / np.timedelta64(1, "s"), None)
    else:
        frames = fit_axis(values, None, get_seconds_per_unit(coordinate.attrs.get("units")) or 0)
    return frames.step if frames and frames.step > 0 else None


def _parse_times(coordinate: Variable) -> tuple[datetime, ...]:
    """Return the dates of a coordinate, or none unless all of them are dates of the Gregorian calendar."""
    values = np.asarray(coordinate.data)
    units = str(coordinate.attrs.get("units"))
    if values.dtype.kind == "M":
        values = values.astype("datetime64[us]")
    elif values.dtype.kind in "iuf" and " since " in units:
        calendar = coordinate.attrs.get("calendar", "standard")
        try:
            values = cftime.num2pydate(values, units, calendar)
        except ValueError, OverflowError:  # A model's calendar, or months as the unit, have no real dates.
            return ()
    times = values.tolist()
    if not all(isinstance(time, datetime) for time in times):
        return ()
    return tuple(datetime.combine(time.date(), time.time()) for time in times)
