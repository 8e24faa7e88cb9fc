"""Kill runs, or their workers, at random moments, and check that each ends with the outputs of an undisturbed run.

A run that loses a worker must continue. A run that receives SIGKILL is started again with the same command.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

STAGES = ("reading", "sweeping", "labelling")
LABELS_NAME = "labels.tif"
TABLE_NAME = "classes.csv"
OUTPUT_NAMES = (LABELS_NAME, "labels.model.json", TABLE_NAME)
CLUSTER_ARGUMENTS = ("--cluster", str(Path(__file__).resolve().parents[1] / "cluster_configs" / "local.yaml"))


class Fault(NamedTuple):
    description: str
    is_distributed: bool
    kills_worker: bool


FAULTS = (
    Fault("a worker", is_distributed=True, kills_worker=True),
    Fault("a run on threads", is_distributed=False, kills_worker=False),
    Fault("a run on workers", is_distributed=True, kills_worker=False),
)


@dataclass(frozen=True)
class SegmentCommand:
    arguments: list[str]
    output_directory: Path

    def start_process(self) -> subprocess.Popen[str]:
        """Start the run in a process group of its own, which SIGKILL can end as a whole."""
        self.output_directory.mkdir(exist_ok=True)
        outputs = ["-o", str(self.output_directory / LABELS_NAME), "--table", str(self.output_directory / TABLE_NAME)]
        command = [sys.executable, "-m", "distseg", "segment", *self.arguments, *outputs]
        return subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
        )

    def measure_stages(self) -> dict[str, float]:
        """Run without a fault, and return the seconds of each stage."""
        start_times: dict[str, float] = {}
        with self.start_process() as process:
            for line in process.stderr or ():
                start_times.setdefault(parse_stage(line), time.monotonic())
        if process.returncode:
            raise SystemExit(f"the undisturbed run with the arguments {self.arguments} failed")
        end_times = [*(start_times[stage] for stage in STAGES[1:]), start_times.get("overviews", time.monotonic())]
        return {stage: end_time - start_times[stage] for stage, end_time in zip(STAGES, end_times, strict=True)}

    def read_outputs(self) -> dict[str, bytes]:
        paths = (self.output_directory / name for name in OUTPUT_NAMES)
        return {path.name: path.read_bytes() for path in paths if path.exists()}


def parse_stage(line: str) -> str:
    """Return the stage that a progress line names."""
    word = line.split()[0] if line.strip() else ""
    return "reading" if word in ("counting", "measuring") else word


def kill_worker(client_pid: int, generator: random.Random) -> bool:
    """Kill one of the client's worker processes, and return whether it still had any."""
    with suppress(psutil.Error, IndexError):
        children = psutil.Process(client_pid).children()
        generator.choice([child for child in children if "spawn_main" in " ".join(child.cmdline())]).kill()
        return True
    return False


def inject_fault(
    command: SegmentCommand,
    fault: Fault,
    stage: str,
    delay: float,
    expected: dict[str, bytes],
    generator: random.Random,
) -> str | None:
    """Return how the run recovered, or None if it had finished `delay` seconds after the start of `stage`."""
    with command.start_process() as process:
        assert process.stderr
        next(line for line in process.stderr if parse_stage(line) == stage)
        time.sleep(delay)
        if fault.kills_worker:
            is_injected = kill_worker(process.pid, generator)
        else:
            os.killpg(process.pid, signal.SIGKILL)
            is_injected = True
        messages = process.stderr.read()
    if not command.read_outputs().items() <= expected.items():
        raise SystemExit("an incomplete file had the name of an output")
    if not is_injected or (not fault.kills_worker and LABELS_NAME in command.read_outputs()):
        return None
    if not fault.kills_worker:
        with command.start_process() as process:
            _, messages = process.communicate()
    if process.returncode or command.read_outputs() != expected:
        raise SystemExit(f"the outputs differ, with exit status {process.returncode}:\n{messages}")
    if sorted(os.listdir(command.output_directory)) != sorted(OUTPUT_NAMES):
        raise SystemExit(f"temporary files remain: {os.listdir(command.output_directory)}")
    resumptions = [line for line in messages.splitlines() if line.startswith("Resumed")]
    return resumptions[-1] if resumptions else "It continued." if fault.kills_worker else "It started again."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments are those of `distseg segment`.")
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--fault-seed", type=int, default=0)
    options, arguments = parser.parse_known_args()
    generator = random.Random(options.fault_seed)
    with tempfile.TemporaryDirectory() as directory:
        commands = {
            False: SegmentCommand(arguments, Path(directory, "threads")),
            True: SegmentCommand([*arguments, *CLUSTER_ARGUMENTS], Path(directory, "workers")),
        }
        stage_seconds = {is_distributed: command.measure_stages() for is_distributed, command in commands.items()}
        expected = commands[False].read_outputs()
        for index in range(options.faults):
            fault = FAULTS[index % len(FAULTS)]
            stage = STAGES[(index + index // len(FAULTS)) % len(STAGES)]
            command = commands[fault.is_distributed]
            delay = stage_seconds[fault.is_distributed][stage]
            recovery = None
            while not recovery:
                shutil.rmtree(command.output_directory)
                delay = generator.uniform(0, delay)
                recovery = inject_fault(command, fault, stage, delay, expected, generator)
            print(f"{index + 1}. Killed {fault.description} {delay:.2f} s into {stage}. {recovery}", flush=True)
    print(f"All {options.faults} ended with identical outputs.")


if __name__ == "__main__":
    main()
