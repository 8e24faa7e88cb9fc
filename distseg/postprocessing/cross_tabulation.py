"""Counts how often each label coincides with each class of reference polygons, points or a raster."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
lazy import shapely

from distseg.core.chunk import Chunk, read_chunk
from distseg.core.errors import InputError, format_option
from distseg.core.options import MAX_CLASS_COUNT, InputOptions
from distseg.core.raster import Raster
from distseg.core.windows import Halo, Shape, Window, get_window_shape
from distseg.io.class_names import read_class_names
from distseg.io.readers.masks import apply_mask
from distseg.io.readers.registry import open_dataset
from distseg.io.readers.resampling import (
    compute_grid_mapping,
    infer_level_mapping,
    repeat_planes,
    resample_reader,
    warp_reader,
)
from distseg.io.readers.source import restore_time_axis
from distseg.io.vectors import PixelFeatures, is_vector_source, read_features
from distseg.postprocessing.pixel_area import PixelAreas
from distseg.scan.chunk_tasks import ChunkFunction
from distseg.scan.context import RunContext

DEFAULT_FIELDS = ("classification", "class")  # The first is QuPath's.

type ClassPlane = tuple[NDArray[Any], NDArray[np.bool_]]  # The class of each pixel, and whether it has one.
type ValuePair = tuple[int, int]  # A label and a reference value.


class Reference(Protocol):
    kind: ClassVar[str]  # "polygons", "points" or "raster"

    @property
    def name(self) -> str: ...

    @property
    def files(self) -> tuple[str, ...]: ...

    @property
    def class_names(self) -> dict[int, str]:
        """The names of the values that `sample_window` returns."""

    def sample_window(self, window: Window) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """Return the flat indices into `window` of its samples, and their values."""


@dataclass(frozen=True, eq=False)
class VectorReference:
    """A sample is a pixel whose centre lies in a polygon. Values index the distinct texts of a field."""

    kind: ClassVar[str] = "polygons"

    features: PixelFeatures
    feature_values: NDArray[np.intp]
    class_names: dict[int, str]

    @property
    def name(self) -> str:
        return self.features.layer.name

    @property
    def files(self) -> tuple[str, ...]:
        return self.features.layer.files

    def sample_window(self, window: Window) -> tuple[NDArray[np.intp], NDArray[Any]]:
        numbers = self.features.rasterize_window(window).reshape(-1)
        indices = np.flatnonzero(numbers)
        return indices, self.feature_values[numbers[indices] - 1]


class PointReference(VectorReference):
    """Each point is a sample, even if several lie in one pixel."""

    kind: ClassVar[str] = "points"

    def sample_window(self, window: Window) -> tuple[NDArray[np.intp], NDArray[Any]]:
        feature_indices = self.features.find_features(window)
        coordinates, owners = shapely.get_coordinates(self.features.geometries[feature_indices], return_index=True)
        positions = np.floor(coordinates[:, ::-1]).astype(np.intp) - [span.start for span in window]
        shape = get_window_shape(window)
        is_inside = ((positions >= 0) & (positions < shape)).all(axis=1)
        indices = np.ravel_multi_index(tuple(positions[is_inside].T), shape)
        return indices, self.feature_values[feature_indices[owners[is_inside]]]


@dataclass(frozen=True, eq=False)
class RasterReference:
    kind: ClassVar[str] = "raster"

    raster: Raster  # On the grid of the labels.
    class_names: dict[int, str]

    @property
    def name(self) -> str:
        return self.raster.name

    @property
    def files(self) -> tuple[str, ...]:
        return self.raster.files

    def sample_window(self, window: Window) -> tuple[NDArray[np.intp], NDArray[Any]]:
        values, valid = extract_classes(self.raster.name, self.raster.bands[0].nodata, read_chunk(self.raster, window))
        indices = np.flatnonzero(valid)
        return indices, values.reshape(-1)[indices]


class CrossTabulation(NamedTuple):
    """Areas are in multiples of `PixelAreas.area_quantum`."""

    sample_counts: Counter[ValuePair]
    sample_areas: Counter[ValuePair]
    label_counts: Counter[int]  # Over the whole raster.
    label_areas: Counter[int]
    unlabelled_count: int  # The samples at which the labels are nodata.


def open_class_raster(source: Any, stack_axes: tuple[str, ...] = ()) -> Raster:
    """Open a raster of classes with its stored values, since a palette defines only their display.

    An unnamed third axis is the last of `stack_axes`.
    """
    dataset = restore_time_axis(open_dataset(source, InputOptions(stack=next(reversed(stack_axes), None))))
    rasters = [layer.raster for layer in dataset.layers]
    if (band_count := sum(len(raster.bands) for raster in rasters)) != 1:
        raise InputError(f"{dataset.name} has {band_count} bands, but a raster of classes must have one.")
    [raster] = rasters
    for create_mask in dataset.masks:
        raster = apply_mask(raster, create_mask(raster))
    return replace(raster, name=dataset.name, files=(*raster.files, *dataset.files))


def extract_classes(name: str, nodata: float | None, chunk: Chunk) -> ClassPlane:
    """Return the classes of a chunk. 0 is nodata, unless the raster declares another value."""
    values = chunk.values[..., 0]
    valid = np.ones(chunk.shape, bool) if chunk.valid is None else chunk.valid
    if nodata is None or np.isnan(nodata):
        valid = valid & (values != 0)
    if values.dtype.kind == "f" and (values[valid] % 1).any():
        raise InputError(f"{name} has fractional values, but classes must be integers.")
    return values, valid


def open_reference(source: Any, field: str | None, target: Raster, full_shape: Shape | None = None) -> Reference:
    """Open reference data for the grid of `target`. `full_shape` is that of `project_layer`."""
    if is_vector_source(source):
        return _create_vector_reference(read_features(source, target, full_shape), field, target)
    raster = open_class_raster(source, target.stack_axes)
    if field is not None:
        raise InputError(f"{format_option('field', field)} applies to vector data, but {raster.name} is a raster.")
    mapping = infer_level_mapping(target.shape, raster.shape)
    if raster.georeference.transform and target.georeference.transform:
        mapping = compute_grid_mapping(target, raster)
    elif mapping is None:
        raise InputError(
            f"{raster.name} (shape {raster.shape}) is not a pyramid level of {target.name} (shape {target.shape}), "
            "and one of them has no transform; give both the same extent."
        )
    reader = resample_reader(target, raster, mapping) if mapping else warp_reader(target, raster)
    reader = repeat_planes(target, raster, reader)
    aligned = replace(raster, shape=target.shape, stack_axes=target.stack_axes, reader=reader)
    return RasterReference(aligned, read_class_names(source))


def cross_tabulate(
    source: Raster,
    halo: Halo | None,
    compute_classes: ChunkFunction[ClassPlane],
    reference: Reference | None,
    pixel_areas: PixelAreas,
    context: RunContext,
) -> CrossTabulation:
    """Compare the classes of each chunk of `source` with `reference`, in one pass."""
    context.session.check_readable(reference.files if isinstance(reference, RasterReference) else ())
    tabulate_chunk = partial(_tabulate_chunk, compute_classes, reference, pixel_areas)
    tabulation = _merge_tabulations(context.map_chunks("comparing", source, tabulate_chunk, _merge_tabulations, halo))
    if reference and not tabulation.sample_counts:
        raise InputError(f"No valid pixel of {source.name} has a class in {reference.name}; check that they overlap.")
    return tabulation


def _create_vector_reference(features: PixelFeatures, field: str | None, target: Raster) -> VectorReference:
    layer = features.layer
    if len(target.shape) > 2:
        raise InputError(f"{layer.name} describes one plane, but {target.name} has several; select one of them.")
    fields = {name.lower() for name in layer.fields}
    field = field or next((name for name in DEFAULT_FIELDS if name in fields), None)
    if field is None:
        raise InputError(
            f"Set {format_option('field')} to the field of {layer.name} that holds the classes; its fields are: "
            f"{', '.join(layer.fields) or 'none'}."
        )
    texts = np.array(layer.get_field_values(field), object)
    geometries = features.geometries.copy()
    geometries[texts == ""] = None
    names, values = np.unique(np.where(shapely.is_missing(geometries), "", texts), return_inverse=True)
    _validate_class_count(len(names), f"The field {field!r} of {layer.name}")
    dimensions = set(shapely.get_dimensions(geometries).tolist()) - {-1}
    reference_type = PointReference if dimensions == {0} else VectorReference
    class_names = {value: name for value, name in enumerate(names) if name}
    return reference_type(replace(features, geometries=geometries), values, class_names)


def _tabulate_chunk(
    compute_classes: ChunkFunction[ClassPlane], reference: Reference | None, pixel_areas: PixelAreas, chunk: Chunk
) -> CrossTabulation:
    labels, valid = (plane.reshape(-1) for plane in compute_classes(chunk))
    areas = None
    if not pixel_areas.is_uniform:
        plane = pixel_areas.compute_multiples(*(np.arange(span.start, span.stop) for span in chunk.window[-2:]))
        areas = np.nan_to_num(np.broadcast_to(plane, chunk.shape).reshape(-1))
    label_counts, label_areas = _count_combinations([labels[valid]], None if areas is None else areas[valid])
    indices, values = reference.sample_window(chunk.window) if reference else (np.empty(0, np.intp), np.empty(0))
    is_labelled = valid[indices]
    indices = indices[is_labelled]
    samples = _count_combinations([labels[indices], values[is_labelled]], None if areas is None else areas[indices])
    totals = (Counter({label: total for (label,), total in item.items()}) for item in (label_counts, label_areas))
    return CrossTabulation(*samples, next(totals), next(totals), len(is_labelled) - len(indices))


def _count_combinations(
    columns: list[NDArray[Any]], areas: NDArray[np.float64] | None
) -> tuple[Counter[Any], Counter[Any]]:
    """Return the count and the area of each tuple of values that occurs in `columns`."""
    if not len(columns[0]):
        return Counter(), Counter()
    column_values = []
    keys: Any = 0
    for column in columns:
        minimum = int(column.min())
        if (maximum := int(column.max())) - minimum < MAX_CLASS_COUNT:
            values = np.arange(minimum, maximum + 1)
            indices = column.astype(np.intp) - minimum
        else:
            values, indices = np.unique(column, return_inverse=True)
            _validate_class_count(len(values), "A raster to be compared")
        column_values.append(values)
        keys = keys * len(values) + indices
    counts = np.bincount(keys)
    totals = counts if areas is None else np.bincount(keys, areas).astype(np.int64)
    present = np.flatnonzero(counts)
    coordinates = np.unravel_index(present, list(map(len, column_values)))
    columns = [values[indices].astype(np.int64) for values, indices in zip(column_values, coordinates, strict=True)]
    combinations = list(map(tuple, np.stack(columns, axis=1).tolist()))
    count_map, area_map = (dict(zip(combinations, item[present].tolist(), strict=True)) for item in (counts, totals))
    return Counter(count_map), Counter(area_map)


def _merge_tabulations(tabulations: Iterable[CrossTabulation]) -> CrossTabulation:
    merged = CrossTabulation(Counter(), Counter(), Counter(), Counter(), 0)
    for tabulation in tabulations:
        merged = CrossTabulation._make(left + right for left, right in zip(merged, tabulation, strict=True))  # type: ignore[operator]
        class_count = max(len(merged.label_counts), len({value for _, value in merged.sample_counts}))
        _validate_class_count(class_count, "A raster to be compared")
    return merged


def _validate_class_count(class_count: int, subject: str) -> None:
    if class_count > MAX_CLASS_COUNT:
        raise InputError(f"{subject} has more than {MAX_CLASS_COUNT:,} distinct values; check that they are classes.")
