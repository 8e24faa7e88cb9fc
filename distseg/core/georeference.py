"""The position of a raster on the ground or under the microscope, and in time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple, Self

import numpy as np
lazy from affine import Affine

type Transform = tuple[float, float, float, float, float, float]  # x = a column + b row + c; y = d column + e row + f


class AxisMapping(NamedTuple):
    """Maps the pixel edge i of one axis to ``start + i * step``."""

    step: float
    start: float


@dataclass(frozen=True)
class Georeference:
    crs: str | None = None  # As WKT. Without a transform it is that of the GCPs.
    transform: Transform | None = None
    gcps: tuple[tuple[float, ...], ...] = ()  # (row, column, x, y, z)
    rpcs: Mapping[str, Any] | None = None  # As `rasterio.rpc.RPC.to_dict` returns them.
    microns: tuple[float, float] | None = None  # The height and width of a pixel under the microscope.
    translation: tuple[float, float] | None = None  # With `microns`: y and x of the first pixel's centre, in microns.
    z_microns: float | None = None  # The distance between two slices.
    z_translation: float | None = None  # With `z_microns`: z of the first slice's centre, in microns.
    times: tuple[datetime, ...] = ()  # One for each index along t, in UTC and without a time zone.
    frame_seconds: float | None = None  # The interval along t, if there are no `times`.
    # The three rows of the matrix from the voxel indices (x, y, z, 1) to millimetres right, anterior and superior.
    world_matrix: tuple[float, ...] | None = None
    world_space: int = 1  # NIfTI's code for the space of `world_matrix`; 1 is the scanner's.

    @property
    def is_georeferenced(self) -> bool:
        return bool(self.crs or self.transform or self.gcps or self.rpcs)

    @property
    def is_rotated(self) -> bool:
        return bool(self.transform and (self.transform[1] or self.transform[3]))

    @property
    def is_rectilinear(self) -> bool:
        """Whether one-dimensional y and x coordinates can express the position of every pixel."""
        return not (self.gcps or self.rpcs or self.is_rotated)

    def select_grid(self, rows: AxisMapping, columns: AxisMapping) -> Self:
        """Return the georeference of a grid whose pixel edges `rows` and `columns` map to those of this one."""
        transform = self.transform
        if transform:
            selection = Affine(columns.step, 0, columns.start, 0, rows.step, rows.start)
            transform = get_coefficients(Affine(*transform) @ selection)
        rpcs = dict(self.rpcs or {})
        for axis, (step, start) in {"line": rows, "samp": columns}.items() if rpcs else ():
            rpcs[f"{axis}_off"] = (rpcs[f"{axis}_off"] + 0.5 - start) / step - 0.5  # RPCs count pixel centres.
            rpcs[f"{axis}_scale"] /= step
        gcps = tuple(
            ((row - rows.start) / rows.step, (column - columns.start) / columns.step, *ground)
            for row, column, *ground in self.gcps
        )
        georeference = replace(self, transform=transform, gcps=gcps, rpcs=rpcs or None)
        return georeference.select_voxels(AxisMapping(1, 0), rows, columns)

    def select_voxels(self, slices: AxisMapping, rows: AxisMapping, columns: AxisMapping) -> Self:
        """Return this georeference with the `world_matrix` of a grid whose voxel edges map to those of this one."""
        if self.world_matrix is None:
            return self
        selection = np.eye(4)
        for axis, (step, start) in enumerate((columns, rows, slices)):
            selection[axis, [axis, 3]] = step, start + (step - 1) / 2  # The matrix counts voxel centres.
        return replace(self, world_matrix=tuple((np.reshape(self.world_matrix, (3, 4)) @ selection).ravel().tolist()))

    def remove_slices(self, z_index: int = 0) -> Self:
        """Return the georeference of the slice `z_index`."""
        identity = AxisMapping(1, 0)
        plane = self.select_voxels(AxisMapping(1, z_index), identity, identity)
        return replace(plane, z_microns=None, z_translation=None)

    def remove_times(self) -> Self:
        return replace(self, times=(), frame_seconds=None)


def get_coefficients(matrix: Affine) -> Transform:
    return matrix.a, matrix.b, matrix.c, matrix.d, matrix.e, matrix.f
