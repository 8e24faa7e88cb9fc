"""Filters that change labels after prediction."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.errors import InputError, format_option
from distseg.core.legend_table import LegendTable
from distseg.core.options import FilterOptions
from distseg.core.raster import Raster
from distseg.core.sizes import Size
from distseg.core.windows import Halo, add_halos, expand_window, get_relative_window, get_window_shape
from distseg.kernels.majority import MAX_VOTE_COUNT, apply_majority_filter
from distseg.postprocessing.mean_image import look_up_values
from distseg.postprocessing.pixel_area import PixelAreas
from distseg.scan.chunk_tasks import ChunkFunction
from distseg.scan.context import RunContext
from distseg.scan.lazy_raster import LazyRaster
lazy from distseg.postprocessing.run_store import RunStore
lazy from distseg.postprocessing.sieve import Sieve

SIZE_TOLERANCE = 1e-9  # A region of exactly the minimum area stays, however the conversion of units rounds.


class LabelFilter(Protocol):
    """A function of labels whose result does not depend on the chunking, and that gives nodata no class."""

    def compute_halo(self, raster: Raster) -> Halo:
        """Return the neighbourhood that the filter reads. It is called before the fit, to plan memory.

        Raise `InputError` if the filter cannot apply to `raster`.
        """

    def filter_labels(self, labels: LazyRaster, context: RunContext) -> LazyRaster:
        """Return the filtered labels. A global filter may first take passes over `labels`."""


@dataclass(frozen=True)
class LegendFilter:
    """Merges the classes that a legend gives one name, and turns those without a name into nodata."""

    table: LegendTable

    def compute_halo(self, raster: Raster) -> Halo:
        return raster.compute_halo(0)

    def filter_labels(self, labels: LazyRaster, context: RunContext) -> LazyRaster:
        self.table.validate_class_count(labels.legend.class_count)
        legend = self.table.merge_classes(labels.legend.colours)
        lookup_table = np.array((0, *self.table.label_values), np.min_scalar_type(legend.class_count))
        compute_chunk = partial(look_up_values, labels.compute_chunk, lookup_table)
        return replace(labels, compute_chunk=compute_chunk, dtype=lookup_table.dtype, legend=legend)


@dataclass(frozen=True)
class MajorityFilter:
    radius: int

    def compute_halo(self, raster: Raster) -> Halo:
        halo = raster.compute_halo(self.radius)
        if (vote_count := math.prod(2 * radius + 1 for radius in halo)) > MAX_VOTE_COUNT:
            raise InputError(
                f"{format_option('majority', self.radius)} spans {vote_count:,} voxels of {raster.name}, and the "
                f"maximum is {MAX_VOTE_COUNT:,}; decrease it."
            )
        return halo

    def filter_labels(self, labels: LazyRaster, context: RunContext) -> LazyRaster:
        halo = self.compute_halo(labels.source)
        compute_chunk = partial(self._filter_chunk, labels.compute_chunk, halo, labels.legend.class_count)
        return replace(labels, compute_chunk=compute_chunk, halo=add_halos(labels.halo, halo) if labels.halo else halo)

    def _filter_chunk(
        self, compute_labels: ChunkFunction[NDArray[Any]], halo: Halo, class_count: int, chunk: Chunk
    ) -> NDArray[Any]:
        expanded_chunk = chunk.expand_by_halo(halo)
        labels = compute_labels(expanded_chunk)
        # Beyond the raster's edge the labels are 0, which casts no vote.
        padded_window = expand_window(chunk.window, halo)
        padded_labels = np.zeros(get_window_shape(padded_window), labels.dtype)
        padded_labels[get_relative_window(expanded_chunk.window, padded_window)] = labels
        return apply_majority_filter(padded_labels, halo, class_count)


@dataclass(frozen=True)
class MinimumAreaFilter:
    """Merges smaller regions into their largest neighbours. Regions extend along z, but never along t."""

    min_area: str

    def compute_halo(self, raster: Raster) -> Halo:
        self._convert_to_multiples(raster)
        return raster.compute_halo(0)

    def filter_labels(self, labels: LazyRaster, context: RunContext) -> LazyRaster:
        raster = labels.source
        min_size, pixel_areas = self._convert_to_multiples(raster)
        if min_size <= 1:
            return labels
        axes = tuple(range(raster.stack_axes.count("t"), len(raster.shape)))
        store = RunStore.create_empty(labels, context)
        Sieve(raster.shape, axes, min_size, pixel_areas).sieve_labels(labels, store, context)
        return replace(labels, compute_chunk=store)

    def _convert_to_multiples(self, raster: Raster) -> tuple[float, PixelAreas | None]:
        """Return the minimum in pixels or, if they differ in area, in multiples of the returned areas' quantum."""
        size = Size.from_text(self.min_area)
        if size.unit == "px" or not size.value:
            return size.value, None
        areas = PixelAreas.from_raster(raster)
        multiples = size.convert_to_unit(areas.unit) / areas.area_quantum
        if math.isnan(multiples):
            problem = "has no known pixel size" if math.isnan(areas.area_quantum) else f"is measured in {areas.unit}"
            raise InputError(
                f"{format_option('min_area', self.min_area)} cannot apply to {raster.name}, which {problem}; "
                f"count pixels, as in {format_option('min_area', '50px')}."
            )
        return multiples * (1 - SIZE_TOLERANCE), None if areas.is_uniform else areas


# Each key is an option, whose value constructs the filter. Filters run in this order.
LABEL_FILTERS: dict[str, Callable[[Any], LabelFilter]] = {
    "legend": LegendFilter,
    "majority": MajorityFilter,
    "min_area": MinimumAreaFilter,
}


def create_label_filters(options: FilterOptions) -> list[LabelFilter]:
    return [create(value) for name, create in LABEL_FILTERS.items() if (value := getattr(options, name))]
