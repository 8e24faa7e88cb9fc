"""A polygon for each region of the labels, out of core.

The workers find the regions of full-width strips, and the client joins them across the seams. The client then sweeps
the strips from the top, and holds a region's corners only until its last strip. The strips depend on the raster's
shape alone, and so do the polygons and their order.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.errors import InputError, format_option
from distseg.core.georeference import Transform
from distseg.core.windows import ChunkGrid, Window
from distseg.io.vector_writers import PolygonBatch
from distseg.kernels.outlines import NO_REGION, Corners, encode_polygons, find_corners
from distseg.kernels.regions import Indices, Regions, Runs, find_regions
from distseg.postprocessing.pixel_area import PixelAreas
from distseg.postprocessing.run_store import RunStore, map_in_batches
from distseg.postprocessing.seams import Faces, find_open_regions, join_regions
from distseg.postprocessing.sieve import sum_region_areas
from distseg.scan.context import RunContext
from distseg.scan.lazy_raster import LazyRaster

MAX_REGION_COUNT = 10_000_000
MAX_VERTEX_COUNT = 50_000_000  # Of one polygon. SQLite, and so GeoPackage, holds no value above 1 GB.
STRIP_PIXEL_COUNT = 2**22


class StripSummary(NamedTuple):
    faces: Faces
    open_labels: NDArray[np.uint16]
    closed_count: int


class _Strip(NamedTuple):
    runs: Runs
    regions: Regions
    open_regions: Indices
    faces: Faces


@dataclass(frozen=True, eq=False)
class Polygonizer:
    """Regions are connected within a plane. Those that touch a seam between strips are *open*."""

    store: RunStore
    strips: ChunkGrid
    open_numbers: list[Indices]  # For each strip, the number in the whole raster of each of its open regions.
    open_labels: NDArray[np.uint16]  # By that number.
    last_strips: NDArray[np.intp]  # By that number: the strip after which all the region's corners are known.
    region_count: int

    @classmethod
    def from_labels(
        cls,
        labels: LazyRaster,
        context: RunContext,
        max_region_count: int = MAX_REGION_COUNT,
        strip_pixel_count: int = STRIP_PIXEL_COUNT,
    ) -> Self:
        """Find the regions of `labels`, or raise `InputError` if there are more than `max_region_count`."""
        if isinstance(labels.compute_chunk, RunStore):
            store = labels.compute_chunk
        else:
            store = RunStore.create_empty(labels, context)
            store.write_labels(labels, _ignore_tile, context)
        *leading_shape, _, width = labels.shape
        strips = ChunkGrid(labels.shape, (*[1] * len(leading_shape), max(1, strip_pixel_count // width), width))
        thread_count = context.plan_pass(labels.source, labels.halo).thread_count
        summaries = map_in_batches("regions", partial(_summarize_strip, store), list(strips), thread_count, context)
        strip_labels = [summary.open_labels for summary in summaries]
        joined = join_regions(strips, [summary.faces for summary in summaries], strip_labels)
        open_labels = np.concatenate(strip_labels)[joined.first_nodes]
        region_count = int(np.count_nonzero(open_labels)) + sum(summary.closed_count for summary in summaries)
        if region_count > max_region_count:
            raise InputError(
                f"The labels have {region_count:,} regions, and the limit for polygons is {max_region_count:,}; "
                f"merge the small ones with {format_option('min_area')}, or raise its value."
            )
        open_numbers = np.split(joined.node_regions, joined.node_offsets[1:-1])
        last_strips = np.zeros(len(open_labels), np.intp)
        for strip_index, numbers in enumerate(open_numbers):
            # The corners on a seam are found with the strip below it.
            last_strips[numbers] = strip_index + (strips[strip_index][-2].stop < labels.shape[-2])
        return cls(store, strips, open_numbers, open_labels, last_strips, region_count)

    def trace_polygons(self, transform: Transform, pixel_areas: PixelAreas) -> Iterator[PolygonBatch]:
        """Yield, for each strip, the polygons that it completes."""
        open_count = len(self.open_labels)
        open_totals = np.zeros((2, open_count))  # Pixel counts and area multiples, which float64 holds exactly.
        is_valid = self.open_labels > 0
        order = np.flatnonzero(is_valid)[self.last_strips[is_valid].argsort(kind="stable")]
        completed_by_strip = np.split(order, self.last_strips[order].searchsorted(range(1, len(self.strips))))
        pending_corners: defaultdict[int, list[Corners]] = defaultdict(list)
        batch_indices = np.empty(open_count, np.int32)
        previous_row = None
        for strip_index, (window, completed) in enumerate(zip(self.strips, completed_by_strip, strict=True)):
            runs, regions, open_regions, _ = _read_strip(self.store, window)
            areas = regions.pixel_counts
            if not pixel_areas.is_uniform:
                areas = sum_region_areas(pixel_areas, window, runs, regions).astype(np.int64)
            totals = np.stack([regions.pixel_counts, areas])
            np.add.at(open_totals.T, self.open_numbers[strip_index], totals.T[open_regions])

            # Closed regions are numbered after all the open ones.
            is_closed = regions.labels > 0
            is_closed[open_regions] = False
            numbers = (open_count - 1 + is_closed.cumsum()).astype(np.int32)
            numbers[open_regions] = self.open_numbers[strip_index]
            numbers[regions.labels == 0] = NO_REGION
            corners, previous_row = self._find_corners(window, runs, numbers.take(regions.run_regions), previous_row)
            is_open_corner = corners[:, 2] < open_count
            self._defer_corners(corners.compress(is_open_corner, axis=0), pending_corners)

            corners = corners.compress(~is_open_corner, axis=0)
            corners[:, 2] += len(completed) - open_count
            batch_indices[completed] = np.arange(len(completed))
            for deferred in pending_corners[strip_index]:
                deferred[:, 2] = batch_indices.take(deferred[:, 2])
            corners = np.concatenate([*pending_corners.pop(strip_index), corners])
            _validate_vertex_count(corners)
            labels = np.concatenate([self.open_labels[completed], regions.labels[is_closed]])
            wkb, byte_offsets = encode_polygons(corners, len(labels), runs.shape[-1], transform)
            del corners
            pixel_counts, multiples = np.concatenate([open_totals[:, completed], totals[:, is_closed]], axis=1)
            plane = tuple(span.start for span in window[:-2])
            yield PolygonBatch(
                wkb, byte_offsets, labels, pixel_counts.astype(np.int64), multiples * pixel_areas.area_quantum, plane
            )

    def _find_corners(
        self,
        window: Window,
        runs: Runs,
        run_numbers: NDArray[np.int32],
        previous_row: tuple[Indices, NDArray[np.int32]] | None,
    ) -> tuple[Corners, tuple[Indices, NDArray[np.int32]] | None]:
        """Return the corners at the top of each row of a strip, and the starts and numbers of its last row's runs."""
        height, width = runs.shape[-2:]
        empty_row = (np.zeros(1, np.uint32), np.full(1, NO_REGION, np.int32))
        previous_starts, previous_numbers = previous_row or empty_row
        bounds = [previous_starts, runs.bounds + width]
        numbers = [previous_numbers, run_numbers]
        last_row = None
        if window[-2].stop == self.strips.shape[-2]:
            bounds.append(np.array([(height + 2) * width], np.uint32))
            numbers.append(empty_row[1])
        else:
            first_run = runs.find_row_offsets()[-2]
            last_row = (runs.bounds[first_run:-1] - (height - 1) * width, run_numbers[first_run:])
        return find_corners(np.concatenate(bounds), np.concatenate(numbers), width, window[-2].start), last_row

    def _defer_corners(self, corners: Corners, pending_corners: defaultdict[int, list[Corners]]) -> None:
        """Append the corners of open regions to the lists of their last strips."""
        last_strips = self.last_strips.take(corners[:, 2]).astype(np.min_scalar_type(len(self.strips)))
        order = last_strips.argsort(kind="stable")
        counts = np.bincount(last_strips)
        strip_indices = np.flatnonzero(counts)
        for strip_index, indices in zip(strip_indices, np.split(order, counts[strip_indices].cumsum()), strict=False):
            pending_corners[int(strip_index)].append(corners.take(indices, axis=0))


def _read_strip(store: RunStore, window: Window) -> _Strip:
    runs = Runs.from_labels(store.read_window(window))
    plane_axes = (len(window) - 2, len(window) - 1)
    regions = find_regions(runs, plane_axes)
    return _Strip(runs, regions, *find_open_regions(runs, regions, window, store.grid.shape, plane_axes))


def _summarize_strip(store: RunStore, window: Window) -> StripSummary:
    _, regions, open_regions, faces = _read_strip(store, window)
    open_labels = regions.labels[open_regions]
    return StripSummary(faces, open_labels, int(np.count_nonzero(regions.labels) - np.count_nonzero(open_labels)))


def _validate_vertex_count(corners: Corners) -> None:
    if len(corners) > MAX_VERTEX_COUNT and (vertex_count := np.bincount(corners[:, 2]).max()) > MAX_VERTEX_COUNT:
        raise InputError(
            f"A region has {vertex_count:,} vertices, and the limit for a polygon is {MAX_VERTEX_COUNT:,}; simplify "
            f"the labels with {format_option('majority')} or {format_option('min_area')}."
        )


def _ignore_tile(window: Window, runs: Runs) -> None:
    pass
