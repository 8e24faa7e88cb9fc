import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from helpers import make_multispectral_image, make_rgb_image, read_pixels

import distseg

STACK = np.random.default_rng(0).integers(0, 4096, (2, 4, 3, 70, 90), np.uint16)  # (t, z, c, y, x)
CHANNELS = ["DAPI", "GFP", "Cy5"]


def write_ome_zarr(version):
    axes = [{"name": "t", "type": "time"}, {"name": "z", "type": "space"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
    levels = [
        {"path": f"s{i}", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1, 500 * 2**i, 250 * 2**i]}]}
        for i in range(2)
    ]
    ome = {
        "multiscales": [{"axes": axes, "datasets": levels}],
        "omero": {"channels": [{"label": name} for name in CHANNELS]},
    }
    attributes = ome if version == "0.4" else {"ome": {"version": version, **ome}}
    group = zarr.create_group("a.ome.zarr", zarr_format=2 if version == "0.4" else 3, attributes=attributes)
    for level in range(2):
        group.create_array(f"s{level}", data=STACK[..., :: 2**level, :: 2**level], chunks=(1, 1, 1, 32, 32))
    return "a.ome.zarr"


def write_ome_tiff(**options):
    sizes = {"PhysicalSizeY": 0.5, "PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}
    with tifffile.TiffWriter("a.ome.tif") as tiff:
        options["photometric"] = "minisblack"
        tiff.write(STACK, subifds=1, metadata={"axes": "TZCYX", "Channel": {"Name": CHANNELS}, **sizes}, **options)
        tiff.write(STACK[..., ::2, ::2], subfiletype=1, **options)
    return "a.ome.tif"


def write_imagej():
    tifffile.imwrite(
        "a.tif", STACK, imagej=True, resolution=(4, 2), byteorder=">", metadata={"axes": "TZCYX", "unit": "um"}
    )
    return "a.tif"


PYRAMIDS = {
    "ome-zarr 0.4": lambda: write_ome_zarr("0.4"),
    "ome-zarr 0.5": lambda: write_ome_zarr("0.5"),
    "ome-tiff, tiled": lambda: write_ome_tiff(tile=(32, 32), compression="zlib"),
    "ome-tiff, strips": lambda: write_ome_tiff(rowsperstrip=9, compression="lzw"),
    "ome-tiff, raw": write_ome_tiff,
}


@pytest.mark.parametrize("write_stack", [*PYRAMIDS.values(), write_imagej], ids=[*PYRAMIDS, "imagej"])
def test_time_and_depth_are_kept_unless_selected(write_stack):
    path = write_stack()
    np.testing.assert_array_equal(read_pixels(path, chunks=25)[0], np.moveaxis(STACK, 2, -1))
    np.testing.assert_array_equal(read_pixels(path, select="z=2")[0], np.moveaxis(STACK[:, 2], 1, -1))
    with pytest.raises(distseg.InputError, match="z=4 is outside"):
        distseg.fit(path, select="t=0,z=4")
    np.testing.assert_array_equal(read_pixels(path, select="T=1, z=3", chunks=25)[0], STACK[1, 3].transpose(1, 2, 0))
    assert distseg.info(path, select={"time": 1, "z": 3})["microns"] == pytest.approx((0.5, 0.25))


@pytest.mark.parametrize("name", PYRAMIDS)
def test_level_has_channel_names_and_scaled_pixel_size(name):
    path = PYRAMIDS[name]()
    options = {"select": "t=1,z=2", "level": 1, "bands": "cy5,dapi"}
    np.testing.assert_array_equal(read_pixels(path, **options)[0], STACK[1, 2, ::-2, ::2, ::2].transpose(1, 2, 0))
    assert distseg.info(path, **options)["microns"] == pytest.approx((1, 0.5))


def test_positions_need_select():
    with tifffile.TiffWriter("wells.ome.tif") as tiff:
        for seed in range(3):
            tiff.write(
                make_rgb_image(seed=seed).transpose(2, 0, 1),
                photometric="rgb",
                planarconfig="separate",
                compression="zlib",
            )
    with pytest.raises(distseg.InputError, match=r"along p \(0 to 2\)"):
        distseg.fit("wells.ome.tif")
    np.testing.assert_array_equal(
        read_pixels("wells.ome.tif", select="p=2", bands="3,2")[0], make_rgb_image(seed=2)[..., :0:-1]
    )


def test_absent_tiles_of_slide_are_nodata(cluster):
    image = make_rgb_image(96)
    tiles = (None if x > y else image[y : y + 32, x : x + 32] for y in (0, 32, 64) for x in (0, 32, 64))
    description = "Aperio Image Library\n96x96|MPP = 0.25"
    tifffile.imwrite(
        "a.svs",
        tiles,
        shape=image.shape,
        dtype=image.dtype,
        tile=(32, 32),
        compression="zlib",
        description=description,
        metadata=None,
    )
    result = distseg.segment("a.svs", k=3, chunks=40, scheduler=cluster.scheduler_address)
    np.testing.assert_array_equal(result.labels == 0, np.kron(1 - np.tri(3), np.ones((32, 32))))


def test_multifile_ome_tiff_opens_from_any_file(cluster):
    planes = "".join(
        f'<TiffData FirstC="{c}" PlaneCount="1"><UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in (0, 1)
    )
    for c in (0, 1):
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{c}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" '
            f'SizeX="96" SizeY="96" SizeC="2" SizeZ="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"c{c}.ome.tif", make_multispectral_image()[..., c], description=xml, metadata=None)
    expected = distseg.fit(make_multispectral_image()[..., :2], k=3).centres
    for source in ("c1.ome.tif", ["c0.ome.tif", "c1.ome.tif"], "."):
        np.testing.assert_array_equal(distseg.fit(source, k=3, scheduler=cluster.scheduler_address).centres, expected)
    with pytest.raises(distseg.InputError, match="is the input"):
        distseg.segment("c0.ome.tif", "c1.ome.tif", overwrite=True)
    os.remove("c1.ome.tif")
    with pytest.raises(distseg.InputError, match="lacks some of its planes"):
        distseg.fit("c0.ome.tif")


def test_companion_file_supplies_ome_metadata():
    namespace = 'xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    channels = "".join(f'<Channel ID="Channel:0:{index}" Name="{name}"/>' for index, name in enumerate(CHANNELS))
    header = f'<OME {namespace} UUID="urn:uuid:1"><BinaryOnly MetadataFile="a.companion.ome" UUID="urn:uuid:2"/></OME>'
    tifffile.imwrite(
        "a.ome.tif", STACK[0, 0], photometric="minisblack", description=header, metadata=None, compression="zlib"
    )
    with pytest.raises(distseg.InputError, match=r"companion file a\.companion\.ome, which is missing"):
        distseg.info("a.ome.tif")
    Path("a.companion.ome").write_text(
        f'<OME {namespace} UUID="urn:uuid:2"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" '
        f'Type="uint16" SizeX="90" SizeY="70" SizeC="3" SizeZ="1" SizeT="1">{channels}<TiffData PlaneCount="3">'
        '<UUID FileName="a.ome.tif">urn:uuid:1</UUID></TiffData></Pixels></Image></OME>'
    )
    raster = distseg.open_raster("a.ome.tif", bands="GFP")
    np.testing.assert_array_equal(raster[..., 0], STACK[0, 0, 1])
    assert set(map(os.path.basename, raster.encoding["sources"])) == {"a.ome.tif", "a.companion.ome"}


def write_micro_manager_stack(path, planes):
    """Write the layout of Micro-Manager's "image file stack", whose header indexes the planes."""
    height, width = planes.shape[1:]
    summary = {"MicroManagerVersion": "2.0", "Frames": 1, "Channels": len(planes), "ChNames": CHANNELS}
    summary_bytes = json.dumps(summary).encode().ljust(200)
    texts = [b'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"></OME>\0', b'{"Camera": "none"}\0']
    index_offset = 40 + len(summary_bytes)
    text_offset = index_offset + 8 + 20 * len(planes)
    first_offset = text_offset + 128
    offsets = [first_offset + index * (162 + planes[0].nbytes) for index in range(len(planes))]
    content = struct.pack(
        "<2sH9I", b"II", 42, first_offset, 54773648, index_offset, 483765892, 0, 99384722, 0, 2355492, 200
    )
    content += summary_bytes + struct.pack("<2I", 3453623, len(planes))
    content += b"".join(struct.pack("<5I", channel, 0, 0, 0, offset) for channel, offset in enumerate(offsets))
    content += b"".join(texts).ljust(128, b"\0")
    for plane, offset, next_offset in zip(planes, offsets, [*offsets[1:], 0], strict=True):
        numbers = {256: width, 257: height, 258: 16, 259: 1, 262: 1, 273: offset + 162, 274: 1, 277: 1, 278: height}
        tags = [(code, 4, 1, value) for code, value in (numbers | {279: plane.nbytes, 296: 1}).items()]
        tags += [(270, 2, len(texts[0]), text_offset), (51123, 2, len(texts[1]), text_offset + len(texts[0]))]
        content += struct.pack("<H", len(tags)) + b"".join(struct.pack("<2H2I", *tag) for tag in sorted(tags))
        content += struct.pack("<I", next_offset) + plane.tobytes()
    Path(path).write_bytes(content)


def test_micro_manager_stack_is_read_by_its_index():
    write_micro_manager_stack("a_MMStack.ome.tif", STACK[0, 0])
    np.testing.assert_array_equal(
        read_pixels("a_MMStack.ome.tif", bands="Cy5,GFP")[0], STACK[0, 0, :0:-1].transpose(1, 2, 0)
    )
    os.truncate("a_MMStack.ome.tif", os.path.getsize("a_MMStack.ome.tif") - 1000)
    with pytest.raises(distseg.InputError, match=r"truncated|lacks some of its planes"):
        distseg.info("a_MMStack.ome.tif")


@pytest.mark.parametrize("path", ["a.qptiff", "a.tif"])
def test_pages_supply_channel_names(path):
    with tifffile.TiffWriter(path) as tiff:
        for name, plane in zip(CHANNELS, STACK[0, 0], strict=True):
            root = "PerkinElmer-QPI-ImageDescription"
            description = f'<?xml version="1.0" encoding="utf-16"?><{root}><Name>{name}</Name></{root}>'
            qpi_tags = {"description": description, "software": "PerkinElmer-QPI"}
            tiff.write(
                plane, metadata=None, **qpi_tags if path == "a.qptiff" else {"extratags": [("PageName", "s", 0, name)]}
            )
    np.testing.assert_array_equal(read_pixels(path, band_axis=0, bands="GFP")[0][..., 0], STACK[0, 0, 1])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ome.tif", {"metadata": {"PhysicalSizeY": 5000, "PhysicalSizeYUnit": "\u00c5", "PhysicalSizeX": 0.25}}),
        ("a.tif", {"imagej": True, "resolution": (4, 1 / 500), "metadata": {"unit": "micron", "yunit": "nm"}}),
    ],
)
def test_each_axis_has_its_own_unit(name, options):
    tifffile.imwrite(name, STACK[0, 0, 0], **options)
    assert distseg.info(name)["microns"] == pytest.approx((0.5, 0.25))


def test_pages_of_one_column_are_the_rows_of_one_band():
    image = STACK[0, 0, 0][..., None]
    with tifffile.TiffWriter("a.tif") as tiff:
        for row in image:
            tiff.write(row, metadata=None)
    np.testing.assert_array_equal(read_pixels("a.tif")[0], image)
