"""Publishes the outputs of a run together, only when they are complete, and only over files that it may replace.

Without `overwrite`, a run replaces only a file that distseg wrote and that is unchanged since. It never replaces an
input, nor a directory or store that distseg did not write.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from distseg.core.errors import InputError, RunError, format_option, is_disk_full
from distseg.core.paths import (
    OutputPath,
    PathLike,
    S3Path,
    get_storage_location,
    is_image_labels_path,
    is_url,
    redact_url,
)
from distseg.io.destinations.base import Destination, PendingOutput
from distseg.io.destinations.local import LocalDestination
from distseg.io.store_ownership import is_replaceable_store
lazy from distseg.io.destinations.image_labels import ImageLabelsDestination
lazy from distseg.io.destinations.s3 import S3Destination

logger = logging.getLogger("distseg")

MIN_FREE_BYTES = 2**16  # A disk with less counts as full.


class OutputTracker(Protocol):
    """Remembers the outputs that a caller wrote, so that it can replace them without `overwrite`."""

    def is_replaceable(self, target: OutputPath) -> bool:
        """Return whether the existing `target` is an unchanged output of the caller."""

    def record_output(self, target: OutputPath, temporary_path: Path) -> None:
        """Record a complete output. It is called under the target's lock, just before the output is published."""


def parse_output_path(output: PathLike | S3Path) -> OutputPath:
    """Return a local path, or the `S3Path` of an s3:// URL."""
    if isinstance(output, S3Path):
        return output
    text = os.fspath(output)
    if not is_url(text):
        return Path(text)
    location = text.removeprefix("s3://").rstrip("/")
    if not text.startswith("s3://") or redact_url(text) != text or "" in location.split("/") or "/" not in location:
        raise InputError(
            f"{redact_url(text)} cannot be an output; give a local path, or s3://BUCKET/KEY without credentials."
        )
    return S3Path(location)


@contextmanager
def write_atomically(
    targets: Sequence[OutputPath], overwrite: bool, inputs: Iterable[str] = (), tracker: OutputTracker | None = None
) -> Iterator[list[PendingOutput]]:
    """Lock the targets and yield a pending output for each. They are published in order if the block succeeds."""
    destinations = list(map(_open_destination, targets))
    validate_targets(targets, overwrite, inputs, tracker)

    def validate_again() -> None:
        """Another run, or the user, may have written a target meanwhile."""
        for destination in destinations:
            _validate_replacement(destination, overwrite, tracker)

    with ExitStack() as stack, _translate_full_disk(targets):
        outputs = [
            PendingOutput(destination, stack.enter_context(destination.workspace.acquire_lock()) / target.name)
            for destination, target in zip(destinations, targets, strict=True)
        ]
        validate_again()
        stack.enter_context(_report_checkpoint(outputs))
        yield outputs
        validate_again()
        for output in outputs:
            output.destination.prepare_output(output)
            if tracker:
                tracker.record_output(output.destination.target, output.path)
        for output in outputs:
            output.destination.publish_output(output, overwrite)
        for destination in destinations:
            destination.remove_checkpoint()
        for destination in destinations:
            destination.remove_commit_marker()


def validate_targets(
    targets: Sequence[OutputPath], overwrite: bool, inputs: Iterable[str] = (), tracker: OutputTracker | None = None
) -> None:
    """Raise `InputError` unless a run that reads `inputs` may write all the targets."""
    # Some file systems ignore case.
    names = {os.path.realpath(target).casefold() if isinstance(target, Path) else target for target in targets}
    if len(names) < len(targets):
        raise InputError(f"two of the outputs {', '.join(map(str, targets))} are one file; give each its own name.")
    locations = set(map(get_storage_location, inputs)) if targets else set()
    for destination in map(_open_destination, targets):
        if any(map(destination.overlaps_input, locations)):
            raise InputError(f"{destination.target} is the input, or part of it; choose another output.")
        _validate_replacement(destination, overwrite, tracker)


def _open_destination(target: OutputPath) -> Destination:
    if isinstance(target, S3Path):
        return S3Destination(target)
    return ImageLabelsDestination(target) if is_image_labels_path(target) else LocalDestination(target)


def _validate_replacement(destination: Destination, overwrite: bool, tracker: OutputTracker | None) -> None:
    if not destination.exists():
        return
    target = destination.target
    is_unfinished = destination.is_unfinished()
    if not is_replaceable_store(destination.open_store(), is_unfinished):
        raise InputError(f"{target} holds files that distseg did not write; choose another output, or delete it.")
    if not (overwrite or is_unfinished or (tracker and tracker.is_replaceable(target))):
        raise InputError(
            f"{target} exists; pass {format_option('overwrite', True)} to replace it, or choose another name."
        )


@contextmanager
def _report_checkpoint(outputs: list[PendingOutput]) -> Iterator[None]:
    """If the block fails, remove what no later run can use, and log where the rest is."""
    try:
        yield
    except BaseException:
        locations = []
        for output in outputs:
            with suppress(RunError):  # The storage may be what has failed.
                output.remove_temporary_files()
                locations += output.destination.list_checkpoint_locations()
        if locations:
            logger.warning(
                f"The checkpoint is in {' and '.join(map(str, locations))}. It can hold pixels of the input; "
                "run the same command to resume, or delete it."
            )
        raise


@contextmanager
def _translate_full_disk(targets: Sequence[OutputPath]) -> Iterator[None]:
    """GDAL's errors do not name a full disk, so the free space is measured while the temporary files exist."""
    try:
        yield
    except InputError, RunError:
        raise
    except Exception as error:
        local_targets = (target for target in targets if isinstance(target, Path) and target.parent.is_dir())
        full_targets = [target for target in local_targets if shutil.disk_usage(target.parent).free < MIN_FREE_BYTES]
        if full_targets:
            problem = f"the disk of {full_targets[-1]} is full"
        elif is_disk_full(error):
            problem = "the disk of the output or work directory is full, or over quota"
        else:
            raise
        raise RunError(f"{problem}; free some space and run the same command again.") from error
