"""The distribution of a machine's GPUs among the processes that use them."""

import getpass
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def claim_device(identifiers: Sequence[str], directory: Path | None = None) -> tuple[int, BaseFileLock | None]:
    """Return the index of the GPU that the fewest of this user's processes have claimed, and the claim.

    A claim is a file lock in `directory`, by default the temporary one. It needs no coordinator, so it also serves
    workers that start late, and it ends with its process.
    """
    if len(identifiers) == 1:
        return 0, None
    directory = directory or Path(tempfile.gettempdir())
    for attempt in itertools.count():
        rank, index = divmod(attempt, len(identifiers))
        lock = FileLock(directory / f"distseg-{getpass.getuser()}-{identifiers[index]}-{rank}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return index, lock
    raise AssertionError
