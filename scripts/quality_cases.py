"""The benchmark's cases for the Gaussian refinement and the thematic preset."""

import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from timing import Benchmark, Measurement, Row, call_in_subprocess
lazy import numpy as np
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.mixture import GaussianMixture

lazy import distseg

CLASS_COUNT = 8
PEER_ITERATION_COUNTS = (1, 1, 3)  # The first fit is not used, because it loads libraries.


def time_refinement_iteration(path: Path) -> float:
    """Return the mean seconds of an iteration, from the progress that a fit reports."""
    times = []

    def record_time(status: distseg.Status) -> None:
        if status.stage == "refining":
            times.append(time.perf_counter())

    distseg.fit(path, k=CLASS_COUNT, refine="gaussian", progress=record_time)
    return (times[-1] - times[0]) / (len(times) - 1)


def time_mixture_iteration(path: Path) -> float:
    """Return the seconds of an iteration on float32, as the difference of two fits, which cancels their set-up."""
    values = distseg.open_raster(path).values
    points = values.reshape(-1, values.shape[-1]).astype(np.float32)
    means = distseg.fit(path, k=CLASS_COUNT).centres
    covariance = np.cov(points.T) / CLASS_COUNT
    start = {"means_init": means, "precisions_init": [np.linalg.inv(covariance)] * CLASS_COUNT}
    seconds = []
    for iteration_count in PEER_ITERATION_COUNTS:
        weights = np.full(CLASS_COUNT, 1 / CLASS_COUNT)
        mixture = GaussianMixture(CLASS_COUNT, tol=0, max_iter=iteration_count, weights_init=weights, **start)
        start_time = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mixture.fit(points)
        seconds.append(time.perf_counter() - start_time)
    return (seconds[-1] - seconds[-2]) / (PEER_ITERATION_COUNTS[-1] - PEER_ITERATION_COUNTS[-2])


def measure_refinement(benchmark: Benchmark) -> Iterator[Row]:
    scene = benchmark.get_scene("six-band", 2048, ".tif")

    def measure_iteration(function_name: str) -> Measurement:
        return Measurement(call_in_subprocess(f"quality_cases.{function_name}", scene), 0)

    measurement, peer_measurement = (
        benchmark.measure_median(partial(measure_iteration, function.__name__))
        for function in (time_refinement_iteration, time_mixture_iteration)
    )
    work = f"one iteration of --refine gaussian, K = {CLASS_COUNT}, {scene.stem}"
    yield Row(work, measurement, "GaussianMixture", peer_measurement)
    large_scene = benchmark.get_scene("six-band", 8192, ".zarr")
    measure = partial(benchmark.measure_distseg, ["segment", large_scene, f"-k{CLASS_COUNT}", "--refine=gaussian"])
    limited = measure("limited.tif", "--memory-limit=600MB")
    yield Row(f"--refine gaussian within 600 MB, {large_scene.stem}", limited, "in memory", measure("refined.tif"))
    benchmark.verify_equal_labels("limited.tif", "refined.tif")


def measure_preset(benchmark: Benchmark) -> Iterator[Row]:
    for kind, side in [("six-band", 2048), ("six-band", 4096), ("rgb", 2048), ("rgb", 8192), ("200-band", 512)]:
        scene = benchmark.get_scene(kind, side, ".zarr" if side > 2048 else ".tif")
        measure = partial(benchmark.measure_distseg, ["segment", scene], "labels.tif")
        yield Row(f"--preset thematic, {scene.stem}", measure("--preset=thematic"), "a default run", measure())
