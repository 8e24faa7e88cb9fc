"""Revises the classes of a finished sweep: merges them by adjacency, and refines them into Gaussians."""

import math
import operator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.progress import Status
from distseg.engine.gaussians import refine_classes
from distseg.kernels.statistics import compute_class_totals, compute_means
from distseg.method.adjacency import MODULARITY, iterate_groupings
from distseg.method.classifiers import MergedCentres
from distseg.method.clustering import Clustering, add_curve_scores
from distseg.method.refinement import MAX_ITERATIONS
from distseg.method.validity_indices import compute_calinski_harabasz
from distseg.models.prediction import RasterFeatureExtractor, create_clustering_predictor, label_chunk
from distseg.pipeline.preparation import PreparedPoints
from distseg.pipeline.sweeping import Sweep
from distseg.scan.chunk_tasks import ChunkFunction
from distseg.scan.neighbours import count_label_pairs


def merge_adjacent_classes(points: PreparedPoints, sweep: Sweep) -> Sweep:
    """Return a sweep whose every K is a grouping of the clusters of the largest K, scored by its modularity."""
    finest = sweep.clusterings[max(sweep.clusterings)]
    dataset = points.dataset
    step = points.encoder.quantizer.step
    step_lengths = step * finest.units.scale
    centres = finest.fitted / step
    sums = dataset.reduce_by_cluster(centres, _sum_clusters, finest.k)
    moments = dataset.compute_moments(centres, sums.astype(dataset.sum_dtype))
    clusterings = {}
    for classes, modularity in iterate_groupings(_count_cluster_pairs(points, sweep, finest)):
        k = int(classes.max()) + 1
        if k not in sweep.clusterings:
            break
        class_sums = sum_by_class(sums, classes)
        sizes = class_sums[:, -1].astype(np.int64)
        means = compute_means(class_sums, dataset.metric, np.zeros(1))
        scatter = moments.scatter + moments.counts[:, None] * (moments.means - means[classes]) ** 2
        errors = sum_by_class((scatter * step_lengths**2).sum(axis=1), classes)
        score = compute_calinski_harabasz(means * step_lengths, sizes, math.fsum(errors))
        clusterings[k] = replace(
            sweep.clusterings[k],
            fitted=means * step,
            sizes=sizes,
            errors=errors,
            scores={"calinski-harabasz": score, MODULARITY: modularity},
            parent=None,
            classifier=MergedCentres(finest.fitted, classes),
        )
    return sweep._replace(clusterings=add_curve_scores(dict(sorted(clusterings.items()))))


def refine_clustering(points: PreparedPoints, clustering: Clustering) -> Clustering:
    """Return `clustering` with Gaussian classes, or unchanged if one would be empty. It keeps its scores."""

    def report_iteration(iteration: int) -> None:
        points.progress_callback(Status("refining", (iteration - 1) / MAX_ITERATIONS, clustering.k, iteration))

    step = points.encoder.quantizer.step
    centres, classes = clustering.merged_centres
    refinement = refine_classes(points.dataset, MergedCentres(centres / step, classes), report_iteration)
    if refinement is None:
        return clustering
    gaussians, sums, iteration_count = refinement
    points.progress_callback(Status("refining", 1, clustering.k, iteration_count))
    variances = np.diagonal(sums.compute_covariances(), axis1=1, axis2=2) * (step * clustering.units.scale) ** 2
    return replace(
        clustering,
        fitted=sums.compute_means(points.metric.origin) * step,
        sizes=sums.counts,
        errors=variances.sum(axis=1) * sums.counts,
        classifier=gaussians.scale_features(step),
        refinement_iterations=iteration_count,
    )


def sum_by_class(values: NDArray[Any], classes: NDArray[np.int64]) -> NDArray[Any]:
    """Add the rows of (cluster, ...) `values` that belong to one class, in their order."""
    sums = np.zeros((classes.max() + 1, *values.shape[1:]), values.dtype)
    np.add.at(sums, classes, values)
    return sums


def _count_cluster_pairs(points: PreparedPoints, sweep: Sweep, clustering: Clustering) -> NDArray[np.int64]:
    """Count the neighbours among all valid pixels that are no outliers, even if the fit was sampled."""
    raster = points.raster
    encoder = points.encoder
    extractor = RasterFeatureExtractor.from_pipeline(encoder.pipeline, raster)
    label_values = np.arange(1, clustering.k + 1, dtype=np.min_scalar_type(clustering.k))
    predictor = create_clustering_predictor(clustering, label_values, encoder.rounding_step, extractor)
    exclusions = (*points.initial_exclusions, *sweep.exclusions)
    compute_labels = partial(_label_kept_pixels, exclusions, partial(label_chunk, extractor, predictor))
    count_pairs = partial(count_label_pairs, compute_labels, clustering.k, raster.compute_halo(1))
    return points.neighbourhood_source.reduce_chunks("merging", count_pairs, operator.add)


def _label_kept_pixels(
    exclusions: tuple[ChunkFunction[Chunk], ...], compute_labels: ChunkFunction[NDArray[Any]], chunk: Chunk
) -> NDArray[Any]:
    for exclusion in exclusions:
        chunk = exclusion(chunk)
    return compute_labels(chunk)


def _sum_clusters(blocks: Any, clusters: NDArray[Any], k: int) -> NDArray[Any]:
    return compute_class_totals(blocks, clusters, k).astype(object)
