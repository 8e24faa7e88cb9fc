"""The hidden local directory of each output, which holds its lock, its temporary files and its checkpoint.

A workspace outlives its run only if it has a checkpoint, or if the run is killed. The next run removes it.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

lazy from filelock import FileLock, Timeout

from distseg.core.errors import InputError, is_disk_full
from distseg.core.paths import OutputPath, S3Path, get_output_directory
from distseg.io.file_state import HIDDEN_PREFIX

TEMPORARY_PREFIX = "draft-"
WORK_DIRECTORY_FILE = "work-directory"  # Holds the path of the checkpoint's part in another directory.
OWNER_ONLY = 0o700  # Temporary files and checkpoints hold pixels of the input.


@dataclass(frozen=True)
class Workspace:
    target: OutputPath
    path: Path

    @classmethod
    def from_target(cls, target: OutputPath) -> Self:
        if isinstance(target, S3Path):
            return cls(target, Path(tempfile.gettempdir(), get_hidden_name(f"{Path.home()} {target}")))
        return cls(target, get_output_directory(target).absolute() / get_hidden_name(target.name))

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoint"

    @contextmanager
    def acquire_lock(self) -> Iterator[Path]:
        """Yield a new temporary directory, since the workers of a killed run may still write to theirs."""
        lock_path = self.path / "lock"
        lock = FileLock(lock_path, blocking=False)
        try:
            self._create_directory()
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is writing {self.target}; wait for it, or choose another name.") from None
        except OSError as error:
            if is_disk_full(error):
                raise
            raise InputError(
                f"{self.target} cannot be written ({error.strerror}); choose a directory that exists and is writable."
            ) from error
        try:
            self.remove_temporary_directories()
            yield Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=self.path))
        finally:
            self.remove_temporary_directories()
            with suppress(OSError):
                self.checkpoint_directory.rmdir()
            with suppress(OSError):
                lock_path.unlink()  # A process that has the file open notices that it is gone, and creates another.
            lock.release()
            with suppress(OSError):
                self.path.rmdir()

    def remove_temporary_directories(self) -> None:
        for directory in self.path.glob(f"{TEMPORARY_PREFIX}*"):
            shutil.rmtree(directory, ignore_errors=True)

    def create_checkpoint_directory(self) -> Path:
        self.checkpoint_directory.mkdir(OWNER_ONLY, exist_ok=True)
        return self.checkpoint_directory

    def create_work_directory(self, parent: Path | None) -> Path:
        """Create the checkpoint's directory for large files, in `parent` if one is given. It replaces any other."""
        self.remove_work_directory()
        directory = self.create_checkpoint_directory() / "points"
        if parent:
            directory = parent.absolute() / get_hidden_name(os.path.realpath(self.checkpoint_directory))
            (self.checkpoint_directory / WORK_DIRECTORY_FILE).write_bytes(os.fsencode(directory))
            shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(OWNER_ONLY, exist_ok=True)
        return directory

    def remove_work_directory(self) -> None:
        for directory in (self.checkpoint_directory / "points", *self._find_external_directory()):
            shutil.rmtree(directory, ignore_errors=True)
        (self.checkpoint_directory / WORK_DIRECTORY_FILE).unlink(missing_ok=True)

    def remove_checkpoint(self) -> None:
        self.remove_work_directory()
        shutil.rmtree(self.checkpoint_directory, ignore_errors=True)

    def list_checkpoint_directories(self) -> list[Path]:
        """Return the directories that hold a checkpoint."""
        return [self.path, *self._find_external_directory()] if any(self.checkpoint_directory.glob("*")) else []

    def _find_external_directory(self) -> list[Path]:
        try:
            directory = Path(os.fsdecode((self.checkpoint_directory / WORK_DIRECTORY_FILE).read_bytes()))
        except OSError:
            return []
        # A damaged file must not name a directory that distseg did not create.
        is_ours = re.fullmatch(rf"{re.escape(HIDDEN_PREFIX)}[0-9a-f]{{12}}", directory.name)
        return [directory] if is_ours and directory.is_dir() else []

    def _create_directory(self) -> None:
        if isinstance(self.target, Path):
            self.path.mkdir(exist_ok=True)
            return
        self.path.mkdir(OWNER_ONLY, exist_ok=True)
        if hasattr(os, "getuid") and self.path.lstat().st_uid != os.getuid():
            raise InputError(f"{self.path} belongs to another user; set TMPDIR to a directory of your own.")


def get_hidden_name(name: str) -> str:
    return f"{HIDDEN_PREFIX}{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"


def create_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the directory {directory} cannot be created ({error.strerror}); choose another.") from error
