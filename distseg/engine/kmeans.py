"""K-means to strict convergence. Each iteration visits only the innermost of a stack of active sets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distseg.engine.active_set import ActiveSet, Assignment
from distseg.engine.backends.cpu.backend import CpuBackend
from distseg.engine.dataset import PartitionedPoints
from distseg.engine.forecast import BoundsForecaster
from distseg.engine.medians import MedianTracker
from distseg.kernels.array_types import FloatArray, SumArray
from distseg.kernels.statistics import compute_means
from distseg.method.sweep import KMeansResult
from distseg.runtime.executor import SERIAL_EXECUTOR, Executor, PartitionLostError

MIN_MEDIAN_RADIUS = 2.0
MAX_SUBSET_FRACTION = 0.75  # A larger subset is not iterated on, which bounds the depth of the recursion.

type IterationCallback = Callable[[int], None]


@dataclass
class _KMeansState:
    centres: FloatArray  # The centres of the next iteration.
    forecaster: BoundsForecaster | None  # None disables active sets.
    median_tracker: MedianTracker | None
    # The centres of all earlier iterations. Lloyd's iteration cannot cycle, and so has None.
    visited_centres: set[bytes] | None
    iteration_count: int = 0
    assignment: Assignment | None = None  # The result of the last iteration.
    is_selection_allowed: bool = False
    is_stopped: bool = False  # No centre moved, or a cluster is empty.
    has_cycled: bool = False


def run_kmeans(
    dataset: PartitionedPoints, centres: FloatArray, report_iteration: IterationCallback, uses_medians: bool = False
) -> KMeansResult:
    """Iterate from `centres`, of shape (k, band), until no centre moves or the centres return to an earlier state."""
    is_lloyd = not (uses_medians or dataset.metric.is_absolute)
    # Medians are updated from the active points, which only the CPU backend keeps on the host.
    uses_active_sets = is_lloyd or (not dataset.metric.is_absolute and isinstance(dataset.backend, CpuBackend))
    # A median moves by whole stored values, so a smaller radius would not survive its next move.
    min_radius = MIN_MEDIAN_RADIUS if uses_medians else 0.0
    forecaster = BoundsForecaster(dataset.tuning, dataset.size.point_count, min_radius)
    state = _KMeansState(
        centres,
        forecaster if uses_active_sets and len(centres) > 1 else None,
        MedianTracker(dataset, len(centres)) if uses_medians else None,
        None if is_lloyd else set(),
    )
    all_points = ActiveSet.from_dataset(dataset, len(centres))
    while True:
        try:
            _dispatch_iterations(dataset.executor, all_points, state, report_iteration)
        except PartitionLostError:
            # The active sets are lost with the worker. A pass over all points first waits for their recomputation.
            state.is_selection_allowed = False
            continue
        assert state.assignment is not None
        centres, sums = state.assignment
        if sums[:, -1].all():
            return KMeansResult(
                centres, state.iteration_count, dataset.compute_moments(centres, sums), state.has_cycled
            )
        state.centres = dataset.relocate_empty_cluster(centres, sums, state.centres)
        state.is_stopped = state.is_selection_allowed = False


def _dispatch_iterations(
    executor: Executor, active_set: ActiveSet, state: _KMeansState, report_iteration: IterationCallback
) -> None:
    """Iterate on `active_set`: across the executor, or inside one task if a round would cost more than the work."""
    round_cost = max(executor.min_task_value_count, executor.serial_task_value_count * len(active_set.partitions))
    is_small = active_set.value_count < round_cost and active_set.nbytes < active_set.available_bytes
    if not is_small or state.median_tracker:
        _run_iterations(executor, active_set, state, report_iteration)
        return
    task = partial(_run_gathered_iterations, replace(active_set, partitions=[]), state)
    # On a cluster the task advances a copy of the state.
    vars(state).update(vars(executor.run_on_gathered(task, active_set.partitions, active_set.backend.merge_partitions)))
    report_iteration(state.iteration_count)


def _run_gathered_iterations(active_set: ActiveSet, state: _KMeansState, partitions: list[Any]) -> _KMeansState:
    _run_iterations(SERIAL_EXECUTOR, active_set.merge_partitions(partitions), state, lambda _: None)
    return state


def _run_iterations(
    executor: Executor, active_set: ActiveSet, state: _KMeansState, report_iteration: IterationCallback
) -> None:
    """Iterate until K-means stops or a centre leaves the bounds of `active_set`."""
    while not state.is_stopped:
        remaining = active_set.bounds.compute_remaining_displacement(state.centres, active_set.metric)
        if remaining.min() < 0:
            break
        forecaster = state.forecaster if state.is_selection_allowed else None
        previous = state.assignment
        bounds = None
        if forecaster and previous:
            bounds = forecaster.propose_bounds(active_set, previous, state.centres, remaining, state.iteration_count)
        if not (forecaster and previous and bounds):
            _update_centres(state, active_set.compute_sums(executor, state.centres), active_set)
            report_iteration(state.iteration_count)
            continue
        subset, size, sums = active_set.select_subset(executor, bounds, previous, state.centres)
        forecaster.record_selection(active_set, bounds, size.active_count)
        _update_centres(state, sums, subset)
        report_iteration(state.iteration_count)
        if subset.point_count < active_set.point_count * MAX_SUBSET_FRACTION and not state.is_stopped:
            _dispatch_iterations(executor, subset, state, report_iteration)
        del subset  # Its memory must be free before the next one is selected.


def _update_centres(state: _KMeansState, sums: SumArray, active_set: ActiveSet) -> None:
    """Complete an iteration, given the `sums` of the points nearest to `state.centres`."""
    centres = state.centres
    assignment = Assignment(centres, sums)
    is_revisit = state.visited_centres is not None and centres.tobytes() in state.visited_centres
    if state.has_cycled or is_revisit:  # From now on only empty clusters move, which must end.
        state.has_cycled = True
    elif state.median_tracker:
        state.centres = state.median_tracker.compute_medians(assignment, state.assignment, active_set)
    else:
        state.centres = compute_means(sums, active_set.metric, centres)
    if state.visited_centres is not None:
        state.visited_centres.add(centres.tobytes())
    state.assignment = assignment
    state.iteration_count += 1
    state.is_selection_allowed = True
    state.is_stopped = state.centres.tolist() == centres.tolist() or 0 in sums[:, -1].tolist()
