import csv
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import tifffile
from geographiclib.geodesic import Geodesic
from helpers import UTM, make_multispectral_image, read_labels, write_image

import distseg


@pytest.mark.parametrize("options", [{}, {"majority": 2, "context": 1}, {"sample": 500}], ids=str)
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_table_describes_labels_as_written(dtype, options):
    image = make_multispectral_image(300).astype(dtype)
    image[:40, :70] = 0
    with rasterio.open(write_image("a.tif", image, nodata=0, **UTM), "r+") as file:
        file.scales, file.offsets = [0.5] * 6, [-10] * 6
    result = distseg.segment("a.tif", "labels.tif", k=5, table="classes.csv", chunks=100, **options)
    labels, table = read_labels("labels.tif"), pd.read_csv("classes.csv")
    members = [image[labels == label] * np.float64(0.5) - 10 for label in range(1, 6)]
    assert list(table)[:6] == ["class", "pixels", "share", "area_m2", "colour", "mean_band_1"]
    assert table["pixels"].tolist() == list(map(len, members))
    assert (table["area_m2"] == 100 * table["pixels"]).all()
    assert table["colour"].tolist() == result.model.palette()
    np.testing.assert_allclose(table["share"], table["pixels"] / np.count_nonzero(labels))
    np.testing.assert_allclose(table.filter(like="mean_"), [values.mean(axis=0) for values in members], rtol=1e-12)
    np.testing.assert_allclose(table.filter(like="std_"), [values.std(axis=0) for values in members], rtol=1e-12)
    applied = distseg.apply(result.model, "a.tif", majority=options.get("majority"), chunks=37)
    pd.testing.assert_frame_equal(applied.table, table, check_exact=True)


def compute_geodesic_area(crs, transform, rows, columns):
    """Return the area of a rectangle of pixels, by Karney's polygon algorithm."""
    fractions = np.linspace(0, 1, 400, endpoint=False)[:, None]
    corners = np.array([(columns[x], rows[y]) for x, y in [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]])
    outline = np.concatenate([a + (b - a) * fractions for a, b in itertools.pairwise(corners)])
    polygon = Geodesic.WGS84.Polygon()
    to_degrees = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
    for longitude, latitude in zip(*to_degrees.transform(*(transform * outline.T)), strict=True):
        polygon.AddPoint(latitude, longitude)
    return abs(polygon.Compute()[2])


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", rasterio.Affine(0.001, 0, 10, 0, -0.001, 60.3)),
        ("EPSG:4326", rasterio.Affine(0.1, 0, 170, 0, -0.14, 89.9)),
        ("EPSG:4326", rasterio.Affine(0.01, 0.004, 10, 0.004, -0.01, 62)),
        ("EPSG:3857", rasterio.Affine(2000, 0, 1e6, 0, -2000, 9e6)),
        ("EPSG:3031", rasterio.Affine(5000, 0, -1e6, 0, -5000, 1e6)),
        ("EPSG:2263", rasterio.Affine(30, 0, 1e6, 0, -30, 2e5)),
        (UTM["crs"], UTM["transform"]),
    ],
    ids=["60N", "pole and date line", "rotated", "web mercator", "polar", "feet", "utm"],
)
def test_table_areas_agree_with_geodesic_polygons(crs, transform):
    image = np.ones((600, 400), np.uint8)
    image[200:] = 9
    path = write_image("a.tif", image, crs=crs, transform=transform)
    areas = distseg.segment(path, chunks=256).table["area_m2"]
    expected = [compute_geodesic_area(crs, transform, rows, (0, 400)) for rows in [(0, 200), (200, 600)]]
    np.testing.assert_allclose(areas, expected, rtol=1e-3 if crs == UTM["crs"] else 1e-4)
    assert areas.tolist() == distseg.segment(path).table["area_m2"].tolist()


def test_table_area_is_mm2_for_slide_and_empty_for_photograph():
    image = np.tri(100, dtype=np.uint8)
    tifffile.imwrite("a.ome.tif", image, metadata={"axes": "YX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25})
    assert distseg.segment("a.ome.tif").table["area_mm2"].tolist() == pytest.approx([4950e-6 / 8, 5050e-6 / 8])
    distseg.segment(image, table="a.csv")
    assert [row["area_m2"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())] == ["", ""]


def test_table_has_no_mean_for_absent_class():
    model = distseg.fit(np.array([[1, 50, 99]], np.uint8))
    table = distseg.apply(model, np.array([[1, 99, 99]], np.uint8)).table
    assert (table["pixels"].tolist(), table["mean_band_1"].isna().tolist()) == ([1, 0, 2], [False, True, False])
