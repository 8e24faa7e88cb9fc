"""The coordinates of each chart's ticks and marks. The templates draw them as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.bands import get_distinctive_names
from distseg.core.windows import ceil_divide

WIDTH = 440
HEIGHT = 250
LEFT = 54
RIGHT = WIDTH - 22
TOP = 14
BOTTOM = HEIGHT - 30
MIN_FLOW_ROW_HEIGHT = 17
MAX_DRAWN_BANDS = 256
MAX_BAND_TICKS = 7
BAND_AXIS_CHARACTERS = 54
SINGLE_BAND_HALF_WIDTH = 40

type Tick = tuple[float, str]  # A coordinate and its text.


class Chart[Marks](NamedTuple):
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    marks: Marks
    height: float = HEIGHT


class FlowMarks(NamedTuple):
    parent_ys: list[float]
    child_ys: list[float]


def format_number(value: float) -> str:
    if not math.isfinite(value):
        return "\N{EN DASH}" if math.isnan(value) else "∞"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e9 or not value else f"{value:#.4g}"


def build_score_chart(scores: Mapping[int, float]) -> Chart[dict[int, tuple[float, float]]]:
    """Return a chart with an (x, y) mark for each K whose score is finite."""
    finite_scores = {k: score for k, score in scores.items() if math.isfinite(score)}
    xs = _scale_to_x(np.array(list(finite_scores)), min(scores), max(scores))
    ys, y_ticks = _scale_to_y(np.array(list(finite_scores.values())))
    marks = dict(zip(finite_scores, zip(xs, ys, strict=True), strict=True))
    return Chart(_build_k_ticks(min(scores), max(scores)), y_ticks, marks)


def build_spectra_chart(means: NDArray[np.float64], band_names: Sequence[str]) -> Chart[list[str]]:
    """Return a chart with the points of a polyline for each class. A class without pixels has none."""
    last_index = len(band_names) - 1
    drawn_indices = _select_evenly(len(band_names), MAX_DRAWN_BANDS)
    xs = _scale_to_x(drawn_indices, 0, last_index)
    class_ys, y_ticks = _scale_to_y(means[:, drawn_indices])
    if len(xs) == 1:  # A polyline of one point is invisible.
        xs = [xs[0] - SINGLE_BAND_HALF_WIDTH, xs[0] + SINGLE_BAND_HALF_WIDTH]
        class_ys = [ys * 2 for ys in class_ys]
    lines = [" ".join(f"{x:g},{y:g}" for x, y in zip(xs, ys, strict=True) if not math.isnan(y)) for ys in class_ys]

    tick_indices = _select_evenly(len(band_names), MAX_BAND_TICKS)
    max_length = BAND_AXIS_CHARACTERS // len(tick_indices)
    names = get_distinctive_names(band_names) if max(map(len, band_names)) > max_length else band_names
    texts = (
        name if len(name) <= max_length else f"{name[: max_length - 1]}…"
        for name in map(names.__getitem__, tick_indices)
    )
    return Chart(list(zip(_scale_to_x(tick_indices, 0, last_index), texts, strict=True)), y_ticks, lines)


def build_flow_chart(k: int) -> Chart[FlowMarks]:
    """Return a chart with a column of the classes of `k` - 1 and a column of those of `k`."""
    row_height = max(MIN_FLOW_ROW_HEIGHT, (BOTTOM - TOP) // k)
    child_ys = [row_height * (row + 0.5) for row in range(k)]
    marks = FlowMarks([y + row_height / 2 for y in child_ys[:-1]], child_ys)
    return Chart([(LEFT, f"K = {k - 1}"), (WIDTH - LEFT, f"K = {k}")], [], marks, row_height * k + HEIGHT - BOTTOM)


def _select_evenly(count: int, max_count: int) -> NDArray[np.intp]:
    return np.unique(np.linspace(0, count - 1, min(count, max_count)).round().astype(np.intp))


def _scale_to_x(values: NDArray[Any], minimum: float, maximum: float) -> list[float]:
    fractions = (values - minimum) / (maximum - minimum) if maximum > minimum else np.full(len(values), 0.5)
    return [round(LEFT + float(fraction) * (RIGHT - LEFT), 1) for fraction in fractions]


def _scale_to_y(values: NDArray[np.float64]) -> tuple[list[Any], list[Tick]]:
    """Return the y coordinates of `values`, and the ticks of an axis that contains them."""
    finite_values = values[np.isfinite(values)]
    minimum = float(finite_values.min()) if finite_values.size else 0.0
    maximum = float(finite_values.max()) if finite_values.size else 1.0
    step = _choose_tick_step(max(maximum - minimum, 1e-6 * abs(maximum)), 5)
    first_multiple = math.floor(minimum / step)
    ticks = step * np.arange(first_multiple, max(first_multiple + 1, math.ceil(maximum / step)) + 1)

    def compute_coordinates(data: NDArray[Any]) -> list[Any]:
        return list((BOTTOM - (data - ticks[0]) / (ticks[-1] - ticks[0]) * (BOTTOM - TOP)).round(1).tolist())

    tick_texts = (f"{tick:.6g}" for tick in ticks)
    return compute_coordinates(values), list(zip(compute_coordinates(ticks), tick_texts, strict=True))


def _build_k_ticks(first_k: int, last_k: int) -> list[Tick]:
    step = max(1, int(_choose_tick_step(last_k - first_k, 12)))
    ks = np.arange(ceil_divide(first_k, step) * step, last_k + 1, step)
    return list(zip(_scale_to_x(ks, first_k, last_k), map(str, ks), strict=True))


def _choose_tick_step(span: float, max_step_count: int) -> float:
    """Return 1, 2 or 5 times a power of ten."""
    if span <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(span / max_step_count))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if span / (factor * power) <= max_step_count)
