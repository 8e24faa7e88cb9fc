"""Units of length and time, as OME-XML, OME-NGFF, ImageJ and the CF conventions spell them."""

_SPELLINGS = {
    1e-9: "fm femtometer",
    1e-6: "pm picometer",
    1e-4: "\u00c5 \u212b \\u00C5 \\u212B angstrom",  # The letter and the angstrom sign, which ImageJ escapes.
    1e-3: "nm nanometer",
    1.0: "\u00b5m \u03bcm \\u00B5m um micron micrometer",  # The micro sign and the letter mu.
    25.4: "thou",
    1e3: "mm millimeter",
    1e4: "cm centimeter",
    25_400.0: "in inch inches",
    1e5: "dm decimeter",
    304_800.0: "ft foot feet",
    914_400.0: "yd yard",
    1e6: "m meter",
    1e7: "dam decameter",
    1e8: "hm hectometer",
    1e9: "km kilometer",
    1_609_344_000.0: "mi mile",
}
_MICRONS_PER_UNIT = {spelling: microns for microns, spellings in _SPELLINGS.items() for spelling in spellings.split()}
MICRONS_PER_METRE = _MICRONS_PER_UNIT["m"]
_TIME_SPELLINGS = {
    1e-9: "ns nanosecond",
    1e-6: "\u00b5s \u03bcs us microsecond",
    1e-3: "ms msec millisecond",
    1.0: "s sec second",
    60.0: "min minute",
    3600.0: "h hr hour",
    86_400.0: "d day",
}
_SECONDS_PER_UNIT = {name: seconds for seconds, names in _TIME_SPELLINGS.items() for name in names.split()}


def get_seconds_per_unit(unit: object) -> float | None:
    """Return the duration of `unit` in seconds, or None if it is not a known unit of time."""
    symbol = str(unit).strip()
    return _SECONDS_PER_UNIT.get(symbol.lower().removesuffix("s") if len(symbol) > 3 else symbol)


def get_microns_per_unit(unit: object) -> float | None:
    """Return the length of `unit` in micrometres, or None if it is not a known unit of length."""
    symbol = str(unit).strip()
    # Only full names are case-insensitive and have plurals: Mm is not mm, and ms is not m.
    name = symbol.lower().replace("metre", "meter").removesuffix("s") if len(symbol) > 3 else symbol
    return _MICRONS_PER_UNIT.get(symbol) or _MICRONS_PER_UNIT.get(name)
