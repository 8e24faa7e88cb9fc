"""Active sets: the points whose nearest centre can change while the centres stay within given bounds."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from distseg.engine.backend import SelectionSize
from distseg.engine.dataset import Backend, PartitionedPoints
from distseg.kernels.array_types import FloatArray, SumArray
from distseg.kernels.jit import kernel
from distseg.kernels.metric import DistanceMetric
from distseg.runtime.executor import Executor

# A selection is abandoned when it exceeds a fraction of its source, plus the bytes that any selection may take:
# a small selection can be larger than its source, because it leaves one partly filled block per pair of centres.
MAX_FIRST_FRACTION = 0.15
MAX_NESTED_FRACTION = 0.5
MAX_MEMORY_FRACTION = 0.7  # Of the available bytes.
SMALL_SELECTION_BYTES = 2**21
RADIUS_MARGIN = 1e-9  # This exceeds the relative rounding error of a centre's computed displacement.


class DisplacementBounds(NamedTuple):
    """At every level, each centre must stay within its radius of its reference centre."""

    reference_centres: FloatArray  # (level, centre, band)
    radii: FloatArray  # (level, centre)

    def compute_remaining_displacement(self, centres: FloatArray, metric: DistanceMetric) -> FloatArray:
        """Return how far each centre may still move. An element is negative if its centre is out of bounds."""
        remaining = np.empty(len(centres))
        _subtract_displacements(centres, self.reference_centres, self.radii, metric.feature_weights, remaining)
        return remaining


class Assignment(NamedTuple):
    """Centres, and the exact sums over all the points nearest to each."""

    centres: FloatArray
    sums: SumArray


@dataclass(frozen=True)
class ActiveSet:
    """Points that are a superset of the active ones within `bounds`. The outermost set is all the points.

    The other points keep their centres, so their sums are a constant: the difference between any known assignment
    within the bounds and this set's own sums for the same centres.
    """

    backend: Backend
    metric: DistanceMetric
    partitions: list[Any]  # The executor's handles.
    point_count: int
    nbytes: int
    available_bytes: int  # The memory that the sets selected from this one may take.
    bounds: DisplacementBounds  # There is one level for this set and for each set that it was selected from.
    inactive_sums: SumArray

    @classmethod
    def from_dataset(cls, dataset: PartitionedPoints, k: int) -> Self:
        """Return the set of all points, which is valid for any `k` centres."""
        band_count = len(dataset.metric.origin)
        return cls(
            dataset.backend,
            dataset.metric,
            dataset.iteration_partitions,
            dataset.size.point_count,
            dataset.size.nbytes,
            dataset.available_bytes,
            DisplacementBounds(np.empty((0, k, band_count)), np.empty((0, k))),
            np.zeros((k, band_count + 1), dataset.sum_dtype),
        )

    @property
    def depth(self) -> int:
        return len(self.bounds.radii)

    @property
    def value_count(self) -> int:
        return self.point_count * len(self.metric.origin)

    def compute_sums(self, executor: Executor, centres: FloatArray) -> SumArray:
        """Return the sums over all points, inactive ones included, for `centres` within the bounds."""
        task = partial(_sum_partition, self.backend, self.metric, centres, self.inactive_sums.dtype)
        # Integer addition is exact, so the merge order cannot change a centre.
        sums: SumArray = self.inactive_sums + executor.reduce_results(task, self.partitions, operator.add)
        return sums

    def select_subset(
        self, executor: Executor, bounds: DisplacementBounds, known: Assignment, centres: FloatArray
    ) -> tuple[Self, SelectionSize, SumArray]:
        """Return the set that is valid within `bounds` too, its size, and the result of `compute_sums` for `centres`.

        This takes one round. `known.centres` and `centres` must lie within `bounds` and within this set's.
        """
        fraction = MAX_NESTED_FRACTION if self.depth else MAX_FIRST_FRACTION
        # A backend may keep the memory of its largest selection for reuse, so each level leaves some to the next.
        max_bytes = min(MAX_MEMORY_FRACTION * self.available_bytes, fraction * self.nbytes + SMALL_SELECTION_BYTES)
        max_fraction = max_bytes / max(self.nbytes, 1)
        centre_sets = known.centres, centres
        task = partial(_select_points, self.backend, self.metric, bounds, max_fraction, centre_sets, known.sums.dtype)
        handles, (sizes, known_sums, sums) = executor.persist_and_reduce(task, self.partitions, _add_summaries)
        size = SelectionSize(*sizes.tolist())
        subset = replace(
            self,
            partitions=handles,
            point_count=size.point_count,
            nbytes=size.nbytes,
            available_bytes=self.available_bytes - size.copied_bytes,
            bounds=DisplacementBounds(*map(np.concatenate, zip(self.bounds, bounds, strict=True))),
            inactive_sums=known.sums - known_sums,
        )
        return subset, size, subset.inactive_sums + sums

    def merge_partitions(self, partitions: list[Any]) -> Self:
        """Return this set as one partition, given the values of its handles, for use with `SERIAL_EXECUTOR`."""
        merged = self.backend.merge_partitions(partitions)
        return replace(self, partitions=[merged], available_bytes=self.available_bytes - self.nbytes)


def _sum_partition(
    backend: Backend, metric: DistanceMetric, centres: FloatArray, dtype: np.dtype[Any], partition: Any
) -> SumArray:
    return backend.compute_cluster_sums(partition, metric, centres).astype(dtype, copy=False)


def _select_points(
    backend: Backend,
    metric: DistanceMetric,
    bounds: DisplacementBounds,
    max_fraction: float,
    centre_sets: Sequence[FloatArray],
    dtype: np.dtype[Any],
    partition: Any,
) -> tuple[Any, list[SumArray]]:
    [centres], [radii] = bounds
    selection, size = backend.select_active_points(
        partition, metric, centres, (1 + RADIUS_MARGIN) * radii, max_fraction
    )
    sums = [_sum_partition(backend, metric, centre_set, dtype, selection) for centre_set in centre_sets]
    return selection, [np.array(size), *sums]


def _add_summaries(left: list[SumArray], right: list[SumArray]) -> list[SumArray]:
    return [first + second for first, second in zip(left, right, strict=True)]


@kernel
def _subtract_displacements(
    centres: FloatArray,
    reference_centres: FloatArray,
    radii: FloatArray,
    feature_weights: FloatArray,
    remaining: FloatArray,
) -> None:
    for centre in range(len(centres)):
        remaining[centre] = np.inf
        for level in range(len(radii)):
            squared = 0.0
            for band in range(len(feature_weights)):
                difference = (centres[centre, band] - reference_centres[level, centre, band]) * feature_weights[band]
                squared += difference * difference
            remaining[centre] = min(remaining[centre], radii[level, centre] - np.sqrt(squared))
