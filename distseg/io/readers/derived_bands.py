"""Bands that are computed from others: spectral indices and the `expression` option."""

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.bands import find_named_band, select_bands, split_band_list
from distseg.core.errors import InputError, format_option
from distseg.core.expressions import (
    REFLECTANCE_INDICES,
    SPECTRAL_INDICES,
    evaluate_expression,
    list_band_names,
    parse_expression,
    quote_band_name,
    substitute_names,
)
from distseg.core.nodata import NodataRule
from distseg.core.options import InputOptions
from distseg.core.raster import Band, PixelData, Raster, find_common_dtype
from distseg.core.windows import STRIP_VALUE_COUNT, Window
from distseg.io.readers.adapters import PixelTransform, TransformedReader

DERIVED_DTYPE = np.dtype(np.float32)


class BandResolver:
    """Finds the bands of one source that options and expressions name."""

    def __init__(self, source_name: str, bands: Sequence[Band], numbered_count: int, options: InputOptions) -> None:
        self._source_name = source_name
        self._bands = bands
        self._numbered_count = numbered_count
        self._definitions: dict[str, Band] = {}
        self._used_definitions: set[str] = set()
        for definition in options.definitions:
            name, _, formula = definition.partition("=")
            self._definitions[name.casefold()] = self._create_derived_band(name, formula)

    def select_bands(self, requested_bands: Any, default_bands: Sequence[Band]) -> list[Band]:
        """Return the requested or the default bands, and then each expression that nothing lists or uses."""
        selected = list(default_bands)
        if requested_bands is not None:
            items = {item.casefold() for item in split_band_list(requested_bands)}
            indices = {
                name: self._create_derived_band(name, formula)
                for name, formula in SPECTRAL_INDICES.items()
                if name in items - self._definitions.keys()
                and not find_named_band(self._source_name, self._bands, name)
            }
            derived = indices | self._definitions
            selected = select_bands(self._source_name, self._bands, requested_bands, self._numbered_count, derived)
        unused = (band for key, band in self._definitions.items() if key not in self._used_definitions)
        selected += [band for band in unused if band not in selected]
        for band in selected:
            if band.expression and sum(other.display_name == band.name for other in selected) > 1:
                raise InputError(f"{self._source_name} has a band {band.name!r} already; rename the expression.")
        return selected

    def bind_expression(self, band: Band) -> tuple[ast.expr, dict[str, Band]]:
        """Return the tree of a derived band, and the source's band for each name in it."""
        assert band.name and band.expression
        try:
            formula = substitute_names(band.expression, partial(self._expand_name, band.name, is_explicit=False))
            tree = parse_expression(formula)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"the expression of the band {band.name!r} is invalid; use {error}.") from None
        return tree, {name: self._find_band(band.name, name) for name in list_band_names(tree)}

    def _create_derived_band(self, name: str, formula: str) -> Band:
        """The band's expression uses common names where it can, so that it has the same meaning for other sensors."""
        try:
            expression = substitute_names(formula, partial(self._expand_name, name, is_explicit=True))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"the expression of {name!r} is too long when it is expanded; use {error}.") from None
        return Band(0, DERIVED_DTYPE, name, expression=expression)

    def _expand_name(self, derived_name: str, name: str, is_explicit: bool) -> str:
        """Return the expression that `name` stands for. A model's expression is expanded already, so bands lead."""
        key = name.casefold()
        is_band = find_named_band(self._source_name, self._bands, name) is not None
        if key in self._definitions and (is_explicit or not is_band):
            self._used_definitions.add(key)
            return self._definitions[key].expression or ""
        if key in SPECTRAL_INDICES and not is_band:
            return self._create_derived_band(key, SPECTRAL_INDICES[key]).expression or ""
        band = self._find_band(derived_name, name)
        return quote_band_name(band.common_name or band.display_name)

    def _find_band(self, derived_name: str, name: str) -> Band:
        if band := find_named_band(self._source_name, self._bands, name):
            return band
        match = re.fullmatch(r"b(?:and)?_?(\d+)", name, re.IGNORECASE)
        has_sensor_numbers = any(re.fullmatch(r"B\d+", band.name or "") for band in self._bands)
        if match and not has_sensor_numbers and 1 <= int(match[1]) <= self._numbered_count:
            return self._bands[int(match[1]) - 1]
        names = ", ".join(band.full_name for band in self._bands[:30])
        raise InputError(
            f"{derived_name} needs the band {name!r}, but {self._source_name} has {names}; if one of those is it, "
            f"define it as in {format_option('expression', f'{name}={quote_band_name(self._bands[0].display_name)}')}."
        )


@dataclass(frozen=True)
class _Derivation(PixelTransform):
    """Copies or computes each band. Sources and operands are indices into the source's selected bands."""

    outputs: tuple[int | tuple[ast.expr, dict[str, int]], ...]
    source_bands: tuple[Band, ...]
    source_dtype: np.dtype[Any]
    nodata_rule: NodataRule
    dtype: np.dtype[Any]

    def get_source_bands(self, band_indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(band.index for band in self.source_bands)

    def transform_pixels(self, window: Window, band_indices: tuple[int, ...], pixels: PixelData) -> PixelData:
        source_values = pixels[0].astype(self.source_dtype, copy=False)
        valid, _ = self.nodata_rule.compute_validity(source_values, pixels[1])
        points = source_values.reshape(-1, source_values.shape[-1])
        values = np.empty((len(points), len(band_indices)), self.dtype)
        strip_length = STRIP_VALUE_COUNT // 8
        for start in range(0, len(points), strip_length):
            strip = slice(start, start + strip_length)
            for destination, index in enumerate(band_indices):
                with np.errstate(all="ignore"):  # A value that overflows becomes infinite, and so invalid.
                    values[strip, destination] = self._compute_band(index, points[strip])
        return values.reshape(*source_values.shape[:-1], -1), valid

    def _compute_band(self, index: int, points: NDArray[Any]) -> NDArray[Any]:
        output = self.outputs[index]
        if isinstance(output, int):
            return points[:, output]
        tree, operands = output
        planes = {name: _apply_units(points[:, i], self.source_bands[i]) for name, i in operands.items()}
        return evaluate_expression(tree, planes).astype(DERIVED_DTYPE)


def list_source_bands(selected_bands: Sequence[Band], resolver: BandResolver) -> list[Band]:
    """Return the bands that `selected_bands` are, or are computed from, each once."""
    groups = (resolver.bind_expression(band)[1].values() if band.expression else [band] for band in selected_bands)
    return list({band.number: band for group in groups for band in group}.values())


def derive_bands(raster: Raster, selected_bands: Sequence[Band], resolver: BandResolver, band_count: int) -> Raster:
    """Return `selected_bands`, given a raster of their `list_source_bands`. The source has `band_count` bands."""
    if not any(band.expression for band in selected_bands):
        return raster
    indices = {band.number: index for index, band in enumerate(raster.bands)}
    outputs: list[int | tuple[ast.expr, dict[str, int]]] = []
    bands = []
    for index, band in enumerate(selected_bands):
        if band.expression:
            tree, operands = resolver.bind_expression(band)
            operand_indices = {name: indices[operand.number] for name, operand in operands.items()}
            _validate_reflectance(raster, band, list(operand_indices.values()))
            outputs.append((tree, operand_indices))
            band_count += 1
            bands.append(Band(index, DERIVED_DTYPE, band.name, number=band_count, expression=band.expression))
        else:
            outputs.append(indices[band.number])
            bands.append(replace(raster.bands[indices[band.number]], index=index).replace_nodata(None))
    dtype = find_common_dtype([band.dtype for band in bands])
    derivation = _Derivation(tuple(outputs), raster.bands, raster.dtype, NodataRule.from_raster(raster), dtype)
    reader = TransformedReader(raster.reader, derivation)
    return replace(raster, bands=tuple(bands), reader=reader, is_masked=True, fill_values=(), sentinel_values=())


def _validate_reflectance(raster: Raster, band: Band, operand_indices: Sequence[int]) -> None:
    operands = [raster.bands[index] for index in operand_indices]
    is_unscaled = any(operand.dtype.kind != "f" and operand.scale == 1 for operand in operands)
    is_plain_index = band.name in REFLECTANCE_INDICES and (band.expression or "").count("/") == 1
    if is_plain_index and is_unscaled and (band.expression or "").startswith("clip("):
        raise InputError(
            f"{band.name} needs reflectance from 0 to 1, but {raster.name} holds integers without a scale; declare "
            f"its scale, or convert each band as in {format_option('expression', 'red=b3/10000')}."
        )


def _apply_units(stored: NDArray[Any], band: Band) -> NDArray[np.float64]:
    values = stored.astype(np.float64)
    stored_offset = band.offset / band.scale
    # Adding a whole offset first keeps values of opposite sign exactly opposite, so that their sum is exactly zero.
    if math.isclose(stored_offset, round(stored_offset), rel_tol=1e-12):
        return (values + round(stored_offset)) * band.scale
    return values * band.scale + band.offset
