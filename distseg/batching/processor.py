"""Decides which outputs of a scene are current, and writes the others."""

import json
import logging
import os
import time
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from distseg.batching.migration import ReleasedEntry, fingerprint_released_options, infer_output_state
from distseg.batching.provenance import OutputState, Provenance, ProvenanceTracker, amend_record, inspect_output
from distseg.batching.scene_inputs import SceneInputs
from distseg.batching.scenes import Outcome, Scene
from distseg.core.errors import InputError, RunError, format_option, is_disk_full
from distseg.core.fingerprints import compute_fingerprint
from distseg.core.options import Options
from distseg.core.paths import PathLike, redact_message, redact_url
from distseg.io.destinations.local import LocalDestination
from distseg.models.fitted_model import FittedModel
from distseg.models.serialization import load_model, serialize_model
from distseg.pipeline.outputs import OUTPUT_PRODUCTS, validate_output_paths
from distseg.pipeline.request import Request
from distseg.pipeline.segmentation import run_pipeline
from distseg.scan.context import RunContext
lazy from distseg.io.vectors import read_layer

logger = logging.getLogger("distseg")

SCENE_PRODUCTS = tuple(name for name in OUTPUT_PRODUCTS if name != "painted")


class SceneResult(NamedTuple):
    outcome: Outcome
    provenance: Provenance


@dataclass(frozen=True)
class ScenePlan:
    """The work that a scene needs."""

    inputs: SceneInputs
    product_names: set[str]  # The products to write.
    replaceable: list[Provenance] = field(default_factory=list)  # Of the existing outputs that were inspected.
    is_model_current: bool = False  # Whether the scene's own model can be used without a fit.
    notes: tuple[str, ...] = ()

    @property
    def targets(self) -> dict[str, Path]:
        return {name: self.inputs.scene.get_output_path(name) for name in self.product_names}


@dataclass(frozen=True)
class SceneProcessor:
    """What a batch does with each scene."""

    options: Options
    product_names: tuple[str, ...]  # The requested products.
    overwrite: bool
    model: FittedModel | None  # Without a model, each scene gets its own.
    model_path: PathLike | None
    options_fingerprint: str
    released_fingerprint: str | None  # The same options, as release 0.2.0 recorded them.

    @classmethod
    def from_options(
        cls, options: Options, further_products: tuple[str, ...], overwrite: bool, model: FittedModel | PathLike | None
    ) -> Self:
        model_path = None if isinstance(model, FittedModel) else model
        fitted_model = model if isinstance(model, FittedModel | None) else load_model(model)
        content = None
        if fitted_model:
            # The file's content is taken, because a later release may serialise the same model otherwise.
            content = json.loads(Path(model_path).read_bytes() if model_path else serialize_model(fitted_model))
            content["k"] = fitted_model.get_clustering(options.clustering.k).k
        product_names = ("labels", *(() if fitted_model else ("model",)), *further_products)
        fingerprints = fingerprint_options(options, content), fingerprint_released_options(options, fitted_model)
        return cls(options, product_names, overwrite, fitted_model, model_path, *fingerprints)

    def plan_scene(self, scene: Scene, entry: ReleasedEntry | None, context: RunContext) -> ScenePlan | SceneResult:
        """Return the work that remains, or the result of a scene that is current or must not be touched."""
        inputs = SceneInputs(scene, self.options.input, self.model, context)
        try:
            plan = self._compare_outputs(inputs, _inspect_outputs(inputs, entry))
        except Exception as error:
            return self.describe_failure(scene, error)
        for note in plan.notes:
            logger.warning(note)
        if plan.product_names:
            return plan
        return SceneResult(scene.create_outcome("skipped", notes=plan.notes), self._describe_provenance(inputs))

    def execute_plan(self, plan: ScenePlan, context: RunContext) -> SceneResult:
        scene = plan.inputs.scene
        start_time = time.monotonic()
        try:
            provenance = self._describe_provenance(plan.inputs)
            request = replace(self.create_request(plan), tracker=ProvenanceTracker(provenance, plan.replaceable))
            prediction = run_pipeline(request, context)
        except Exception as error:
            return self.describe_failure(scene, error)
        seconds = round(time.monotonic() - start_time, 3)
        notes = (*plan.notes, *prediction.notes)
        return SceneResult(scene.create_outcome("done", k=prediction.k, seconds=seconds, notes=notes), provenance)

    def create_request(self, plan: ScenePlan) -> Request:
        scene = plan.inputs.scene
        targets = validate_output_paths(plan.targets)
        request = Request(scene.source, self.options, targets, self.overwrite, identifiers=scene.identifiers)
        if self.model:
            return replace(request, model=self.model, model_path=self.model_path, k=self.options.clustering.k)
        model_path = scene.get_output_path("model")
        finished_fit = load_model(model_path) if plan.is_model_current else None
        return replace(request, model_path=model_path, finished_fit=finished_fit)

    def describe_failure(self, scene: Scene, error: Exception) -> SceneResult:
        """Return the result of a failed scene. A full disk or a lost cluster would fail all others, and is raised."""
        if isinstance(error, RunError) or is_disk_full(error):
            raise error
        message = str(error)
        if not isinstance(error, InputError):
            message = f"{redact_url(scene.source)} failed with {error!r}."
            for path in (scene.source, *chain(*self.options.input.mask_paths.values())):
                message = redact_message(message, path)
        provenance = Provenance(scene.identity, None, self.options_fingerprint)
        return SceneResult(scene.create_outcome("failed", error=message), provenance)

    def _describe_provenance(self, inputs: SceneInputs) -> Provenance:
        return Provenance(inputs.scene.identity, inputs.fingerprint, self.options_fingerprint)

    def _has_same_options(self, provenance: Provenance) -> bool:
        return provenance.options in (self.options_fingerprint, self.released_fingerprint)

    def _is_current(self, provenance: Provenance, inputs: SceneInputs) -> bool:
        scene = inputs.scene
        # Outputs outlive a scene that was deleted or archived.
        is_deleted = provenance.scene == scene.identity and not (scene.is_virtual or os.path.exists(scene.source))
        return self._has_same_options(provenance) and (is_deleted or (provenance.inputs or "") == inputs.fingerprint)

    def _compare_outputs(self, inputs: SceneInputs, states: dict[str, OutputState | None]) -> ScenePlan:
        """Plan a scene from the states of its existing outputs. Raise `InputError` if one of them is in the way."""
        get_path = inputs.scene.get_output_path
        recorded = {name: state for name, state in states.items() if state}
        current = {
            name
            for name, state in recorded.items()
            if not self.overwrite and self._is_current(state.provenance, inputs)
        }
        modified = {name for name, state in recorded.items() if state.is_modified}
        # A table or a report of an earlier run must not be left to describe other labels.
        maintained = {*self.product_names, *(recorded.keys() - modified - {"model"})}
        pending = maintained - current
        is_model_current = "model" in current - modified
        if pending and not (self.model or is_model_current):
            pending = maintained - (current & modified)  # All that the new fit may replace must agree with it.
        if not self.overwrite:
            for name in self.product_names:
                if name in pending and name in states:
                    self._validate_replacement(name, states[name], inputs)
        notes = [
            f"{get_path(name)} was modified after it was written, and is kept." for name in sorted(current & modified)
        ]
        if pending:
            stale = sorted(recorded.keys() - current - pending)
            notes += [f"{get_path(name)} is kept, but belongs to earlier labels." for name in stale]
            if "labels" in recorded and inputs.locations and not inputs.fingerprint:
                notes.append(f"{redact_url(inputs.scene.source)} has no ETag or Last-Modified, so it is done again.")
        replaceable = [state.provenance for state in recorded.values()]
        return ScenePlan(inputs, pending, replaceable, is_model_current, tuple(notes))

    def _validate_replacement(self, product_name: str, state: OutputState | None, inputs: SceneInputs) -> None:
        scene = inputs.scene
        if not state:
            problem = "exists, and no record shows that a batch wrote it"
        elif product_name == "labels" and not _is_same_scene(state.provenance, inputs):
            problem = f"holds the labels of {state.provenance.scene}"
        elif product_name == "labels" and not self._has_same_options(state.provenance):
            problem = "was made with other options or another model"
        elif state.is_modified:
            problem = "is out of date, but was modified after it was written"
        else:
            return
        raise InputError(
            f"{scene.get_output_path(product_name)} {problem}; "
            f"move it, or pass {format_option('overwrite', True)} to replace it."
        )


def fingerprint_options(options: Options, model_content: object = None) -> str:
    """Hash all that decides the labels, apart from the input's files. A model settles the method and the features."""
    placeholders: dict[str, Any] = dict.fromkeys(options.input.mask_paths, True)
    input_options = replace(options.input, **placeholders)
    method = json.dumps(model_content, sort_keys=True) if model_content else (options.clustering, options.features)
    zones = (
        [] if options.zones.zones is None else [read_layer(options.zones.zones).fingerprint, options.zones.zone_field]
    )
    return compute_fingerprint(method, input_options, options.filters, *zones)


def _is_same_scene(provenance: Provenance, inputs: SceneInputs) -> bool:
    return provenance.scene == inputs.scene.identity or (provenance.inputs or "") == inputs.fingerprint


def _inspect_outputs(inputs: SceneInputs, entry: ReleasedEntry | None) -> dict[str, OutputState | None]:
    """Return the state of each finished output. Records are added for 0.2.0's outputs, and follow a moved scene."""
    scene = inputs.scene
    states = {}
    for name in SCENE_PRODUCTS:
        path = scene.get_output_path(name)
        if not path.exists() or LocalDestination(path).is_unfinished():
            continue
        recorded_state = inspect_output(path)
        state = recorded_state or (infer_output_state(path, entry, inputs) if entry else None)
        is_outdated = state and (not recorded_state or state.provenance.scene != scene.identity)
        if state and is_outdated and _is_same_scene(state.provenance, inputs) and inputs.locations:
            state = state._replace(provenance=msgspec.structs.replace(state.provenance, scene=scene.identity))
            amend_record(path, recorded_state, state)
        states[name] = state
    return states
