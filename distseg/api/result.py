"""The return value of `segment` and `apply`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

lazy import geopandas
lazy import pandas as pd
lazy import xarray as xr

from distseg.api.model import Model
from distseg.pipeline.prediction import AccumulatorFactory, Prediction
from distseg.pipeline.statistics import (
    collect_report_data,
    create_preview_accumulator,
    create_table_accumulator,
    get_table_columns,
    select_table_statistic,
)
from distseg.pipeline.vector_frame import validate_polygon_source
from distseg.scan.context import open_context
lazy from distseg.api.dataarrays import convert_labels_to_dataarray
lazy from distseg.io.vector_writers import create_geodataframe
lazy from distseg.pipeline.polygons import trace_prediction
lazy from distseg.report.html import render_model_summary, render_result_summary

MAX_DISPLAYED_VALUE_COUNT = 2**26  # A pass over this many band values takes about a second.


@dataclass(frozen=True, eq=False)
class Result:
    """A segmentation.

    Attributes
    ----------
    k : int
        The number of classes, before a legend merges any.
    model : Model
        The model that gives the labels.
    notes : tuple of str
        The messages of the run.
    """

    k: int
    model: Model
    notes: tuple[str, ...]
    _prediction: Prediction = field(repr=False)

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> Self:
        model = prediction.model if isinstance(prediction.model, Model) else Model.from_fitted(prediction.model)
        return cls(prediction.k, model, prediction.notes, prediction)

    @cached_property
    def labels(self) -> xr.DataArray:
        """Lazy (..., y, x) classes from 1 to K, darkest first, with the input's axes and coordinates. 0 is nodata."""
        return convert_labels_to_dataarray(self._prediction.labels, self._prediction.options.execution.chunks)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each class of `labels`: pixels, share, area, colour, and each band's mean and deviation.

        With `zones` or a time axis, there is a row for each zone, date and class. A z axis gives volumes.
        The first use takes a pass over the image, unless the run wrote a table or a report.
        """
        self._compute_statistics(select_table_statistic(self._prediction))
        return pd.DataFrame(get_table_columns(self._prediction))

    @cached_property
    def polygons(self) -> geopandas.GeoDataFrame:
        """A row for each region of `labels`: its class, name, pixels, area and polygon. It is held in memory."""
        validate_polygon_source(self._prediction.raster)
        with open_context(self._prediction.options.execution) as context:
            return create_geodataframe(*trace_prediction(self._prediction, context))

    def _repr_html_(self) -> str:
        raster = self._prediction.raster
        is_small = raster.pixel_count * len(raster.bands) <= MAX_DISPLAYED_VALUE_COUNT
        if is_small and not raster.reader.capabilities.is_lazy:
            self._compute_statistics(create_table_accumulator, create_preview_accumulator)
        if not self._prediction.has_statistic(create_table_accumulator):
            return render_model_summary(self.model, self.k)
        return render_result_summary(collect_report_data(self._prediction))

    def _compute_statistics(self, *factories: AccumulatorFactory[Any]) -> None:
        if not all(map(self._prediction.has_statistic, factories)):
            self._prediction.request_statistics(factories)
            with open_context(self._prediction.options.execution) as context:
                self._prediction.compute_statistics(context)
