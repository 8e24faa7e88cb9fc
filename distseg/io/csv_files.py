"""CSV files in which users' text stays text."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

# A spreadsheet may split at any of these delimiters, whatever the quoting, and runs a cell that starts like a formula.
FORMULA_START = re.compile(r"""(^|[;,\t\r\n])(?=[\s"]*[=+\-@])""")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 CSV. NaN becomes an empty cell, and an apostrophe precedes whatever could start a formula."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, header))
        writer.writerows(map(_format_cell, row) for row in rows)


def write_columns(path: Path, columns: Mapping[str, Sequence[object]]) -> None:
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return FORMULA_START.sub(r"\1'", value)
    return None if value != value else value
