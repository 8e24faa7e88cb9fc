import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_benchmark_prints_ratio_to_each_peer():
    script = Path(__file__).parents[1] / "scripts" / "benchmark.py"
    command = [sys.executable, script, "--cases", "sweep", "slide", "--shrink", "64", "--repeats", "1"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    rows = [line.strip("| ").split(" | ") for line in lines]
    peers = [row[3].split(",")[0] for row in rows]
    assert peers == ["scikit-learn", "scikit-learn", "sample-then-label", "Zarr to Zarr", "read and write"]
    for _, seconds, peak_megabytes, _, peer_seconds, _, ratio in rows:
        assert float(ratio) == pytest.approx(float(peer_seconds) / float(seconds), rel=0.02)
        assert int(peak_megabytes) > 50
