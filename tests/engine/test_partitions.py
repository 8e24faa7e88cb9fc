from pathlib import Path

import numpy as np
import pytest
from engine_helpers import PROJECTED_ORDER, compute_expected_sums, create_unit_metric
from helpers import make_multispectral_image
from hypothesis import given, settings
from hypothesis import strategies as st

from distseg.engine.backends.cpu.assignment import compute_cluster_sums
from distseg.engine.backends.cpu.candidates import find_candidates
from distseg.engine.partitions import build_host_partition, load_points, restore_host_partition
from distseg.engine.tuning import PointOrder
from distseg.kernels.lanes import BLOCK_SIZE


def extract_rows(partition):
    """Return each point's values followed by its weight, sorted."""
    blocks = load_points(partition).blocks
    weights = np.ones((len(blocks.sizes), BLOCK_SIZE), int) if blocks.weights is None else blocks.weights
    rows = np.concatenate([blocks.values, weights[:, None]], axis=1).transpose(0, 2, 1)
    return sorted(rows[np.arange(BLOCK_SIZE) < blocks.sizes[:, None]].tolist())


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from([(np.uint8, True), (np.uint16, False), (np.uint32, False)]),
    st.lists(st.integers(0, 4000), min_size=1, max_size=4),
    st.sampled_from([0, 3000, 20_000]),
)
def test_build_host_partition_keeps_every_point(seed, point_type, piece_lengths, expected_count):
    rng = np.random.default_rng(seed)
    dtype, is_weighted = point_type
    # A high power makes most values equal and a few extreme, which unbalances the tree.
    points = (rng.random((sum(piece_lengths), 3)) ** rng.choice([1, 50]) * np.iinfo(dtype).max).astype(dtype)
    points = np.asarray(points, order=rng.choice(["C", "F"]))
    weights = rng.integers(1, 2**32, len(points), np.uint32) if is_weighted else np.ones(len(points), int)
    slices = [slice(end - length, end) for end, length in zip(np.cumsum(piece_lengths), piece_lengths, strict=True)]
    pieces = ((points[rows].copy("K"), weights[rows] if is_weighted else None) for rows in slices)
    partition, size = build_host_partition(pieces, expected_count, create_unit_metric(3), None)
    assert size[:2] == (len(points), weights.sum())
    assert extract_rows(partition) == sorted(np.column_stack([points, weights]).tolist())


def test_build_host_partition_makes_compact_blocks():
    points = np.random.default_rng(0).integers(2**16, size=(2**16, 2), dtype=np.uint16)
    boxes = build_host_partition([(points, None)], 0, create_unit_metric(2), None)[0].blocks.boxes.astype(float)
    # 256 perfect squares would each have a side of 1/16 of the range.
    assert (boxes[:, 1] - boxes[:, 0]).mean() < 1.3 * 2**16 / 16


def test_build_host_partition_leaves_fewer_blocks_undecided_along_principal_axes():
    rng = np.random.default_rng(0)
    coordinates = rng.normal(size=(2**17, 6)) * [3000, 1000, 300, 100, 100, 100]
    points = (20_000 + coordinates @ np.linalg.qr(rng.normal(size=(6, 6))).Q).astype(np.uint16)
    metric = create_unit_metric(6)
    centres = points[:: len(points) // 7].astype(float)
    undecided_counts = {}
    for uses_principal_axes in False, True:
        partition, _ = build_host_partition([(points, None)], 0, metric, None, PointOrder(uses_principal_axes))
        pairs, _ = find_candidates(partition, metric, centres, np.zeros(len(centres)))
        undecided_counts[uses_principal_axes] = np.count_nonzero((pairs[:, 0] != pairs[:, 1]) | (pairs[:, 0] < 0))
    assert undecided_counts[True] < 0.9 * undecided_counts[False]


def test_compute_cluster_sums_is_exact_for_centres_outside_the_span_of_the_axes():
    rng = np.random.default_rng(0)
    points = (rng.random((20_000, 1)) * 9000 + rng.random((20_000, 40)) * 900).astype(np.uint16)
    metric = create_unit_metric(40)
    partition, _ = build_host_partition([(points, None)], 0, metric, None, PROJECTED_ORDER)
    assert len(partition.projection.vectors) < 40
    for deviation in 0, 100, 1000:
        centres = points[:9] + rng.normal(0, deviation, (9, 40))
        expected = compute_expected_sums(points, None, metric, centres)
        np.testing.assert_array_equal(compute_cluster_sums(partition, metric, centres), expected)


@pytest.mark.parametrize("point_count", [1000, 70_000])
@pytest.mark.parametrize("order", [PointOrder(), PointOrder(leaf_block_count=16), PROJECTED_ORDER])
def test_restore_host_partition_gives_exact_sums_in_every_order(tmp_path, order, point_count):
    points = make_multispectral_image(512).reshape(-1, 6)[:point_count]
    metric = create_unit_metric(6)
    centres = points[:: point_count // 2] + 0.5
    spilled, _ = build_host_partition([(points, None)], 0, metric, tmp_path, order)
    partition, _ = restore_host_partition(spilled, True)
    assert (partition.projection is not None) == order.uses_principal_axes
    expected = compute_expected_sums(points, None, metric, centres)
    np.testing.assert_array_equal(compute_cluster_sums(partition, metric, centres), expected)


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_restore_host_partition_rejects_a_changed_file(tmp_path, is_in_memory):
    points = np.arange(3000, dtype=np.uint16).reshape(-1, 3)
    spilled, size = build_host_partition([(points, None)], 0, create_unit_metric(3), tmp_path)
    restored, restored_size = restore_host_partition(spilled, is_in_memory)
    assert (extract_rows(restored), restored_size) == (extract_rows(spilled), size)
    path = Path(spilled.path)
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    assert restore_host_partition(spilled, is_in_memory) is None
    path.unlink()
    assert restore_host_partition(spilled, is_in_memory) is None
