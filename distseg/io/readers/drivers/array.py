"""NumPy and Dask arrays."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
lazy from dask.array.utils import meta_from_array

from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.core.raster import Raster
from distseg.io.readers.arrays import InMemoryArrayReader, describe_array, is_dask_array
from distseg.io.readers.axes import find_axes, validate_level
from distseg.io.readers.base import Layer, SourceDataset

NAME = "the array"


class ArrayDriver:
    """Opens a Dask array, or any object that converts to a NumPy array."""

    def can_open(self, source: object) -> bool:
        return hasattr(source, "__array__") or hasattr(source, "__array_interface__")

    def open_dataset(self, source: Any, options: InputOptions) -> SourceDataset:
        validate_level(NAME, options.level, 1)
        array = source if is_dask_array(source) else np.asanyarray(source)
        return SourceDataset(NAME, (Layer(open_array(array, options)),))


def open_array(array: Any, options: InputOptions) -> Raster:
    """Return the raster of a NumPy or Dask array without axis names."""
    is_dask = is_dask_array(array)
    if any(map(math.isnan, array.shape)):
        raise InputError("the Dask array's chunk sizes are unknown; call compute_chunk_sizes() on it first.")
    axes = find_axes(NAME, [None] * array.ndim, array.shape, options)
    is_masked = isinstance(meta_from_array(array) if is_dask else array, np.ma.MaskedArray)
    return replace(describe_array(NAME, array, axes, InMemoryArrayReader(array, axes)), is_masked=is_masked)
