"""Mask providers, and their application to a raster."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import dask.array as da

from distseg.core.chunk import read_chunk
from distseg.core.errors import InputError, format_option
from distseg.core.nodata import NodataRule
from distseg.core.raster import PixelData, Raster, RasterReader, ReaderAdapter, intersect_masks
from distseg.core.windows import ChunkGrid, Shape, Window, ceil_divide, create_probe_windows
from distseg.io.readers.adapters import PixelTransform, TransformedReader
from distseg.io.readers.base import MaskProvider, ValuePredicate
from distseg.io.readers.resampling import (
    compute_grid_mapping,
    infer_level_mapping,
    repeat_planes,
    resample_reader,
    warp_reader,
)
from distseg.scan.graphs import build_pixel_blocks, map_windows

SCAN_PIXEL_COUNT = 2**20
MAX_EXTENT_DIFFERENCE = 0.02  # The relative difference between the calibrated sizes of two levels of one slide.


def select_non_zero(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(values[..., 0] != 0 if values.shape[-1] == 1 else values.any(axis=-1))


def select_value_ranges(value_ranges: Sequence[tuple[int, int]], values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return where the first band is an integer within one of the inclusive `value_ranges`."""
    band = values[..., 0]
    is_selected = np.zeros(band.shape, bool)
    for minimum, maximum in value_ranges:
        is_selected |= (band >= minimum) & (band <= maximum)
    return is_selected & (band == np.floor(band)) if band.dtype.kind == "f" else is_selected


class RasterMask(MaskProvider):
    """Keeps the pixels of `target` at which a raster on any grid is valid and satisfies `predicate`."""

    def __init__(self, source: Raster, target: Raster, predicate: ValuePredicate = select_non_zero) -> None:
        selection = _Selection(NodataRule.from_raster(source), source.dtype, source.band_indices, predicate)
        reader = _align_mask(replace(source, reader=TransformedReader(source.reader, selection)), target)
        self._reader = repeat_planes(target, source, reader)
        self.capabilities = self._reader.capabilities
        self.files = source.files

    def read_valid_mask(self, window: Window) -> NDArray[np.bool_]:
        return _convert_to_mask(window, self._reader.read_window(window, (0,)))

    def build_mask_blocks(self, grid: ChunkGrid) -> da.Array:
        return map_windows(grid, _convert_to_mask, build_pixel_blocks(self._reader, grid, (0,)))


class BlockMask(MaskProvider):
    """Keeps whole storage blocks, such as the tiles that a sparse TIFF holds."""

    def __init__(self, is_block_valid: NDArray[np.bool_], block_shape: Shape, notes: tuple[str, ...] = ()) -> None:
        self._is_block_valid = is_block_valid
        self._block_shape = block_shape
        self.notes = notes

    def read_valid_mask(self, window: Window) -> NDArray[np.bool_]:
        mask = self._is_block_valid
        for axis, (span, size) in enumerate(zip(window, self._block_shape, strict=True)):
            mask = mask.take(np.arange(span.start, span.stop) // size, axis)
        return mask


def apply_mask(raster: Raster, provider: MaskProvider) -> Raster:
    """Return `raster` with only the pixels that `provider` keeps."""
    return replace(
        raster,
        reader=_MaskedReader(raster.reader, provider),
        is_masked=True,
        files=tuple(dict.fromkeys(raster.files + provider.files)),
        notes=raster.notes + provider.notes,
    )


def create_user_mask(source: Raster, target: Raster, value_ranges: Sequence[tuple[int, int]]) -> MaskProvider:
    """Return the provider of the options `mask` and `mask_values`."""
    if not value_ranges:
        provider = RasterMask(source, target)
        provider.notes = _check_binary_mask(source)
        return provider
    if len(source.bands) > 1:
        raise InputError(
            f"the mask {source.name} has {len(source.bands)} bands, but {format_option('mask_values')} needs a mask "
            "of one band."
        )
    # A listed value is kept even if the mask declares it as nodata.
    source = replace(source, bands=(source.bands[0].replace_nodata(None),))
    return RasterMask(source, target, partial(select_value_ranges, value_ranges))


def _check_binary_mask(mask: Raster) -> tuple[str, ...]:
    """Refuse a class raster that excludes no pixel. Return a note if one that excludes some has several classes."""
    if mask.bands[0].dtype.kind == "b":
        return ()
    *leading_shape, block_height, block_width = mask.reader.capabilities.storage_block_shape
    width = block_width * ceil_divide(1024, block_width)
    height = block_height * ceil_divide(SCAN_PIXEL_COUNT // width, block_height)
    scan_grid = ChunkGrid(mask.shape, (*leading_shape, max(1, height), width))
    # Most masks exclude a pixel in one of the probes, which ends the scan before it starts.
    probes = [] if len(scan_grid) == 1 or mask.reader.capabilities.is_lazy else create_probe_windows(mask.shape, 3, 128)
    extremes: set[tuple[float, ...]] = set()
    excludes_pixel = False
    for index, window in enumerate(itertools.chain(probes, scan_grid)):
        if excludes_pixel and index >= len(probes):
            break
        chunk = read_chunk(mask, window)
        kept = chunk.select_pixels(select_non_zero(chunk.values)).extract_points()
        excludes_pixel |= kept.size < chunk.values.size
        if len(kept):
            extremes |= {tuple(kept.min(axis=0).tolist()), tuple(kept.max(axis=0).tolist())}
    if len(extremes) < 2:
        return ()
    summary = f"the mask {mask.name} has several non-zero values, from {min(extremes)[0]:g} to {max(extremes)[0]:g}"
    if excludes_pixel:
        return (f"{summary}, and all of them are kept; --mask-values lists the ones to keep.",)
    raise InputError(
        f"{summary}, and excludes no pixel; list the values to keep, as in "
        f"{format_option('mask_values', f'{max(extremes)[0]:g}')}."
    )


def _align_mask(mask: Raster, target: Raster) -> RasterReader:
    """Return a reader of `mask` on the grid of `target`: by their transforms, or else as levels of one pyramid."""
    if mask.georeference.transform and target.georeference.transform:
        mapping = compute_grid_mapping(target, mask)
        return resample_reader(target, mask, mapping) if mapping else warp_reader(target, mask)
    if mask.shape[-2:] == target.shape[-2:]:
        return mask.reader
    mapping = infer_level_mapping(target.shape, mask.shape)
    mask_microns = mask.georeference.microns
    target_microns = target.georeference.microns
    if mapping and mask_microns and target_microns:
        relative_extent = mapping.columns.step * mask_microns[1] / target_microns[1]
        mapping = mapping if abs(relative_extent - 1) <= MAX_EXTENT_DIFFERENCE else None
    if mapping is None:
        raise InputError(
            f"the mask {mask.name} (shape {mask.shape}) is not a pyramid level of {target.name} "
            f"(shape {target.shape}), and one of them has no transform; give the mask the image's extent."
        )
    return resample_reader(target, mask, mapping, extend_edges=True)


@dataclass(frozen=True)
class _Selection(PixelTransform):
    """Reduces a raster to one band that is 1 where a pixel is kept."""

    nodata_rule: NodataRule
    dtype: np.dtype[Any]
    source_bands: tuple[int, ...]
    predicate: ValuePredicate

    def get_source_bands(self, band_indices: tuple[int, ...]) -> tuple[int, ...]:
        return self.source_bands

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        values = pixels[0].astype(self.dtype, copy=False)
        valid, _ = self.nodata_rule.compute_validity(values, pixels[1])
        is_kept = self.predicate(values)
        return (is_kept if valid is None else is_kept & valid).view(np.uint8)[..., None], None


class _MaskedReader(ReaderAdapter):
    def __init__(self, inner: RasterReader, provider: MaskProvider) -> None:
        super().__init__(inner)
        self._provider = provider
        self.capabilities = inner.capabilities.combine_with([provider.capabilities])

    def read_window(self, window: Window, band_indices: tuple[int, ...]) -> PixelData:
        return _mask_pixels(
            window, self.inner.read_window(window, band_indices), self._provider.read_valid_mask(window)
        )

    def build_blocks(self, grid: ChunkGrid, band_indices: tuple[int, ...]) -> da.Array:
        blocks = build_pixel_blocks(self.inner, grid, band_indices)
        return map_windows(grid, _mask_pixels, blocks, self._provider.build_mask_blocks(grid))


def _convert_to_mask(window: Window, pixels: PixelData) -> NDArray[np.bool_]:
    values, mask = pixels
    is_kept: NDArray[np.bool_] = values[..., 0] != 0
    return is_kept if mask is None else is_kept & mask


def _mask_pixels(window: Window, pixels: PixelData, mask: NDArray[np.bool_]) -> PixelData:
    return pixels[0], intersect_masks(pixels[1], mask)
