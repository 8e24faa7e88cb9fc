"""HTTP and S3, from servers on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import boto3
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from helpers import UTM, find_free_port, make_multispectral_image, run_cli, start_local_cluster, write_image
from PIL import Image

import distseg
from distseg.core.chunk import read_chunk
from distseg.core.options import InputOptions
from distseg.core.windows import get_full_window
from distseg.io.readers.source import open_source

IMAGE = make_multispectral_image(200)
NAMES = ["a.tif", "a.zarr", "a.ome.tif"]


def wait_until_listening(port, timeout=60):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.05)
    raise TimeoutError(f"nothing listens on port {port} after {timeout} s")


def serve_in_process(*arguments):
    """Yield the address of a server. It needs its own process, since GDAL awaits some answers with the GIL held."""
    port = find_free_port()
    command = [sys.executable, *map(str, arguments), str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until_listening(port)
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()


def read_values(url, **options):
    raster = open_source(url, InputOptions(**options))
    return read_chunk(raster, get_full_window(raster.shape)).values


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("served")
    write_image(path / "a.tif", IMAGE, tiled=True, blockxsize=64, blockysize=64, **UTM)
    zarr.create_array(path / "a.zarr", data=IMAGE, chunks=(100, 100, 6))
    tifffile.imwrite(path / "a.ome.tif", IMAGE.transpose(2, 0, 1), metadata={"axes": "CYX"})
    return path


@pytest.fixture(scope="module")
def http_address(directory):
    yield from serve_in_process(Path(__file__).with_name("faulty_server.py"), directory)


@pytest.fixture(scope="module")
def s3_address():
    yield from serve_in_process("-m", "moto.server", "-H", "127.0.0.1", "-p")


@pytest.fixture(scope="module")
def s3_settings(s3_address, directory):
    client = boto3.client("s3", endpoint_url=f"http://{s3_address}")
    client.create_bucket(Bucket="scenes")
    for file in filter(Path.is_file, directory.rglob("*")):
        client.put_object(Bucket="scenes", Key=file.relative_to(directory).as_posix(), Body=file.read_bytes())
    gdal_settings = {"AWS_S3_ENDPOINT": s3_address, "AWS_HTTPS": "NO", "AWS_VIRTUAL_HOSTING": "FALSE"}
    return {**gdal_settings, "AWS_ENDPOINT_URL": f"http://{s3_address}"}


@pytest.fixture(scope="module")
def scheduler(s3_settings):
    with start_local_cluster(1, env=s3_settings) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(autouse=True)
def shorten_retry_delay(monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.001")


@pytest.mark.parametrize("name", NAMES)
def test_client_and_workers_read_urls(name, http_address, s3_settings, scheduler):
    expected = distseg.fit(IMAGE, k=3).summary()["sweep"]
    assert distseg.fit(f"http://{http_address}/ok/{name}", k=3, scheduler=scheduler).summary()["sweep"] == expected
    arguments = ["-o", "labels.tif", "-k", 3, "--json", "--scheduler", scheduler]
    process = run_cli("segment", f"s3://scenes/{name}", *arguments, env=os.environ | s3_settings)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["sweep"] == expected


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("path", ["flaky/{}", "signed/{}?signature=a%2Bb&version=1"])
def test_read_survives_transient_failures_and_keeps_query(name, path, http_address):
    url = f"http://{http_address}/{path.format(name)}"
    np.testing.assert_array_equal(read_values(url), IMAGE)
    assert open_source(url, InputOptions()).files == (url,)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mode", ["down", "data-down"])
def test_lasting_failure_is_run_error_with_answer_of_server(name, mode, http_address):
    with pytest.raises(distseg.RunError, match=f"{name} answered HTTP 503 Service Unavailable"):
        read_values(f"http://{http_address}/{mode}/{name}")


@pytest.mark.parametrize("name", NAMES)
def test_refused_connection_is_run_error(name):
    with pytest.raises(distseg.RunError, match="the connection to"):
        read_values(f"http://127.0.0.1:{find_free_port()}/{name}")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("directory_name", ["ok/missing", "signed"])
def test_missing_or_forbidden_object_is_named_without_credentials(name, directory_name, http_address):
    with pytest.raises(distseg.InputError, match=name) as error:
        read_values(f"http://user:hunter2@{http_address}/{directory_name}/{name}?token=hunter2")
    assert "hunter2" not in str(error.value)
    assert "damaged" not in str(error.value)


def test_changed_url_is_read_again(directory, http_address):
    for band_index in range(2):
        write_image(directory / "changing.tif", IMAGE[..., band_index], **UTM)
        np.testing.assert_array_equal(
            read_values(f"http://{http_address}/ok/changing.tif")[..., 0], IMAGE[..., band_index]
        )


def test_unconsolidated_group_needs_band_names(directory, http_address):
    dataset = xr.Dataset(
        {"signal": (("y", "x"), IMAGE[..., 0])}, {"y": -10.0 * np.arange(200), "x": 10.0 * np.arange(200)}
    )
    dataset.to_zarr(directory / "group.zarr", consolidated=False)
    url = f"http://{http_address}/ok/group.zarr"
    with pytest.raises(distseg.InputError, match=r"no consolidated metadata.*bands="):
        read_values(url)
    assert open_source(url, InputOptions(bands="signal")).georeference.transform == (10, 0, -5, 0, -10, 5)


@pytest.mark.parametrize("name", ["rotated.png", "rotated.webp"])
def test_orientation_of_remote_picture_is_applied(name, directory, http_address):
    exif = Image.Exif()
    exif[tifffile.TIFF.TAGS["Orientation"]] = 6
    picture = IMAGE[:30, :, :3].astype(np.uint8)
    Image.fromarray(picture).save(directory / name, exif=exif, lossless=True)
    url = f"http://{http_address}/signed/{name}?signature=a%2Bb&version=1"
    np.testing.assert_array_equal(read_values(url), np.rot90(picture, -1))
