"""The main path from a source to its outputs."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from distseg.core.paths import PathLike, get_output_directory
from distseg.core.raster import Raster
from distseg.features.pipeline import FeaturePipeline
from distseg.pipeline.application import (
    check_scene,
    get_fill_notes,
    open_model_input,
    request_fill_notes,
    store_options,
)
from distseg.pipeline.checkpoint import CheckpointStore
from distseg.pipeline.fitting import fit_model
from distseg.pipeline.inputs import Planner, adapt_to_band_count, balance_derived_bands, open_input
from distseg.pipeline.outputs import reserve_outputs, write_outputs
from distseg.pipeline.prediction import Prediction, plan_prediction, predict_labels
from distseg.pipeline.preparation import plan_raster_fit, prepare_points
from distseg.pipeline.request import Request
from distseg.pipeline.vector_frame import VectorFrame
from distseg.postprocessing.filters import create_label_filters
from distseg.scan.context import RunContext, open_context


def execute_request(request: Request) -> Prediction:
    """Run the pipeline on the threads or the cluster that the request's options select."""
    with open_context(request.options.execution, request.main_target) as context:
        return run_pipeline(request, context)


def run_pipeline(request: Request, context: RunContext) -> Prediction:
    """Read, compute features, fit, choose K, label and write. A request with a model skips the fit."""
    options = request.effective_options
    raster = open_request_input(request, context)
    options = options if request.model else adapt_to_band_count(raster, balance_derived_bands(raster, options))
    notes = check_scene(request.model, request.k or request.model.k, raster, options) if request.model else []
    frame = VectorFrame(request.image, raster, options)
    inputs = replace(raster, files=raster.files + _validate_map_options(request, frame))
    with reserve_outputs(request.targets, inputs, request.overwrite, context, request.tracker) as outputs:
        checkpoint = CheckpointStore.from_run(request.main_target, request.image, raster, options)
        model = request.model or request.finished_fit or checkpoint.load_model()
        if model is None:
            with checkpoint.guard_fit(), prepare_points(raster, options, context, checkpoint) as points:
                model = fit_model(points, options, checkpoint)
            checkpoint.save_model(model)
        if request.model is None:
            model = store_options(model, raster, options)
            notes += model.notes[len(raster.notes) :]
        k = request.k or model.k
        labels = predict_labels(model, k, raster, options.filters, context)
        labels = checkpoint.make_resumable(labels, model, k, options.filters)
        is_fitted = request.model is None
        prediction = Prediction(
            model, k, raster, labels, options, is_fitted, request.format_apply_command, frame, request.identifiers
        )
        prediction.add_notes(notes)
        request_fill_notes(prediction)
        write_outputs(outputs, prediction, context)
        prediction.add_notes(get_fill_notes(prediction))
    prediction.notes += checkpoint.notes
    return prediction


def open_request_input(request: Request, context: RunContext) -> Raster:
    """Open the request's image, and validate the memory plans of the passes that the request needs."""
    options = request.effective_options
    model = request.model

    def plan_labelling(raster: Raster) -> object:
        pipeline = model.feature_pipeline if model else FeaturePipeline.from_options(options.features, raster)
        return plan_prediction(raster, pipeline.radius, options.filters, context)

    if model:
        return open_model_input(model, request, context, [plan_labelling])
    planners: list[Planner] = [lambda raster: plan_raster_fit(raster, options, context)]
    if request.targets.keys() - {"model"}:
        planners.append(plan_labelling)
    cache_directory = None if context.session.resources.is_distributed else _select_cache_directory(request)
    return open_input(request.image, options.input, context, planners, cache_directory=cache_directory)


def _validate_map_options(request: Request, frame: VectorFrame) -> tuple[str, ...]:
    """Refuse, before the fit, filters and zones that do not suit the raster. Return the files that they name."""
    options = frame.options
    for label_filter in create_label_filters(options.filters):
        label_filter.compute_halo(frame.raster)
    files = frame.zones.features.layer.files if frame.zones else ()
    if legend := options.filters.legend:
        if k := request.k or options.clustering.k or (request.model and request.model.k):
            legend.validate_class_count(k)
        files += (legend.source,)
    return files


def _select_cache_directory(request: Request) -> PathLike:
    """Return the directory for a slow codec's decoded blocks: that of the run's other temporary data."""
    target = request.main_target
    candidates = request.options.execution.work_dir, get_output_directory(target) if isinstance(target, Path) else None
    return next((path for path in candidates if path and os.access(path, os.W_OK)), None) or tempfile.gettempdir()
