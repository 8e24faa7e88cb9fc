from collections import Counter
from itertools import islice

import numpy as np
import pytest
from engine_helpers import build_dataset
from helpers import make_multispectral_image

from distseg.engine.random_selection import draw_initial_centres, hash_points
from distseg.engine.tuning import EngineTuning


@pytest.mark.parametrize(
    ("is_distance_weighted", "expected"), [(True, {10: 100 / 1900, 30: 1800 / 1900}), (False, {10: 1 / 3, 30: 2 / 3})]
)
def test_draw_initial_centres_follows_the_expected_distribution(is_distance_weighted, expected):
    dataset = build_dataset(np.array([0] * 997 + [10, 30, 30], np.uint16)[:, None])
    draws = [list(islice(draw_initial_centres(dataset, seed, is_distance_weighted, 30.0), 2)) for seed in range(400)]
    counts = Counter(second[0] for first, second in draws if first[0] == 0)
    assert {value: count / counts.total() for value, count in counts.items()} == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("is_distance_weighted", [False, True])
@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_draw_initial_centres_ignores_partitioning_and_search_depth(seed, is_distance_weighted):
    points = make_multispectral_image().reshape(-1, 6)
    datasets = [
        build_dataset(points, partition_count=1, tuning=EngineTuning()),
        build_dataset(points[::-1], partition_count=5, tuning=EngineTuning(max_gathered_draw_count=2)),
    ]
    first, second = (
        list(islice(draw_initial_centres(dataset, seed, is_distance_weighted, 2e5), 6)) for dataset in datasets
    )
    np.testing.assert_array_equal(first, second)
    assert hash_points(datasets[0]) == hash_points(datasets[1]) != hash_points(build_dataset(points[1:]))
