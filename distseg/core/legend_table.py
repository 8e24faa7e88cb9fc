"""The legend that a user edits: a name and a colour for each class of one K."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from distseg.core.colours import Colour, parse_hex_colour
from distseg.core.errors import InputError, format_option
from distseg.core.legend import ClassLegend

DELIMITERS = ",;\t|"
COLUMN_ALIASES = {"color": "colour"}
SPACING = re.compile(r"[\s\x00-\x1f]+")  # With no-break spaces and control characters.
FORMULA_ESCAPE = re.compile(r"""(^|[;,\t\r\n])'(?=[\s"]*[=+\-@])""")  # `write_csv` inserts this apostrophe.


@dataclass(frozen=True)
class LegendTable:
    """Entry i describes class i + 1. An empty name gives nodata, and no colour keeps that of the model."""

    names: tuple[str, ...]
    colours: tuple[Colour | None, ...]
    label_values: tuple[int, ...]  # Classes of one name have one label. Labels count from 1 in the order of the rows.
    source: str = field(default="the legend", compare=False)

    @classmethod
    def from_option(cls, value: Any) -> Self:
        """Return the legend of a CSV file, or of a DataFrame with the same columns."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str | os.PathLike):
            return cls._parse_text(_read_text(Path(value)), os.fspath(value))
        if not hasattr(value, "to_csv"):
            raise ValueError("the path of a CSV file, or a DataFrame")
        return cls._parse_text(value.to_csv(index=value.index.name == "class"), "the legend")

    def validate_class_count(self, k: int) -> None:
        if len(self.names) != k:
            raise InputError(
                f"{self.source} has {len(self.names)} classes, but K is {k}; set {format_option('k', len(self.names))} "
                f"if it was made for that K, or else give it a row for each class from 1 to {k}."
            )

    def merge_classes(self, model_colours: Sequence[Colour]) -> ClassLegend:
        """Return the merged classes. Each has the spelling and the colour of its lowest class that gives one."""
        names = []
        colours = []
        for label in range(1, max(self.label_values) + 1):
            members = [index for index, value in enumerate(self.label_values) if value == label]
            names.append(self.names[members[0]])
            colours.append(next(filter(None, (self.colours[index] for index in members)), model_colours[members[0]]))
        return ClassLegend(tuple(colours), tuple(names))

    @classmethod
    def _parse_text(cls, text: str, source: str) -> Self:
        entries: dict[int, tuple[str, Colour | None]] = {}
        for row_number, row in _read_rows(text, source):
            location = f"{source}, row {row_number}"
            match = re.fullmatch(r"(\d{1,9})(?:[.,]0*)?", row["class"])
            if not (match and (number := int(match[1]))):
                raise InputError(f"{location}: the class {row['class']!r} is not an integer from 1; correct the row.")
            if number in entries:
                raise InputError(f"{location}: class {number} is listed twice; remove one of its rows.")
            name = SPACING.sub(" ", FORMULA_ESCAPE.sub(r"\1", row["name"])).strip()
            entries[number] = (name, _parse_colour(row.get("colour", ""), location))
        numbers = range(1, len(entries) + 1)
        if missing := [number for number in numbers if number not in entries]:
            raise InputError(f"{source} has no row for class {missing[0]}; add one. An empty name gives nodata.")
        keys = dict.fromkeys(normalize_class_name(name) for name, _ in entries.values() if name)
        if not keys:
            raise InputError(f"{source} names no class, so every pixel would be nodata; fill in the column 'name'.")
        labels = {key: label for label, key in enumerate(["", *keys])}
        names, colours = zip(*map(entries.__getitem__, numbers), strict=True)
        return cls(names, colours, tuple(labels[normalize_class_name(name)] for name in names), source)


def normalize_class_name(name: str) -> str:
    """Return the key by which names are compared, which ignores letter case, spacing and Unicode composition."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8".') from None


def _read_rows(text: str, source: str) -> list[tuple[int, dict[str, str]]]:
    """Return the number and cells of each non-empty row below the header, which also reveals the delimiter."""
    for delimiter in DELIMITERS:
        try:
            cells = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{source} is not a CSV file ({error}); save it as CSV.") from None
        rows = [(number, [cell.strip() for cell in row]) for number, row in enumerate(cells, 1) if "".join(row).strip()]
        for index, (_, row) in enumerate(rows):
            header = [COLUMN_ALIASES.get(cell.lower(), cell.lower()) for cell in row]
            if {"class", "name"} <= set(header):
                return [
                    (number, _name_cells(header, row, f"{source}, row {number}")) for number, row in rows[index + 1 :]
                ]
    raise InputError(f"{source} has no header with the columns class and name; create one with `distseg legend`.")


def _name_cells(header: list[str], row: list[str], location: str) -> dict[str, str]:
    if any(row[len(header) :]):
        raise InputError(f"{location} has more cells than the header; quote a name that contains the delimiter.")
    return dict.fromkeys(header, "") | dict(zip(header, row, strict=False))


def _parse_colour(text: str, location: str) -> Colour | None:
    if not text:
        return None
    if not re.fullmatch(r"(?i)#?[0-9a-f]{6}|#[0-9a-f]{3}", text):
        raise InputError(f"{location}: the colour {text!r} is not hexadecimal; write it like #1a9641.")
    return parse_hex_colour(text if len(text) > 4 else "".join(digit * 2 for digit in text[1:]))
