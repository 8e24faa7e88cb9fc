"""From a sweep to a model: the choice of K, the exclusion of outliers, and the notes of the fit."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.options import ClusteringOptions, Options
from distseg.engine.nearest import find_nearest_centres, sum_by_nearest_centre
from distseg.features.encoder import FeatureEncoder
from distseg.features.projections import check_variance_dominance
from distseg.kernels.blocks import pack_points
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.quantization import Quantizer
from distseg.kernels.statistics import compute_class_totals, compute_means
from distseg.method.classifiers import Gaussians, MergedCentres
from distseg.method.clustering import Clustering
from distseg.method.k_selection import KSelection, select_k
from distseg.method.outliers import MAX_SWEEP_REPETITIONS, find_outlier_clusters
from distseg.models.fitted_model import FittedModel, Sample, Settings
from distseg.pipeline.checkpoint import CheckpointStore
from distseg.pipeline.preparation import PreparedPoints, needs_class_means
from distseg.pipeline.sweeping import Exclusions, Sweep, TooManyClassesError, sweep_points
from distseg.scan.saturation import Saturation
lazy from distseg.engine.gaussians import assign_gaussian_classes
lazy from distseg.pipeline.revision import merge_adjacent_classes, refine_clustering, sum_by_class

MAX_LISTED_BAND_COUNT = 8


def fit_model(points: PreparedPoints, options: Options, checkpoint: CheckpointStore) -> FittedModel:
    """Sweep, exclude outliers, choose K, and merge or refine the classes if `options` say so."""
    method = options.clustering
    # Merging would hide a tiny class within its neighbours, so outliers are found by the default rule.
    sweep_method = replace(method, rule="auto") if method.merges_classes else method
    sweep = sweep_points(points, method, checkpoint)
    while repeated := sweep_without_outliers(
        points, sweep, select_class_count(sweep, sweep_method).k, method, checkpoint
    ):
        sweep = repeated
    if method.merges_classes and 1 not in sweep.clusterings:
        sweep = merge_adjacent_classes(points, sweep)
    selection = select_class_count(sweep, method)
    if method.refine and selection.k > 1:
        refined = refine_clustering(points, sweep.clusterings[selection.k])
        sweep = sweep._replace(clusterings=sweep.clusterings | {selection.k: refined})
    return build_model(points, sweep, selection, options)


def select_class_count(sweep: Sweep, options: ClusteringOptions) -> KSelection:
    if options.k:
        return KSelection(options.k, "fixed", "you asked for it")
    return select_k(sweep.clusterings, options.index, options.rule, options.k_min)


def sweep_without_outliers(
    points: PreparedPoints, sweep: Sweep, k: int, options: ClusteringOptions, checkpoint: CheckpointStore
) -> Sweep | None:
    """Repeat the sweep without the points of the tiny classes at `k`. Return None if `sweep` is final."""
    clustering = sweep.clusterings[k]
    is_outlier = find_outlier_clusters(clustering.sizes)
    if options.outliers == "keep" or not is_outlier.any() or len(sweep.exclusions) == MAX_SWEEP_REPETITIONS:
        return None
    centres = clustering.fitted / points.encoder.quantizer.step
    exclusions: Exclusions = (
        *sweep.exclusions,
        partial(_exclude_clusters, points.encoder, points.metric, centres, is_outlier),
    )
    points.exclude_points(exclusions)
    try:
        return sweep_points(points, options, checkpoint, exclusions)
    except TooManyClassesError:
        return None


def build_model(points: PreparedPoints, sweep: Sweep, selection: KSelection, options: Options) -> FittedModel:
    raster = points.raster
    pipeline = points.encoder.pipeline
    is_sampled = points.sampled_pixel_count < points.valid_pixel_count
    sample = Sample(points.sampled_pixel_count, options.clustering.seed) if is_sampled else None
    return FittedModel(
        k=selection.k,
        rule=selection.rule,
        reason=selection.reason,
        sweep=_add_class_means(points, sweep, options.clustering)
        if needs_class_means(pipeline, options.clustering)
        else sweep.clusterings,
        bands=raster.bands,
        source_band_count=raster.source_band_count,
        rgb_indices=raster.rgb_indices,
        pixels=points.valid_pixel_count,
        sample=sample,
        notes=(*raster.notes, *points.notes, *_generate_notes(points, sweep, selection.k, sample, options)),
        settings=Settings.from_options(options.clustering, options.features),
        estimated=sweep.pairwise_sample_size is not None,
        feature_pipeline=pipeline,
        step=points.encoder.rounding_step,
    )


def _generate_notes(
    points: PreparedPoints, sweep: Sweep, k: int, sample: Sample | None, options: Options
) -> Iterator[str]:
    """Yield the notes of a fit. They spell options as flags, so that a model does not depend on its caller."""
    method = options.clustering
    if sample:
        yield (
            f"The fit was sampled: it used {sample.pixels:,} of the {points.valid_pixel_count:,} valid pixels "
            f"(seed {sample.seed})."
        )
    levels, saturated_count = points.saturation or Saturation([], 0)
    if saturated_count:
        bands = points.raster.bands
        yield (
            f"The fit excluded {saturated_count:,} saturated pixels, whose value of "
            f"{', '.join(dict.fromkeys(f'{level:g}' for _, level in levels))} lies far above all others in "
            f"{', '.join(bands[index].display_name for index, _ in levels[:MAX_LISTED_BAND_COUNT])}"
            f"{', ...' * (len(levels) > MAX_LISTED_BAND_COUNT)}. "
            "They have the label of their nearest class; --outliers keep fits them too."
        )
    if outlier_count := points.sampled_pixel_count - saturated_count - sweep.pixel_count:
        yield (
            f"The fit excluded {outlier_count:,} outlying pixel{'s' * (outlier_count > 1)}, which formed tiny classes. "
            "They have the label of their nearest centre; --outliers keep fits them too."
        )
    if sweep.pairwise_sample_size is not None:
        yield (
            f"The {method.index} scores are estimates, from the pairs of {sweep.pairwise_sample_size:,} pixels "
            f"(seed {method.seed})."
        )
    if cycled_ks := [str(clustering.k) for clustering in sweep.clusterings.values() if clustering.cycled]:
        yield f"At K = {', '.join(cycled_ks)} the centres entered a cycle; K-means stopped when a state repeated."
    if method.refine and k > 1 and not sweep.clusterings[k].refinement_iterations:
        yield f"The classes were not refined, because Gaussians would leave one of the {k} empty; try a smaller -k."
    if not method.k and k == method.last_k and sweep.clusterings[k].intra:
        yield f"K = {k} is the largest that was tried; raise --k-max to look further."
    if points.encoder.pipeline.keeps_band_weights:
        band_names = [band.display_name for band in points.raster.bands]
        yield from check_variance_dominance(band_names, sweep.variances[: len(band_names)])


def _exclude_clusters(
    encoder: FeatureEncoder,
    metric: DistanceMetric,
    centres: NDArray[np.float64],
    is_excluded: NDArray[np.bool_],
    chunk: Chunk,
) -> Chunk:
    is_kept = ~is_excluded[find_nearest_centres(encoder(chunk), metric, centres)]
    return chunk if is_kept.all() else chunk.select_pixels(chunk.expand_to_plane(is_kept))


def _add_class_means(points: PreparedPoints, sweep: Sweep, options: ClusteringOptions) -> dict[int, Clustering]:
    """Compute the class means of every K, in the source's units, in at most one pass."""
    raster = points.raster
    quantizer = points.source_quantizer
    has_mean_centres = options.is_lloyd and not any(clustering.cycled for clustering in sweep.clusterings.values())
    if has_mean_centres and points.encoder.has_bands_of(quantizer):
        return {
            k: replace(clustering, averages=clustering.fitted[:, : len(raster.bands)])
            for k, clustering in sweep.clusterings.items()
        }
    sum_chunk = partial(_sum_source_values, points.encoder, quantizer, points.metric, list(sweep.clusterings.values()))
    sums = points.get_source(sweep.exclusions).reduce_chunks("averaging", sum_chunk, operator.add)
    stored_means = compute_means(sums, quantizer.create_metric(raster.scale), np.zeros(1)) * quantizer.step
    means = np.split(stored_means * raster.scale + raster.offset, np.cumsum(list(sweep.clusterings))[:-1])
    return {
        k: replace(clustering, averages=class_means)
        for (k, clustering), class_means in zip(sweep.clusterings.items(), means, strict=True)
    }


def _sum_source_values(
    encoder: FeatureEncoder,
    quantizer: Quantizer,
    metric: DistanceMetric,
    clusterings: list[Clustering],
    chunk: Chunk,
) -> NDArray[Any]:
    """Return the (class, band + 1) sums and counts of all the `clusterings`, concatenated."""
    step = encoder.quantizer.step
    features = encoder(chunk)
    values = quantizer.encode_points(chunk.extract_points())
    # Merged classes share one set of centres, so their points are assigned once.
    merged_centres = [rule.centres for item in clusterings if isinstance(rule := item.classifier, MergedCentres)]
    centre_sets = [centres / step for centres in merged_centres[:1] or [item.fitted for item in clusterings]]
    cluster_sums = sum_by_nearest_centre(features, values, chunk.weights, metric, centre_sets)
    pieces = np.split(cluster_sums, np.cumsum(list(map(len, centre_sets)))[:-1])
    sums = []
    for index, clustering in enumerate(clusterings):
        match clustering.classifier:
            case Gaussians() as gaussians:
                labels = assign_gaussian_classes(
                    pack_points(features), metric.origin, gaussians.scale_features(1 / step)
                )
                sums.append(
                    compute_class_totals(pack_points(values, chunk.weights), labels, clustering.k).astype(object)
                )
            case MergedCentres(classes=classes):
                sums.append(sum_by_class(cluster_sums, classes))
            case None:
                sums.append(pieces[index])
    return np.concatenate(sums)
