"""Random access to a gzip file."""

import threading
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Self

lazy from zlib_ng import zlib_ng

GZIP_WINDOW_BITS = 31
INPUT_BYTES = 2**15
MIN_SEEK_POINT_SPACING = 2**20  # In decompressed bytes. A point takes up to 80 kB of memory.
MAX_SEEK_POINT_COUNT = 2**9
MAX_RECENT_STREAM_COUNT = 128


@dataclass
class _Stream:
    """The state of decompression after `position` bytes of output."""

    position: int = 0
    file_offset: int = 0
    decompressor: Any = field(default_factory=lambda: zlib_ng.decompressobj(GZIP_WINDOW_BITS))

    def copy(self) -> Self:
        return replace(self, decompressor=self.decompressor.copy())

    def decompress_piece(self, file: BinaryIO, max_byte_count: int) -> bytes:
        """Return the next bytes, of which there may be none. zlib verifies the checksum at the end of a member."""
        if self.decompressor.eof:
            self.decompressor = zlib_ng.decompressobj(GZIP_WINDOW_BITS)
        file.seek(self.file_offset)
        if not (data := file.read(INPUT_BYTES)):
            raise EOFError(f"it ends after {self.position:,} decompressed bytes")
        piece: bytes = self.decompressor.decompress(data, max_byte_count)
        remainder = self.decompressor.unused_data if self.decompressor.eof else self.decompressor.unconsumed_tail
        self.file_offset += len(data) - len(remainder)
        self.position += len(piece)
        return piece


class SeekableGzipFile:
    """A read resumes at the nearest state that an earlier one has saved. Several threads may read at once.

    `byte_count` is the end of the last read that is expected, which also verifies the checksum.
    """

    def __init__(self, path: str, byte_count: int) -> None:
        self._path = path
        self._byte_count = byte_count
        self._spacing = max(MIN_SEEK_POINT_SPACING, byte_count // MAX_SEEK_POINT_COUNT)
        self._seek_points = {0: _Stream()}  # At most one for each interval of `_spacing`.
        self._recent_streams = deque[_Stream](maxlen=MAX_RECENT_STREAM_COUNT)  # Where reads have ended.
        self._lock = threading.Lock()

    def read_bytes(self, offset: int, byte_count: int) -> bytes:
        with open(self._path, "rb", buffering=0) as file:
            stream = self._seek_stream(file, offset)
            pieces = []
            while (remaining_count := offset + byte_count - stream.position) > 0:
                pieces.append(stream.decompress_piece(file, remaining_count))
            with self._lock:
                self._recent_streams.append(stream.copy())
                self._save_seek_point(stream)
            while offset + byte_count == self._byte_count and not stream.decompressor.eof:
                stream.decompress_piece(file, MIN_SEEK_POINT_SPACING)
        return b"".join(pieces)

    def _seek_stream(self, file: BinaryIO, offset: int) -> _Stream:
        """The lock keeps threads from each decompressing the same long prefix."""
        with self._lock:
            streams = (*self._seek_points.values(), *self._recent_streams)
            earlier_streams = (stream for stream in streams if stream.position <= offset)
            stream = max(earlier_streams, key=lambda stream: stream.position).copy()
            while stream.position < offset:
                stream.decompress_piece(file, min(offset - stream.position, MIN_SEEK_POINT_SPACING))
                self._save_seek_point(stream)
            return stream

    def _save_seek_point(self, stream: _Stream) -> None:
        if (interval_index := stream.position // self._spacing) not in self._seek_points:
            self._seek_points[interval_index] = stream.copy()
