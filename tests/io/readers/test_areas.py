import json
from pathlib import Path

import dask.array as da
import geopandas
import numpy as np
import pytest
import rasterio
import rasterio.features
import shapely
import tifffile
from helpers import UTM, make_multispectral_image, read_labels, read_pixels, write_image

import distseg
from distseg import InputError

IMAGE = make_multispectral_image()
TRIANGLE = shapely.Polygon([(500_103, 4_999_897), (500_703.7, 4_999_797.3), (500_303.9, 4_999_297.1)])
WINDOW = slice(10, 70), slice(10, 70)


@pytest.fixture
def scene():
    return write_image("scene.tif", IMAGE, **UTM)


def rasterize(geometry):
    return rasterio.features.rasterize([geometry], IMAGE.shape[:2], transform=UTM["transform"]) > 0


@pytest.mark.parametrize("form", [".gpkg", ".geojson", ".shp", ".fgb", "frame", "geometry"])
def test_aoi_crops_and_excludes_pixels(scene, form):
    frame = geopandas.GeoDataFrame(geometry=[TRIANGLE], crs=UTM["crs"]).to_crs(4326)
    area = {"frame": frame, "geometry": TRIANGLE}.get(form, f"area{form}")
    if isinstance(area, str):
        frame.to_file(area)
    values, valid = read_pixels(scene, aoi=area)
    np.testing.assert_array_equal(valid, rasterize(TRIANGLE)[WINDOW])
    np.testing.assert_array_equal(values[valid], IMAGE[WINDOW][valid])
    np.testing.assert_array_equal(read_pixels(scene, mask=area)[1], rasterize(TRIANGLE))


def test_aoi_output_is_georeferenced_and_equals_masked_run(scene):
    distseg.segment(scene, "cropped.tif", k=4, aoi=TRIANGLE, chunks=17)
    with rasterio.open("cropped.tif") as file:
        assert file.bounds == (500_100, 4_999_300, 500_700, 4_999_900)
    expected = distseg.segment(scene, k=4, mask=rasterize(TRIANGLE)).labels.values[WINDOW]
    np.testing.assert_array_equal(read_labels("cropped.tif"), expected)


def test_aoi_crops_coordinates_of_lazy_array(scene):
    array = distseg.open_raster(scene, chunks=32)
    cropped = distseg.open_raster(array, aoi=TRIANGLE)
    np.testing.assert_array_equal(cropped["valid"], rasterize(TRIANGLE)[WINDOW])
    np.testing.assert_array_equal(cropped.x, array.x[WINDOW[1]])
    assert distseg.info(cropped)["transform"] == (10, 0, 500_100, 0, -10, 4_999_900)


def test_bounds_are_in_crs_degrees_or_pixels(scene):
    np.testing.assert_array_equal(read_pixels(scene, bounds="500100,4999300,500700,4999900")[0], IMAGE[WINDOW])
    np.testing.assert_array_equal(read_pixels(da.from_array(IMAGE), bounds=(10, 10, 70, 70))[0], IMAGE[WINDOW])
    degrees = 15.002, 45.147, 15.008, 45.152
    box = geopandas.GeoSeries([shapely.box(*degrees)], crs=4326).to_crs(UTM["crs"])[0]
    values, valid = read_pixels(scene, bounds=degrees)
    np.testing.assert_array_equal(values[valid], IMAGE[rasterize(box)])


def test_aoi_reads_only_blocks_that_it_touches():
    image = np.random.default_rng(0).integers(1, 255, (768, 768), np.uint8)
    write_image("tiled.tif", image, tiled=True, compress="deflate", nodata=0, **UTM)
    with tifffile.TiffFile("tiled.tif") as file:
        offsets = file.pages[0].dataoffsets
    with open("tiled.tif", "r+b") as file:
        for index in set(range(9)) - {2, 6}:
            file.seek(offsets[index])
            file.write(bytes(64))
    area = [shapely.box(506_000, 4_999_000, 506_100, 4_999_100), shapely.box(501_000, 4_994_000, 501_100, 4_994_100)]
    values, valid = read_pixels("tiled.tif", aoi=area)
    np.testing.assert_array_equal(values[valid][:, 0], np.r_[image[90:100, 600:610], image[590:600, 100:110]].ravel())


def test_qupath_annotation_is_in_pixels_of_level_0():
    with tifffile.TiffWriter("slide.ome.tif") as file:
        metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
        file.write(IMAGE[..., 0], subifds=1, tile=(32, 32), metadata=metadata)
        file.write(IMAGE[::2, ::2, 0], subfiletype=1, tile=(32, 32))
    feature = {"type": "Feature", "geometry": shapely.box(20, 40, 60, 90).__geo_interface__, "properties": {}}
    Path("tumour.geojson").write_text(json.dumps([feature]))
    cropped = distseg.open_raster("slide.ome.tif", aoi="tumour.geojson", level=1)
    np.testing.assert_array_equal(cropped[..., 0], IMAGE[40:90:2, 20:60:2, 0])
    np.testing.assert_allclose(cropped.x, distseg.open_raster("slide.ome.tif", level=1).x[10:30])


def test_mask_values_select_polygons_by_class(scene):
    frame = geopandas.GeoDataFrame({"class": [1, 2]}, geometry=[TRIANGLE.envelope, TRIANGLE], crs=UTM["crs"])
    np.testing.assert_array_equal(read_pixels(scene, mask=frame, mask_values=2)[1], rasterize(TRIANGLE))
    with pytest.raises(InputError, match="of no polygon"):
        distseg.info(scene, mask=frame, mask_values=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aoi": shapely.box(0, 0, 1, 1)}, "None of the 1 features .* intersects scene.tif"),
        ({"aoi": TRIANGLE.centroid}, "has no polygon"),
        ({"bounds": (1, 1, 2, 2)}, "holds no pixel of scene.tif, whose bounds are 500000,4999040,500960,5000000"),
        ({"bounds": (400_000, 0, 400_100, 100)}, "holds no pixel"),
        ({"bounds": (2, 1, 1, 2)}, "W below E"),
        ({"bounds": (500_800, 4_999_100, 500_900, 4_999_200), "aoi": TRIANGLE}, "holds no pixel"),
    ],
)
def test_area_without_pixels_is_refused(scene, options, message):
    with pytest.raises(InputError, match=message):
        distseg.info(scene, **options)
