"""Joins the regions of adjacent tiles. A region is *open* if it touches a seam between tiles, and else *closed*."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.windows import ChunkGrid, Shape, Window
from distseg.kernels.regions import Indices, Regions, Runs, find_components

type Faces = dict[tuple[int, int], NDArray[np.unsignedinteger]]  # For (axis, side), the open region of each pixel.


class JoinedRegions(NamedTuple):
    """A *node* is a region of one tile. Nodes are numbered tile by tile."""

    node_offsets: NDArray[np.intp]  # (tile + 1,)
    node_regions: Indices  # (node,): the region of the whole raster that each node is a part of.
    first_nodes: Indices  # (region,)
    adjacent_nodes: Indices  # (pair, 2): nodes of different labels that touch across a seam.


def find_open_regions(
    runs: Runs, regions: Regions, window: Window, shape: Shape, connected_axes: Sequence[int]
) -> tuple[Indices, Faces]:
    """Return the ascending open regions of the tile at `window`, and its faces as indices into them."""
    faces = {
        (axis, side): regions.run_regions[runs.find_face_runs(axis, is_last=bool(side))]
        for axis in connected_axes
        for side, is_seam in enumerate((window[axis].start > 0, window[axis].stop < shape[axis]))
        if is_seam
    }
    is_open = np.zeros(len(regions.labels), bool)
    for face in faces.values():
        is_open[face] = True
    open_regions = np.flatnonzero(is_open).astype(np.uint32)
    open_indices = np.empty(len(is_open), np.min_scalar_type(len(open_regions)))
    open_indices[open_regions] = np.arange(len(open_regions))
    return open_regions, {key: open_indices[face] for key, face in faces.items()}


def join_regions(
    grid: ChunkGrid, tile_faces: Sequence[Faces], tile_labels: Sequence[NDArray[np.uint16]]
) -> JoinedRegions:
    """Join the nodes of all tiles. `tile_labels` has the labels of each tile's nodes, its open regions first."""
    node_offsets = np.cumsum([0, *map(len, tile_labels)])
    seam_pairs = [np.empty((0, 2), np.uint32)]
    for tile_index, faces in enumerate(tile_faces):
        for axis in (axis for axis, side in faces if side):
            next_index = tile_index + math.prod(grid.grid_shape[axis + 1 :])
            first = faces[axis, 1]
            second = tile_faces[next_index][axis, 0]
            is_new = np.concatenate([[True], (first[1:] != first[:-1]) | (second[1:] != second[:-1])])
            pairs = np.stack([first[is_new], second[is_new]], axis=1) + node_offsets[[tile_index, next_index]]
            seam_pairs.append(pairs.astype(np.uint32))
    pairs = np.concatenate(seam_pairs)
    labels = np.concatenate(tile_labels)
    is_equal = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    return JoinedRegions(node_offsets, *find_components(len(labels), pairs[is_equal]), pairs[~is_equal])
