"""The rule that keeps a few extreme pixels, such as a sensor's hot pixels, from choosing K."""

import numpy as np
from numpy.typing import NDArray

MAX_SWEEP_REPETITIONS = 3
MIN_CLASS_FRACTION = 0.001
# Without this cap, a real class of 500 pixels in a million would be taken for outliers.
MAX_REQUIRED_CLASS_SIZE = 100


def find_outlier_clusters(sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Mark the clusters that hold fewer than min(0.1% of the points, 100) points."""
    return sizes < min(MIN_CLASS_FRACTION * int(sizes.sum()), MAX_REQUIRED_CLASS_SIZE)
