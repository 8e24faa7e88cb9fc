"""The interface of an output's storage, and the output while it is being written."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from distseg.core.paths import OutputPath
from distseg.io.shared_directory import SharedDirectory
from distseg.io.workspace import Workspace

# GDAL would apply these files to a new raster of the same name.
SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk")
COMMIT_MARKER = "published"  # Identifies an output whose run has not yet published all its other outputs.


class StoreMember(NamedTuple):
    """A file that a worker wrote, and that has the same name in the published store."""

    directory: SharedDirectory
    name: str


@dataclass(eq=False)
class PendingOutput:
    """An output that is not yet published."""

    destination: Destination
    path: Path  # The local file or store to write. It has the target's name, and a temporary directory to itself.
    members: list[StoreMember] = field(default_factory=list)  # These join the store at `path` when it is published.
    checkpoint_keys: set[str] = field(default_factory=set)
    _temporary_key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def open_shared_directory(self, name: str, checkpoint_key: str | None = None) -> SharedDirectory:
        """Return a directory for the workers' files. With a key, it has what a stopped run of that key wrote."""
        root = self.destination.open_shared_root()
        if checkpoint_key and not self.checkpoint_keys:
            root.remove_subdirectories([checkpoint_key, self._temporary_key])
        self.checkpoint_keys |= {checkpoint_key} if checkpoint_key else set()
        return root.create_subdirectory(f"{checkpoint_key or self._temporary_key}/{name}")

    def add_members(self, directory: SharedDirectory, names: Iterable[str]) -> None:
        self.members += (StoreMember(directory, name) for name in names)

    def remove_temporary_files(self) -> None:
        """Remove the workers' files that no later run can use."""
        self.destination.remove_shared_directory(self._temporary_key)


class Destination(ABC):
    """The location of one output."""

    def __init__(self, target: OutputPath) -> None:
        self.target = target
        self.workspace = Workspace.from_target(target)

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def overlaps_input(self, location: str) -> bool:
        """Return whether publishing would replace, or add to, the input at this absolute path or URL."""

    @abstractmethod
    def open_store(self) -> SharedDirectory:
        """Return the target as a directory. It has no files if the target is a file or is missing."""

    @abstractmethod
    def is_unfinished(self) -> bool:
        """Return whether the target is unchanged since a run was stopped while it published its outputs."""

    @abstractmethod
    def open_shared_root(self) -> SharedDirectory: ...

    @abstractmethod
    def remove_shared_directory(self, name: str) -> None: ...

    @abstractmethod
    def list_checkpoint_locations(self) -> list[OutputPath]: ...

    @abstractmethod
    def prepare_output(self, output: PendingOutput) -> None:
        """Do the work that needs space or time and that leaves the target as it is."""

    @abstractmethod
    def publish_output(self, output: PendingOutput, overwrite: bool) -> None:
        """Give the output its name. An interruption leaves nothing that looks finished but is not."""

    @abstractmethod
    def remove_checkpoint(self) -> None: ...

    @abstractmethod
    def remove_commit_marker(self) -> None: ...
