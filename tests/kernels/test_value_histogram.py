import numpy as np

from distseg.kernels.value_histogram import count_values, extract_weighted_points


def test_count_values_carries_beyond_one_byte():
    points = np.repeat(np.array([[1, 2], [255, 0]], np.uint8), [1000, 256], axis=0)
    histogram = np.zeros(2**16, np.uint32)
    count_values([points[:300], points[300:]], histogram)
    values, weights = extract_weighted_points(histogram, range(16), 2, np.dtype(np.uint8))
    assert (values.tolist(), weights.tolist()) == ([[1, 2], [255, 0]], [1000, 256])


def test_extract_weighted_points_splits_a_count_beyond_32_bits():
    histogram = np.zeros(256, np.uint64)
    histogram[[3, 9]] = 2**33 + 5, 7
    points, weights = extract_weighted_points(histogram, range(1), 1, np.dtype(np.uint8))
    np.testing.assert_array_equal(np.bincount(points[:, 0], weights, 256), histogram)
