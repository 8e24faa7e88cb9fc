"""The cores and the memory that this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

AVAILABLE_MEMORY_FRACTION = 0.8
CGROUP_MOUNT = Path("/sys/fs/cgroup")


def count_available_cores() -> int:
    """Return the lowest of the CPU affinity, the cgroup quota and the job's allocation, which may be unenforced."""
    allocation = _read_allocation("SLURM_CPUS_PER_TASK") or _read_allocation("SLURM_CPUS_ON_NODE")
    if not allocation and "PBS_JOBID" in os.environ:
        allocation = _read_allocation("NCPUS") or _read_allocation("PBS_NUM_PPN")
    core_count = os.process_cpu_count() or 1
    return min(core_count, allocation or core_count, *read_cgroup_core_limits(_read_membership(), CGROUP_MOUNT))


def get_available_memory() -> int:
    """Return the bytes that a run may plan for: most of the free memory, within every limit on the process."""
    limits = [psutil.virtual_memory().available + get_resident_memory()]
    if hasattr(psutil, "RLIMIT_RSS"):
        limits += [limit for limit in psutil.Process().rlimit(psutil.RLIMIT_RSS) if limit > 0]
    limits += read_cgroup_memory_limits(_read_membership(), CGROUP_MOUNT)
    core_count = _read_allocation("SLURM_CPUS_ON_NODE") or count_available_cores()
    if mebibytes := _read_allocation("SLURM_MEM_PER_NODE") or _read_allocation("SLURM_MEM_PER_CPU") * core_count:
        limits.append(mebibytes * 2**20)
    return int(AVAILABLE_MEMORY_FRACTION * min(limits))


def get_resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def read_cgroup_memory_limits(membership: str, mount: Path) -> Iterator[int]:
    """Yield the limits in bytes of a cgroup and its ancestors. Dask reads only the root's, and so misses SLURM's."""
    for directory in _list_cgroup_directories(membership, mount, "memory"):
        values = _read_fields(directory, "memory.max", "memory.high", "memory.limit_in_bytes")
        yield from (int(value) for value in values if value != "max")


def read_cgroup_core_limits(membership: str, mount: Path) -> Iterator[int]:
    """Yield the CPU quotas of a cgroup and its ancestors, rounded up to whole cores."""
    for directory in _list_cgroup_directories(membership, mount, "cpu"):
        match _read_fields(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdecimal():  # No quota is "max" in cgroup v2, and -1 in v1.
                yield math.ceil(int(quota) / int(period))


def _list_cgroup_directories(membership: str, mount: Path, controller: str) -> Iterator[Path]:
    """Yield the directories of a cgroup and its ancestors. `membership` is the text of /proc/PID/cgroup."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # The line of cgroup v2 names no controller.
            root = mount / controller if controllers else mount
            relative_path = Path(group.lstrip("/"))
            yield from (root / path for path in (relative_path, *relative_path.parents))


def _read_membership() -> str:
    path = Path("/proc/self/cgroup")
    return path.read_text() if path.exists() else ""


def _read_fields(directory: Path, *names: str) -> list[str]:
    """Return the whitespace-separated fields of those files that are readable."""
    paths = [directory / name for name in names]
    return [field for path in paths if os.access(path, os.R_OK) for field in path.read_text().split()]


def _read_allocation(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
