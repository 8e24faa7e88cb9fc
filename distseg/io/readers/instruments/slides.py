"""MIRAX and DICOM slides, through OpenSlide."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy import openslide

from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.core.raster import RGB, Band, PixelData, Raster, RasterReader, ReaderCapabilities, assemble_window
from distseg.core.windows import ChunkGrid, Window, get_window_shape
from distseg.io.errors import DAMAGED, translate_read_errors
from distseg.io.readers.axes import find_axes, validate_level
from distseg.io.readers.base import Layer, ProcessLocal
from distseg.io.readers.instruments.base import InstrumentDriver, create_calibration

BLOCK_SIDE = 512


class MiraxDriver(InstrumentDriver):
    description = "a MIRAX slide"
    module_names = ("openslide", "openslide_bin")
    suffixes = (".mrxs",)

    def open_layer(self, source: str, options: InputOptions) -> Layer:
        directory = os.path.splitext(source)[0]
        if not os.path.isfile(os.path.join(directory, "Slidedat.ini")):
            raise InputError(
                f"{source} is only the preview of a MIRAX slide; put its directory {directory}, with Slidedat.ini "
                "and the data files, beside it."
            )
        return open_slide(source, source, options).replace_raster(files=(source, directory))


def open_slide(name: str, path: str, options: InputOptions) -> Layer:
    """Return one level of the slide at `path`. Pixels that were not scanned are invalid."""
    file = ProcessLocal(partial(_open_file, os.path.abspath(path)))
    slide = file.get_value()
    validate_level(name, options.level, slide.level_count)
    width, height = slide.level_dimensions[options.level]
    find_axes(name, "yxs", (height, width, len(RGB)), replace(options, band_axis=None))  # This validates `select`.
    factor = slide.level_downsamples[options.level]
    microns = {axis: factor * float(slide.properties.get(f"openslide.mpp-{axis}", 0)) for axis in "yx"}
    reader = _SlideReader(name, file, options.level, ChunkGrid((height, width), (BLOCK_SIDE, BLOCK_SIDE)))
    bands = tuple(Band(index, np.dtype(np.uint8), colour=colour) for index, colour in enumerate(RGB))
    georeference = create_calibration(microns)
    return Layer(
        Raster(name, (height, width), bands, reader, georeference, is_masked=True, level_count=slide.level_count)
    )


def _open_file(path: str) -> Any:
    return openslide.OpenSlide(path)


@dataclass(frozen=True)
class _SlideReader(RasterReader):
    """OpenSlide interpolates by a region's origin, so only a fixed grid of regions is independent of the chunking."""

    name: str
    file: ProcessLocal[Any]
    level: int
    grid: ChunkGrid

    capabilities = ReaderCapabilities((BLOCK_SIDE, BLOCK_SIDE), 4 * BLOCK_SIDE**2)

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        pieces = (
            (overlap.in_window, self._read_block(overlap.chunk_index, overlap.in_chunk, band_indices))
            for overlap in self.grid.find_overlapping_chunks(window)
        )
        with translate_read_errors(self.name, DAMAGED):
            return assemble_window(get_window_shape(window), pieces)

    def _read_block(self, block_index: int, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        slide = self.file.get_value()
        block = self.grid[block_index][::-1]
        origin = tuple(round(span.start * slide.level_downsamples[self.level]) for span in block)
        rgba = np.asarray(slide.read_region(origin, self.level, get_window_shape(block)))[window]
        return rgba[..., band_indices], rgba[..., 3] != 0
