"""A real GPU, through the CUDA driver.

An iteration takes tens of microseconds on the GPU, which is less than Numba's device arrays need for one allocation or
copy. Memory therefore comes from a stream-ordered pool, and the copies are direct driver calls.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver
from cuda.pathfinder import DynamicLibNotFoundError

from distseg.core.errors import RunError
from distseg.engine.backend import DeviceUnavailableError
from distseg.engine.backends.cuda.device_assignment import claim_device
from distseg.engine.backends.cuda.gpu import ArrayLayout, DeviceArray
from distseg.kernels.array_types import ValueArray

MIN_DRIVER_VERSION = 13_000  # The CUDA version of the libraries that the `cuda` extra installs.
MIN_COMPUTE_CAPABILITY = (7, 5)  # CUDA 13 compiles for nothing older.
THREADS_PER_THREAD_BLOCK = 128
THREAD_BLOCKS_PER_MULTIPROCESSOR = 16
MIN_THREAD_BLOCK_COUNT = 128  # Numba warns about a smaller grid.
ALIGNMENT_BYTES = 256


class _DriverError(RunError):
    """A function of the driver returned an error status."""


class DriverGpu:
    """Implements `Gpu` on the default stream of a device's primary context."""

    def __init__(self) -> None:
        """Open one of the visible GPUs, or raise `DeviceUnavailableError`."""
        try:
            self._open_device()
        except _DriverError as error:
            raise DeviceUnavailableError(f"{error} Check nvidia-smi and CUDA_VISIBLE_DEVICES.") from error
        self._lock = threading.RLock()  # Garbage collection can free memory in a thread that holds the lock.
        self._stream = driver.CUstream(0)
        self.available_bytes = 0
        self.allocated_bytes = 0

    def _open_device(self) -> None:
        try:
            version = _call_driver(driver.cuDriverGetVersion)
        except DynamicLibNotFoundError as error:
            raise DeviceUnavailableError("No NVIDIA driver was found; install driver 580 or later.") from error
        if version < MIN_DRIVER_VERSION:
            raise DeviceUnavailableError(
                f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, but 13.0 is required; "
                "install driver 580 or later."
            )
        _call_driver(driver.cuInit, 0)
        devices = [_call_driver(driver.cuDeviceGet, index) for index in range(_call_driver(driver.cuDeviceGetCount))]
        identifiers = [_call_driver(driver.cuDeviceGetUuid, device).bytes.hex() for device in devices]
        index, self._claim = claim_device(identifiers)
        device = devices[index]
        self.name: str = _call_driver(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        major = _get_attribute(device, "COMPUTE_CAPABILITY_MAJOR")
        minor = _get_attribute(device, "COMPUTE_CAPABILITY_MINOR")
        multiprocessor_count = _get_attribute(device, "MULTIPROCESSOR_COUNT")
        if (major, minor) < MIN_COMPUTE_CAPABILITY:
            raise DeviceUnavailableError(f"{self.name} has compute capability {major}.{minor}, but 7.5 is required.")
        self._grid_size = max(MIN_THREAD_BLOCK_COUNT, THREAD_BLOCKS_PER_MULTIPROCESSOR * multiprocessor_count)
        self._context = _call_driver(driver.cuDevicePrimaryCtxRetain, device)
        _call_driver(driver.cuCtxPushCurrent, self._context)
        try:
            self._pool = _create_memory_pool(index)
        finally:
            driver.cuCtxPopCurrent()

    @contextmanager
    def lock_device(self) -> Iterator[None]:
        with self._lock:
            _call_driver(driver.cuCtxPushCurrent, self._context)
            try:
                if not self.allocated_bytes:  # Other programs may have taken memory since the last fit.
                    self.available_bytes = _call_driver(driver.cuMemGetInfo)
                yield
            finally:
                driver.cuCtxPopCurrent()

    def allocate_arrays(self, layouts: Sequence[ArrayLayout]) -> list[DeviceArray]:
        offsets = [0]
        for shape, dtype in layouts:
            offsets.append(offsets[-1] + -(-math.prod(shape) * dtype.itemsize // ALIGNMENT_BYTES) * ALIGNMENT_BYTES)
        nbytes = offsets.pop()
        try:
            address = int(_call_driver(driver.cuMemAllocFromPoolAsync, nbytes, self._pool, self._stream))
        except _DriverError as error:
            raise RunError(
                f"{self.name} could not allocate {nbytes:,} bytes, with {self.allocated_bytes:,} in use of the "
                f"{self.available_bytes:,} that were free. {error} Give each process a GPU of its own."
            ) from error
        self.allocated_bytes += nbytes
        allocation = _Allocation(self, address, nbytes)
        return [_Array(allocation, address + offset, *layout) for offset, layout in zip(offsets, layouts, strict=True)]

    def free_memory(self, address: int, nbytes: int) -> None:
        """Return an allocation to the pool, and after the last one the pool's memory to other programs."""
        with self.lock_device():
            driver.cuMemFreeAsync(address, self._stream)
            self.allocated_bytes -= nbytes
            if not self.allocated_bytes:
                driver.cuStreamSynchronize(self._stream)
                driver.cuMemPoolTrimTo(self._pool, 0)

    def clear_array(self, array: DeviceArray) -> None:
        _call_driver(driver.cuMemsetD8Async, array.address, 0, array.nbytes, self._stream)

    def copy_rows(self, source: DeviceArray | ValueArray, destination: DeviceArray, first_row: int = 0) -> None:
        address = destination.address + first_row * (destination.nbytes // destination.shape[0])
        if isinstance(source, np.ndarray):
            # The driver has read pageable memory by the time that it returns.
            source = np.ascontiguousarray(source, destination.dtype)
            _call_driver(driver.cuMemcpyHtoDAsync, address, source.ctypes.data, source.nbytes, self._stream)
        else:
            _call_driver(driver.cuMemcpyDtoDAsync, address, source.address, source.nbytes, self._stream)

    def download_array(self, array: DeviceArray) -> ValueArray:
        copy = np.empty(array.shape, array.dtype)
        _call_driver(driver.cuMemcpyDtoH, copy.ctypes.data, array.address, array.nbytes)
        return copy

    def launch_kernel(self, kernel: Any, *arguments: Any) -> None:
        kernel[self._grid_size, THREADS_PER_THREAD_BLOCK](*arguments)


class _Allocation:
    def __init__(self, gpu: DriverGpu, address: int, nbytes: int) -> None:
        self._gpu = gpu
        self._address = address
        self._nbytes = nbytes

    def __del__(self) -> None:
        self._gpu.free_memory(self._address, self._nbytes)


class _Array:
    def __init__(self, allocation: _Allocation, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._allocation = allocation
        self.address = address
        self.shape = shape
        self.ndim = len(shape)
        self.dtype = dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.__cuda_array_interface__ = {
            "shape": shape,
            "strides": None,
            "typestr": dtype.str,
            "data": (address, False),
            "stream": None,
            "version": 3,
        }


def _get_attribute(device: Any, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call_driver(driver.cuDeviceGetAttribute, attribute, device))


def _create_memory_pool(device_index: int) -> Any:
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device_index
    pool = _call_driver(driver.cuMemPoolCreate, properties)
    # By default a pool releases its unused memory at every synchronisation.
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    _call_driver(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(2**64 - 1))
    return pool


def _call_driver(function: Any, *arguments: Any) -> Any:
    """Return the first output of a driver function, or None if it has none."""
    status, *outputs = function(*arguments)
    if status:
        description = driver.cuGetErrorString(status)[1].decode()
        raise _DriverError(f"The CUDA driver's {function.__name__} failed with {status.name}: {description}.")
    return outputs[0] if outputs else None
