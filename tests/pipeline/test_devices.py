"""`device="cuda"` from the public interfaces."""

import os
import sys

import numpy as np
import pytest
from helpers import UTM, make_multispectral_image, read_labels, run_cli, write_image

import distseg

IMAGE = make_multispectral_image(12)[:8][..., 2:4]
NO_GPU = os.environ | {"NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}


def assert_same_model(model, expected):
    assert model.k == expected.k
    for k, clustering in expected.sweep.items():
        np.testing.assert_array_equal(model.sweep[k].fitted, clustering.fitted)
        assert (model.sweep[k].iterations, model.sweep[k].intra) == (clustering.iterations, clustering.intra)


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (IMAGE.astype(np.float32) / 7, {"init": "kmeans++"}),
        (IMAGE.astype(np.int16) - 2000, {"centre": "median", "index": "davies-bouldin"}),
    ],
    ids=["float32", "int16 with medians"],
)
def test_fit_on_cuda_equals_the_cpu(image, options):
    options = {"k_max": 3, "band_axis": -1, **options}
    assert_same_model(distseg.fit(image, device="cuda", **options), distseg.fit(image, **options))


def test_fit_on_cuda_workers_equals_the_cpu(cluster):
    options = {"k_max": 2, "band_axis": -1, "chunks": 8}
    model = distseg.fit(IMAGE, device="cuda", scheduler=cluster.scheduler_address, **options)
    assert_same_model(model, distseg.fit(IMAGE, **options))


def test_cli_segments_on_cuda():
    process = run_cli(
        "segment", write_image("scene.tif", IMAGE, **UTM), "-o", "labels.tif", "--k-max", 3, "--device", "cuda"
    )
    assert process.returncode == 0, process.stderr
    np.testing.assert_array_equal(read_labels("labels.tif"), distseg.segment("scene.tif", k_max=3).labels)


@pytest.mark.skipif(sys.platform != "linux", reason="the test extra installs the driver's bindings on Linux only")
@pytest.mark.parametrize(("command", "output"), [("segment", "labels.tif"), ("batch", "labels")])
def test_cli_names_the_cause_without_a_gpu(command, output):
    scene = write_image("scene.tif", IMAGE, **UTM)
    process = run_cli(command, scene, "-o", output, "--device", "cuda", env=NO_GPU)
    message = " ".join(process.stderr.split())
    assert process.returncode == 2
    assert "--device cuda, but this machine has no usable GPU." in message
    assert "No NVIDIA driver was found" in message or "CUDA_ERROR_NO_DEVICE" in message
    assert "Traceback" not in message
