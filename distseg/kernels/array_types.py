"""Array type aliases for the kernels and the engine."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type IntArray = NDArray[np.int64]
type LabelArray = NDArray[np.unsignedinteger[Any]]
type WeightArray = NDArray[np.uint32]
type MaskArray = NDArray[np.uint64]  # Each element holds one bit per lane.
type LimbArray = NDArray[np.uint64]  # The last axis holds the 32-bit limbs of one integer.
type PairArray = NDArray[np.int16]  # (block, 2): two centre indices in ascending order, or twice -1.
type ValueArray = NDArray[Any]  # Pixel or feature values of any numeric dtype.
type SumArray = NDArray[Any]  # Exact sums: int64, or Python integers where they can exceed 2**53.
