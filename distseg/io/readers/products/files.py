"""The files of a product, which lie in a directory or in an archive that is read in place."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self
lazy import tarfile
lazy import zipfile

from distseg.core.errors import InputError
from distseg.io.errors import DAMAGED, translate_read_errors

GDAL_PREFIXES = {".zip": "/vsizip/", ".tar": "/vsitar/"}
MAX_METADATA_BYTES = 2**25


@dataclass(frozen=True)
class ProductFiles:
    root: str  # The absolute path of the directory or the archive.
    members: tuple[str, ...]  # The paths of the files in it, separated by slashes.

    @classmethod
    def from_directory(cls, directory: str | Path, *patterns: str) -> Self:
        """List the files that match any of the glob `patterns`."""
        root = Path(os.path.abspath(directory))
        paths = (path for pattern in patterns for path in root.glob(pattern) if path.is_file())
        return cls(os.fspath(root), _remove_hidden([path.relative_to(root).as_posix() for path in paths]))

    @classmethod
    def from_archive(cls, path: str) -> Self:
        with translate_read_errors(path, DAMAGED):
            if _get_suffix(path) == ".zip":
                with zipfile.ZipFile(path) as zip_file:
                    names = [entry.filename for entry in zip_file.infolist() if not entry.is_dir()]
            else:
                with tarfile.open(path, "r:") as tar_file:
                    names = [entry.name for entry in tar_file if entry.isfile()]
        return cls(os.path.abspath(path), _remove_hidden(names))

    @property
    def local_paths(self) -> tuple[str, ...]:
        return (self.root,) if is_archive(self.root) else tuple(map(self.get_path, self.members))

    def get_path(self, member: str) -> str:
        """Return the path by which GDAL opens `member`."""
        if is_archive(self.root):
            return f"{GDAL_PREFIXES[_get_suffix(self.root)]}{self.root}/{member.removeprefix('./')}"
        return os.path.join(self.root, member)

    def read_member(self, member: str) -> bytes:
        path = os.path.join(self.root, member)
        with translate_read_errors(path, DAMAGED):
            if not is_archive(self.root):
                with open(path, "rb") as file:
                    return read_metadata(file, path)
            if _get_suffix(self.root) == ".zip":
                with zipfile.ZipFile(self.root) as zip_file, zip_file.open(member) as zip_member:
                    return read_metadata(zip_member, path)
            with tarfile.open(self.root, "r:") as tar_file:
                tar_member = tar_file.extractfile(member)
                assert tar_member
                return read_metadata(tar_member, path)


def is_archive(path: str) -> bool:
    return _get_suffix(path) in GDAL_PREFIXES and os.path.isfile(path)


def read_metadata(file: IO[bytes], name: str) -> bytes:
    content = file.read(MAX_METADATA_BYTES + 1)
    if len(content) > MAX_METADATA_BYTES:
        raise InputError(f"{name} has over {MAX_METADATA_BYTES:,} bytes, the limit for a product's metadata.")
    return content


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _remove_hidden(members: list[str]) -> tuple[str, ...]:
    """macOS stores the attributes of B04.jp2 as ._B04.jp2 in archives and on foreign disks."""
    return tuple(sorted(member for member in members if not os.path.basename(member).startswith(".")))
