"""The names and colours of classes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from distseg.core.colours import Colour, format_hex_colour, parse_hex_colour


@dataclass(frozen=True)
class ClassLegend:
    """Class n has ``colours[n - 1]`` and, if classes are named, ``names[n - 1]``. 0 is nodata and has no entry."""

    colours: tuple[Colour, ...]
    names: tuple[str, ...] | None = None

    @classmethod
    def from_hex_colours(cls, colours: Iterable[str], names: Iterable[str] | None = None) -> Self:
        return cls(tuple(map(parse_hex_colour, colours)), None if names is None else tuple(names))

    @property
    def class_count(self) -> int:
        return len(self.colours)

    @property
    def hex_colours(self) -> list[str]:
        return list(map(format_hex_colour, self.colours))

    @property
    def display_names(self) -> tuple[str, ...]:
        """The names, or "class 1", "class 2" and so on if there are none."""
        return self.names or tuple(f"class {number}" for number in range(1, self.class_count + 1))
