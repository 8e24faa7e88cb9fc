"""What a model remembers of its fit, and the checks of a scene that it is applied to."""

from dataclasses import replace
from functools import partial

import numpy as np

from distseg.core.bands import split_band_list
from distseg.core.fingerprints import compute_fingerprint
from distseg.core.options import Options
from distseg.core.raster import Raster
from distseg.io.readers.nodata import SentinelAccumulator, add_nodata
from distseg.io.readers.source import open_source
from distseg.models.band_matching import match_bands, validate_band_count
from distseg.models.band_order import validate_band_order
from distseg.models.fitted_model import FittedModel
from distseg.models.units import validate_units
from distseg.pipeline.inputs import Planner, open_input
from distseg.pipeline.prediction import Prediction
from distseg.pipeline.request import Request
from distseg.postprocessing.drift import detect_drift
from distseg.scan.context import RunContext
from distseg.scan.probes import probe_pixels, probe_valid_values


def store_options(model: FittedModel, raster: Raster, options: Options) -> FittedModel:
    """Return `model` with what `apply` needs to reproduce the labels of its fit on `raster`."""
    return replace(
        model,
        stored_options=options.get_stored_values(),
        scene_fingerprint=None if options.input.nodata is None else _compute_scene_fingerprint(raster),
        had_mask=options.input.mask is not None,
    )


def open_model_input(model: FittedModel, request: Request, context: RunContext, planners: list[Planner]) -> Raster:
    """Open the request's image with the model's bands and, unless the request has its own, its nodata value.

    The stored value replaces what the fitted scene declares, as it did in the fit. It only adds to what any other
    scene declares, because the user has not contradicted that declaration.
    """
    options = replace(request.effective_options.input, nodata=request.options.input.nodata)
    if options.bands is not None and not options.expression:
        listed_names = set(map(str.casefold, split_band_list(options.bands)))
        derived_bands = (
            band for band in model.bands if band.expression and band.display_name.casefold() in listed_names
        )
        options = replace(options, expression=[f"{band.name}={band.expression}" for band in derived_bands])
    select_bands = partial(match_bands, model)
    nodata = model.stored_options.get("nodata") if options.nodata is None else None
    if nodata is None:
        return open_input(request.image, options, context, planners, select_bands)
    scene = open_source(request.image, options, context.plan_pass, select_bands)
    has_declaration = any(band.declares_nodata for band in scene.bands)
    if (nodata == "none" and not has_declaration) or _compute_scene_fingerprint(scene) == model.scene_fingerprint:
        return open_input(request.image, replace(options, nodata=nodata), context, planners, select_bands)
    return open_input(scene if nodata == "none" else add_nodata(scene, nodata), options, context, planners)


def request_fill_notes(prediction: Prediction) -> None:
    """Let the labelling pass look for undeclared fill, which a fit would have reported."""
    if not prediction.is_fitted and prediction.raster.sentinel_values:
        prediction.request_statistics([_create_sentinel_accumulator])


def get_fill_notes(prediction: Prediction) -> tuple[str, ...]:
    has_result = prediction.has_statistic(_create_sentinel_accumulator)
    return prediction.get_statistic(_create_sentinel_accumulator) if has_result else ()


def check_scene(model: FittedModel, k: int, raster: Raster, options: Options) -> list[str]:
    """Raise `InputError` if `raster` contradicts the model's units or band order, or else return notes."""
    validate_band_count(model, raster)
    notes = []
    if model.had_mask and options.input.mask is None:
        notes.append("The model was fitted with a mask, which it does not store; pass --mask to exclude those pixels.")
    if k != model.k and model.get_clustering().refinement_iterations:
        notes.append(
            f"Only K = {model.k} of the model is refined; a fit with -k {k} gives Gaussian classes for K = {k}."
        )
    checks_units = not options.matching.ignore_units
    if raster.reader.capabilities.is_lazy and not checks_units:
        return notes
    values = probe_valid_values(raster)
    if checks_units:
        validate_units(model, raster, values)
        if options.input.bands is None:
            validate_band_order(model, raster, values)
        if not len(values):
            notes.append(f"No probed pixel of {raster.name} is valid, so its units and band order are unchecked.")
    return notes + detect_drift(model, k, raster.name, values)


def _create_sentinel_accumulator(prediction: Prediction, context: RunContext) -> SentinelAccumulator:
    return SentinelAccumulator.from_raster(prediction.raster)


def _compute_scene_fingerprint(raster: Raster) -> str:
    """Identify a scene by its shape and some stored values, whatever its path, format and valid pixels."""
    return compute_fingerprint(raster.shape, np.nan_to_num(probe_pixels(raster).values.astype(np.float64)))
