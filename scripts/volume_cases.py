"""The benchmark's cases for a volume and for a time series."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from timing import Benchmark, Measurement, Row, call_in_subprocess, measure_process

VOLUME_SIDE = 1024
SERIES_SIDE = 2048
DATE_COUNT = 24
MEMORY_LIMIT = "1GB"


def measure_call(
    benchmark: Benchmark, function_name: str, source: Path, output_name: str, **options: Any
) -> Measurement:
    """Time a function of the Python API as a process."""
    arguments = f"{str(source)!r}, {str(benchmark.directory / output_name)!r}, overwrite=True, **{options!r}"
    program = f"import distseg; distseg.{function_name}({arguments})"
    return benchmark.measure_median(partial(measure_process, ["-c", program]))


def measure_volume(benchmark: Benchmark) -> Iterator[Row]:
    side = VOLUME_SIDE // benchmark.options.shrink
    volume = benchmark.directory / f"volume-{side}.zarr"
    plane = benchmark.directory / f"plane-{math.isqrt(side**3)}.zarr"
    for path, shape in [(volume, (side,) * 3), (plane, (math.isqrt(side**3),) * 2)]:
        if not path.exists():
            call_in_subprocess("volume_scenes.write_phases", shape, path)
    peer = (
        "sample-then-label",
        benchmark.measure_peer("sample-then-label", volume, benchmark.directory / "peer.zarr", "z"),
    )
    command = benchmark.measure_distseg(["segment", volume], "volume.zarr", f"--memory-limit={MEMORY_LIMIT}")
    yield Row(f"sweep and labels within 1 GB, {volume.name}", command, *peer)
    yield Row(
        "the same in Python", measure_call(benchmark, "segment", volume, "api.zarr", memory_limit=MEMORY_LIMIT), *peer
    )
    if not call_in_subprocess(
        "volume_scenes.are_labels_equal", *(benchmark.directory / name for name in ("volume.zarr", "api.zarr"))
    ):
        raise SystemExit("the labels of volume.zarr and api.zarr differ")
    flat = benchmark.measure_distseg(["segment", plane], "plane.zarr", f"--memory-limit={MEMORY_LIMIT}")
    yield Row("the same command", command, f"as many pixels in 2-D, {plane.name}", flat)


def measure_series(benchmark: Benchmark) -> Iterator[Row]:
    side = SERIES_SIDE // benchmark.options.shrink
    series = benchmark.directory / f"dates-{side}"
    if not series.exists():
        call_in_subprocess("volume_scenes.write_dates", benchmark.options.multispectral, side, DATE_COUNT, series)
    options = {"stack": "t", "time": "features"}
    task_path = benchmark.directory / "task.npz"
    iteration_count = call_in_subprocess("save_sweep_task", series, 25, task_path, options)
    peer_measurement = benchmark.measure_peer("scikit-learn", task_path)
    peer = f"scikit-learn, {int(task_path.with_suffix('.iterations').read_text()):,}", peer_measurement
    command = benchmark.measure_distseg(["fit", series], "model.json", "--stack=t", "--time=features")
    yield Row(f"--time features, {DATE_COUNT} {series.name}, {iteration_count:,} iterations", command, *peer)
    yield Row("the same in Python", measure_call(benchmark, "fit", series, "model.json", **options), *peer)
