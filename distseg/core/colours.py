"""A distinct colour for each class."""

import colorsys
import itertools
from collections.abc import Iterable, Iterator
from functools import cache

type Colour = tuple[int, int, int]

GOLDEN_RATIO_CONJUGATE = 0.618034  # Hue steps of this fraction stay evenly spread for any class count.
SATURATIONS_AND_VALUES = ((0.65, 0.85), (0.9, 0.6), (0.4, 0.95))
MAX_COMPONENT_OFFSET = 10


def generate_distinct_colours(class_count: int) -> list[Colour]:
    """Return contrasting colours, for classes that have no natural colour."""
    colours = (
        colorsys.hsv_to_rgb(
            (0.6 + index * GOLDEN_RATIO_CONJUGATE) % 1,
            *SATURATIONS_AND_VALUES[index // 5 % len(SATURATIONS_AND_VALUES)],
        )
        for index in range(class_count)
    )
    return deduplicate_colours([255 * component for component in colour] for colour in colours)


def deduplicate_colours(colours: Iterable[Iterable[float]]) -> list[Colour]:
    """Return the nearest 8-bit colours of which no two are equal."""
    unique_colours: dict[Colour, None] = {}
    for red, green, blue in colours:
        candidates = ((round(red) + r, round(green) + g, round(blue) + b) for r, g, b in _iterate_offsets())
        unused = (colour for colour in candidates if colour not in unique_colours)
        unique_colours[next(colour for colour in unused if min(colour) >= 0 and max(colour) <= 255)] = None
    return list(unique_colours)


def format_hex_colour(colour: Colour) -> str:
    return "#" + bytes(colour).hex()


def parse_hex_colour(text: str) -> Colour:
    red, green, blue = bytes.fromhex(text.removeprefix("#"))
    return red, green, blue


def _iterate_offsets() -> Iterator[tuple[int, ...]]:
    """Yield RGB offsets by increasing L1 norm. Most colours need only the first, which spares the sort."""
    yield 0, 0, 0
    yield from _sort_offsets()


@cache
def _sort_offsets() -> list[tuple[int, ...]]:
    offsets = itertools.product(range(-MAX_COMPONENT_OFFSET, MAX_COMPONENT_OFFSET + 1), repeat=3)
    return sorted(offsets, key=lambda offset: sum(map(abs, offset)))
