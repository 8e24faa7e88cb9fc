import pickle

import cloudpickle
import dask.array as da
import numpy as np
import pyproj
import pytest
import rasterio
import tifffile
from helpers import UTM, make_multispectral_image, read_pixels, write_image
from rasterio import Affine

import distseg
from distseg.core.options import InputOptions
from distseg.core.windows import ChunkGrid
from distseg.io.readers.base import MaskProvider
from distseg.io.readers.masks import BlockMask, RasterMask, apply_mask
from distseg.io.readers.source import open_source
from distseg.scan.graphs import build_pixel_blocks

IMAGE = make_multispectral_image()
COARSE_MASK = np.random.default_rng(0).random((12, 12)) < 0.5
MASK = COARSE_MASK.repeat(8, 0).repeat(8, 1)
CLASSES = np.random.default_rng(0).integers(1, 8, (96, 96), np.uint8)


def create_raster_mask(source, target):
    return RasterMask(open_source(source, InputOptions()), target)


PROVIDERS = {
    "blocks": lambda target: BlockMask(COARSE_MASK, (8, 8)),
    "file": lambda target: create_raster_mask(write_image("mask.tif", MASK.astype(np.uint8), **UTM), target),
    "array": lambda target: create_raster_mask(MASK, target),
    "coarse array": lambda target: create_raster_mask(COARSE_MASK, target),
    "lazy array": lambda target: create_raster_mask(da.from_array(MASK, 40), target),
    "coarse lazy array": lambda target: create_raster_mask(da.from_array(COARSE_MASK, 5), target),
}


@pytest.mark.parametrize("name", PROVIDERS)
def test_mask_provider_fulfils_contract(name):
    target = open_source(write_image("a.tif", IMAGE, **UTM), InputOptions())
    provider = pickle.loads(cloudpickle.dumps(PROVIDERS[name](target)))
    assert isinstance(provider, MaskProvider)
    masked = apply_mask(target, provider)
    assert masked.is_masked
    assert masked.reader.capabilities.is_lazy == ("lazy" in name)
    assert masked.reader.capabilities.is_streaming == ("array" not in name)
    assert any(file.endswith("mask.tif") for file in masked.files) == (name == "file")
    grid = ChunkGrid(target.shape, (50, 70))
    blocks = build_pixel_blocks(masked.reader, grid, (1,)).to_delayed().ravel()
    for window, block in zip(grid, blocks, strict=True):
        np.testing.assert_array_equal(provider.read_valid_mask(window), MASK[window], strict=True)
        values, mask = block.compute(scheduler="sync")
        np.testing.assert_array_equal(mask, MASK[window], strict=True)
        np.testing.assert_array_equal(values, IMAGE[window][..., 1:2])


def test_mask_excludes_its_zeros_and_its_nodata():
    values = np.tri(48, dtype=np.uint8)
    values[40, 3] = 255
    write_image("mask.tif", values, nodata=255, crs=UTM["crs"], transform=UTM["transform"] @ Affine.scale(2))
    expected = (values == 1).repeat(2, 0).repeat(2, 1)
    np.testing.assert_array_equal(
        read_pixels(write_image("a.tif", IMAGE, **UTM), mask="mask.tif", chunks=31)[1], expected
    )
    for source in ("a.tif", IMAGE, da.from_array(IMAGE, 50)):
        assert distseg.fit(source, mask=expected, k=2).pixels == expected.sum()


def test_mask_uses_values_and_not_palette():
    with rasterio.open(write_image("mask.tif", np.tri(96, dtype=np.uint8), **UTM), "r+") as dataset:
        dataset.write_colormap(1, {0: (255, 255, 255), 1: (0, 0, 0)})
    np.testing.assert_array_equal(read_pixels(IMAGE, mask="mask.tif")[1], np.tri(96))


@pytest.mark.parametrize(
    ("mask_values", "expected_values"), [("1,4-6", [1, 4, 5, 6]), ([2, "6-7"], [2, 6, 7]), (3, [3]), ("-5-2", [1, 2])]
)
def test_mask_values_keep_listed_classes_even_if_nodata(mask_values, expected_values):
    write_image("classes.tif", CLASSES, nodata=2, **UTM)
    valid = read_pixels(IMAGE, mask="classes.tif", mask_values=mask_values)[1]
    np.testing.assert_array_equal(valid, np.isin(CLASSES, expected_values))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": CLASSES}, "several non-zero values, from 1 to 7, and excludes no pixel.*mask_values="),
        ({"mask_values": 1}, "mask_values='1' needs mask="),
        ({"mask": CLASSES, "mask_values": "6-4"}, "ascending ranges"),
        ({"mask": CLASSES, "mask_values": "cloud"}, "list of integers"),
        ({"mask": IMAGE, "mask_values": 1}, "needs a mask of one band"),
        ({"mask": MASK[:50]}, "give the mask the image's extent"),
    ],
)
def test_open_source_refuses_ambiguous_mask(options, message):
    with pytest.raises(distseg.InputError, match=message):
        open_source(IMAGE, InputOptions(**options))


def test_class_mask_that_excludes_pixels_gives_note():
    assert not open_source(IMAGE, InputOptions(mask=np.full((96, 96), 255, np.uint8))).notes
    assert not open_source(IMAGE, InputOptions(mask=MASK * np.uint8(255))).notes
    [note] = open_source(IMAGE, InputOptions(mask=CLASSES * MASK)).notes
    assert "--mask-values" in note


@pytest.mark.parametrize("coarse_shape", [(24, 23), (23, 22)], ids=["rounded up", "rounded down"])
def test_mask_may_be_coarser_pyramid_level(coarse_shape):
    coarse = MASK[::4, ::4][: coarse_shape[0], : coarse_shape[1]]
    expected = np.pad(coarse.repeat(4, 0).repeat(4, 1), (0, 4), "edge")[:95, :90]
    np.testing.assert_array_equal(read_pixels(IMAGE[:95, :90], mask=coarse, chunks=37)[1], expected)


def test_mask_may_be_much_finer_than_image():
    np.testing.assert_array_equal(read_pixels(IMAGE, mask=MASK.repeat(24, 0).repeat(24, 1))[1], MASK)


def test_open_source_refuses_calibrated_mask_of_other_extent():
    for name, values in {"a.ome.tif": IMAGE[..., 0], "mask.ome.tif": MASK[:48, :48].astype(np.uint8)}.items():
        tifffile.imwrite(name, values, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    with pytest.raises(distseg.InputError, match="give the mask the image's extent"):
        open_source("a.ome.tif", InputOptions(mask="mask.ome.tif"))


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        (UTM["crs"], UTM["transform"] @ Affine.translation(20, -30)),
        (UTM["crs"], UTM["transform"] @ Affine.translation(30, -9) @ Affine.rotation(25)),
        ("EPSG:4326", Affine(1.1e-4, 0, 15.002, 0, -0.9e-4, 45.152)),
    ],
    ids=["shifted", "rotated", "geographic"],
)
@pytest.mark.parametrize("chunks", [None, 29])
def test_mask_on_other_grid_applies_at_each_pixel_centre(crs, transform, chunks):
    write_image("mask.tif", MASK.astype(np.uint8), crs=crs, transform=transform)
    centres = UTM["transform"] @ tuple(np.meshgrid(np.arange(96) + 0.5, np.arange(96) + 0.5))
    columns, rows = ~transform @ pyproj.Transformer.from_crs(UTM["crs"], crs, always_xy=True).transform(*centres)
    expected = np.pad(MASK, 100)[np.floor(rows).astype(int) + 100, np.floor(columns).astype(int) + 100]
    assert 0.1 < expected.mean() < 0.5
    valid = read_pixels(write_image("a.tif", IMAGE, **UTM), mask="mask.tif", chunks=chunks)[1]
    np.testing.assert_array_equal(valid, expected)
