"""The thresholds that decide how much work the engine skips. None of them changes a result."""

from dataclasses import dataclass
from typing import NamedTuple


class PointOrder(NamedTuple):
    """How a partition is sorted. A finer order takes longer to build, and makes each pass cheaper."""

    uses_principal_axes: bool = False
    leaf_block_count: int = 1  # The points within this many consecutive blocks may stay unsorted.


BAND_ORDER = PointOrder()


@dataclass(frozen=True)
class EngineTuning:
    """The defaults minimise the CPU backend's time on multispectral scenes."""

    # Whether blocks are made thin along the principal axes, which widens their boxes along the bands.
    uses_principal_axes: bool = True
    # A sweep must reach this K to repay the projection onto the principal axes.
    min_projected_k: int = 16
    # Pairs of (largest last K, blocks in a leaf), for sweeps that would not repay a complete sort.
    coarse_leaf_sizes: tuple[tuple[int, int], ...] = ((4, 64), (7, 16))
    # The targeted size of an active set, as a fraction of all points or of the active set that it is selected from.
    # A pass over all points is the cheaper one per point, because bounding boxes decide most of them.
    first_active_fraction: float = 0.045
    nested_active_fraction: float = 0.2
    # An active set is selected only if the centres need this many of their last steps to reach the middle of its
    # bounds, and can stay this many steps within the bounds of the sets around it.
    min_horizon: float = 1.3
    min_remaining_steps: float = 2.0
    # A centre's expected speed is its own plus this fraction of its neighbours', which it soon follows.
    neighbour_speed_weight: float = 0.7
    # No active set is selected from fewer stored values than this.
    min_selection_value_count: int = 50_000
    # With fewer active points than this for each pair of centres, too few share a pair to fill blocks.
    min_points_per_pair: float = 0.5
    # A random draw gathers the points of one hash bucket when the bucket is expected to hold at most this many.
    max_gathered_draw_count: int = 2**12
    # The minimum bin count of each (cluster, band) histogram for medians, and the limit on the bins of all.
    median_bin_count: int = 256
    max_median_bin_count: int = 2**18

    def select_point_order(self, last_k: int, is_lloyd: bool, is_spilled: bool) -> PointOrder:
        """Return the order that minimises the time of the sort plus that of a sweep to `last_k`."""
        if not is_lloyd:  # Medians and absolute distances take many passes that rely on the boxes along the bands.
            return BAND_ORDER
        # A coarser order leaves more blocks undecided, and a spilled partition reads those from disk.
        leaf_sizes = [size for max_k, size in self.coarse_leaf_sizes if last_k <= max_k and not is_spilled]
        return PointOrder(self.uses_principal_axes and last_k >= self.min_projected_k, max(leaf_sizes, default=1))
