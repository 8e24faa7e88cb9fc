"""The comparison of a map with reference data, after their classes have been matched."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.legend_table import normalize_class_name
from distseg.io.csv_files import write_csv
from distseg.postprocessing.accuracy import (
    Estimate,
    FloatArray,
    StratifiedEstimates,
    compute_adjusted_rand_index,
    compute_kappa,
    divide_or_nan,
    estimate_from_sample,
)
from distseg.postprocessing.cross_tabulation import CrossTabulation, Reference, ValuePair
from distseg.postprocessing.pixel_area import PixelAreas


class ClassMatching(NamedTuple):
    method: str | None  # "name", "value", or None if no class corresponds.
    classes: list[str]
    rows: dict[int, int]  # The index in `classes` of each label.
    columns: dict[int, int]  # The index in `classes` of each reference value.


@dataclass(frozen=True, eq=False)
class Assessment:
    """The agreement of a map with reference data. A measure that is undefined is NaN.

    Attributes
    ----------
    classes : list of str
        The classes of the map, and then any further classes of the reference.
    confusion_matrix : (class, class) int64
        Counts of pixels or points. Rows are the map, and columns the reference.
    area_matrix : (class, class) float64 or None
        The same in `area_unit`, if the reference is a raster and the pixels' area is known.
    overall_accuracy, kappa, adjusted_rand_index : float
        Measures of `confusion_matrix`.
    users_accuracy, producers_accuracy : (class,) float64
        The diagonal's share of each row, and of each column.
    mapped_areas : (class,) float64
        The area of each class in the whole map, in `area_unit`.
    estimates : StratifiedEstimates or None
        For points: `overall_accuracy`, `users_accuracy`, `producers_accuracy` and `area`, weighted by `mapped_areas`.
        Each has a `value` and `ci95`, half the width of its 95% confidence interval.
    matched_by : str or None
        "name" or "value". None if no class corresponds, in which case only `adjusted_rand_index` is defined.
    notes : tuple of str
        The messages of the run.
    """

    labels_name: str
    reference_name: str
    reference_kind: str
    matched_by: str | None
    classes: list[str]
    confusion_matrix: NDArray[np.int64]
    area_matrix: FloatArray | None
    mapped_areas: FloatArray
    area_unit: str
    estimates: StratifiedEstimates | None
    notes: tuple[str, ...]

    @classmethod
    def from_tabulation(
        cls,
        tabulation: CrossTabulation,
        labels_name: str,
        label_names: Mapping[int, str],
        reference: Reference,
        pixel_areas: PixelAreas,
    ) -> Self:
        matching = match_classes(tabulation, label_names, reference)
        matrix = _build_matrix(tabulation.sample_counts, matching)
        has_areas = math.isfinite(pixel_areas.area_quantum)
        quantum = pixel_areas.area_quantum if has_areas else 1.0
        mapped_areas = np.zeros(len(matrix))
        for label, multiple in sorted(tabulation.label_areas.items()):
            mapped_areas[matching.rows[label]] += multiple * quantum
        notes = _describe_matching(matching, labels_name, reference.name, bool(label_names))
        if reference.kind != "raster" and tabulation.unlabelled_count:
            notes.append(f"{tabulation.unlabelled_count:,} reference samples lie on nodata and are left out.")
        estimates = None
        if reference.kind == "points" and matching.method:
            if unsampled := np.flatnonzero((mapped_areas > 0) & (matrix.sum(axis=1) == 0)).tolist():
                names = ", ".join(matching.classes[index] for index in unsampled)
                notes.append(f"Areas are not estimated, because no point lies in the map's classes: {names}.")
            else:
                estimates = estimate_from_sample(matrix, mapped_areas)
        area_matrix = _build_matrix(tabulation.sample_areas, matching).astype(np.float64) * quantum
        return cls(
            labels_name=labels_name,
            reference_name=reference.name,
            reference_kind=reference.kind,
            matched_by=matching.method,
            classes=matching.classes,
            confusion_matrix=matrix,
            area_matrix=area_matrix if reference.kind == "raster" and has_areas else None,
            mapped_areas=mapped_areas,
            area_unit=pixel_areas.unit if has_areas else "px",
            estimates=estimates,
            notes=tuple(notes),
        )

    @property
    def sample_count(self) -> int:
        return int(self.confusion_matrix.sum())

    @property
    def overall_accuracy(self) -> float:
        return float(self._agreeing_counts.sum() / self.sample_count)

    @property
    def users_accuracy(self) -> FloatArray:
        return divide_or_nan(self._agreeing_counts, self.confusion_matrix.sum(axis=1))

    @property
    def producers_accuracy(self) -> FloatArray:
        return divide_or_nan(self._agreeing_counts, self.confusion_matrix.sum(axis=0))

    @property
    def kappa(self) -> float:
        return compute_kappa(self.confusion_matrix) if self.matched_by else math.nan

    @cached_property
    def adjusted_rand_index(self) -> float:
        return compute_adjusted_rand_index(self.confusion_matrix)

    @property
    def matrix_unit(self) -> str:
        """The unit of the entries of `build_rows`."""
        count_unit = "points" if self.reference_kind == "points" else "pixels"
        return count_unit if self.area_matrix is None else self.area_unit

    @property
    def _agreeing_counts(self) -> FloatArray:
        return self.confusion_matrix.diagonal().astype(np.float64) * (1.0 if self.matched_by else math.nan)

    def build_rows(self) -> list[list[Any]]:
        """Return the matrix, in area if there is an `area_matrix`, with a header, totals and accuracies."""
        matrix = self.confusion_matrix if self.area_matrix is None else self.area_matrix
        # A class without any sample is omitted. Without a matching, each has only a row or only a column.
        rows, columns = (np.flatnonzero(matrix.any(axis=axis)) for axis in (1, 0))
        if self.matched_by:
            rows = columns = np.union1d(rows, columns)
        header = [f"map \\ reference ({self.matrix_unit})", *(self.classes[column] for column in columns)]
        users_accuracy = self.users_accuracy.tolist()
        return [
            [*header, "total", "users_accuracy"],
            *(
                [self.classes[row], *matrix[row, columns].tolist(), matrix[row].sum().item(), users_accuracy[row]]
                for row in rows
            ),
            ["total", *matrix.sum(axis=0)[columns].tolist(), matrix.sum().item(), math.nan],
            ["producers_accuracy", *self.producers_accuracy[columns].tolist(), math.nan, self.overall_accuracy],
        ]

    def format_rows(self) -> list[list[str]]:
        """Return `build_rows` as text for display."""
        header, *rows = self.build_rows()
        number_format = ",.0f" if rows[-2][-2] >= 1000 or self.area_matrix is None else ".4g"
        texts = [
            [name, *(format_number(value, number_format) for value in row[:-1]), format_number(row[-1])]
            for name, *row in rows[:-1]
        ]
        if not self.matched_by:
            return [row[:-1] for row in (header, *texts)]
        return [[*header[:-1], "user's"], *texts, ["producer's", *map(format_number, rows[-1][1:])]]

    def format_estimate_rows(self) -> list[list[str]]:
        """Return the `estimates` of each class as text for display, below a header."""
        if not self.estimates:
            return []
        area_format = ",.0f" if self.mapped_areas.sum() >= 1000 else ".4g"
        columns = [
            ["class", *self.classes],
            [f"mapped ({self.area_unit})", *(format(area, area_format) for area in self.mapped_areas)],
        ]
        for heading, estimate, number_format in (
            (f"estimated ({self.area_unit})", self.estimates.area, area_format),
            ("user's", self.estimates.users_accuracy, ".1%"),
            ("producer's", self.estimates.producers_accuracy, ".1%"),
        ):
            columns.append(
                [heading, *(format_estimate(Estimate(*pair), number_format) for pair in zip(*estimate, strict=True))]
            )
        return list(map(list, zip(*columns, strict=True)))

    def format_measures(self) -> dict[str, str]:
        """Return the overall measures that are defined, as text for display."""
        measures = {
            "Overall accuracy": format_number(self.overall_accuracy),
            "Kappa": format_number(self.kappa, ".3f"),
            "Adjusted Rand index": format_number(self.adjusted_rand_index, ".3f"),
            "Accuracy weighted by area": format_estimate(self.estimates.overall_accuracy) if self.estimates else "",
            "Points" if self.reference_kind == "points" else "Pixels": f"{self.sample_count:,}",
        }
        return {name: text for name, text in measures.items() if text}

    def write_csv(self, path: Path) -> None:
        header, *rows = self.build_rows()
        write_csv(path, header, rows)

    def summary(self) -> dict[str, Any]:
        """Return the object that ``distseg assess --json`` prints, in which NaN is None."""
        return {name: _convert_to_json(getattr(self, name)) for name in SUMMARY_FIELDS}


SUMMARY_FIELDS = (
    *("overall_accuracy", "kappa", "adjusted_rand_index", "classes", "confusion_matrix"),
    *("users_accuracy", "producers_accuracy", "sample_count", "reference_kind", "matched_by"),
    *("area_unit", "mapped_areas", "area_matrix", "estimates", "notes"),
)


def match_classes(tabulation: CrossTabulation, label_names: Mapping[int, str], reference: Reference) -> ClassMatching:
    """Match by name if any name is shared, or else by value if the reference's classes are integers."""
    map_names = {label: label_names.get(label, str(label)) for label in sorted(tabulation.label_counts)}
    values = sorted({value for _, value in tabulation.sample_counts})
    reference_names = {value: reference.class_names.get(value, str(value)) for value in values}
    value_texts = {value: str(value) for value in values} if reference.kind == "raster" else reference_names
    map_keys: dict[int, Any] = {label: normalize_class_name(name) for label, name in map_names.items()}
    reference_keys: dict[int, Any] = {value: normalize_class_name(name) for value, name in reference_names.items()}
    method = None
    if set(map(normalize_class_name, label_names.values())) & set(
        map(normalize_class_name, reference.class_names.values())
    ):
        method = "name"
    elif all(re.fullmatch(r"-?\d+", text) for text in value_texts.values()):
        method = "value"
        map_keys = {label: label for label in map_names}
        reference_keys = dict(
            sorted(((value, int(text)) for value, text in value_texts.items()), key=lambda item: item[1])
        )
    else:
        map_keys = {label: label for label in map_names}
    classes: dict[Any, str] = {}
    for keys, names in ((map_keys, map_names), (reference_keys, reference_names)):
        for value, key in keys.items():
            classes.setdefault(key, names[value])
    indices = {key: index for index, key in enumerate(classes)}
    rows, columns = ({value: indices[key] for value, key in keys.items()} for keys in (map_keys, reference_keys))
    return ClassMatching(method, list(classes.values()), rows, columns)


def format_number(value: float, number_format: str = ".1%") -> str:
    return "" if math.isnan(value) else format(value, number_format)


def format_estimate(estimate: Estimate, number_format: str = ".1%") -> str:
    return " +/- ".join(filter(None, (format_number(value, number_format) for value in estimate)))


def _build_matrix(totals: Counter[ValuePair], matching: ClassMatching) -> NDArray[np.int64]:
    matrix = np.zeros((len(matching.classes),) * 2, np.int64)
    for (label, value), total in totals.items():
        matrix[matching.rows[label], matching.columns[value]] += total
    return matrix


def _describe_matching(matching: ClassMatching, labels_name: str, reference_name: str, is_named: bool) -> list[str]:
    if matching.method is None:
        return [
            f"No class of {labels_name} has a name that occurs in {reference_name}, so there is no accuracy; "
            "name its classes with a legend."
        ]
    notes = []
    if matching.method == "value" and is_named:
        notes.append(f"No class name of {labels_name} occurs in {reference_name}, so classes are matched by value.")
    if absent := sorted(set(matching.columns.values()) - set(matching.rows.values())):
        names = ", ".join(matching.classes[index] for index in absent)
        notes.append(f"These classes of {reference_name} do not occur in {labels_name}: {names}.")
    return notes


def _convert_to_json(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic():
            return _convert_to_json(value.tolist())
        case Estimate() | StratifiedEstimates():
            return {name: _convert_to_json(item) for name, item in value._asdict().items()}
        case list() | tuple():
            return list(map(_convert_to_json, value))
        case float() if math.isnan(value):
            return None
    return value
