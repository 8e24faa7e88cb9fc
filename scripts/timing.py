"""Times commands as whole processes, for the benchmark."""

import argparse
import importlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

# These variables pin OpenBLAS to older kernels, which would slow the peers.
ENVIRONMENT = {key: value for key, value in os.environ.items() if key not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
PEERS_SCRIPT = Path(__file__).with_name("peers.py")


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float  # The peak resident memory of the largest process.
    run_count: int = 1
    baseline: Measurement | None = None  # The same command in another checkout.


class Row(NamedTuple):
    work: str
    measurement: Measurement
    peer: str
    peer_measurement: Measurement


def call_in_subprocess(function_name: str, *args: Any) -> Any:
    """Call a function of scenes.py, or ``module.function``, in another process: children inherit peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_call_function, function_name, *args).result()


def _call_function(function_name: str, *args: Any) -> Any:
    module_name, _, name = function_name.rpartition(".")
    return getattr(importlib.import_module(module_name or "scenes"), name)(*args)


def measure_process(
    arguments: Sequence[Any], expected_status: int = 0, python: str = sys.executable, **variables: str
) -> Measurement:
    """Run Python with `arguments` and the environment `variables`."""
    start_time = time.perf_counter()
    # -P keeps the working directory off the module path, so that PYTHONPATH selects the checkout.
    with subprocess.Popen(
        [python, "-P", *arguments], env=ENVIRONMENT | variables, stdout=subprocess.DEVNULL
    ) as process:
        _, wait_status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode != expected_status:
        raise SystemExit(f"failed: {' '.join(map(str, arguments))}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measurement(time.perf_counter() - start_time, peak_bytes / 1e6)


class Benchmark:
    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options = options
        self.directory = directory

    def get_scene(self, kind: str, side: int, suffix: str) -> Path:
        side //= self.options.shrink
        path = self.directory / f"{kind}-{side}{suffix}"
        if not path.exists():
            source = self.options.rgb if kind == "rgb" else self.options.multispectral
            call_in_subprocess("grow_scene", source, kind, side, path)
        return path

    def build_command(self, command: Sequence[Any], output_name: str, *options: Any) -> list[Any]:
        return ["-m", "distseg", *command, "-o", self.directory / output_name, "--overwrite", "--quiet", *options]

    def measure_distseg(self, command: Sequence[Any], output_name: str, *options: Any, **settings: Any) -> Measurement:
        baseline = None
        if self.options.baseline:
            arguments = self.build_command(command, f"baseline-{output_name}", *options)
            baseline = self.measure_median(
                partial(measure_process, arguments, PYTHONPATH=self.options.baseline, **settings)
            )
        arguments = self.build_command(command, output_name, *options)
        return self.measure_median(partial(measure_process, arguments, **settings))._replace(baseline=baseline)

    def measure_peer(self, name: str, *arguments: Any, **settings: Any) -> Measurement:
        return self.measure_median(partial(measure_process, [PEERS_SCRIPT, name, *arguments], **settings))

    def measure_median(self, measure_once: Callable[[], Measurement]) -> Measurement:
        """Return the median run, which discards a first run that had to compile or to read from the disk."""
        measurements = [measure_once()]
        if measurements[0].seconds < self.options.max_repeated_seconds:
            measurements += [measure_once() for _ in range(self.options.repeats - 1)]
        return sorted(measurements)[(len(measurements) - 1) // 2]._replace(run_count=len(measurements))

    def verify_equal_labels(self, *output_names: str) -> None:
        if len({call_in_subprocess("hash_labels", self.directory / name) for name in output_names}) > 1:
            raise SystemExit(f"the labels of {', '.join(output_names)} differ")
