"""The statistics that outputs and results need of a prediction."""

from typing import Any

from distseg.pipeline.prediction import AccumulatorFactory, Prediction
from distseg.postprocessing.class_table import ClassTableAccumulator, Columns, DatedTableAccumulator
from distseg.postprocessing.preview import PreviewAccumulator
from distseg.report.data import ReportData
from distseg.scan.accumulator import Accumulator
from distseg.scan.band_statistics import determine_encoding
from distseg.scan.context import RunContext
lazy from distseg.postprocessing.zones import ZoneTableAccumulator

PREVIEW_POINT_COUNT = 900**2


def create_table_accumulator(prediction: Prediction, context: RunContext) -> ClassTableAccumulator:
    raster = prediction.raster
    return ClassTableAccumulator(
        raster.bands, determine_encoding(raster, context).quantizer, prediction.pixel_areas, prediction.labels.legend
    )


def create_dated_accumulator(prediction: Prediction, context: RunContext) -> DatedTableAccumulator:
    labels = prediction.raster.time_labels
    times = range(len(labels)) if labels[0] == "t0" else labels
    return DatedTableAccumulator(times, create_table_accumulator(prediction, context))


def create_zone_accumulator(prediction: Prediction, context: RunContext) -> Accumulator[Any, Columns]:
    assert prediction.frame.zones
    create_accumulator = create_dated_accumulator if "t" in prediction.raster.stack_axes else create_table_accumulator
    return ZoneTableAccumulator(prediction.frame.zones, create_accumulator(prediction, context))


def select_table_statistic(prediction: Prediction) -> AccumulatorFactory[Any]:
    """Return the statistic that `get_table_columns` needs."""
    if prediction.frame.zones:
        return create_zone_accumulator
    return create_dated_accumulator if "t" in prediction.raster.stack_axes else create_table_accumulator


def get_table_columns(prediction: Prediction) -> Columns:
    if prediction.frame.zones:
        return prediction.get_statistic(create_zone_accumulator)
    if "t" in prediction.raster.stack_axes:
        return prediction.get_statistic(create_dated_accumulator).build_columns()
    return prediction.get_statistic(create_table_accumulator).build_columns()


def create_preview_accumulator(prediction: Prediction, context: RunContext) -> PreviewAccumulator:
    return PreviewAccumulator.from_model(prediction.model, prediction.raster, PREVIEW_POINT_COUNT)


def collect_report_data(prediction: Prediction) -> ReportData:
    """Return the content of a report. The class table must have been computed; the preview is optional."""
    has_preview = prediction.has_statistic(create_preview_accumulator)
    return ReportData(
        model=prediction.model,
        k=prediction.k,
        raster=prediction.raster,
        table=prediction.get_statistic(create_table_accumulator),
        preview=prediction.get_statistic(create_preview_accumulator) if has_preview else None,
        pixel_areas=prediction.pixel_areas,
        is_fitted=prediction.is_fitted,
        filters=prediction.options.filters,
        notes=prediction.notes,
        format_apply_command=prediction.format_apply_command,
    )
