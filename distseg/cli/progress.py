"""Progress and notes, on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import click
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn

from distseg.core.progress import ProgressCallback, Status

LINE_INTERVAL_SECONDS = 10


class _CallbackHandler(logging.Handler):
    def __init__(self, callback: Callable[[str], None]) -> None:
        super().__init__()
        self.callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        self.callback(record.getMessage())


@contextmanager
def _forward_log_messages(callback: Callable[[str], None]) -> Iterator[None]:
    handler = _CallbackHandler(callback)
    logger = logging.getLogger("distseg")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def capture_log_messages() -> Iterator[list[str]]:
    """Yield a list that receives the notes of the run."""
    notes: list[str] = []
    with _forward_log_messages(notes.append):
        yield notes


@contextmanager
def display_progress(quiet: bool, skip_short_stages: bool = False) -> Iterator[ProgressCallback | None]:
    """Yield a callback that draws a bar on a terminal, and prints plain lines elsewhere."""
    # A root handler keeps the libraries' own logs from the user.
    logging.basicConfig(handlers=[logging.NullHandler()])
    if quiet:
        yield None
        return
    display = _display_bar() if sys.stderr.isatty() else nullcontext(_LinePrinter(skip_short_stages))
    # `sys.stderr` is looked up for each note, because the bar redirects it.
    with _forward_log_messages(lambda note: print(note, file=sys.stderr)), display as callback:
        yield callback


class _StatusFormatter:
    """Formats a status, with the remaining time at the stage's average rate."""

    stage: str
    start_time: float
    finished_fraction: float
    estimated_end_time: float

    def __init__(self) -> None:
        self._start_stage("")

    def format_status(self, status: Status) -> str:
        now = time.monotonic()
        if status.stage != self.stage or status.done < self.finished_fraction:
            self._start_stage(status.stage)
        if status.done > max(self.finished_fraction, 0.01):
            self.finished_fraction = status.done
            self.estimated_end_time = self.start_time + (now - self.start_time) / status.done
        parts = [f"K = {status.k}, iteration {status.iteration}"] if status.k else []
        if self.estimated_end_time and status.done < 1:
            minutes, seconds = divmod(round(max(1, self.estimated_end_time - now)), 60)
            parts.append(f"about {minutes}:{seconds:02} left")
        return ", ".join(parts)

    def _start_stage(self, stage: str) -> None:
        self.stage = stage
        self.start_time = time.monotonic()
        self.finished_fraction = 0.0
        self.estimated_end_time = 0.0


class _LinePrinter:
    def __init__(self, skip_short_stages: bool) -> None:
        self.skip_short_stages = skip_short_stages
        self.formatter = _StatusFormatter()
        self.stage = ""
        self.last_print_time = 0.0

    def __call__(self, status: Status) -> None:
        detail = self.formatter.format_status(status)
        if status.stage != self.stage:
            if not self.skip_short_stages:
                click.echo(status.stage, err=True)
        elif time.monotonic() - self.last_print_time > LINE_INTERVAL_SECONDS:
            click.echo(f"{status.stage} {status.done:.0%} {detail}".rstrip(), err=True)
        else:
            return
        self.stage = status.stage
        self.last_print_time = time.monotonic()


@contextmanager
def _display_bar() -> Iterator[ProgressCallback]:
    columns = (TextColumn("{task.description:<10}"), BarColumn(24), TextColumn("{task.fields[detail]}"))
    formatter = _StatusFormatter()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("opening", total=1, detail="")
        yield lambda status: bar.update(
            task, description=status.stage, completed=status.done, detail=formatter.format_status(status)
        )
