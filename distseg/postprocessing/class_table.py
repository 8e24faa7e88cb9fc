"""The class table: the size, area and band statistics of each class of the labels as written."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.legend import ClassLegend
from distseg.core.raster import Band
from distseg.kernels.quantization import Quantizer
from distseg.kernels.statistics import ClassSums, compute_class_sums
from distseg.postprocessing.pixel_area import PixelAreas, get_quantity_name

type Columns = dict[str, list[Any]]


@dataclass(frozen=True, eq=False)
class ClassTable:
    """Arrays are in label order. `means` and `deviations` are (class, band), in the source's units."""

    band_names: list[str]
    colours: list[str]
    pixel_counts: NDArray[np.int64]
    means: NDArray[np.float64]
    deviations: NDArray[np.float64] | None = None
    areas: NDArray[np.floating] | None = None
    area_unit: str = "m2"
    names: tuple[str, ...] | None = None  # With a legend.

    @property
    def shares(self) -> NDArray[np.float64]:
        return self.pixel_counts / max(1, int(self.pixel_counts.sum()))

    def build_columns(self) -> Columns:
        assert self.areas is not None and self.deviations is not None
        columns: Columns = {
            "class": list(range(1, len(self.pixel_counts) + 1)),
            **({"name": list(self.names)} if self.names else {}),
            "pixels": self.pixel_counts.tolist(),
            "share": self.shares.tolist(),
            f"{get_quantity_name(self.area_unit)}_{self.area_unit}": self.areas.tolist(),
            "colour": self.colours,
        }
        name_counts = Counter(self.band_names)
        names = [
            name if name_counts[name] == 1 else f"{name}#{number}" for number, name in enumerate(self.band_names, 1)
        ]
        for prefix, values in (("mean", self.means), ("std", self.deviations)):
            columns |= {f"{prefix}_{name}": column for name, column in zip(names, values.T.tolist(), strict=True)}
        return columns


class ClassTotals(NamedTuple):
    sums: ClassSums
    area_multiples: NDArray[Any]  # (class,): in units of `PixelAreas.area_quantum`.


@dataclass(frozen=True, eq=False)
class ClassTableAccumulator:
    bands: tuple[Band, ...]
    quantizer: Quantizer  # Of the raster's own values.
    pixel_areas: PixelAreas
    legend: ClassLegend

    def compute_state(self, chunk: Chunk, labels: NDArray[Any]) -> ClassTotals:
        class_count = self.legend.class_count
        if not labels.all():  # A legend or a zone may give a valid pixel no class.
            chunk = chunk.select_pixels(labels > 0)
        points = self.quantizer.encode_points(chunk.extract_points())
        sums = compute_class_sums(points, None, chunk.compress_plane(labels) - 1, class_count)
        if self.pixel_areas.is_uniform:
            return ClassTotals(sums, sums.counts)
        plane = self.pixel_areas.compute_multiples(*(np.arange(span.start, span.stop) for span in chunk.window[-2:]))
        multiples = np.broadcast_to(plane, chunk.shape)
        return ClassTotals(sums, np.bincount(labels.reshape(-1), multiples.reshape(-1), class_count + 1)[1:])

    def merge_states(self, left: ClassTotals, right: ClassTotals) -> ClassTotals:
        return ClassTotals(left.sums.merge_sums(right.sums), left.area_multiples + right.area_multiples)

    def finalize_state(self, state: ClassTotals) -> ClassTable:
        scale = np.array([band.scale for band in self.bands])
        offset = np.array([band.offset for band in self.bands])
        nan_if_empty = np.where(state.sums.counts, 1, math.nan)[:, None]
        return ClassTable(
            band_names=[band.display_name for band in self.bands],
            colours=self.legend.hex_colours,
            pixel_counts=state.sums.counts,
            means=(state.sums.compute_means(self.quantizer) * scale + offset) * nan_if_empty,
            deviations=np.sqrt(state.sums.compute_variances()) * np.abs(self.quantizer.step * scale) * nan_if_empty,
            areas=state.area_multiples * self.pixel_areas.area_quantum,
            area_unit=self.pixel_areas.unit,
            names=self.legend.names,
        )


class DatedTables(NamedTuple):
    tables: dict[Any, ClassTable]  # By date, or by the index along t.

    def build_columns(self) -> Columns:
        return concatenate_tables("t", ((time, table.build_columns()) for time, table in self.tables.items()))


@dataclass(frozen=True, eq=False)
class DatedTableAccumulator:
    """The state maps each index along t, which is the first axis, to the state of its class table."""

    times: Sequence[Any]  # The value of the column t at each index.
    table_accumulator: ClassTableAccumulator

    def compute_state(self, chunk: Chunk, labels: NDArray[Any]) -> dict[int, ClassTotals]:
        dates, *spans = chunk.window
        compute_totals = self.table_accumulator.compute_state
        return {
            index: compute_totals(chunk.select_window((slice(index, index + 1), *spans)), date_labels[None])
            for index, date_labels in enumerate(labels, dates.start)
        }

    def merge_states(self, left: dict[int, ClassTotals], right: dict[int, ClassTotals]) -> dict[int, ClassTotals]:
        return merge_grouped_states(self.table_accumulator.merge_states, left, right)

    def finalize_state(self, state: dict[int, ClassTotals]) -> DatedTables:
        finalize_totals = self.table_accumulator.finalize_state
        return DatedTables({self.times[index]: finalize_totals(state[index]) for index in sorted(state)})


def merge_grouped_states[T](merge: Callable[[T, T], T], left: dict[int, T], right: dict[int, T]) -> dict[int, T]:
    return left | right | {key: merge(left[key], right[key]) for key in left.keys() & right}


def concatenate_tables(key_name: str, tables: Iterable[tuple[Any, Columns]]) -> Columns:
    """Return the rows of all `tables`, with each table's key in a first column."""
    columns: Columns = defaultdict(list)
    for key, table in tables:
        for name, values in {key_name: [key] * len(table["class"]), **table}.items():
            columns[name] += values
    return dict(columns)
