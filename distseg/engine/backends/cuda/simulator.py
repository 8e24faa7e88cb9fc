"""A GPU in Numba's simulator, which interprets the kernels as Python."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from distseg.engine.backends.cuda.compiler import cuda
from distseg.engine.backends.cuda.gpu import ArrayLayout, DeviceArray
from distseg.kernels.array_types import ValueArray

UNINITIALIZED_BYTE = 0x5A  # A kernel that relies on new memory being zero then fails here, as it would on a GPU.


class SimulatedGpu:
    """Implements `Gpu`."""

    name = "Numba's CUDA simulator"
    available_bytes = 2**30

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._arrays: weakref.WeakValueDictionary[int, DeviceArray] = weakref.WeakValueDictionary()

    @property
    def allocated_bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def lock_device(self) -> AbstractContextManager[object]:
        return self._lock

    def allocate_arrays(self, layouts: Sequence[ArrayLayout]) -> list[DeviceArray]:
        arrays = [cuda.device_array(shape, dtype) for shape, dtype in layouts]
        for array in arrays:
            array.view(np.uint8)[:] = UNINITIALIZED_BYTE
            self._arrays[id(array)] = array
        return arrays

    def clear_array(self, array: DeviceArray) -> None:
        array[:] = 0

    def copy_rows(self, source: DeviceArray | ValueArray, destination: DeviceArray, first_row: int = 0) -> None:
        destination[first_row : first_row + len(source)].copy_to_device(source)

    def download_array(self, array: DeviceArray) -> ValueArray:
        copy: ValueArray = array.copy_to_host()
        return copy

    def launch_kernel(self, kernel: Any, *arguments: Any) -> None:
        kernel[1, 1](*arguments)
