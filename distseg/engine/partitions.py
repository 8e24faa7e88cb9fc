"""Partitions in host memory or in a scratch file, and how they are built, saved and restored."""

import mmap
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distseg.engine.tuning import BAND_ORDER, PointOrder
from distseg.kernels.array_types import ValueArray
from distseg.kernels.blocks import (
    IndexedBlocks,
    PointBlocks,
    WeightedPoints,
    compute_batch_boxes,
    compute_batch_totals,
    fill_blocks,
    summarize_blocks,
)
from distseg.kernels.lanes import allocate_aligned
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.ordering import sort_blocks
from distseg.kernels.projection import ProjectedBoxes, compute_projected_boxes, estimate_principal_axes
from distseg.kernels.simd import CACHE_LINE_BYTES
from distseg.kernels.statistics import compute_block_squares

READ_BYTES = 2**20
# The projected boxes of 8-bit values take kernels of their own, which a small image should not have to compile.
MIN_PROJECTED_BYTE_BLOCK_COUNT = 2**11


class PartitionSize(NamedTuple):
    point_count: int
    pixel_count: int  # This exceeds `point_count` if the points are weighted.
    nbytes: int


class SpilledPartition(NamedTuple):
    """Blocks as raw bytes in a file. A pass maps the file, and so reads only the blocks that their boxes leave open."""

    path: str
    arrays: list[tuple[tuple[int, ...], str, int] | None]  # The shape, dtype and file offset of each array.
    checksum: int


type HostPartition = IndexedBlocks | SpilledPartition


def build_host_partition(
    pieces: Iterable[WeightedPoints],
    expected_count: int,
    metric: DistanceMetric,
    spill_directory: Path | None,
    order: PointOrder = BAND_ORDER,
) -> tuple[HostPartition, PartitionSize]:
    """Build a partition of about `expected_count` points, in a file of `spill_directory` if that is given."""
    blocks = fill_blocks(pieces, expected_count)
    weights = metric.feature_weights
    axes = None
    if order.uses_principal_axes and _can_benefit_from_axes(blocks, metric):
        axes = estimate_principal_axes(blocks.values, blocks.point_count, weights)
    sort_blocks(blocks, weights, axes and axes.vectors * axes.split_weights[:, None], order.leaf_block_count)
    summarize_blocks(blocks)
    projection = axes and compute_projected_boxes(blocks.values, blocks.boxes, axes, weights)
    batch_boxes = compute_batch_boxes((projection or blocks).boxes)
    batch_totals = compute_batch_totals(blocks.totals)
    points = IndexedBlocks(blocks, batch_boxes, compute_block_squares(blocks), None, batch_totals, projection)
    size = measure_points(points)
    return (save_host_partition(points, spill_directory) if spill_directory and size.point_count else points), size


def load_points(partition: HostPartition) -> IndexedBlocks:
    """Return the points of `partition`, memory-mapped if it is spilled."""
    if isinstance(partition, IndexedBlocks):
        return partition
    with open(partition.path, "rb") as file:
        # Copy-on-write gives Numba the same, writable, array types as for a partition in memory.
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return _assemble_points([field and np.ndarray(field[0], field[1], buffer, field[2]) for field in partition.arrays])


def save_host_partition(partition: HostPartition, directory: Path) -> SpilledPartition:
    """Write `partition` to a new file in `directory`, unless it is spilled already."""
    if isinstance(partition, SpilledPartition):
        return partition
    path = directory / f"{uuid.uuid4().hex}.points"
    fields: list[tuple[tuple[int, ...], str, int] | None] = []
    checksum = 0
    with path.open("xb") as file:
        for array in _list_arrays(partition):
            fields.append(None if array is None else (array.shape, array.dtype.str, file.tell()))
            if array is not None:
                for data in array.reshape(-1).view(np.uint8).data, bytes(-array.nbytes % CACHE_LINE_BYTES):
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
    return SpilledPartition(str(path), fields, checksum)


def restore_host_partition(
    partition: SpilledPartition, is_in_memory: bool
) -> tuple[HostPartition, PartitionSize] | None:
    """Return a saved partition and its size, or None if its file is missing or has changed."""
    checksum = 0
    try:
        with open(partition.path, "rb") as file:
            while data := file.read(READ_BYTES):
                checksum = zlib.crc32(data, checksum)
    except OSError:
        return None
    if checksum != partition.checksum:
        return None
    points = load_points(partition)
    size = measure_points(points)
    return (_assemble_points([*map(_copy_array, _list_arrays(points))]) if is_in_memory else partition), size


def measure_points(points: IndexedBlocks) -> PartitionSize:
    """Return the point count, the pixel count and the bytes of `points`."""
    return PartitionSize(points.blocks.point_count, int(points.blocks.totals[:, -1].sum()), points.nbytes)


def _can_benefit_from_axes(blocks: PointBlocks, metric: DistanceMetric) -> bool:
    block_count, band_count, _ = blocks.values.shape
    min_block_count = MIN_PROJECTED_BYTE_BLOCK_COUNT if blocks.values.itemsize == 1 else 2
    return not metric.is_absolute and band_count > 1 and block_count >= min_block_count


def _list_arrays(points: IndexedBlocks) -> list[ValueArray | None]:
    return [*points.blocks, *points[1:-1], *(points.projection or ())]


def _assemble_points(arrays: list[Any]) -> IndexedBlocks:
    field_count = len(PointBlocks._fields)
    projection_start = field_count + len(IndexedBlocks._fields) - 2
    points = IndexedBlocks(PointBlocks(*arrays[:field_count]), *arrays[field_count:projection_start])
    return (
        points._replace(projection=ProjectedBoxes(*arrays[projection_start:])) if arrays[projection_start:] else points
    )


def _copy_array(array: ValueArray | None) -> ValueArray | None:
    if array is None:
        return None
    copy = allocate_aligned(array.shape, array.dtype)
    copy[...] = array
    return copy
