"""The errors that distseg raises on purpose, and the spelling of options in their messages."""

import errno
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_NO_VALUE = object()
_is_command_line = False
_is_caller_command_line: ContextVar[bool] = ContextVar("is_caller_command_line")


class InputError(ValueError):
    """Bad input or impossible options. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """The input was valid, but the machine, the network or the cluster could not finish the work."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def use_command_line_spelling() -> None:
    """Make `format_option` spell options as flags in all threads of this process."""
    global _is_command_line
    _is_command_line = True


def is_command_line_spelling() -> bool:
    return _is_caller_command_line.get(_is_command_line)


@contextmanager
def override_spelling(is_command_line: bool) -> Iterator[None]:
    """Spell options in this thread as another process does, such as the client of a worker's task."""
    token = _is_caller_command_line.set(is_command_line)
    try:
        yield
    finally:
        _is_caller_command_line.reset(token)


def format_option(name: str, value: object = _NO_VALUE) -> str:
    """Spell an option as the caller would: ``k_max=30`` in Python, ``--k-max 30`` on the command line."""
    if not is_command_line_spelling():
        return f"{name}=" if value is _NO_VALUE else f"{name}={value!r}"
    flag = format_flag(name)
    return flag if value is _NO_VALUE or value is True else f"{flag} {shlex.quote(str(value))}"


def format_flag(name: str) -> str:
    """Return the command-line flag of the option `name`."""
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
