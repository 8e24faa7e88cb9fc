"""Files that released versions wrote keep opening, and the same options keep giving the same results."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

import distseg

STORED = Path(__file__).parent / "stored" / "0.2.0"
CASES = {
    "default": ("uint16", {"k_max": 6}),
    "rgb": ("uint8", {"k_max": 6}),
    "float": ("float32", {"k_max": 4, "index": "davies-bouldin"}),
    "sample": ("uint16", {"k": 3, "sample": 400, "seed": 7, "init": "kmeans++", "bands": [3, 1]}),
    "median": ("uint16", {"k": 3, "centre": "median", "distance": "absolute"}),
    "standardize": ("uint16", {"k": 4, "clip": 2, "standardize": True}),
    "derived": ("uint16", {"k": 4, "pca": 2, "context": 1, "spatial": 0.5}),
    "space": ("uint8", {"k": 3, "space": "ohta"}),
}
BATCHES = {
    "batch-separate": {"k_max": 4, "bands": "1,2", "majority": 1, "tables": True},
    "batch-shared": {"k": 3, "shared": True, "standardize": True},
}


def write_scene(dtype, path=None, seed=0):
    """Write a 24 x 32 x 3 TIFF by integer arithmetic, so that its bytes are the same on every platform."""
    index = np.arange(24 * 32 * 3).reshape(24, 32, 3) + seed
    values = (index * index * 7919 % 41 + (index // 24 % 4) * [50, 30, 60]).astype(dtype)
    path = Path(path or f"{dtype}.tif")
    tifffile.imwrite(path, values / np.float32(7) if dtype == "float32" else values, photometric="rgb", metadata=None)
    return path


def write_batch_scenes():
    paths = [write_scene("uint16", f"{name}.tif", seed) for seed, name in enumerate("ab")]
    for path in paths:
        os.utime(path, (1e9, 1e9))
    return paths


def copy_stored_batch(name):
    """Copy a batch directory here. Its files keep the modification times that its summary implies."""
    shutil.copytree(STORED / name, name)
    summary = Path(name, "summary.jsonl")
    summary.write_text(summary.read_text().replace("WORKING_DIRECTORY", json.dumps(os.getcwd())[1:-1]))
    for path in Path(name).iterdir():
        os.utime(path, (1.5e9, 1.5e9))


def hash_labels(labels):
    return hashlib.sha256(np.ascontiguousarray(labels)).hexdigest()


def assert_contains(actual, expected):
    """Later releases may add keys. PCA and norms may differ in the last bit between processors."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"notes"}:
            assert_contains(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == (pytest.approx(expected, rel=1e-9) if isinstance(expected, float) else expected)


def read_expected(name):
    return json.loads((STORED / f"{name}.expected.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_segment_reproduces_released_results(name):
    dtype, options = CASES[name]
    result = distseg.segment(write_scene(dtype), "labels.tif", **options)
    expected = read_expected(name)
    assert hash_labels(tifffile.imread("labels.tif")) == expected["labels"]
    # Version 0.2.0 called an unnamed red band "band_1" here, but "red" in the class table.
    summary = json.dumps(expected["summary"])
    for number, colour in enumerate(["red", "green", "blue"], 1):
        summary = summary.replace(f"band_{number}", colour)
    assert_contains(result.model.summary(), json.loads(summary))


@pytest.mark.parametrize("name", CASES)
def test_released_model_opens_whole_and_gives_its_labels(name):
    model = distseg.Model.load(STORED / f"{name}.model.json")
    expected = read_expected(name)
    assert_contains(model.summary(), expected["summary"])
    assert hash_labels(model.predict(write_scene(CASES[name][0]))) == expected["labels"]


@pytest.mark.parametrize("name", BATCHES)
def test_released_batch_directory_is_not_redone(name):
    copy_stored_batch(name)
    outcomes = distseg.batch(write_batch_scenes(), name, **BATCHES[name])
    assert [outcome.status for outcome in outcomes] == ["skipped", "skipped"]
    assert Path(name, "a.tif").read_bytes() == (STORED / name / "a.tif").read_bytes()


def test_batch_summary_keeps_released_keys():
    distseg.batch(write_batch_scenes(), "labels", **BATCHES["batch-separate"])
    actual, expected = (
        json.loads((directory / "summary.jsonl").read_text().splitlines()[0])
        for directory in (Path("labels"), STORED / "batch-separate")
    )
    assert actual.keys() >= expected.keys()
    assert [actual[key] for key in ("scene", "status", "k")] == [expected[key] for key in ("scene", "status", "k")]
