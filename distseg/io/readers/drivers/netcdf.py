"""Local NetCDF files. They follow the rules of xarray's Datasets, but netCDF4 reads them, as it loads far faster."""

import math
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import netCDF4
lazy from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.core.windows import Shape
from distseg.io.cf_coordinates import Variable, Variables
from distseg.io.errors import UNREADABLE, create_damage_error, translate_read_errors
from distseg.io.readers.arrays import StoredArrayReader
from distseg.io.readers.axes import validate_level
from distseg.io.readers.base import Layer, ProcessLocal, SourceDataset
from distseg.io.readers.pictures import apply_orientation
from distseg.io.readers.variables import (
    describe_variable,
    find_variable_axes,
    name_variable_layers,
    select_image_variables,
)

CLASSIC_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
HDF5_SIGNATURE = b"\x89HDF"
HDF5_SUFFIXES = (".nc", ".nc4", ".netcdf", ".cdf", ".grd")  # Any other HDF5 file need not follow NetCDF's data model.
SUBDATASET = re.compile(r'netcdf:"?(?P<path>.+?)"?:(?P<variable>[^:"]+)', re.IGNORECASE)  # GDAL's spelling.
MIN_CACHED_CHUNK_BYTES = 2**24  # Several windows share a chunk this large, and each would decode it again.
CLOSE_TIMEOUT_SECONDS = 0.1
REVERSED_ROWS = 4  # The value of the EXIF orientation tag.

type Groups = dict[PurePosixPath, dict[Any, Variable]]

_library_lock = threading.Lock()


class NetcdfDriver:
    def can_open(self, source: object) -> bool:
        if not isinstance(source, str):
            return False
        path, _ = _split_subdataset(source)
        signature = _read_signature(path)
        is_named_netcdf = path != source or path.lower().endswith(HDF5_SUFFIXES)
        return signature in CLASSIC_SIGNATURES or (signature == HDF5_SIGNATURE and is_named_netcdf)

    def open_dataset(self, source: str, options: InputOptions) -> SourceDataset:
        validate_level(source, options.level, 1)
        path, variable_path = _split_subdataset(source)
        with translate_read_errors(path, UNREADABLE):
            file = ProcessLocal(partial(_OpenFile, os.path.abspath(path)))
            dataset = file.get_value().dataset
            with _lock_library():
                groups = _describe_groups(file, dataset)
                is_from_gdal = "GDAL" in dataset.ncattrs()
            _validate_file_size(path, groups[PurePosixPath("/")])
            layers_by_group = (_open_group(path, groups, group_path, variable_path, options) for group_path in groups)
            # Other groups often hold geolocation or bands of another size, which the root's variables do not need.
            layers = next(layers_by_group) or tuple(layer for group_layers in layers_by_group for layer in group_layers)
        if not layers:
            problem = f"has no variable {variable_path!r}" if variable_path else "holds no variable"
            raise InputError(f"{path} {problem} with rows and columns.")
        return SourceDataset(source, tuple(map(_orient_gdal_layer, layers)) if is_from_gdal else layers)


@dataclass(frozen=True)
class _NetcdfArray:
    """The stored values of a variable."""

    file: ProcessLocal[_OpenFile]
    variable_path: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    def __getitem__(self, index: Any) -> NDArray[Any]:
        dataset = self.file.get_value().dataset
        with _lock_library():
            variable = dataset[self.variable_path]
            variable.set_auto_maskandscale(False)  # Integers are clustered exactly, and faster than unpacked floats.
            return np.asarray(variable[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)


class _OpenFile:
    def __init__(self, path: str) -> None:
        with _lock_library():
            self.dataset = netCDF4.Dataset(path)
        weakref.finalize(self, _close_in_thread, self.dataset).atexit = False


@contextmanager
def _lock_library() -> Iterator[None]:
    """The NetCDF library is not thread-safe, and xarray calls it too, under a lock that it does not document."""
    with _library_lock, NETCDF4_PYTHON_LOCK if "xarray" in sys.modules else nullcontext():
        yield


def _close_in_thread(dataset: Any) -> None:
    """Close `dataset` under the lock, which the thread that collects garbage may already hold."""
    thread = threading.Thread(target=_lock_library()(dataset.close), daemon=True)
    thread.start()
    thread.join(CLOSE_TIMEOUT_SECONDS)


def _describe_groups(file: ProcessLocal[_OpenFile], group: Any) -> Groups:
    """Return the variables of `group` and of its descendants."""
    group_path = PurePosixPath(group.path)
    groups: Groups = {group_path: {}}
    for name, variable in group.variables.items():
        shape = variable.shape
        chunks = variable.chunking()
        chunks = chunks if isinstance(chunks, list) else [*[1] * (len(shape) - 1), *shape[-1:]]
        array = _NetcdfArray(file, str(group_path / name), shape, np.dtype(variable.dtype), tuple(chunks))
        attributes = {key: variable.getncattr(key) for key in variable.ncattrs()}
        groups[group_path][name] = Variable(variable.dimensions, array, attributes)
    for child in group.groups.values():
        groups |= _describe_groups(file, child)
    return groups


def _open_group(
    path: str, groups: Groups, group_path: PurePosixPath, variable_path: str | None, options: InputOptions
) -> tuple[Layer, ...]:
    variables: dict[Any, Variable] = {}
    for ancestor in [*reversed(group_path.parents), group_path]:  # A group sees its ancestors' coordinates.
        variables |= groups[ancestor]
    layers = {
        key: _open_variable(path, f"{path}:{key}", variables[key], variables, variable_options)
        for key, variable_options in select_image_variables(variables, options).items()
        if key in groups[group_path]
        and (variable_path is None or group_path / str(key) == PurePosixPath("/", variable_path))
    }
    return name_variable_layers(layers, variables) if layers else ()


def _open_variable(path: str, name: str, variable: Variable, siblings: Variables, options: InputOptions) -> Layer:
    axes = find_variable_axes(name, variable, siblings, options)
    reader = StoredArrayReader(path, variable.data, axes)
    has_large_chunks = reader.capabilities.storage_block_bytes >= MIN_CACHED_CHUNK_BYTES
    reader.capabilities = replace(reader.capabilities, is_slow_to_decode=has_large_chunks)
    return Layer(describe_variable(name, variable, siblings, axes, reader)).replace_raster(files=(path,))


def _orient_gdal_layer(layer: Layer) -> Layer:
    """GDAL stores the last row first, and without georeferencing nothing else in the file says so."""
    raster = layer.raster
    if raster.georeference.is_georeferenced or len(raster.shape) > 2:
        return layer
    return replace(layer, raster=apply_orientation(raster, REVERSED_ROWS, is_sequential=False))


def _split_subdataset(source: str) -> tuple[str, str | None]:
    match = SUBDATASET.fullmatch(source)
    return (match["path"], match["variable"]) if match and not os.path.exists(source) else (source, None)


def _read_signature(path: str) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(4)


def _validate_file_size(path: str, variables: Variables) -> None:
    """Refuse a truncated classic file, whose missing part the NetCDF library reads as zeros."""
    required_bytes = sum(math.prod(item.data.shape) * item.data.dtype.itemsize for item in variables.values())
    if _read_signature(path) in CLASSIC_SIGNATURES and (size := os.path.getsize(path)) < required_bytes:
        raise create_damage_error(path, f"it has {size:,} bytes, and its variables need {required_bytes:,}")
