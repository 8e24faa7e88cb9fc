"""Converts a model to and from JSON."""

import json
import math
import os
from typing import Any

import numpy as np

from distseg.core.errors import InputError
from distseg.core.options import MAX_CLASS_COUNT, SEGMENT_GROUPS, ClusteringOptions, FeatureOptions, Options
from distseg.core.paths import PathLike
from distseg.core.raster import Band
from distseg.features.base import FloatArray, is_rgb_permutation, validate_shape
from distseg.features.pipeline import FeaturePipeline, create_transforms
from distseg.method.adjacency import MODULARITY
from distseg.method.classifiers import Classifier, Gaussians, MergedCentres
from distseg.method.clustering import Clustering, Units, add_curve_scores
from distseg.method.validity_indices import PASS_FREE_INDICES
from distseg.models.fitted_model import FittedModel, Sample, Settings, replace_non_finite
from distseg.models.migrations import MIGRATIONS, Document
from distseg.models.schema import (
    FORMAT,
    VERSION,
    BandRecord,
    ClusteringRecord,
    GaussiansRecord,
    ModelRecord,
    convert_to_document,
    convert_to_record,
    parse_transforms,
)

MAX_FILE_BYTES = 2**30  # An image that is passed by mistake is not read beyond this.


def serialize_model(model: FittedModel) -> str:
    """Return the content of the model file, which is ASCII."""
    classifiers = (clustering.classifier for clustering in model.sweep.values())
    record = ModelRecord(
        **model.describe_fit(),
        bands=[
            BandRecord(
                band.name,
                band.colour,
                band.number,
                band.dtype.name,
                band.scale,
                band.offset,
                band.common_name,
                band.expression,
            )
            for band in model.bands
        ],
        source_bands=model.source_band_count,
        rgb=model.rgb_indices,
        transforms=convert_to_document(model.feature_pipeline.transforms),
        steps=model.step,
        stored_options={name: _convert_option_value(value) for name, value in model.stored_options.items()},
        scene_fingerprint=model.scene_fingerprint,
        had_mask=model.had_mask,
        sweep=list(map(_create_clustering_record, model.sweep.values())),
        merged_centres=next((rule.centres for rule in classifiers if isinstance(rule, MergedCentres)), None),
    )
    return json.dumps({"format": FORMAT, "version": VERSION, **convert_to_document(record)}) + "\n"


def load_model(path: PathLike) -> FittedModel:
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            document = json.loads(file.read(MAX_FILE_BYTES))
    except OSError as error:
        raise InputError(f"the model {name} cannot be read ({error.strerror}); check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON, or is truncated; pass the .model.json file of a run.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{name} is not a distseg model; pass the .model.json file of a run.")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise InputError(f"{name} has format version {version}, from a newer distseg; upgrade.")
    try:
        return parse_model(document)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"the model {name} is damaged ({str(error).rstrip('.')}); fit it again.") from error


def parse_model(document: Document) -> FittedModel:
    """Return the model of a parsed file of any version. Every shape is checked, since kernels trust their callers."""
    version = document.get("version")
    if version not in range(1, VERSION + 1):
        raise ValueError(f"`version` must be from 1 to {VERSION}, not {version!r}")
    for old_version in range(document["version"], VERSION):
        document = MIGRATIONS[old_version](document)
    record = convert_to_record(document, ModelRecord)
    options = Options.from_keywords(record.settings | {"k_max": MAX_CLASS_COUNT}, (ClusteringOptions, FeatureOptions))
    bands = _parse_bands(record)
    pipeline = _parse_pipeline(record, options.features)
    if pipeline.is_derived or record.steps is not None:
        validate_shape("steps", record.steps, pipeline.feature_count)
    if record.steps is not None and record.steps.min() <= 0:
        raise ValueError("`steps` must be positive")
    return FittedModel(
        k=record.k,
        rule=record.rule,
        reason=record.reason,
        sweep=_parse_sweep(record, pipeline.get_units(options.clustering.is_absolute), options.clustering.index),
        bands=bands,
        source_band_count=record.source_bands,
        rgb_indices=record.rgb,
        pixels=record.pixels,
        sample=Sample(record.sample.pixels, record.sample.seed) if record.sample else None,
        notes=record.notes,
        settings=Settings.from_options(options.clustering, options.features),
        estimated=record.estimated,
        feature_pipeline=pipeline,
        step=record.steps,
        stored_options=Options.from_keywords(record.stored_options, SEGMENT_GROUPS).get_stored_values(),
        scene_fingerprint=record.scene_fingerprint,
        had_mask=record.had_mask,
    )


def _convert_option_value(value: Any) -> Any:
    """JSON has no NaN or infinity, but the parsers of the options accept their names."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _create_clustering_record(clustering: Clustering) -> ClusteringRecord:
    classifier = clustering.classifier
    return ClusteringRecord(
        k=clustering.k,
        fitted=clustering.fitted,
        sizes=clustering.sizes.tolist(),
        errors=clustering.errors,
        iterations=clustering.iterations,
        scores={
            name: "inf" if score == math.inf else replace_non_finite(score) for name, score in clustering.scores.items()
        },
        cycled=clustering.cycled,
        parent=clustering.parent,
        averages=clustering.averages,
        merged_classes=classifier.classes.tolist() if isinstance(classifier, MergedCentres) else None,
        gaussians=GaussiansRecord(*classifier, clustering.refinement_iterations)
        if isinstance(classifier, Gaussians)
        else None,
    )


def _parse_bands(record: ModelRecord) -> tuple[Band, ...]:
    if not all(band.scale for band in record.bands):
        raise ValueError("`scale` of a band must not be 0")
    if any(band.expression is not None and not (band.name and band.expression) for band in record.bands):
        raise ValueError("a derived band must have a `name` and an `expression`")
    if record.rgb is not None and not is_rgb_permutation(record.rgb, len(record.bands)):
        raise ValueError(f"`rgb` must order three bands, not {record.rgb}")
    return tuple(
        Band(
            index=index,
            dtype=np.dtype(band.dtype),
            name=band.name,
            colour=band.colour,
            scale=band.scale,
            offset=band.offset,
            number=band.number,
            common_name=band.common_name,
            expression=band.expression,
        )
        for index, band in enumerate(record.bands)
    )


def _parse_pipeline(record: ModelRecord, options: FeatureOptions) -> FeaturePipeline:
    transforms = parse_transforms(record.transforms)
    actual, expected = (
        [(transform.get_option_name(), transform.option_value) for transform in sequence]
        for sequence in (transforms, create_transforms(options))
    )
    if actual != expected:
        raise ValueError(f"`transforms` holds {actual}, but `settings` selects {expected}")
    scale = np.array([band.scale for band in record.bands], np.float64)
    offset = np.array([band.offset for band in record.bands], np.float64)
    pipeline = FeaturePipeline(scale, offset, transforms)
    for transform, input_count in pipeline.iterate_transforms():
        transform.validate_parameters(input_count)
    return pipeline


def _parse_sweep(record: ModelRecord, units: Units, index_name: str) -> dict[int, Clustering]:
    ks = [entry.k for entry in record.sweep]
    if ks != list(range(ks[0], ks[0] + len(ks))) or record.k not in ks:
        raise ValueError(f"`sweep` must hold consecutive values of K that include {record.k}, not {ks}")
    sweep = add_curve_scores(
        {entry.k: _parse_clustering(entry, units, len(record.bands), record.merged_centres) for entry in record.sweep}
    )
    is_merged = record.rule == "adjacency" or MODULARITY in sweep[record.k].scores
    expected_names = {*PASS_FREE_INDICES, index_name, *[MODULARITY] * is_merged}
    if any(clustering.scores.keys() != expected_names for clustering in sweep.values()):
        raise ValueError(f"`scores` must hold {', '.join(sorted(expected_names))}")
    return sweep


def _parse_classifier(
    record: ClusteringRecord, feature_count: int, merged_centres: FloatArray | None
) -> Classifier | None:
    k = record.k
    if gaussians := record.gaussians:
        validate_shape("means", gaussians.means, k, feature_count)
        validate_shape("factors", gaussians.factors, k, feature_count, feature_count)
        validate_shape("biases", gaussians.biases, k)
        return Gaussians(gaussians.means, gaussians.factors, gaussians.biases)
    if record.merged_classes is None:
        return None
    if set(record.merged_classes) != set(range(k)):
        raise ValueError(f"`merged_classes` of K = {k} must hold every class from 0 to {k - 1}, and no other")
    validate_shape("merged_centres", merged_centres, len(record.merged_classes), feature_count)
    assert merged_centres is not None
    return MergedCentres(merged_centres, np.array(record.merged_classes))


def _parse_clustering(
    record: ClusteringRecord, units: Units, band_count: int, merged_centres: FloatArray | None
) -> Clustering:
    k = record.k
    sizes = np.array(record.sizes, np.int64)
    validate_shape("fitted", record.fitted, k, len(units.scale))
    validate_shape("sizes", sizes, k)
    validate_shape("errors", record.errors, k)
    if record.averages is not None or not units.source:
        validate_shape("averages", record.averages, k, band_count)
    if record.errors.min() < 0:
        raise ValueError("`errors` must not be negative")
    if record.parent is not None and record.parent >= k - 1:
        raise ValueError(f"`parent` of K = {k} must be below {k - 1}, not {record.parent}")
    clustering = Clustering(
        fitted=record.fitted,
        sizes=sizes,
        errors=record.errors,
        iterations=record.iterations,
        units=units,
        scores={name: math.nan if score is None else float(score) for name, score in record.scores.items()},
        cycled=record.cycled,
        parent=record.parent,
        averages=record.averages,
        classifier=_parse_classifier(record, len(units.scale), merged_centres),
        refinement_iterations=record.gaussians.iterations if record.gaussians else 0,
    )
    if clustering.inter == 0 and clustering.classifier is None:
        raise ValueError(f"two centres of K = {k} are equal")
    return clustering
