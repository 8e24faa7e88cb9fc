"""Check that the GPU's sweep equals the CPU's, and time it against the CPU's threads and against other libraries.

The script drives the engine directly, on points in host memory, so it also runs on Python 3.12 without Dask or GDAL.
Without a GPU, `--only threads` measures the CPU's scaling.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray

from distseg.engine.dataset import Backend, PartitionedPoints, build_partition, create_backend
from distseg.engine.kmeans import run_kmeans
from distseg.engine.partitions import PartitionSize
from distseg.kernels.metric import DistanceMetric
from distseg.method.sweep import KMeansResult, run_sweep, split_cluster
from distseg.runtime.executor import ThreadExecutor

PARTS = ("gpu", "streaming", "peers", "threads")
BLOCK_SIDE = 1024
NOISE = 12
MAX_PARTITION_POINTS = 2**23  # This is the memory planner's limit.
PEER_ITERATION_COUNT = 3
MAX_REPEATED_SECONDS = 12


class SweepRun(NamedTuple):
    results: list[KMeansResult]
    partitioning_seconds: float
    sweep_seconds: float
    serial_seconds: float  # The part of both that lies outside rounds with several tasks.

    @property
    def total_seconds(self) -> float:
        return self.partitioning_seconds + self.sweep_seconds


class RoundTimingExecutor(ThreadExecutor):
    """Adds up the time of the rounds that several threads could share."""

    parallel_seconds = 0.0

    def _map_handles[T](self, function: Callable[[Any], T], values: Sequence[Any]) -> list[T]:
        start_time = time.perf_counter()
        results = super()._map_handles(function, values)
        if len(values) > 1:
            self.parallel_seconds += time.perf_counter() - start_time
        return results


def grow_points(source: NDArray[Any], side: int) -> NDArray[Any]:
    """Return the (point, band) values of a scene whose blocks are `source` with their own shift, gain and noise."""
    lengths = [min(BLOCK_SIDE, side - start) for start in range(0, side, BLOCK_SIDE)]

    def generate_block(seed: int) -> NDArray[Any]:
        generator = np.random.default_rng(seed)
        axes = zip(source.shape[:2], divmod(seed, len(lengths)), strict=True)
        rows, columns = ((generator.integers(size) + np.arange(lengths[index])) % size for size, index in axes)
        values: NDArray[Any] = source[rows].take(columns, axis=1) * np.float32(generator.uniform(0.95, 1.05))
        values += generator.integers(-NOISE, NOISE, values.shape, np.int8, endpoint=True)
        return values.clip(0, np.iinfo(source.dtype).max).astype(source.dtype).reshape(-1, source.shape[2])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.concatenate(list(pool.map(generate_block, range(len(lengths) ** 2))))


def measure_sweep(points: NDArray[Any], k_max: int, backend: Backend, thread_count: int) -> SweepRun:
    """Partition `points`, and sweep K from 1 to `k_max`. The sweep's time includes the copy to the GPU."""
    band_count = points.shape[1]
    metric = DistanceMetric(np.zeros(band_count), np.ones(band_count))
    partition_count = -(-len(points) // (MAX_PARTITION_POINTS * thread_count)) * thread_count
    start_time = time.perf_counter()
    with RoundTimingExecutor(thread_count) as executor:
        partitions, sizes = executor.persist_results(
            lambda piece: build_partition(backend, metric, len(piece), None, [(piece, None)]),
            np.array_split(points, partition_count),
        )
        size = PartitionSize(*map(sum, zip(*sizes, strict=True)))
        max_value = np.iinfo(points.dtype).max
        dataset = PartitionedPoints(executor, partitions, size, metric, max_value, size.nbytes, backend, backend.tuning)
        sweep_start_time = time.perf_counter()

        def run_from(centres: NDArray[np.float64]) -> KMeansResult:
            return run_kmeans(dataset, centres, lambda _: None)

        results = [run_from(np.zeros((1, band_count)))]
        results += run_sweep(
            run_from, results[0], lambda _, last: split_cluster(last, metric.feature_weights), range(2, k_max + 1)
        )
        end_time = time.perf_counter()
    serial_seconds = end_time - start_time - executor.parallel_seconds
    return SweepRun(results, sweep_start_time - start_time, end_time - sweep_start_time, serial_seconds)


def serialize_results(run: SweepRun) -> list[Any]:
    return [
        (result.iterations, [array.tobytes() for array in (result.centres, *result.moments)]) for result in run.results
    ]


def estimate_peer_seconds(points: NDArray[Any], results: list[KMeansResult]) -> dict[str, float]:
    """Time a few iterations from each K's initial centres, and scale them to the exact sweep's iteration count.

    A peer's iterations all cost the same. Its compilation, its setup and the copy to the GPU are not counted.
    """
    torch = import_module("torch")
    device_points = torch.from_numpy(points).cuda().float()
    seconds = {}
    for name, run_peer in import_module("gpu_peers").list_installed_peers().items():
        seconds[name] = 0.0
        for previous, result in pairwise(results):
            centres = torch.from_numpy(split_cluster(previous, np.ones(points.shape[1]))).cuda().float()
            durations = []
            for iteration_count in 1, 1, 1 + PEER_ITERATION_COUNT:
                start_time = time.perf_counter()
                run_peer(device_points, centres, iteration_count)
                durations.append(time.perf_counter() - start_time)
            seconds[name] += (durations[2] - durations[1]) / PEER_ITERATION_COUNT * result.iterations
    return seconds


class Benchmark:
    """Measures configurations, and exits if one's results differ from the first one's."""

    def __init__(self, points: NDArray[Any], k_max: int, repeat_count: int) -> None:
        self.points = points
        self.k_max = k_max
        self.repeat_count = repeat_count
        self.expected: list[Any] | None = None

    def compile_kernels(self, backend: Backend, thread_count: int) -> None:
        measure_sweep(self.points, 3, backend, thread_count)

    def measure_configuration(self, name: str, backend: Backend, thread_count: int) -> SweepRun:
        """Print and return the median run. A configuration is repeated only if its runs are short."""
        runs = [measure_sweep(self.points, self.k_max, backend, thread_count)]
        while len(runs) < self.repeat_count and runs[0].total_seconds < MAX_REPEATED_SECONDS:
            runs.append(measure_sweep(self.points, self.k_max, backend, thread_count))
        self.expected = self.expected or serialize_results(runs[0])
        if any(serialize_results(run) != self.expected for run in runs):
            sys.exit(f"{name}: the results differ from those of the first configuration.")
        runs.sort(key=lambda run: run.total_seconds)
        median = runs[len(runs) // 2]
        print(
            f"{name}: partitioning {median.partitioning_seconds:.2f} s + sweep {median.sweep_seconds:.2f} s = "
            f"{median.total_seconds:.2f} s ({runs[0].total_seconds:.2f} to {runs[-1].total_seconds:.2f} in "
            f"{len(runs)} runs), {sum(result.iterations for result in median.results)} iterations, identical results",
            flush=True,
        )
        return median


def report_gpu(benchmark: Benchmark, parts: Sequence[str], cpu_run: SweepRun, thread_count: int) -> None:
    backend: Any = create_backend("cuda")
    name = backend.open_device()
    benchmark.compile_kernels(backend, thread_count)
    run = benchmark.measure_configuration(name, backend, thread_count)
    print(f"  time: {run.total_seconds:.2f} s (target for 10,980 x 10,980 x 6 on an H100: at most 3)")
    print(
        f"  speed-up over {thread_count} threads: {cpu_run.total_seconds / run.total_seconds:.2f}, or "
        f"{cpu_run.sweep_seconds / run.sweep_seconds:.2f} for the sweep alone (target for 16 threads: at least 3)"
    )
    if "peers" in parts:
        for peer, seconds in estimate_peer_seconds(benchmark.points, run.results).items():
            print(f"  speed-up over {peer} ({seconds:.0f} s): {seconds / run.total_seconds:.0f} (target: at least 10)")
    if "streaming" in parts:
        limited_backend = type(backend)(memory_limit=benchmark.points.nbytes)
        benchmark.measure_configuration(f"{name}, streaming", limited_backend, thread_count)


def report_scaling(benchmark: Benchmark, cpu_run: SweepRun, thread_count: int) -> None:
    runs = {thread_count: cpu_run, 1: benchmark.measure_configuration("1 thread", create_backend(), 1)}
    print(f"  serial share: {runs[1].serial_seconds / runs[1].total_seconds:.1%} (target: under 2%)")
    for count in (2**exponent for exponent in range(1, (thread_count - 1).bit_length())):
        runs[count] = benchmark.measure_configuration(f"{count} threads", create_backend(), count)
    speed_ups = (f"{count}: {runs[1].total_seconds / runs[count].total_seconds:.2f}" for count in sorted(runs))
    print(f"  speed-up by thread count: {', '.join(speed_ups)} (target for 16 threads: at least 12)")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a TIFF image of unsigned integers, with several bands")
    parser.add_argument("--side", type=int, default=10_980, help="the side of the grown scene")
    parser.add_argument("--k-max", type=int, default=25)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args(arguments)
    source = tifffile.imread(options.source)
    source = np.moveaxis(source, np.argmin(source.shape), -1)
    benchmark = Benchmark(grow_points(source, options.side), options.k_max, options.repeats)
    print(f"{options.side} x {options.side} x {source.shape[2]} {source.dtype}, K up to {options.k_max}")
    benchmark.compile_kernels(create_backend(), options.threads)
    cpu_run = benchmark.measure_configuration(f"{options.threads} threads", create_backend(), options.threads)
    if set(options.only) != {"threads"}:
        report_gpu(benchmark, options.only, cpu_run, options.threads)
    if "threads" in options.only:
        report_scaling(benchmark, cpu_run, options.threads)


if __name__ == "__main__":
    main()
