import functools
import json
import operator
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import make_multispectral_image, make_rgb_image

import distseg
from distseg.models.migrations import MIGRATIONS
from distseg.models.schema import VERSION
from distseg.models.serialization import parse_model

STORED = Path(__file__).parents[1] / "stored"
ALL_FEATURES = {"space": "ycbcr", "clip": 1, "standardize": True, "pca": 2, "context": 1, "spatial": 0.1}
REMOVED = object()


@pytest.fixture(scope="module")
def model_text():
    return distseg.fit(make_rgb_image(), k=3, **ALL_FEATURES).to_json()


def generate_key_paths(node, path=()):
    """Yield the path of every key of a document, and of the first item of every list."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys if isinstance(node, dict) or path[-1:] == ("transforms",) else keys[:1]:
        yield (*path, key)
        yield from generate_key_paths(node[key], (*path, key))


def write_modified_model(text, key_path, value):
    document = json.loads(text)
    parent = functools.reduce(operator.getitem, key_path[:-1], document)
    if value is REMOVED:
        del parent[key_path[-1]]
    else:
        parent[key_path[-1]] = value
    Path("model.json").write_text(json.dumps(document))
    return "model.json"


@pytest.mark.parametrize(
    ("image", "options"),
    [(make_multispectral_image(), {}), (make_multispectral_image() / 3, {}), (make_rgb_image(), ALL_FEATURES)],
    ids=["uint16", "float", "features"],
)
def test_loaded_model_labels_as_segment_does_at_any_k(image, options):
    model = distseg.fit(image, k_max=9, **options)
    model.save("model.json")
    loaded = distseg.Model.load("model.json")
    assert loaded.to_json() == model.to_json()
    assert loaded.summary() == model.summary()
    np.testing.assert_array_equal(loaded.predict(image, k=8), distseg.segment(image, k=8, **options).labels)


def test_load_migrates_version_1():
    model = distseg.Model.load(STORED / "v1.model.json")
    assert (model.k, model.centres.tolist(), model.counts.tolist()) == (2, [[1.5, 10], [8, 20.25]], [2, 2])
    assert model.predict(np.array([[[8, 20], [1, 10]]]), band_axis=-1).values.tolist() == [[2, 1]]


def test_load_migrates_version_2():
    model = distseg.Model.load(STORED / "v2.model.json")
    assert model.centres.tolist() == [[11, 21, 29], [202.5, 42.5, 49]]
    assert (model.settings.space, model.settings.outliers) == ("ycbcr", "keep")
    image = np.array([[[10, 20, 30], [12, 22, 28], [200, 40, 50], [205, 45, 48]]] * 2, np.uint8)
    assert model.predict(image, band_axis=2).values.tolist() == [[1, 1, 2, 2]] * 2


@pytest.mark.parametrize("version", range(1, VERSION))
def test_migration_gives_valid_document_of_next_version(version):
    document = json.loads((STORED / f"v{version}.model.json").read_text())
    migrated = MIGRATIONS[version](document) | {"version": version + 1}
    assert parse_model(migrated).summary() == parse_model(document).summary()


@pytest.mark.parametrize(("text", "message"), [("", "is not JSON"), ("[1]", "is not a distseg model")])
def test_load_refuses_other_file(text, message):
    Path("model.json").write_text(text)
    with pytest.raises(distseg.InputError, match=f"model.json {message}"):
        distseg.Model.load("model.json")


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [
        (("version",), 99, "format version 99, from a newer distseg"),
        (("version",), 0, "`version` must be from 1 to 3, not 0"),
        (("k",), 9, "consecutive values of K that include 9, not [2, 3]"),
        (("bands",), REMOVED, "missing required field `bands`"),
        (("bands", 0), REMOVED, "`rgb` must order three bands"),
        (("bands", 0, "scale"), 0, "`scale` of a band must not be 0"),
        (("bands", 0, "dtype"), "object", "at `$.bands[0].dtype`"),
        (("settings", "context"), 2, "but `settings` selects"),
        (("settings", "init"), "best", "init='best' is invalid"),
        (("stored_options", "majority"), -1, "majority=-1 is invalid"),
        (("transforms", 0, "limits", 0), REMOVED, "`limits` must have the shape (2, 3), not (1, 3)"),
        (("transforms", 1, "rgb"), [0, 1, 7], "`rgb` of the colour space must order three bands"),
        (("transforms", 2, "deviation", 0), 0, "`deviation` must be positive"),
        (("transforms", 3, "axes", 0), REMOVED, "`axes` must have the shape (2, 3)"),
        (("steps",), None, "`steps` must have the shape (6,), not None"),
        (("sweep", 0, "fitted", 0, 0), None, "array of finite numbers - at `$.sweep[0].fitted`"),
        (("sweep", 0, "fitted"), [[0] * 6] * 2, "two centres of K = 2 are equal"),
        (("sweep", 0, "sizes", 0), 0, "at `$.sweep[0].sizes[0]`"),
        (("sweep", 1, "parent"), 2, "`parent` of K = 3 must be below 2"),
        (("sweep", 1, "averages"), None, "`averages` must have the shape (3, 3)"),
    ],
)
def test_load_names_damaged_key(model_text, key_path, value, message):
    with pytest.raises(distseg.InputError, match=r"model\.json") as refusal:
        distseg.Model.load(write_modified_model(model_text, key_path, value))
    assert message in str(refusal.value)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_load_raises_only_input_error_for_any_damaged_key(model_text, version):
    text = model_text if version == VERSION else (STORED / f"v{version}.model.json").read_text()
    refusal_count = 0
    for key_path in generate_key_paths(json.loads(text)):
        for value in (REMOVED, None, "text", -1, []):
            try:
                distseg.Model.load(write_modified_model(text, key_path, value)).summary()
            except distseg.InputError:
                refusal_count += 1
    assert refusal_count > 100


def test_loading_model_imports_neither_numba_nor_dask():
    code = (
        "import sys; from distseg.models.serialization import load_model; load_model(sys.argv[1]).summary();"
        "print(sorted({'numba', 'dask'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, STORED / "v2.model.json"], text=True).strip() == "[]"
