"""The current version of the model file. Its field names are the file format, which docs/outputs.md describes."""

import functools
import operator
import sys
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from distseg.features.base import FeatureTransform, FloatArray
from distseg.features.transforms import FEATURE_TRANSFORMS

FORMAT = "distseg-model"
VERSION = 3

type Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
type Count = Annotated[int, msgspec.Meta(ge=0)]
type PositiveCount = Annotated[int, msgspec.Meta(ge=1)]
type Score = float | Literal["inf"] | None  # None stands for NaN.


class Record(msgspec.Struct, frozen=True, eq=False, kw_only=True):
    pass


class SampleRecord(Record, frozen=True):
    pixels: PositiveCount
    seed: Count


class BandRecord(Record, frozen=True):
    name: str | None
    colour: str | None
    number: PositiveCount
    dtype: Annotated[str, msgspec.Meta(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64|128))$")]
    scale: Finite
    offset: Finite
    common_name: str | None = None
    expression: str | None = None


class GaussiansRecord(Record, frozen=True):
    means: FloatArray
    factors: FloatArray
    biases: FloatArray
    iterations: PositiveCount


class ClusteringRecord(Record, frozen=True, omit_defaults=True):
    k: PositiveCount
    fitted: FloatArray
    sizes: list[PositiveCount]
    errors: FloatArray
    iterations: Count
    scores: dict[str, Score]
    cycled: bool
    parent: Count | None
    averages: FloatArray | None
    merged_classes: list[Count] | None = None  # The class of each of the model's `merged_centres`.
    gaussians: GaussiansRecord | None = None


class ModelRecord(Record, frozen=True):
    k: PositiveCount
    rule: str
    reason: str
    pixels: PositiveCount
    sample: SampleRecord | None
    notes: tuple[str, ...]
    settings: dict[str, Any]  # The declarations of the options validate these and `stored_options`.
    estimated: bool
    bands: Annotated[list[BandRecord], msgspec.Meta(min_length=1)]
    source_bands: Count
    rgb: tuple[int, ...] | None
    transforms: list[dict[str, Any]]
    steps: FloatArray | None
    stored_options: dict[str, Any]
    scene_fingerprint: str | None
    had_mask: bool
    sweep: Annotated[list[ClusteringRecord], msgspec.Meta(min_length=1)]
    merged_centres: FloatArray | None = None


def convert_to_record[T](document: object, record_type: type[T]) -> T:
    """Validate parsed JSON against `record_type`. A `msgspec.ValidationError` names the offending key."""
    return msgspec.convert(document, record_type, dec_hook=_convert_to_array)


def convert_to_document(record: object) -> Any:
    """Return the dictionaries, lists and scalars that represent `record` in JSON."""
    return msgspec.to_builtins(record, enc_hook=operator.methodcaller("tolist"))


def parse_transforms(documents: object) -> tuple[FeatureTransform, ...]:
    """Invert `convert_to_document` for a sequence of transforms."""
    transform_union: Any = functools.reduce(operator.or_, FEATURE_TRANSFORMS)
    return tuple(convert_to_record(documents, list[transform_union]))


def _convert_to_array(expected_type: type, value: object) -> FloatArray:
    array = np.array(value)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ValueError("Expected an array of finite numbers")
    return array.astype(np.float64)
