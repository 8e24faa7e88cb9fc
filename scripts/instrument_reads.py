"""Reads the formats of instruments through distseg and through their own libraries, for the benchmark."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import czifile
import instrument_scenes as scenes
import liffile
import mrcfile
import nd2
import nibabel
import numpy as np
import openslide
import pydicom
import pyfive

import distseg
from distseg.core.options import ExecutionOptions, InputOptions
from distseg.io.readers.source import open_source
from distseg.scan.context import open_context

# The writer and the library of each file.
FORMATS: dict[str, tuple[Callable[..., Path], str]] = {
    "volume.czi": (scenes.write_czi, "czifile"),
    "zstd.czi": (partial(scenes.write_czi, is_compressed=True), "czifile"),
    "volume.nd2": (scenes.write_nd2, "nd2"),
    "volume.lif": (scenes.write_lif, "liffile"),
    "volume.nii": (scenes.write_nifti, "nibabel"),
    "volume.nii.gz": (scenes.write_nifti, "nibabel"),
    "volume.mrc": (scenes.write_mrc, "mrcfile"),
    "dicom-series": (scenes.write_dicom_series, "pydicom"),
    "volume.h5": (partial(scenes.write_hdf5, compression="zlib", complevel=1), "pyfive"),
    "volume.ims": (scenes.write_imaris, "pyfive"),
}


def write_files(scene: Path, directory: Path, slice_count: int) -> dict[Path, str]:
    """Cut `scene` into a volume of two channels, write it in each format, and return the library of each file."""
    image = distseg.open_raster(scene).values
    side = len(image) // 4
    planes = image.reshape(4, side, 4, side, -1).transpose(4, 0, 2, 1, 3).reshape(-1, side, side)
    volume = np.resize(planes, (2, slice_count, side, side))
    directory.mkdir(exist_ok=True)
    for name, (write_file, library) in FORMATS.items():
        if not (directory / name).exists():
            write_file(directory / name, volume[:1] if library == "pydicom" else volume)
    scenes.write_mirax(directory / "slide.mrxs", (image[..., :3] // 16).astype(np.uint8), side // 4)
    return {directory / name: library for name, (_, library) in FORMATS.items()} | {
        directory / "slide.mrxs": "openslide"
    }


def read_with_distseg(path: Path) -> None:
    """Open the file as a run does, and read every chunk of a pass."""
    raster = open_source(path, InputOptions())
    with open_context(ExecutionOptions(workers=1)) as context:
        for window in context.plan_pass(raster).grid:
            raster.reader.read_window(window, raster.band_indices)


def read_with_pyfive(path: Path) -> Any:
    with pyfive.File(path) as file:
        if path.suffix == ".h5":
            return file["volume"][:]
        return [channel["Data"][:] for channel in file["DataSet/ResolutionLevel 0/TimePoint 0"].values()]


def read_with_openslide(path: Path) -> Any:
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), 0, slide.dimensions))


READERS: dict[str, Callable[[Path], Any]] = {
    "distseg": read_with_distseg,
    "czifile": partial(czifile.imread, maxworkers=1),
    "nd2": nd2.imread,
    "liffile": liffile.imread,
    "nibabel": lambda path: np.asarray(nibabel.Nifti1Image.from_filename(path, mmap=False).dataobj),
    "mrcfile": mrcfile.read,
    "pydicom": lambda path: [pydicom.dcmread(file).pixel_array for file in path.iterdir()],
    "pyfive": read_with_pyfive,
    "openslide": read_with_openslide,
}


def measure_read(reader_name: str, path: Path) -> float:
    """Return the CPU seconds of a second read, since the first one imports modules."""
    READERS[reader_name](path)
    start_time = time.process_time()
    READERS[reader_name](path)
    return time.process_time() - start_time
