"""Refuses scenes whose values are in different units, such as reflectance and reflectance times 10,000.

Another season, or a scene of only water or cloud, changes the magnitude of the values by a factor of up to about 20.
So a smaller factor than `MAX_MAGNITUDE_RATIO` counts only where the two sides also store their values differently.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np

from distseg.core.errors import InputError, format_option
from distseg.core.raster import Band, Raster
from distseg.features.base import FloatArray
from distseg.models.fitted_model import FittedModel
from distseg.scan.probes import probe_valid_values

MAX_MAGNITUDE_RATIO = 40
MAX_DARKENING = 20
MAX_DIVIDED_RATIO = 2
MAX_DTYPE_EXCESS = 2  # The factor by which one side's values may exceed the largest value of the other's dtype.
MAX_FRACTION = 2  # A reflectance can exceed 1.
MIN_NON_FRACTION = 20
MAX_BLANK_LEVEL = 8  # Integers up to this are the noise of an empty field, in any units.
PERCENTILES = (1, 50, 99)


@dataclass(frozen=True, eq=False)
class ValueMagnitudes:
    """The absolute values of a model or a scene, in the source's units. A pixel's is that of its largest band."""

    name: str
    bands: Sequence[Band]
    lower: float  # Nearly all pixels are above this.
    median: float
    upper: float  # Nearly all pixels are below this.
    band_medians: FloatArray
    band_uppers: FloatArray
    is_integral: bool  # Whether all values are whole numbers.

    @property
    def is_blank(self) -> bool:
        return self.is_integral and self.upper <= MAX_BLANK_LEVEL

    @classmethod
    def from_model(cls, model: FittedModel) -> Self:
        clustering = model.sweep[max(model.sweep)]
        magnitudes = np.abs(clustering.means)
        pixel_magnitudes = magnitudes.max(axis=1)
        medians = np.quantile(magnitudes, 0.5, axis=0, weights=clustering.counts, method="inverted_cdf")
        return cls(
            name="the model",
            bands=model.bands,
            lower=pixel_magnitudes.min(),
            median=medians.max(),
            upper=pixel_magnitudes.max(),
            band_medians=medians,
            band_uppers=magnitudes.max(axis=0),
            is_integral=all(map(_is_plain_integer, model.bands)),
        )

    @classmethod
    def from_values(cls, raster: Raster, values: FloatArray) -> Self | None:
        """Summarise (point, band) values. Return None if they are all zero or all equal, as fill is in any units."""
        values = values[values.any(axis=1)]
        if not len(values) or (values == values[0, 0]).all():
            return None
        magnitudes = np.abs(values)
        lower, median, upper = np.percentile(magnitudes.max(axis=1), PERCENTILES)
        _, band_medians, band_uppers = np.percentile(magnitudes, PERCENTILES, axis=0)
        is_integral = bool((values % 1 == 0).all())
        return cls(raster.name, raster.bands, lower, median, upper, band_medians, band_uppers, is_integral)


def validate_units(model: FittedModel, raster: Raster, values: FloatArray) -> None:
    """Raise `InputError` if the probed (point, band) `values` of `raster` are in other units than the model."""
    scene = ValueMagnitudes.from_values(raster, values)
    if scene and (evidence := _find_mismatch(ValueMagnitudes.from_model(model), scene)):
        raise InputError(
            f"{raster.name} is in other units than the model: {evidence}. Convert its values or declare its scale, "
            f"or set {format_option('ignore_units', True)} to label it as it is."
        )


def validate_common_units(scenes: Sequence[Raster]) -> None:
    """Raise `InputError` if the units of the readable `scenes`, which have the same bands, differ."""
    summaries = []
    for scene in scenes:
        with suppress(InputError):
            summary = ValueMagnitudes.from_values(scene, probe_valid_values(scene))
            if summary and not summary.is_blank:
                summaries.append(summary)
    summaries.sort(key=lambda summary: (summary.median, summary.name))
    if not summaries:
        return
    # The scene of median brightness is the least likely to be all water or all cloud.
    reference = summaries[len(summaries) // 2]
    for summary in summaries:
        if evidence := _find_mismatch(reference, summary):
            raise InputError(
                f"{summary.name} is in other units than {reference.name}, so they cannot share a model: {evidence}. "
                f"Convert its values or declare its scale, or set {format_option('ignore_units', True)}."
            )


def _find_mismatch(reference: ValueMagnitudes, scene: ValueMagnitudes) -> str | None:
    """Return the evidence that the units differ, if there is any."""
    if (
        scene.upper > MAX_MAGNITUDE_RATIO * reference.upper > 0
        and scene.median > MAX_MAGNITUDE_RATIO * reference.median
    ):
        return f"it reaches {scene.upper:.5g}, while {reference.name} reaches only {reference.upper:.5g}"
    # Dividing whole numbers leaves fractional parts, which a dark scene in the same units does not have.
    is_divided = reference.is_integral and not scene.is_integral and MAX_DARKENING * scene.upper < reference.median
    max_ratio = MAX_DIVIDED_RATIO if is_divided else MAX_MAGNITUDE_RATIO
    if max_ratio * scene.upper < reference.lower and not scene.is_blank:
        return f"it reaches only {scene.upper:.5g}, while {reference.name} begins at {reference.lower:.5g}"
    return _find_range_excess(scene, reference) or _find_range_excess(reference, scene)


def _find_range_excess(narrow: ValueMagnitudes, wide: ValueMagnitudes) -> str | None:
    """Return the evidence that the values of a band of `wide` lie beyond the nominal range of `narrow`."""
    for index, (narrow_band, wide_band) in enumerate(zip(narrow.bands, wide.bands, strict=True)):
        narrow_upper = narrow.band_uppers[index]
        # Integer images, such as those of fluorescence, can be mostly background, so their bright end counts.
        wide_value = (wide.band_uppers if _is_plain_integer(wide_band) else wide.band_medians)[index]
        is_fraction = 0 < narrow_upper <= MAX_FRACTION and not _is_plain_integer(narrow_band) and not narrow.is_blank
        if is_fraction and wide_value >= MIN_NON_FRACTION:
            narrow_range = f"holds fractions of up to {narrow_upper:.3g}"
        elif wide_value > MAX_DTYPE_EXCESS * _get_dtype_limit(narrow_band):
            narrow_range = f"is {narrow_band.dtype}"
        else:
            continue
        return (
            f"band {narrow_band.display_name!r} of {narrow.name} {narrow_range}, "
            f"while that of {wide.name} reaches {wide_value:.5g}"
        )
    return None


def _is_plain_integer(band: Band) -> bool:
    return band.dtype.kind != "f" and band.scale == 1


def _get_dtype_limit(band: Band) -> float:
    """Return the largest magnitude that `band` can represent, in the source's units."""
    if band.dtype.kind not in "iu":
        return np.inf
    limits = np.iinfo(band.dtype)
    return max(abs(limit * band.scale + band.offset) for limit in (limits.min, limits.max))
