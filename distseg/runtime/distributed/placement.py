"""Which worker holds which partition, and the tree along which a round reaches those workers."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dask.typing import Key

# Each child costs its parent a send and a receive in every round, and each level adds a network round trip.
MAX_CHILD_COUNT = 2


class Route(NamedTuple):
    """A worker, the partitions that it processes in a round, and the workers to which it forwards the round."""

    address: str
    actor_key: Key
    partition_keys: list[Key]
    children: tuple[Route, ...] = ()

    def iterate_partition_keys(self) -> Iterator[Key]:
        """Yield the partitions of the whole tree, in the order in which a round returns their results."""
        yield from self.partition_keys
        for child in self.children:
            yield from child.iterate_partition_keys()


def build_tree(routes: Sequence[Route]) -> Route:
    """Arrange childless routes in a balanced tree whose root is the first. Neighbours share a subtree."""
    root, *descendants = routes
    child_count = min(MAX_CHILD_COUNT, len(descendants))
    boundaries = [0, *(len(descendants) * (index + 1) // child_count for index in range(child_count))]
    subtrees = (build_tree(descendants[start:stop]) for start, stop in itertools.pairwise(boundaries))
    return root._replace(children=tuple(subtrees))


def plan_moves(
    keys_by_worker: Mapping[str, Sequence[Key]], thread_counts: Mapping[str, int]
) -> dict[tuple[str, str], list[Key]]:
    """Return the keys to move from each source to each target, to even out the partitions per thread.

    Only the workers in `thread_counts` take part. A partition moves only if its source has more load than its target
    would have, so an even placement stays as it is.
    """
    remaining_keys = {address: list(keys_by_worker.get(address, ())) for address in thread_counts}
    partition_counts = {address: len(keys) for address, keys in remaining_keys.items()}

    def get_load(address: str, added_count: int = 0) -> float:
        return (partition_counts[address] + added_count) / thread_counts[address]

    moves: defaultdict[tuple[str, str], list[Key]] = defaultdict(list)
    while thread_counts:
        source = max(thread_counts, key=get_load)
        target = min(thread_counts, key=lambda address: get_load(address, 1))
        if get_load(target, 1) >= get_load(source):
            break
        moves[source, target].append(remaining_keys[source].pop())
        partition_counts[source] -= 1
        partition_counts[target] += 1
    return dict(moves)
