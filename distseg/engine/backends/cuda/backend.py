"""The engine's backend for NVIDIA GPUs."""

import importlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from distseg.engine.backend import DeviceUnavailableError, SelectionSize
from distseg.engine.backends.cuda.gpu import IS_SIMULATED, Gpu
from distseg.engine.backends.cuda.partitions import (
    INT64,
    MAX_RESIDENT_FRACTION,
    MAX_SUM,
    UINT32,
    CudaPartition,
    DeviceBlocks,
    Piece,
    Segment,
    allocate_device_blocks,
    describe_host_partition,
    download_piece,
)
from distseg.engine.partitions import HostPartition
from distseg.engine.tuning import EngineTuning
from distseg.kernels.array_types import FloatArray, IntArray, SumArray
from distseg.kernels.lanes import BLOCK_SIZE
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.multiprecision import allocate_limbs, normalize_limbs
from distseg.kernels.statistics import ScatterStatistics

# Warps add to several replicas of the sums, because atomic additions to one address are serialised.
BLOCKS_PER_REPLICA = 8192
MAX_REPLICA_COUNT = 16
# Launches and copies dominate a pass over few points, so active sets are larger and fewer than on the CPU.
CUDA_TUNING = EngineTuning(
    uses_principal_axes=False,  # The device's kernels test only the boxes along the bands.
    first_active_fraction=0.08,
    nested_active_fraction=0.2,
    min_horizon=3,
    min_selection_value_count=20_000_000,
)

_open_lock = threading.Lock()


def open_gpu() -> tuple[Gpu, Any]:
    """Return this process's GPU and the module of the kernels, or raise `DeviceUnavailableError`."""
    with _open_lock:
        return _open_gpu()


@cache
def _open_gpu() -> tuple[Gpu, Any]:
    # The client of a cluster needs neither a GPU nor the `cuda` extra, so these modules are imported on first use.
    try:
        module = importlib.import_module(".simulator" if IS_SIMULATED else ".driver", __package__)
        gpu = module.SimulatedGpu() if IS_SIMULATED else module.DriverGpu()
        return gpu, importlib.import_module(".kernels", __package__)
    except ModuleNotFoundError as error:
        raise DeviceUnavailableError(f"The module {error.name} is missing; run pip install 'distseg[cuda]'.") from error


@dataclass(frozen=True)
class CudaBackend:
    """Implements `EngineBackend` on the GPU of the process that calls it."""

    memory_limit: int | None = None  # The bytes of GPU memory to use. The default is all that is free.
    tuning: EngineTuning = CUDA_TUNING
    prefers_one_partition = True

    def open_device(self) -> str:
        return open_gpu()[0].name

    def load_partition(self, host_partition: HostPartition) -> CudaPartition:
        return CudaPartition(describe_host_partition(host_partition), host_partition)

    def get_host_partition(self, partition: CudaPartition) -> HostPartition:
        assert partition.host_partition is not None
        return partition.host_partition

    def compute_cluster_sums(self, partition: CudaPartition, metric: DistanceMetric, centres: FloatArray) -> SumArray:
        gpu, kernels = open_gpu()
        shape = len(centres), centres.shape[1] + 1
        sums = np.zeros(shape, np.int64 if partition.max_sum <= MAX_SUM else object)
        with gpu.lock_device():
            for blocks, _ in partition.iterate_segments(gpu, self.memory_limit or gpu.available_bytes):
                replicas = _run_reduction(kernels.sum_clusters, blocks, metric, centres, shape)
                sums += replicas.sum(axis=0).astype(sums.dtype, copy=False)
        return sums

    def compute_cluster_scatter(
        self, partition: CudaPartition, metric: DistanceMetric, centres: FloatArray
    ) -> ScatterStatistics:
        gpu, kernels = open_gpu()
        squares = allocate_limbs(*centres.shape)
        extremes = np.zeros((*centres.shape, 2), np.int64)
        with gpu.lock_device():
            for blocks, _ in partition.iterate_segments(gpu, self.memory_limit or gpu.available_bytes):
                replicas = _run_reduction(kernels.compute_scatter, blocks, metric, centres, (*centres.shape, 5))
                squares += normalize_limbs(replicas[..., :3].astype(np.uint64)).sum(axis=0)
                extremes = np.maximum(extremes, replicas[..., 3:].max(axis=0))
        maximum, complement = np.moveaxis(extremes, -1, 0)
        minimum = np.where(complement, kernels.VALUE_LIMIT - complement, np.inf)
        return ScatterStatistics(normalize_limbs(squares), minimum, np.where(complement, maximum, -np.inf))

    def select_active_points(
        self,
        partition: CudaPartition,
        metric: DistanceMetric,
        centres: FloatArray,
        radii: FloatArray,
        max_fraction: float,
    ) -> tuple[CudaPartition, SelectionSize]:
        gpu, _ = open_gpu()
        parameters = _pack_parameters(metric, centres, radii)
        max_count = max_fraction * partition.point_count
        active_count = 0
        host_bytes = 0
        pieces = []
        with gpu.lock_device():
            memory_limit = self.memory_limit or gpu.available_bytes
            for blocks, segment in partition.iterate_segments(gpu, memory_limit):
                marks, run_counts = _mark_points(blocks, parameters)
                active_count += int(run_counts.sum())
                if active_count <= max_count and run_counts.any():
                    pieces.append(_copy_points(blocks, segment, marks, run_counts))
                    if gpu.allocated_bytes > MAX_RESIDENT_FRACTION * memory_limit:
                        pieces[-1] = download_piece(gpu, pieces[-1])
                        host_bytes += pieces[-1].nbytes
        if active_count > max_count:
            return partition, SelectionSize(active_count, partition.point_count, partition.nbytes, 0)
        selection = CudaPartition(pieces, gpu=gpu)
        return selection, SelectionSize(active_count, active_count, selection.nbytes, host_bytes)

    def merge_partitions(self, partitions: Sequence[CudaPartition]) -> CudaPartition:
        if len(partitions) == 1:
            return partitions[0]
        gpu = next((partition.gpu for partition in partitions if partition.gpu), None)
        return CudaPartition([piece for partition in partitions for piece in partition.pieces], gpu=gpu)


def _pack_parameters(metric: DistanceMetric, centres: FloatArray, radii: FloatArray | float) -> FloatArray:
    k, band_count = centres.shape
    parameters = np.zeros((band_count + 1, k + 2))
    parameters[:-1, :k] = centres.T
    parameters[:-1, k] = metric.origin
    parameters[:-1, k + 1] = metric.feature_weights
    parameters[-1, :k] = radii
    return parameters


def _run_reduction(
    kernel: Any, blocks: DeviceBlocks, metric: DistanceMetric, centres: FloatArray, shape: tuple[int, ...]
) -> IntArray:
    """Launch a kernel that accumulates into replicas of an array of `shape`, and return the replicas."""
    gpu, _ = open_gpu()
    parameters = _pack_parameters(metric, centres, 0.0)
    replica_count = min(MAX_REPLICA_COUNT, blocks.sizes.shape[0] // BLOCKS_PER_REPLICA + 1)
    device_parameters, replicas = gpu.allocate_arrays(
        [(parameters.shape, parameters.dtype), ((replica_count, *shape), INT64)]
    )
    gpu.copy_rows(parameters, device_parameters)
    gpu.clear_array(replicas)
    gpu.launch_kernel(kernel, *blocks, device_parameters, bool(metric.is_absolute), replicas)
    return gpu.download_array(replicas)


def _mark_points(blocks: DeviceBlocks, parameters: FloatArray) -> tuple[list[Any], IntArray]:
    """Return the device arrays that `mark_active_points` fills, and the active points of each run of blocks."""
    gpu, kernels = open_gpu()
    block_count = blocks.sizes.shape[0]
    device_parameters, *marks = gpu.allocate_arrays(
        [
            (parameters.shape, parameters.dtype),
            ((block_count, kernels.SLOT_COUNT), UINT32),
            ((block_count,), INT64),
            ((-(-block_count // kernels.RUN_LENGTH),), INT64),
        ]
    )
    gpu.copy_rows(parameters, device_parameters)
    gpu.clear_array(marks[-1])
    gpu.launch_kernel(kernels.mark_active_points, blocks.values, blocks.sizes, blocks.boxes, device_parameters, *marks)
    return marks, gpu.download_array(marks[-1])


def _copy_points(blocks: DeviceBlocks, segment: Segment, marks: list[Any], run_counts: IntArray) -> Piece:
    gpu, kernels = open_gpu()
    point_format = segment.pieces[0].point_format
    point_count = int(run_counts.sum())
    block_count = -(-point_count // BLOCK_SIZE)
    copy = allocate_device_blocks(gpu, block_count, point_format)
    gpu.copy_rows(run_counts.cumsum() - run_counts, marks[-1])
    gpu.launch_kernel(
        kernels.copy_marked_points, blocks.values, blocks.weights, blocks.is_weighted, *marks, copy.values, copy.weights
    )
    gpu.launch_kernel(kernels.summarize_blocks, *copy, point_count)
    return Piece(copy, point_format, block_count, point_count, copy.nbytes, segment.max_sum)
