"""The class table of each zone, such as a parcel, a district or an annotation."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy import shapely

from distseg.core.chunk import Chunk
from distseg.core.errors import InputError
from distseg.core.windows import Window, get_relative_window, intersect_windows
from distseg.io.vectors import PixelFeatures
from distseg.postprocessing.class_table import (
    ClassTableAccumulator,
    Columns,
    DatedTableAccumulator,
    concatenate_tables,
    merge_grouped_states,
)

POLYGON_DIMENSION = 2


@dataclass(frozen=True, eq=False)
class Zones:
    """Zones may overlap. They are divided into *layers*, within each of which no two zones share any area."""

    features: PixelFeatures
    names: list[str] | list[int]  # (zone,)
    feature_zones: NDArray[np.intp]  # (feature,): -1 for a feature off the raster.
    zone_layers: NDArray[np.intp]  # (zone,)

    @classmethod
    def from_features(cls, features: PixelFeatures, field: str | None) -> Self:
        """Features with one value of `field` form one zone. Without a field each is a zone, numbered from 1."""
        geometries = features.geometries
        if not (shapely.get_dimensions(geometries) == POLYGON_DIMENSION).any():
            raise InputError(f"{features.layer.name} has no polygon on the raster; zones must be polygons.")
        values: Any = features.layer.get_field_values(field) if field else range(1, len(geometries) + 1)
        is_present = ~shapely.is_missing(geometries)
        names = list(dict.fromkeys(values[index] for index in np.flatnonzero(is_present)))
        indices = {name: index for index, name in enumerate(names)}
        feature_zones = np.where(is_present, [indices.get(value, -1) for value in values], -1)
        first, second = shapely.STRtree(geometries).query(geometries)
        is_ordered = feature_zones[first] > feature_zones[second]
        first = first[is_ordered]
        second = second[is_ordered]
        overlaps = shapely.relate_pattern(geometries[first], geometries[second], "T********")
        earlier_zones = defaultdict(list)
        for zone, earlier_zone in zip(feature_zones[first[overlaps]], feature_zones[second[overlaps]], strict=True):
            earlier_zones[zone].append(earlier_zone)
        zone_layers = np.zeros(len(names), np.intp)
        for zone, earlier in sorted(earlier_zones.items()):
            zone_layers[zone] = min(set(range(len(earlier) + 1)) - set(zone_layers[earlier]))
        return cls(features, names, feature_zones, zone_layers)

    def compute_bounding_window(self, feature_indices: NDArray[np.intp]) -> Window:
        left, top, right, bottom = shapely.total_bounds(self.features.geometries[feature_indices])
        return slice(math.floor(top), math.floor(bottom) + 1), slice(math.floor(left), math.floor(right) + 1)


@dataclass(frozen=True, eq=False)
class ZoneTableAccumulator:
    """The state maps the index of each zone to the state of its class table."""

    zones: Zones
    table_accumulator: ClassTableAccumulator | DatedTableAccumulator

    def compute_state(self, chunk: Chunk, labels: NDArray[Any]) -> dict[int, Any]:
        zones = self.zones
        candidates = zones.features.find_features(chunk.window)
        candidate_layers = zones.zone_layers[zones.feature_zones[candidates]]
        states = {}
        for layer in np.unique(candidate_layers):
            feature_indices = candidates[candidate_layers == layer]
            numbers = zones.features.rasterize_window(chunk.window, feature_indices)
            pixel_zones = np.where(numbers > 0, zones.feature_zones.take(numbers - 1), -1)
            feature_zones = zones.feature_zones[feature_indices]
            for zone in np.unique(feature_zones).tolist():
                bounding_window = zones.compute_bounding_window(feature_indices[feature_zones == zone])
                window = intersect_windows((*chunk.window[:-2], *bounding_window), chunk.window)
                if any(span.start >= span.stop for span in window):
                    continue
                index = get_relative_window(window, chunk.window)
                zone_labels = labels[index] * (pixel_zones[index[-2:]] == zone)
                states[zone] = self.table_accumulator.compute_state(chunk.select_window(window), zone_labels)
        return states

    def merge_states(self, left: dict[int, Any], right: dict[int, Any]) -> dict[int, Any]:
        merge: Callable[[Any, Any], Any] = self.table_accumulator.merge_states
        return merge_grouped_states(merge, left, right)

    def finalize_state(self, state: dict[int, Any]) -> Columns:
        tables = ((zone, self.table_accumulator.finalize_state(state[zone])) for zone in sorted(state))
        return concatenate_tables("zone", ((self.zones.names[zone], table.build_columns()) for zone, table in tables))
