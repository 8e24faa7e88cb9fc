"""The interface of statistics that are gathered in the pass that computes the labels."""

from typing import Any, Protocol

from numpy.typing import NDArray

from distseg.core.chunk import Chunk


class Accumulator[State, Result](Protocol):
    """A reduction over labelled chunks, whose result does not depend on the chunking."""

    def compute_state(self, chunk: Chunk, labels: NDArray[Any]) -> State:
        """Return the state of one chunk. `labels` has the chunk's shape."""

    def merge_states(self, left: State, right: State) -> State:
        """Combine two states. The order and grouping of the calls must not change the result."""

    def finalize_state(self, state: State) -> Result:
        """Turn the state of the whole raster into the result."""
