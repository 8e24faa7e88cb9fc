"""Points in a GPU's memory, and the partitions that keep them there or stream them from the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distseg.engine.backends.cuda.gpu import DeviceArray, Gpu
from distseg.engine.partitions import HostPartition, load_points
from distseg.kernels.blocks import IndexedBlocks, PointBlocks
from distseg.kernels.lanes import BLOCK_SIZE

INT64 = np.dtype(np.int64)
UINT32 = np.dtype(np.uint32)
MAX_SUM = 2**63 - 1
MAX_SEGMENT_BYTES = 2**32
# These are fractions of the memory limit. What they leave is for one streamed segment, its selection and its masks.
MAX_SEGMENT_FRACTION = 0.08
MAX_UPLOADED_FRACTION = 0.6
MAX_RESIDENT_FRACTION = 0.75  # This includes the selections.


class PointFormat(NamedTuple):
    band_count: int
    dtype: np.dtype[Any]
    is_weighted: bool


class DeviceBlocks(NamedTuple):
    """The arrays of `PointBlocks` on a GPU, in the order of the kernels' arguments."""

    values: DeviceArray  # The unused positions of a selection's last block are uninitialised.
    weights: DeviceArray  # This is one unused row if the points are not weighted.
    sizes: DeviceArray
    boxes: DeviceArray
    totals: DeviceArray
    is_weighted: bool

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self[:-1])


class Piece(NamedTuple):
    """At least one point, on the host or on the GPU."""

    points: HostPartition | DeviceBlocks
    point_format: PointFormat
    block_count: int
    point_count: int
    nbytes: int
    max_sum: int  # No cluster's sum over these points exceeds this.


@dataclass
class Segment:
    """The pieces that one kernel launch processes."""

    pieces: list[Piece]
    max_sum: int
    nbytes: int
    resident_blocks: DeviceBlocks | None = None


class CudaPartition:
    """Pieces that are copied to the GPU on first use. Those that do not fit are copied again for every pass."""

    def __init__(self, pieces: list[Piece], host_partition: HostPartition | None = None, gpu: Gpu | None = None):
        """`gpu` holds the pieces that are not on the host."""
        self.pieces = pieces
        self.host_partition = host_partition
        self.gpu = gpu
        self.point_count = sum(piece.point_count for piece in pieces)
        self.nbytes = sum(piece.nbytes for piece in pieces)
        self.max_sum = sum(piece.max_sum for piece in pieces)
        self._segments: list[Segment] = []

    def __reduce__(self) -> tuple[Any, ...]:
        if self.gpu is None:
            return CudaPartition, (self.pieces, self.host_partition)
        with self.gpu.lock_device():
            return CudaPartition, ([download_piece(self.gpu, piece) for piece in self.pieces],)

    def iterate_segments(self, gpu: Gpu, memory_limit: int) -> Iterator[tuple[DeviceBlocks, Segment]]:
        """Yield all the points on the GPU, one segment at a time."""
        if not self._segments:
            self._segments = group_pieces(self.pieces, min(MAX_SEGMENT_BYTES, MAX_SEGMENT_FRACTION * memory_limit))
        for segment in self._segments:
            blocks = segment.resident_blocks or _concatenate_pieces(gpu, segment.pieces)
            if gpu.allocated_bytes <= MAX_UPLOADED_FRACTION * memory_limit:
                segment.resident_blocks = blocks
            yield blocks, segment


def describe_host_partition(host_partition: HostPartition) -> list[Piece]:
    """Return the piece with the points of `host_partition`, unless it is empty."""
    blocks = load_points(host_partition).blocks
    if not len(blocks.sizes):
        return []
    point_format = PointFormat(blocks.values.shape[1], blocks.values.dtype, blocks.weights is not None)
    max_sum = int(blocks.totals.sum(axis=0).max())
    return [Piece(host_partition, point_format, len(blocks.sizes), blocks.point_count, blocks.nbytes, max_sum)]


def group_pieces(pieces: Sequence[Piece], max_bytes: float) -> list[Segment]:
    """Group `pieces` into few segments, whose sums fit in int64. Only a single piece can exceed `max_bytes`."""
    segments: list[Segment] = []
    for piece in pieces:
        if (
            not segments
            or segments[-1].nbytes + piece.nbytes > max_bytes
            or segments[-1].max_sum > MAX_SUM - piece.max_sum
        ):
            segments.append(Segment([], 0, 0))
        segments[-1].pieces.append(piece)
        segments[-1].max_sum += piece.max_sum
        segments[-1].nbytes += piece.nbytes
    return segments


def allocate_device_blocks(gpu: Gpu, block_count: int, point_format: PointFormat) -> DeviceBlocks:
    """Return uninitialised blocks."""
    band_count, dtype, is_weighted = point_format
    values, weights, sizes, boxes, totals = gpu.allocate_arrays(
        [
            ((block_count, band_count, BLOCK_SIZE), dtype),
            ((block_count if is_weighted else 1, BLOCK_SIZE), UINT32),
            ((block_count,), INT64),
            ((block_count, 2, band_count), dtype),
            ((block_count, band_count + 1), INT64),
        ]
    )
    return DeviceBlocks(values, weights, sizes, boxes, totals, is_weighted)


def download_piece(gpu: Gpu, piece: Piece) -> Piece:
    """Return `piece` with its points on the host."""
    if not isinstance(piece.points, DeviceBlocks):
        return piece
    values, weights, sizes, boxes, totals = map(gpu.download_array, piece.points[:-1])
    blocks = PointBlocks(values, weights if piece.points.is_weighted else None, sizes, boxes, totals)
    return piece._replace(points=IndexedBlocks(blocks))


def _concatenate_pieces(gpu: Gpu, pieces: Sequence[Piece]) -> DeviceBlocks:
    if len(pieces) == 1 and isinstance(pieces[0].points, DeviceBlocks):
        return pieces[0].points
    blocks = allocate_device_blocks(gpu, sum(piece.block_count for piece in pieces), pieces[0].point_format)
    first_block = 0
    for piece in pieces:
        sources = piece.points[:-1] if isinstance(piece.points, DeviceBlocks) else load_points(piece.points).blocks
        for source, destination in zip(sources, blocks[:-1], strict=True):
            if blocks.is_weighted or destination is not blocks.weights:
                gpu.copy_rows(source, destination, first_block)
        first_block += piece.block_count
    return blocks
