"""Directories, on a file system or in S3, in which the workers and the client of a run exchange files."""

import os
import shutil
import uuid
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distseg.core.errors import RunError
from distseg.core.paths import S3Path
from distseg.io.s3 import get_s3_filesystem, list_objects, remove_objects, run_for_each, translate_s3_errors

type ByteRange = tuple[int, int]  # The offset and the byte count.


class SharedDirectory(ABC):
    """File names are relative, with "/" as their separator."""

    @abstractmethod
    def create_subdirectory(self, name: str) -> SharedDirectory: ...

    @abstractmethod
    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write each file so that it appears complete or not at all."""

    @abstractmethod
    def read_files(self, names: Iterable[str]) -> list[bytes]: ...

    @abstractmethod
    def read_ranges(self, name: str, ranges: Iterable[ByteRange]) -> Iterator[bytes]: ...

    @abstractmethod
    def list_files(self) -> list[str]: ...

    @abstractmethod
    def is_intact(self, name: str, checksum: int) -> bool:
        """Return whether a file that `list_files` returned still has the content of this CRC-32."""

    @abstractmethod
    def download_files(self, names: Iterable[str], directory: Path) -> SharedDirectory:
        """Return a local directory that holds these files: this one if it is local, else the new `directory`."""

    @abstractmethod
    def remove_subdirectories(self, retained_names: Iterable[str] = ()) -> None: ...


@dataclass(frozen=True)
class LocalDirectory(SharedDirectory):
    path: Path

    def create_subdirectory(self, name: str) -> LocalDirectory:
        (self.path / name).mkdir(parents=True, exist_ok=True)
        return LocalDirectory(self.path / name)

    def write_files(self, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            # This fails once the directory is removed, so a killed run's worker cannot create it again.
            temporary_path = self.path / f"{uuid.uuid4().hex}.partial"
            temporary_path.write_bytes(data)
            move_file(temporary_path, self.path / name)

    def read_files(self, names: Iterable[str]) -> list[bytes]:
        return [(self.path / name).read_bytes() for name in names]

    def read_ranges(self, name: str, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        with (self.path / name).open("rb", buffering=0) as file:
            for offset, byte_count in ranges:
                file.seek(offset)
                yield file.read(byte_count)

    def list_files(self) -> list[str]:
        return [
            (directory / name).relative_to(self.path).as_posix()
            for directory, _, names in self.path.walk()
            for name in names
        ]

    def is_intact(self, name: str, checksum: int) -> bool:
        # A power failure can leave a file's name without its content.
        return zlib.crc32((self.path / name).read_bytes()) == checksum

    def download_files(self, names: Iterable[str], directory: Path) -> LocalDirectory:
        return self

    def remove_subdirectories(self, retained_names: Iterable[str] = ()) -> None:
        for path in set(self.path.glob("*")) - {self.path / name for name in retained_names}:
            shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            self.path.rmdir()


@dataclass(frozen=True)
class S3Directory(SharedDirectory):
    path: S3Path

    def create_subdirectory(self, name: str) -> S3Directory:
        return S3Directory(self.path / name)

    def write_files(self, files: Mapping[str, bytes]) -> None:
        with translate_s3_errors(self.path, RunError):
            run_for_each(get_s3_filesystem()._pipe_file, [(self._locate(name), data) for name, data in files.items()])

    def read_files(self, names: Iterable[str]) -> list[bytes]:
        with translate_s3_errors(self.path, RunError):
            return run_for_each(get_s3_filesystem()._cat_file, [(self._locate(name),) for name in names])

    def read_ranges(self, name: str, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        requests = [(self._locate(name), None, offset, offset + byte_count) for offset, byte_count in ranges]
        with translate_s3_errors(self.path, RunError):
            return iter(run_for_each(get_s3_filesystem()._cat_file, requests))

    def list_files(self) -> list[str]:
        with translate_s3_errors(self.path, RunError):
            return list_objects(self.path)

    def is_intact(self, name: str, checksum: int) -> bool:
        return True  # S3 lists an object only when it is complete and durable.

    def download_files(self, names: Iterable[str], directory: Path) -> LocalDirectory:
        directory.mkdir(parents=True)
        requests = [(self._locate(name), os.fspath(directory / name)) for name in names]
        with translate_s3_errors(self.path, RunError):
            run_for_each(get_s3_filesystem()._get_file, requests)
        return LocalDirectory(directory)

    def remove_subdirectories(self, retained_names: Iterable[str] = ()) -> None:
        prefixes = tuple(f"{name}/" for name in retained_names)
        names = [name for name in self.list_files() if not name.startswith(prefixes)]
        with translate_s3_errors(self.path, RunError):
            remove_objects(self.path, names)

    def _locate(self, name: str) -> str:
        return (self.path / name).location


def move_file(source: Path, destination: Path) -> None:
    """Rename a file, and create the parent directories of `destination` if they are missing."""
    try:
        source.replace(destination)
    except FileNotFoundError:
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.replace(destination)
