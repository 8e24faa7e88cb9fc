import numpy as np

from distseg.report.lineage import Flow, compute_overlap, find_splits, list_flows, propagate_colours

# Class 2 of K = 2 splits into the darkest and the brightest class of K = 3, and class 1 becomes class 2.
LABELS = {
    1: np.ones(100, np.uint8),
    2: np.repeat([2, 1, 1, 2, 2], [20, 5, 25, 1, 49]),
    3: np.repeat([1, 1, 2, 2, 3], [20, 5, 25, 1, 49]),
}
OVERLAPS = {k: compute_overlap(LABELS[k - 1], LABELS[k], k) for k in (2, 3)}


def test_list_flows_follows_pixels_and_omits_small_fractions():
    flows = list_flows(OVERLAPS[3])
    assert flows == [Flow(1, 1, 0.2), Flow(1, 2, 25 / 26), Flow(2, 1, 0.8), Flow(2, 3, 1)]
    assert find_splits(flows) == {2: [Flow(2, 1, 0.8), Flow(2, 3, 1)]}


def test_list_flows_gives_class_without_points_no_parent():
    assert list_flows(np.array([[0, 7]])) == [Flow(1, 2, 1)]


def test_propagate_colours_follows_largest_overlap_in_both_directions():
    colours = propagate_colours(OVERLAPS, [1, 2, 3], written_k=2)
    assert colours[1] == [colours[2][1]]
    assert colours[3][1:] == colours[2]
    assert colours[3][0] not in colours[2]
