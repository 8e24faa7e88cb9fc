"""Connected regions of run-length encoded labels, and the merging of small regions.

A *run* is a maximal sequence of equal labels in one row. A *region* is a maximal set of equal labels that are
connected through the edges of pixels, or the faces of voxels.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.windows import Shape, Window
from distseg.kernels.jit import inline_kernel, kernel

type Indices = NDArray[np.uint32]  # Unsigned indices spare Numba's check for negative ones.


class Runs(NamedTuple):
    shape: Shape
    bounds: Indices  # (run + 1,): the flat index at which each run starts, and then the pixel count.
    labels: NDArray[np.uint16]  # (run,)

    @classmethod
    def from_labels(cls, labels: NDArray[Any]) -> Self:
        flat_labels = labels.reshape(-1)
        is_bound = np.empty(labels.size + 1, bool)
        np.not_equal(flat_labels[1:], flat_labels[:-1], out=is_bound[1:-1])
        is_bound[:: labels.shape[-1]] = True
        bounds = np.flatnonzero(is_bound)
        return cls(labels.shape, bounds.astype(np.uint32), flat_labels.take(bounds[:-1]).astype(np.uint16))

    @property
    def lengths(self) -> Indices:
        return np.diff(self.bounds)

    def decode_window(self, window: Window, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return the labels in `window`, after decoding only its part of the first axis."""
        row_offsets = self.find_row_offsets()
        rows_per_index = math.prod(self.shape[1:-1])
        first, stop = row_offsets[[window[0].start * rows_per_index, window[0].stop * rows_per_index]]
        labels = self.labels[first:stop].astype(dtype).repeat(np.diff(self.bounds[first : stop + 1]))
        return labels.reshape(-1, *self.shape[1:])[:, *window[1:]]

    def find_row_offsets(self) -> NDArray[np.intp]:
        """Return the index of each row's first run, and then the run count."""
        return self.bounds.searchsorted(np.arange(0, math.prod(self.shape) + 1, self.shape[-1], dtype=np.uint32))

    def find_face_runs(self, axis: int, is_last: bool) -> NDArray[np.intp]:
        """Return the run of each pixel, in C order, that is first along `axis`, or else last."""
        row_offsets = self.find_row_offsets()
        if axis == len(self.shape) - 1:
            return row_offsets[1:] - 1 if is_last else row_offsets[:-1]
        rows = np.arange(len(row_offsets) - 1).reshape(self.shape[:-1]).take([-1 if is_last else 0], axis).reshape(-1)
        runs = np.concatenate([np.arange(row_offsets[row], row_offsets[row + 1]) for row in rows])
        return runs.repeat(self.bounds[runs + 1] - self.bounds[runs])

    def replace_labels(self, labels: NDArray[np.uint16]) -> Runs:
        """Return the runs that result if each run gets a new label."""
        is_bound = np.empty(len(self.bounds), bool)
        np.not_equal(labels[1:], labels[:-1], out=is_bound[1:-1])
        is_bound[self.find_row_offsets()] = True
        kept = np.flatnonzero(is_bound)
        return Runs(self.shape, self.bounds.take(kept), labels.take(kept[:-1]))


class Regions(NamedTuple):
    """Regions in the C order of their first pixels. Nodata, which is label 0, forms regions too."""

    run_regions: Indices  # (run,)
    first_runs: Indices  # (region,)
    labels: NDArray[np.uint16]  # (region,)
    pixel_counts: NDArray[np.int64]  # (region,)
    adjacent_runs: Indices  # (pair, 2): runs that touch and that have different labels.


def find_regions(runs: Runs, connected_axes: Collection[int]) -> Regions:
    """Connect pixels along `connected_axes`, which include the last axis."""
    *row_shape, width = runs.shape
    rows = np.arange(math.prod(row_shape)).reshape(row_shape)
    axes = [axis for axis in connected_axes if axis < len(row_shape)]
    row_pairs = np.concatenate(
        [np.stack([np.delete(rows, end, axis).reshape(-1) for end in (-1, 0)], axis=1) for axis in axes]
    )
    run_count = len(runs.labels)
    # Two rows overlap in fewer pairs than they have runs. Pages that stay untouched take no memory.
    equal_pairs = np.empty((2 * len(axes) * run_count + 1, 2), np.uint32)
    unequal_pairs = np.empty((len(equal_pairs) + run_count, 2), np.uint32)
    equal_count, unequal_count = _list_touching_runs(
        runs.bounds, runs.labels, runs.find_row_offsets(), row_pairs, width, equal_pairs, unequal_pairs
    )
    run_regions, first_runs = find_components(run_count, equal_pairs[:equal_count])
    pixel_counts = np.zeros(len(first_runs), np.int64)
    _count_pixels(runs.bounds, run_regions, pixel_counts)
    return Regions(run_regions, first_runs, runs.labels.take(first_runs), pixel_counts, unequal_pairs[:unequal_count])


def find_components(node_count: int, edges: Indices) -> tuple[Indices, Indices]:
    """Return the connected component of each node of a graph, and the ascending first node of each component."""
    components = np.arange(node_count, dtype=np.uint32)
    first_nodes = np.empty(node_count + 1, np.uint32)
    component_count = _join_components(edges, components, first_nodes)
    return components, first_nodes[:component_count]


def find_largest_neighbours(edges: Indices, node_regions: Indices, ranks: NDArray[np.int64]) -> Indices:
    """Return each region's neighbour of the highest positive rank, or the region itself if it has none.

    `edges` are (pair, 2) nodes of different regions.
    """
    neighbours = np.arange(len(ranks), dtype=np.uint32)
    _find_largest_neighbours(edges, node_regions, ranks, np.zeros_like(ranks), neighbours)
    return neighbours


def select_edges(
    edges: Indices, node_regions: Indices, is_first: NDArray[np.bool_], is_second: NDArray[np.bool_]
) -> Indices:
    """Return, as (pair, 2) regions, the `edges` that join a region of `is_first` and a region of `is_second`."""
    flags = (is_first + 2 * is_second.view(np.uint8)).take(node_regions)
    selected = np.empty(len(edges), np.uint32)
    return node_regions[edges[selected[: _select_edges(edges, flags, selected)]]]


def find_merge_targets(neighbours: Indices, ranks: NDArray[np.int64], is_small: NDArray[np.bool_]) -> Indices:
    """Return the region whose label each region takes if every small one joins its largest neighbour.

    Ranks are distinct, so the only cycles are two small regions that choose each other. The larger one prevails.
    """
    indices = np.arange(len(ranks), dtype=np.uint32)
    targets = np.where(is_small, neighbours, indices)
    prevails = (targets.take(targets) == indices) & (ranks > ranks.take(targets))
    targets = np.where(prevails, indices, targets)
    while ((next_targets := targets.take(targets)) != targets).any():
        targets = next_targets
    return targets


@kernel
def _list_touching_runs(
    bounds: Indices,
    labels: NDArray[np.uint16],
    row_offsets: NDArray[np.intp],
    row_pairs: NDArray[np.intp],
    width: int,
    equal_pairs: Indices,
    unequal_pairs: Indices,
) -> tuple[int, int]:
    # Labels are unpredictable, so every pair is written to both lists and only a count decides which one keeps it.
    one = np.uint64(1)
    equal_count = unequal_count = np.uint64(0)
    for pair in range(len(row_pairs)):
        first_row = row_pairs[pair, 0]
        second_row = row_pairs[pair, 1]
        shift = (second_row - first_row) * width
        first = np.uint64(row_offsets[first_row])
        second = np.uint64(row_offsets[second_row])
        stop = np.uint64(row_offsets[second_row + 1])
        while second < stop:
            equal_pairs[equal_count, 0] = unequal_pairs[unequal_count, 0] = first
            equal_pairs[equal_count, 1] = unequal_pairs[unequal_count, 1] = second
            equal_count += np.uint64(labels[first] == labels[second])
            unequal_count += np.uint64(labels[first] != labels[second])
            first_end = np.int64(bounds[first + one]) + shift
            second_end = np.int64(bounds[second + one])
            first += np.uint64(first_end <= second_end)
            second += np.uint64(second_end <= first_end)
    for row in range(len(row_offsets) - 1):
        for run in range(row_offsets[row] + 1, row_offsets[row + 1]):
            unequal_pairs[unequal_count, 0] = run - 1
            unequal_pairs[unequal_count, 1] = run
            unequal_count += one
    return int(equal_count), int(unequal_count)


@inline_kernel
def _find_root(parents: Indices, node: np.uint32) -> np.uint32:
    node = parents[parents[node]]  # Most paths are this short, which makes the loop's exit predictable.
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node  # type: ignore[no-any-return]


@kernel
def _join_components(edges: Indices, parents: Indices, first_nodes: Indices) -> int:
    """Run union-find, in which a parent precedes its children, and replace each parent by the node's component."""
    for edge in range(len(edges)):
        first = _find_root(parents, edges[edge, 0])
        second = _find_root(parents, edges[edge, 1])
        root = min(first, second)
        parents[first] = parents[second] = parents[edges[edge, 0]] = parents[edges[edge, 1]] = root
    component_count = 0
    for node in range(len(parents)):
        parent = parents[node]
        first_nodes[component_count] = node
        parents[node] = component_count
        parents[node] = parents[parent]
        component_count += parent == node
    return component_count


@kernel
def _count_pixels(bounds: Indices, run_regions: Indices, pixel_counts: NDArray[np.int64]) -> None:
    for run in range(len(run_regions)):
        pixel_counts[run_regions[run]] += np.int64(bounds[run + 1]) - np.int64(bounds[run])


@kernel
def _select_edges(edges: Indices, flags: NDArray[np.uint8], selected: Indices) -> int:
    count = 0
    for edge in range(len(edges)):
        first = flags[edges[edge, 0]]
        second = flags[edges[edge, 1]]
        selected[count] = edge
        count += (first & second >> 1 | second & first >> 1) & 1
    return count


@kernel
def _find_largest_neighbours(
    edges: Indices, node_regions: Indices, ranks: NDArray[np.int64], best_ranks: NDArray[np.int64], neighbours: Indices
) -> None:
    for edge in range(len(edges)):
        for side in range(2):
            region = node_regions[edges[edge, side]]
            neighbour = node_regions[edges[edge, 1 - side]]
            best_rank = best_ranks[region]
            rank = ranks[neighbour]
            # A mask selects the neighbour, because a branch would be mispredicted.
            mask = (best_rank - rank) >> 63
            neighbours[region] ^= (neighbours[region] ^ neighbour) & mask
            best_ranks[region] = max(best_rank, rank)
