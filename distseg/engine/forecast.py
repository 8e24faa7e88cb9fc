"""Forecasts of where the centres will move, which determine the bounds of the next active set."""

from dataclasses import dataclass, field

import numpy as np

from distseg.engine.active_set import ActiveSet, Assignment, DisplacementBounds
from distseg.engine.tuning import EngineTuning
from distseg.kernels.array_types import FloatArray

NEIGHBOUR_EXPONENT = 3  # A neighbour's influence falls with this power of its distance.
GLOBAL_SPEED_FRACTION = 0.2  # The share of the neighbours' speed that is the mean over all clusters instead.
INITIAL_DENSITY = 2.0
DENSITY_DECAY = 0.9
MIN_ACTIVE_FRACTION = 0.01  # A smaller measurement would make the next bounds too large.


@dataclass
class BoundsForecaster:
    """Proposes bounds that extrapolate the last step, sized so that a targeted fraction of the points is active.

    The model is that a cluster's active points are proportional to its size, and to its radius divided by the distance
    to the nearest centre. Every selection measures the constant of proportionality again.
    """

    tuning: EngineTuning
    total_point_count: int
    min_radius: float
    # The constants for selections from all points and from an active set, which has been thinned already.
    _densities: list[float] = field(default_factory=lambda: [INITIAL_DENSITY] * 2)
    _next_update: int = 0
    _cluster_densities: FloatArray = field(init=False)  # (centre,): the active points per unit of radius
    _speed_mixing: FloatArray = field(init=False)  # (centre, centre): maps measured speeds to expected ones

    def propose_bounds(
        self, active_set: ActiveSet, previous: Assignment, centres: FloatArray, remaining: FloatArray, iteration: int
    ) -> DisplacementBounds | None:
        """Return bounds that contain `previous.centres` and `centres`, or None if a subset would not repay its cost."""
        tuning = self.tuning
        if active_set.value_count < tuning.min_selection_value_count or active_set.available_bytes <= 0:
            return None
        fraction = tuning.nested_active_fraction if active_set.depth else tuning.first_active_fraction
        fraction = min(fraction, active_set.available_bytes / max(active_set.nbytes, 1) / 3)
        if fraction * active_set.point_count < tuning.min_points_per_pair * len(centres) ** 2 / 2:
            return None
        if iteration >= self._next_update:
            self._update_geometry(previous, active_set.metric.feature_weights)
            self._next_update = 2 * iteration
        step = centres - previous.centres
        weighted_step = step * active_set.metric.feature_weights
        speeds = self._speed_mixing @ np.sqrt(np.einsum("ij,ij->i", weighted_step, weighted_step))
        density = self._densities[active_set.depth > 0]
        points_per_step = density * float(self._cluster_densities @ speeds)
        horizon = fraction * active_set.point_count / points_per_step if points_per_step else 0
        if horizon < tuning.min_horizon:
            # Only a selection measures the constant, so an overestimate would otherwise never be corrected.
            self._densities[active_set.depth > 0] = max(DENSITY_DECAY * density, min(density, INITIAL_DENSITY))
            return None
        if horizon == np.inf or (remaining < tuning.min_remaining_steps * speeds).any():
            return None
        radii = np.maximum(horizon * speeds, self.min_radius)
        if density * float(self._cluster_densities @ radii) > 2 * fraction * active_set.point_count:
            return None
        # Centres keep their direction, so bounds that are centred ahead of them last twice as long.
        bounds = DisplacementBounds((previous.centres + horizon * step)[None], radii[None])
        # The reference centres are rounded, which matters if the centres move by a few units in the last place.
        margins = [
            bounds.compute_remaining_displacement(ends, active_set.metric) for ends in (previous.centres, centres)
        ]
        return bounds if np.minimum(*margins).min() >= 0 else None

    def record_selection(self, source: ActiveSet, bounds: DisplacementBounds, active_count: int) -> None:
        """Calibrate the model with the number of points of `source` that were active within `bounds`."""
        expected_count = float(self._cluster_densities @ bounds.radii[0])
        density = max(active_count, MIN_ACTIVE_FRACTION * source.point_count) / expected_count
        self._densities[1] = density
        if not source.depth:
            self._densities[0] = density

    def _update_geometry(self, assignment: Assignment, feature_weights: FloatArray) -> None:
        positions = (assignment.centres - assignment.centres[0]) * feature_weights
        products = np.einsum("ib,jb->ij", positions, positions)
        squared_distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
        # The floor is the rounding error of that formula, and keeps coincident centres from dividing by zero.
        distances = np.sqrt(np.maximum(squared_distances, 1e-15 * products.max() + 1e-100))
        np.fill_diagonal(distances, np.inf)
        nearest_distances = distances.min(axis=1)
        sizes = assignment.sums[:, -1].astype(np.float64)
        self._cluster_densities = self.total_point_count * sizes / sizes.sum() / nearest_distances
        influence = (nearest_distances[:, None] / distances) ** NEIGHBOUR_EXPONENT
        neighbours = (1 - GLOBAL_SPEED_FRACTION) * influence / influence.sum(axis=1, keepdims=True)
        neighbours += GLOBAL_SPEED_FRACTION * self._cluster_densities / self._cluster_densities.sum()
        self._speed_mixing = np.eye(len(positions)) + self.tuning.neighbour_speed_weight * neighbours
