"""Renders the report and the notebook summaries. Jinja escapes every name, and the page's policy forbids requests."""

import itertools
import json
from collections.abc import Collection
from functools import cache
from typing import Any

import jinja2

from distseg.core.errors import format_flag
from distseg.core.paths import get_file_name
from distseg.core.version import VERSION
from distseg.core.windows import ceil_divide
from distseg.method.k_selection import MARRIOTT, compute_marriott_scores, rank_candidates
from distseg.method.validity_indices import SMALLER_IS_BETTER
from distseg.models.fitted_model import FittedModel
from distseg.report import charts
from distseg.report.data import ReportData
from distseg.report.images import PreviewRenderer
from distseg.report.label_encoding import encode_label_images
from distseg.report.lineage import find_splits
from distseg.report.script_data import describe_view
from distseg.report.views import ClusteringView, build_views

MAX_PICTURE_BYTES = 6e6
MAX_TEXT_BYTES = 3e6
MAX_SUMMARY_IMAGE_SIDE = 512
MAX_TABLE_BANDS = 8  # With more bands, the table omits their means.
RUNNER_UP_COUNT = 3


def render_report(data: ReportData) -> str:
    renderer = PreviewRenderer(data, data.preview) if data.preview else None
    ks = _select_displayed_ks(data)
    views = build_views(data, ks, renderer)
    images, labels = _encode_pictures(renderer, views.values()) if renderer else ([], None)
    view = views.get("filtered") or views[str(data.k)]
    script_data: dict[str, Any] = {"views": [describe_view(data, view) for view in views.values()], "labels": labels}
    if renderer and renderer.plane_labels:
        script_data["planes"] = {"labels": renderer.plane_labels, "images": images}
    return _render_template(
        "report",
        data.model,
        data=data,
        ks=ks,
        views=views,
        view=view,
        renderer=renderer,
        image=images[renderer.initial_plane_index] if renderer else "",
        script_data=script_data,
    )


def render_model_summary(model: FittedModel, k: int) -> str:
    return _render_template("summary", model, view=ClusteringView.from_model(model, k), image="")


def render_result_summary(data: ReportData) -> str:
    pictures = {"image": ""}
    if data.preview:
        renderer = PreviewRenderer(data, data.preview)
        decimation = ceil_divide(max(data.preview.shape[-2:]), MAX_SUMMARY_IMAGE_SIDE)
        planes = {"image": renderer.render_images(decimation), "labels": renderer.render_written_labels(decimation)}
        pictures = {name: images[renderer.initial_plane_index] for name, images in planes.items()}
    return _render_template("summary", data.model, view=ClusteringView.from_written_labels(data), **pictures)


def _encode_pictures(renderer: PreviewRenderer, views: Collection[ClusteringView]) -> tuple[list[str], dict[str, Any]]:
    """Return each plane's image, and the labels of all `views`, as large as fits in `MAX_PICTURE_BYTES`."""
    for decimation in itertools.count(1):
        images = renderer.render_images(decimation)
        labels = encode_label_images(
            [renderer.expand_to_image(view.labels, decimation) for view in views if view.labels is not None]
        )
        if sum(map(len, images)) + len(json.dumps(labels)) <= MAX_PICTURE_BYTES:
            break
    return images, labels | {"stride": renderer.preview.stride * decimation}


def _select_displayed_ks(data: ReportData) -> list[int]:
    """Return every K, or those nearest to the written one if the tables of a long sweep would not fit."""
    band_count = len(data.model.bands)
    class_bytes = (
        1300 + 12 * min(band_count, charts.MAX_DRAWN_BANDS) + 60 * band_count * (band_count <= MAX_TABLE_BANDS)
    )
    ks = sorted(data.model.sweep, key=lambda k: abs(k - data.k))
    total_bytes = itertools.accumulate(k * class_bytes + 4000 + 2 * len(data.format_command(k)) for k in ks)
    return sorted(k for k, total in zip(ks, total_bytes, strict=True) if total <= MAX_TEXT_BYTES or k == data.k)


def _render_template(name: str, model: FittedModel, **values: Any) -> str:
    index = model.rule if model.rule in ("elbow", MARRIOTT) else model.score_name
    if index == MARRIOTT:
        scores = compute_marriott_scores(model.sweep)
    else:
        scores = {k: clustering.scores[index] for k, clustering in model.sweep.items()}
    is_given = model.rule == "fixed"
    candidates = [] if is_given else rank_candidates(model.sweep, index, model.rule, model.settings.k_min)
    values |= {
        "scores": scores,
        "curve": charts.build_score_chart(scores),
        "index": ("validity" if index == "ray-turi" else f"{index} score") + " (estimated)" * model.estimated,
        "better": "smaller" if index in (*SMALLER_IS_BETTER, MARRIOTT) else "larger",
        "index_key": index,
        "excluded_ks": [] if is_given else [k for k in scores if k not in candidates and k != model.k],
        "candidate_range": sorted({min(candidates), max(candidates)}) if candidates else [],
        "runners_up": [k for k in candidates if k != model.k][:RUNNER_UP_COUNT],
    }
    return _create_environment().get_template(f"{name}.html").render(model=model, **values)


@cache
def _create_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("distseg.report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "format_number": charts.format_number,
        "format_integer": "{:,}".format,
        "get_file_name": get_file_name,
        "find_splits": find_splits,
        "format_flag": format_flag,
    }
    environment.globals |= {"charts": charts, "version": VERSION, "max_table_bands": MAX_TABLE_BANDS}
    return environment
