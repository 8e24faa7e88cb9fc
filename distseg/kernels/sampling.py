"""Samples that depend on the seed and each pixel's position, and so not on the chunking."""

import numpy as np
from numpy.typing import NDArray

from distseg.core.windows import Shape, Window, get_window_shape
from distseg.kernels.jit import inline_kernel, kernel

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # The increment of SplitMix64.


def compute_sample_mask(window: Window, shape: Shape, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Return a mask of `window`, in a raster of `shape`, in which each pixel is set with the probability `fraction`."""
    mask = np.empty(get_window_shape(window), bool)
    threshold = np.uint64(min(int(fraction * 2**64), 2**64 - 1))
    for plane in np.ndindex(mask.shape[:-2]):
        corner = np.add([span.start for span in window], (*plane, 0, 0))
        _mark_sampled_pixels(
            int(np.ravel_multi_index(tuple(corner), shape)), shape[-1], np.uint64(seed), threshold, mask[plane]
        )
    return mask


@inline_kernel
def _mix_bits(state: np.uint64) -> np.uint64:
    """Apply the output function of SplitMix64."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def _mark_sampled_pixels(
    first_index: int, width: int, seed: np.uint64, threshold: np.uint64, mask: NDArray[np.bool_]
) -> None:
    start = _mix_bits(seed)
    for row in range(mask.shape[0]):
        for column in range(mask.shape[1]):
            position = np.uint64(first_index + row * width + column + 1)
            mask[row, column] = _mix_bits(start + position * GOLDEN_GAMMA) <= threshold
