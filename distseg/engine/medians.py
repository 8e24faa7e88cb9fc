"""The exact median of each cluster, from histograms that are updated as points change their cluster."""

import operator
from functools import partial

import numpy as np

from distseg.engine.active_set import ActiveSet, Assignment
from distseg.engine.backends.cpu.assignment import assign_clusters
from distseg.engine.dataset import PartitionedPoints, call_on_host
from distseg.kernels.array_types import FloatArray, IntArray
from distseg.kernels.blocks import IndexedBlocks
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.quantiles import HistogramBins, compute_class_histograms, find_order_statistics, locate_ranks
from distseg.kernels.statistics import compute_means

MAX_TRACKED_VALUE = 2**16 - 1  # On a finer grid, a median leaves its window in every iteration.
POINTS_PER_BIN = 2**14  # A larger dataset affords wider windows, which its medians leave less often.


class MedianTracker:
    """Keeps a histogram of a window of stored values around each (cluster, band) median.

    Only a cluster whose median has left its window takes a pass over all its points.
    """

    def __init__(self, dataset: PartitionedPoints, k: int) -> None:
        self._dataset = dataset
        shape = k, len(dataset.metric.origin)
        preferred_count = max(dataset.tuning.median_bin_count, dataset.size.point_count // POINTS_PER_BIN)
        affordable_count = max(4, dataset.tuning.max_median_bin_count // (k * shape[1]))
        bin_count = min(preferred_count, affordable_count, dataset.max_value + 1)
        self._bins = HistogramBins(np.zeros(shape, np.int64), np.zeros(shape, np.int64), bin_count)
        self._histograms = np.zeros((*shape, 1 + bin_count), np.int64)
        self._is_tracking = dataset.max_value <= MAX_TRACKED_VALUE

    def compute_medians(self, assignment: Assignment, previous: Assignment | None, active_set: ActiveSet) -> FloatArray:
        """Return each cluster's median per band; of two middle values, the lower. An empty cluster keeps its centre.

        `previous` is the assignment of the last call. Both lie within the bounds of `active_set`.
        """
        dataset = self._dataset
        centres = assignment.centres
        counts = assignment.sums[:, -1:].astype(np.int64)
        ranks = np.broadcast_to((counts - 1) // 2, centres.shape)
        bins = self._bins
        histograms = self._histograms
        if previous and self._is_tracking:
            arguments = dataset.metric, previous.centres, centres, bins
            task = partial(call_on_host, dataset.backend, _count_changes, arguments)
            # The set of all points may be one merged partition of a GPU, which has no single copy on the host.
            partitions = active_set.partitions if active_set.depth else dataset.partitions
            histograms = histograms + dataset.executor.reduce_results(task, partitions, operator.add)
        columns = locate_ranks(histograms, ranks)
        medians = bins.start + columns - 1
        rows = np.flatnonzero(((counts > 0) & ((columns == 0) | (columns > bins.length))).any(axis=1))
        if len(rows):
            start = self._predict_window_starts(assignment, previous)[rows]
            medians[rows], window_histograms = self._search_medians(assignment, previous, rows, ranks[rows], start)
            if self._is_tracking:
                bins.start[rows] = start
                histograms[rows] = window_histograms
        # A lost worker interrupts this call, so the state changes only after the last pass.
        self._histograms = histograms
        return np.where(counts > 0, medians + dataset.metric.origin, centres)

    def _predict_window_starts(self, assignment: Assignment, previous: Assignment | None) -> IntArray:
        """Centre each window on the last median, shifted as far as the cluster's mean has."""
        metric = self._dataset.metric
        expected = assignment.centres - metric.origin
        if previous:
            expected += compute_means(assignment.sums, metric, assignment.centres)
            expected -= compute_means(previous.sums, metric, previous.centres)
        length = self._bins.length
        starts: IntArray = (expected - length // 2).clip(0, self._dataset.max_value + 1 - length).astype(np.int64)
        return starts

    def _search_medians(
        self, assignment: Assignment, previous: Assignment | None, rows: IntArray, ranks: IntArray, start: IntArray
    ) -> tuple[IntArray, IntArray]:
        """Return the stored medians of the clusters `rows`, and the histograms of the first pass of the search."""
        dataset = self._dataset
        length = self._bins.length
        passes: list[IntArray] = []

        def count_bins(row_bins: HistogramBins) -> IntArray:
            # The windows of the other clusters lie above every value, so their points are not read.
            bins = HistogramBins(np.full_like(self._bins.start, dataset.max_value + 1), 0 * self._bins.shift, length)
            bins.start[rows] = row_bins.start
            bins.shift[rows] = row_bins.shift
            passes.append(dataset.reduce_by_cluster(assignment.centres, compute_class_histograms, bins)[rows])
            return passes[-1]

        margin = np.zeros(1)
        if previous and not self._is_tracking:  # A median seldom moves much farther than in the previous iteration.
            margin = 2 * np.abs(assignment.centres - previous.centres)[rows]
        expected_range = start - margin, start + length - 1 + margin
        return find_order_statistics(count_bins, ranks, dataset.max_value, length, expected_range), passes[0]


def _count_changes(
    points: IndexedBlocks, metric: DistanceMetric, old_centres: FloatArray, centres: FloatArray, bins: HistogramBins
) -> IntArray:
    old_labels = assign_clusters(points, metric, old_centres)
    labels = assign_clusters(points, metric, centres)
    arrivals = compute_class_histograms(points.blocks, labels, bins, old_labels)
    return arrivals - compute_class_histograms(points.blocks, old_labels, bins, labels)
