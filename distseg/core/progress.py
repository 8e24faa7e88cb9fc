"""The progress that a run reports to its caller."""

import itertools
from collections.abc import Callable
from typing import NamedTuple


class Status(NamedTuple):
    """The state of a run, as passed to the ``progress`` callback.

    Attributes
    ----------
    stage : str
        The current stage, such as "reading", "sweeping" or "labelling".
    done : float
        The finished fraction of that stage, from 0 to 1.
    k, iteration : int or None
        The current K and its iteration count, during the sweep.
    """

    stage: str
    done: float
    k: int | None = None
    iteration: int | None = None


type ProgressCallback = Callable[[Status], None]


def create_progress_counter(callback: ProgressCallback, stage: str, step_count: int) -> Callable[[], None]:
    """Report the start of a stage, and return a thread-safe function that reports one finished step."""
    finished_steps = itertools.count(1)
    callback(Status(stage, 0))
    return lambda: callback(Status(stage, next(finished_steps) / step_count))
