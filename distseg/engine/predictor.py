"""Labels for any points, by the same rule that the fit used."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from distseg.engine.backends.cpu.assignment import assign_labels
from distseg.kernels.array_types import FloatArray, LabelArray, ValueArray
from distseg.kernels.blocks import IndexedBlocks, pack_points
from distseg.kernels.lanes import BLOCK_SIZE
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.quantization import Quantizer
from distseg.kernels.value_histogram import count_possible_values, decode_keys, look_up_values

SLAB_VALUE_COUNT = 2**18  # The values labelled at a time, so that their copies stay in the processor's cache.


@dataclass(frozen=True)
class NearestCentrePredictor:
    """Labels each point with the element of `label_values` for its nearest centre."""

    centres: FloatArray = field(compare=False)  # (k, feature), in steps, in the order of the fit
    label_values: LabelArray = field(compare=False)  # (k,)
    metric: DistanceMetric = field(compare=False)
    step: FloatArray | None = field(compare=False)  # Features are rounded to multiples of it.
    compute_features: Callable[[ValueArray], ValueArray] = field(compare=False)
    pixel_count: int  # The pixels to be labelled, which decides whether a lookup table pays.
    token: uuid.UUID = field(default_factory=uuid.uuid4)  # The copies on one worker are equal, and share one table.

    def __call__(self, points: ValueArray) -> LabelArray:
        """Return the labels of a source's (point, band) values."""
        quantizer = _find_integer_quantizer(points)
        table_length = quantizer and count_possible_values(points.shape[1], quantizer.dtype)
        if quantizer and table_length and self.pixel_count >= 2 * table_length:
            table = _build_lookup_table(self, points.dtype, points.shape[1], table_length)
            return look_up_values(quantizer.encode_points(points), table)
        return self.label_points(points)

    def label_points(self, points: ValueArray) -> LabelArray:
        """Return the labels of a source's (point, band) values, without a lookup table."""
        labels = np.empty(len(points), self.label_values.dtype)
        length = max(BLOCK_SIZE, SLAB_VALUE_COUNT // points.shape[1])
        for start in range(0, len(points), length):
            labels[start : start + length] = self.label_features(self.compute_features(points[start : start + length]))
        return labels

    def label_features(self, features: ValueArray) -> LabelArray:
        """Return the labels of (point, feature) values."""
        metric = self.metric
        if self.step is not None:
            stored = features * (1 / self.step)
            np.rint(stored, out=stored)
        elif quantizer := _find_integer_quantizer(features):
            stored = quantizer.encode_points(features)
            metric = metric._replace(origin=quantizer.origin)
        else:
            stored = features.astype(np.float64, copy=False)
        labels = assign_labels(IndexedBlocks(pack_points(stored)), metric, self.centres, self.label_values)
        return labels.reshape(-1)[: len(stored)]


def _find_integer_quantizer(points: ValueArray) -> Quantizer | None:
    return Quantizer.from_integer_dtype(points.dtype, np.ones(points.shape[1]))


@lru_cache(maxsize=1)
def _build_lookup_table(
    predictor: NearestCentrePredictor, dtype: np.dtype[Any], band_count: int, length: int
) -> LabelArray:
    """Return the label of every possible stored value."""
    table = np.empty(length, predictor.label_values.dtype)
    for start in range(0, length, SLAB_VALUE_COUNT):
        keys = np.arange(start, min(length, start + SLAB_VALUE_COUNT), dtype=np.uint32)
        table[start : start + SLAB_VALUE_COUNT] = predictor.label_points(decode_keys(keys, band_count, dtype))
    return table
