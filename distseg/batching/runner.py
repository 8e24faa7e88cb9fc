"""Runs a batch: finds its scenes, obtains its model, and processes each scene here or on the workers."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from distseg.batching.migration import find_released_entries
from distseg.batching.processor import ScenePlan, SceneProcessor, SceneResult
from distseg.batching.scene_inputs import SceneInputs
from distseg.batching.scenes import Outcome, Scene, discover_scenes
from distseg.batching.shared_model import SHARED_MODEL_NAME, obtain_shared_model
from distseg.batching.summary_log import SummaryLog
from distseg.core.errors import InputError, format_option
from distseg.core.options import ClusteringOptions, FeatureOptions, Options
from distseg.core.paths import PathLike, is_url, redact_url
from distseg.io.workspace import create_directory
from distseg.models.fitted_model import FittedModel
from distseg.pipeline.devices import validate_device
from distseg.scan.context import open_context
lazy from distseg.batching.dispatch import dispatch_scenes


def run_batch(
    sources: Sequence[PathLike],
    output: PathLike,
    options: Options,
    is_shared: bool,
    applied_model: FittedModel | PathLike | None,
    further_products: tuple[str, ...],
    overwrite: bool,
    on_scene: Callable[[Outcome], None] | None,
) -> list[Outcome]:
    """Implement `distseg.batch`."""
    if is_url(os.fspath(output)):
        raise InputError(f"{redact_url(os.fspath(output))} is a URL, and a batch needs a directory; choose one.")
    directory = Path(output)
    summary = SummaryLog(directory)
    released_entries = find_released_entries(summary.entries)
    sources = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    scenes = discover_scenes(sources, directory, released_entries, options.input)
    _validate_batch(options, scenes, is_shared, applied_model is not None)
    processor = SceneProcessor.from_options(options, further_products, overwrite, applied_model)
    create_directory(directory)
    outcomes: dict[Scene, Outcome] = {}

    def report_result(scene: Scene, result: SceneResult) -> None:
        outcomes[scene] = result.outcome
        summary.append_outcome(*result)
        if on_scene:
            on_scene(result.outcome)

    with open_context(options.execution, summary.path) as context:
        session = context.session
        validate_device(options.execution.device, session)
        session.check_readable([scene.source for scene in scenes])  # Otherwise every scene would fail by itself.
        session.check_shared(directory, f"the directory {directory}")
        if is_shared:
            model_path = directory / SHARED_MODEL_NAME
            obtain_shared_model(scenes, model_path, released_entries.values(), overwrite, options, context)
            processor = SceneProcessor.from_options(options, further_products, overwrite, model_path)

        @cache
        def list_input_files() -> set[str]:
            inputs = (SceneInputs(scene, options.input, processor.model, context) for scene in scenes)
            local_inputs = (item for item in inputs if not is_url(item.scene.source))
            return {os.path.realpath(location) for item in local_inputs for location in item.locations}

        def plan_scene(scene: Scene) -> ScenePlan | None:
            """Return the plan of a scene that needs work, and report any other."""
            plan = processor.plan_scene(scene, released_entries.get(scene.labels_path.name), context)
            if isinstance(plan, SceneResult):
                report_result(scene, plan)
                return None
            for target in filter(Path.exists, plan.targets.values()):
                if os.path.realpath(target) in list_input_files():
                    error = InputError(f"{target} is an input of the batch; choose another directory for the labels.")
                    report_result(scene, processor.describe_failure(scene, error))
                    return None
            return plan

        # Without a cluster, each scene is planned just before it is processed.
        plans: Iterable[ScenePlan] = filter(None, map(plan_scene, scenes))
        if session.connection:
            plans_by_scene = {plan.inputs.scene: plan for plan in plans}
            remaining_scenes = list(plans_by_scene)
            if len(remaining_scenes) > 1:
                remaining_scenes = dispatch_scenes(processor, remaining_scenes, session, report_result)
            plans = map(plans_by_scene.__getitem__, remaining_scenes)
        for plan in plans:
            report_result(plan.inputs.scene, processor.execute_plan(plan, context))
    return [outcomes[scene] for scene in scenes]


def _validate_batch(options: Options, scenes: list[Scene], is_shared: bool, is_applied: bool) -> None:
    shared = format_option("shared", True)
    apply = format_option("apply")
    if not scenes:
        raise InputError("the batch has no scene; name at least one raster.")
    if is_shared and is_applied:
        raise InputError(f"{shared} fits a model and {apply} takes one; give only one of them.")
    has_method = options.clustering != ClusteringOptions(k=options.clustering.k) or options.features != FeatureOptions()
    if is_applied and has_method:
        raise InputError(
            f"with {apply} the model determines the method and the features; "
            f"of their options give only {format_option('k')}."
        )
    if is_shared and options.features.spatial:
        raise InputError(
            f"{format_option('spatial')} ties classes to positions in one scene, and {shared} spans several; "
            "give only one of them."
        )
    if is_shared and any(scene.get_output_path("model").name.casefold() == SHARED_MODEL_NAME for scene in scenes):
        raise InputError(f"a scene is named shared, so {SHARED_MODEL_NAME} would look like its own model; rename it.")
