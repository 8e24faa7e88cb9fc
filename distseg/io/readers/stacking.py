"""Joins bands of several rasters into one raster."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
lazy import dask.array as da

from distseg.core.errors import InputError, format_option
from distseg.core.raster import Band, PixelData, Raster, RasterReader, intersect_masks
from distseg.core.windows import ChunkGrid, Window, get_window_shape
from distseg.io.readers.resampling import (
    EDGE_TOLERANCE,
    compute_grid_mapping,
    has_same_crs,
    repeat_planes,
    resample_reader,
)
from distseg.scan.graphs import build_pixel_blocks, map_windows


def format_scenes_remedy() -> str:
    """Return the end of the error for several scenes that were given as the bands of one."""
    return (
        f"to join adjacent scenes, set {format_option('mosaic', True)}; to stack slices or dates, set "
        f"{format_option('stack', 'z')} or {format_option('stack', 't')}; to segment each, use `distseg batch`"
    )


class _BandStackReader(RasterReader):
    """Reads band i from the reader and the band index in ``band_sources[i]``."""

    def __init__(self, readers: list[RasterReader], band_sources: list[tuple[int, int]], leading_index: int) -> None:
        self._readers = readers
        self._band_sources = band_sources
        others = (reader.capabilities for index, reader in enumerate(readers) if index != leading_index)
        self.capabilities = readers[leading_index].capabilities.combine_with(others)

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        requests, destinations = self._route_bands(band_indices)
        return _join_bands(destinations, window, *(reader.read_window(window, bands) for reader, bands in requests))

    def build_blocks(self, grid: ChunkGrid, band_indices: tuple[int, ...]) -> da.Array:
        requests, destinations = self._route_bands(band_indices)
        blocks = (build_pixel_blocks(reader, grid, bands) for reader, bands in requests)
        return map_windows(grid, partial(_join_bands, destinations), *blocks)

    def _route_bands(
        self, band_indices: tuple[int, ...]
    ) -> tuple[list[tuple[RasterReader, tuple[int, ...]]], list[list[int]]]:
        """Return the bands to read from each reader, and their indices in the result."""
        sources = [self._band_sources[index] for index in band_indices]
        destinations: dict[int, list[int]] = {}
        for destination, (reader_index, _) in enumerate(sources):
            destinations.setdefault(reader_index, []).append(destination)
        requests = [
            (self._readers[reader_index], tuple(sources[index][1] for index in indices))
            for reader_index, indices in destinations.items()
        ]
        return requests, list(destinations.values())


def stack_bands(name: str, selection: Sequence[tuple[Raster, Band]], use_finest_grid: bool = False) -> Raster:
    """Return the selected bands, each of its own raster, on the finest grid: by default, that two or more use."""
    rasters = list({id(raster): raster for raster, _ in selection}.values())
    if len(rasters) == 1:
        return replace(rasters[0], bands=tuple(band for _, band in selection))
    band_counts = Counter(_get_grid_key(raster) for raster, _ in selection)
    target = max(
        rasters,
        key=lambda raster: (
            len(raster.shape),
            use_finest_grid or band_counts[_get_grid_key(raster)] > 1,
            raster.pixel_count,
            bool(raster.georeference.transform),
        ),
    )
    aligned_readers = [_align_reader(target, raster) for raster in rasters]
    readers = list(map(partial(repeat_planes, target), rasters, aligned_readers, strict=True))
    indices = {id(raster): index for index, raster in enumerate(rasters)}
    notes = list(dict.fromkeys(note for raster in rasters for note in raster.notes))
    resampled = (band for raster, band in selection if aligned_readers[indices[id(raster)]] is not raster.reader)
    if names := [band.display_name for band in resampled]:
        height, width = target.shape[-2:]
        notes.append(f"{', '.join(names)}: brought to the {width} x {height} grid by nearest neighbour.")
    band_sources = [(indices[id(raster)], band.index) for raster, band in selection]
    return replace(
        target,
        name=name,
        bands=tuple(replace(band, index=index) for index, (_, band) in enumerate(selection)),
        reader=_BandStackReader(readers, band_sources, indices[id(target)]),
        is_masked=any(raster.is_masked for raster in rasters),
        notes=tuple(notes),
    )


def _align_reader(target: Raster, raster: Raster) -> RasterReader:
    """Return a reader of `raster` on the grid of `target`, which must have the same extent."""
    if not (raster.georeference.transform and target.georeference.transform):
        if raster.shape[-2:] == target.shape[-2:]:
            return raster.reader
    elif not has_same_crs(raster.georeference, target.georeference):
        raise InputError(
            f"{raster.name} and {target.name} have different coordinate systems; {format_scenes_remedy()}."
        )
    elif mapping := compute_grid_mapping(target, raster):  # noqa: SIM102
        # Landsat's panchromatic grid is offset by half a pixel, so edges may differ by one of the coarser pixels.
        if mapping.compute_edge_offset(target.shape, raster.shape) <= 1 + EDGE_TOLERANCE:
            return resample_reader(target, raster, mapping)
    raise InputError(f"{raster.name} and {target.name} do not have the same extent; {format_scenes_remedy()}.")


def _get_grid_key(raster: Raster) -> tuple[object, ...]:
    transform = raster.georeference.transform
    return raster.shape, transform and f"{math.hypot(transform[0], transform[3]):.6g}"


def _join_bands(destinations: list[list[int]], window: Window, *pieces: PixelData) -> PixelData:
    dtype = np.result_type(*(values for values, _ in pieces))
    joined = np.empty((*get_window_shape(window), sum(map(len, destinations))), dtype)
    valid = None
    for indices, (values, mask) in zip(destinations, pieces, strict=True):
        for source_index, destination in enumerate(indices):
            joined[..., destination] = values[..., source_index]
        valid = intersect_masks(valid, mask)
    return joined, valid
