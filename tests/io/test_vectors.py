import json
from pathlib import Path

import geopandas as gpd
import numpy as np
import pytest
import shapely
from helpers import UTM, write_image

from distseg import InputError
from distseg.core.options import InputOptions
from distseg.core.windows import ChunkGrid
from distseg.io.readers.source import open_source
from distseg.io.vectors import read_features

FULL_WINDOW = (slice(0, 40), slice(0, 600))
PIXEL_SHAPES = [shapely.box(2, 3, 550, 9), shapely.Point(520.5, 20.5), shapely.box(4, 5, 8, 30)]


@pytest.fixture
def raster():
    return open_source(write_image("scene.tif", np.ones((40, 600), np.uint8), **UTM), InputOptions())


@pytest.fixture
def frame():
    shapes = gpd.GeoSeries(PIXEL_SHAPES, crs=UTM["crs"]).affine_transform(UTM["transform"].to_shapely())
    return gpd.GeoDataFrame({"Cover": ["forêt", None, " water"], "code": [1, None, 3]}, geometry=shapes)


def get_expected_numbers():
    expected = np.zeros((40, 600), int)
    expected[3:9, 2:550] = 1
    expected[20, 520] = 2
    expected[5:30, 4:8] = 3
    return expected


@pytest.mark.parametrize(("path", "crs"), [("a.gpkg", 3857), ("a.geojson", 4326), ("a.geojson", 32633), (None, 3035)])
def test_read_features_reprojects_files_and_frames(raster, frame, path, crs):
    if path:
        frame.to_crs(crs).to_file(path)
    features = read_features(path or frame.to_crs(crs), raster)
    np.testing.assert_array_equal(features.rasterize_window(FULL_WINDOW), get_expected_numbers())
    assert features.layer.get_field_values("cover") == ["forêt", "", "water"]
    assert features.layer.get_field_values("code") == ["1", "", "3"]


@pytest.mark.parametrize("path", ["a.shp", "a.fgb"])
def test_read_features_reads_polygon_formats(raster, frame, path):
    frame[:1].to_crs(4326).to_file(path)
    assert read_features(path, raster).rasterize_window(FULL_WINDOW).sum() == 6 * 548


def test_read_features_reads_qupath_array_at_pyramid_level():
    properties = [{"classification": {"name": "Tumor"}}, {}, {"classification": {"names": ["Stroma", "Positive"]}}]
    shapes = shapely.transform(PIXEL_SHAPES, lambda coordinates: 4 * coordinates)
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": values}
        for shape, values in zip(shapes, properties, strict=True)
    ]
    Path("a.geojson").write_text(json.dumps(features))
    read = read_features("a.geojson", open_source(np.ones((40, 600), np.uint8), InputOptions()), (160, 2400))
    np.testing.assert_array_equal(read.rasterize_window(FULL_WINDOW), get_expected_numbers())
    assert read.layer.get_field_values("classification") == ["Tumor", "", "Stroma: Positive"]


def test_rasterize_window_is_independent_of_chunking():
    corners = np.random.default_rng(0).integers(-20, (1240, 100), (30, 4, 2)) / 2  # Edges pass through pixel centres.
    features = read_features(list(shapely.polygons(corners)), open_source(np.ones((40, 600), np.uint8), InputOptions()))
    expected = features.rasterize_window(FULL_WINDOW)
    for window in ChunkGrid((40, 600), (23, 171)):
        np.testing.assert_array_equal(features.rasterize_window(window), expected[window])


def test_read_features_names_cause_of_failure(raster, frame):
    frame.to_file("two.gpkg", layer="a")
    frame.translate(1e5).to_file("two.gpkg", layer="b")
    Path("metres.geojson").write_text(json.dumps(frame.geometry[0].__geo_interface__))
    Path("text.gpkg").write_text("text")
    for source, message in {
        "two.gpkg": "has the layers a, b",
        "two.gpkg|layername=b": "None of the 3 features",
        "metres.geojson": "not degrees",
        "text.gpkg": "text.gpkg is not in a format that distseg reads",
        "missing.shp": "does not exist",
        "scene.tif": "is not vector data",
    }.items():
        with pytest.raises(InputError, match=message):
            read_features(source, raster)
    with pytest.raises(InputError, match="its fields are: Cover, code"):
        read_features("two.gpkg|layername=a", raster).layer.get_field_values("class")
