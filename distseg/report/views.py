"""The content of a page for one K."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from distseg.models.fitted_model import FittedModel
from distseg.postprocessing.class_table import ClassTable
from distseg.postprocessing.pixel_area import get_quantity_name
from distseg.report.charts import Chart, build_spectra_chart
from distseg.report.data import ReportData
from distseg.report.images import PreviewRenderer
from distseg.report.lineage import Flow, compute_overlap, list_flows, propagate_colours


class DisplayUnit(NamedTuple):
    min_total: float  # The unit is used from this total area on.
    size: float
    symbol: str


AREA_UNITS = {
    "m2": [DisplayUnit(1e7, 1e6, "km²"), DisplayUnit(1e5, 1e4, "ha"), DisplayUnit(0, 1, "m²")],
    "mm2": [DisplayUnit(0, 1, "mm²")],
    "mm3": [DisplayUnit(1e-2, 1, "mm³"), DisplayUnit(0, 1e-9, "µm³")],
}


@dataclass(frozen=True, eq=False)
class ClusteringView:
    model: FittedModel
    k: int
    table: ClassTable
    caption: str  # Which pixels the table describes.
    is_filtered: bool = False  # Whether these are the written labels, and label filters have changed them.
    labels: NDArray[Any] | None = None  # (point,): of the preview.
    palettes: dict[str, list[str]] = field(default_factory=dict)  # The first is the default.
    flows: list[Flow] = field(default_factory=list)  # From K - 1.

    @classmethod
    def from_model(cls, model: FittedModel, k: int) -> Self:
        clustering = model.get_clustering(k)
        band_names = [band.display_name for band in model.bands]
        table = ClassTable(band_names, model.palette(k), clustering.counts, clustering.means)
        return cls(model, k, table, f"Of the {'sampled' if model.sample else 'fitted'} pixels.")

    @classmethod
    def from_written_labels(cls, data: ReportData) -> Self:
        labels = data.preview.sample.labels if data.preview else None
        return cls(data.model, data.k, data.table, "Of the labels as written.", bool(data.applied_filters), labels)

    @classmethod
    def from_unfiltered_labels(cls, data: ReportData, k: int, renderer: PreviewRenderer | None) -> Self:
        if k == data.k and not data.applied_filters:
            return cls.from_written_labels(data)
        view = cls.from_model(data.model, k)
        return view._add_estimates(data, renderer.compute_labels(k), renderer) if renderer else view

    @property
    def key(self) -> str:
        """The identifier by which the page's script finds this view."""
        return "filtered" if self.is_filtered else str(self.k)

    @property
    def areas(self) -> tuple[str, NDArray[np.floating]] | None:
        """The symbol of a suitable unit, and the class areas in that unit."""
        if self.table.areas is None or np.isnan(self.table.areas).all():
            return None
        total = np.nansum(self.table.areas)
        unit = next(unit for unit in AREA_UNITS[self.table.area_unit] if total >= unit.min_total)
        return unit.symbol, self.table.areas / unit.size

    @property
    def area_quantity(self) -> str:
        return get_quantity_name(self.table.area_unit).capitalize()

    @property
    def spectra(self) -> Chart[list[str]]:
        return build_spectra_chart(self.table.means, self.table.band_names)

    def _add_estimates(self, data: ReportData, labels: NDArray[Any], renderer: PreviewRenderer) -> Self:
        """Return this view with the areas, and if need be the pixel counts, that the preview's `labels` imply."""
        area_multiples = renderer.area_multiples
        has_exact_counts = data.is_fitted and not data.model.sample
        preview_counts = np.bincount(labels, minlength=self.k + 1)[1:]
        pixel_counts = self.table.pixel_counts
        if not has_exact_counts:
            # The written table omits the pixels that a legend turns into nodata.
            written_count = np.count_nonzero(renderer.preview.sample.labels)
            pixels_per_point = data.raster.pixel_count / math.prod(renderer.preview.shape)
            scale = data.table.pixel_counts.sum() / written_count if written_count else pixels_per_point
            pixel_counts = np.rint(preview_counts * scale).astype(np.int64)
        preview_multiples = np.bincount(labels, area_multiples, self.k + 1)[1:]
        mean_multiples = np.where(
            preview_counts, preview_multiples / np.maximum(preview_counts, 1), area_multiples.mean()
        )
        areas = pixel_counts * mean_multiples * data.pixel_areas.area_quantum

        caption = (
            "Of every fitted pixel"
            if has_exact_counts
            else "Sizes are estimated from the picture, and means are the model's"
        )
        caption += ", without label filters." if data.applied_filters else "."
        caption += " Areas are estimates." if has_exact_counts and not data.pixel_areas.is_uniform else ""
        table = replace(self.table, pixel_counts=pixel_counts, areas=areas, area_unit=data.pixel_areas.unit)
        return replace(self, table=table, caption=caption, labels=labels)


def build_views(data: ReportData, ks: list[int], renderer: PreviewRenderer | None) -> dict[str, ClusteringView]:
    """Return, by key, an unfiltered view of each of `ks`, and a view of the written labels if those are filtered."""
    unfiltered = {k: ClusteringView.from_unfiltered_labels(data, k, renderer) for k in ks}
    labels = {k: view.labels for k, view in unfiltered.items() if view.labels is not None}
    overlaps = {k: compute_overlap(labels[k - 1], labels[k], k) for k in labels if k - 1 in labels}
    contrasting_colours = propagate_colours(overlaps, ks, data.k)
    views = {}
    for view in [*unfiltered.values(), *([ClusteringView.from_written_labels(data)] if data.applied_filters else [])]:
        palettes = {"natural": view.table.colours} if data.model.rgb_indices else {}
        palettes["contrasting"] = contrasting_colours[view.k]
        if view.table.names:
            palettes = {"legend": view.table.colours}
        flows = list_flows(overlaps[view.k]) if view.k in overlaps else []
        views[view.key] = replace(view, palettes=palettes, flows=flows)
    return views
