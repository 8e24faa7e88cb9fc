"""The script that compares the GPU with the CPU."""

import gpu_benchmark
import pytest
import tifffile
from helpers import make_multispectral_image

from distseg.engine.dataset import create_backend


def test_main_compares_the_gpu_and_each_thread_count(capsys):
    tifffile.imwrite("source.tif", make_multispectral_image(12)[..., :3], photometric="rgb")
    options = ["--side=4", "--k-max=2", "--threads=2", "--repeats=1", "--only", "gpu", "threads"]
    gpu_benchmark.main(["source.tif", *options])
    output = capsys.readouterr().out
    assert output.count("identical results") == 3
    assert "serial share" in output


def test_measure_configuration_exits_if_the_results_differ():
    benchmark = gpu_benchmark.Benchmark(gpu_benchmark.grow_points(make_multispectral_image(12), 20), 3, 1)
    benchmark.measure_configuration("first", create_backend(), 1)
    benchmark.points[0, 0] += 1
    with pytest.raises(SystemExit, match="second: the results differ"):
        benchmark.measure_configuration("second", create_backend(), 1)
