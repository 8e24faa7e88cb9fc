"""Runs the method's sweep on the engine, scores each K, and checkpoints it."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.errors import InputError, format_option
from distseg.core.fingerprints import compute_fingerprint
from distseg.core.options import ClusteringOptions
from distseg.core.progress import Status
from distseg.engine.cluster_distances import ClusterDistances
from distseg.engine.dataset import PartitionedPoints
from distseg.engine.kmeans import run_kmeans
from distseg.engine.random_selection import draw_initial_centres, hash_points
from distseg.kernels.quantiles import LEVEL_COUNT
from distseg.method.clustering import Clustering, ClusterMoments, add_curve_scores
from distseg.method.initialization import create_draw_initializer, create_histogram_initializer, equalize_histograms
from distseg.method.sweep import (
    CentreInitializer,
    InsufficientPointsError,
    KMeansResult,
    find_widest_cluster,
    run_sweep,
    split_cluster,
)
from distseg.method.validity_indices import (
    PASS_FREE_INDICES,
    compute_calinski_harabasz,
    compute_validity_index,
    get_max_pairwise_points,
    needs_pairs,
)
from distseg.pipeline.checkpoint import CheckpointStore
from distseg.pipeline.preparation import PreparedPoints
from distseg.scan.chunk_tasks import ChunkFunction

PROGRESS_EXPONENT = 2.5  # The elapsed time of a sweep grows about as this power of K.

type FloatArray = NDArray[np.float64]
type Exclusions = tuple[ChunkFunction[Chunk], ...]


class TooManyClassesError(InputError):
    """The options ask for more classes than there are distinct points."""


class Sweep(NamedTuple):
    clusterings: dict[int, Clustering]
    variances: FloatArray  # (feature,): of all the fitted points.
    pixel_count: int  # The pixels that were fitted.
    pairwise_sample_size: int | None  # The size of the sample that the index was estimated from, if it was.
    exclusions: Exclusions  # Each one invalidates the outliers of one earlier sweep.


def sweep_points(
    points: PreparedPoints, options: ClusteringOptions, checkpoint: CheckpointStore, exclusions: Exclusions = ()
) -> Sweep:
    """Compute the clustering of every K. `exclusions` are those that the points were built with."""
    size = points.dataset.size
    name = points.raster.name
    if points.sampled_pixel_count < points.valid_pixel_count:
        name = f"the sample of {name}"
    validate_class_count(options, size.point_count, name, "distinct points or fewer")
    try:
        runner = _SweepRunner(points, options, checkpoint, exclusions)
        clusterings = {clustering.k: clustering for clustering in runner.iterate_clusterings()}
        distinct_count = max(clusterings)
    except InsufficientPointsError as error:
        distinct_count = error.distinct_count
    validate_class_count(options, distinct_count, name, "distinct points")
    sample = runner.pairwise_sample
    sample_size = None if sample is None or len(sample) == size.pixel_count else len(sample)
    return Sweep(add_curve_scores(clusterings), runner.variances, size.pixel_count, sample_size, exclusions)


def validate_class_count(options: ClusteringOptions, available_count: int, source_name: str, unit: str) -> None:
    name, required_count = ("k", options.k) if options.k else ("k_min", options.k_min if options.k_min > 2 else 1)
    if required_count > available_count:
        raise TooManyClassesError(
            f"{format_option(name, required_count)}, but {source_name} has only {available_count} {unit}; "
            f"use {format_option(name, available_count)} or less."
        )


class _SweepRunner:
    def __init__(
        self, points: PreparedPoints, options: ClusteringOptions, checkpoint: CheckpointStore, exclusions: Exclusions
    ) -> None:
        self.points = points
        self.dataset = points.dataset
        self.options = options
        self.checkpoint = checkpoint
        self.exclusions = exclusions
        self.units = points.encoder.pipeline.get_units(options.is_absolute)
        self.step_lengths = points.encoder.quantizer.step * self.units.scale

    @cached_property
    def single_cluster(self) -> KMeansResult:
        return self._run_kmeans(np.zeros((1, len(self.step_lengths))))

    @property
    def variances(self) -> FloatArray:
        scatter: FloatArray = self.single_cluster.moments.scatter[0]
        return scatter * self.step_lengths**2 / self.dataset.size.pixel_count

    @cached_property
    def pairwise_sample(self) -> NDArray[Any] | None:
        """The stored points whose pairs the index needs: all if they are few. Sorting removes the chunk order."""
        if not needs_pairs(self.options.index):
            return None
        fraction = min(1.0, get_max_pairwise_points(len(self.step_lengths)) / self.dataset.size.pixel_count)
        source = self.points.get_source(self.exclusions, fraction)
        sample = source.reduce_chunks("sampling", self.points.encoder, _concatenate_points)
        return sample[np.lexsort(sample.T)]

    @cached_property
    def checkpoint_key(self) -> str | None:
        """A hash of the points themselves, so that a checkpoint also serves an array or a fresh copy of a file."""
        if not self.checkpoint.output:
            return None
        points = (hash_points(self.dataset), self.dataset.size.pixel_count)
        quantizer = self.points.encoder.quantizer
        return compute_fingerprint(self.checkpoint.options_key, points, quantizer, self.units, self.pairwise_sample)

    @cached_property
    def initializer(self) -> CentreInitializer:
        init = self.options.init
        metric = self.dataset.metric
        if init == "split":
            return lambda _, previous: split_cluster(previous, metric.feature_weights)
        minimum = self.single_cluster.moments.minimum[0]
        maximum = self.single_cluster.moments.maximum[0]
        if init in ("kmeans++", "random"):
            diameter = float(metric.compute_norms(maximum - minimum))
            draws = draw_initial_centres(self.dataset, self.options.seed, init == "kmeans++", diameter)
            return create_draw_initializer(draws)
        histograms, level_values = _compute_histograms(self.dataset, minimum, maximum)
        histograms = histograms if init == "histogram" else equalize_histograms(histograms)
        return create_histogram_initializer(histograms, level_values)

    def iterate_clusterings(self) -> Iterator[Clustering]:
        """Yield the clustering of each K. K = 1 is yielded only if there is no other."""
        options = self.options
        is_split = options.init == "split"
        remaining_ks = list(range(2 if is_split or not options.k else max(2, options.k), options.last_k + 1))
        key = self.checkpoint_key
        self.pairwise_sample  # noqa: B018 - this pass must not interrupt the progress of the sweep.
        previous = self.single_cluster
        while remaining_ks and (entry := self.checkpoint.load_entry(self._get_entry_name(remaining_ks[0]), key)):
            centres, iteration_count, moments, has_cycled = entry["result"]
            previous = KMeansResult(centres, iteration_count, ClusterMoments(*moments), has_cycled)
            del remaining_ks[0]
            yield self._build_clustering(previous, *entry["measurements"])
        if previous is not self.single_cluster:
            self.checkpoint.report_resumption(f"the sweep is done up to K = {len(previous.centres)}")
        # The initializer is created on first use: some take a pass, which a constant image does not need.
        for result in run_sweep(self._run_kmeans, previous, lambda k, last: self.initializer(k, last), remaining_ks):
            parent = find_widest_cluster(previous.moments, self.dataset.metric.feature_weights) if is_split else None
            measurements = (*self._measure_result(result), parent)
            entry = {"result": result, "measurements": measurements}
            self.checkpoint.save_entry(self._get_entry_name(len(result.centres)), key, entry)
            yield self._build_clustering(result, *measurements)
            previous = result
        if previous is self.single_cluster:
            yield self._build_clustering(previous, *self._measure_result(previous), None)
        self.points.progress_callback(Status("sweeping", 1, len(previous.centres), previous.iterations))

    def _get_entry_name(self, k: int) -> str:
        return f"sweep{len(self.exclusions)}-k{k}"

    def _run_kmeans(self, centres: FloatArray) -> KMeansResult:
        k = len(centres)
        finished_fraction = ((k - 1) / self.options.last_k) ** PROGRESS_EXPONENT

        def report_iteration(iteration: int) -> None:
            self.points.progress_callback(Status("sweeping", finished_fraction, k, iteration))

        self.dataset.executor.rebalance_partitions(self.dataset.partitions)  # Workers may have joined a cluster.
        return run_kmeans(self.dataset, centres, report_iteration, self.options.centre == "median")

    def _measure_result(self, result: KMeansResult) -> tuple[FloatArray, dict[str, float]]:
        """Return each cluster's summed squared distance to its centre, and the scores."""
        moments = result.moments
        lengths = self.step_lengths
        distances = ClusterDistances(self.dataset, result, self.pairwise_sample)
        scatter = moments.scatter * lengths**2
        if self.options.is_absolute:
            errors = (
                distances.sum_distances_to_centres(includes_others=False, power=2).diagonal()
                * np.abs(lengths).max() ** 2
            )
        else:
            centre_offsets = np.square((moments.means - result.centres) * lengths) * moments.counts[:, None]
            errors = np.array(list(map(math.fsum, scatter + centre_offsets)))
        total_scatter = math.fsum(map(math.fsum, scatter))
        scores = {
            "calinski-harabasz": compute_calinski_harabasz(moments.means * lengths, moments.counts, total_scatter)
        }
        if self.options.index not in PASS_FREE_INDICES:
            scores[self.options.index] = compute_validity_index(self.options.index, distances, moments.counts)
        return errors, scores

    def _build_clustering(
        self, result: KMeansResult, errors: FloatArray, scores: dict[str, float], parent: int | None
    ) -> Clustering:
        centres = result.centres * self.points.encoder.quantizer.step
        counts = result.moments.counts
        return Clustering(centres, counts, errors, result.iterations, self.units, scores, result.cycled, parent)


def _compute_histograms(
    dataset: PartitionedPoints, minimum: FloatArray, maximum: FloatArray
) -> tuple[NDArray[np.int64], FloatArray]:
    """Return each feature's histogram, and the value that each of its levels represents."""
    origin = dataset.metric.origin
    levels = np.arange(LEVEL_COUNT)
    if dataset.max_value < LEVEL_COUNT:
        spans = np.full(len(origin), float(LEVEL_COUNT))
        return dataset.compute_level_histograms(0 * origin, spans), origin[:, None] + levels
    midpoints = minimum[:, None] + (levels + 0.5) * ((maximum - minimum) / LEVEL_COUNT)[:, None]
    spans = np.maximum(maximum - minimum, 1)
    return dataset.compute_level_histograms(minimum - origin, spans), midpoints


def _concatenate_points(*pieces: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate(pieces)
