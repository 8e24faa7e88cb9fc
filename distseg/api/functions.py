"""The public functions. Each validates its options and hands over to the pipeline."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

lazy import xarray as xr

from distseg.api.keywords import (
    ApplyKeywords,
    BatchKeywords,
    ConvertKeywords,
    ExecutionKeywords,
    FitKeywords,
    InputKeywords,
    SegmentKeywords,
)
from distseg.api.model import Model
from distseg.api.result import Result
from distseg.core.options import (
    BATCH_GROUPS,
    CONVERT_GROUPS,
    FIT_GROUPS,
    ExecutionOptions,
    InputOptions,
    Options,
)
from distseg.core.paths import PathLike
from distseg.io.writers.registry import select_writer, validate_output_path, validate_raster_path
from distseg.pipeline.inputs import open_input
from distseg.pipeline.outputs import reserve_targets
from distseg.pipeline.preparation import plan_raster_fit
from distseg.pipeline.request import create_apply_request, create_fit_request, create_segment_request
from distseg.pipeline.segmentation import execute_request
from distseg.runtime.session import Session
from distseg.scan.context import RunContext, open_context
lazy from distseg.api.dataarrays import convert_array_to_labels, convert_raster_to_dataarray
lazy from distseg.api.description import describe_raster
lazy from distseg.batching.runner import run_batch
lazy from distseg.batching.scenes import Outcome
lazy from distseg.io.writers.zarr import write_copy


def segment(
    image: Any, output: PathLike | None = None, *, overwrite: bool = False, **options: Unpack[SegmentKeywords]
) -> Result:
    """Fit every valid pixel, choose K, and label.

    Parameters
    ----------
    image : path, list of paths, or array
        A file, a URL, a directory or list of band files, a satellite product or `pystac.Item`, or a NumPy, Dask, Zarr
        or xarray array. With ``mosaic=True`` or `stack`, a list of those.
    output : path, optional
        Write the labels here, and the model beside them. The suffix selects the format. An s3:// URL
        writes to S3-compatible storage.
    overwrite : bool
        Replace outputs that exist.
    **options
        The options of ``distseg segment --help``, spelled ``k_max`` for ``--k-max``, and ``progress``, a function
        that receives a `Status`.

    Returns
    -------
    Result
        The chosen K, the model, the lazy labels and the class table.

    Raises
    ------
    InputError
        If the input or an option is invalid.
    RunError
        If the disk or the cluster fails. With an `output`, the same call resumes the run.
    """
    return Result.from_prediction(execute_request(create_segment_request(image, output, overwrite, options)))


def fit(
    image: Any, output: PathLike | None = None, *, overwrite: bool = False, **options: Unpack[FitKeywords]
) -> Model:
    """Fit every valid pixel and choose K, without labelling.

    Parameters
    ----------
    image, overwrite
        As for `segment`.
    output : path, optional
        Write the model to this .json file.
    **options
        The options of `segment` for the input, the method, the features and running.

    Returns
    -------
    Model
        Every K of the sweep.
    """
    return Model.from_fitted(execute_request(create_fit_request(image, output, overwrite, options)).model)


def apply(
    model: Model | PathLike,
    image: Any,
    output: PathLike | None = None,
    *,
    k: int | None = None,
    overwrite: bool = False,
    **options: Unpack[ApplyKeywords],
) -> Result:
    """Label an image with a model, without fitting.

    Parameters
    ----------
    model : Model or path
        A model, or its file.
    image, output, overwrite
        As for `segment`.
    k : int, optional
        Any K of the model's sweep. The default is the chosen one.
    **options
        The options of `segment`, without those of the method and the features.

    Returns
    -------
    Result
        The lazy labels and the class table.
    """
    return Result.from_prediction(execute_request(create_apply_request(model, image, output, k, overwrite, options)))


def batch(
    scenes: Sequence[PathLike],
    output: PathLike,
    *,
    shared: bool = False,
    apply: Model | PathLike | None = None,
    tables: bool = False,
    reports: bool = False,
    polygons: bool = False,
    confidence: bool = False,
    overwrite: bool = False,
    on_scene: Callable[[Outcome], None] | None = None,
    **options: Unpack[BatchKeywords],
) -> list[Outcome]:
    """Segment many scenes into a directory, skipping those that are current and continuing past bad ones.

    Parameters
    ----------
    scenes : sequence of paths
        Files, directories of band files, or OME-Zarr plates, in which each field is a scene.
        The labels of ``a.jp2``, or of the directory ``a``, are ``output/a.tif``.
    output : path
        The output directory.
    shared : bool
        Fit one model on the pixels of all the scenes, ``output/shared.model.json``, and label each scene with it.
    apply : Model or path, optional
        Label each scene with this model.
    tables, reports, polygons, confidence : bool
        Also write ``a.csv``, ``a.html``, ``a.gpkg`` and ``a.confidence.tif``.
    overwrite : bool
        Redo every scene.
    on_scene : callable, optional
        Receives each `Outcome` as its scene ends.
    **options
        The options of `segment`, without the paths of further outputs.

    Returns
    -------
    list of Outcome
        One for each scene, in the given order.
    """
    products = ("table",) * tables + ("report",) * reports + ("polygons",) * polygons + ("confidence",) * confidence
    parsed = Options.from_keywords(options, BATCH_GROUPS)
    return run_batch(scenes, output, parsed, shared, apply, products, overwrite, on_scene)


def write(labels: Any, output: PathLike, *, overwrite: bool = False, **options: Unpack[ExecutionKeywords]) -> None:
    """Write labels chunk by chunk, with their coordinates and palette.

    Parameters
    ----------
    labels : array
        (y, x) integers from 0 to 65,535, such as `Result.labels`. A DataArray may also have the axes t and z.
    output : path
        The suffix selects the format: .tif, .zarr, .png, .ome.tif, .ome.zarr, .nii or .nii.gz.
    overwrite : bool
        Replace `output` if it exists.
    **options
        The options of `segment` for running.
    """
    execution = Options.from_keywords(options, (ExecutionOptions,)).execution
    target = validate_raster_path(output)
    with open_context(execution, target) as context:
        raster = convert_array_to_labels(labels)
        writer = select_writer(target)
        writer.validate_target(target, raster.source)
        with reserve_targets([target], raster.source, overwrite, context) as [pending_output]:
            writer.write_raster(raster, pending_output, context)


def open_raster(image: Any, *, chunks: int | None = None, **options: Unpack[InputKeywords]) -> xr.DataArray:
    """Open an image lazily, as distseg reads it.

    Parameters
    ----------
    image
        As for `segment`.
    chunks : int, optional
        The side of the square Dask chunks, in pixels.
    **options
        The options of `segment` for the input.

    Returns
    -------
    xarray.DataArray
        The (y, x, band) values as stored, after any axes t and z. The boolean coordinate ``valid`` marks the valid
        pixels. If bands have a scale or an offset, the coordinates ``band_scale`` and ``band_offset`` hold them.
        `fit` honours all three.
    """
    execution = ExecutionOptions(chunks=chunks)
    context = RunContext(Session(execution), execution)
    raster = open_input(image, Options.from_keywords(options, (InputOptions,)).input, context, [context.plan_pass])
    return convert_raster_to_dataarray(raster, execution.chunks)


def convert(image: Any, output: PathLike, *, overwrite: bool = False, **options: Unpack[ConvertKeywords]) -> None:
    """Copy an image to a chunked Zarr store, with its band names, validity and georeferencing.

    Parameters
    ----------
    image, overwrite
        As for `segment`.
    output : path
        The .zarr store to write.
    **options
        The options of `segment` for the input and running.
    """
    parsed = Options.from_keywords(options, CONVERT_GROUPS)
    target = validate_output_path(output, (".zarr",))
    with open_context(parsed.execution, target) as context:
        raster = open_input(image, parsed.input, context, [context.plan_pass])
        with reserve_targets([target], raster, overwrite, context) as [pending_output]:
            write_copy(raster, pending_output, context)


def info(image: Any, **options: Unpack[FitKeywords]) -> dict[str, Any]:
    """Describe an image as distseg reads it, and the plan that `fit` would follow.

    Parameters
    ----------
    image, **options
        As for `fit`.

    Returns
    -------
    dict
        The object that ``distseg info --json`` prints.
    """
    parsed = Options.from_keywords(options, FIT_GROUPS)
    with open_context(parsed.execution) as context:
        raster = open_input(image, parsed.input, context, [lambda raster: plan_raster_fit(raster, parsed, context)])
        return describe_raster(raster, plan_raster_fit(raster, parsed, context), context.session.resources)
