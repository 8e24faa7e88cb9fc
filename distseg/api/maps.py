"""The public functions that compare classes with reference data."""

from typing import Any, Unpack

lazy import pandas as pd

from distseg.api.keywords import ExecutionKeywords, LegendKeywords
from distseg.api.model import Model
from distseg.core.options import ExecutionOptions, Options
from distseg.core.paths import PathLike
from distseg.pipeline.comparison import assess_labels, create_legend
from distseg.postprocessing.assessment import Assessment


def legend(
    model: Model | PathLike,
    image: Any = None,
    output: PathLike | None = None,
    *,
    k: int | None = None,
    reference: Any = None,
    field: str | None = None,
    overwrite: bool = False,
    **options: Unpack[LegendKeywords],
) -> pd.DataFrame:
    """Create a legend, which can be edited and then given as the option `legend`.

    Parameters
    ----------
    model : Model or path
        A model, or its file.
    image : path, list of paths, or array, optional
        As for `segment`. It is needed with a `reference`.
    output : path, optional
        Write the legend to this .csv file.
    k : int, optional
        Any K of the model's sweep. The default is the chosen one.
    reference, field : optional
        As for `assess`. Each class gets the name that most of its reference samples have.
    overwrite : bool
        Replace `output` if it exists.
    **options
        The options of `apply` for the input and running.

    Returns
    -------
    pandas.DataFrame
        The columns ``class``, ``name``, ``colour`` and ``pixels``. With a reference, also ``reference_samples`` and
        ``majority_share``.
    """
    return pd.DataFrame(create_legend(model, image, output, k, reference, field, overwrite, options))


def assess(
    labels: Any,
    reference: Any,
    *,
    field: str | None = None,
    table: PathLike | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
    **options: Unpack[ExecutionKeywords],
) -> Assessment:
    """Compare labels with reference data, chunk by chunk. Classes match by name, or else by value.

    Parameters
    ----------
    labels : path or array
        One band of classes, such as `Result.labels`.
    reference : path, GeoDataFrame or array
        Polygons, points, or a raster of classes, in any CRS.
    field : str, optional
        The field of vector data that holds the classes. The default is ``classification`` or ``class``.
    table, report : path, optional
        Write the matrix to this .csv file, and a page to this .html file.
    overwrite : bool
        Replace outputs that exist.
    **options
        The options of `segment` for running.

    Returns
    -------
    Assessment
        The confusion matrix and its measures.
    """
    execution = Options.from_keywords(options, (ExecutionOptions,)).execution
    return assess_labels(labels, reference, field, {"table": table, "report": report}, overwrite, execution)
