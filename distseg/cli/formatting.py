"""Results as terminal text."""

import math
import re
from typing import Any

import distseg

BAR_WIDTH = 24  # characters
DEFAULT_BAND_PROPERTIES = {"nodata": None, "scale": 1, "offset": 0}


def format_sweep_table(model: distseg.Model) -> str:
    index = model.score_name
    all_scores = {k: clustering.scores[index] for k, clustering in model.sweep.items()}
    scores = {k: score for k, score in all_scores.items() if not math.isnan(score)}
    max_score = max(filter(math.isfinite, scores.values()), default=0) or 1
    heading = "validity" if index == "ray-turi" else f"{index}{' (estimate)' * model.estimated}"
    width = max(10, len(heading))
    lines = [f"   K {heading:>{width}}  iterations"] if scores else []
    for k, score in scores.items():
        bar = "#" * math.ceil(BAR_WIDTH * min(1, score / max_score))
        marker = "  <- chosen" if k == model.k else ""
        lines.append(f"{k:4} {score:{width}.4g} {model.sweep[k].iterations:11}  {bar}{marker}".rstrip())
    fitted_count = int(model.counts.sum())
    extent = "all" if fitted_count == model.pixels else f"{'a sample of ' * bool(model.sample)}{fitted_count:,} of the"
    lines += [f"K = {model.k} ({model.rule}): {model.reason}.", f"Fitted on {extent} {model.pixels:,} valid pixels."]
    if iteration_count := model.get_clustering().refinement_iterations:
        lines.append(f"Refined into Gaussian classes in {iteration_count} iteration{'s' * (iteration_count > 1)}.")
    return "\n".join(lines)


def format_description(description: dict[str, Any]) -> str:
    """Format the result of `distseg.info`."""
    rows = [("size", f"{description['width']:,} x {description['height']:,} pixels")]
    rows += _format_stack_axes(description)
    if product := description["product"]:
        rows.append(("product", product["description"]))
        rows += [("acquired", product["acquired"])] if product["acquired"] else []
    rows += [(f"band {band['number']}", _format_band(band)) for band in description["bands"]]
    if description["masked"]:
        rows.append(("mask", "yes"))
    if description["levels"] > 1:
        rows.append(("levels", f"0 to {description['levels'] - 1}"))
    if description["crs"]:
        crs_name = re.search(r'"([^"]*)"', description["crs"])
        rows.append(("crs", crs_name[1] if crs_name else description["crs"]))
    if description["transform"]:
        rows.append(("transform", ", ".join(f"{term:.12g}" for term in description["transform"])))
    if description["gcps"]:
        rows.append(("gcps", str(description["gcps"])))
    if description["rpcs"]:
        rows.append(("rpcs", "yes"))
    if description["microns"]:
        rows.append(("pixel", " x ".join(f"{size:.4g}" for size in reversed(description["microns"])) + " microns"))
    rows += _format_plan(description["plan"])
    return "\n".join([description["name"], *(f"  {key:<10} {value}" for key, value in rows), *description["notes"]])


def format_assessment(assessment: distseg.Assessment) -> str:
    measures = "\n".join(f"{name}: {text}" for name, text in assessment.format_measures().items())
    tables = filter(None, (assessment.format_rows(), assessment.format_estimate_rows()))
    return "\n\n".join([*map(_align_columns, tables), measures])


def _align_columns(rows: list[list[str]]) -> str:
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (
        "  ".join([first.ljust(first_width), *map(str.rjust, cells, widths, strict=True)]) for first, *cells in rows
    )
    return "\n".join(map(str.rstrip, lines))


def _format_stack_axes(description: dict[str, Any]) -> list[tuple[str, str]]:
    lengths = dict(zip(description["axes"], description["shape"], strict=True))
    rows = []
    if "z" in lengths:
        spacing = f", {description['z_microns']:.4g} microns apart" if description["z_microns"] else ""
        rows.append(("z", f"{lengths['z']:,} slices{spacing}"))
    if times := description["times"]:
        rows.append(("t", f"{len(times):,} dates, from {times[0]} to {times[-1]}"))
    elif "t" in lengths:
        interval = f", {description['frame_seconds']:.4g} s apart" if description["frame_seconds"] else ""
        rows.append(("t", f"{lengths['t']:,} frames{interval}"))
    return rows


def _format_band(band: dict[str, Any]) -> str:
    names = band["name"], band["common_name"], band["expression"]
    properties = (f"{key} {band[key]}" for key, default in DEFAULT_BAND_PROPERTIES.items() if band[key] != default)
    return ", ".join([*dict.fromkeys(filter(None, names)), band["dtype"], *properties])


def _format_plan(plan: dict[str, Any]) -> list[tuple[str, str]]:
    threads = f"{plan['threads']} {'cluster ' * plan['cluster']}threads"
    chunk_shape = " x ".join(map(str, reversed(plan["chunk_shape"])))
    points = "counted colours" if plan["counted"] else "one for each pixel"
    return [
        ("runs on", f"{threads}, within {plan['memory_limit'] / 1e9:.1f} GB"),
        ("chunks", f"{plan['chunks']:,} of {chunk_shape}, in {plan['tasks']:,} tasks"),
        ("points", f"{points}, kept {'on disk' if plan['spilled'] else 'in memory'}"),
    ]
