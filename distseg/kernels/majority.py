"""The majority filter, by sliding histograms (Perreault and Hébert, 2007). The plane's radius costs no time."""

import numpy as np
from numpy.typing import NDArray

from distseg.core.windows import Halo
from distseg.kernels import simd
from distseg.kernels.array_types import LabelArray
from distseg.kernels.jit import inline_kernel, kernel

type VoteArray = NDArray[np.uint16]

MAX_VOTE_COUNT = 2**16 - 1
CLASSES_PER_VECTOR = 32
STRIPE_WIDTH = 1024  # The columns whose histograms are held at a time.


def apply_majority_filter(padded: LabelArray, halo: Halo, k: int) -> LabelArray:
    """Return the most frequent class in the box around each pixel of (..., y, x) labels that include `halo`.

    The halo is equal along y and x, and 0 along all but the last three axes.
    A pixel keeps its class unless another is more frequent; of several, the lowest wins.
    Label 0 neither votes nor changes.
    """
    filtered = np.empty([size - 2 * radius for size, radius in zip(padded.shape, halo, strict=True)], padded.dtype)
    z_radius, _, radius = (0, *halo)[-3:]
    width = filtered.shape[-1]
    bin_count = -(-k // CLASSES_PER_VECTOR) * CLASSES_PER_VECTOR
    for index in np.ndindex(filtered.shape[:-2]):
        slab = padded[*index[:-1], index[-1] : index[-1] + 2 * z_radius + 1] if index else padded[None]
        for left in range(0, width, STRIPE_WIDTH):
            column_votes = np.zeros((min(STRIPE_WIDTH, width - left) + 2 * radius, bin_count), np.uint16)
            _filter_stripe(slab, left, radius, column_votes, np.empty(bin_count, np.uint16), filtered[index])
    return filtered


@inline_kernel
def _add_row_votes(padded: LabelArray, row: int, left: int, increment: int, column_votes: VoteArray) -> None:
    for z in range(len(padded)):
        for x in range(len(column_votes)):
            label = np.int64(padded[z, row, left + x])
            if label:
                column_votes[x, label - 1] += increment


@kernel
def _filter_stripe(
    padded: LabelArray, left: int, radius: int, column_votes: VoteArray, window_votes: VoteArray, filtered: LabelArray
) -> None:
    span = 2 * radius
    middle = len(padded) // 2
    for row in range(span):
        _add_row_votes(padded, row, left, 1, column_votes)
    for y in range(len(filtered)):
        _add_row_votes(padded, y + span, left, 1, column_votes)
        for start in range(0, len(window_votes), CLASSES_PER_VECTOR):
            votes = simd.fill_vector(np.uint16(0), CLASSES_PER_VECTOR)
            for x in range(span):
                votes += simd.load_vector(column_votes, (x, start), CLASSES_PER_VECTOR)
            simd.store_vector(window_votes, (start,), votes)
        for x in range(len(column_votes) - span):
            label = np.int64(padded[middle, y + radius, left + x + radius])
            winner = max_votes = label_votes = np.int64(0)
            for start in range(0, len(window_votes), CLASSES_PER_VECTOR):
                votes = simd.load_vector(window_votes, (start,), CLASSES_PER_VECTOR)
                votes += simd.load_vector(column_votes, (x + span, start), CLASSES_PER_VECTOR)
                leaving_votes = simd.load_vector(column_votes, (x, start), CLASSES_PER_VECTOR)
                simd.store_vector(window_votes, (start,), votes - leaving_votes)
                vector_max = simd.reduce_max(votes)
                is_max = votes == vector_max
                if vector_max > max_votes:
                    winner = start + simd.find_first_lane(is_max) + 1
                    max_votes = np.int64(vector_max)
                if start < label <= start + CLASSES_PER_VECTOR and is_max >> np.uint64(label - 1 - start) & np.uint64(
                    1
                ):
                    label_votes = np.int64(vector_max)
            filtered[y, np.uint64(left + x)] = label if not label or label_votes == max_votes else winner
        _add_row_votes(padded, y, left, -1, column_votes)
