"""The memory limit covers the whole process."""

import subprocess
import sys

import numpy as np
import pytest
import zarr
from helpers import make_multispectral_image

# A child inherits its parent's peak in getrusage, so the process reports its own from /proc.
MEASURED_RUN = """
import atexit, pathlib, runpy
atexit.register(lambda: pathlib.Path("status").write_text(pathlib.Path("/proc/self/status").read_text()))
runpy.run_module("distseg", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_segment_stays_below_memory_limit_when_points_exceed_it():
    tile = make_multispectral_image(512)
    image = zarr.create_array(
        "scene.zarr", shape=(6144, 6144, 6), chunks=tile.shape, dtype=tile.dtype, compressors=None
    )
    for row, column in np.ndindex(12, 12):
        image.blocks[row, column] = tile + np.uint16(row + column)
    arguments = ["segment", "scene.zarr", "-k", "3", "-o", "labels.tif", "--table", "t.csv", "--memory-limit", "600MB"]
    subprocess.run([sys.executable, "-c", MEASURED_RUN, *arguments], check=True)
    with open("status") as status:
        [peak_kibibytes] = [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
    assert image.nbytes > 450e6
    assert peak_kibibytes * 1024 < 600e6
