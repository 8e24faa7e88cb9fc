"""Merges clusters whose pixels are neighbours more often than chance would have it.

This is the greedy maximisation of modularity of Newman (2004), on the graph whose nodes are the clusters and whose
edges are the pairs of neighbouring pixels.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distseg.method.array_types import IntArray

MODULARITY = "modularity"  # The key of `Clustering.scores`.


class Grouping(NamedTuple):
    classes: IntArray  # (cluster,): the class of each cluster. Classes are numbered by their first clusters.
    modularity: float


def iterate_groupings(pair_counts: IntArray) -> Iterator[Grouping]:
    """Yield the groupings from one class for each cluster down to two classes, each by the best merge of the last.

    `pair_counts[i, j]` counts the pixels of cluster i whose next neighbour is in cluster j. Of equally good merges,
    that of the first classes wins.
    """
    edge_counts = pair_counts + pair_counts.T
    total_count = max(1, int(edge_counts.sum()))
    classes = np.arange(len(edge_counts))
    while True:
        shares = edge_counts.sum(axis=1) / total_count
        excess = edge_counts / total_count - np.outer(shares, shares)
        yield Grouping(classes, math.fsum(excess.diagonal()))
        if len(edge_counts) <= 2:
            return
        np.fill_diagonal(excess, -np.inf)
        kept, removed = divmod(int(excess.argmax()), len(excess))  # The matrix is symmetric, so `kept` is lower.
        edge_counts[kept] += edge_counts[removed]
        edge_counts[:, kept] += edge_counts[:, removed]
        edge_counts = np.delete(np.delete(edge_counts, removed, axis=0), removed, axis=1)
        classes = np.where(classes == removed, kept, classes - (classes > removed))
