"""The memory plan: chunk shapes, thread count and the storage of the points, all chosen before any work."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from distseg.core.errors import InputError, format_option
from distseg.core.windows import ChunkGrid, Halo, Shape, ceil_divide, get_strip_height

MB = 10**6

OVERHEAD_BYTES = 380 * MB  # This covers Python, the libraries, GDAL's cache, and Numba's compiler on a first run.
USABLE_FRACTION = 0.8  # The allocator retains some of the memory that is freed.
HIGH_MEMORY_BYTES = 1000 * MB  # With this much for each thread, chunks with a halo are made larger.
LARGE_BLOCK_BYTES = 100 * MB

CHUNK_PIXELS = 2**20
CHUNK_BYTES = 16 * 2**20
MIN_CHUNK_PIXELS = 2**16
MAX_CHUNK_PIXELS = 2**31 - 1  # A partition's sums of 32-bit values then fit in 64 bits.
MAX_CHUNK_COUNT = 2**21
MAX_BATCH_PIXELS = 2**27  # A task of this size amortizes the allocation of a value histogram.
# Larger partitions have tighter bounding boxes. The maximum applies only to local points that are sorted in place.
MIN_PARTITION_POINTS = 2**20
PARTITION_POINTS = 2**23
MAX_PARTITION_POINTS = 2**26
LABEL_BYTES = 4  # A round may hold this much for each point of a running partition.
HISTOGRAMS_PER_CLUSTER_THREAD = 4
DEPTH_PER_HALO = 4  # Along an axis before y, a chunk is this many times as long as its halo.
# With less memory for active sets than this fraction of the points' size, spilling the points is faster.
MIN_ACTIVE_SET_FRACTION = 0.15


class ChunkDivisors(NamedTuple):
    """The numbers by which a candidate grid divides the default chunk size and the storage block."""

    pixel_count: float
    block_height: int  # This also divides the block along the axes before y.
    block_width: int


LARGE_CHUNK_DIVISORS = ChunkDivisors(1 / 4, 1, 1)
# These are in order of preference. A block that is divided is decoded more than once. The width is divided last,
# because some formats cannot return to an earlier row.
CHUNK_DIVISORS = [
    ChunkDivisors(1, 1, 1),
    ChunkDivisors(4, 1, 1),
    ChunkDivisors(16, 1, 1),
    ChunkDivisors(4, 4, 1),
    ChunkDivisors(4, 16, 1),
    ChunkDivisors(16, 64, 1),
    ChunkDivisors(16, 1, 4),
    ChunkDivisors(16, 64, 64),
]


class InsufficientMemoryError(InputError):
    """No plan fits in the memory limit."""

    min_memory_bytes = 0


@dataclass(frozen=True)
class Resources:
    thread_count: int
    memory_bytes: int  # This includes `OVERHEAD_BYTES`.
    is_thread_count_fixed: bool = False  # Otherwise a plan may use fewer threads to save memory.
    is_distributed: bool = False
    min_task_count: int = 1  # A cluster needs more tasks than threads, so that workers that join later get some.

    @property
    def budget(self) -> float:
        """The bytes that a plan may allocate."""
        return USABLE_FRACTION * (self.memory_bytes - OVERHEAD_BYTES)


@dataclass(frozen=True)
class StorageLayout:
    """How a source is stored. `shape`, `storage_block_shape` and `halo` have the axes (..., y, x)."""

    name: str
    shape: Shape
    pixel_bytes: int
    storage_block_shape: Shape  # Windows that consist of whole blocks decode nothing twice.
    storage_block_bytes: int  # Reading a single pixel takes this much memory.
    is_streaming: bool  # A task reads its chunks one by one, instead of receiving them all at once.
    band_count: int
    halo: Halo


@dataclass(frozen=True)
class MemoryRequirements:
    """Upper bounds on what a fit holds."""

    point_count: int
    sample_fraction: float  # This fraction of a chunk's pixels become points.
    point_bytes: int
    histogram_bin_count: int | None  # A point has this many possible values, if they are few enough to count.
    is_revisited: bool = False  # The pixels are processed again after the sweep.


@dataclass(frozen=True)
class ScanPlan:
    """One pass over a raster."""

    thread_count: int
    grid: ChunkGrid
    batch_size: int  # A task processes at most this many chunks.
    task_bytes: int

    @property
    def batches(self) -> list[range]:
        """The chunk indices of each task."""
        return self.grid.split_into_batches(self.batch_size, self.thread_count)


@dataclass(frozen=True)
class FitPlan:
    """The pass that builds the partitions, and how they are stored."""

    scan: ScanPlan
    partition_point_count: int
    is_counted: bool  # The points are the distinct values of a histogram, weighted by their counts.
    is_spilled: bool
    available_bytes: int  # Active sets may take this much memory.


def plan_scan(layout: StorageLayout, resources: Resources, chunks: int | None, tile_side: int = 1) -> ScanPlan:
    """Plan a pass whose chunks consist of whole squares of `tile_side`. `chunks` is the option of that name."""

    def find_plan(resources: Resources) -> ScanPlan | None:
        scans = _iterate_scan_plans(layout, resources, chunks, tile_side)
        return next((scan for scan in scans if scan.thread_count * scan.task_bytes <= resources.budget), None)

    return find_plan(resources) or _raise_insufficient_memory(find_plan, layout, resources)


def plan_fit(
    layout: StorageLayout, requirements: MemoryRequirements, resources: Resources, chunks: int | None
) -> FitPlan:
    """Plan a fit. Counting values is preferred to using more threads, because it saves more time."""
    bin_count = requirements.histogram_bin_count
    is_countable = bin_count and requirements.point_count > bin_count // 16
    planners = (_plan_counted_fit, _plan_partitions) if is_countable else (_plan_partitions,)

    def find_plan(resources: Resources) -> FitPlan | None:
        scans = list(_iterate_scan_plans(layout, resources, chunks, 1))
        plans = (planner(layout, requirements, resources, scan) for planner in planners for scan in scans)
        return next(filter(None, plans), None)

    return find_plan(resources) or _raise_insufficient_memory(find_plan, layout, resources)


def validate_plans(*planners: Callable[[], object]) -> None:
    """Make all the plans of a run, so that an error names a memory limit that suffices for every one."""
    errors = []
    for planner in planners:
        try:
            planner()
        except InsufficientMemoryError as error:
            errors.append(error)
    if errors:
        raise max(errors, key=lambda error: error.min_memory_bytes)


def _plan_counted_fit(
    layout: StorageLayout, requirements: MemoryRequirements, resources: Resources, scan: ScanPlan
) -> FitPlan | None:
    """Return the plan that counts the pixels' values in a histogram, if it fits."""
    bin_count = requirements.histogram_bin_count or 0
    histogram_bytes = bin_count * (4 if math.prod(layout.shape) < 2**32 else 8)
    batch_bytes = 0 if layout.is_streaming else scan.batch_size * scan.grid.chunk_pixel_count * layout.pixel_bytes
    counting_bytes = scan.thread_count * (scan.task_bytes + batch_bytes + histogram_bytes + bin_count)
    if counting_bytes + 2 * histogram_bytes > resources.budget:  # Merging takes two more histograms.
        if scan.thread_count > 1 or not layout.is_streaming or counting_bytes > resources.budget:
            return None
        scan = replace(scan, batch_size=len(scan.grid))  # A single task has nothing to merge.
    if resources.is_distributed and layout.is_streaming:  # Each task's histogram crosses the network.
        min_batch_size = ceil_divide(len(scan.grid), HISTOGRAMS_PER_CLUSTER_THREAD * scan.thread_count)
        scan = replace(scan, batch_size=max(scan.batch_size, min_batch_size))
    weighted_requirements = replace(
        requirements,
        point_count=min(requirements.point_count, bin_count),
        sample_fraction=0,
        point_bytes=requirements.point_bytes + 4,
    )
    plan = _plan_partitions(layout, weighted_requirements, resources, scan, histogram_bytes)
    return plan and replace(plan, scan=scan, is_counted=True)


def _plan_partitions(
    layout: StorageLayout,
    requirements: MemoryRequirements,
    resources: Resources,
    scan: ScanPlan,
    reserved_bytes: int = 0,
) -> FitPlan | None:
    """Return the plan that partitions the points, if it fits beside `reserved_bytes`."""
    thread_count = scan.thread_count
    point_bytes = requirements.point_bytes
    stored_bytes = 1.06 * point_bytes + 0.2  # The point blocks also hold their bounding boxes, sums and squares.
    dataset_bytes = requirements.point_count * stored_bytes
    chunk_point_count = max(1, math.ceil(scan.grid.chunk_pixel_count * requirements.sample_fraction))
    # A task holds the encoded points of the current chunk and of the previous one.
    free_bytes = (
        resources.budget - reserved_bytes - thread_count * (scan.task_bytes + 2 * chunk_point_count * point_bytes)
    )
    # A partition is filled chunk by chunk and sorted in place, which takes no other memory, with these exceptions.
    if not requirements.sample_fraction:
        building_bytes = 2 * point_bytes + 16  # The values of a histogram are extracted and encoded all at once.
    elif not layout.is_streaming or requirements.sample_fraction < 1:
        building_bytes = point_bytes  # All the chunks arrive at once, or a sample outgrows its allocation.
    else:
        building_bytes = 0

    def count_affordable_points(total_bytes: float, bytes_per_point: float) -> int:
        return int(total_bytes / thread_count / (bytes_per_point + LABEL_BYTES))

    remaining_bytes = free_bytes - (1 + MIN_ACTIVE_SET_FRACTION) * dataset_bytes
    affordable_count = count_affordable_points(remaining_bytes, building_bytes)
    target_count = ceil_divide(requirements.point_count, max(thread_count, resources.min_task_count))
    is_spilled = affordable_count < max(chunk_point_count, min(target_count, MIN_PARTITION_POINTS))
    if is_spilled:
        if free_bytes < MB or count_affordable_points(free_bytes, building_bytes + stored_bytes) < chunk_point_count:
            return None
        affordable_count = count_affordable_points(free_bytes / 2, building_bytes + stored_bytes)
    max_count = PARTITION_POINTS
    if not (is_spilled or building_bytes or resources.is_distributed):
        # Each thread gets two large partitions, which evens out the differences in their work.
        large_count = ceil_divide(len(scan.grid), 2 * thread_count) * chunk_point_count
        max_count = min(MAX_PARTITION_POINTS, max(PARTITION_POINTS, large_count))
    partition_point_count = max(chunk_point_count, min(target_count, max_count, affordable_count))

    # In a round, each thread may map a spilled partition and label it. Open readers retain their last block.
    round_bytes = partition_point_count * (LABEL_BYTES + is_spilled * stored_bytes) + 2 * layout.storage_block_bytes
    available_bytes = resources.budget - thread_count * round_bytes
    if not is_spilled:
        available_bytes -= dataset_bytes
    if requirements.is_revisited:
        available_bytes -= reserved_bytes
    return FitPlan(
        scan=replace(scan, batch_size=partition_point_count // chunk_point_count),
        partition_point_count=partition_point_count,
        is_counted=False,
        is_spilled=is_spilled,
        available_bytes=int(available_bytes),
    )


def _iterate_scan_plans(
    layout: StorageLayout, resources: Resources, chunks: int | None, tile_side: int
) -> Iterator[ScanPlan]:
    """Yield the candidate plans, from the fastest to the one that needs the least memory."""
    min_thread_count = resources.thread_count if resources.is_thread_count_fixed else 1
    for thread_count in range(resources.thread_count, min_thread_count - 1, -1):
        task_count = max(thread_count, resources.min_task_count)
        max_batch_pixels = MAX_BATCH_PIXELS
        if not layout.is_streaming:
            max_batch_pixels = min(max_batch_pixels, int(resources.budget / 4 / thread_count / layout.pixel_bytes))
        if chunks:
            grids = [_create_requested_grid(layout, chunks, tile_side)]
        else:
            # A halo also decodes the neighbouring storage blocks, and larger chunks have fewer of those in total.
            prefers_large_chunks = any(layout.halo) and resources.budget > thread_count * HIGH_MEMORY_BYTES
            candidates = [LARGE_CHUNK_DIVISORS, *CHUNK_DIVISORS] if prefers_large_chunks else CHUNK_DIVISORS
            grids = [_create_grid(layout, task_count, tile_side, divisors) for divisors in candidates]
        for grid in grids:
            if grid.chunk_pixel_count <= MAX_CHUNK_PIXELS:
                batch_size = min(max_batch_pixels // grid.chunk_pixel_count, ceil_divide(len(grid), task_count))
                yield ScanPlan(thread_count, grid, max(1, batch_size), _estimate_task_bytes(layout, grid))


def _create_requested_grid(layout: StorageLayout, chunks: int, tile_side: int) -> ChunkGrid:
    """Return a grid of squares in y and x, which are one storage block long along any other axis."""
    side = _round_up(chunks, tile_side)
    grid = ChunkGrid(layout.shape, (*layout.storage_block_shape[:-2], side, side))
    option = format_option("chunks", chunks)
    chunk_count = math.prod(grid.grid_shape)
    if chunk_count > MAX_CHUNK_COUNT:
        raise InputError(
            f"{option} divides {layout.name} (shape {' x '.join(map(str, layout.shape))}) into {chunk_count:,} chunks, "
            f"but the maximum is {MAX_CHUNK_COUNT:,}; increase it or omit it."
        )
    if grid.chunk_pixel_count > MAX_CHUNK_PIXELS:
        raise InputError(
            f"{option} gives chunks of {grid.chunk_pixel_count:,} pixels in {layout.name}, "
            f"but the maximum is {MAX_CHUNK_PIXELS:,}; decrease it or omit it."
        )
    return grid


def _create_grid(layout: StorageLayout, task_count: int, tile_side: int, divisors: ChunkDivisors) -> ChunkGrid:
    """Return a grid whose chunks consist of whole divided storage blocks, and are about square in y and x."""
    default_pixel_count = min(CHUNK_PIXELS, CHUNK_BYTES // layout.pixel_bytes)
    even_pixel_count = max(MIN_CHUNK_PIXELS, math.prod(layout.shape) // task_count)
    target_pixel_count = int(
        min(default_pixel_count / divisors.pixel_count, even_pixel_count / max(1, divisors.pixel_count))
    )
    *stack_shape, height, width = layout.shape
    *block_depths, block_height, block_width = layout.storage_block_shape

    depth_units = [ceil_divide(depth, divisors.block_height) for depth in block_depths]
    depths = [
        min(size, _round_down(DEPTH_PER_HALO * halo, unit))
        for size, halo, unit in zip(stack_shape, layout.halo[:-2], depth_units, strict=True)
    ]
    plane_pixel_count = max(1, target_pixel_count // math.prod(depths))
    row_unit = _round_up(ceil_divide(block_height, divisors.block_height), tile_side)
    column_unit = _round_up(ceil_divide(block_width, divisors.block_width), tile_side)
    column_count = _round_down(max(math.isqrt(plane_pixel_count), plane_pixel_count // height), column_unit)
    column_count = min(column_count, _round_up(width, tile_side))
    row_count = _round_down(plane_pixel_count // min(column_count, width), row_unit)

    # If a whole plane is smaller than the target, the chunk takes more planes, innermost axis first.
    for axis in reversed(range(len(depths))):
        pixel_count = math.prod(depths) * min(row_count, height) * min(column_count, width)
        depth = _round_down(depths[axis] * target_pixel_count // pixel_count, depth_units[axis])
        depths[axis] = min(stack_shape[axis], max(depths[axis], depth))
    return ChunkGrid(layout.shape, (*depths, row_count, column_count))


def _estimate_task_bytes(layout: StorageLayout, grid: ChunkGrid) -> int:
    chunk_shape = grid.largest_chunk_shape
    padded_shape = [size + 2 * halo for size, halo in zip(chunk_shape, layout.halo, strict=True)]
    # A task holds the pixels as decoded, in native byte order and without the invalid ones; the masks, indices and
    # labels take 12 bytes a pixel.
    chunk_bytes = math.prod(padded_shape) * (3 * layout.pixel_bytes + 12)
    strip_bytes = 0
    if any(layout.halo):
        strip_height = get_strip_height(math.prod(chunk_shape[1:]), layout.band_count, layout.halo[0])
        strip_pixel_count = (min(chunk_shape[0], strip_height) + 2 * layout.halo[0]) * math.prod(padded_shape[1:])
        strip_bytes = strip_pixel_count * (layout.band_count + 1) * 48  # A neighbourhood filter holds six float64s.
    return chunk_bytes + strip_bytes + 2 * layout.storage_block_bytes + 8 * MB


def _raise_insufficient_memory(
    find_plan: Callable[[Resources], object], layout: StorageLayout, resources: Resources
) -> NoReturn:
    """Raise an error that names the lowest multiple of 10 MB for which `find_plan` succeeds."""
    limits = range(0, 2**60, 10 * MB)
    index = bisect_left(limits, True, key=lambda limit: bool(find_plan(replace(resources, memory_bytes=limit))))
    minimum = f"{limits[index] // MB}MB"
    source = layout.name
    if layout.storage_block_bytes > LARGE_BLOCK_BYTES:
        source += f", whose stored blocks are {layout.storage_block_bytes // MB}MB each,"
    remedy = f"allow that with {format_option('memory_limit', minimum)}"
    if resources.is_distributed:
        remedy = "give the workers more memory or fewer threads"
    error = InsufficientMemoryError(
        f"{resources.memory_bytes / MB:.0f}MB of memory is too little: {source} needs at least {minimum}; {remedy}."
    )
    error.min_memory_bytes = limits[index]
    raise error


def _round_up(size: int, unit: int) -> int:
    return ceil_divide(size, unit) * unit


def _round_down(size: int, unit: int) -> int:
    """Return the largest multiple of `unit` that is at most `size`, but at least `unit`."""
    return max(1, size // unit) * unit
