"""The interface between the K-means iteration and the device that computes it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from distseg.core.errors import RunError
from distseg.engine.partitions import HostPartition
from distseg.engine.tuning import EngineTuning
from distseg.kernels.array_types import FloatArray, IntArray
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.statistics import ScatterStatistics


class DeviceUnavailableError(RunError):
    """This process cannot use a backend's device. The message gives the cause and the remedy."""


class SelectionSize(NamedTuple):
    """Describes the partition that `EngineBackend.select_active_points` returns."""

    active_count: int  # The active points, whether or not they were copied.
    point_count: int
    nbytes: int
    copied_bytes: int  # The host memory that the selection allocated.


class EngineBackend[Partition](Protocol):
    """The operations that a K-means iteration repeats, on one partition each.

    Everything else (medians, random draws, validity indices) runs on `get_host_partition`.
    A backend is pickled to cluster workers with every request, and several threads call it at once. No operation
    may modify a partition, and a partition must be picklable so that it can move between workers.
    """

    @property
    def tuning(self) -> EngineTuning:
        """The thresholds that suit this backend."""

    @property
    def prefers_one_partition(self) -> bool:
        """Whether calls run one at a time anyway, and `merge_partitions` takes no host memory."""

    def open_device(self) -> str:
        """Return the name of this process's device, or raise `DeviceUnavailableError`. Calling it is optional."""

    def load_partition(self, host_partition: HostPartition) -> Partition:
        """Prepare the points of `host_partition`, which may be none, for this backend."""

    def get_host_partition(self, partition: Partition) -> HostPartition:
        """Return the points that `load_partition` received. This is not called for a selection or a merge."""

    def compute_cluster_sums(self, partition: Partition, metric: DistanceMetric, centres: FloatArray) -> IntArray:
        """Return the weighted sums of the stored values nearest to each centre, and in the last column their weight.

        The result has shape (centre, band + 1) and is exact. The nearest centre is the one that the method defines:
        costs are added band by band in float64 without fused multiply-add, and a tie goes to the lower index.
        For a selection, `centres` lie within the radii of that selection and of every one that it was made from.
        """

    def compute_cluster_scatter(
        self, partition: Partition, metric: DistanceMetric, centres: FloatArray
    ) -> ScatterStatistics:
        """Return the exact statistics of the points nearest to each centre. `partition` holds no selection."""

    def select_active_points(
        self, partition: Partition, metric: DistanceMetric, centres: FloatArray, radii: FloatArray, max_fraction: float
    ) -> tuple[Partition, SelectionSize]:
        """Copy every point whose nearest centre can change while each centre moves by at most its radius.

        The result may hold other points too, or none at all. If a copy would take more than about `max_fraction`
        of the memory of `partition`, the result is `partition` itself.
        `metric` is Euclidean, and `radii` are distances in it.
        """

    def merge_partitions(self, partitions: Sequence[Partition]) -> Partition:
        """Return one partition with the points of one or more `partitions`, each loaded, selected or merged."""
