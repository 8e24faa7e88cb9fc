"""Relates the classes of consecutive Ks by the pixels that they share.

K-means moves every centre after a split, so the index of a centre says nothing about the origin of its pixels.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.colours import format_hex_colour, generate_distinct_colours

MIN_FLOW_FRACTION = 0.05

type Overlap = NDArray[np.intp]  # (class of K - 1, class of K): the count of the points that are in both.


class Flow(NamedTuple):
    parent: int  # A label at K - 1.
    child: int  # A label at K.
    fraction: float  # The fraction of the child's points that were the parent's.


def compute_overlap(parent_labels: NDArray[Any], child_labels: NDArray[Any], k: int) -> Overlap:
    """Return the overlap of the points' labels at `k` - 1 with those at `k`."""
    pair_indices = (parent_labels.astype(np.intp) - 1) * k + child_labels - 1
    return np.bincount(pair_indices, minlength=(k - 1) * k).reshape(k - 1, k)


def list_flows(overlap: Overlap) -> list[Flow]:
    """Return the largest source of each class that has points, and its other sources of `MIN_FLOW_FRACTION`."""
    fractions = overlap / overlap.sum(axis=0).clip(1)
    is_listed = (overlap > 0) & (fractions >= fractions.max(axis=0).clip(max=MIN_FLOW_FRACTION))
    return [Flow(row + 1, column + 1, float(fractions[row, column])) for row, column in np.argwhere(is_listed).tolist()]


def find_splits(flows: Sequence[Flow]) -> dict[int, list[Flow]]:
    """Return the flows of each parent that is the largest source of several classes."""
    main_flows = {flow.child: flow for flow in sorted(flows, key=lambda flow: flow.fraction)}
    flows_by_parent: dict[int, list[Flow]] = {}
    for flow in sorted(main_flows.values()):
        flows_by_parent.setdefault(flow.parent, []).append(flow)
    return {parent: children for parent, children in flows_by_parent.items() if len(children) > 1}


def propagate_colours(overlaps: Mapping[int, Overlap], ks: Sequence[int], written_k: int) -> dict[int, list[str]]:
    """Return contrasting colours for each of the consecutive `ks`, inherited outwards from `written_k`."""
    palette = list(map(format_hex_colour, generate_distinct_colours(2 * max(ks))))
    colours = {written_k: palette[:written_k]}
    for k in sorted(ks, key=lambda k: abs(k - written_k))[1:]:
        source_k = k - 1 if k > written_k else k + 1
        if max(k, source_k) in overlaps:
            overlap = overlaps[k] if k > written_k else overlaps[source_k].T
            colours[k] = _inherit_colours(overlap, colours[source_k], palette)
        else:
            colours[k] = palette[:k]
    return colours


def _inherit_colours(overlap: Overlap, row_colours: Sequence[str], palette: Sequence[str]) -> list[str]:
    """Return a colour for each column. Rows and columns are paired by decreasing overlap; the rest get new colours."""
    remaining = overlap.copy()
    inherited = {}
    while remaining.any():
        row, column = divmod(int(remaining.argmax()), remaining.shape[1])
        inherited[column] = row_colours[row]
        remaining[row] = 0
        remaining[:, column] = 0
    unused_colours = (colour for colour in palette if colour not in row_colours)
    return [inherited.get(column) or next(unused_colours) for column in range(overlap.shape[1])]
