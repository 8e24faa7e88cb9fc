"""The interface to one GPU's memory and kernel launches."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numba
import numpy as np

from distseg.kernels.array_types import ValueArray

IS_SIMULATED = bool(numba.config.ENABLE_CUDASIM)  # type: ignore[attr-defined]

type DeviceArray = Any  # It is C-contiguous, and has `shape`, `dtype` and `nbytes`.
type ArrayLayout = tuple[tuple[int, ...], np.dtype[Any]]


class Gpu(Protocol):
    """Operations run in the order of their calls, which must be inside `lock_device`."""

    name: str
    available_bytes: int  # The memory that was free when this process last held none.

    @property
    def allocated_bytes(self) -> int: ...

    def lock_device(self) -> AbstractContextManager[object]:
        """Give the calling thread exclusive use of the GPU."""

    def allocate_arrays(self, layouts: Sequence[ArrayLayout]) -> list[DeviceArray]:
        """Return uninitialised arrays, which are freed when nothing refers to them."""

    def clear_array(self, array: DeviceArray) -> None:
        """Set every element to zero."""

    def copy_rows(self, source: DeviceArray | ValueArray, destination: DeviceArray, first_row: int = 0) -> None:
        """Copy all of `source`, which is on the device or on the host, to `destination[first_row:]`."""

    def download_array(self, array: DeviceArray) -> ValueArray:
        """Return a copy on the host."""

    def launch_kernel(self, kernel: Any, *arguments: Any) -> None:
        """Start a kernel that loops over its work in strides of the grid's size."""
