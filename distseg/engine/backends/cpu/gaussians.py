"""Assignment of points to Gaussian classes, and the exact sums from which those are estimated.

Costs are computed in float64, by fused multiply-adds in a fixed order, so a point's class depends on nothing but its
values.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import extending

from distseg.kernels import simd
from distseg.kernels.array_types import FloatArray, IntArray, LabelArray, LimbArray, MaskArray, ValueArray, WeightArray
from distseg.kernels.blocks import (
    MEMBER_ROW,
    PointBlocks,
    allocate_class_masks,
    allocate_selector,
    expand_member_masks,
    find_next_class,
    start_class_iteration,
)
from distseg.kernels.jit import inline_kernel, vector_kernel
from distseg.kernels.lanes import BLOCK_SIZE, allocate_aligned
from distseg.kernels.multiprecision import (
    TERM_COUNT,
    add_limb_vectors,
    add_terms,
    allocate_limbs,
    convert_to_integers,
    create_limb_vectors,
)
from distseg.kernels.statistics import compute_class_totals
from distseg.kernels.vector_type import emit_call, format_intrinsic_name
from distseg.method.classifiers import Gaussians
from distseg.method.refinement import ClassProducts

COST_LANE_COUNT = 32
LABEL_ROW, MARGIN_ROW = range(2)  # The rows of the buffer of `_classify_blocks`.
_extending: Any = extending  # Its stubs count the typing context as an argument of an intrinsic.
_intrinsic: Callable[[Callable[..., Any]], Any] = _extending.intrinsic
_NO_MARGINS = np.empty((0, 0))


def assign_gaussian_labels(
    values: ValueArray,
    origin: FloatArray,
    gaussians: Gaussians,
    label_values: LabelArray,
    margins: FloatArray = _NO_MARGINS,
) -> LabelArray:
    """Return the element of `label_values` for the class of each point of (block, feature, BLOCK_SIZE) `values`.

    If `margins` is given, it receives how much more the best class of another label costs. Both have the shape
    (block, BLOCK_SIZE).
    """
    labels = np.empty((len(values), BLOCK_SIZE), label_values.dtype)
    planes = allocate_aligned((len(origin), BLOCK_SIZE), np.float64)
    rows = allocate_aligned((2, BLOCK_SIZE), np.float64)
    factors = np.tril(gaussians.factors)
    offsets = -(factors * gaussians.means[:, None]).sum(axis=2)
    parameters = np.ascontiguousarray(factors), np.ascontiguousarray(offsets), gaussians.biases
    _classify_blocks(values, origin, *parameters, label_values.astype(np.float64), planes, rows, labels, margins)
    return labels


def compute_class_products(blocks: PointBlocks, labels: LabelArray, k: int) -> ClassProducts:
    """Return the sums of each class. `labels` has shape (block, BLOCK_SIZE)."""
    feature_count = blocks.values.shape[1]
    limbs = allocate_limbs(k, feature_count**2)
    _sum_class_products(*blocks[:3], labels, allocate_class_masks(), allocate_selector(blocks), limbs)
    products = convert_to_integers(limbs).reshape(k, feature_count, feature_count)
    return ClassProducts(compute_class_totals(blocks, labels, k).astype(object), products + np.tril(products, -1).mT)


@vector_kernel
def _classify_blocks(
    values: ValueArray,
    origin: FloatArray,
    factors: FloatArray,
    offsets: FloatArray,
    biases: FloatArray,
    label_values: FloatArray,
    planes: FloatArray,
    rows: FloatArray,
    labels: LabelArray,
    margins: FloatArray,
) -> None:
    for block in range(len(values)):
        for feature in range(len(origin)):
            feature_origin = origin[feature]
            for point in range(BLOCK_SIZE):
                planes[feature, point] = values[block, feature, point] + feature_origin
        for start in range(0, BLOCK_SIZE, COST_LANE_COUNT):
            own_labels = simd.fill_vector(label_values[0], COST_LANE_COUNT)
            own_costs = simd.fill_vector(np.inf, COST_LANE_COUNT)
            other_costs = own_costs  # The least cost of any class with another label.
            for index in range(len(biases)):
                costs = _compute_costs(planes, start, factors[index], offsets[index], biases[index])
                label = label_values[index]
                is_better = costs < own_costs
                if len(margins):
                    larger_costs = simd.select_lanes(is_better, own_costs, costs)
                    is_next = (larger_costs < other_costs) & ~(own_labels == label)
                    other_costs = simd.select_lanes(is_next, larger_costs, other_costs)
                own_labels = simd.select_lanes(is_better, label, own_labels)
                own_costs = simd.select_lanes(is_better, costs, own_costs)
            simd.store_vector(rows, (LABEL_ROW, start), own_labels)
            simd.store_vector(rows, (MARGIN_ROW, start), other_costs - own_costs)
        for point in range(BLOCK_SIZE):
            labels[block, point] = np.int32(rows[LABEL_ROW, point])
        if len(margins):
            for point in range(BLOCK_SIZE):
                margins[block, point] = rows[MARGIN_ROW, point]


@inline_kernel
def _compute_costs(planes: FloatArray, start: int, factor: FloatArray, offset: FloatArray, bias: float) -> simd.Vector:
    """Return ``|factor @ x + offset|² + bias`` for the points x of one vector. `factor` is lower triangular."""
    costs = simd.fill_vector(bias, COST_LANE_COUNT)
    for row in range(len(offset)):
        terms = simd.fill_vector(offset[row], COST_LANE_COUNT)
        for column in range(row + 1):
            weights = simd.fill_vector(factor[row, column], COST_LANE_COUNT)
            terms = _multiply_add(simd.load_vector(planes, (column, start), COST_LANE_COUNT), weights, terms)
        costs = _multiply_add(terms, terms, costs)
    return costs


@_intrinsic
def _multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend` with one rounding. The vector operators leave the fusing to the compiler."""
    name = format_intrinsic_name("fma", left)
    return left(left, right, addend), lambda _, builder, __, values: emit_call(builder, name, values[0].type, *values)


@vector_kernel
def _sum_class_products(
    values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    labels: LabelArray,
    masks: MaskArray,
    selector: ValueArray,
    sums: LimbArray,
) -> None:
    feature_count = values.shape[1]
    for block in range(len(sizes)):
        start_class_iteration(sizes[block], masks)
        label, member_count = find_next_class(labels, block, masks)
        while member_count:
            expand_member_masks(masks, MEMBER_ROW, selector)
            for row in range(feature_count):
                for column in range(row + 1):
                    limbs = create_limb_vectors()
                    for start in range(0, len(selector), TERM_COUNT):
                        selected = simd.load_vector(selector, (start,), TERM_COUNT)
                        left = simd.load_vector(values, (block, row, start), TERM_COUNT) & selected
                        right = simd.load_vector(values, (block, column, start), TERM_COUNT)
                        products = simd.convert_vector(left, np.uint64) * simd.convert_vector(right, np.uint64)
                        limbs = add_terms(limbs, products, weights, (block, start))
                    add_limb_vectors(sums, label, row * feature_count + column, limbs)
            label, member_count = find_next_class(labels, block, masks)
