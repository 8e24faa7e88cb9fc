"""The principal axes of a partition, and the bounding boxes of its blocks along them.

Bands are correlated, so neighbouring centres differ mostly along the first few principal axes. A block that is thin
along those, and long along the others, is seldom cut by a bisector.
"""

from typing import NamedTuple

import numpy as np

from distseg.kernels import simd
from distseg.kernels.array_types import Float32Array, FloatArray, ValueArray
from distseg.kernels.jit import vector_kernel
from distseg.kernels.lanes import BLOCK_SIZE, LANE_COUNT
from distseg.kernels.metric import DistanceMetric

MAX_AXIS_COUNT = 13
SAMPLE_SIZE = 2048
SUBSPACE_ITERATION_COUNT = 4
MAX_RESIDUAL_FRACTION = 0.05  # With more of the variance outside the axes, boxes along the bands prune more.
# A bisector's normal has, along each axis, a component that is about proportional to this power of the deviation.
DEVIATION_EXPONENT = 0.75
MIN_SPLIT_WEIGHT = 0.02
FLOAT64_MARGIN = 2.0**-36  # This exceeds the relative error of a float64 projection, and of the axes' orthonormality.
MIN_PADDING = 1e-25  # This exceeds the error of a float32 projection whose coefficients underflow.


class PrincipalAxes(NamedTuple):
    """Orthonormal axes in the space of weighted features."""

    vectors: FloatArray  # (axis, band)
    offset: FloatArray  # (band,): the stored values that project to zero, which are integers
    split_weights: FloatArray  # (axis,): how much a block's width along each axis matters


class ProjectedBoxes(NamedTuple):
    """The bounding boxes of blocks along principal axes, rounded outwards to integers.

    With fewer axes than bands, one more coordinate bounds the distance of the points from the span of the axes.
    """

    vectors: FloatArray  # (axis, band)
    offset: FloatArray  # (band,)
    origin: FloatArray  # (coordinate,): a value `v` of `boxes` stands for `(v + origin) * steps`
    steps: FloatArray  # (coordinate,)
    boxes: ValueArray  # (block, 2, coordinate)

    @property
    def nbytes(self) -> int:
        return self.boxes.nbytes

    def project_centres(
        self, metric: DistanceMetric, centres: FloatArray, radii: FloatArray
    ) -> tuple[DistanceMetric, FloatArray, FloatArray]:
        """Return the metric of `boxes`, and the balls around the projected centres that contain the given balls."""
        positions = (centres - (metric.origin + self.offset)) * metric.feature_weights
        coordinates = np.zeros((len(centres), len(self.steps)))
        coordinates[:, : len(self.vectors)], residuals = _project_positions(positions, self.vectors)
        return DistanceMetric(self.origin, self.steps), coordinates / self.steps, radii + residuals


def estimate_principal_axes(values: ValueArray, point_count: int, feature_weights: FloatArray) -> PrincipalAxes | None:
    """Return the leading axes of a sample of (block, band, BLOCK_SIZE) `values`, or None if they explain too little."""
    blocks, positions = np.divmod(np.arange(0, point_count, point_count // SAMPLE_SIZE | 1), BLOCK_SIZE)
    points = values[blocks, :, positions]
    offset = np.rint(points.mean(axis=0))
    sample = (points - offset) * feature_weights
    # Subspace iteration takes time linear in the band count, which an eigendecomposition does not.
    vectors = np.cos(np.outer(np.arange(min(len(offset), MAX_AXIS_COUNT)), np.arange(len(offset))))
    for _ in range(SUBSPACE_ITERATION_COUNT):
        images = np.einsum("pb,pa->ba", sample, np.einsum("pb,ab->pa", sample, vectors))
        vectors = np.ascontiguousarray(np.linalg.qr(images).Q.T)
    variances = np.square(np.einsum("pb,ab->pa", sample, vectors)).sum(axis=0)
    if variances.sum() <= (1 - MAX_RESIDUAL_FRACTION) * np.square(sample).sum():
        return None
    split_weights = (variances / variances.max()) ** (DEVIATION_EXPONENT / 2)
    return PrincipalAxes(vectors, offset, np.maximum(split_weights, MIN_SPLIT_WEIGHT))


def compute_projected_boxes(
    values: ValueArray, boxes: ValueArray, axes: PrincipalAxes, feature_weights: FloatArray
) -> ProjectedBoxes:
    """Return the boxes along `axes` of the blocks `values`, given their `boxes` along the bands."""
    axis_count, band_count = axes.vectors.shape
    extremes = np.empty((2, len(values), axis_count), np.float32)
    _find_projected_extremes(values, boxes, (axes.vectors * feature_weights).astype(np.float32), extremes)
    corners, residuals = _project_positions((boxes[:, 0] - axes.offset) * feature_weights, axes.vectors)
    diagonals = _compute_norms((boxes[:, 1] - boxes[:, 0]) * feature_weights)
    # The absolute terms of a projection onto a unit vector add up to at most the diagonal.
    padding = (band_count + 16) * np.finfo(np.float32).eps * diagonals + FLOAT64_MARGIN * _compute_norms(corners)
    padding += FLOAT64_MARGIN * residuals + MIN_PADDING
    lower = corners + extremes[0] - padding[:, None]
    upper = corners + extremes[1] + padding[:, None]
    if axis_count < band_count:
        lower = np.column_stack([lower, np.zeros(len(lower))])
        upper = np.column_stack([upper, residuals + diagonals + padding])

    dtype = np.promote_types(values.dtype, np.uint16)
    # Steps that are powers of two make the divisions exact.
    steps = np.ldexp(1.0, np.frexp((upper.max(axis=0) - lower.min(axis=0)) / (np.iinfo(dtype).max - 2))[1])
    origin = np.floor(lower.min(axis=0) / steps)
    rounded = np.empty((len(values), 2, len(steps)), dtype)
    rounded[:, 0] = np.floor(lower / steps) - origin
    rounded[:, 1] = np.ceil(upper / steps) - origin
    return ProjectedBoxes(axes.vectors, axes.offset, origin, steps, rounded)


def _project_positions(positions: FloatArray, vectors: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the coordinates of (point, band) `positions`, and upper bounds on their distances from the projections."""
    coordinates = np.einsum("pb,ab->pa", positions, vectors)
    residuals = FLOAT64_MARGIN * _compute_norms(positions)
    if len(vectors) < positions.shape[1]:
        residuals += _compute_norms(positions - np.einsum("pa,ab->pb", coordinates, vectors))
    return coordinates, residuals


def _compute_norms(rows: FloatArray) -> FloatArray:
    norms: FloatArray = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


@vector_kernel
def _find_projected_extremes(
    values: ValueArray, boxes: ValueArray, coefficients: Float32Array, extremes: Float32Array
) -> None:
    """Store the minimum and the maximum of each block's projections, relative to the lower corner of its box."""
    for block in range(len(values)):
        for axis in range(len(coefficients)):
            minimum = simd.fill_vector(np.float32(np.inf), LANE_COUNT)
            maximum = simd.fill_vector(np.float32(-np.inf), LANE_COUNT)
            for start in range(0, BLOCK_SIZE, LANE_COUNT):
                projections = simd.fill_vector(np.float32(0), LANE_COUNT)
                for band in range(values.shape[1]):
                    offsets = simd.load_vector(values, (block, band, start), LANE_COUNT) - boxes[block, 0, band]
                    projections += simd.convert_deinterleaved(offsets) * coefficients[axis, band]
                minimum = min(projections, minimum)
                maximum = max(projections, maximum)
            extremes[0, block, axis] = simd.reduce_min(minimum)
            extremes[1, block, axis] = simd.reduce_max(maximum)
