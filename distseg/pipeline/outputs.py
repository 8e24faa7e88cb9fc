"""The files that a run can write."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from distseg.core.errors import InputError, RunError
from distseg.core.paths import OutputPath, PathLike, S3Path
from distseg.core.raster import Raster
from distseg.io.atomic import OutputTracker, write_atomically
from distseg.io.csv_files import write_columns
from distseg.io.destinations.base import PendingOutput
from distseg.io.shared_directory import SharedDirectory
from distseg.io.writers.registry import LABEL_SUFFIXES, select_writer, validate_output_path
from distseg.io.writers.tiff import CogWriter
from distseg.models.serialization import serialize_model
from distseg.pipeline.prediction import AccumulatorFactory, Prediction
from distseg.pipeline.statistics import (
    collect_report_data,
    create_preview_accumulator,
    create_table_accumulator,
    get_table_columns,
    select_table_statistic,
)
from distseg.pipeline.vector_frame import validate_polygon_source
from distseg.postprocessing.mean_image import render_class_means, render_display_image
from distseg.runtime.executor import create_task_inputs
from distseg.scan.context import RunContext
lazy from distseg.io.vector_writers import write_polygons
lazy from distseg.pipeline.polygons import trace_prediction
lazy from distseg.postprocessing.confidence import render_confidence
lazy from distseg.report.html import render_report

type Targets = dict[str, OutputPath]  # The path of each requested product, in the order of `OUTPUT_PRODUCTS`.


class OutputProduct(ABC):
    """One kind of output file."""

    suffixes: tuple[str, ...]

    def list_statistics(self, prediction: Prediction) -> Sequence[AccumulatorFactory[Any]]:
        """Return what to compute before `write_output`, in the pass that writes the labels if there is one."""
        return ()

    def validate_target(self, path: OutputPath, raster: Raster) -> None:  # noqa: B027 - most products accept any raster.
        """Raise `InputError` if this product cannot be made of `raster`. It is called before the fit."""

    @abstractmethod
    def write_output(self, output: PendingOutput, prediction: Prediction, context: RunContext) -> None:
        """Write the local file ``output.path``. It is published, or uploaded, when all the outputs are complete."""


class RasterProduct(OutputProduct):
    def validate_target(self, path: OutputPath, raster: Raster) -> None:
        select_writer(path).validate_target(path, raster)


class LabelsProduct(RasterProduct):
    suffixes = LABEL_SUFFIXES

    def write_output(self, output: PendingOutput, prediction: Prediction, context: RunContext) -> None:
        writer = select_writer(output.destination.target)
        prediction.compute_statistics(context, lambda labels: writer.write_raster(labels, output, context))


class ModelProduct(OutputProduct):
    suffixes = (".json",)

    def write_output(self, output: PendingOutput, prediction: Prediction, context: RunContext) -> None:
        output.path.write_text(serialize_model(prediction.model), "ascii")


class ReportProduct(OutputProduct):
    suffixes = (".html", ".htm")

    def list_statistics(self, prediction: Prediction) -> Sequence[AccumulatorFactory[Any]]:
        return create_table_accumulator, create_preview_accumulator

    def write_output(self, output: PendingOutput, prediction: Prediction, context: RunContext) -> None:
        output.path.write_text(render_report(collect_report_data(prediction)), "utf-8", "backslashreplace")


class TableProduct(OutputProduct):
    suffixes = (".csv",)

    def list_statistics(self, prediction: Prediction) -> Sequence[AccumulatorFactory[Any]]:
        return [select_table_statistic(prediction)]

    def write_output(self, output: PendingOutput, prediction: Prediction, context: RunContext) -> None:
        columns = get_table_columns(prediction)
        identifiers = {name: [value] * len(columns["class"]) for name, value in prediction.identifiers.items()}
        write_columns(output.path, identifiers | columns)


class PaintedProduct(RasterProduct):
    suffixes = (".tif", ".tiff", ".png")

    def validate_target(self, path: OutputPath, raster: Raster) -> None:
        super().validate_target(path, raster)
        if raster.stack_axes and len(raster.bands) > 1 and isinstance(select_writer(path), CogWriter):
            raise InputError(f"{path} cannot hold both the dates and the bands of {raster.name}; end it with .ome.tif.")

    def write_output(self, output: PendingOutput, prediction: Prediction, context: RunContext) -> None:
        render_image = render_display_image if output.path.suffix.lower() == ".png" else render_class_means
        image = render_image(prediction.labels, prediction.class_means)
        select_writer(output.path).write_raster(image, output, context)


class PolygonsProduct(OutputProduct):
    suffixes = (".gpkg", ".fgb", ".geojson")

    def validate_target(self, path: OutputPath, raster: Raster) -> None:
        validate_polygon_source(raster)

    def write_output(self, output: PendingOutput, prediction: Prediction, context: RunContext) -> None:
        write_polygons(output.path, *trace_prediction(prediction, context))


class ConfidenceProduct(RasterProduct):
    suffixes = (".tif", ".tiff", ".png")

    def write_output(self, output: PendingOutput, prediction: Prediction, context: RunContext) -> None:
        image = render_confidence(prediction.labels, prediction.model, prediction.k, prediction.options.filters.legend)
        select_writer(output.path).write_raster(image, output, context)


# Each key after the first two is the name of an option. Products are written in this order and published in the
# reverse order, so the labels appear last.
OUTPUT_PRODUCTS: dict[str, OutputProduct] = {
    "labels": LabelsProduct(),
    "model": ModelProduct(),
    "report": ReportProduct(),
    "table": TableProduct(),
    "painted": PaintedProduct(),
    "polygons": PolygonsProduct(),
    "confidence": ConfidenceProduct(),
}


def validate_output_paths(paths: Mapping[str, PathLike | OutputPath | None]) -> Targets:
    """Return the products in `paths` that are not None, after checking their suffixes."""
    return {
        name: validate_output_path(path, product.suffixes)
        for name, product in OUTPUT_PRODUCTS.items()
        if (path := paths.get(name)) is not None
    }


@contextmanager
def reserve_outputs(
    targets: Targets, raster: Raster, overwrite: bool, context: RunContext, tracker: OutputTracker | None = None
) -> Iterator[dict[str, PendingOutput]]:
    """Yield a pending output for each product. They are published together if the block succeeds."""
    for name, target in targets.items():
        OUTPUT_PRODUCTS[name].validate_target(target, raster)
    with reserve_targets(list(reversed(targets.values())), raster, overwrite, context, tracker) as outputs:
        yield dict(zip(targets, reversed(outputs), strict=True))


@contextmanager
def reserve_targets(
    targets: Sequence[OutputPath],
    raster: Raster,
    overwrite: bool,
    context: RunContext,
    tracker: OutputTracker | None = None,
) -> Iterator[list[PendingOutput]]:
    """Yield a pending output for each target, after checking that the workers can write beside it."""
    with write_atomically(targets, overwrite, raster.files, tracker) as outputs:
        for output, target in zip(outputs, targets, strict=True):
            if isinstance(target, S3Path):
                _validate_bucket_access(output, context)
            else:
                context.session.check_writable(output.path.parent, f"the directory of {target}")
        yield outputs


def write_outputs(outputs: dict[str, PendingOutput], prediction: Prediction, context: RunContext) -> None:
    for name in outputs:
        prediction.request_statistics(OUTPUT_PRODUCTS[name].list_statistics(prediction))
    for name, output in outputs.items():
        product = OUTPUT_PRODUCTS[name]
        if product.list_statistics(prediction):
            prediction.compute_statistics(context)
        product.write_output(output, prediction, context)


def _validate_bucket_access(output: PendingOutput, context: RunContext) -> None:
    """Write an empty object from the client and from a worker, so that missing credentials fail before the fit."""
    write_probe = partial(_write_probe, output.open_shared_directory("probe"))
    try:
        write_probe("client")
        with context.session.open_executor(1) as executor:
            executor.map_items(write_probe, create_task_inputs(["worker"]))
    except RunError as error:
        raise InputError(str(error)) from None


def _write_probe(directory: SharedDirectory, name: str) -> None:
    directory.write_files({name: b""})
