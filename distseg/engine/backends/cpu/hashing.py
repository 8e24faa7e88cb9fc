"""Hashes of points, and the integer masses by which `random_selection` draws them."""

from typing import NamedTuple

import numpy as np

from distseg.engine.backends.cpu.assignment import assign_clusters
from distseg.engine.backends.cpu.distances import (
    CostBuffers,
    MetricFields,
    allocate_cost_buffers,
    compute_assigned_costs,
)
from distseg.kernels.array_types import FloatArray, IntArray, LabelArray, MaskArray, ValueArray, WeightArray
from distseg.kernels.blocks import IndexedBlocks
from distseg.kernels.jit import inline_kernel, kernel
from distseg.kernels.lanes import BLOCK_SIZE
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.sampling import GOLDEN_GAMMA

type _MassInputs = tuple[LabelArray, MetricFields, FloatArray, float, float, CostBuffers]

BUCKET_BITS = 10  # The bits of the hash that one histogram resolves.
INITIAL_MATCH_CAPACITY = 2**14


class MassFunction(NamedTuple):
    """A pixel's mass is its squared distance to the nearest centre times `scale`, rounded up, at most `max_mass`."""

    centres: FloatArray
    scale: float
    max_mass: float


class HashPrefix(NamedTuple):
    """The leading `bit_count` bits of a hash."""

    value: int = 0
    bit_count: int = 0


def compute_masses(points: IndexedBlocks, metric: DistanceMetric, mass_function: MassFunction) -> IntArray:
    """Return the mass of one pixel at each point, of shape (block, BLOCK_SIZE)."""
    blocks = points.blocks
    masses = np.empty((len(blocks.sizes), BLOCK_SIZE), np.int64)
    _store_masses(blocks.values, blocks.sizes, _prepare_mass_inputs(points, metric, mass_function), masses)
    return masses


def compute_bucket_masses(
    points: IndexedBlocks, metric: DistanceMetric, mass_function: MassFunction, prefix: HashPrefix
) -> IntArray:
    """Return the total mass of the points whose hash starts with `prefix`, by the next `BUCKET_BITS` bits."""
    bucket_masses = np.zeros(2**BUCKET_BITS, np.int64)
    buffers = np.empty(BLOCK_SIZE, np.uint64), np.empty((1, BLOCK_SIZE), np.int64)
    inputs = _prepare_mass_inputs(points, metric, mass_function)
    _sum_bucket_masses(*points.blocks[:3], inputs, *prefix, *buffers, bucket_masses)
    return bucket_masses


def find_distinct_points(points: IndexedBlocks, prefix: HashPrefix) -> tuple[MaskArray, ValueArray, IntArray]:
    """Return the distinct hashes that start with `prefix`, their (point, band) values, and their pixel counts."""
    blocks = points.blocks
    match_count = INITIAL_MATCH_CAPACITY
    matches = np.empty((0, 2), np.uint64)
    while match_count > len(matches):
        matches = np.empty((match_count, 2), np.uint64)
        match_count = _list_matches(blocks.values, blocks.sizes, *prefix, np.empty(BLOCK_SIZE, np.uint64), matches)
    block, position = np.divmod(matches[:match_count, 1].astype(np.intp), BLOCK_SIZE)
    hashes, first, inverse = np.unique(matches[:match_count, 0], return_index=True, return_inverse=True)
    pixel_counts = np.bincount(inverse, None if blocks.weights is None else blocks.weights[block, position])
    return hashes, blocks.values[block[first], :, position[first]], pixel_counts.astype(np.int64)


def sum_hashes(points: IndexedBlocks) -> int:
    """Return the sum of the hashes of all pixels, modulo 2**64."""
    return int(_sum_hashes(*points.blocks[:3], np.empty(BLOCK_SIZE, np.uint64)))


def _prepare_mass_inputs(points: IndexedBlocks, metric: DistanceMetric, mass_function: MassFunction) -> _MassInputs:
    centres, scale, max_mass = mass_function
    labels = assign_clusters(points, metric, centres) if len(centres) else np.empty((0, BLOCK_SIZE), np.uint8)
    return labels, (*metric,), centres, scale, float(max_mass), allocate_cost_buffers()


@inline_kernel
def _hash_block(values: ValueArray, block: int, hashes: MaskArray) -> None:
    for position in range(BLOCK_SIZE):
        hashes[position] = GOLDEN_GAMMA
    for band in range(values.shape[1]):
        for position in range(BLOCK_SIZE):
            product = (hashes[position] + values[block, band, position]) * GOLDEN_GAMMA
            hashes[position] = product ^ (product >> np.uint64(29))


@inline_kernel
def _has_prefix(point_hash: np.uint64, prefix: int, bit_count: int) -> bool:
    # One shift by 64 bits, for an empty prefix, would be undefined.
    return bool(point_hash >> np.uint64(1) >> np.uint64(63 - bit_count) == np.uint64(prefix))


@inline_kernel
def _store_block_masses(
    values: ValueArray, block: int, size: int, inputs: _MassInputs, masses: IntArray, row: int
) -> None:
    labels, metric, centres, scale, max_mass, buffers = inputs
    if len(centres):
        compute_assigned_costs(values, block, size, labels, metric, centres, buffers)
    for position in range(size):
        cost = buffers[2][position] if len(centres) else 1.0
        squared_distance = cost * cost if metric[2] else cost
        masses[row, position] = np.int64(np.ceil(min(squared_distance * scale, max_mass))) if cost > 0 else 0


@kernel
def _store_masses(values: ValueArray, sizes: IntArray, inputs: _MassInputs, masses: IntArray) -> None:
    for block in range(len(sizes)):
        _store_block_masses(values, block, sizes[block], inputs, masses, block)


@kernel
def _sum_bucket_masses(
    values: ValueArray,
    weights: WeightArray | None,
    sizes: IntArray,
    inputs: _MassInputs,
    prefix: int,
    bit_count: int,
    hashes: MaskArray,
    masses: IntArray,
    bucket_masses: IntArray,
) -> None:
    for block in range(len(sizes)):
        _hash_block(values, block, hashes)
        _store_block_masses(values, block, sizes[block], inputs, masses, 0)
        for position in range(sizes[block]):
            if _has_prefix(hashes[position], prefix, bit_count):
                bucket = hashes[position] << np.uint64(bit_count) >> np.uint64(64 - BUCKET_BITS)
                weight = 1 if weights is None else np.int64(weights[block, position])
                bucket_masses[bucket] += masses[0, position] * weight


@kernel
def _list_matches(
    values: ValueArray, sizes: IntArray, prefix: int, bit_count: int, hashes: MaskArray, matches: MaskArray
) -> int:
    """Count the points whose hash has the prefix, and store the hash and flat index of as many as fit."""
    match_count = 0
    for block in range(len(sizes)):
        _hash_block(values, block, hashes)
        for position in range(sizes[block]):
            if _has_prefix(hashes[position], prefix, bit_count):
                if match_count < len(matches):
                    matches[match_count, 0] = hashes[position]
                    matches[match_count, 1] = block * BLOCK_SIZE + position
                match_count += 1
    return match_count


@kernel
def _sum_hashes(values: ValueArray, weights: WeightArray | None, sizes: IntArray, hashes: MaskArray) -> np.uint64:
    total = np.uint64(0)
    for block in range(len(sizes)):
        _hash_block(values, block, hashes)
        for position in range(sizes[block]):
            total += hashes[position] * np.uint64(1 if weights is None else weights[block, position])
    return total
