"""Lengths, areas and volumes with units, as options spell them."""

import math
import re
import unicodedata
from typing import Any, NamedTuple, Self

# For each unit, the power of length that it measures, and its size in metres to that power.
SIZE_UNITS = {
    "px": (0, 1.0),
    "m2": (2, 1.0),
    "ha": (2, 1e4),
    "km2": (2, 1e6),
    "um2": (2, 1e-12),
    "mm2": (2, 1e-6),
    "um3": (3, 1e-18),
    "mm3": (3, 1e-9),
}
MICRONS_BY_LENGTH_UNIT = {"nm": 1e-3, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"


class Size(NamedTuple):
    value: float
    unit: str

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse text such as "0.5ha" or "20 µm²", or raise `ValueError` with the accepted forms."""
        match = re.fullmatch(rf"({NUMBER_PATTERN})(\D\w*)?", _normalize_text(text))
        unit = match and (match[2] or ("px" if float(match[1]) == 0 else None))
        if not (match and unit in SIZE_UNITS and math.isfinite(float(match[1]))):
            raise ValueError(f"a number with a unit, such as 0.5ha; the units are {', '.join(SIZE_UNITS)}")
        return cls(float(match[1]), str(unit))

    def convert_to_unit(self, unit: str) -> float:
        """Return the value in `unit`, or NaN if that measures another power of length."""
        power, scale = SIZE_UNITS[self.unit]
        target_power, target_scale = SIZE_UNITS[unit]
        return self.value * scale / target_scale if power == target_power else math.nan


def normalize_size(value: Any) -> str:
    """Return the canonical text of a size option."""
    size = Size.from_text(str(value))
    return f"{size.value:.15g}{size.unit}"


def parse_lengths(value: Any) -> list[float]:
    """Return the microns of one, two or three lengths such as "5um,1um,1um", or raise `ValueError`."""
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    pattern = f"({NUMBER_PATTERN})({'|'.join(MICRONS_BY_LENGTH_UNIT)})"
    matches = [re.fullmatch(pattern, _normalize_text(str(item))) for item in items]
    lengths = [float(match[1]) * MICRONS_BY_LENGTH_UNIT[match[2]] for match in matches if match]
    if not (0 < len(lengths) == len(matches) <= 3 and all(1e-9 < length < 1e15 for length in lengths)):
        raise ValueError(
            "a positive length such as 2um, or those along z, y and x such as 5um,1um,1um; "
            f"the units are {', '.join(MICRONS_BY_LENGTH_UNIT)}"
        )
    return lengths


def normalize_lengths(value: Any) -> str:
    return ",".join(f"{length:.15g}um" for length in parse_lengths(value))


def _normalize_text(text: str) -> str:
    normalized = unicodedata.normalize("NFKC", text).lower().replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[\s^]", "", normalized)
