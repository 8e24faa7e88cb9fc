"""Writes a (c, z, y, x) uint16 volume in the formats of instruments, for the tests and the benchmark.

No library writes CZI, ND2, LIF or MIRAX on every platform, so those files have only what their readers require.
"""

import struct
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import mrcfile
import netCDF4
import nibabel
import numpy as np
import pydicom
from numpy.typing import NDArray

from distseg.core.windows import ChunkGrid

type Volume = NDArray[Any]

VOXEL_MICRONS = {"z": 2.0, "y": 0.5, "x": 0.25}
CHANNEL_NAMES = ("DAPI", "GFP", "RFP")
TILE_SIDE = 1024


def write_czi(path: Path, volume: Volume, tile_side: int = TILE_SIDE, is_compressed: bool = False) -> Path:
    grid = ChunkGrid(volume.shape, (1, 1, tile_side, tile_side))
    subblocks = (([span.start for span in window], volume[window], 1) for window in grid)
    return write_czi_subblocks(path, subblocks, is_compressed)


def write_czi_subblocks(
    path: Path, subblocks: Iterable[tuple[Sequence[int], Volume, int]], is_compressed: bool
) -> Path:
    """Each subblock has its (c, z, y, x) start at full resolution, its values, and its downsampling factor."""
    distances = (
        f'<Distance Id="{axis.upper()}"><Value>{size}e-6</Value></Distance>' for axis, size in VOXEL_MICRONS.items()
    )
    channels = (f'<Channel Id="{name}" Name="{name}"/>' for name in CHANNEL_NAMES)
    xml = (
        f"<ImageDocument><Metadata><Scaling><Items>{''.join(distances)}</Items></Scaling><Information><Image>"
        f"<Dimensions><Channels>{''.join(channels)}</Channels></Dimensions></Image></Information></Metadata>"
        "</ImageDocument>"
    ).encode()
    with path.open("wb") as file:

        def write_segment(name: bytes, data: bytes) -> int:
            offset = file.tell()
            file.write(struct.pack("<16sqq", name, len(data), len(data)) + data)
            return offset

        write_segment(b"ZISRAWFILE", bytes(512))
        entries = []
        for index, (starts, values, factor) in enumerate(subblocks):
            axes = [*zip(b"CZYX", starts, values.shape, (1, 1, factor, factor), strict=True)][::-1]
            axes.append((ord("M"), index, 1, 1))
            entry = struct.pack("<2siqiiB5xi", b"DV", 1, file.tell(), 0, 5 * is_compressed, factor > 1, len(axes))
            entry += b"".join(
                struct.pack("<B3xiifi", name, start, size * step, 0, size) for name, start, size, step in axes
            )
            data = bytes(imagecodecs.zstd_encode(values.tobytes(), 1)) if is_compressed else values.tobytes()
            write_segment(b"ZISRAWSUBBLOCK", (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0") + data)
            entries.append(entry)
        metadata_offset = write_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
        directory_offset = write_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
        file.seek(32)
        file.write(struct.pack("<i48xqq", 1, directory_offset, metadata_offset))
    return path


def write_nd2(path: Path, volume: Volume, is_rgb: bool = False, frame_count: int | None = None) -> Path:
    """With a `frame_count`, the acquisition stops before its last slice."""
    channel_count, depth, height, width = volume.shape
    frames = np.moveaxis(volume[::-1] if is_rgb else volume, 0, -1)[:frame_count]
    attributes = {"uiWidth": width, "uiHeight": height, "uiComp": channel_count, "uiSequenceCount": len(frames)}
    attributes |= {"uiWidthBytes": 2 * width * channel_count, "uiBpcInMemory": 16, "uiBpcSignificant": 16}
    planes = {
        f"a{index}": {
            "sDescription": name,
            "uiCompCount": 3 if is_rgb else 1,
            "dPinholeDiameter": -1.0,
            "pFluorescentProbe": {"m_sName": name},
        }
        for index, name in enumerate(CHANNEL_NAMES[: 1 if is_rgb else channel_count])
    }
    picture = {
        "bCalibrated": 1,
        "dCalibration": VOXEL_MICRONS["x"],
        "sPicturePlanes": {"uiCount": len(planes), "sPlaneNew": planes},
    }
    loop = {"eType": 4, "uLoopPars": {"uiCount": depth, "dZStep": VOXEL_MICRONS["z"]}}
    signature = b"ND2 CHUNK MAP SIGNATURE 0000001!"
    chunk_map = []
    with path.open("wb") as file:

        def write_chunk(name: bytes, data: bytes) -> None:
            chunk_map.append(name + struct.pack("<QQ", file.tell(), len(data)))
            name = name.ljust(4072 if name.startswith(b"ImageData") else 0, b"\0")  # Pixels are page-aligned.
            file.write(struct.pack("<IIQ", 0x0ABECEDA, len(name), len(data)) + name + data)

        write_chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"))
        write_chunk(b"ImageAttributesLV!", _encode_variant("SLxImageAttributes", attributes))
        write_chunk(b"ImageMetadataSeqLV|0!", _encode_variant("SLxPictureMetadata", picture))
        write_chunk(b"ImageMetadataLV!", _encode_variant("SLxExperiment", loop))
        for index, frame in enumerate(frames):
            write_chunk(b"ImageDataSeq|%d!" % index, bytes(8) + frame.tobytes())
        trailer = signature + struct.pack("<Q", file.tell())
        write_chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", b"".join(chunk_map[1:]) + trailer)
    return path


def _encode_variant(name: str, value: Any) -> bytes:
    """Encode one entry of ND2's metadata."""
    label = bytes([len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if isinstance(value, dict):
        content = b"".join(_encode_variant(*item) for item in value.items())
        sizes = struct.pack("<IQ", len(value), 13 + len(label) + len(content))
        return b"\x0b" + label + sizes + content + bytes(8 * len(value))
    if isinstance(value, str):
        return b"\x08" + label + f"{value}\0".encode("utf-16-le")
    return (
        b"\x06" + label + struct.pack("<d", value)
        if isinstance(value, float)
        else b"\x03" + label + struct.pack("<I", value)
    )


def write_lif(path: Path, volume: Volume, is_rgb: bool = False) -> Path:
    """A colour image has interleaved blue, green and red samples, in padded rows."""
    stored = np.pad(np.moveaxis(volume[::-1], 0, -1), [(0, 0), (0, 0), (0, 2), (0, 0)]) if is_rgb else volume
    stored = np.ascontiguousarray(stored)
    channel_stride, *strides = np.roll(stored.strides, int(is_rgb))
    channels = (
        f'<ChannelDescription DataType="0" ChannelTag="{(3 - index) * is_rgb}" Resolution="16" '
        'NameOfMeasuredQuantity="" '
        f'Min="0" Max="65535" Unit="" LUTName="" IsLUTInverted="0" BytesInc="{index * channel_stride}" BitInc="0">'
        f"<ChannelProperty><Key>DyeName</Key><Value>{name * (not is_rgb)}</Value></ChannelProperty>"
        "</ChannelDescription>"
        for index, name in enumerate(CHANNEL_NAMES[: len(volume)])
    )
    dimensions = (
        f'<DimensionDescription DimID="{number}" NumberOfElements="{size}" Origin="0" Length="{(size - 1) * step}e-6" '
        f'Unit="m" BytesInc="{stride}" BitInc="0"/>'
        for number, size, step, stride in zip((3, 2, 1), volume.shape[1:], VOXEL_MICRONS.values(), strides, strict=True)
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Children><Element Name="image"><Data><Image>'
        f"<ImageDescription><Channels>{''.join(channels)}</Channels><Dimensions>{''.join(dimensions)}</Dimensions>"
        f'</ImageDescription></Image></Data><Memory Size="{stored.nbytes}" MemoryBlockID="M"/></Element></Children>'
        "</Element></LMSDataContainerHeader>"
    )
    with path.open("wb") as file:
        file.write(struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le"))
        file.write(struct.pack("<IIBQBI", 0x70, 16, 0x2A, stored.nbytes, 0x2A, 1) + "M".encode("utf-16-le"))
        stored.tofile(file)
    return path


def write_nifti(path: Path, volume: Volume) -> Path:
    values = volume.T[:, :, :, None] if len(volume) > 1 else volume[0].T
    matrix = np.diag([*(VOXEL_MICRONS[axis] / 1000 for axis in "xyz"), 1])
    nibabel.save(nibabel.Nifti1Image(values, matrix), path)  # type: ignore[no-untyped-call]
    return path


def write_mrc(path: Path, volume: Volume) -> Path:
    """The format has no channels, so only the first is written."""
    with mrcfile.new(path, volume[0], "gzip" if path.suffix == ".gz" else None) as file:
        file.voxel_size = tuple(VOXEL_MICRONS[axis] * 1e4 for axis in "xyz")
    return path


def write_dicom_series(directory: Path, volume: Volume, prefix: str = "", **attributes: Any) -> Path:
    """Write one grey channel, or three colours. The files' names run against the slices' positions."""
    directory.mkdir(exist_ok=True)
    for index, plane in enumerate(np.moveaxis(volume, 0, -1)):
        dataset: Any = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.CTImageStorage
        dataset.SeriesInstanceUID = "1.2.3"
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.ImagePositionPatient = [10, 20, round(index * VOXEL_MICRONS["z"] / 1000, 6)]
        dataset.PixelSpacing = [VOXEL_MICRONS[axis] / 1000 for axis in "yx"]
        dataset.set_pixel_data(plane.squeeze(), "RGB" if len(volume) == 3 else "MONOCHROME2", 16)
        dataset.update(attributes)
        dataset.save_as(directory / f"{prefix}{volume.shape[1] - index}", enforce_file_format=True)
    return directory


def write_hdf5(path: Path, volume: Volume, **settings: Any) -> Path:
    """A NetCDF-4 file is an HDF5 file, and h5py has no wheel for every Python."""
    with netCDF4.Dataset(path, "w") as file:
        variable = _create_variable(file, "volume", volume, **settings)
        variable.axistags = '{"axes": [{"key": "c"}, {"key": "z"}, {"key": "y"}, {"key": "x"}]}'
        variable.element_size_um = list(VOXEL_MICRONS.values())
    return path


def write_imaris(path: Path, volume: Volume) -> Path:
    """Write two resolution levels."""
    chunk_shape = (min(8, volume.shape[1]), 128, 128)
    with netCDF4.Dataset(path, "w") as file:
        extents = np.multiply(volume.shape[1:], list(VOXEL_MICRONS.values()))[::-1]
        image = file.createGroup("DataSetInfo/Image")
        image.setncatts(
            {f"Ext{end}{axis}": str(5 + extents[axis] * (end == "Max")) for end in ("Min", "Max") for axis in range(3)}
        )
        for level, channels in enumerate([volume, volume[..., ::2, ::2]]):
            for index, values in enumerate(channels):
                file.createGroup(f"DataSetInfo/Channel {index}").Name = CHANNEL_NAMES[index]
                group = file.createGroup(f"DataSet/ResolutionLevel {level}/TimePoint 0/Channel {index}")
                group.setncatts({f"ImageSize{axis}": str(size) for axis, size in zip("ZYX", values.shape, strict=True)})
                padded = np.pad(
                    values, [(0, -size % side) for size, side in zip(values.shape, chunk_shape, strict=True)]
                )
                _create_variable(group, "Data", padded, compression="zlib", complevel=1, chunksizes=chunk_shape)
    return path


def _create_variable(group: Any, name: str, values: Volume, **settings: Any) -> Any:
    dims = [group.createDimension(f"{name}_{axis}", size) for axis, size in enumerate(values.shape)]
    variable = group.createVariable(name, values.dtype, dims, **settings)
    variable[:] = values
    return variable


def write_mirax(path: Path, rgb: NDArray[np.uint8], tile_side: int = 256, omitted_tiles: Sequence[int] = ()) -> Path:
    """Write a (y, x, 3) picture of whole tiles as one level of PNG images, without overlaps."""
    directory = path.with_suffix("")
    directory.mkdir(exist_ok=True)
    path.write_bytes(imagecodecs.jpeg8_encode(rgb[:8, :8].copy()))
    grid = ChunkGrid(rgb.shape[:2], (tile_side, tile_side))
    records = []
    with (directory / "Data0000.dat").open("wb") as file:
        for index in sorted(set(range(len(grid))) - set(omitted_tiles)):
            data = imagecodecs.png_encode(rgb[grid[index]].copy(), level=zlib.Z_BEST_SPEED)
            records.append(struct.pack("<4i", index, file.tell(), len(data), 0))
            file.write(data)
    # The version and the slide's identifier precede the roots, a table of levels, and a list of pages of records.
    header = b"01.02id" + struct.pack("<7i", 15, 0, 19, 0, 27, len(records), 0)
    (directory / "Index.dat").write_bytes(header + b"".join(records))
    row_count, column_count = grid.grid_shape
    sections = {
        "GENERAL": f"SLIDE_VERSION=01.02 SLIDE_ID=id IMAGENUMBER_X={column_count} IMAGENUMBER_Y={row_count} "
        "OBJECTIVE_MAGNIFICATION=20",
        "HIERARCHICAL": "HIER_COUNT=1 NONHIER_COUNT=0 INDEXFILE=Index.dat HIER_0_COUNT=1 HIER_0_VAL_0_SECTION=LEVEL",
        "DATAFILE": "FILE_COUNT=1 FILE_0=Data0000.dat",
        "LEVEL": f"IMAGE_CONCAT_FACTOR=0 OVERLAP_X=0 OVERLAP_Y=0 IMAGE_FILL_COLOR_BGR=0 IMAGE_FORMAT=PNG "
        f"DIGITIZER_WIDTH={tile_side} DIGITIZER_HEIGHT={tile_side} "
        f"MICROMETER_PER_PIXEL_X={VOXEL_MICRONS['x']} MICROMETER_PER_PIXEL_Y={VOXEL_MICRONS['y']}",
    }
    lines = [line for name, keys in sections.items() for line in (f"[{name}]", *keys.split())]
    lines.insert(lines.index("[HIERARCHICAL]") + 1, "HIER_0_NAME=Slide zoom level")
    (directory / "Slidedat.ini").write_text("\n".join(lines))
    return path
