"""Vector features from files and objects, their projection onto a raster's grid, and their rasterisation."""

import importlib.util
import math
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import msgspec
lazy import pyogrio
lazy import pyogrio.raw
lazy import pyproj
lazy import rasterio.features
lazy import shapely
lazy import shapely.geometry
lazy from affine import Affine

from distseg.core.errors import InputError
from distseg.core.fingerprints import compute_fingerprint
from distseg.core.paths import is_url, list_source_paths, redact_url
from distseg.core.raster import Raster
from distseg.core.windows import ChunkGrid, Shape, Window, get_window_shape
from distseg.io.errors import translate_read_errors

GEOJSON_SUFFIXES = (".geojson", ".json")
VECTOR_SUFFIXES = (".gpkg", ".fgb", ".shp", ".shp.zip", *GEOJSON_SUFFIXES)
SHAPEFILE_SIDECARS = (".shx", ".dbf", ".prj", ".cpg")
LAYER_SEPARATOR = "|layername="  # QGIS spells a layer of a GeoPackage in this way.
NOT_VECTOR_DATA = "cannot be read as vector data ({}); export it again as GeoPackage or GeoJSON."
# GDAL's rounding depends on the origin, so geometries are rasterised in tiles that do not depend on the chunking.
RASTERIZATION_TILE_SIDE = 512
SEGMENTS_PER_EXTENT = 200  # Edges are divided into this many segments per raster extent before they are reprojected.

# rasterio hides a warning of its own by changing the process's filters, which is not thread-safe.
_RASTERIZATION_LOCK = threading.Lock()

type Geometries = NDArray[np.object_]


@dataclass(frozen=True, eq=False)
class VectorLayer:
    """Geometries in the coordinates of their source, with their attributes."""

    name: str  # The redacted name that messages use.
    geometries: Geometries  # None stands for a feature without a geometry.
    fields: Mapping[str, Sequence[Any]]
    crs: str | None = None  # None means the raster's own coordinates, or its pixels if it has no transform.
    files: tuple[str, ...] = ()

    @property
    def fingerprint(self) -> str:
        """A hash of the content, whatever the file's name and format."""
        return compute_fingerprint(shapely.to_wkb(self.geometries, hex=True).tolist(), self.fields, self.crs)

    def get_field_values(self, field: str) -> list[str]:
        """Return the text of `field`, in any letter case, for each feature. A null value gives the empty string."""
        matches = [field] if field in self.fields else [name for name in self.fields if name.lower() == field.lower()]
        if not matches:
            raise InputError(f"{self.name} has no field {field!r}; its fields are: {', '.join(self.fields) or 'none'}.")
        return list(map(_format_field_value, self.fields[matches[0]]))


@dataclass(frozen=True, eq=False)
class PixelFeatures:
    """The geometries of a layer on a raster's grid: x is the column and y the row, from the top left corner."""

    layer: VectorLayer
    geometries: Geometries  # One for each feature of `layer`. None stands for one that misses the raster.
    shape: Shape  # (y, x)

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.geometries)

    def find_features(self, window: Window) -> NDArray[np.intp]:
        """Return the ascending indices of the features whose bounds intersect the last two axes of `window`."""
        rows, columns = window[-2:]
        indices: NDArray[np.intp] = self._tree.query(shapely.box(columns.start, rows.start, columns.stop, rows.stop))
        return np.sort(indices)

    def rasterize_window(self, window: Window, feature_indices: NDArray[np.intp] | None = None) -> NDArray[np.int32]:
        """Return, for the last two axes of `window`, the number from 1 of the feature at each pixel, or else 0.

        A polygon covers the pixels whose centres it contains. Where features overlap, the last one wins.
        `feature_indices` restricts the features.
        """
        plane = window[-2:]
        numbers = np.zeros(get_window_shape(plane), np.int32)
        tiles = ChunkGrid(self.shape, (RASTERIZATION_TILE_SIDE,) * 2)
        for tile_index, in_tile, in_window in tiles.find_overlapping_chunks(plane):
            rows, columns = tile = tiles[tile_index]
            indices = self.find_features(tile)
            if feature_indices is not None:
                indices = np.intersect1d(indices, feature_indices)
            bounds = (columns.start - 1, rows.start - 1, columns.stop + 1, rows.stop + 1)
            parts, part_indices = shapely.get_parts(
                shapely.clip_by_rect(self.geometries[indices], *bounds), return_index=True
            )
            if not len(parts):
                continue
            with _RASTERIZATION_LOCK:
                numbers[in_window] = rasterio.features.rasterize(
                    zip(parts, (indices[part_indices] + 1).tolist(), strict=True),
                    get_window_shape(tile),
                    transform=Affine.translation(columns.start, rows.start),
                    dtype=np.int32,
                )[in_tile]
        return numbers


def require_vector_extra(purpose: str) -> None:
    """Raise `InputError` unless the libraries for vector data are installed."""
    if not all(map(importlib.util.find_spec, ("geopandas", "pyarrow", "pyogrio", "shapely"))):
        raise InputError(f"{purpose} needs the libraries for vector data; run: pip install 'distseg[vector]'")


def is_vector_source(source: Any) -> bool:
    """Return whether `source` is the path of a vector file, a shapely or GeoPandas object, or a list of geometries."""
    if paths := list_source_paths(source):
        return len(paths) == 1 and redact_url(paths[0]).split(LAYER_SEPARATOR)[0].lower().endswith(VECTOR_SUFFIXES)
    items = source if isinstance(source, list | tuple) else [source]
    return isinstance(source, VectorLayer) or all(hasattr(type(item), "__geo_interface__") for item in items)


def read_features(source: Any, raster: Raster, full_shape: Shape | None = None) -> PixelFeatures:
    """Read `source` onto the grid of `raster`. See `read_layer` and `project_layer`."""
    return project_layer(read_layer(source, is_in_pixels=not raster.georeference.crs), raster, full_shape)


def read_layer(source: Any, is_in_pixels: bool = False) -> VectorLayer:
    """Read a vector source. With `is_in_pixels`, GeoJSON has no CRS and may have QuPath's schema."""
    if isinstance(source, VectorLayer):
        return source
    paths = list_source_paths(source)
    require_vector_extra(f"Reading {redact_url(paths[0]) if paths else 'geometries'}")
    if not is_vector_source(source):
        description = redact_url(paths[0]) if paths else f"An object of type {type(source).__name__}"
        raise InputError(
            f"{description} is not vector data; give a {', '.join(VECTOR_SUFFIXES)} file, or a shapely or GeoPandas "
            "object."
        )
    if not paths:
        return _convert_object(source)
    path, _, layer_name = paths[0].partition(LAYER_SEPARATOR)
    if not (is_url(path) or os.path.isfile(path)):
        raise InputError(f"{path} does not exist.")
    with translate_read_errors(path, NOT_VECTOR_DATA):
        if is_in_pixels and path.lower().endswith(GEOJSON_SUFFIXES):
            layer = _read_pixel_geojson(path)
        else:
            layer = _read_with_gdal(path, layer_name)
    sidecars = [Path(path).with_suffix(suffix) for suffix in SHAPEFILE_SIDECARS if path.lower().endswith(".shp")]
    return replace(layer, files=(path, *(str(sidecar) for sidecar in sidecars if sidecar.exists())))


def project_layer(layer: VectorLayer, raster: Raster, full_shape: Shape | None = None) -> PixelFeatures:
    """Return `layer` on the grid of `raster`, or raise `InputError` if none of its features intersects the raster.

    Pixel coordinates refer to an image of `full_shape`, of which `raster` is a pyramid level.
    """
    georeference = raster.georeference
    height, width = raster.shape[-2:]
    if layer.crs and not (georeference.crs and georeference.transform):
        raise InputError(
            f"{layer.name} has a CRS, but {raster.name} has no CRS and transform; georeference the image, or give "
            "GeoJSON in pixel coordinates."
        )
    geometries = _repair_geometries(layer.geometries)
    if georeference.transform:
        to_world = Affine(*georeference.transform)
        if layer.crs and not pyproj.CRS(layer.crs).equals(georeference.crs, ignore_axis_order=True):
            geometries = _reproject_geometries(geometries, layer, raster, to_world)
    else:
        full_height, full_width = (full_shape or raster.shape)[-2:]
        to_world = Affine.scale(full_width / width, full_height / height)
    geometries = shapely.transform(geometries, lambda x, y: ~to_world @ (x, y), interleaved=False)
    geometries[~shapely.intersects(geometries, shapely.box(0, 0, width, height))] = None
    if shapely.is_missing(geometries).all():
        raise InputError(
            f"None of the {len(geometries):,} features of {layer.name} intersects {raster.name}; check that they "
            f"cover the same area{' and that its CRS is right' if layer.crs else ', or give it a CRS'}."
        )
    return PixelFeatures(layer, _repair_geometries(geometries), (height, width))


def _read_with_gdal(path: str, layer_name: str) -> VectorLayer:
    name = redact_url(path)
    layer_names = [layer for layer, geometry_type in pyogrio.list_layers(path) if geometry_type]
    if layer_name not in layer_names and (layer_name or len(layer_names) != 1):
        raise InputError(
            f"{name} has the layers {', '.join(layer_names) or '(none)'}; select one as '{name}{LAYER_SEPARATOR}NAME'."
        )
    metadata, _, wkb, columns = pyogrio.raw.read(
        path, layer=layer_name or layer_names[0], force_2d=True, datetime_as_string=True
    )
    fields = {field: column.tolist() for field, column in zip(metadata["fields"], columns, strict=True)}
    return VectorLayer(name, shapely.from_wkb(wkb, on_invalid="fix"), fields, metadata["crs"])


def _read_pixel_geojson(path: str) -> VectorLayer:
    """Read a FeatureCollection, or a single feature or an array of features, which QuPath also exports."""
    document = msgspec.json.decode(Path(path).read_text("utf-8-sig"))
    features = document if isinstance(document, list) else document.get("features", [document])
    shapes = [feature.get("geometry") if feature["type"] == "Feature" else feature for feature in features]
    properties = [feature.get("properties") or {} for feature in features]
    names = dict.fromkeys(name for values in properties for name in values)
    fields = {name: [values.get(name) for values in properties] for name in names}
    geometries = np.array([shape and shapely.geometry.shape(shape) for shape in shapes], object)
    return VectorLayer(path, geometries, fields)


def _convert_object(source: Any) -> VectorLayer:
    if not hasattr(source, "crs"):
        items = source if isinstance(source, list | tuple) else [source]
        return VectorLayer("the geometries", np.array(list(map(shapely.geometry.shape, items)), object), {})
    columns = [name for name in getattr(source, "columns", ()) if name != source.geometry.name]
    fields = {str(name): source[name].to_numpy(object, na_value=None).tolist() for name in columns}
    crs = source.crs.to_wkt() if source.crs else None
    return VectorLayer(f"the {type(source).__name__}", np.array(source.geometry.array, object), fields, crs)


def _format_field_value(value: Any) -> str:
    if isinstance(value, Mapping):  # QuPath's classification has `names` if it is derived from another one.
        return str(value.get("name") or ": ".join(value.get("names", ()))).strip()
    if isinstance(value, float):  # An integer field with a null value is read as floats.
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else str(value)
    return "" if value is None else str(value).strip()


def _repair_geometries(geometries: Geometries) -> Geometries:
    """Return a copy in which self-intersecting polygons, which clipping would corrupt, are valid."""
    repaired = geometries.copy()
    is_invalid = ~shapely.is_valid(geometries)
    repaired[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure", keep_collapsed=False)
    return repaired


def _reproject_geometries(geometries: Geometries, layer: VectorLayer, raster: Raster, to_world: Affine) -> Geometries:
    """Return the parts of `geometries` near the raster in its CRS, which may be undefined far from it."""
    assert layer.crs and raster.georeference.crs
    source_crs = pyproj.CRS(layer.crs)
    if source_crs.is_geographic and (np.abs(shapely.get_coordinates(geometries)) > (361, 91)).any():
        raise InputError(
            f"{layer.name} has coordinates that are not degrees, but its CRS is {source_crs.name} (the default of "
            "GeoJSON); export it with its CRS, for example as GeoPackage."
        )
    height, width = raster.shape[-2:]
    x, y = to_world @ (np.array([-0.1, 1.1, -0.1, 1.1]) * width, np.array([-0.1, -0.1, 1.1, 1.1]) * height)
    transformer = pyproj.Transformer.from_crs(source_crs, raster.georeference.crs, always_xy=True)
    bounds = transformer.transform_bounds(x.min(), y.min(), x.max(), y.max(), direction="INVERSE")
    if np.isfinite(bounds).all():
        left, bottom, right, top = bounds
        # Bounds that cross the antimeridian have left > right.
        spans = [(left, right)] if left < right else [(left, 180), (-180, right)]
        extent = shapely.multipolygons([shapely.box(west, bottom, east, top) for west, east in spans])
        shapely.prepare(extent)
        needs_clipping = ~shapely.contains(extent, geometries)
        geometries[needs_clipping] = shapely.intersection(geometries[needs_clipping], extent)
        geometries = shapely.segmentize(geometries, (top - bottom) / SEGMENTS_PER_EXTENT)
    projected: Geometries = shapely.transform(geometries, transformer.transform, interleaved=False)
    coordinates, indices = shapely.get_coordinates(projected, return_index=True)
    projected[indices[~np.isfinite(coordinates).all(axis=1)]] = None
    return projected
