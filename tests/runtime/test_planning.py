import math
import re

import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import get_fit_results, make_multispectral_image
from hypothesis import given
from hypothesis import strategies as st

import distseg
from distseg.runtime.planning import MB, MemoryRequirements, Resources, StorageLayout, plan_fit, plan_scan

LARGE_MACHINE = Resources(thread_count=4, memory_bytes=64_000 * MB)


def create_layout(shape, block_shape, halo=None):
    """Return the layout of a streaming source with six uint16 bands."""
    block_bytes = 12 * math.prod(block_shape)
    return StorageLayout("a.tif", shape, 12, block_shape, block_bytes, True, 6, halo or (0,) * len(shape))


def test_a_memory_error_names_the_lowest_sufficient_limit():
    image = make_multispectral_image(600)
    with pytest.raises(distseg.InputError, match="too little") as error:
        distseg.segment(image, "labels.tif", memory_limit="100MB")
    minimum = int(re.search(r"at least (\d+)MB; allow that with memory_limit='\1MB'", str(error.value))[1])
    result = distseg.segment(image, "labels.tif", k=3, memory_limit=f"{minimum}MB")
    assert get_fit_results(result.model) == get_fit_results(distseg.fit(image, k=3))
    with pytest.raises(distseg.InputError, match=f"at least {minimum}MB"):
        distseg.segment(image, "other.tif", memory_limit=f"{minimum - 10}MB")


def test_the_plan_follows_the_memory_limit_and_the_options():
    image = da.zeros((11_000, 11_000, 6), dtype=np.uint16, chunks=(1000, 1000, 6))
    assert distseg.info(image, memory_limit="1GB")["plan"]["spilled"]
    assert not distseg.info(image, memory_limit="8GB")["plan"]["spilled"]
    assert not distseg.info(image, memory_limit="1GB", sample=10**6)["plan"]["spilled"]
    plan = distseg.info(image, memory_limit="8GB", workers=5, chunks=97)["plan"]
    assert (plan["threads"], plan["chunk_shape"]) == (5, [97, 97])


def test_an_rgb_gigapixel_is_counted_in_540_megabytes():
    zarr.create_array("a.zarr", shape=(32_768, 32_768, 3), chunks=(1024, 1024, 3), dtype="u1")
    assert distseg.info("a.zarr", memory_limit="540MB")["plan"]["counted"]


@pytest.mark.parametrize(("band_count", "dtype"), [(3, "u1"), (6, "u2")])
def test_forty_gigapixels_take_a_few_thousand_tasks(band_count, dtype):
    zarr.create_array("a.zarr", shape=(200_000, 200_000, band_count), chunks=(1024, 1024, band_count), dtype=dtype)
    assert distseg.info("a.zarr", memory_limit="8GB", workers=2)["plan"]["tasks"] < 6000


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        (2, r"chunks=2 divides a.tif \(shape 60000 x 60000\) into 900,000,000 chunks, but the maximum is 2,097,152"),
        (50_000, "chunks=50000 gives chunks of 2,500,000,000 pixels in a.tif, but the maximum is 2,147,483,647"),
    ],
)
def test_plan_scan_rejects_too_many_or_too_large_chunks(chunks, message):
    with pytest.raises(distseg.InputError, match=message):
        plan_scan(create_layout((60_000, 60_000), (512, 512)), LARGE_MACHINE, chunks)


@pytest.mark.parametrize(
    ("shape", "block_shape", "halo", "expected_chunk_shape"),
    [
        ((10_980, 10_980), (512, 512), (0, 0), (1024, 1024)),
        ((10_980, 10_980), (1, 10_980), (0, 0), (95, 10_980)),
        ((30, 10_980, 10_980), (1, 512, 512), (0, 0, 0), (1, 1024, 1024)),
        ((1000, 256, 256), (1, 256, 256), (0, 0, 0), (16, 256, 256)),
        ((50, 4, 256, 256), (1, 1, 256, 256), (0, 0, 0, 0), (4, 4, 256, 256)),
        ((2000, 2000, 2000), (64, 64, 64), (0, 0, 0), (64, 128, 128)),
        ((9, 500, 4096, 4096), (1, 1, 256, 256), (0, 4, 4, 4), (1, 16, 512, 512)),
    ],
)
def test_plan_scan_chooses_chunks_of_whole_storage_blocks(shape, block_shape, halo, expected_chunk_shape):
    assert (
        plan_scan(create_layout(shape, block_shape, halo), LARGE_MACHINE, None).grid.largest_chunk_shape
        == expected_chunk_shape
    )


def test_plan_scan_counts_the_halo_of_every_axis():
    def get_task_bytes(halo):
        return plan_scan(create_layout((100, 2000, 2000), (1, 500, 500), halo), LARGE_MACHINE, 500).task_bytes

    assert get_task_bytes((2, 2, 2)) > 3 * get_task_bytes((0, 2, 2)) > 3 * get_task_bytes((0, 0, 0))


axes = st.tuples(st.integers(1, 3000), st.integers(1, 128), st.integers(0, 2))


@given(st.lists(axes, min_size=2, max_size=4), st.integers(1, 16), st.integers(400, 8000), st.sampled_from([1, 512]))
def test_plan_scan_fits_the_limit_or_names_one_that_does(axes, thread_count, megabytes, tile_side):
    shape, block_shape, halo = zip(*axes, strict=True)
    layout = create_layout(shape, tuple(map(min, shape, block_shape, strict=True)), halo)
    resources = Resources(thread_count, megabytes * MB)
    try:
        plan = plan_scan(layout, resources, None, tile_side)
    except distseg.InputError as error:
        assert error.min_memory_bytes > resources.memory_bytes
        resources = Resources(thread_count, error.min_memory_bytes)
        plan = plan_scan(layout, resources, None, tile_side)
    assert plan.thread_count * plan.task_bytes <= resources.budget
    assert plan.grid.chunk_shape[-2] % tile_side == plan.grid.chunk_shape[-1] % tile_side == 0


def test_plan_fit_makes_partitions_for_workers_that_have_not_joined():
    resources = Resources(16, 64_000 * MB, is_thread_count_fixed=True, is_distributed=True, min_task_count=160)
    requirements = MemoryRequirements(10_980**2, sample_fraction=1, point_bytes=12, histogram_bin_count=None)
    plan = plan_fit(create_layout((10_980, 10_980), (512, 512)), requirements, resources, None)
    assert len(plan.scan.batches) >= 160


@pytest.mark.parametrize(
    ("resources", "is_spilled", "batch_count"),
    [
        (Resources(2, 8000 * MB), False, 4),
        (Resources(16, 8000 * MB), False, 32),
        (Resources(2, 8000 * MB, is_distributed=True), False, 16),
        (Resources(2, 2000 * MB), True, 16),
    ],
)
def test_plan_fit_makes_large_partitions_only_in_local_memory(resources, is_spilled, batch_count):
    requirements = MemoryRequirements(10_980**2, sample_fraction=1, point_bytes=12, histogram_bin_count=None)
    plan = plan_fit(create_layout((10_980, 10_980), (512, 512)), requirements, resources, None)
    assert (plan.is_spilled, len(plan.scan.batches)) == (is_spilled, batch_count)
    assert plan.available_bytes > 0.15 * 12 * requirements.point_count
