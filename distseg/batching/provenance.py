"""The record, kept for each output of a batch, of its content and of what it was made from."""

import json
import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from distseg.core.errors import InputError
from distseg.core.paths import OutputPath
from distseg.io.file_state import hash_file
from distseg.io.workspace import Workspace

PROVENANCE_DIRECTORY = ".provenance"


class Provenance(msgspec.Struct, frozen=True):
    """What an output was made from. The field names are a file format."""

    scene: str  # The scene's absolute path, or its redacted URL.
    inputs: str | None  # The fingerprint of every file that was read, or None if a change cannot be detected.
    options: str  # The fingerprint of the options and of the model that was applied.
    excluded_scenes: tuple[str, ...] = ()  # The unreadable scenes that a shared model was fitted without.


class OutputVersion(msgspec.Struct, frozen=True):
    sha256: str
    status: str  # While the file's size and modification time are these, it is not hashed again.
    provenance: Provenance


class OutputState(NamedTuple):
    provenance: Provenance
    is_modified: bool  # Whether something other than the batch has changed the file.


def inspect_output(path: Path) -> OutputState | None:
    """Return the state of an existing output, or None if it has no record."""
    versions = _read_versions(path)
    if not versions:
        return None
    version = _find_version(path, versions)
    return OutputState((version or versions[0]).provenance, is_modified=version is None)


def has_record(path: Path) -> bool:
    return get_record_path(path).exists()


def record_output(target: Path, content_path: Path | None, provenance: Provenance) -> None:
    """Record that `target` is about to get the content of `content_path`. None marks the target as modified.

    The record keeps the version that is still in place, so it is true whether or not the output is then published.
    """
    sha256, status = (hash_file(content_path), _describe_status(content_path)) if content_path else ("", "")
    versions = [OutputVersion(sha256, status, provenance)]
    if target.is_file() and (previous := _find_version(target, _read_versions(target))) and previous.sha256 != sha256:
        versions.append(previous)
    write_json(get_record_path(target), versions)


def amend_record(path: Path, expected: OutputState | None, state: OutputState) -> None:
    """Record a new state of an output whose content stays, unless another run has it or the directory is read-only."""
    with suppress(InputError, OSError), Workspace.from_target(path).acquire_lock():
        if inspect_output(path) == expected:
            record_output(path, None if state.is_modified else path, state.provenance)


@dataclass(frozen=True)
class ProvenanceTracker:
    """Records the outputs of one run, and lets it replace the unmodified ones that it has inspected."""

    provenance: Provenance
    replaceable: Collection[Provenance] = ()

    def is_replaceable(self, target: OutputPath) -> bool:
        assert isinstance(target, Path)
        state = inspect_output(target)
        return bool(state and not state.is_modified and state.provenance in (self.provenance, *self.replaceable))

    def record_output(self, target: OutputPath, temporary_path: Path) -> None:
        assert isinstance(target, Path)
        record_output(target, temporary_path, self.provenance)


def get_record_path(path: Path, suffix: str = ".json") -> Path:
    return path.with_name(PROVENANCE_DIRECTORY) / f"{path.name}{suffix}"


def read_json[T](path: Path, expected_type: type[T]) -> T | None:
    """Return None if the file is missing or damaged."""
    try:
        # msgspec's own parser rejects the surrogates of file names that are not UTF-8.
        return msgspec.convert(json.loads(path.read_bytes()), expected_type)
    except OSError, ValueError, msgspec.ValidationError:
        return None


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    temporary_path = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("w", encoding="ascii") as file:
            json.dump(msgspec.to_builtins(value), file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _read_versions(path: Path) -> list[OutputVersion]:
    return read_json(get_record_path(path), list[OutputVersion]) or []


def _find_version(path: Path, versions: list[OutputVersion]) -> OutputVersion | None:
    if not (versions and path.is_file()):
        return None
    status = _describe_status(path)
    if version := next((version for version in versions if version.status == status), None):
        return version
    sha256 = hash_file(path)
    return next((version for version in versions if version.sha256 == sha256), None)


def _describe_status(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"
