"""The masks that a product's quality layers define, and the amount of cloud that they exclude."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.raster import Raster
from distseg.core.windows import ChunkGrid, ceil_divide, intersect_windows
from distseg.io.readers.base import ValuePredicate
from distseg.io.readers.grids import find_footprint
from distseg.io.readers.masks import RasterMask

MAX_COUNTED_PIXEL_COUNT = 2**26  # The quality layer of one whole product is counted exactly.
MIN_COUNTED_BLOCK_COUNT = 4
MIN_BLOCK_SIDE = 512


class QualityMask(RasterMask):
    """Keeps the pixels of `target` at which none of the `predicates` holds for a quality layer."""

    def __init__(self, quality: Raster, target: Raster, predicates: Sequence[ValuePredicate]) -> None:
        super().__init__(quality, target, partial(_select_unflagged, predicates))


@dataclass(frozen=True)
class CloudLayer:
    raster: Raster
    is_defective: ValuePredicate
    is_cloud: ValuePredicate


def format_cloud_notes(layers: Sequence[CloudLayer], target: Raster) -> tuple[str, ...]:
    """Return a note with the fraction of cloud in the extent of `target`. Of many scenes, it counts a sample."""
    cloud_area = 0.0
    imaged_area = 0.0
    is_estimate = False
    footprints = [(layer, window) for layer in layers if (window := find_footprint(target, layer.raster))]
    for layer, footprint in footprints:
        quality = layer.raster
        block_shape = quality.reader.capabilities.storage_block_shape
        grid = ChunkGrid(quality.shape, tuple(side * ceil_divide(MIN_BLOCK_SIDE, side) for side in block_shape))
        windows = [intersect_windows(grid[index], footprint) for index, *_ in grid.find_overlapping_chunks(footprint)]
        max_count = max(MIN_COUNTED_BLOCK_COUNT, MAX_COUNTED_PIXEL_COUNT // len(footprints) // grid.chunk_pixel_count)
        indices = np.random.default_rng(0).permutation(len(windows))[:max_count]
        is_estimate |= len(indices) < len(windows)
        weight = len(windows) / len(indices) * (quality.georeference.transform or (1,))[0] ** 2
        # The copy closes its files when it is dropped, and a mosaic may have hundreds of layers.
        reader = quality.reader if len(layers) == 1 else copy.deepcopy(quality.reader)
        for index in np.sort(indices):
            values, _ = reader.read_window(windows[index], quality.band_indices)
            is_imaged = ~layer.is_defective(values)
            imaged_area += weight * np.count_nonzero(is_imaged)
            cloud_area += weight * np.count_nonzero(layer.is_cloud(values) & is_imaged)
    if not imaged_area:
        return ()
    return (
        f"{target.name}: cloud, cirrus and shadow cover {'about ' * is_estimate}{cloud_area / imaged_area:.1%} of the "
        f"{'imaged area' if len(layers) == 1 else 'scenes'}, and are excluded; --clouds keep keeps them.",
    )


def _select_unflagged(predicates: Sequence[ValuePredicate], values: NDArray[Any]) -> NDArray[np.bool_]:
    is_unflagged = np.ones(values.shape[:-1], bool)
    for predicate in predicates:
        is_unflagged &= ~predicate(values)
    return is_unflagged
