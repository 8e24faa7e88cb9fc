"""Outputs in S3-compatible storage.

S3 creates each object atomically, but renames nothing. So a file is published by its upload, and a Zarr store by
copying its chunks within the bucket and then uploading its metadata, without which no reader opens it.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from distseg.core.errors import InputError, RunError, format_option
from distseg.core.paths import OutputPath, S3Path, is_url
from distseg.io.destinations.base import COMMIT_MARKER, SIDECAR_SUFFIXES, Destination, PendingOutput
from distseg.io.file_state import hash_file
from distseg.io.s3 import get_s3_filesystem, list_objects, remove_objects, run_for_each, translate_s3_errors
from distseg.io.shared_directory import LocalDirectory, S3Directory
from distseg.io.workspace import get_hidden_name

STORE_MARKER = b"store"  # The content of the commit marker while a store has no metadata. A file's is its SHA-256.
ROOT_METADATA = (".zgroup", ".zmetadata", "zarr.json")


class S3Destination(Destination):
    target: S3Path

    @property
    def _staging_prefix(self) -> S3Path:
        return self.target.with_name(get_hidden_name(self.target.name))

    def exists(self) -> bool:
        with translate_s3_errors(self.target, InputError):
            return bool(get_s3_filesystem().exists(self.target.location))

    def overlaps_input(self, location: str) -> bool:
        if not is_url(location):
            return False
        url = urlsplit(location)
        # The bucket is the host of an s3:// URL. An HTTP URL has it as a subdomain, or at the start of the path.
        bucket = self.target.location.partition("/")[0]
        is_bucket_host = re.match(rf"{re.escape(bucket)}($|\.)", url.hostname or "")
        path = unquote(url.path) if url.scheme.startswith("http") else url.path
        source = f"{bucket if is_bucket_host else '' if url.scheme.startswith('http') else url.netloc}{path}".strip("/")
        target = self.target.location
        is_nested = f"{target}/".startswith(f"{source}/") or f"{source}/".startswith(f"{target}/")
        return is_nested or source in (f"{target}{suffix}" for suffix in SIDECAR_SUFFIXES)

    def open_store(self) -> S3Directory:
        return S3Directory(self.target)

    def is_unfinished(self) -> bool:
        filesystem = get_s3_filesystem()
        with translate_s3_errors(self.target, InputError), suppress(FileNotFoundError):
            marker = filesystem.cat_file((self._staging_prefix / COMMIT_MARKER).location)
            if marker == STORE_MARKER:
                return True
            with filesystem.open(self.target.location, "rb") as file:
                return bool(marker == hashlib.file_digest(file, "sha256").hexdigest().encode())
        return False

    def open_shared_root(self) -> S3Directory:
        return S3Directory(self._staging_prefix / "passes")

    def remove_shared_directory(self, name: str) -> None:
        self.open_shared_root().create_subdirectory(name).remove_subdirectories()

    def list_checkpoint_locations(self) -> list[OutputPath]:
        is_staged = bool(S3Directory(self._staging_prefix).list_files())
        return [*self.workspace.list_checkpoint_directories(), *([self._staging_prefix] if is_staged else [])]

    def prepare_output(self, output: PendingOutput) -> None:
        """Nothing can be prepared: an upload is both the slow step and the commit."""

    def publish_output(self, output: PendingOutput, overwrite: bool) -> None:
        with translate_s3_errors(self.target, RunError):
            if self.is_unfinished():
                self._remove_target()  # An unfinished target must not outlive its marker.
            marker = STORE_MARKER if output.path.is_dir() else hash_file(output.path).encode()
            S3Directory(self._staging_prefix).write_files({COMMIT_MARKER: marker})
            if output.path.is_dir():
                self._publish_store(output)
            else:
                self._publish_file(output.path, overwrite)

    def remove_checkpoint(self) -> None:
        self.open_shared_root().remove_subdirectories()
        self.workspace.remove_checkpoint()

    def remove_commit_marker(self) -> None:
        with translate_s3_errors(self.target, RunError):
            remove_objects(self._staging_prefix, [COMMIT_MARKER])

    def _publish_file(self, path: Path, overwrite: bool) -> None:
        filesystem = get_s3_filesystem()
        for suffix in SIDECAR_SUFFIXES:
            if os.path.exists(f"{path}{suffix}"):
                filesystem.put_file(f"{path}{suffix}", f"{self.target.location}{suffix}")
            else:
                filesystem.rm_file(f"{self.target.location}{suffix}")
        try:
            # No lock reaches other machines, so the server checks that the object is new.
            filesystem.put_file(os.fspath(path), self.target.location, mode="overwrite" if overwrite else "create")
        except FileExistsError:
            raise InputError(
                f"another run has written {self.target}; pass {format_option('overwrite', True)} to replace it."
            ) from None

    def _publish_store(self, output: PendingOutput) -> None:
        self._remove_target()
        filesystem = get_s3_filesystem()
        copies = []
        for directory, name in output.members:
            assert isinstance(directory, S3Directory)
            copies.append(((directory.path / name).location, (self.target / name).location))
        run_for_each(filesystem._cp_file, copies)
        names = LocalDirectory(output.path).list_files()
        for phase in sorted(set(map(_get_upload_phase, names))):
            phase_names = [name for name in names if _get_upload_phase(name) == phase]
            uploads = [(os.fspath(output.path / name), (self.target / name).location) for name in phase_names]
            run_for_each(filesystem._put_file, uploads)

    def _remove_target(self) -> None:
        names = list_objects(self.target)
        for phase in sorted(set(map(_get_upload_phase, names)), reverse=True):
            remove_objects(self.target, [name for name in names if _get_upload_phase(name) == phase])
        get_s3_filesystem().rm_file(self.target.location)


def _get_upload_phase(name: str) -> int:
    """Order the files of a store so that neither an array nor the group can be opened before it is complete."""
    return 2 if name in ROOT_METADATA else int(name.endswith((".zarray", "zarr.json")))
