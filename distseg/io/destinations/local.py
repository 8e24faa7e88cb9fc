"""Outputs on a file system, which are published by renaming."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from distseg.core.errors import InputError
from distseg.core.paths import OutputPath, is_url
from distseg.io.destinations.base import COMMIT_MARKER, SIDECAR_SUFFIXES, Destination, PendingOutput
from distseg.io.shared_directory import LocalDirectory, move_file


class LocalDestination(Destination):
    target: Path

    def exists(self) -> bool:
        try:
            mode = self.target.stat().st_mode
        except FileNotFoundError, NotADirectoryError:
            return os.path.lexists(self.target)
        except OSError as error:
            raise InputError(f"{self.target} cannot be written ({error.strerror}); choose another name.") from error
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise InputError(f"{self.target} is a device, pipe or socket; choose another output.")
        return True

    def overlaps_input(self, location: str) -> bool:
        if is_url(location):
            return False
        target = os.path.realpath(self.target)
        source = os.path.realpath(location)
        replaced_paths = [target, *(f"{self.target}{suffix}" for suffix in SIDECAR_SUFFIXES)]
        return (
            Path(target).is_relative_to(source)
            or Path(source).is_relative_to(target)
            or Path(location).is_relative_to(os.path.abspath(self.target))
            or (
                os.path.exists(source)
                and any(os.path.exists(path) and os.path.samefile(path, source) for path in replaced_paths)
            )
        )

    def open_store(self) -> LocalDirectory:
        return LocalDirectory(self.target.resolve())

    def is_unfinished(self) -> bool:
        try:
            return (self.workspace.path / COMMIT_MARKER).read_text("ascii") == _identify_file(self.target)
        except OSError, ValueError:
            return False

    def open_shared_root(self) -> LocalDirectory:
        return LocalDirectory(self.workspace.create_checkpoint_directory() / "passes")

    def remove_shared_directory(self, name: str) -> None:
        root = self.workspace.checkpoint_directory / "passes"
        shutil.rmtree(root / name, ignore_errors=True)
        with suppress(OSError):
            root.rmdir()

    def list_checkpoint_locations(self) -> list[OutputPath]:
        return list(self.workspace.list_checkpoint_directories())

    def prepare_output(self, output: PendingOutput) -> None:
        for directory, name in output.members:
            assert isinstance(directory, LocalDirectory)
            move_file(directory.path / name, output.path / name)
        if output.path.is_file():
            with output.path.open("rb+") as file:
                os.fsync(file.fileno())  # A power failure must not leave the name without the content.
        if self.target.exists() and self.target.is_dir() == output.path.is_dir():
            for suffix in ("", *SIDECAR_SUFFIXES):
                if (path := Path(f"{output.path}{suffix}")).exists():
                    _copy_permissions(self.target, path)
        output.path.with_name(f".{COMMIT_MARKER}").write_text(_identify_file(output.path), "ascii")

    def publish_output(self, output: PendingOutput, overwrite: bool) -> None:
        # A rename cannot replace a directory, and an unfinished target must not outlive its marker.
        if os.path.lexists(self.target) and (output.path.is_dir() or self.target.is_dir() or self.is_unfinished()):
            self.target.rename(output.path.with_name(".replaced"))
        output.path.with_name(f".{COMMIT_MARKER}").replace(self.workspace.path / COMMIT_MARKER)
        for suffix in SIDECAR_SUFFIXES:
            if (sidecar_path := Path(f"{output.path}{suffix}")).exists():
                sidecar_path.replace(f"{self.target}{suffix}")
            else:
                Path(f"{self.target}{suffix}").unlink(missing_ok=True)
        output.path.replace(self.target)

    def remove_checkpoint(self) -> None:
        self.workspace.remove_checkpoint()
        self.workspace.remove_temporary_directories()

    def remove_commit_marker(self) -> None:
        (self.workspace.path / COMMIT_MARKER).unlink()


def _identify_file(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino} {status.st_mtime_ns}"


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode, group and access control list. If the group cannot be kept, the new one gets no access."""
    source_status = source.stat()
    destination_status = destination.stat()
    mode = stat.S_IMODE(source_status.st_mode)
    if source_status.st_gid != destination_status.st_gid:
        try:
            shutil.chown(destination, group=source_status.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
    with suppress(OSError, AttributeError):  # The source has no list, or the platform has no extended attributes.
        os.setxattr(destination, "system.posix_acl_access", os.getxattr(source, "system.posix_acl_access"))
    if mode != stat.S_IMODE(destination.stat().st_mode):
        # Renaming a directory needs permission to write to it.
        destination.chmod(mode | (stat.S_IRWXU if destination.is_dir() else 0))
