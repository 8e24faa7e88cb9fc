"""Pairs of neighbouring pixels, along the axes that `Raster.compute_halo` spans."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.windows import Halo, Window, get_relative_window
from distseg.kernels.jit import kernel


def iterate_pair_indices(window: Window, padded_window: Window, halo: Halo) -> Iterator[tuple[Window, Window]]:
    """Yield, for each axis of `halo`, the indices of the pixels of `window` and of their next neighbours.

    They index an array of `padded_window`. A pair belongs to its first pixel, so chunks share none.
    """
    index = get_relative_window(window, padded_window)
    for axis in np.flatnonzero(halo):
        start = index[axis].start
        stop = min(index[axis].stop, padded_window[axis].stop - padded_window[axis].start - 1)
        yield (
            (*index[:axis], slice(start, stop), *index[axis + 1 :]),
            (*index[:axis], slice(start + 1, stop + 1), *index[axis + 1 :]),
        )


def count_label_pairs(
    compute_labels: Callable[[Chunk], NDArray[Any]], class_count: int, halo: Halo, chunk: Chunk
) -> NDArray[np.int64]:
    """Return the (class, class) counts of a pixel's class and its next neighbours'. Label 0 takes no part."""
    padded_chunk = chunk.expand_by_halo(halo)
    labels = compute_labels(padded_chunk)
    counts = np.zeros((class_count + 1, class_count + 1), np.int64)
    for first, second in iterate_pair_indices(chunk.window, padded_chunk.window, halo):
        _count_pairs(labels[first].ravel(), labels[second].ravel(), counts)
    return counts[1:, 1:]


@kernel
def _count_pairs(first: NDArray[Any], second: NDArray[Any], counts: NDArray[np.int64]) -> None:
    for index in range(len(first)):
        counts[first[index], second[index]] += 1
