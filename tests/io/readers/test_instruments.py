"""The formats of the `microscopy` extra."""

import gzip
import importlib
import os
import pickle
import struct
import sys
from functools import partial
from pathlib import Path

import instrument_scenes as scenes
import netCDF4
import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distseg
from distseg.core.options import InputOptions
from distseg.core.windows import get_full_window
from distseg.io.readers.instruments.gzip_file import SeekableGzipFile
from distseg.io.readers.source import open_source

VOLUME = np.random.default_rng(0).integers(1, 4000, (3, 4, 20, 30), np.uint16)
PICTURE = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
NAMES = list(scenes.CHANNEL_NAMES)
# For each file: its writer, and the names of the channels that it holds.
FORMATS = {
    "a.czi": (partial(scenes.write_czi, tile_side=16), NAMES),
    "zstd.czi": (partial(scenes.write_czi, is_compressed=True), NAMES),
    "a.nd2": (scenes.write_nd2, NAMES),
    "a.lif": (scenes.write_lif, NAMES),
    "a.nii": (scenes.write_nifti, [None] * 3),
    "a.nii.gz": (scenes.write_nifti, [None] * 3),
    "a.rec": (scenes.write_mrc, [None]),
    "a.map.gz": (scenes.write_mrc, [None]),
    "series": (scenes.write_dicom_series, [None]),
    "a.h5": (scenes.write_hdf5, [None] * 3),
    "chunked.h5": (
        partial(scenes.write_hdf5, compression="zlib", fletcher32=True, chunksizes=(1, 3, 8, 8)),
        [None] * 3,
    ),
    "a.ims": (scenes.write_imaris, NAMES),
}


def open_raster(source, **options):
    return open_source(source, InputOptions(**options))


def read_values(raster):
    """Return the (c, ..., y, x) values, masked where the reader finds none."""
    values, valid = raster.reader.read_window(get_full_window(raster.shape), raster.band_indices)
    values = np.moveaxis(values, -1, 0)
    return np.ma.masked_array(values, False if valid is None else np.broadcast_to(~valid, values.shape))


def write_format(name):
    write, names = FORMATS[name]
    return write(Path(name), VOLUME[: len(names)])


@pytest.mark.parametrize("name", FORMATS)
def test_driver_reads_any_window_with_names_and_voxel_size(name):
    raster = open_raster(write_format(name))
    assert (raster.stack_axes, [band.name for band in raster.bands]) == (("z",), FORMATS[name][1])
    expected_microns = (2, 0.25, 0.25) if name == "a.nd2" else (2, 0.5, 0.25)
    assert (raster.georeference.z_microns, *raster.georeference.microns) == pytest.approx(expected_microns)
    reader = pickle.loads(pickle.dumps(raster.reader))
    spans = (st.slices(size).map(lambda span, size=size: slice(*span.indices(size)[:2])) for size in raster.shape)

    @settings(max_examples=10)
    @given(st.tuples(*(span.filter(lambda span: 0 <= span.start < span.stop) for span in spans)))
    def check_window(window):
        band_indices = raster.band_indices[::-2]
        values, valid = reader.read_window(window, band_indices)
        np.testing.assert_array_equal(values, np.moveaxis(VOLUME[list(band_indices)], 0, -1)[window])
        assert valid is None

    check_window()
    np.testing.assert_array_equal(read_values(open_raster(name, select="z=2")), VOLUME[: len(raster.bands), 2])


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "series"])
def test_driver_refuses_truncated_file(name):
    path = write_format(name)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(distseg.InputError, match=r"truncated or damaged|is complete"):
        read_values(open_raster(name))


@pytest.mark.parametrize(
    ("name", "content", "module_name"),
    [
        ("a.czi", b"", "czifile"),
        ("a.nd2", b"", "nd2"),
        ("a.lif", b"", "liffile"),
        ("a.nii.gz", b"", "nibabel"),
        ("a.mrxs", b"", "openslide"),
        ("1234", bytes(128) + b"DICM", "pydicom"),
        ("a.map", bytes(208) + b"MAP ", "mrcfile"),
    ],
)
def test_error_without_extra_gives_install_command(name, content, module_name, monkeypatch):
    Path(name).write_bytes(content)
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(distseg.InputError, match=r"pip install 'distseg\[microscopy\]'"):
        open_raster(name)


def test_url_is_refused_without_request():
    with pytest.raises(distseg.InputError, match=r"1/a.czi is a Zeiss CZI file, which must be a local file"):
        open_raster("http://127.0.0.1:1/a.czi?token=secret")


def test_gzip_file_of_several_members_is_read_in_any_order():
    data = np.random.default_rng(0).integers(4, size=3 * 2**20, dtype=np.uint8).tobytes()
    Path("a.gz").write_bytes(gzip.compress(data[:1_500_000], 1) + gzip.compress(data[1_500_000:], 1))
    file = SeekableGzipFile("a.gz", len(data))
    for start, stop in [(2_000_000, 2_000_010), (5, 9), (1_400_000, 1_500_000), (1_500_000, len(data)), (9, 2**21)]:
        assert file.read_bytes(start, stop - start) == data[start:stop]


def test_corrupt_gzip_data_is_refused():
    data = bytearray(gzip.compress(scenes.write_mrc(Path("a.mrc"), np.tile(VOLUME[:1], (1, 9, 9))).read_bytes(), 0))
    data[len(data) // 2] ^= 1
    Path("a.mrc.gz").write_bytes(data)
    with pytest.raises(distseg.InputError, match=r"truncated or damaged"):
        read_values(open_raster("a.mrc.gz"))


@pytest.mark.parametrize(("name", "write"), [("a.nd2", scenes.write_nd2), ("a.lif", scenes.write_lif)])
def test_colour_samples_are_stored_blue_first(name, write):
    raster = open_raster(write(Path(name), VOLUME, is_rgb=True))
    np.testing.assert_array_equal(read_values(raster)[list(raster.colour_band_indices)], VOLUME)


def test_nd2_frames_after_stopped_acquisition_are_invalid():
    values = read_values(open_raster(scenes.write_nd2(Path("a.nd2"), VOLUME, frame_count=3)))
    assert values.mask.any(axis=(0, 2, 3)).tolist() == [False, False, False, True]


def test_czi_mosaic_has_last_tile_on_top_invalid_gaps_and_levels():
    first, second = VOLUME[:1, :1], VOLUME[1:2, :1]
    subblocks = [
        ([0, 0, -100, 50], first, 1),
        ([0, 0, -90, 60], second, 1),
        ([0, 0, -100, 50], first[..., :15, :20], 2),
    ]
    path = scenes.write_czi_subblocks(Path("a.czi"), subblocks, is_compressed=False)
    expected = np.zeros((30, 40), np.uint16)
    expected[:20, :30] = first
    expected[10:, 10:] = second
    values = read_values(open_raster(path))[0]
    np.testing.assert_array_equal(values.data, expected)
    np.testing.assert_array_equal(values.mask, expected == 0)
    assert distseg.fit(path, k=2).pixels == np.count_nonzero(expected)
    level = open_raster(path, level=1)
    np.testing.assert_array_equal(read_values(level), first[0, :, :15, :20])
    assert level.georeference.microns == pytest.approx((1, 0.5))


def test_imaris_level_has_its_own_size():
    raster = open_raster(scenes.write_imaris(Path("a.ims"), VOLUME), level=1)
    np.testing.assert_array_equal(read_values(raster), VOLUME[..., ::2, ::2])
    assert (raster.georeference.z_microns, *raster.georeference.microns) == pytest.approx((2, 1, 0.5))


def test_hdf5_lists_datasets_and_fills_unwritten_chunks():
    with netCDF4.Dataset("a.h5", "w") as file:
        dims = [file.createDimension(name, size) for name, size in zip("abc", VOLUME.shape[1:], strict=True)]
        file.createVariable("preview", "u2", dims[1:])[:] = 1
        file.createVariable("scan/data", ">u2", dims, endian="big", chunksizes=(1, 20, 30), fill_value=7)[:3] = VOLUME[
            0, :3
        ]
    with pytest.raises(distseg.InputError, match=r"2 images \(p=0: /preview, 20 30; p=1: /scan/data, 4 20 30\)"):
        open_raster("a.h5")
    values = read_values(open_raster("a.h5", select="p=1", stack="z"))
    np.testing.assert_array_equal(values[0], [*VOLUME[0, :3], np.full((20, 30), 7)])
    assert open_raster("a.h5", bands="preview", band_axis=0).shape == (20, 30)


def test_nifti_has_scaling_interval_and_matrix_in_millimetres():
    matrix = np.array([[0, -2, 0, 5], [3, 0, 0, 6], [0, 0, 4, 7], [0, 0, 0, 1]])
    image = nibabel.Nifti2Image(VOLUME.T.astype(">i2"), matrix, nibabel.Nifti2Header(endianness=">"), dtype=">i2")
    image.header.set_xyzt_units("micron", "msec")
    image.header.set_zooms((3, 2, 4, 500))
    image.header.set_slope_inter(0.5, -10)
    image.to_filename("a.nii")
    raster = open_raster("a.nii")
    np.testing.assert_array_equal(
        read_values(raster)[0] * raster.scale + raster.offset, nibabel.load("a.nii").get_fdata().T
    )
    georeference = raster.georeference
    assert (raster.stack_axes, georeference.microns, georeference.frame_seconds) == (("t", "z"), (2, 3), 0.5)
    assert georeference.world_matrix == pytest.approx(matrix[:3].ravel() / 1000)


@pytest.mark.parametrize(("flags", "expected"), [(0, 200), (1, -56)])
def test_mrc_bytes_are_unsigned_if_imod_says_so(flags, expected):
    path = scenes.write_mrc(Path("a.mrc"), np.full((1, 2, 3, 4), -56, np.int8))
    with path.open("r+b") as file:
        file.seek(152)
        file.write(struct.pack("<2i", 1146047817, flags))
    assert read_values(open_raster(path)).max() == expected


def edit_dicom_file(path, **attributes):
    dataset = pydicom.dcmread(path)
    dataset.update(attributes)
    dataset.save_as(path)


def test_dicom_series_has_hounsfield_units_and_patient_coordinates():
    directory = scenes.write_dicom_series(Path("series"), VOLUME[:1], RescaleSlope=2, RescaleIntercept=-1024)
    for source, options in [(directory, {}), (sorted(directory.iterdir()), {"stack": "z"})]:
        raster = open_raster(source, **options)
        np.testing.assert_array_equal(read_values(raster), VOLUME[:1])
        assert (raster.scale, raster.offset) == (2, -1024)
        assert raster.georeference.world_matrix == pytest.approx((-25e-5, 0, 0, -10, 0, -5e-4, 0, -20, 0, 0, 2e-3, 0))
    edit_dicom_file("series/1", RescaleSlope=3)
    expected = VOLUME[0] * np.reshape([2, 2, 2, 3], (4, 1, 1)) - 1024
    np.testing.assert_array_equal(read_values(open_raster("series"))[0], expected)


def test_dicom_directory_lists_series_and_stacks_time_points():
    directory = Path("study")
    for index in range(2):
        attributes = {"SeriesNumber": 7, "SeriesDescription": "perfusion", "TemporalPositionIdentifier": 2 - index}
        scenes.write_dicom_series(directory, VOLUME[index : index + 1], f"t{index}-", **attributes)
    scenes.write_dicom_series(directory, VOLUME[:1, :1], SeriesInstanceUID="1.9", SeriesNumber=1)
    with pytest.raises(distseg.InputError, match=r"p=0: series 1, 1 x 20 x 30; p=1: series 7 perfusion, 8 x 20 x 30"):
        open_raster(directory)
    np.testing.assert_array_equal(read_values(open_raster(directory, select="p=1"))[0], VOLUME[1::-1])
    os.remove("study/t0-2")
    with pytest.raises(distseg.InputError, match="1 images at one position and 2 at another"):
        open_raster(directory, select="p=1")


def test_dicom_series_with_missing_slice_has_no_depth():
    os.remove(scenes.write_dicom_series(Path("series"), VOLUME[:1]) / "2")
    raster = open_raster("series")
    assert raster.georeference.z_microns is None
    assert "0.002 to 0.004 mm apart" in raster.notes[0]


def test_enhanced_dicom_file_is_sorted_by_functional_groups():
    def create_group(sequence_name, **attributes):
        group, item = pydicom.Dataset(), pydicom.Dataset()
        item.update(attributes)
        setattr(group, sequence_name, [item])
        return group

    dataset = pydicom.dcmread(scenes.write_dicom_series(Path("series"), VOLUME[:1, :1]) / "1")
    dataset.set_pixel_data(VOLUME[0, ::-1].copy(), "MONOCHROME2", 16)
    dataset.PerFrameFunctionalGroupsSequence = [
        create_group("PlanePositionSequence", ImagePositionPatient=[0, 0, -3 * index]) for index in range(4)
    ]
    dataset.SharedFunctionalGroupsSequence = [create_group("PixelMeasuresSequence", PixelSpacing=[1, 2])]
    dataset.compress(pydicom.uid.RLELossless)
    dataset.save_as("a.dcm")
    raster = open_raster("a.dcm")
    np.testing.assert_array_equal(read_values(raster), VOLUME[:1])
    assert (raster.georeference.z_microns, raster.georeference.microns) == (3000, (1000, 2000))


def test_mirax_slide_is_read_instead_of_its_preview():
    raster = open_raster(scenes.write_mirax(Path("a.mrxs"), PICTURE, 16, omitted_tiles=[1]))
    expected = np.moveaxis(PICTURE, -1, 0).copy()
    expected[:, :16, 16:32] = 0
    values = read_values(raster)
    np.testing.assert_array_equal(values.data, expected)
    assert (values.mask[0].sum(), raster.georeference.microns) == (16 * 16, (0.5, 0.25))
    os.rename("a", "moved")
    with pytest.raises(distseg.InputError, match="only the preview of a MIRAX slide"):
        open_raster("a.mrxs")


def read_with_library(path, index):
    """Return a real file's values in the order (c, ..., y, x)."""
    match path.suffix or path.name:
        case ".czi":
            return importlib.import_module("czifile").imread(path, scene=index)[None]
        case ".nd2":
            values = importlib.import_module("nd2").imread(path)
            return values if "multichannel" in path.name else values[None]
        case ".lif":
            values = importlib.import_module("liffile").imread(path, image=index)
            return values.swapaxes(0, 1) if values.ndim == 5 else values
        case ".gz":
            return nibabel.load(path).get_fdata().T[None]
        case ".map":
            return importlib.import_module("mrcfile").read(path)[None]
        case "dicom_series":
            return [[pydicom.dcmread(file).pixel_array for file in sorted(path.iterdir(), reverse=True)]]
    with importlib.import_module("openslide").OpenSlide(path / "boxes_0.dcm") as slide:
        return np.moveaxis(np.asarray(slide.read_region((0, 0), 0, slide.dimensions)), -1, 0)[:3]


@pytest.mark.parametrize(
    ("name", "index", "microns"),
    [
        ("xyz__multiple_images.czi", 1, 0.1956),
        ("example-multichannel.nd2", 0, 0.3234),
        ("example-zstack.nd2", 0, 0.3234),
        ("sweep.lif", 0, 0.1048),
        ("sweep.lif", 2, 0.1048),
        ("mni152_t1.nii.gz", 0, 1000),
        ("EMD-3197.map", 0, 0.00114),
        ("dicom_series", 0, 488.3),
        ("dicom_slide", 0, 0.499),
    ],
)
def test_real_file_has_values_of_its_library(name, index, microns, data):
    path = data / "stacks" / name
    raster = open_raster(path, select={"p": index})
    np.testing.assert_array_equal(read_values(raster), read_with_library(path, index))
    assert raster.georeference.microns == pytest.approx((microns, microns), rel=1e-3)
