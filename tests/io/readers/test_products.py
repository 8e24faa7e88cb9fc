import json
import math
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pystac
import pytest
import rasterio
from helpers import make_multispectral_image, write_image
from product_scenes import (
    create_sentinel2_layers,
    write_landsat_product,
    write_layer,
    write_sentinel2_product,
    write_stac_item,
)

import distseg
from distseg import InputError

SURFACE_BANDS = ["B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B11", "B12"]
LANDSAT_8 = "LC08_L2SP_190028_20250615_20250620_02_T1"
LANDSAT_5 = "LT05_L1TP_190028_20050615_20200620_02_T1"
CLEAR = 21824  # The usual QA_PIXEL value of clear land.


def read_reflectance(source, **options):
    raster = distseg.open_raster(source, **options).compute()
    return (raster * raster["band_scale"] + raster["band_offset"]).values, raster["valid"].values


def get_band_names(source, **options):
    return [band["name"] for band in distseg.info(source, **options)["bands"]]


def enlarge(values, side):
    return values.repeat(side // len(values), 0).repeat(side // len(values), 1)


@pytest.fixture(scope="module")
def layers():
    layers = create_sentinel2_layers(make_multispectral_image(48))
    layers["SCL"][5, :12] = range(12)
    layers["B02"][20, 20] = 0
    layers["B11"][15, 15] = 65535
    return layers


@pytest.fixture(scope="module")
def safe(layers, tmp_path_factory):
    return write_sentinel2_product(tmp_path_factory.mktemp("product"), layers)


@pytest.fixture
def landsat():
    image = make_multispectral_image(48)
    layers = {f"SR_B{number}": (image[..., max(0, number - 2)] / 0.275 + 7273).astype("u2") for number in range(1, 8)}
    quality = np.full((48, 48), CLEAR, "u2")
    quality[0, :8] |= 1 << np.arange(8, dtype="u2")
    saturation = np.zeros((48, 48), "u2")
    saturation[1, :7] = 1 << np.arange(7)
    further_layers = {"ST_B10": image[..., 5] + 40_000, "QA_PIXEL": quality, "QA_RADSAT": saturation}
    return write_landsat_product(Path(), LANDSAT_8, layers | further_layers)


@pytest.mark.parametrize("form", ["directory", "zip", "metadata"])
def test_sentinel2_gives_reflectance_and_valid_pixels(safe, layers, form):
    source = {"directory": safe, "metadata": safe / "MTD_MSIL2A.xml"}.get(form)
    source = source or shutil.make_archive("product", "zip", safe.parent)
    values, valid = read_reflectance(source)
    stored = np.dstack([enlarge(layers[name], 48) for name in SURFACE_BANDS])
    expected = ((stored > 0) & (stored < 65535)).all(-1) & ~np.isin(enlarge(layers["SCL"], 48), [0, 1, 3, 8, 9, 10])
    np.testing.assert_array_equal(valid, expected)
    np.testing.assert_allclose(values[valid], stored[valid] / 10_000, atol=1e-12)


def test_sentinel2_reports_product_and_cloud_fraction(safe):
    description = distseg.info(safe)
    assert description["product"] == {
        "description": "Sentinel-2B Level-2A surface reflectance, baseline 05.11",
        "acquired": "2025-06-15T10:00:00.024000+00:00",
    }
    assert f"cover {(2 * 24 + 4) / (24 * 24 - 2):.1%} of" in description["notes"][-1]


def test_clouds_keep_leaves_only_defects_invalid_and_is_stored(safe):
    _, valid = read_reflectance(safe, clouds="keep")
    assert (~valid).sum() == 1 + 4 + 2 * 4
    model = distseg.fit(safe, k=3, clouds="keep", bands="red,nir")
    assert (model.predict(safe) == 0).sum() == 2 * 4
    assert (model.predict(safe, clouds="mask") == 0).sum() == 2 * 4 + 4 * (2 * 24 + 4)


def test_product_grid_is_that_of_finest_selected_band(safe):
    assert distseg.info(safe, bands="swir16,swir22")["width"] == 24
    assert distseg.info(safe, bands="swir16,swir22,red")["width"] == 48


def test_baseline_offset_changes_no_label(safe, layers):
    older = write_sentinel2_product(Path(), layers, "03.01", suffix=".tif")
    result = distseg.segment(older, k=4)
    np.testing.assert_array_equal(result.model.predict(safe), result.labels)


def test_band_directory_takes_offset_and_clouds_from_its_product(safe):
    directory = next(safe.glob("GRANULE/*/IMG_DATA/R10m"))
    expected = read_reflectance(safe, bands="blue,green,red,nir")
    np.testing.assert_equal(read_reflectance(directory), expected)
    description = distseg.info(shutil.copytree(directory, "R10m"))
    assert {(band["nodata"], band["scale"]) for band in description["bands"]} == {(0, 1)}
    assert any("offset of 1000" in note for note in description["notes"])


def test_missing_band_file_is_error_only_if_selected(safe):
    copy = Path(shutil.copytree(safe, safe.name))
    next(copy.rglob("*_B11_20m.jp2")).unlink()
    with pytest.raises(InputError, match=r"band B11 \(swir16\), .*_B11_20m.jp2"):
        distseg.info(copy)
    next(copy.rglob("*_SCL_20m.jp2")).unlink()
    assert "the file of SCL is missing" in distseg.info(copy, bands="1-3")["notes"][-1]


def test_damaged_metadata_is_refused(safe, landsat):
    copy = Path(shutil.copytree(safe, safe.name))
    for product, path in [(copy, copy / "MTD_MSIL2A.xml"), (landsat, next(landsat.glob("*_MTL.txt")))]:
        path.write_bytes(path.read_bytes()[:-60])
        with pytest.raises(InputError, match=r"metadata of .* is truncated or damaged"):
            distseg.info(product)


def test_product_files_are_never_overwritten(landsat):
    with pytest.raises(InputError, match="input"):
        distseg.segment(landsat, next(landsat.glob("*_ST_B10.TIF")), k=2, overwrite=True)


def test_several_products_without_mosaic_suggest_it(safe, landsat):
    with pytest.raises(InputError, match=r"whole product.*mosaic"):
        distseg.info([safe, landsat])


@pytest.mark.parametrize("form", ["directory", "tar", "metadata", "no metadata"])
def test_landsat_level_2_gives_reflectance_and_valid_pixels(landsat, form):
    metadata_path = next(landsat.glob("*_MTL.txt"))
    source = metadata_path if form == "metadata" else landsat
    if form == "tar":
        source = shutil.make_archive("product", "tar", landsat)
    if form == "no metadata":
        metadata_path.unlink()
    values, valid = read_reflectance(source, bands="4,3,2")
    np.testing.assert_allclose(values, make_multispectral_image(48)[..., 2::-1] / 10_000, atol=3e-5)
    # Fill, dilated cloud, cirrus, cloud and shadow; then the saturation of bands 2 to 4.
    assert np.argwhere(~valid).tolist() == [[0, bit] for bit in range(5)] + [[1, bit] for bit in (1, 2, 3)]


def test_band_numbers_count_only_default_bands(landsat):
    assert get_band_names(landsat) == [f"B{number}" for number in range(1, 8)]
    assert get_band_names(landsat, bands="7-5,SR_B1,lwir11") == ["B7", "B6", "B5", "B1", "B10"]
    assert get_band_names(landsat, bands="4,3,2", band_files=True) == ["B4", "B3", "B2"]
    with pytest.raises(InputError, match="no band '8'; choose from 1 to 7"):
        distseg.info(landsat, bands=8)


def test_landsat_level_1_corrects_sun_elevation_and_excludes_saturation():
    stored = np.full((8, 8), 100, "u1")
    red = stored.copy()
    red[0, :2] = 0, 255
    product = write_landsat_product(Path(), LANDSAT_5, {f"B{n}": red if n == 3 else stored for n in range(1, 8)})
    assert get_band_names(product) == ["B1", "B2", "B3", "B4", "B5", "B7"]
    values, valid = read_reflectance(product, bands="red,green,blue")
    assert np.argwhere(~valid).tolist() == [[0, 0], [0, 1]]
    np.testing.assert_allclose(values[valid], (100 * 0.002 - 0.01) / 0.5)


def test_model_applies_to_other_sensor_by_common_names(safe, landsat):
    distseg.fit(safe, "model.json", k=4, bands="B02,B04,B08", expression="ratio=B08/B04")
    labels = distseg.apply("model.json", landsat).labels.values
    expected = distseg.apply("model.json", safe).labels.values
    assert (labels == expected)[(labels > 0) & (expected > 0)].mean() > 0.99
    with pytest.raises(InputError, match=r"lacks the bands B05 \(rededge071\)"):
        distseg.apply(distseg.fit(safe, k=2), landsat)


def test_opened_product_keeps_common_names(landsat):
    np.testing.assert_array_equal(
        distseg.open_raster(distseg.open_raster(landsat)[8:], bands="ndvi"),
        distseg.open_raster(landsat, bands="ndvi")[8:],
    )


def test_released_model_reads_product_directory_as_band_files(landsat):
    stored = Path(__file__).parents[2] / "stored" / "0.2.0"
    expected = json.loads((stored / "landsat.expected.json").read_text())
    distseg.Model.load(stored / "landsat.model.json").save("migrated.json")
    for model in (stored / "landsat.model.json", "migrated.json"):
        assert distseg.apply(model, landsat).labels.values[::4].tolist() == expected


def test_band_files_of_product_take_fill_from_one_corner_pixel():
    values = np.ones((16, 16), "u2")
    values[0, 0] = values[5, 5] = 0
    for name in ("B02", "B03"):
        write_layer(Path(f"R10m/T33TWK_20250615T100000_{name}_10m.tif"), values, 10)
    np.testing.assert_array_equal(distseg.open_raster("R10m", band_files=True)["valid"], values > 0)


def write_item(directory, layers, asset_fields, **properties):
    assets = {"visual": {"href": "missing.tif"}, "thumbnail": {"href": "missing.jpg"}}
    for key, name in [("scl", "SCL"), ("nir", "B08"), ("red", "B04"), ("coastal", "B01")]:
        write_layer(directory / f"{name}.tif", layers[name], 480 / len(layers[name]))
        assets[key] = {"href": f"./{name}.tif", **({} if name == "SCL" else asset_fields)}
    return write_stac_item(directory / "item.json", assets, **properties)


@pytest.mark.parametrize(
    ("asset_fields", "properties", "expected_units"),
    [
        ({"raster:bands": [{"scale": 1e-4, "offset": -0.1}]}, {"s2:processing_baseline": "05.09"}, (1e-4, -0.1)),
        (
            {"raster:bands": [{"scale": 1e-4, "offset": -0.1}]},
            {"s2:processing_baseline": "05.09", "earthsearch:boa_offset_applied": True},
            (1e-4, 0),
        ),
        ({}, {"s2:processing_baseline": "04.00"}, (1e-4, -0.1)),
        ({}, {"s2:processing_baseline": "03.01"}, (1e-4, 0)),
        ({"raster:scale": 0.5, "bands": [{"raster:offset": 3}]}, {}, (0.5, 3)),
    ],
)
def test_stac_item_applies_scale_and_offset_once(layers, asset_fields, properties, expected_units):
    description = distseg.info(write_item(Path("item"), layers, asset_fields, **properties), bands="red,nir")
    assert {(band["scale"], band["offset"]) for band in description["bands"]} == {expected_units}
    assert "are excluded" in description["notes"][-1]


def test_stac_item_opens_from_file_directory_object_and_url(layers):
    path = write_item(Path("item"), layers, {}, **{"s2:processing_baseline": "03.01"})
    expected = read_reflectance(path)
    np.testing.assert_allclose(expected[0], np.dstack([layers["B04"], layers["B08"]]) / 10_000)
    np.testing.assert_equal(read_reflectance(path.parent), expected)
    np.testing.assert_equal(read_reflectance(pystac.Item.from_file(path)), expected)
    # GDAL holds the interpreter's lock while it opens a URL, so the server needs a process of its own.
    command = [sys.executable, "-u", "-m", "http.server", "0", "--bind", "127.0.0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = re.search(r"port (\d+)", server.stdout.readline())[1]
            np.testing.assert_equal(read_reflectance(f"http://127.0.0.1:{port}/item/item.json"), expected)
        finally:
            server.terminate()
        requests = server.stderr.read()
    assert "/item/B04.tif" in requests
    assert not re.search("B01|missing", requests)


def test_stac_asset_may_hold_several_bands():
    write_image("image.tif", make_multispectral_image(8)[..., :2])
    bands = [{"name": "first", "eo:common_name": "red"}, {"name": "second", "eo:common_name": "nir"}]
    path = write_stac_item(Path("item.json"), {"image": {"href": "image.tif", "bands": bands}})
    np.testing.assert_array_equal(distseg.open_raster(path, bands="nir,red"), make_multispectral_image(8)[..., 1::-1])


def test_stac_collection_is_refused():
    Path("collection.json").write_text('{"type": "Collection", "stac_version": "1.1.0"}')
    with pytest.raises(InputError, match="not a STAC Item but a Collection"):
        distseg.info("collection.json")


def test_plain_tiff_imports_no_product_library():
    write_image("scene.tif", make_multispectral_image(8))
    code = "import sys, distseg; distseg.info('scene.tif'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pystac", "shapely", "pyogrio", "pyproj", "tarfile", "distseg.io.readers.mosaic"} & set(modules)


def read_file(path):
    with rasterio.open(path) as file:
        return file.read(1)


def compute_sentinel2_sample(root):
    text = next(root.rglob("MTD_MSIL*.xml")).read_text()
    offset = int((re.findall(r"_ADD_OFFSET band_id=\"1\">(-?\d+)", text) or [0])[0])
    paths = [sorted(root.rglob(f"T*_{name}*"))[:1] for name in [*SURFACE_BANDS, "SCL"]]
    stored = np.dstack([read_file(path) for [path] in paths[:-1]]).astype(float)
    valid = ((stored > 0) & (stored < 65535)).all(-1)
    for path in paths[-1]:
        valid &= ~np.isin(read_file(path), [0, 1, 3, 8, 9, 10])
    return (stored + offset) / int(re.search(r"(?:<|BOA_)QUANTIFICATION_VALUE [^>]*>(\d+)", text)[1]), valid


def compute_landsat_sample(root):
    text = next(root.glob("*_MTL.txt")).read_text()

    def get_number(key):
        return float(re.search(rf"{key} = (\S+)", text)[1])  # In Level 2, its own factors come first.

    divisor = math.sin(math.radians(get_number("SUN_ELEVATION"))) if "_L1" in root.name else 1
    stored = np.dstack([read_file(next(root.glob(f"*_B{number}.TIF"))) for number in range(1, 8)])
    scale, offset = ([get_number(f"REFLECTANCE_{term}_BAND_{n}") for n in range(1, 8)] for term in ("MULT", "ADD"))
    quality, saturation = (read_file(next(root.glob(f"*_QA_{name}.TIF"))) for name in ("PIXEL", "RADSAT"))
    valid = ((stored > 0) & (stored < 65535)).all(-1) & (quality & 31 == 0) & (saturation & 127 == 0)
    return (stored * scale + offset) / divisor, valid


def compute_stac_sample(root):
    stored = np.dstack([read_file(root / f"B0{number}.tif") for number in (2, 3, 4, 8)])
    return stored / 10_000, (stored > 0).all(-1) & ~np.isin(read_file(root / "SCL.tif"), [0, 1, 3, 8, 9, 10])


@pytest.mark.parametrize(
    "pattern",
    ["*.zip", "*N0214*", "*N0400*", "LC08*", "*.tar", "stac/*WM*15*/*.json", "stac/*WL*/*.json", "stac/*18*/*.json"],
)
def test_real_product_equals_independent_computation(data, pattern):
    [source] = (data / "products").glob(pattern)
    root = source.parent if source.suffix == ".json" else source
    if source.suffix in (".zip", ".tar"):
        root = Path(source.stem)
        with (zipfile.ZipFile if source.suffix == ".zip" else tarfile.open)(source) as archive:
            archive.extractall(root)
    compute_sample = compute_landsat_sample if source.name[0] == "L" else compute_sentinel2_sample
    expected_values, expected_valid = (compute_stac_sample if source.suffix == ".json" else compute_sample)(root)
    values, valid = read_reflectance(source)
    np.testing.assert_array_equal(valid, expected_valid)
    np.testing.assert_allclose(values[valid], expected_values[valid], atol=1e-12)
