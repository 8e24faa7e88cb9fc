"""The pass in which workers compute a lazy raster and write it to a shared directory. A stopped pass resumes.

Each task divides its chunks into *segments*. After the files of a segment it writes a record with their checksums and
with the states of the accumulators. A later pass with the same key computes only the chunks that have no record.
"""

import itertools
import math
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from numpy.typing import NDArray

from distseg.core.fingerprints import compute_fingerprint
from distseg.core.state_codec import decode_state, encode_state
from distseg.core.windows import ChunkGrid, Window
from distseg.io.destinations.base import PendingOutput
from distseg.io.shared_directory import SharedDirectory
from distseg.scan.context import Accumulators, RunContext, States, merge_states, process_chunk
from distseg.scan.lazy_raster import LazyRaster

MIN_RESUMABLE_CHUNK_COUNT = 16
MIN_SEGMENTS_PER_THREAD = 32  # A killed thread loses only its current segment.
MAX_SEGMENT_BYTES = 2**24  # Before compression.
RECORD_SUFFIX = ".segment"

type ChunkEncoder[T] = Callable[[Window, NDArray[Any]], T]
# A packer turns the encoded chunks of a segment into files, and into an index that `encode_state` accepts.
type SegmentPacker[T] = Callable[[list[T]], tuple[dict[str, bytes], Any]]


class Segment(NamedTuple):
    chunk_indices: list[int]
    checksums: dict[str, int]  # The CRC-32 of each file.
    content_index: Any


class WrittenPass(NamedTuple):
    directory: SharedDirectory
    segments: list[Segment]
    states: States


def run_writing_pass[T](
    raster: LazyRaster,
    encode_chunk: ChunkEncoder[T],
    pack_segment: SegmentPacker[T],
    output: PendingOutput,
    context: RunContext,
) -> WrittenPass:
    """Compute, encode and write every chunk of `raster` that a stopped pass has not already written."""
    plan = context.plan_pass(raster.source, raster.halo)
    grid = plan.grid
    checkpoint = raster.checkpoint if len(grid) >= MIN_RESUMABLE_CHUNK_COUNT else None
    accumulator_names = [type(accumulator).__name__ for accumulator in raster.accumulators]
    name = compute_fingerprint(raster.stage, raster.shape, grid.chunk_shape, accumulator_names)
    directory = output.open_shared_directory(name, checkpoint.key if checkpoint else None)
    results = [([segment], states) for segment, states in _load_segments(directory)] if checkpoint else []
    written_indices = {index for [segment], _ in results for index in segment.chunk_indices}
    if checkpoint and written_indices:
        checkpoint.report_resumption(f"{raster.stage} is done for {len(written_indices):,} of {len(grid):,} chunks")
    chunk_bytes = grid.chunk_pixel_count * raster.dtype.itemsize * math.prod(raster.pixel_shape)
    segment_size = min(MAX_SEGMENT_BYTES // chunk_bytes, len(grid) // (MIN_SEGMENTS_PER_THREAD * plan.thread_count))
    write_batch = _BatchWriter(
        directory, grid, raster.accumulators, pack_segment, max(1, segment_size), is_recorded=bool(checkpoint)
    )
    encode = partial(_encode_with_window, encode_chunk)
    process = partial(process_chunk, raster.compute_chunk, raster.accumulators, encode)
    results += context.map_chunks(raster.stage, raster.source, process, write_batch, raster.halo, written_indices)
    states = reduce(partial(merge_states, raster.accumulators), (states for _, states in results))
    return WrittenPass(directory, [segment for segments, _ in results for segment in segments], states)


@dataclass(frozen=True)
class _BatchWriter[T]:
    directory: SharedDirectory
    grid: ChunkGrid
    accumulators: Accumulators
    pack_segment: SegmentPacker[T]
    segment_size: int  # In chunks.
    is_recorded: bool

    def __call__(self, batch: Iterable[tuple[tuple[Window, T], States]]) -> tuple[list[Segment], States]:
        merge = partial(merge_states, self.accumulators)
        segments = []
        batch_states: States = []
        for items in itertools.batched(batch, self.segment_size, strict=False):
            states = reduce(merge, (states for _, states in items))
            segments.append(self._write_segment([result for result, _ in items], states))
            batch_states = merge(batch_states, states) if batch_states else states
        return segments, batch_states

    def _write_segment(self, chunks: list[tuple[Window, T]], states: States) -> Segment:
        files, content_index = self.pack_segment([encoded for _, encoded in chunks])
        self.directory.write_files(files)
        chunk_indices = [next(self.grid.find_overlapping_chunks(window)).chunk_index for window, _ in chunks]
        segment = Segment(chunk_indices, {name: zlib.crc32(data) for name, data in files.items()}, content_index)
        if self.is_recorded:
            record = encode_state((segment, states))
            self.directory.write_files({f"{uuid.uuid4().hex}.{zlib.crc32(record)}{RECORD_SUFFIX}": record})
        return segment


def _encode_with_window[T](encode_chunk: ChunkEncoder[T], window: Window, values: NDArray[Any]) -> tuple[Window, T]:
    return window, encode_chunk(window, values)


def _load_segments(directory: SharedDirectory) -> Iterator[tuple[Segment, States]]:
    """Yield the intact segments. A task that ran twice has recorded some chunks twice, and only one record counts."""
    names = set(directory.list_files())
    record_names = sorted(name for name in names if name.endswith(RECORD_SUFFIX))
    seen_indices: set[int] = set()
    for record_name, record in zip(record_names, directory.read_files(record_names), strict=True):
        if not record_name.endswith(f".{zlib.crc32(record)}{RECORD_SUFFIX}"):
            continue
        try:
            segment, states = decode_state(record)
        except ValueError:
            continue
        files = segment.checksums.items()
        if seen_indices.isdisjoint(segment.chunk_indices) and all(
            name in names and directory.is_intact(name, checksum) for name, checksum in files
        ):
            seen_indices.update(segment.chunk_indices)
            yield segment, states
