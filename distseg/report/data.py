"""The content of a report. Rendering it takes no pass over the raster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from distseg.core.legend_table import LegendTable
from distseg.core.options import FilterOptions
from distseg.core.raster import Raster
from distseg.models.fitted_model import FittedModel
from distseg.postprocessing.class_table import ClassTable
from distseg.postprocessing.pixel_area import PixelAreas
from distseg.postprocessing.preview import Preview

DISABLED_FILTERS = {"majority": 0, "min_area": "0px"}  # These values override the defaults that a model stores.


@dataclass(frozen=True, eq=False)
class ReportData:
    model: FittedModel
    k: int  # The K that was written.
    raster: Raster
    table: ClassTable  # Of the labels as written.
    preview: Preview | None
    pixel_areas: PixelAreas
    is_fitted: bool  # Whether the model was fitted on this raster.
    filters: FilterOptions
    notes: tuple[str, ...]
    format_apply_command: Callable[[int, Mapping[str, Any]], str]  # Its arguments are K and the label filters.

    @property
    def applied_filters(self) -> dict[str, Any]:
        """The options of the label filters that the written labels passed through. A legend file is its path."""
        values = {
            name: value for name, value in vars(self.filters).items() if value and value != DISABLED_FILTERS.get(name)
        }
        if (legend := self.filters.legend) and legend.source != LegendTable.source:
            values["legend"] = legend.source
        return values

    def format_command(self, k: int, **filters: Any) -> str:
        """Return the command that gives the labels of `k` with `filters` and no other label filter."""
        overrides = {name: value for name, value in DISABLED_FILTERS.items() if self.model.stored_options.get(name)}
        return self.format_apply_command(k, overrides | filters)
