"""Reuse of large buffers. The operating system clears fresh pages, which costs as much as filling them."""

import math
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distseg.kernels.array_types import ValueArray
from distseg.kernels.lanes import allocate_aligned


class BufferPool:
    """Allocates arrays of about equal size, and takes back their memory when no view of them is left."""

    def __init__(self) -> None:
        self._free_buffers: list[NDArray[np.uint8]] = []

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def allocate_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ValueArray:
        """Return an uninitialised array. Several threads may call this at once."""
        count = math.prod(shape)
        try:
            buffer = self._free_buffers.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < count * dtype.itemsize:
            buffer = allocate_aligned((count * dtype.itemsize,), np.uint8)
        # Going through a memoryview makes this array, and not `buffer`, the base that every view keeps alive.
        array = np.frombuffer(buffer.data, dtype, count)
        weakref.finalize(array, self._free_buffers.append, buffer)
        return array.reshape(shape)
