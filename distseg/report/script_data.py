"""The JSON that the page's script needs of each view."""

from typing import Any

import numpy as np

from distseg.core.colours import format_hex_colour
from distseg.report.data import ReportData
from distseg.report.views import ClusteringView

NEAREST_CLASS_COUNT = 3
LEGEND_FILE_NAME = "legend.csv"


def describe_view(data: ReportData, view: ClusteringView) -> dict[str, Any]:
    """Return the arrays in label order. A colour in `legendColours` overrides that of every palette."""
    class_count = len(view.table.colours)
    names = view.table.names or tuple(f"class {label}" for label in range(1, class_count + 1))
    legend_colours: list[str | None] = [None] * class_count
    filters = data.applied_filters if view.is_filtered else {}
    if view.k == data.k and not view.is_filtered and (legend := data.filters.legend):
        names = legend.names
        legend_colours = [
            data.table.colours[label - 1] if label else colour and format_hex_colour(colour)
            for label, colour in zip(legend.label_values, legend.colours, strict=True)
        ]
        filters = {"legend": data.applied_filters["legend"]}
    area_symbol, areas = view.areas or (None, None)
    return {
        "key": view.key,
        "k": view.k,
        "names": names,
        "legendColours": legend_colours,
        "palettes": list(view.palettes.items()),
        "pixelCounts": view.table.pixel_counts.tolist(),
        "areas": None if areas is None else np.nan_to_num(areas).tolist(),
        "areaSymbol": area_symbol,
        "areaQuantity": view.area_quantity,
        "nearest": _find_nearest_classes(data, view),
        "command": data.format_command(view.k, **filters),
        "editedCommand": data.format_command(view.k, legend=LEGEND_FILE_NAME),
    }


def _find_nearest_classes(data: ReportData, view: ClusteringView) -> list[list[tuple[int, float]]]:
    """Return the labels of each class's nearest classes, with the distances between the centres among the features."""
    clustering = data.model.get_clustering(view.k)
    centres = clustering.feature_centres
    if view.table.names:
        is_member = np.equal.outer(range(1, len(view.table.names) + 1), data.filters.legend.label_values)
        weights = is_member * clustering.counts.clip(1)
        centres = weights @ centres / weights.sum(axis=1, keepdims=True)
    nearest_classes = []
    for index, centre in enumerate(centres):
        distances = np.linalg.norm(centres - centre, ord=1 if clustering.units.absolute else 2, axis=1)
        others = [other for other in distances.argsort(kind="stable").tolist() if other != index]
        nearest_classes.append(
            [(other + 1, float(f"{distances[other]:.4g}")) for other in others[:NEAREST_CLASS_COUNT]]
        )
    return nearest_classes
