"""The direct decoding of TIFF tiles and strips, and the tags that GDAL does not apply."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from helpers import UTM, make_multispectral_image, make_rgb_image, read_pixels, write_image
from PIL import Image, ImageOps

import distseg
from distseg.core.chunk import read_chunk
from distseg.core.options import InputOptions
from distseg.core.windows import get_full_window
from distseg.io.readers.drivers.tiff_pages import get_segment_shape, open_tiff, validate_page_chain
from distseg.io.readers.source import open_source

IMAGE = make_multispectral_image(70)
TILES = {"tiled": True, "blockxsize": 32, "blockysize": 32}
LAYOUTS = {
    "tiles": TILES,
    "strips": {"blockysize": 9},
    "planar tiles": {**TILES, "interleave": "band"},
    "big-endian planar strips": {"blockysize": 9, "interleave": "band", "endianness": "big"},
}


def read_image(path, **options):
    raster = open_source(path, InputOptions(**options))
    return read_chunk(raster, get_full_window(raster.shape))


def test_tifffile_has_undocumented_attributes():
    tifffile.imwrite("a.tif", IMAGE, tile=(32, 48), photometric="minisblack", planarconfig="contig")
    with open_tiff("a.tif") as tiff:
        page = tiff.pages.first
        validate_page_chain("a.tif", tiff)
        assert (page.shaped, page.chunked, page.jpegheader) == ((1, 1, 70, 70, 6), (3, 2, 1), None)
        assert get_segment_shape(page) == (32, 48, 6)
        tiff.filehandle.seek(page.dataoffsets[0])
        segment = page.keyframe.decode(tiff.filehandle.read(page.databytecounts[0]), 0)[0]
        np.testing.assert_array_equal(segment[0], IMAGE[:32, :48])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "predictor"), [("u1", 2), ("i2", 2), ("f4", 2), ("f4", 3), ("f8", 1)])
def test_direct_decoding_gives_values_of_gdal(dtype, predictor, layout):
    write_image("a.tif", (IMAGE / 40).astype(dtype), compress="deflate", predictor=predictor, **UTM, **LAYOUTS[layout])
    with rasterio.open("a.tif", "r+") as dataset:
        dataset.build_overviews([2])
    for level, gdal_options in enumerate([{}, {"overview_level": 0}]):
        with rasterio.open("a.tif", **gdal_options) as dataset:
            expected = np.moveaxis(dataset.read([5, 2]), 0, -1)
        chunk = read_chunk(open_source("a.tif", InputOptions(bands=[5, 2], level=level)), np.s_[3:35, 7:34])
        np.testing.assert_array_equal(chunk.values, expected[3:35, 7:34])


@pytest.mark.parametrize("description", ['{"shape": [3, 5]}', "ImageJ=1.5\nimages=9\nchannels=9", "<OME>"])
def test_direct_decoding_ignores_copied_description(description):
    with rasterio.open(write_image("a.tif", IMAGE, compress="lzw", **UTM, **TILES), "r+") as dataset:
        dataset.update_tags(TIFFTAG_IMAGEDESCRIPTION=description)
    np.testing.assert_array_equal(read_image("a.tif").values, IMAGE)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("band_count", [1, 2])
def test_corrupt_deflate_data_is_refused(layout, band_count):
    write_image("a.tif", IMAGE[..., :band_count], compress="deflate", **UTM, **LAYOUTS[layout])
    with tifffile.TiffFile("a.tif") as tiff:
        offset = tiff.pages.first.dataoffsets[1]
        byte_count = tiff.pages.first.databytecounts[1]
    content = Path("a.tif").read_bytes()
    for index in range(offset + byte_count // 4, offset + byte_count - 8, byte_count // 8):
        Path("a.tif").write_bytes(content[:index] + bytes(8) + content[index + 8 :])
        with pytest.raises(distseg.InputError, match=r"a\.tif is truncated or damaged"):
            read_image("a.tif")


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_tile_that_decodes_short_is_refused(name, compression):
    tifffile.imwrite(name, make_rgb_image(), tile=(32, 32), compression=compression)
    with tifffile.TiffFile(name, mode="r+") as tiff:
        byte_counts = list(tiff.pages.first.databytecounts)
        byte_counts[4] //= 2
        tiff.pages.first.tags["TileByteCounts"].overwrite(byte_counts)
    with pytest.raises(distseg.InputError, match="is truncated or damaged"):
        read_image(name)


@pytest.mark.parametrize("compression", ["zlib", "jpeg"])
def test_absent_tiles_are_nodata(compression):
    image = make_rgb_image()
    tiles = (None if x > y else image[y : y + 32, x : x + 32] for y in (0, 32, 64) for x in (0, 32, 64))
    tifffile.imwrite("a.tif", tiles, shape=image.shape, dtype="u1", tile=(32, 32), compression=compression)
    np.testing.assert_array_equal(read_image("a.tif").valid, np.kron(np.tri(3), np.ones((32, 32))))
    assert "does not store" in open_source("a.tif", InputOptions()).notes[0]
    chunk = read_image("a.tif", nodata="none")
    assert chunk.valid is None
    assert not chunk.values[:32, 32:].any()


@pytest.mark.parametrize("nodata", [-9999, -3.4e38])
def test_absent_tiles_of_sparse_geotiff_are_its_nodata(nodata):
    image = IMAGE[..., 0].astype(np.float32)
    image[:32, 32:] = nodata
    write_image("a.tif", image, nodata=nodata, compress="deflate", sparse_ok=True, **TILES, **UTM)
    with tifffile.TiffFile("a.tif") as tiff:
        assert 0 in tiff.pages.first.databytecounts
    np.testing.assert_array_equal(read_image("a.tif").valid, image >= 0)
    assert open_source("a.tif", InputOptions()).notes == ()


def test_overview_has_band_metadata_of_full_resolution():
    with rasterio.open(write_image("a.tif", IMAGE[..., :2], names=["red", "nir"], nodata=7, **UTM), "r+") as dataset:
        dataset.scales = (1e-4, 2e-4)
        dataset.offsets = (-0.1, 0)
        dataset.build_overviews([2])
    full, overview = (open_source("a.tif", InputOptions(level=level)) for level in (0, 1))
    assert overview.bands == full.bands
    assert (overview.shape, overview.bands[1].name, overview.bands[1].scale) == ((35, 35), "nir", 2e-4)


@pytest.mark.parametrize(
    ("resolution", "unit", "expected"),
    [
        ((20_000, 10_000), "centimeter", (1, 0.5)),
        ((50_800, 50_800), "inch", (0.5, 0.5)),
        ((300, 300), "inch", None),
        ((118.11, 118.11), "centimeter", None),
        ((20_000, 20_000), "none", None),
    ],
)
def test_resolution_tags_give_pixel_size_unless_meant_for_printing(resolution, unit, expected):
    tifffile.imwrite("a.tif", make_rgb_image(), resolution=resolution, resolutionunit=unit, metadata=None)
    assert open_source("a.tif", InputOptions()).georeference.microns == (expected and pytest.approx(expected))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.png", "a.webp"])
def test_orientation_tag_is_applied_as_viewers_do(name, orientation):
    exif = Image.Exif()
    exif[tifffile.TIFF.TAGS["Orientation"]] = orientation
    Image.fromarray(make_rgb_image()[:50, :, 0]).save(name, exif=exif)
    Image.fromarray(make_rgb_image()[:50, :, 0]).save(f"upright_{name}")
    upright = Image.fromarray(read_image(f"upright_{name}").values[..., 0])
    upright.getexif().update(exif)
    np.testing.assert_array_equal(read_pixels(name, chunks=40)[0][..., 0], ImageOps.exif_transpose(upright))
