"""Runs each small scene as one task, since one at a time they would leave a cluster idle."""

import logging
import os
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import distributed

from distseg.batching.processor import SceneProcessor, SceneResult
from distseg.batching.scenes import Scene
from distseg.core.errors import InputError, is_command_line_spelling, override_spelling
from distseg.core.options import ExecutionOptions
from distseg.core.paths import list_source_paths, make_absolute_path, redact_url
from distseg.pipeline.preparation import plan_raster_fit
from distseg.pipeline.segmentation import open_request_input
from distseg.runtime.planning import OVERHEAD_BYTES, InsufficientMemoryError
from distseg.runtime.session import Session
from distseg.scan.context import RunContext

logger = logging.getLogger("distseg")

MAX_SINGLE_TASK_VALUES = 2**26  # A sweep of this many band values takes one thread about ten seconds.


def dispatch_scenes(
    processor: SceneProcessor,
    scenes: list[Scene],
    session: Session,
    report_result: Callable[[Scene, SceneResult], None],
) -> list[Scene]:
    """Process the scenes on the cluster's workers, and return those that are too large for one thread."""
    connection = session.connection
    assert connection
    resources = session.resources
    memory_bytes = OVERHEAD_BYTES + (resources.memory_bytes - OVERHEAD_BYTES) // resources.thread_count
    task = partial(process_scene_on_worker, _prepare_for_workers(processor), memory_bytes, is_command_line_spelling())
    absolute_scenes = [scene.make_absolute() for scene in scenes]
    futures = connection.call_client(connection.client.map, task, absolute_scenes, pure=False, key="distseg-scene")
    pending_scenes = dict(zip(futures, scenes, strict=True))
    finished_futures = deque[Any]()
    large_scenes = set()

    def collect_results() -> None:
        while finished_futures:
            future = finished_futures.popleft()
            if (scene := pending_scenes.pop(future, None)) is None:
                continue
            if future.status == "error" and isinstance(future.exception(), distributed.KilledWorker):
                error = InputError(f"{redact_url(scene.source)} killed each worker that processed it.")
                report_result(scene, processor.describe_failure(scene, error))
            elif result := connection.gather(future):
                for note in result.outcome.notes:
                    logger.warning(note)
                outcome = result.outcome._replace(scene=redact_url(scene.source), output=str(scene.labels_path))
                report_result(scene, result._replace(outcome=outcome))
            else:
                large_scenes.add(scene)

    try:
        for future in futures:
            future.add_done_callback(finished_futures.append)
        connection.wait(partial(distributed.wait, futures), collect_results)
        finished_futures.extend(pending_scenes)
        collect_results()
    finally:
        connection.cancel_futures(futures)
    return [scene for scene in scenes if scene in large_scenes]


def process_scene_on_worker(
    processor: SceneProcessor, memory_bytes: int, is_command_line: bool, scene: Scene
) -> SceneResult | None:
    """Process a scene in one thread. Return None if it is too large for that."""
    execution = ExecutionOptions(workers=1, memory_limit=memory_bytes)
    context = RunContext(Session(execution), execution)
    with override_spelling(is_command_line):
        # The client has already given the outputs of release 0.2.0 their records.
        plan = processor.plan_scene(scene, None, context)
        if isinstance(plan, SceneResult):
            # A scene that has become current was finished by a worker that was lost before it could report.
            status = "done" if plan.outcome.status == "skipped" else plan.outcome.status
            return plan._replace(outcome=plan.outcome._replace(status=status))
        try:
            raster = open_request_input(processor.create_request(plan), context)
            is_spilled = plan_raster_fit(raster, processor.options, context).is_spilled
            if is_spilled or raster.pixel_count * len(raster.bands) > MAX_SINGLE_TASK_VALUES:
                return None
        except InsufficientMemoryError:
            return None
        except Exception as error:
            return processor.describe_failure(scene, error)
        return processor.execute_plan(plan, context)


def _prepare_for_workers(processor: SceneProcessor) -> SceneProcessor:
    options = replace(processor.options, execution=ExecutionOptions(device=processor.options.execution.device))
    mask_paths: dict[str, Any] = {
        name: list(map(make_absolute_path, paths)) for name, paths in options.input.mask_paths.items()
    }
    options = replace(options, input=replace(options.input, **mask_paths))
    if zone_paths := list_source_paths(options.zones.zones):
        options = replace(options, zones=replace(options.zones, zones=os.path.abspath(zone_paths[0])))
    return replace(processor, options=options)
