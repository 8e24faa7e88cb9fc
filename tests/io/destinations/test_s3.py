"""Outputs in S3, on a moto server on loopback."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import zarr
from helpers import UTM, find_free_port, make_multispectral_image, start_local_cluster, write_image

import distseg
from distseg.core.paths import S3Path
from distseg.io.atomic import write_atomically
from distseg.io.s3 import get_s3_filesystem, list_objects
from distseg.io.writers.registry import RASTER_WRITERS

LABELS = np.arange(400, dtype=np.uint16).reshape(20, 20) % 3


def wait_for_port(port, timeout=60):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")


@pytest.fixture(scope="module")
def environment():
    port = find_free_port()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_S3_ENDPOINT": f"127.0.0.1:{port}",
        "AWS_HTTPS": "NO",
        "AWS_VIRTUAL_HOSTING": "FALSE",
    }
    # The server has its own process, because GDAL waits for some responses with the GIL held.
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            for name, value in variables.items():
                patch.setenv(name, value)
            wait_for_port(port)
            yield variables
        finally:
            server.terminate()


@pytest.fixture
def bucket(environment, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.fspath(tmp_path_factory.mktemp("temporary")))
    name = uuid.uuid4().hex
    get_s3_filesystem().mkdir(name)
    return S3Path(name)


def read_objects(prefix):
    return {name: get_s3_filesystem().cat_file((prefix / name).location) for name in list_objects(prefix)}


def read_local_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def upload_scene(bucket, image):
    get_s3_filesystem().put_file(write_image("a.tif", image, tiled=True, **UTM), (bucket / "a.tif").location)
    return str(bucket / "a.tif")


def test_two_workers_read_and_write_s3_like_a_single_process(bucket, environment):
    scene = upload_scene(bucket, make_multispectral_image(300))

    def write_outputs(prefix, **options):
        outputs = {"table": f"{prefix}/a.csv", "report": f"{prefix}/a.html", "painted": f"{prefix}/painted.tif"}
        model = distseg.segment(scene, f"{prefix}/labels.tif", k=3, chunks=256, **outputs, **options).model
        for writer in RASTER_WRITERS:
            distseg.apply(model, scene, f"{prefix}/a [1]{writer.suffixes[0]}", chunks=256, **options)
        distseg.convert(scene, f"{prefix}/copy.zarr", chunks=256, **options)
        model.save(f"{prefix}/saved.json")

    Path("expected").mkdir()
    write_outputs("expected", workers=1)
    with start_local_cluster(2, env=environment) as cluster:
        write_outputs(bucket / "out", scheduler=cluster.scheduler_address)
    actual = read_objects(bucket / "out")
    # The report's commands name the outputs.
    actual["a.html"] = actual["a.html"].replace(str(bucket / "out").encode(), b"expected")
    assert actual == read_local_files("expected")
    assert not list(Path(tempfile.gettempdir()).glob(".distseg*"))


@pytest.mark.parametrize("name", ["a.png", "a.zarr"])
def test_existing_output_is_replaced_only_with_overwrite(bucket, name):
    labels = distseg.segment(write_image("scene.tif", make_multispectral_image(), **UTM), k=2).labels
    distseg.write(labels, str(bucket / name))
    with pytest.raises(distseg.InputError, match="exists; pass overwrite=True"):
        distseg.write(LABELS, str(bucket / name))
    distseg.write(LABELS, str(bucket / name), overwrite=True)
    Path("expected").mkdir()
    distseg.write(LABELS, f"expected/{name}")
    assert read_objects(bucket) == read_local_files("expected")


def test_overwrite_replaces_neither_an_input_nor_a_foreign_store(bucket):
    scene = upload_scene(bucket, make_multispectral_image())
    get_s3_filesystem().pipe_file((bucket / "project.zarr/measurements/0").location, b"mine")
    expected = read_objects(bucket)
    for source in (scene, scene.replace("s3://", "/vsis3/")):
        with pytest.raises(distseg.InputError, match="is the input"):
            distseg.segment(source, scene, overwrite=True)
    with pytest.raises(distseg.InputError, match="holds files that distseg did not write"):
        distseg.segment(scene, str(bucket / "project.zarr"), overwrite=True)
    assert read_objects(bucket) == expected


def test_missing_bucket_is_refused_before_the_work(bucket):
    stages = []
    with pytest.raises(distseg.InputError, match=r"s3://missing/.* cannot be written .* check the bucket"):
        distseg.segment(make_multispectral_image(), "s3://missing/a.tif", progress=stages.append)
    assert not stages


def test_interrupted_store_upload_cannot_be_opened_and_is_replaced_without_overwrite(bucket):
    target = bucket / "a.zarr"
    with pytest.raises(distseg.RunError), write_atomically([target], overwrite=False) as [output]:
        zarr.create_group(output.path, zarr_format=2).create_array("labels", shape=(2,), chunks=(1,), dtype="u1")
        directory = output.open_shared_directory("pass")
        directory.write_files({"labels/0": b"chunk"})
        output.add_members(directory, ["labels/0", "labels/1"])  # The copy of the second chunk fails.
    assert list_objects(target) == ["labels/0"]
    distseg.write(LABELS, str(target))
    assert {name.partition("/")[0] for name in list_objects(bucket)} == {"a.zarr"}
    np.testing.assert_array_equal(distseg.open_raster(str(target), nodata="none")[..., 0], LABELS)


def test_stopped_run_publishes_nothing_and_resumes_labelling(bucket, caplog):
    scene = upload_scene(bucket, np.tile(make_multispectral_image(), (9, 9, 1)))
    options = {"k": 2, "chunks": 256, "sample": 1000}

    def interrupt_overviews(status):
        if status.stage == "overviews":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), caplog.at_level(logging.WARNING):
        distseg.segment(scene, str(bucket / "out/a.tif"), progress=interrupt_overviews, **options)
    assert f" and {bucket}/out/.distseg-" in caplog.text
    assert all(name.startswith(".distseg-") for name in list_objects(bucket / "out"))
    result = distseg.segment(scene, str(bucket / "out/a.tif"), **options)
    assert result.notes[-1] == "Resumed from a checkpoint: labelling is done for 16 of 16 chunks."
    Path("expected").mkdir()
    distseg.segment(scene, "expected/a.tif", **options)
    assert read_objects(bucket / "out") == read_local_files("expected")
