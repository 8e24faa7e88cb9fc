"""Merges small regions into their largest neighbours, out of core and independently of the tiling.

In each *round*, every small region joins its largest neighbour, all at once. As in Borůvka's algorithm, that at least
halves the number of small regions that have a neighbour. Rounds repeat until there is none.

For a round, each tile summarises the part of its region graph that decides the fate of its open regions. The client
joins the summaries and decides those regions. Each tile then decides its closed regions.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.windows import ChunkGrid, Shape, Window
from distseg.kernels.regions import (
    Indices,
    Regions,
    Runs,
    find_largest_neighbours,
    find_merge_targets,
    find_regions,
    select_edges,
)
from distseg.postprocessing.pixel_area import PixelAreas
from distseg.postprocessing.run_store import RunStore, map_in_batches
from distseg.postprocessing.seams import Faces, find_open_regions, join_regions
from distseg.scan.context import RunContext
from distseg.scan.lazy_raster import LazyRaster


class TileSummary(NamedTuple):
    """A subgraph of a tile's regions. Its first `open_count` nodes are the open regions."""

    open_count: int
    faces: Faces
    labels: NDArray[np.uint16]  # (node,)
    pixel_counts: NDArray[np.uint32]  # (node,)
    areas: NDArray[np.float64] | None  # (node,), if pixels differ in area.
    first_pixels: NDArray[np.int64]  # (node,): flat indices into the raster.
    edges: Indices  # (pair, 2) nodes
    has_closed_merge: bool  # Whether a closed region is small and has a neighbour.


class TileUpdate(NamedTuple):
    """The client's decisions on the open regions of a tile."""

    tile_index: int
    ranks: NDArray[np.int64]
    labels: NDArray[np.uint16]


@dataclass(frozen=True, eq=False)
class Sieve:
    shape: Shape
    connected_axes: tuple[int, ...]
    min_size: float  # In pixels or, with `pixel_areas`, in multiples of its `area_quantum`.
    pixel_areas: PixelAreas | None = None  # Only if pixels differ in area.

    def sieve_labels(self, labels: LazyRaster, store: RunStore, context: RunContext) -> None:
        """Write the sieved `labels` to the empty `store`."""
        summaries = store.write_labels(labels, self.summarize_tile, context)
        thread_count = context.plan_pass(labels.source, labels.halo).thread_count
        while updates := self.decide_open_regions(store.grid, summaries):
            results = map_in_batches("sieving", partial(self._update_tile, store), updates, thread_count, context)
            for update, summary in zip(updates, results, strict=True):
                summaries[update.tile_index] = summary
                store.advance_version(update.tile_index)

    def summarize_tile(self, window: Window, runs: Runs) -> TileSummary:
        regions = find_regions(runs, self.connected_axes)
        open_regions, faces = find_open_regions(runs, regions, window, self.shape, self.connected_axes)
        areas, first_pixels = self._measure_regions(window, runs, regions)
        is_small = self._is_small(regions.labels, regions.pixel_counts, areas)
        is_open = np.zeros(len(is_small), bool)
        is_open[open_regions] = True
        # The rank of an open region is unknown here, so it counts only where there is no closed neighbour.
        ranks = self._compute_ranks(regions.labels, regions.pixel_counts, first_pixels)
        ranks[open_regions] = regions.labels[open_regions] > 0
        neighbours = find_largest_neighbours(regions.adjacent_runs, regions.run_regions, ranks)
        has_closed_merge = (is_small & ~is_open & (neighbours != np.arange(len(neighbours)))).any()

        # A small open region may join any open neighbour or its largest closed one, which may be small in turn.
        is_undecided = np.zeros(len(is_small), bool)
        frontier = open_regions
        while len(frontier := frontier[is_small[frontier] & ~is_undecided[frontier]]):
            is_undecided[frontier] = True
            frontier = neighbours[frontier]
        undecided = np.flatnonzero(is_undecided)
        undecided = undecided[neighbours[undecided] != undecided]
        open_edges = select_edges(regions.adjacent_runs, regions.run_regions, is_undecided, is_open)
        edges = np.concatenate([np.stack([undecided, neighbours[undecided]], axis=1), open_edges])
        nodes = np.concatenate([open_regions, np.setdiff1d(edges, open_regions)])
        node_indices = np.empty(len(is_small), np.uint32)
        node_indices[nodes] = np.arange(len(nodes))
        return TileSummary(
            open_count=len(open_regions),
            faces=faces,
            labels=regions.labels[nodes],
            pixel_counts=regions.pixel_counts[nodes].astype(np.uint32),
            areas=None if areas is None else areas[nodes],
            first_pixels=first_pixels[nodes],
            edges=node_indices[edges],
            has_closed_merge=bool(has_closed_merge),
        )

    def decide_open_regions(self, grid: ChunkGrid, summaries: list[TileSummary]) -> list[TileUpdate]:
        """Return an update for each tile in which this round changes anything."""
        joined = join_regions(grid, [tile.faces for tile in summaries], [tile.labels for tile in summaries])
        node_regions = joined.node_regions
        tiles = list(zip(summaries, joined.node_offsets.tolist(), strict=False))
        labels = np.concatenate([tile.labels for tile in summaries])[joined.first_nodes]
        pixel_counts = np.zeros(len(labels), np.int64)
        first_pixels = np.full(len(labels), np.iinfo(np.int64).max)
        areas = np.zeros(len(labels)) if self.pixel_areas else None
        for tile, offset in tiles:
            tile_regions = node_regions[offset : offset + len(tile.labels)]
            np.add.at(pixel_counts, tile_regions, tile.pixel_counts.astype(np.int64))
            np.minimum.at(first_pixels, tile_regions, tile.first_pixels)
            if areas is not None and tile.areas is not None:
                np.add.at(areas, tile_regions, tile.areas)
        ranks = self._compute_ranks(labels, pixel_counts, first_pixels)
        edges = np.concatenate([joined.adjacent_nodes, *(tile.edges + offset for tile, offset in tiles)])
        neighbours = find_largest_neighbours(edges, node_regions, ranks)
        new_labels = labels[find_merge_targets(neighbours, ranks, self._is_small(labels, pixel_counts, areas))]
        updates = []
        for tile_index, (tile, offset) in enumerate(tiles):
            open_regions = node_regions[offset : offset + tile.open_count]
            if tile.has_closed_merge or (new_labels[open_regions] != labels[open_regions]).any():
                updates.append(TileUpdate(tile_index, ranks[open_regions], new_labels[open_regions]))
        return updates

    def merge_regions(self, window: Window, runs: Runs, update: TileUpdate) -> Runs:
        """Return a tile after one round."""
        regions = find_regions(runs, self.connected_axes)
        open_regions, _ = find_open_regions(runs, regions, window, self.shape, self.connected_axes)
        areas, first_pixels = self._measure_regions(window, runs, regions)
        is_small = self._is_small(regions.labels, regions.pixel_counts, areas)
        ranks = self._compute_ranks(regions.labels, regions.pixel_counts, first_pixels)
        is_small[open_regions] = False
        ranks[open_regions] = update.ranks
        regions.labels[open_regions] = update.labels
        neighbours = find_largest_neighbours(regions.adjacent_runs, regions.run_regions, ranks)
        new_labels = regions.labels.take(find_merge_targets(neighbours, ranks, is_small))
        return runs.replace_labels(new_labels.take(regions.run_regions))

    def _update_tile(self, store: RunStore, update: TileUpdate) -> TileSummary:
        window = store.grid[update.tile_index]
        runs = self.merge_regions(window, store.read_tile(update.tile_index), update)
        store.write_tile(update.tile_index, runs, store.versions[update.tile_index] + 1)
        return self.summarize_tile(window, runs)

    def _measure_regions(
        self, window: Window, runs: Runs, regions: Regions
    ) -> tuple[NDArray[np.float64] | None, NDArray[np.int64]]:
        """Return each region's area, if pixels differ in area, and the flat index in the raster of its first pixel."""
        starts = runs.bounds.take(regions.first_runs)
        row_origins = np.ravel_multi_index(np.mgrid[window[:-1]], self.shape[:-1]).reshape(-1) * self.shape[-1]
        row_shifts = row_origins + window[-1].start - np.arange(len(row_origins)) * runs.shape[-1]
        first_pixels = starts + row_shifts.take(starts // runs.shape[-1])
        return sum_region_areas(self.pixel_areas, window, runs, regions) if self.pixel_areas else None, first_pixels

    def _is_small(
        self, labels: NDArray[np.uint16], pixel_counts: NDArray[np.int64], areas: NDArray[np.float64] | None
    ) -> NDArray[np.bool_]:
        return (labels > 0) & ((pixel_counts if areas is None else areas) < self.min_size)

    def _compute_ranks(
        self, labels: NDArray[np.uint16], pixel_counts: NDArray[np.int64], first_pixels: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Return keys above 1 that order regions by pixel count and then by earliest first pixel. Nodata gets 0."""
        total_count = math.prod(self.shape)
        max_count = np.iinfo(np.int64).max // total_count - 1  # No region of a raster below 3 gigapixels exceeds it.
        ranks: NDArray[np.int64] = (np.minimum(pixel_counts, max_count) + 1) * total_count - first_pixels
        return ranks * (labels > 0)


def sum_region_areas(pixel_areas: PixelAreas, window: Window, runs: Runs, regions: Regions) -> NDArray[np.float64]:
    """Return the area of each region of the tile at `window`, in multiples of `area_quantum`."""
    plane = pixel_areas.compute_multiples(*(np.arange(span.start, span.stop) for span in window[-2:]))
    run_areas = np.add.reduceat(np.broadcast_to(plane, runs.shape).reshape(-1), runs.bounds[:-1])
    return np.bincount(regions.run_regions, run_areas).astype(np.float64)
