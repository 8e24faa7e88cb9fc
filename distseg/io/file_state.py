"""Fingerprints of input files: of their status, of their content, and of a server's validators."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

lazy import fsspec

from distseg.core.fingerprints import compute_fingerprint
from distseg.core.paths import get_storage_location, is_url, redact_url
from distseg.io.s3 import get_s3_filesystem

MAX_HASHED_BYTES = 2**30  # Hashing this much takes about a second.
SAMPLE_BYTES = 2**20
HIDDEN_PREFIX = ".distseg-"  # The name of every temporary directory of distseg starts with this.
# The keys, in lower case, of fsspec's `info` that change with a remote file's content.
VALIDATOR_KEYS = {"etag", "last-modified", "lastmodified", "last_modified", "content-md5", "digest", "updated", "mtime"}


def list_storage_locations(paths: Iterable[str]) -> list[str]:
    """Return the absolute paths and plain URLs that hold `paths`, in order, without those inside another."""
    locations = dict.fromkeys(map(get_storage_location, paths))
    directories = tuple(os.path.join(location, "") for location in locations if os.path.isdir(location))
    return [location for location in locations if not location.startswith(directories)]


def fingerprint_status(locations: Sequence[str], excluded: Collection[str] = ()) -> str | None:
    """Hash the names, sizes and times of local files, and the validators of remote ones. No content is read.

    Return None if a server gives no validator. `excluded` are real paths that do not count within a directory.
    """
    states: list[Any] = []
    for location in locations:
        if not is_url(location):
            files = _iterate_files(location, excluded)
            states += [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in files]
        elif validators := _fetch_validators(location):
            states.append((redact_url(location), validators))
        else:
            return None
    return compute_fingerprint(states)


def fingerprint_content(locations: Sequence[str], excluded: Collection[str] = ()) -> str | None:
    """Like `fingerprint_status`, but the result stays the same if a local file is moved, copied or touched."""
    digests = [
        fingerprint_status([location]) if is_url(location) else _hash_tree(location, excluded) for location in locations
    ]
    return None if None in digests else compute_fingerprint(digests)


def hash_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_tree(root: str, excluded: Collection[str]) -> str:
    """Hash a file or a directory. Above `MAX_HASHED_BYTES`, sizes, times and a sample stand for the content."""
    files = dict(_iterate_files(root, excluded))
    names = [os.path.relpath(path, root) for path in files]
    if sum(status.st_size for status in files.values()) <= MAX_HASHED_BYTES:
        return compute_fingerprint(names, list(map(hash_file, files)))
    largest_path = max(files, key=lambda path: files[path].st_size)
    with open(largest_path, "rb") as file:
        file.seek(files[largest_path].st_size // 2)
        sample = hashlib.sha256(file.read(SAMPLE_BYTES)).hexdigest()
    return compute_fingerprint(names, [(status.st_size, status.st_mtime_ns) for status in files.values()], sample)


def _iterate_files(root: str, excluded: Collection[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield `root` if it is a file, or the files below it in a fixed order. Symbolic links are followed."""
    if os.path.isfile(root):
        yield root, os.stat(root)
    visited = set()
    for directory, directory_names, file_names in os.walk(root, followlinks=True):
        real_directory = os.path.realpath(directory)
        if real_directory in visited or (directory != root and real_directory in excluded):
            directory_names.clear()
            continue
        visited.add(real_directory)
        directory_names[:] = sorted(name for name in directory_names if not name.startswith(HIDDEN_PREFIX))
        for name in sorted(file_names):
            path = os.path.join(directory, name)
            if os.path.join(real_directory, name) not in excluded and os.path.isfile(path):
                yield path, os.stat(path)


def _fetch_validators(url: str) -> list[Any] | None:
    """Return the size and validators of a remote file, or of each object of a store that can be listed."""
    is_http = url.lower().startswith(("http://", "https://"))
    if is_http and ".zarr/" in f"{redact_url(url).lower()}/":
        return None  # HTTP cannot list the chunks.
    try:
        filesystem, path = (get_s3_filesystem(), url) if url.startswith("s3://") else fsspec.url_to_fs(url)
        entries = [filesystem.info(path)]
        if entries[0]["type"] == "directory":
            entries = [entry for _, entry in sorted(filesystem.find(path, detail=True).items())]
    except Exception:  # Each protocol raises its own errors. Reading the file reports the cause.
        return None
    validators = [
        sorted((key.lower(), str(value)) for key, value in entry.items() if value and key.lower() in VALIDATOR_KEYS)
        for entry in entries
    ]
    return [[entry["size"] for entry in entries], validators] if validators and all(validators) else None
