"""Legends, minimum area, polygons, confidence and zones, from the public functions to their files."""

import json
import re
import shlex
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import tifffile
from click.testing import CliRunner
from conftest import SHARED
from helpers import UTM, make_multispectral_image, read_labels, write_image
from rasterio.features import rasterize
from rasterio.shutil import copy as copy_dataset
from scipy import ndimage

import distseg
from distseg.cli.commands import cli

NAMES = ["=1+1", "<b>forêt</b> & co", "", "=1+1", "water; deep"]
MERGED_NAMES = ["=1+1", "<b>forêt</b> & co", "water; deep"]
LEGEND = pd.DataFrame({"class": range(1, 6), "name": NAMES, "colour": ["#ff0000", "#00ff00", "", "", "#0000ff"]})
IMAGE = np.tile(make_multispectral_image(48), (1, 6, 1))  # Two chunks of 256 pixels.


@pytest.fixture(scope="module")
def model():
    return distseg.fit(IMAGE, k=5)


@pytest.fixture
def scene():
    return write_image("scene.tif", IMAGE, **UTM)


def create_frame(boxes, **fields):
    shapes = gpd.GeoSeries(shapely.box(*np.transpose(boxes)), crs=UTM["crs"])
    return gpd.GeoDataFrame(fields, geometry=shapes.affine_transform(UTM["transform"].to_shapely()))


def test_legend_reaches_every_output_as_text(model, scene):
    outputs = {"table": "a.csv", "polygons": "a.gpkg", "report": "a.html", "painted": "painted.tif"}
    result = distseg.apply(model, scene, "a.tif", legend=LEGEND, **outputs)
    expected = np.array([0, 1, 2, 0, 1, 3])[model.predict(IMAGE)]
    np.testing.assert_array_equal(read_labels("a.tif"), expected)
    table = pd.read_csv("a.csv")
    assert table["name"].tolist() == ["'=1+1", *MERGED_NAMES[1:]]
    assert table["pixels"].tolist() == np.bincount(expected.ravel())[1:].tolist()
    assert table["mean_band_1"].tolist() == pytest.approx(ndimage.mean(IMAGE[..., 0], expected, [1, 2, 3]))
    assert read_labels("painted.tif")[expected == 1][0] == round(table["mean_band_1"][0])
    assert set(gpd.read_file("a.gpkg")["name"]) == set(MERGED_NAMES)
    copy_dataset("a.tif", "a.vrt", driver="VRT")  # This holds what GDAL has read.
    assert Path("a.vrt").read_text("utf-8").count("&lt;b&gt;forêt&lt;/b&gt; &amp; co") == 2
    with rasterio.open("a.tif") as file:
        assert file.colormap(1)[3] == (0, 0, 255, 255)
    page = Path("a.html").read_text("utf-8")
    assert "water; deep" in page and "<b>for" not in page
    for path in ("a.zarr", "a.ome.zarr", "a.ome.tif", "a.png"):
        distseg.write(result.labels, path)
        assessment = distseg.assess(path, result.labels, report="b.html", overwrite=True)
        assert (assessment.classes, assessment.matched_by, assessment.overall_accuracy) == (MERGED_NAMES, "name", 1)
    assert "<b>for" not in Path("b.html").read_text("utf-8")


def test_map_options_are_refused_before_any_output(model, scene):
    LEGEND[:4].to_csv("legend.csv", index=False)
    for image, options, message in [
        (scene, {"legend": "legend.csv"}, "legend.csv has 4 classes, but K is 5"),
        (scene, {"legend": "legend.csv", "k": 4, "table": "legend.csv", "overwrite": True}, "is the input"),
        (scene, {"min_area": "1mm3"}, "is measured in m2"),
        (IMAGE, {"min_area": "1ha"}, "has no known pixel size"),
        (scene, {"zones": create_frame([(0, 0, 5, 5)]).centroid}, "zones must be polygons"),
    ]:
        with pytest.raises(distseg.InputError, match=message):
            distseg.apply(model, image, "a.tif", **options)
    assert sorted(path.name for path in Path().iterdir()) == ["legend.csv", "scene.tif"]


def test_legend_names_classes_by_majority_and_reads_back(model, scene):
    labels = model.predict(IMAGE).values
    reference = create_frame([(0, 0, 20, 48), (20, 0, 30, 48)], cover=["-low", "high"]).to_crs(3857)
    legend = distseg.legend(model, scene, "legend.csv", reference=reference, field="cover")
    votes = np.array([np.bincount(labels[:, span].ravel(), minlength=6)[1:] for span in (slice(20), slice(20, 30))])
    assert legend["name"].tolist() == np.array(["-low", "high"])[votes.argmax(axis=0)].tolist()
    assert legend["majority_share"].tolist() == pytest.approx(votes.max(axis=0) / votes.sum(axis=0), abs=1e-4)
    assert distseg.apply(model, scene, legend="legend.csv").labels.class_names == legend["name"].unique().tolist()
    np.testing.assert_array_equal(model.predict(IMAGE, legend=distseg.legend(model)), labels)


def test_min_area_converts_units_and_is_stored(scene):
    result = distseg.segment(scene, "a.tif", k=5, min_area="0.12ha")
    assert result.polygons["area_m2"].min() == 1200
    np.testing.assert_array_equal(distseg.apply("a.model.json", scene).labels, result.labels)
    np.testing.assert_array_equal(result.model.predict(IMAGE, min_area="12px"), result.labels)
    assert distseg.apply("a.model.json", scene, min_area=0).polygons["pixels"].min() == 1


def test_min_area_follows_latitude(model):
    scene = write_image("scene.tif", IMAGE, crs="EPSG:4326", transform=rasterio.Affine(0.5, 0, 0, 0, -1, 80))
    result = distseg.apply(model, scene, min_area="30000km2", chunks=256)
    polygons = result.polygons
    assert 3e10 <= polygons["area_m2"].min() < 3.3e10
    assert polygons["pixels"].min() < 12  # The northernmost pixels need more than 27.
    assert polygons.groupby("class")["area_m2"].sum().tolist() == pytest.approx(result.table["area_m2"].tolist())


@pytest.mark.parametrize("path", ["a.gpkg", "a.fgb", "a.geojson"])
def test_polygons_cover_labels_and_add_up_to_table(model, scene, path):
    result = distseg.apply(model, scene, polygons=path, majority=1, chunks=256)
    polygons = gpd.read_file(path)
    assert polygons.crs == ("EPSG:4326" if path == "a.geojson" else UTM["crs"])
    assert polygons.is_valid.all()
    polygons = polygons.to_crs(UTM["crs"])
    np.testing.assert_allclose(polygons.area, polygons["area_m2"], rtol=1e-4)
    assert polygons.groupby("class")["area_m2"].sum().tolist() == result.table["area_m2"].tolist()
    shapes = zip(polygons.geometry, polygons["class"], strict=True)
    np.testing.assert_array_equal(rasterize(shapes, IMAGE.shape[:2], transform=UTM["transform"]), result.labels)


def test_polygons_of_nodata_are_empty(model):
    result = distseg.apply(model, write_image("a.tif", IMAGE * 0, nodata=0, **UTM), polygons="a.gpkg", min_area="9px")
    assert len(result.polygons) == len(gpd.read_file("a.gpkg")) == 0


def test_polygons_of_slide_are_qupath_annotations_at_full_resolution(model):
    with tifffile.TiffWriter("slide.ome.tif") as file:
        metadata = {"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
        file.write(IMAGE.repeat(2, 0).repeat(2, 1).transpose(2, 0, 1), subifds=1, metadata=metadata)
        file.write(IMAGE.transpose(2, 0, 1), subfiletype=1)
    result = distseg.apply(model, "slide.ome.tif", level=1, legend=LEGEND, polygons="a.geojson")
    features = json.loads(Path("a.geojson").read_text())["features"]
    properties = [feature["properties"] for feature in features]
    assert properties[2]["objectType"] == "annotation"
    assert properties[2]["classification"] == {"name": "water; deep", "color": [0, 0, 255]}
    assert [entry["area_mm2"] for entry in properties] == pytest.approx(result.table["area_mm2"].tolist())
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert shapely.is_valid(shapes).all()
    assert shapely.area(shapes).tolist() == (4 * result.table["pixels"]).tolist()
    legend = distseg.legend(model, "slide.ome.tif", reference="a.geojson", level=1)
    assert legend["name"].tolist() == [name or "class 3" for name in NAMES]


@pytest.mark.parametrize("options", [{}, {"legend": LEGEND, "majority": 1}])
def test_confidence_compares_own_class_with_next(model, scene, options):
    labels = distseg.apply(model, scene, confidence="confidence.tif", **options).labels.values
    distances = np.linalg.norm(IMAGE[..., None, :] - model.centres, axis=-1)
    is_own = np.array([1, 2, 0, 1, 3] if options else range(1, 6)) == labels[..., None]
    own, other = (distances.min(axis=-1, where=mask, initial=np.inf) for mask in (is_own, ~is_own))
    expected = np.where(labels > 0, np.rint(100 * (1 - own / other)).clip(1), 0)
    np.testing.assert_array_equal(read_labels("confidence.tif"), expected)


def test_zones_may_overlap_and_cross_chunks(model, scene):
    boxes = [(0, 0, 270, 20), (250, 10, 300, 30), (900, 0, 910, 9), (260, 15, 280, 40)]
    zones = create_frame(boxes, parcel=["north", "east", "far", "east"]).to_crs(4326)
    result = distseg.apply(model, scene, "a.tif", zones=zones, zone_field="parcel", table="a.csv", chunks=256)
    masks = np.zeros((2, *IMAGE.shape[:2]), bool)
    masks[0, :20, :270] = masks[1, 10:30, 250:] = masks[1, 15:40, 260:280] = True
    table = pd.read_csv("a.csv")
    assert table["zone"].tolist() == ["north"] * 5 + ["east"] * 5
    for mask, (_, rows) in zip(masks, table.groupby("zone", sort=False), strict=True):
        labels = result.labels.values * mask
        assert rows["area_m2"].tolist() == (100 * np.bincount(labels.ravel(), minlength=6)[1:]).tolist()
        assert rows["mean_band_2"].iloc[0] == pytest.approx(IMAGE[labels == 1, 1].mean())
    assert distseg.apply(model, scene, zones=zones).table["zone"].unique().tolist() == [1, 2, 4]


@pytest.mark.parametrize("height", [20, 30])
def test_resumed_table_is_that_of_current_zones(model, height):
    def interrupt_labelling(status):
        if status.stage == "labelling" and status.done:
            raise KeyboardInterrupt

    scene = write_image("scene.tif", np.tile(IMAGE, (1, 15, 1)), **UTM)
    options = {"table": "a.csv", "chunks": 256, "workers": 1}
    with pytest.raises(KeyboardInterrupt):
        distseg.apply(
            model, scene, "a.tif", zones=create_frame([(0, 0, 600, 20)]), progress=interrupt_labelling, **options
        )
    result = distseg.apply(model, scene, "a.tif", zones=create_frame([(0, 0, 600, height)]), **options)
    assert any("labelling is done" in note for note in result.notes) == (height == 20)
    assert result.table["pixels"].sum() == 600 * height


def test_batch_and_cluster_write_same_map(model, scene, cluster):
    LEGEND.to_csv("legend.csv", index=False)
    create_frame([(0, 0, 270, 20)], **{"class": ["water; deep"]}).to_file("zones.gpkg")
    options = {"legend": "legend.csv", "min_area": "8px", "zones": "zones.gpkg"}
    remote = {"scheduler": cluster.scheduler_address}
    paths = {"table": "a.csv", "polygons": "a.gpkg", "confidence": "a.confidence.tif"}
    distseg.apply(model, scene, "a.tif", chunks=256, **paths, **options, **remote)
    assert distseg.assess("a.tif", "zones.gpkg", **remote).summary() == distseg.assess("a.tif", "zones.gpkg").summary()

    def run_batch(**execution):
        products = dict.fromkeys(["tables", "polygons", "confidence"], True)
        outcomes = distseg.batch([scene, "other.tif"], "out", apply=model, **products, **options, **execution)
        return [outcome.status for outcome in outcomes]

    write_image("other.tif", IMAGE, **UTM)
    assert run_batch(**remote) == ["done", "done"]
    for suffix in ("tif", "confidence.tif"):
        np.testing.assert_array_equal(read_labels(f"out/scene.{suffix}"), read_labels(f"a.{suffix}"))
    assert Path("out/scene.csv").read_bytes() == Path("a.csv").read_bytes()
    assert gpd.read_file("out/scene.gpkg").equals(gpd.read_file("a.gpkg"))
    assert run_batch() == ["skipped", "skipped"]
    create_frame([(0, 0, 9, 9)]).to_file("zones.gpkg")
    assert run_batch() == ["failed", "failed"]


def write_walk_through_inputs():
    """Split the reference polygons of each class alternately: the real ones if they are there, else generated ones."""
    if (directory := SHARED / "data/chiapas").is_dir():
        with rasterio.open(directory / "LE70220491999322EDC01_stack.gtif") as file:
            image = file.read([1, 2, 3, 4, 5, 6]).transpose(1, 2, 0)
            write_image("scene.tif", image, crs=file.crs, transform=file.transform)
        polygons = gpd.read_file(directory / "training_data.shp")
    else:
        polygons = distseg.segment(write_image("scene.tif", IMAGE, **UTM), k=3, min_area="1ha").polygons
        polygons["class"] = polygons["name"]
    is_training = polygons.groupby("class").cumcount() % 2 == 0
    polygons[is_training].to_file("train.gpkg")
    polygons[~is_training].to_file("test.gpkg")
    polygons.assign(id=range(len(polygons))).to_file("parcels.gpkg")


def test_manual_walk_through_runs():
    write_walk_through_inputs()
    page = (Path(__file__).parents[2] / "docs/maps.md").read_text("utf-8")
    for language, example in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(example, {})
            continue
        for command in example.replace("\\\n", "").splitlines():
            result = CliRunner().invoke(cli, shlex.split(command)[1:], catch_exceptions=False)
            assert result.exit_code == 0, result.output
    names = pd.read_csv("hectares.csv")["name"].tolist()
    test = gpd.read_file("test.gpkg")
    with rasterio.open("cover.tif") as file:
        shapes = zip(test.geometry, (names.index(name) + 1 for name in test["class"]), strict=True)
        truth = rasterize(shapes, file.shape, transform=file.transform)
        accuracy = (file.read(1) == truth)[truth > 0].mean()
    assert f"<dd>{accuracy:.1%}</dd>" in Path("accuracy.html").read_text("utf-8")
    assert gpd.read_file("cover.gpkg")["area_m2"].min() >= 5000
