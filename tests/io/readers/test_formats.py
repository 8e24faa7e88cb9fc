"""Files as their writers save them."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import zarr
from helpers import UTM, make_multispectral_image, make_rgb_image, read_labels, read_pixels, write_image
from layouts import write_multispectral_layouts, write_rgb_layouts
from PIL import Image

import distseg


def test_segment_gives_same_labels_for_every_layout(tmp_path, cluster):
    image = make_multispectral_image(700)[:, :600]
    expected = distseg.segment(image, k=5).labels.values
    for layout_name, path in write_multispectral_layouts(image, tmp_path).items():
        for execution_options in ({}, {"scheduler": cluster.scheduler_address, "chunks": 300}):
            distseg.segment(os.path.relpath(path), "labels.tif", k=5, overwrite=True, **execution_options)
            np.testing.assert_array_equal(read_labels("labels.tif"), expected, layout_name)


def test_every_lossless_picture_format_has_the_same_values(tmp_path):
    image = make_rgb_image(80)[:, :50]
    for layout_name, path in write_rgb_layouts(image, tmp_path).items():
        if not layout_name.startswith("lossy"):
            np.testing.assert_array_equal(read_pixels(path, chunks=32)[0], image, layout_name)


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.bmp", "a b [1] é.tiff"])
def test_picture_has_values_of_pillow(name):
    Image.fromarray(make_rgb_image(300)).save(name, subsampling=0)
    values, valid = read_pixels(name, chunks=70)
    # JPEG decoders may round differently.
    with Image.open(name) as picture:
        np.testing.assert_allclose(values, picture, atol=2 if name.endswith("JPG") else 0)
    assert valid.all()


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_is_mask_and_not_band(mode):
    picture = Image.fromarray(make_rgb_image()).convert(mode)
    alpha = np.arange(96 * 96).reshape(96, 96).astype(np.uint8)
    picture.putalpha(Image.fromarray(alpha))
    picture.save("a.png")
    values, valid = read_pixels("a.png")
    assert values.shape[2] == len(mode) - 1
    np.testing.assert_array_equal(valid, alpha > 0)


@pytest.mark.parametrize(
    ("fourth_band", "band_count"), [(make_rgb_image(seed=1)[..., 2], 4), (255 * np.tri(96, dtype=np.uint8), 3)]
)
def test_tiff_band_tagged_as_alpha_is_classified_by_values(fourth_band, band_count):
    write_image("a.tif", np.dstack([make_rgb_image(), fourth_band]), alpha="yes", photometric="rgb")
    values, valid = read_pixels("a.tif")
    assert values.shape[2] == band_count
    np.testing.assert_array_equal(valid, (fourth_band > 0) | (band_count == 4))


def test_transparent_colour_of_png_is_invalid():
    image = make_rgb_image() | 1
    image[1, 1, 0] = image[2, 2] = 0
    Image.fromarray(image).save("a.png", transparency=(0, 0, 0))
    assert np.argwhere(~read_pixels("a.png", bands="1,2")[1]).tolist() == [[2, 2]]


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_indexed_picture_is_read_as_colours(name):
    picture = Image.fromarray(make_rgb_image()).quantize(40)
    picture.save(name, transparency=3)
    values, valid = read_pixels(name)
    np.testing.assert_array_equal(valid, np.asarray(picture) != 3)
    np.testing.assert_array_equal(values[valid], np.asarray(picture.convert("RGB"))[valid])


def test_monotonic_palette_is_not_expanded():
    ramp = np.outer([0, 257, 0], range(256)).astype(np.uint16)
    tifffile.imwrite("green.tif", make_rgb_image()[..., 0], colormap=ramp)
    np.testing.assert_array_equal(read_pixels("green.tif")[0], make_rgb_image()[..., :1])


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}])
@pytest.mark.parametrize("has_bands_first", [True, False])
def test_shaped_tiff_has_bands_first_or_last(has_bands_first, options):
    tifffile.imwrite(
        "a.tif",
        make_multispectral_image().transpose(2, 0, 1) if has_bands_first else make_multispectral_image(),
        **options,
    )
    np.testing.assert_array_equal(read_pixels("a.tif", chunks=40)[0], make_multispectral_image())


def test_multipage_tiff_needs_select_or_band_axis():
    pages = [Image.fromarray(band) for band in make_rgb_image().transpose(2, 0, 1)]
    pages[0].save("stack.tif", save_all=True, append_images=pages[1:])
    with pytest.raises(distseg.InputError, match=r"select=.page=0.*band_axis=0"):
        read_pixels("stack.tif")
    np.testing.assert_array_equal(read_pixels("stack.tif", select="page=2")[0], make_rgb_image()[..., 2:])
    np.testing.assert_array_equal(read_pixels("stack.tif", band_axis=0)[0], make_rgb_image())


def test_level_selects_overview_of_cog():
    rasterio.shutil.copy(write_image("a.tif", make_rgb_image(600), **UTM), "cog.tif", driver="COG", blocksize=256)
    raster = distseg.open_raster("cog.tif", level=1)
    assert (raster.shape, raster.rio.resolution()) == ((300, 300, 3), (20, -20))
    with pytest.raises(distseg.InputError, match="no level 3; choose from 0 to 2"):
        distseg.open_raster("cog.tif", level=3)


WRITERS = {
    "a.tif": lambda path: write_image(path, make_multispectral_image(300), tiled=True, **UTM),
    "strips.tif": lambda path: write_image(path, make_multispectral_image(300), compress="lzw"),
    "a.png": lambda path: Image.fromarray(make_rgb_image(300)).save(path),
    "a.jpg": lambda path: Image.fromarray(make_rgb_image(300)).save(path),
    "a.jp2": lambda path: write_image(path, make_rgb_image(300), "JP2OpenJPEG"),
    "a.img": lambda path: write_image(path, make_multispectral_image(300), "ENVI"),
    "a.nc": lambda path: rasterio.shutil.copy(
        write_image("b.tif", make_rgb_image(300)[..., 0], **UTM), path, driver="netCDF"
    ),
    "a.ome.tif": lambda path: tifffile.imwrite(path, make_multispectral_image(300).T, metadata={"axes": "CYX"}),
    "ome.tif": lambda path: tifffile.imwrite(
        path, make_multispectral_image(300).T, ome=True, metadata={"axes": "CYX"}, compression="zlib"
    ),
    "imagej.tif": lambda path: tifffile.imwrite(
        path, make_multispectral_image(300).T, imagej=True, metadata={"axes": "CYX"}
    ),
    "shaped.tif": lambda path: tifffile.imwrite(path, make_multispectral_image(300).T),
}


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_file_is_refused(name):
    WRITERS[name](name)
    read_pixels(name)
    os.truncate(name, os.path.getsize(name) // 2)
    with pytest.raises(distseg.InputError, match=name):
        distseg.segment(name, "labels.tif", k=2)
    assert not list(Path().glob("*labels*")) + list(Path().glob(".distseg*"))


@pytest.mark.parametrize("side", [500_000, 2**31 - 1])
@pytest.mark.parametrize("layout", [{"tile": (32, 32)}, {"rowsperstrip": 8}, {}])
def test_tiff_with_oversized_header_is_refused(side, layout):
    tifffile.imwrite("a.tif", make_rgb_image(), metadata=None, **layout)
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages[0].tags[tag].overwrite(side, dtype="I")
    with pytest.raises(distseg.InputError, match=r"a\.tif"):
        distseg.fit("a.tif")


def test_zarr_and_png_with_oversized_headers_are_refused():
    zarr.create_array("a.zarr", shape=(10**8, 10**8), chunks=(1000, 1000), dtype="u1")
    Image.fromarray(make_rgb_image()).save("a.png")
    data = bytearray(Path("a.png").read_bytes())
    data[16:24] = struct.pack(">II", 900_000, 900_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("a.png").write_bytes(data)
    for name in ("a.zarr", "a.png"):
        with pytest.raises(distseg.InputError, match=name):
            distseg.fit(name)


def test_progressive_jpeg_is_planned_as_one_block():
    picture = Image.new("RGB", (6000, 6000))
    picture.save("baseline.jpg")
    picture.save("progressive.jpg", progressive=True)
    assert distseg.info("baseline.jpg", memory_limit="500MB")
    with pytest.raises(distseg.InputError, match="blocks are 108MB each"):
        distseg.info("progressive.jpg", memory_limit="500MB")


def test_compressed_strip_above_memory_limit_is_refused():
    tifffile.imwrite("a.tif", np.zeros((12_000, 12_000), np.uint8), compression="zstd", rowsperstrip=12_000)
    with pytest.raises(distseg.InputError, match=r"a\.tif, whose stored blocks are 144MB each, needs at least"):
        distseg.fit("a.tif", memory_limit="500MB")
