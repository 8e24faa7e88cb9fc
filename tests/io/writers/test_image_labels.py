import json
from pathlib import Path

import numpy as np
import pytest
import zarr
from helpers import make_multispectral_image
from ome_zarr_models import v04, v05

import distseg

VOLUME = np.stack([make_multispectral_image(40, seed)[..., :2] for seed in range(4)]).transpose(3, 0, 1, 2)[None]
AXES = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}, *({"name": n, "type": "space"} for n in "zyx")]
DATASETS = [
    {"path": f"s{level}", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, *[2.0**level] * 3]}]}
    for level in range(2)
]


def write_ome_image(version="0.4", path="cells.ome.zarr"):
    multiscale = {"axes": AXES, "datasets": DATASETS}
    if version == "0.5":
        group = zarr.create_group(path, attributes={"ome": {"version": version, "multiscales": [multiscale]}})
    else:
        group = zarr.create_group(path, zarr_format=2, attributes={"multiscales": [{"version": version, **multiscale}]})
    for level, values in enumerate([VOLUME, VOLUME[..., ::2, ::2, ::2]]):
        group.create_array(f"s{level}", data=values, dimension_names=list("tczyx") if version == "0.5" else None)
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(("version", "models"), [("0.4", v04), ("0.5", v05)])
def test_segment_adds_valid_labels_and_changes_nothing_else(version, models):
    image = write_ome_image(version)
    before = read_files(image)
    expected = distseg.segment(image, f"{image}/labels/fine", k=3, chunks=16).labels.values
    coarse = distseg.segment(image, f"{image}/labels/coarse", k=2, level=1).labels.values
    assert {path: data for path, data in read_files(image).items() if "labels" not in path.parts} == before
    assert not list(Path().rglob(".distseg*"))
    assert distseg.Model.load("cells.fine.model.json").k == 3

    root = zarr.open_group(image, mode="r")
    assert models.Image.from_zarr(root).labels.ome_attributes.labels == ["fine", "coarse"]
    [multiscale] = models.ImageLabel.from_zarr(root["labels/fine"]).ome_attributes.multiscales
    assert (multiscale.name, multiscale.datasets[1].coordinateTransformations[0].scale) == ("fine", [1, 1, 2, 2, 2])
    np.testing.assert_array_equal(root["labels/fine/0"], expected[None, None])
    np.testing.assert_array_equal(root["labels/fine/1"][0, 0], expected[1::2, 1::2, 1::2])
    np.testing.assert_array_equal(root["labels/coarse/0"][0, 0], np.kron(coarse, np.ones((2, 2, 2), np.uint8)))
    masked = distseg.fit(image, k=2, mask=f"{image}/labels/fine", mask_values=1)
    assert masked.pixels == (expected == 1).sum()


def test_segment_replaces_only_own_labels_and_only_with_overwrite():
    image = write_ome_image()
    labels = zarr.create_group(f"{image}/labels", zarr_format=2, attributes={"labels": ["manual"], "author": "x"})
    labels.create_group("manual", attributes={"image-label": {}})
    with pytest.raises(distseg.InputError, match="holds files that distseg did not write"):
        distseg.segment(image, f"{image}/labels/manual", k=2, overwrite=True)
    distseg.segment(image, f"{image}/labels/a", k=2)
    with pytest.raises(distseg.InputError, match="exists; pass overwrite"):
        distseg.segment(image, f"{image}/labels/a", k=3)
    with pytest.raises(distseg.InputError, match="is the input"):
        distseg.segment(image, f"{image}/labels/a", k=3, mask=f"{image}/labels/a", mask_values=1, overwrite=True)
    distseg.segment(image, f"{image}/labels/a", k=3, overwrite=True)
    assert json.loads(Path(image, "labels/.zattrs").read_text()) == {"labels": ["manual", "a"], "author": "x"}
    assert zarr.open_array(f"{image}/labels/a/0")[:].max() == 3


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("cells.ome.zarr/labels/a", {"select": "z=1"}, r"shape \(40, 40\), which no level"),
        ("cells.ome.zarr/labels/.zattrs", {}, "holds only labels whose names"),
        ("a.ome.tif", {"table": "cells.ome.zarr/labels/a.csv"}, "holds only labels whose names"),
        ("cells.ome.zarr/s0/labels/a", {}, "No group found"),
    ],
)
def test_segment_refuses_unsuitable_labels_and_leaves_image_unchanged(output, options, message):
    write_ome_image()
    before = set(Path().rglob("*"))
    with pytest.raises(distseg.InputError, match=message):
        distseg.segment("cells.ome.zarr", output, k=2, **options)
    assert set(Path().rglob("*")) == before


def test_write_adds_labels_to_field_and_segment_names_model_by_it():
    zarr.create_group("plate.ome.zarr", zarr_format=2).create_group("A/1")
    field = write_ome_image(path="plate.ome.zarr/A/1/0")
    labels = distseg.segment(field, f"{field}/labels/a", k=2).labels
    distseg.write(labels, f"{field}/labels/b")
    assert Path("plate.A.1.0.a.model.json").is_file()
    np.testing.assert_array_equal(zarr.open_array(f"{field}/labels/b/0")[0, 0], labels)
