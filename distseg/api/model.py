"""The public model: a fitted model with its predictions, its file and its notebook display."""

from dataclasses import fields
from pathlib import Path
from typing import Any, Self, Unpack

lazy import xarray as xr

from distseg.api.keywords import ApplyKeywords
from distseg.core.paths import PathLike
from distseg.models.fitted_model import FittedModel
from distseg.models.serialization import load_model, serialize_model
lazy from distseg.api.dataarrays import convert_labels_to_dataarray
lazy from distseg.io.atomic import parse_output_path, write_atomically
lazy from distseg.pipeline.request import create_apply_request
lazy from distseg.pipeline.segmentation import execute_request
lazy from distseg.report.html import render_model_summary


class Model(FittedModel):
    """A finished sweep.

    Attributes
    ----------
    k : int
        The chosen number of classes.
    rule, reason : str
        The rule that decided ("global", "modified", "marriott", "adjacency" or "fixed"), and its reason.
    sweep : mapping of int to Clustering
        The centres, counts, iterations and scores of every K.
    centres : (k, band) float64
        The centres of the chosen K, in the source's units. Row 0 is class 1.
    counts : (k,) int64
        The fitted pixels in each class.
    pixels : int
        The valid pixel count of the image.
    sample : Sample or None
        The size and seed of the sample, if the fit did not use every pixel.
    notes : tuple of str
        The messages of the run.
    settings : Settings
        The options of the method and the features.
    stored_options : mapping of str to object
        The `nodata`, `time`, `majority` and `min_area` of the fit, which are the defaults of `predict` and `apply`.
    estimated : bool
        Whether the index was estimated from the pairs of a sample.
    """

    @classmethod
    def from_fitted(cls, model: FittedModel) -> Self:
        return cls(**{field.name: getattr(model, field.name) for field in fields(model)})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a model file of this or any earlier release.

        Raises
        ------
        InputError
            If the file is unreadable, damaged, not a model, or from a newer release.
        """
        return cls.from_fitted(load_model(path))

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the model as versioned JSON.

        Parameters
        ----------
        path : path
            The file, or the s3:// URL, to write.
        overwrite : bool
            Replace a file that exists. Without it, only a file that already has this content is accepted.

        Raises
        ------
        InputError
            If the file exists with other content, or cannot be written.
        """
        target = parse_output_path(path)
        content = self.to_json().encode("ascii")
        if isinstance(target, Path) and target.is_file() and target.stat().st_size == len(content):
            overwrite = overwrite or target.read_bytes() == content
        with write_atomically([target], overwrite) as [output]:
            output.path.write_bytes(content)

    def to_json(self) -> str:
        """Return the content of the model file."""
        return serialize_model(self)

    def predict(self, image: Any, k: int | None = None, **options: Unpack[ApplyKeywords]) -> xr.DataArray:
        """Label an image that has the model's bands. The parameters are those of `distseg.apply`.

        Returns
        -------
        xarray.DataArray
            Lazy (..., y, x) classes from 1 to `k`, with the image's coordinates. 0 is nodata.
        """
        request = create_apply_request(self, image, None, k, False, options)
        return convert_labels_to_dataarray(execute_request(request).labels, request.options.execution.chunks)

    def _repr_html_(self) -> str:
        return render_model_summary(self, self.k)
