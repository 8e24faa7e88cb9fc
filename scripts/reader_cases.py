"""The benchmark's case for the formats of instruments: a pass of distseg's reader beside its library's own read."""

from collections.abc import Iterator
from functools import partial

from timing import Benchmark, Measurement, Row, call_in_subprocess

VOLUME_SIDE = 1024
SLICE_COUNT = 64


def measure_readers(benchmark: Benchmark) -> Iterator[Row]:
    """Each figure is the CPU time of one thread, with the opening of the file and without imports."""
    scene = benchmark.get_scene("six-band", 4 * VOLUME_SIDE, ".zarr")
    files = call_in_subprocess("instrument_reads.write_files", scene, scene.with_suffix(".instruments"), SLICE_COUNT)
    for path, library in files.items():
        ours, theirs = (benchmark.measure_median(partial(_measure_read, name, path)) for name in ("distseg", library))
        yield Row(f"read {path.name}", ours, library, theirs)


def _measure_read(reader_name: str, path: object) -> Measurement:
    return Measurement(call_in_subprocess("instrument_reads.measure_read", reader_name, path), 0)
