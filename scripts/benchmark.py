"""Time distseg beside its peers, as whole processes on the same cores, and print the ratios.

Scenes are grown from the given images, or from a generated one. All the cases need about 30 GB of disk.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from map_cases import compare_large_maps, compare_maps
from product_cases import measure_area, measure_mosaic, measure_product
from quality_cases import measure_preset, measure_refinement
from reader_cases import measure_readers
from timing import Benchmark, Measurement, Row, call_in_subprocess, measure_process
from volume_cases import measure_series, measure_volume

MEMORY_LIMIT = ("--memory-limit", "1GB")
LOCAL_CLUSTER = ("--cluster", Path(__file__).resolve().parents[1] / "cluster_configs" / "local.yaml")
# For each option: the kind of scene, and the kind on which a plain run has as many features.
OPTION_CASES = {
    **{
        f"--init {name}": ("six-band", "six-band")
        for name in ("histogram", "equalized-histogram", "kmeans++", "random")
    },
    # Calinski-Harabasz and the elbow come with every run. Each Dunn index takes the passes of one of these three.
    **{
        f"--index {name}": ("six-band", "six-band")
        for name in ("davies-bouldin", "silhouette", "dunn-11", "dunn-43", "dunn-53")
    },
    **dict.fromkeys(["--centre median", "--distance absolute", "--clip 1", "--standardize"], ("six-band", "six-band")),
    "--pca 6": ("six-band", "six-band"),
    "--context 2": ("six-band", "12-band"),
    "--spatial 0.5": ("six-band", "8-band"),
    **dict.fromkeys(
        ["--majority 2", "--painted {}/painted.tif", "--table {}/table.csv", "--report {}/report.html"],
        ("six-band", "six-band"),
    ),
    **{f"--space {name}": ("rgb", "rgb") for name in ("lab", "hsv", "ycbcr", "ohta", "od", "he", "hdab")},
}


def compare_sweep(benchmark: Benchmark, scene: Path, k_max: int = 25, peers: tuple[str, ...] = ()) -> Iterator[Row]:
    """Compare a sweep with scikit-learn's, and with those of further `peers`."""
    task_path = benchmark.directory / "task.npz"
    iteration_count = call_in_subprocess("save_sweep_task", scene, k_max, task_path)
    measurement = benchmark.measure_distseg(["fit", scene], "model.json", f"--k-max={k_max}")
    for peer in ("scikit-learn", *peers):
        python = benchmark.options.superkmeans_python if peer == "superkmeans" else sys.executable
        peer_measurement = benchmark.measure_peer(peer, task_path, python=python)
        # In float32 a peer may need more iterations, or cycle until its limit.
        peer_iteration_count = int(task_path.with_suffix(".iterations").read_text())
        work = f"sweep to {k_max}, {scene.stem}, {iteration_count:,} iterations"
        yield Row(work, measurement, f"{peer}, {peer_iteration_count:,}", peer_measurement)


def compare_with_sampling(benchmark: Benchmark, scene: Path) -> Row:
    measurement = benchmark.measure_distseg(["segment", scene], "exact.zarr")
    peer_measurement = benchmark.measure_peer("sample-then-label", scene, benchmark.directory / "peer.zarr")
    return Row(f"sweep and labels, {scene.name}", measurement, "sample-then-label", peer_measurement)


def compare_apply(benchmark: Benchmark, scene: Path) -> Row:
    """Apply the model that `compare_with_sampling` left."""
    measurement = benchmark.measure_distseg(["apply", benchmark.directory / "exact.model.json", scene], "applied.zarr")
    peer_measurement = benchmark.measure_peer("read-write", scene, benchmark.directory / "peer.zarr")
    return Row(f"apply, {scene.name}", measurement, "read and write", peer_measurement)


def measure_sweep(benchmark: Benchmark) -> Iterator[Row]:
    yield from compare_sweep(benchmark, benchmark.get_scene("six-band", 2048, ".tif"))
    yield from compare_sweep(benchmark, benchmark.get_scene("rgb", 512, ".tif"))


def measure_bands(benchmark: Benchmark) -> Iterator[Row]:
    for kind in ("float32", "13-band"):
        yield from compare_sweep(benchmark, benchmark.get_scene(kind, 2048, ".tif"))


def measure_hyperspectral(benchmark: Benchmark) -> Iterator[Row]:
    peers = ("superkmeans",) if benchmark.options.superkmeans_python else ()
    yield from compare_sweep(benchmark, benchmark.get_scene("200-band", 512, ".tif"), peers=peers)


def measure_unusual(benchmark: Benchmark) -> Iterator[Row]:
    for kind in ("mostly-nodata", "thin", "gradient", "noise"):
        yield from compare_sweep(benchmark, benchmark.get_scene(kind, 1024, ".tif"), 10)


def measure_given(benchmark: Benchmark) -> Iterator[Row]:
    for scene in benchmark.options.sweep_scenes:
        yield from compare_sweep(benchmark, scene)
    for scene in benchmark.options.large_scenes:
        yield compare_with_sampling(benchmark, scene)


def measure_slide(benchmark: Benchmark) -> Iterator[Row]:
    scene = benchmark.get_scene("rgb", 32_768, ".zarr")
    yield (exact := compare_with_sampling(benchmark, scene))
    cog = benchmark.measure_distseg(["segment", benchmark.get_scene("rgb", 32_768, ".tif")], "cog.tif", *MEMORY_LIMIT)
    yield Row("the same, TIFF to COG within 1 GB", cog, "Zarr to Zarr", exact.measurement)
    yield compare_apply(benchmark, scene)
    benchmark.verify_equal_labels("exact.zarr", "cog.tif", "applied.zarr")


def measure_satellite(benchmark: Benchmark) -> Iterator[Row]:
    scene = benchmark.get_scene("six-band", 10_980, ".zarr")
    yield (exact := compare_with_sampling(benchmark, scene))
    sampled = benchmark.measure_distseg(["segment", scene], "sampled.zarr", "--sample", "1000000")
    yield exact._replace(work="the same with --sample 1000000", measurement=sampled)
    workers = benchmark.measure_distseg(["segment", scene], "workers.zarr", *LOCAL_CLUSTER)
    yield Row("every pixel, on two worker processes", workers, "threads", exact.measurement)
    yield compare_apply(benchmark, scene)
    benchmark.verify_equal_labels("exact.zarr", "workers.zarr", "applied.zarr")


def measure_scaling(benchmark: Benchmark) -> Iterator[Row]:
    def divide_by_iterations(measurement: Measurement, name: str) -> Measurement:
        sweep = json.loads((benchmark.directory / f"{name}.model.json").read_text())["sweep"]
        seconds = measurement.seconds / sum(entry["iterations"] for entry in sweep)
        return measurement._replace(seconds=seconds, baseline=None)

    small_scene = benchmark.get_scene("six-band", 5829, ".zarr")
    scene = benchmark.get_scene("six-band", 18_432, ".zarr")
    unlimited = benchmark.measure_distseg(["segment", scene], "unlimited.zarr", "-k", "6")
    limited = benchmark.measure_distseg(["segment", scene], "limited.zarr", "-k", "6", *MEMORY_LIMIT)
    yield Row(f"-k 6 within 1 GB, {scene.name}", limited, "in memory", unlimited)
    benchmark.verify_equal_labels("unlimited.zarr", "limited.zarr")
    small = benchmark.measure_distseg(["segment", small_scene], "small.zarr", "-k", "6", *MEMORY_LIMIT)
    yield Row(
        "the same, per iteration",
        divide_by_iterations(limited, "limited"),
        "a tenth of the pixels",
        divide_by_iterations(small, "small"),
    )


def measure_threads(benchmark: Benchmark) -> Iterator[Row]:
    scene = benchmark.get_scene("six-band", 5829, ".zarr")
    single = benchmark.measure_distseg(["segment", scene], "labels.zarr", "--workers=1")
    for thread_count in (2, 4, 8, 16):
        if thread_count <= max(2, os.process_cpu_count() or 2):
            measurement = benchmark.measure_distseg(["segment", scene], "labels.zarr", f"--workers={thread_count}")
            yield Row(f"sweep and labels on {thread_count} threads, {scene.name}", measurement, "one thread", single)


def measure_dask_ml(benchmark: Benchmark) -> Iterator[Row]:
    scene = benchmark.get_scene("six-band", 4096, ".zarr")
    (iteration_count, seconds), (peer_iteration_count, peer_seconds) = call_in_subprocess("compare_dask_ml", scene, 8)
    work = f"-k 8 on two worker processes, in process, {scene.stem}, {iteration_count} iterations"
    yield Row(work, Measurement(seconds, 0), f"dask-ml, {peer_iteration_count}", Measurement(peer_seconds, 0))


def measure_options(benchmark: Benchmark) -> Iterator[Row]:
    def measure_option(kind: str, option: str) -> Measurement:
        arguments = (word.format(benchmark.directory) for word in option.split())
        command = ["segment", benchmark.get_scene(kind, 8192, ".zarr")]
        return benchmark.measure_distseg(command, "labels.zarr", "--k-max=4", *MEMORY_LIMIT, *arguments)

    plain_runs: dict[str, Measurement] = {}
    for option, (kind, plain_kind) in OPTION_CASES.items():
        if plain_kind not in plain_runs:
            plain_runs[plain_kind] = measure_option(plain_kind, "")
        work = f"{option.partition(' {')[0]}, {kind}"
        yield Row(work, measure_option(kind, option), f"plain, {plain_kind}", plain_runs[plain_kind])


def measure_formats(benchmark: Benchmark) -> Iterator[Row]:
    """K is small, so that reading is a large part of the time."""
    for kind, side in [("six-band", 8192), ("rgb", 4096)]:
        scene = benchmark.get_scene(kind, side, ".zarr")
        paths = call_in_subprocess("convert_to_layouts", scene, scene.with_suffix(".layouts"))
        measurements = {
            layout: benchmark.measure_distseg(["segment", path], f"{layout}.tif", "-k", "4", *MEMORY_LIMIT)
            for layout, path in paths.items()
        }
        fastest = min(measurements, key=measurements.__getitem__)
        for layout, measurement in measurements.items():
            yield Row(f"{layout}, {scene.stem}", measurement, fastest, measurements[fastest])
        benchmark.verify_equal_labels(*(f"{layout}.tif" for layout in paths if not layout.startswith("lossy")))


def measure_startup(benchmark: Benchmark) -> Iterator[Row]:
    show_help = benchmark.measure_median(partial(measure_process, ["-m", "distseg", "--help"]))
    yield Row("--help", show_help, "Python alone", benchmark.measure_median(partial(measure_process, ["-c", ""])))
    command = ["segment", benchmark.get_scene("rgb", 512, ".tif")]
    later_run = benchmark.measure_distseg(command, "labels.tif")
    arguments = benchmark.build_command(command, "labels.tif")
    first_run = benchmark.measure_median(
        lambda: measure_process(arguments, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=benchmark.directory))
    )
    yield Row("sweep and labels, rgb-512", later_run, "the first run, which compiles", first_run)


def measure_batch(benchmark: Benchmark) -> Iterator[Row]:
    options = benchmark.options
    scenes = call_in_subprocess(
        "write_small_scenes", options.multispectral, 100 // options.shrink, benchmark.directory / "small"
    )
    loop = benchmark.measure_peer("api-loop", benchmark.directory / "looped", *scenes)
    for description, arguments in [("", ()), (", on two worker processes", LOCAL_CLUSTER)]:
        measurement = benchmark.measure_distseg(["batch", *scenes], "batch", *arguments, expected_status=3)
        yield Row(
            f"batch of {len(scenes)} scenes of 128², one corrupt{description}", measurement, "the API in a loop", loop
        )


def measure_maps(benchmark: Benchmark) -> Iterator[Row]:
    return map(Row._make, compare_maps(benchmark))


def measure_large_maps(benchmark: Benchmark) -> Iterator[Row]:
    return map(Row._make, compare_large_maps(benchmark))


CASES = {
    "sweep": measure_sweep,
    "bands": measure_bands,
    "hyperspectral": measure_hyperspectral,
    "slide": measure_slide,
    "satellite": measure_satellite,
    "product": measure_product,
    "area": measure_area,
    "mosaic": measure_mosaic,
    "volume": measure_volume,
    "series": measure_series,
    "given": measure_given,
    "scaling": measure_scaling,
    "threads": measure_threads,
    "dask-ml": measure_dask_ml,
    "batch": measure_batch,
    "unusual": measure_unusual,
    "options": measure_options,
    "refinement": measure_refinement,
    "preset": measure_preset,
    "maps": measure_maps,
    "large-maps": measure_large_maps,
    "formats": measure_formats,
    "readers": measure_readers,
    "startup": measure_startup,
}


def format_row(row: Row, repeat_count: int) -> str:
    def format_measurement(measurement: Measurement) -> list[str]:
        seconds = f"{measurement.seconds:.3g}{' (once)' * (measurement.run_count < repeat_count)}"
        return [seconds, f"{measurement.peak_megabytes:,.0f}" if measurement.peak_megabytes else ""]

    cells = [row.work, *format_measurement(row.measurement), row.peer, *format_measurement(row.peer_measurement)]
    cells.append(f"{row.peer_measurement.seconds / row.measurement.seconds:.3g}")
    if baseline := row.measurement.baseline:
        cells += [*format_measurement(baseline), f"{baseline.seconds / row.measurement.seconds:.3g}"]
    return f"| {' | '.join(cells)} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    paths: dict[str, Any] = {"nargs": "+", "type": Path, "default": []}
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--multispectral", metavar="IMAGE", help="unsigned 16-bit bands to grow scenes from")
    parser.add_argument("--rgb", metavar="IMAGE", help="a picture to grow slides from")
    parser.add_argument("--sweep-scenes", metavar="IMAGE", help="to sweep as they are, beside scikit-learn", **paths)
    parser.add_argument("--large-scenes", metavar="ZARR", help="to segment as they are, beside sampling", **paths)
    parser.add_argument("--directory", type=Path, help="keep the scenes here, and reuse those that exist")
    parser.add_argument("--baseline", metavar="CHECKOUT", help="also run each distseg command from this checkout")
    parser.add_argument("--superkmeans-python", metavar="PYTHON", help="an interpreter that has superkmeans")
    parser.add_argument("--repeats", type=int, default=3, help="report the median of this many runs")
    parser.add_argument("--max-repeated-seconds", type=float, default=float("inf"), help="run anything slower once")
    parser.add_argument("--shrink", type=int, default=1, help="divide every side by this, for a quick run")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    headings = ["work", "seconds", "peak MB", "peer", "its seconds", "its peak MB", "times as fast"]
    headings += ["baseline seconds", "its peak MB", "times as fast"] if options.baseline else []
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        for case in options.cases:
            for row in CASES[case](Benchmark(options, directory)):
                print(format_row(row, options.repeats), flush=True)


if __name__ == "__main__":
    main()
