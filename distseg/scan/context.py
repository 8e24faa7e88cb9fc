"""The context of a run, which plans and executes passes over rasters."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.options import ExecutionOptions
from distseg.core.paths import OutputPath, PathLike, S3Path
from distseg.core.progress import create_progress_counter
from distseg.core.raster import Raster
from distseg.core.windows import Halo, Window
from distseg.runtime.planning import ScanPlan, plan_scan
from distseg.runtime.session import Session, open_session
from distseg.scan.accumulator import Accumulator
from distseg.scan.chunk_tasks import ChunkFunction, build_batches, describe_storage
from distseg.scan.lazy_raster import TILE_SIDE, LazyRaster

type States = list[Any]  # One state for each accumulator of a lazy raster.
type Accumulators = Sequence[Accumulator[Any, Any]]


class PassResult[T](NamedTuple):
    batch_results: list[T]
    states: States


@dataclass(frozen=True)
class RunContext:
    session: Session
    options: ExecutionOptions

    def plan_pass(self, raster: Raster, halo: Halo | None = None, tile_side: int = TILE_SIDE) -> ScanPlan:
        """Plan a pass whose chunks consist of whole square tiles."""
        return plan_scan(describe_storage(raster, halo), self.session.resources, self.options.chunks, tile_side)

    def map_chunks[T, U](
        self,
        stage: str,
        raster: Raster,
        map_function: ChunkFunction[T],
        reduce_function: Callable[[Iterable[T]], U],
        halo: Halo | None = None,
        skipped_indices: Collection[int] = (),
    ) -> list[U]:
        """Apply `map_function` to every chunk, and `reduce_function` to each batch of results on its worker.

        The chunks of `skipped_indices`, in the grid of `plan_pass`, are not read.
        """
        plan = self.plan_pass(raster, halo)
        batches = build_batches(raster, halo, plan, map_function, skipped_indices)
        if not batches:
            return []
        count_batch = create_progress_counter(self.options.progress_callback, stage, len(batches))
        with self.session.open_executor(plan.thread_count) as executor:
            return executor.map_items(reduce_function, batches, count_batch)

    def compute_raster[T, U](
        self,
        raster: LazyRaster,
        map_function: Callable[[Window, NDArray[Any]], T],
        reduce_function: Callable[[Iterable[T]], U],
    ) -> PassResult[U]:
        """Compute a lazy raster and its accumulators' states. `map_function` receives each window and its values."""
        process = partial(process_chunk, raster.compute_chunk, raster.accumulators, map_function)
        reduce_batch = partial(_reduce_batch, raster.accumulators, reduce_function)
        batches = self.map_chunks(raster.stage, raster.source, process, reduce_batch, raster.halo)
        states = reduce(partial(merge_states, raster.accumulators), (states for _, states in batches))
        return PassResult([result for result, _ in batches], states)


@contextmanager
def open_context(options: ExecutionOptions, output: PathLike | OutputPath | None = None) -> Iterator[RunContext]:
    """Connect to the threads or the cluster that `options` select."""
    with open_session(options, None if isinstance(output, S3Path) else output) as session:
        yield RunContext(session, options)


def process_chunk[T](
    compute_chunk: ChunkFunction[NDArray[Any]],
    accumulators: Accumulators,
    map_function: Callable[[Window, NDArray[Any]], T],
    chunk: Chunk,
) -> tuple[T, States]:
    """Return the result of `map_function`, and the state of each accumulator, for one chunk of a lazy raster."""
    values = compute_chunk(chunk)
    return map_function(chunk.window, values), [
        accumulator.compute_state(chunk, values) for accumulator in accumulators
    ]


def _reduce_batch[T, U](
    accumulators: Accumulators, reduce_function: Callable[[Iterable[T]], U], batch: Iterable[tuple[T, States]]
) -> tuple[U, States]:
    merged_states: States = []

    def iterate_results() -> Iterator[T]:
        nonlocal merged_states
        for result, states in batch:
            merged_states = merge_states(accumulators, merged_states, states) if merged_states else states
            yield result

    return reduce_function(iterate_results()), merged_states


def merge_states(accumulators: Accumulators, left: States, right: States) -> States:
    return [accumulator.merge_states(*pair) for accumulator, *pair in zip(accumulators, left, right, strict=True)]
