"""summary.jsonl, in which the last line of each scene is its state."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from distseg.batching.provenance import Provenance
from distseg.batching.scenes import Outcome
from distseg.core.version import VERSION

SUMMARY_NAME = "summary.jsonl"


class SummaryLog:
    """The file is only appended to, so several batches can share a directory. It decides nothing about an output."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / SUMMARY_NAME
        self.entries: list[dict[str, Any]] = []
        self._last_statuses: dict[str, str] = {}  # By the name of the labels.
        text = self.path.read_bytes() if self.path.exists() else b""
        self._has_partial_line = bool(text) and not text.endswith(b"\n")
        for line in text.splitlines():
            with suppress(ValueError, LookupError, TypeError):
                entry = json.loads(line)
                self._last_statuses[Path(entry["output"]).name] = entry["status"]
                self.entries.append(entry)

    def append_outcome(self, outcome: Outcome, provenance: Provenance) -> None:
        """Append a line, unless the scene was skipped and its last line already says that it is finished."""
        last_status = self._last_statuses.get(Path(outcome.output).name)
        if outcome.status == "skipped" and last_status in ("done", "skipped"):
            return
        entry = {
            **outcome.to_dict(),
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "path": provenance.scene,
            "files": provenance.inputs or "",
            "options": provenance.options,
            "version": VERSION,
        }
        # One unbuffered write keeps the lines of concurrent batches apart.
        with self.path.open("ab", buffering=0) as file:
            file.write(b"\n" * self._has_partial_line + json.dumps(entry).encode() + b"\n")
        self._has_partial_line = False
