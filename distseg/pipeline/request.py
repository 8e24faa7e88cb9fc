"""A validated request for one run of the pipeline."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distseg.core.bands import split_band_list
from distseg.core.errors import format_flag
from distseg.core.options import APPLY_GROUPS, FIT_GROUPS, SEGMENT_GROUPS, OptionGroups, Options
from distseg.core.paths import OutputPath, PathLike, list_source_paths, redact_url
from distseg.io.atomic import OutputTracker
from distseg.io.writers.registry import get_model_path, replace_suffix, validate_raster_path
from distseg.models.fitted_model import FittedModel
from distseg.models.serialization import load_model
from distseg.pipeline.outputs import Targets, validate_output_paths


@dataclass(frozen=True)
class Request:
    image: Any
    options: Options
    targets: Targets
    overwrite: bool = False
    model: FittedModel | None = None  # With a model, nothing is fitted.
    model_path: PathLike | None = None  # The file that `model` was read from.
    k: int | None = None  # The K of `model` to label with, if not the chosen one.
    finished_fit: FittedModel | None = None  # The model that an earlier run fitted on this image with these options.
    tracker: OutputTracker | None = None
    identifiers: Mapping[str, str] = field(default_factory=dict)  # The leading columns of the table, such as `well`.

    @property
    def main_target(self) -> OutputPath | None:
        """The output that the user waits for. It is published last, and its workspace holds the checkpoint."""
        return next(iter(self.targets.values()), None)

    @property
    def effective_options(self) -> Options:
        """The options, with those that the model stores as defaults."""
        return self.options.fill_defaults(self.model.stored_options) if self.model else self.options

    def format_apply_command(self, k: int, filters: Mapping[str, Any]) -> str:
        """Return the command that labels the image with `k` and `filters`, or a Python call if a source is no file."""
        groups = (self.options.input, self.options.matching)
        values = {name: value for group in groups for name, value in group.get_non_default_values().items()}
        values.pop("expression", None)  # The model holds the formulas.
        values |= filters
        if "bands" in values:
            values["bands"] = ",".join(split_band_list(values["bands"]))
        if "select" in values:
            values["select"] = ",".join(f"{axis}={index}" for axis, index in self.options.input.axis_indices.items())
        texts = {name: _convert_to_text(value) for name, value in values.items()}
        model_path = self.model_path or self.targets.get("model")
        input_paths = list_source_paths(self.image)
        if not (model_path and input_paths) or None in texts.values():
            arguments = (f"{name}={name if value is None else repr(value)}" for name, value in texts.items())
            return f"model.predict({', '.join(['image', f'k={k}', *arguments])})"
        flags = [format_flag(name) + ("" if value is True else f"={value}") for name, value in texts.items()]
        output = replace_suffix(self.targets.get("labels", Path("labels.tif")), f"_k{k}{{}}")
        sources = map(_format_path_argument, [model_path, *input_paths])
        return shlex.join(["distseg", "apply", *sources, "-k", str(k), "-o", _format_path_argument(output), *flags])


def create_segment_request(
    image: Any, output: PathLike | None, overwrite: bool, keywords: Mapping[str, Any]
) -> Request:
    options = Options.from_keywords(keywords, SEGMENT_GROUPS)
    model_path = None if output is None else get_model_path(validate_raster_path(output))
    paths = {"labels": output, "model": model_path, **vars(options.outputs)}
    return Request(image, options, validate_output_paths(paths), overwrite)


def create_fit_request(image: Any, output: PathLike | None, overwrite: bool, keywords: Mapping[str, Any]) -> Request:
    return Request(
        image, Options.from_keywords(keywords, FIT_GROUPS), validate_output_paths({"model": output}), overwrite
    )


def create_apply_request(
    model: FittedModel | PathLike,
    image: Any,
    output: PathLike | None,
    k: int | None,
    overwrite: bool,
    keywords: Mapping[str, Any],
    groups: OptionGroups = APPLY_GROUPS,
) -> Request:
    options = Options.from_keywords(keywords, groups)
    targets = validate_output_paths({"labels": output, **vars(options.outputs)})
    model, model_path = (model, None) if isinstance(model, FittedModel) else (load_model(model), model)
    return Request(image, options, targets, overwrite, model, model_path, model.get_clustering(k).k)


def _convert_to_text(value: Any) -> str | float | None:
    """Return an option's value as a command line can hold it, or None for an object such as an array."""
    if isinstance(value, int | float):
        return value
    paths = list_source_paths(value)
    return redact_url(paths[0]) if len(paths) == 1 else None


def _format_path_argument(path: PathLike | OutputPath) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
    return f"./{text}" if text.startswith("-") else redact_url(text)
