import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import get_fit_results, make_multispectral_image, read_labels

import distseg

FIELDS = [("A1", "0"), ("A1", "1"), ("B12", "0")]
IMAGES = [make_multispectral_image(32, seed)[..., :2] for seed in range(3)]


def write_plate(version="0.5", well_paths=("A/1", "B/12")):
    def create_group(path, **metadata):
        attributes = {"ome": {"version": version, **metadata}} if version == "0.5" else metadata
        return zarr.create_group(Path("plate.ome.zarr", path), zarr_format=zarr_format, attributes=attributes)

    zarr_format = 3 if version == "0.5" else 2
    create_group("", plate={"wells": [{"path": path} for path in well_paths]}, **{"bioformats2raw.layout": 3})
    create_group("A/1", well={"images": [{"path": "0"}, {"path": "1"}]})
    create_group("B/12", well={"images": [{"path": "0"}]})
    multiscale = {"axes": [{"name": name} for name in "cyx"], "datasets": [{"path": "0"}]}
    for (well, field), image in zip(FIELDS, IMAGES, strict=True):
        group = create_group(f"{well[0]}/{well[1:]}/{field}", multiscales=[multiscale])
        group.create_array("0", data=np.moveaxis(image, -1, 0))
    return "plate.ome.zarr"


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_batch_fits_fields_of_plate_and_names_their_wells(version):
    outcomes = distseg.batch([write_plate(version)], "out", shared=True, tables=True, k=3)
    assert [(outcome.well, outcome.field, outcome.status) for outcome in outcomes] == [(*key, "done") for key in FIELDS]
    model = distseg.Model.load("out/shared.model.json")
    assert get_fit_results(model) == get_fit_results(distseg.fit(np.vstack(IMAGES), k=3))
    summary = map(json.loads, Path("out/summary.jsonl").read_text().splitlines())
    for (well, field), image, entry in zip(FIELDS, IMAGES, summary, strict=True):
        assert (entry["well"], entry["field"]) == (well, field)
        np.testing.assert_array_equal(read_labels(f"out/plate_{well}_{field}.tif"), model.predict(image))
        table = pd.read_csv(f"out/plate_{well}_{field}.csv", dtype={"field": str})
        assert table.iloc[:, :3].values.tolist() == [[well, field, label] for label in (1, 2, 3)]
    outcomes = distseg.batch(["plate.ome.zarr/A/1/"], "out", shared=True, tables=True, k=3)
    assert [(outcome.well, outcome.status) for outcome in outcomes] == [("A1", "skipped")] * 2


def test_batch_continues_after_missing_well():
    write_plate()
    shutil.rmtree("plate.ome.zarr/A/1")
    outcomes = distseg.batch(["plate.ome.zarr"], "out", k=2)
    assert [(outcome.well, outcome.status) for outcome in outcomes] == [("A1", "failed"), ("B12", "done")]
    assert "plate.ome.zarr/A/1 does not exist" in outcomes[0].error


def test_batch_refuses_well_path_outside_plate():
    with pytest.raises(distseg.InputError, match="does not list its wells"):
        distseg.batch([write_plate(well_paths=["../other"])], "out")


def test_fit_refuses_plate_with_both_remedies():
    with pytest.raises(distseg.InputError, match=r"is a plate; use `distseg batch`.*plate.ome.zarr/A/1/0"):
        distseg.fit(write_plate())
