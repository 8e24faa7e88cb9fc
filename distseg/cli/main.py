"""The entry point: process settings, and the translation of errors to exit statuses."""

import atexit
import gc
import os
import signal
import sys
from typing import NoReturn

import click

from distseg.cli.commands import cli
from distseg.core.errors import InputError, RunError, use_command_line_spelling

EXIT_RUN_FAILED = 1
EXIT_BAD_INPUT = 2


def main() -> None:
    _configure_process()
    try:
        cli.main(prog_name="distseg", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(EXIT_BAD_INPUT)
    except click.ClickException as error:
        _exit_with_message(error.format_message(), EXIT_BAD_INPUT)
    except InputError as error:
        _exit_with_message(str(error), EXIT_BAD_INPUT)
    except click.Abort:
        _exit_with_message("interrupted; the same command resumes the run.", 128 + signal.SIGINT)
    except (RunError, OSError, MemoryError) as error:
        _exit_with_message(f"the run failed: {error or 'out of memory'}", EXIT_RUN_FAILED)


def _configure_process() -> None:
    use_command_line_spelling()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # The run has its own threads, and BLAS would start one more for every core of the node.
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    # Collections during the imports, and the last one at exit, are a large part of a small run and free nothing.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # SystemExit unwinds the stack, which removes temporary files and closes a cluster.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _exit_with_message(message: str, status: int) -> NoReturn:
    click.echo(f"distseg: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
