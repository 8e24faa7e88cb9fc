"""Independent readers accept what distseg writes."""

from pathlib import Path

import numpy as np
import ome_types
import pytest
import rasterio
import rioxarray
import tifffile
import xarray as xr
import zarr
from helpers import (
    UTM,
    get_fit_results,
    make_multispectral_image,
    make_rgb_image,
    read_labels,
    read_pixels,
    write_image,
)
from ome_zarr_models.v04.image_label import ImageLabel
from PIL import Image
from rio_cogeo.cogeo import cog_validate

import distseg
from distseg.api.dataarrays import convert_array_to_labels
from distseg.core.options import ExecutionOptions
from distseg.io.atomic import write_atomically
from distseg.io.writers.tiff import CogWriter
from distseg.scan.context import open_context


@pytest.fixture
def result():
    image = np.tile(make_multispectral_image(400), (3, 3, 1))[:1111, :777]
    image[:300, :300] = 0
    return distseg.segment(write_image("scene.tif", image, nodata=0, **UTM), k=5)


@pytest.fixture
def slide():
    tifffile.imwrite("slide.ome.tif", make_rgb_image(700)[:601], metadata={"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5})
    return distseg.segment("slide.ome.tif", k=4)


@pytest.mark.parametrize(("writer", "is_bigtiff"), [(CogWriter(), False), (CogWriter(max_classic_bytes=0), True)])
def test_cog_is_valid_and_has_overviews_palette_and_georeference(result, writer, is_bigtiff):
    with open_context(ExecutionOptions()) as context, write_atomically([Path("labels.tif")], False) as [output]:
        writer.write_raster(convert_array_to_labels(result.labels), output, context)
    assert cog_validate("labels.tif", strict=True, quiet=True) == (True, [], [])
    with tifffile.TiffFile("labels.tif") as file:
        assert file.is_bigtiff == is_bigtiff
        assert len(file.pages) == 4
        for level, page in enumerate(file.pages):
            np.testing.assert_array_equal(page.asarray(), result.labels[:: 2**level, :: 2**level])
    with rasterio.open("labels.tif") as file:
        assert (file.crs, file.transform, file.nodata) == (UTM["crs"], UTM["transform"], 0)
        assert ["#" + bytes(file.colormap(1)[label][:3]).hex() for label in range(1, 6)] == result.model.palette()


def test_cog_bytes_are_independent_of_chunking(result, tmp_path):
    distseg.apply(result.model, "scene.tif", "a.tif", chunks=256)
    distseg.apply(result.model, "scene.tif", "b.tif", workers=1)
    assert (tmp_path / "a.tif").read_bytes() == (tmp_path / "b.tif").read_bytes()


def test_zarr_opens_in_gdal_and_xarray(result):
    distseg.write(result.labels, "labels.zarr")
    with rasterio.open("labels.zarr") as file:
        assert (file.crs, file.transform, file.nodata) == (UTM["crs"], UTM["transform"], 0)
        np.testing.assert_array_equal(file.read(1), result.labels)
    labels = xr.open_zarr("labels.zarr")["labels"]
    assert (labels.rio.crs, labels.rio.transform(), labels.rio.nodata) == (UTM["crs"], UTM["transform"], 0)
    assert (labels.dtype, labels.attrs["palette"]) == (np.uint8, result.model.palette())


def test_rotated_zarr_has_a_vrt_for_gdal_and_stays_replaceable():
    transform = UTM["transform"] @ rasterio.Affine.rotation(30)
    labels = np.arange(600, dtype=np.uint16).reshape(20, 30) % 4
    source = distseg.open_raster(write_image("a.tif", labels, crs=UTM["crs"], transform=transform), nodata="none")
    for _ in range(2):
        distseg.write(source[..., 0], "labels.zarr", overwrite=True)
    with rasterio.open("labels.zarr/labels.vrt") as file:
        assert (file.crs, file.nodata) == (UTM["crs"], 0)
        assert file.transform.almost_equals(transform)
        np.testing.assert_array_equal(file.read(1), labels)
    np.testing.assert_array_equal(xr.open_zarr("labels.zarr")["labels"], labels)
    np.testing.assert_array_equal(distseg.open_raster("labels.zarr")[..., 0], labels)


def test_png_has_transparency_and_georeference(result):
    distseg.write(result.labels, "labels.png")
    with Image.open("labels.png") as image:
        np.testing.assert_array_equal(image, result.labels)
        np.testing.assert_array_equal(image.convert("RGBA").getchannel("A"), 255 * (result.labels > 0))
    with rasterio.open("labels.png") as file:
        assert (file.crs, file.transform, file.nodata) == (UTM["crs"], UTM["transform"], 0)


@pytest.mark.parametrize("name", ["a.png", "a.ome.tif", "a.tif"])
def test_write_keeps_16_bit_labels(name):
    labels = np.arange(400).reshape(20, 20)
    distseg.write(labels, name)
    np.testing.assert_array_equal(read_labels(name), labels)


def test_write_georeferences_a_slice(result):
    distseg.write(result.labels[100:300:2, 50:], "part.tif")
    with rioxarray.open_rasterio("part.tif") as part:
        xr.testing.assert_equal(
            part["y"].reset_coords(drop=True), result.labels["y"][100:300:2].reset_coords(drop=True)
        )
        assert part.rio.transform().c == 500_500


def test_write_georeferences_a_rotated_slice():
    rotated = UTM["transform"] @ rasterio.Affine.rotation(30)
    labels = distseg.segment(
        write_image("a.tif", make_multispectral_image(), crs=UTM["crs"], transform=rotated), k=2
    ).labels
    distseg.write(labels[10::3, 20:], "part.tif")
    with rasterio.open("part.tif") as part:
        assert part.xy(2, 5) == pytest.approx(rotated @ (25.5, 16.5), abs=1e-6)


@pytest.mark.parametrize("name", ["gcps_only.tif", "rpcs_only.tif"])
def test_write_georeferences_a_slice_by_gcps_or_rpcs(data, name):
    distseg.write(distseg.segment(data / "formats" / name, k=2).labels[1::2, 3:], "part.tif")
    with rasterio.open("part.tif") as part, rasterio.open(data / "formats" / name) as whole:
        actual, expected = (
            rasterio.transform.xy(file.rpcs or file.gcps[0], *pixel, zs=0)
            for file, pixel in [(part, (1, 2)), (whole, (3, 5))]
        )
    assert actual == pytest.approx(expected, abs=1e-6)


def test_ome_tiff_is_valid_and_has_a_pyramid(slide):
    distseg.write(slide.labels, "labels.ome.tif")
    pixels = ome_types.from_tiff("labels.ome.tif", validate=True).images[0].pixels
    assert (pixels.physical_size_x, pixels.physical_size_y, pixels.size_y) == (0.25, 0.5, 601)
    for level in range(3):
        np.testing.assert_array_equal(
            tifffile.imread("labels.ome.tif", level=level), slide.labels[:: 2**level, :: 2**level]
        )


def test_ome_zarr_is_valid_and_has_a_pyramid(slide):
    distseg.write(slide.labels, "labels.ome.zarr")
    attributes = ImageLabel.from_zarr(group := zarr.open_group("labels.ome.zarr", mode="r")).attributes
    assert len(attributes.image_label.colors) == 4
    assert len(attributes.multiscales[0].datasets) == 3
    for level, dataset in enumerate(attributes.multiscales[0].datasets):
        assert list(dataset.coordinateTransformations[0].scale) == [0.5 * 2**level, 0.25 * 2**level]
        np.testing.assert_array_equal(group[dataset.path], slide.labels[:: 2**level, :: 2**level])


def test_convert_keeps_names_scales_validity_and_georeference():
    image = make_multispectral_image(300)
    image[4, 5, 1] = 0
    with rasterio.open(write_image("a.tif", image, nodata=0, names=list("abcdéf"), **UTM), "r+") as file:
        file.scales, file.offsets = [1, 2, 3, 4, 5, 6], [0, 0, 0, 0, 0, -9]
    mask = np.tri(300, k=20, dtype=bool)
    distseg.convert("a.tif", "a.zarr", mask=mask, chunks=100)
    xr.testing.assert_equal(distseg.open_raster("a.zarr").compute(), distseg.open_raster("a.tif", mask=mask).compute())
    assert get_fit_results(distseg.fit("a.zarr", k=3)) == get_fit_results(distseg.fit("a.tif", k=3, mask=mask))
    assert xr.open_zarr("a.zarr")["image"].rio.crs == UTM["crs"]


def test_convert_keeps_disabled_fill_detection():
    image = make_multispectral_image()
    image[0, 0] = 0
    distseg.convert(write_image("a.tif", image, **UTM), "a.zarr", nodata="none")
    assert read_pixels("a.zarr")[1].all()
