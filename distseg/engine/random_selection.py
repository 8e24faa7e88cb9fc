"""Seeded draws of points that depend neither on the partitioning nor on whether the pixels were counted.

The points are ordered by a hash of their values, and each has an integer *mass*. A draw is an offset into the
cumulative mass, located by histograms over successively more bits of the hash.
"""

import math
import random
from collections.abc import Iterator

import numpy as np

from distseg.engine.backends.cpu.hashing import (
    BUCKET_BITS,
    HashPrefix,
    MassFunction,
    compute_bucket_masses,
    compute_masses,
    find_distinct_points,
    sum_hashes,
)
from distseg.engine.dataset import PartitionedPoints
from distseg.kernels.array_types import FloatArray, IntArray
from distseg.kernels.blocks import IndexedBlocks, pack_points

MAX_TOTAL_MASS = 2.0**62


def draw_initial_centres(
    dataset: PartitionedPoints, seed: int, is_distance_weighted: bool, diameter: float
) -> Iterator[FloatArray]:
    """Yield distinct points until none is left. `diameter` bounds the distance between any two.

    Each pixel is equally likely or, if `is_distance_weighted`, as likely as its squared distance to the nearest
    earlier draw, which is k-means++ (Arthur and Vassilvitskii, 2007).
    """
    generator = random.Random(seed)  # Python guarantees that the sequence of `random` never changes.
    mass_function = MassFunction(np.empty((0, len(dataset.metric.origin))), np.inf, 1)
    max_squared_distance_sum = dataset.size.pixel_count * diameter**2 or 1.0
    while True:
        bucket_masses = dataset.reduce_partitions(compute_bucket_masses, dataset.metric, mass_function, HashPrefix())
        if not (total_mass := int(bucket_masses.sum())):
            return
        offset = min(total_mass - 1, int(generator.random() * total_mass))
        point = _find_point(dataset, mass_function, bucket_masses, offset)
        yield point
        max_squared_distance_sum = total_mass / mass_function.scale or max_squared_distance_sum
        mass_function = mass_function._replace(centres=np.vstack([mass_function.centres, point]))
        if is_distance_weighted:
            scale = math.ldexp(MAX_TOTAL_MASS, -math.frexp(max_squared_distance_sum)[1])
            mass_function = mass_function._replace(scale=scale, max_mass=MAX_TOTAL_MASS)


def hash_points(dataset: PartitionedPoints) -> int:
    """Return a 64-bit hash of the pixels' values that does not depend on their order."""
    return dataset.reduce_partitions(sum_hashes) % 2**64


def _find_point(
    dataset: PartitionedPoints, mass_function: MassFunction, bucket_masses: IntArray, offset: int
) -> FloatArray:
    prefix = HashPrefix()
    while True:
        bucket, offset = _locate_offset(bucket_masses, offset)
        prefix = HashPrefix(prefix.value << BUCKET_BITS | bucket, prefix.bit_count + BUCKET_BITS)
        if dataset.size.point_count >> prefix.bit_count <= dataset.tuning.max_gathered_draw_count:
            break
        bucket_masses = dataset.reduce_partitions(compute_bucket_masses, dataset.metric, mass_function, prefix)
    matches = dataset.map_partitions(find_distinct_points, prefix)
    hashes, values, pixel_counts = map(np.concatenate, zip(*matches, strict=True))
    order = hashes.argsort()
    masses = compute_masses(IndexedBlocks(pack_points(values[order])), dataset.metric, mass_function)
    index, _ = _locate_offset(masses.reshape(-1)[: len(order)] * pixel_counts[order], offset)
    point: FloatArray = values[order[index]] + dataset.metric.origin
    return point


def _locate_offset(masses: IntArray, offset: int) -> tuple[int, int]:
    """Return the index of the mass that contains `offset`, and the offset within that mass."""
    ends = masses.cumsum()
    index = int(np.searchsorted(ends, offset, "right"))
    return index, offset - int(ends[index] - masses[index])
