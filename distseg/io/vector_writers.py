"""Writes batches of polygons as GeoPackage, FlatGeobuf, GeoJSON or QuPath's GeoJSON."""

import itertools
import json
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import geopandas
lazy import pyarrow as pa
lazy import pyogrio
lazy import shapely

from distseg.core.georeference import Transform
from distseg.core.legend import ClassLegend

POLYGON_DRIVERS = {".gpkg": "GPKG", ".fgb": "FlatGeobuf", ".geojson": "GeoJSON"}
LAYER_OPTIONS = {"GeoJSON": {"RFC7946": "YES", "COORDINATE_PRECISION": "9"}}
# A straight edge is curved in longitude and latitude, so GeoJSON has a vertex at least once in this many pixels.
MAX_SEGMENT_PIXELS = 32


class PolygonBatch(NamedTuple):
    """Polygons of one plane."""

    wkb: NDArray[np.uint8]
    byte_offsets: NDArray[np.int64]  # (polygon + 1,)
    labels: NDArray[np.uint16]
    pixel_counts: NDArray[np.int64]
    areas: NDArray[np.float64]  # NaN if unknown.
    plane: tuple[int, ...]  # The index along each axis before y.

    def create_wkb_array(self) -> pa.Array:
        buffers = [None, pa.py_buffer(self.byte_offsets), pa.py_buffer(self.wkb)]
        return pa.Array.from_buffers(pa.large_binary(), len(self.labels), buffers)

    def decode_geometries(self) -> NDArray[np.object_]:
        return np.asarray(shapely.from_wkb(self.create_wkb_array().to_numpy(zero_copy_only=False)))


@dataclass(frozen=True)
class PolygonSchema:
    legend: ClassLegend
    crs: str | None
    transform: Transform  # From pixel edges to the polygons' coordinates.
    area_field: str
    plane_axes: tuple[str, ...]  # The names of the axes before y.

    def create_arrow_schema(self) -> pa.Schema:
        fields = {"class": pa.int32(), "name": pa.string(), "pixels": pa.int64(), self.area_field: pa.float64()}
        return pa.schema(fields | dict.fromkeys(self.plane_axes, pa.int32()) | {"geometry": pa.large_binary()})

    def create_record_batch(self, batch: PolygonBatch, max_segment_length: float | None = None) -> pa.RecordBatch:
        geometries = batch.create_wkb_array()
        if max_segment_length:
            geometries = shapely.to_wkb(shapely.segmentize(batch.decode_geometries(), max_segment_length))
        names = pa.array(self.legend.display_names).take(batch.labels - 1)
        columns = [batch.labels, names, batch.pixel_counts, pa.array(batch.areas, from_pandas=True)]
        columns += [np.full(len(batch.labels), index) for index in batch.plane]
        return pa.record_batch([*columns, geometries], self.create_arrow_schema())


def write_polygons(path: Path, batches: Iterator[PolygonBatch], schema: PolygonSchema) -> None:
    """Write in the format of the suffix. GeoJSON is in WGS 84 or, without a CRS, has QuPath's schema."""
    driver = POLYGON_DRIVERS[path.suffix.lower()]
    if driver == "GeoJSON" and not schema.crs:
        _write_qupath_geojson(path, batches, schema)
        return
    a, b, _, d, e, _ = schema.transform
    max_segment_length = MAX_SEGMENT_PIXELS * min(np.hypot(a, d), np.hypot(b, e)) if driver == "GeoJSON" else None
    failures: list[BaseException] = []

    def prefetch_record_batches() -> Iterator[pa.RecordBatch]:
        """Trace each batch while GDAL writes the previous one. GDAL would discard the type of an exception."""
        try:
            with ThreadPoolExecutor(1, "distseg") as executor:
                future = executor.submit(next, batches, None)
                while batch := future.result():
                    future = executor.submit(next, batches, None)
                    yield schema.create_record_batch(batch, max_segment_length)
        except (Exception, KeyboardInterrupt) as error:
            failures.append(error)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        pyogrio.write_arrow(
            pa.RecordBatchReader.from_batches(schema.create_arrow_schema(), prefetch_record_batches()),
            path,
            layer=path.stem if path.stem[0].isalpha() and not path.stem.startswith("gpkg") else f"_{path.stem}",
            driver=driver,
            geometry_name="geometry",
            geometry_type="Polygon",
            crs=schema.crs,
            layer_options=LAYER_OPTIONS.get(driver),
        )
    if failures:
        raise failures[0]


def create_geodataframe(batches: Iterable[PolygonBatch], schema: PolygonSchema) -> geopandas.GeoDataFrame:
    frame = pa.Table.from_batches(map(schema.create_record_batch, batches), schema.create_arrow_schema()).to_pandas()
    return geopandas.GeoDataFrame(frame, geometry=shapely.from_wkb(frame.pop("geometry")), crs=schema.crs)


def _write_qupath_geojson(path: Path, batches: Iterable[PolygonBatch], schema: PolygonSchema) -> None:
    """Write one MultiPolygon for each class and plane, since QuPath is slow with very many annotations."""
    with path.open("wb") as file:
        file.write(b'{"type":"FeatureCollection","features":[')
        separator = b"\n"
        for plane, plane_batches in itertools.groupby(batches, attrgetter("plane")):
            with tempfile.TemporaryDirectory(dir=path.parent) as directory:
                totals = _sort_coordinates_by_class(plane_batches, Path(directory))
                for label, (pixel_count, area) in sorted(totals.items()):
                    properties = _describe_annotation(schema, label, int(pixel_count), area)
                    qupath_plane = {"c": -1, "z": 0, "t": 0} | dict(zip(schema.plane_axes, plane, strict=True))
                    file.write(separator + b'{"type":"Feature","properties":' + json.dumps(properties).encode())
                    file.write(b',"geometry":{"type":"MultiPolygon","plane":' + json.dumps(qupath_plane).encode())
                    file.write(b',"coordinates":[')
                    with Path(directory, str(label)).open("rb") as coordinates:
                        coordinates.seek(len(","))
                        shutil.copyfileobj(coordinates, file)
                    file.write(b"]}}")
                    separator = b",\n"
        file.write(b"\n]}\n")


def _sort_coordinates_by_class(batches: Iterable[PolygonBatch], directory: Path) -> dict[int, NDArray[np.float64]]:
    """Append each polygon's coordinates, after a comma, to its label's file. Return each label's pixels and area."""
    totals: dict[int, NDArray[np.float64]] = {}
    for batch in batches:
        texts = shapely.to_geojson(batch.decode_geometries())
        for label in np.unique(batch.labels).tolist():
            is_selected = batch.labels == label
            with (directory / str(label)).open("a", encoding="ascii") as file:
                file.writelines("," + text[text.index("[") : text.rindex("]") + 1] for text in texts[is_selected])
            sums = np.array([batch.pixel_counts[is_selected].sum(), batch.areas[is_selected].sum()])
            totals[label] = totals.get(label, 0) + sums
    return totals


def _describe_annotation(schema: PolygonSchema, label: int, pixel_count: int, area: float) -> dict[str, Any]:
    name = schema.legend.display_names[label - 1]
    return {
        "objectType": "annotation",
        "classification": {"name": name, "color": schema.legend.colours[label - 1]},
        "class": label,
        "name": name,
        "pixels": pixel_count,
        schema.area_field: None if np.isnan(area) else area,
    }
