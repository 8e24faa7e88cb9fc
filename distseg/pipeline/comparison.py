"""The runs that compare labels with reference data: one creates a legend, the other assesses a map."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import shapely

from distseg.core.chunk import Chunk
from distseg.core.errors import InputError, format_option
from distseg.core.legend_table import normalize_class_name
from distseg.core.options import LEGEND_GROUPS, ExecutionOptions, FilterOptions
from distseg.core.paths import PathLike, list_source_paths
from distseg.io.atomic import write_atomically
from distseg.io.class_names import read_class_names
from distseg.io.csv_files import write_columns
from distseg.io.writers.registry import validate_output_path
from distseg.models.fitted_model import FittedModel
from distseg.pipeline.application import check_scene
from distseg.pipeline.outputs import OUTPUT_PRODUCTS, validate_output_paths
from distseg.pipeline.prediction import predict_labels
from distseg.pipeline.request import Request, create_apply_request
from distseg.pipeline.segmentation import open_request_input
from distseg.pipeline.vector_frame import VectorFrame
from distseg.postprocessing.assessment import Assessment
from distseg.postprocessing.class_table import Columns
from distseg.postprocessing.cross_tabulation import (
    ClassPlane,
    CrossTabulation,
    Reference,
    VectorReference,
    cross_tabulate,
    extract_classes,
    open_class_raster,
    open_reference,
)
from distseg.postprocessing.pixel_area import PixelAreas
from distseg.scan.chunk_tasks import ChunkFunction
from distseg.scan.context import RunContext, open_context
lazy from distseg.report.assessment import render_assessment

logger = logging.getLogger("distseg")

MAX_ANNOTATION_EXTENT = 1.1  # Relative to the labels. Annotations that reach farther are in other pixels.


def create_legend(
    model: FittedModel | PathLike,
    image: Any,
    output: PathLike | None,
    k: int | None,
    reference: Any,
    field: str | None,
    overwrite: bool,
    keywords: Mapping[str, Any],
) -> Columns:
    """Implement `distseg.legend`."""
    request = create_apply_request(model, image, None, k, overwrite, keywords, LEGEND_GROUPS)
    assert request.model and request.k
    if reference is not None and image is None:
        raise InputError(f"{format_option('reference')} is compared with an image; give the image after the model.")
    if field is not None and reference is None:
        raise InputError(f"{format_option('field', field)} needs {format_option('reference')}.")
    targets = [] if output is None else [validate_output_path(output, OUTPUT_PRODUCTS["table"].suffixes)]
    with write_atomically(targets, overwrite) as pending_outputs:
        columns: Columns = {
            "class": list(range(1, request.k + 1)),
            "name": [f"class {number}" for number in range(1, request.k + 1)],
            "colour": request.model.palette(request.k),
            "pixels": request.model.get_clustering(request.k).counts.tolist(),
        }
        if image is not None:
            with open_context(request.options.execution) as context:
                tabulation, opened_reference = _tabulate_clusters(request, reference, field, context)
            columns["pixels"] = [tabulation.label_counts[number] for number in columns["class"]]
            if opened_reference:
                columns |= _name_by_majority(columns, tabulation, opened_reference)
        for pending in pending_outputs:
            write_columns(pending.path, columns)
    return columns


def assess_labels(
    labels: Any,
    reference: Any,
    field: str | None,
    paths: Mapping[str, PathLike | None],
    overwrite: bool,
    execution: ExecutionOptions,
) -> Assessment:
    """Implement `distseg.assess`. `paths` are those of the table and the report."""
    targets = validate_output_paths(paths)
    raster = open_class_raster(labels)
    opened_reference = open_reference(reference, field, raster)
    if isinstance(opened_reference, VectorReference) and not raster.georeference.transform:
        extent = shapely.total_bounds(opened_reference.features.layer.geometries)[:1:-1]
        if (extent > MAX_ANNOTATION_EXTENT * np.array(raster.shape)).any():
            raise InputError(
                f"{opened_reference.name} reaches x = {extent[1]:,.0f} and y = {extent[0]:,.0f}, but {raster.name} has "
                f"{raster.shape[1]:,} x {raster.shape[0]:,} pixels; assess labels of the full resolution."
            )
    pixel_areas = PixelAreas.from_raster(raster)
    input_files = (*raster.files, *opened_reference.files)
    with (
        open_context(execution) as context,
        write_atomically(list(targets.values()), overwrite, input_files) as outputs,
    ):
        context.session.check_readable(list_source_paths(labels))
        compute_classes = partial(extract_classes, raster.name, raster.bands[0].nodata)
        tabulation = cross_tabulate(raster, None, compute_classes, opened_reference, pixel_areas, context)
        assessment = Assessment.from_tabulation(
            tabulation, raster.name, read_class_names(labels), opened_reference, pixel_areas
        )
        for note in assessment.notes:
            logger.warning(note)
        for name, output in zip(targets, outputs, strict=True):
            if name == "table":
                assessment.write_csv(output.path)
            else:
                output.path.write_text(render_assessment(assessment), "utf-8", "backslashreplace")
    return assessment


def _tabulate_clusters(
    request: Request, reference: Any, field: str | None, context: RunContext
) -> tuple[CrossTabulation, Reference | None]:
    """Compare the unfiltered labels, since a legend applies before the other filters."""
    assert request.model and request.k
    options = replace(request.effective_options, filters=FilterOptions())
    raster = open_request_input(request, context)
    for note in check_scene(request.model, request.k, raster, options):
        logger.warning(note)
    opened_reference = None
    if reference is not None:
        opened_reference = open_reference(
            reference, field, raster, VectorFrame(request.image, raster, options).full_shape
        )
    labels = predict_labels(request.model, request.k, raster, options.filters, context)
    compute_classes = partial(_compute_classes, labels.compute_chunk)
    unit_areas = PixelAreas("m2", 1.0)
    return cross_tabulate(raster, labels.halo, compute_classes, opened_reference, unit_areas, context), opened_reference


def _compute_classes(compute_labels: ChunkFunction[NDArray[Any]], chunk: Chunk) -> ClassPlane:
    labels = compute_labels(chunk)
    return labels, labels > 0


def _name_by_majority(columns: Columns, tabulation: CrossTabulation, reference: Reference) -> Columns:
    """Return the columns that the reference decides. A tie goes to the reference's first class in sorted order."""
    spellings: dict[str, str] = {}
    votes: list[Counter[str]] = [Counter() for _ in columns["class"]]
    for (label, value), count in sorted(tabulation.sample_counts.items()):
        name = reference.class_names.get(value, str(value))
        votes[label - 1][spellings.setdefault(normalize_class_name(name), name)] += count
    names = [max(vote, key=vote.__getitem__, default=name) for vote, name in zip(votes, columns["name"], strict=True)]
    if unnamed := [name for name, vote in zip(names, votes, strict=True) if not vote]:
        logger.warning(f"{reference.name} has no sample in {', '.join(unnamed)}; name these in the legend yourself.")
    if unused := sorted(set(spellings.values()) - set(names)):
        logger.warning(f"No class has a majority of {', '.join(unused)}; a larger K may separate them.")
    # The classes of one name get the colour of the largest among them.
    colours = {
        name: colour for _, name, colour in sorted(zip(columns["pixels"], names, columns["colour"], strict=True))
    }
    return {
        "name": names,
        "colour": [colours[name] for name in names],
        "reference_samples": [vote.total() for vote in votes],
        "majority_share": [
            round(vote[name] / vote.total(), 4) if vote else np.nan for name, vote in zip(names, votes, strict=True)
        ],
    }
