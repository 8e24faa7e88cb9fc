"""One model, fitted on the pixels of all the scenes of a batch."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import mode

from distseg.batching.migration import ReleasedEntry, fingerprint_released_options
from distseg.batching.processor import fingerprint_options
from distseg.batching.provenance import Provenance, ProvenanceTracker, inspect_output
from distseg.batching.scenes import Scene
from distseg.core.bands import normalize_band_name
from distseg.core.errors import InputError, format_option
from distseg.core.options import Options
from distseg.core.raster import Raster
from distseg.features.pipeline import FeaturePipeline
from distseg.io.destinations.local import LocalDestination
from distseg.io.readers.collection import concatenate_scenes, copy_without_handles
from distseg.io.readers.source import BandSelector, open_source
from distseg.models.band_matching import match_bands
from distseg.models.fitted_model import FittedModel, Settings
from distseg.models.serialization import load_model
from distseg.models.units import validate_common_units
from distseg.pipeline.request import Request
from distseg.pipeline.segmentation import run_pipeline
from distseg.scan.band_statistics import measure_raster
from distseg.scan.context import RunContext

logger = logging.getLogger("distseg")

SHARED_MODEL_NAME = "shared.model.json"


def obtain_shared_model(
    scenes: Sequence[Scene],
    path: Path,
    released_entries: Collection[ReleasedEntry],
    overwrite: bool,
    options: Options,
    context: RunContext,
) -> None:
    """Fit the model at `path`, or validate the one that an earlier run fitted."""
    if overwrite or not path.exists() or LocalDestination(path).is_unfinished():
        _fit_shared_model(sorted(scenes, key=lambda scene: scene.labels_path), path, overwrite, options, context)
        return
    model = load_model(path)
    state = inspect_output(path)
    remedy = f"pass {format_option('overwrite', True)} to fit again, or {format_option('apply', str(path))} to keep it"
    if state:
        has_same_options = state.provenance.options == fingerprint_options(options)
    else:
        has_same_options = _has_released_options(model, released_entries, options)
    if not has_same_options:
        raise InputError(f"{path} was made with other options; {remedy}.")
    excluded_names = state.provenance.excluded_scenes if state else ()
    excluded_scenes = [scene for scene in scenes if scene.labels_path.name in excluded_names]
    rasters = _map_scenes(partial(_open_scene, options, context, partial(match_bands, model)), excluded_scenes)
    for raster in _select_readable(rasters, context).values():
        if len(raster.bands) == len(model.bands):
            raise InputError(
                f"{path} was fitted without {raster.name}, which was unreadable and no longer is; {remedy}."
            )
    logger.warning(
        f"Using {path}, so that the classes keep their meaning; {format_option('overwrite', True)} fits it again."
    )


def _has_released_options(model: FittedModel, entries: Collection[ReleasedEntry], options: Options) -> bool:
    """Compare a model that has no record, because release 0.2.0 wrote it, by its settings and the summary's lines."""
    settings = Settings.from_options(options.clustering, options.features)._replace(outliers=model.settings.outliers)
    if model.settings != settings or options.clustering.k not in (None, *model.sweep):
        return False
    return not entries or fingerprint_released_options(options, model) in {entry.options for entry in entries}


def _fit_shared_model(
    scenes: Sequence[Scene], path: Path, overwrite: bool, options: Options, context: RunContext
) -> None:
    """Fit on the readable scenes. The others report their errors when they are labelled."""

    def fit_rasters(rasters: dict[Scene, Raster]) -> None:
        radius = FeaturePipeline.from_options(options.features, template).radius + options.pairs_neighbours
        collection = concatenate_scenes(list(rasters.values()), template, radius)
        excluded_names = tuple(scene.labels_path.name for scene in scenes if scene not in rasters)
        tracker = ProvenanceTracker(Provenance("", None, fingerprint_options(options), excluded_names))
        run_pipeline(Request(collection, options, {"model": path}, overwrite, tracker=tracker), context)
        if excluded_names:
            logger.warning(f"The shared model was fitted on {len(rasters)} of the {len(scenes)} scenes.")

    open_scene = partial(_open_scene, options, context)
    # If no scene opens, the first one raises its error.
    rasters = _map_scenes(partial(open_scene, None), scenes) or {scenes[0]: open_scene(None, scenes[0])}
    signature = mode(map(_get_band_signature, rasters.values()))
    template = next(raster for raster in rasters.values() if _get_band_signature(raster) == signature)
    if any(_get_band_signature(raster) != signature for raster in rasters.values()):
        rasters = _map_scenes(partial(open_scene, partial(match_bands, template)), scenes)
        rasters = {scene: raster for scene, raster in rasters.items() if len(raster.bands) == len(template.bands)}
    if not options.matching.ignore_units:
        validate_common_units(list(rasters.values()))
    try:
        fit_rasters(rasters)
    except InputError:
        readable_rasters = _select_readable(rasters, context)
        if len(readable_rasters) in (0, len(rasters)):
            raise
        fit_rasters(readable_rasters)


def _open_scene(options: Options, context: RunContext, select_bands: BandSelector | None, scene: Scene) -> Raster:
    return copy_without_handles(open_source(scene.source, options.input, context.plan_pass, select_bands))


def _select_readable(rasters: dict[Scene, Raster], context: RunContext) -> dict[Scene, Raster]:
    """Return the rasters whose pixels all decode."""
    statistics = _map_scenes(lambda scene: measure_raster(copy_without_handles(rasters[scene]), context), list(rasters))
    return {scene: rasters[scene] for scene in statistics}


def _map_scenes[T](function: Callable[[Scene], T], scenes: Sequence[Scene]) -> dict[Scene, T]:
    """Return the result for each scene that raises no `InputError`."""
    results = {}
    for scene in scenes:
        with suppress(InputError):
            results[scene] = function(scene)
    return results


def _get_band_signature(raster: Raster) -> tuple[object, ...]:
    bands = ((band.name and normalize_band_name(band.name), band.colour) for band in raster.bands)
    return raster.source_band_count, *bands
