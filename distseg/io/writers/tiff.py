"""Writers of Cloud Optimized GeoTIFF, OME-TIFF and PNG."""

import hashlib
import math
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import rasterio
lazy import tifffile
lazy from rasterio.control import GroundControlPoint
lazy from rasterio.errors import NotGeoreferencedWarning
lazy from rasterio.rpc import RPC
lazy from rasterio.shutil import copy as copy_dataset

from distseg.core.errors import InputError
from distseg.core.paths import OutputPath
from distseg.core.raster import BAND_AXIS_TAG, RGB, SOFTWARE, Raster
from distseg.io.class_names import write_class_sidecar
from distseg.io.destinations.base import PendingOutput
from distseg.io.writers.base import RasterWriter
from distseg.io.writers.tile_store import TILE_SHAPE, TileStore, write_tile_stores
from distseg.scan.context import RunContext, States
from distseg.scan.lazy_raster import TILE_SIDE, LazyRaster
lazy from distseg.io.readers.drivers.gdal import GDAL_SETTINGS

# Pixel scale, tie points, transformation, the three GeoKey tags, GDAL's metadata and nodata, and RPCs.
GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113, 50844)
MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**28  # Larger files need the 64-bit offsets of BigTIFF.
MAX_PAGE_HEADER_BYTES = 2048
MAX_GEOTIFF_BAND_COUNT = 2**16 - 1
MAX_PNG_SIDE = 1_000_000  # The limit of libpng.


@dataclass(frozen=True)
class CogWriter(RasterWriter):
    """Writes a band for each date."""

    suffixes = (".tif", ".tiff")
    stack_axes = ("t",)

    max_classic_bytes: int = MAX_CLASSIC_TIFF_BYTES

    def validate_target(self, path: OutputPath, raster: Raster) -> None:
        super().validate_target(path, raster)
        if raster.stack_lengths.get("t", 0) > MAX_GEOTIFF_BAND_COUNT:
            raise InputError(f"{path}: a GeoTIFF holds at most {MAX_GEOTIFF_BAND_COUNT:,} dates; write .zarr.")

    def write_raster(self, raster: LazyRaster, output: PendingOutput, context: RunContext) -> States:
        path = output.path
        levels, states = write_tile_stores(raster, output, context, with_overviews=True)
        is_bigtiff = _count_bytes(levels) > self.max_classic_bytes
        _assemble_cog(raster, levels, path, is_bigtiff, with_palette=math.prod(raster.shape[:-2]) == 1)
        _write_class_names(raster, path)
        return states


class PngWriter(RasterWriter):
    """GDAL copies a temporary TIFF row by row, and puts the georeference in a sidecar."""

    suffixes = (".png",)
    stack_axes = ()

    def validate_target(self, path: OutputPath, raster: Raster) -> None:
        super().validate_target(path, raster)
        if max(raster.shape) > MAX_PNG_SIDE:
            raise InputError(f"{path}: a PNG holds at most {MAX_PNG_SIDE:,} pixels a side; write .tif or .zarr.")

    def write_raster(self, raster: LazyRaster, output: PendingOutput, context: RunContext) -> States:
        path = output.path
        tiff_path = path.with_name(f"{path.name}.tif")
        levels, states = write_tile_stores(raster, output, context, with_overviews=False)
        _assemble_cog(raster, levels, tiff_path, is_bigtiff=True, with_palette=raster.dtype == np.uint8)
        tile_row_bytes = TILE_SIDE * raster.shape[-1] * raster.dtype.itemsize * math.prod(raster.pixel_shape)
        with (
            rasterio.Env(GDAL_CACHEMAX=max(GDAL_SETTINGS["GDAL_CACHEMAX"], 2 * tile_row_bytes)),
            warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        ):
            copy_dataset(tiff_path, path, driver="PNG", zlevel=3)
        _write_class_names(raster, path)
        return states


class OmeTiffWriter(RasterWriter):
    suffixes = (".ome.tif", ".ome.tiff")

    def write_raster(self, raster: LazyRaster, output: PendingOutput, context: RunContext) -> States:
        path = output.path
        levels, states = write_tile_stores(raster, output, context, with_overviews=True)
        axes = "".join(raster.source.stack_axes).upper() + ("YXS" if math.prod(raster.pixel_shape) > 1 else "YX")
        metadata: dict[str, Any] = {"axes": axes, "Name": "labels", **_describe_calibration(raster.source)}
        # By default the identifier is new for each file, and holds the machine's hardware address.
        metadata["UUID"] = str(uuid.uuid5(uuid.NAMESPACE_OID, _hash_tiles(levels[0])))
        # Each page has its own palette, and that of 16-bit labels takes 393 kB.
        page_count = math.prod(raster.shape[:-2])
        with_palette = page_count == 1 or raster.dtype == np.uint8
        byte_count = _count_bytes(levels) + page_count * len(levels) * MAX_PAGE_HEADER_BYTES
        with tifffile.TiffWriter(path, bigtiff=byte_count > MAX_CLASSIC_TIFF_BYTES, ome=True) as tiff:
            for level in levels:
                page = _describe_page(raster, level, with_palette)
                page |= {"subifds": len(levels) - 1, "metadata": metadata} if level is levels[0] else {"subfiletype": 1}
                tiff.write(level.read_compressed_tiles(), **page)
        _write_class_names(raster, path)
        return states


def _describe_calibration(raster: Raster) -> dict[str, Any]:
    """Return the attributes of OME-XML for the size of a voxel and for the time of each plane."""
    georeference = raster.georeference
    height, width = georeference.microns or (None, None)
    metadata: dict[str, Any] = {
        "PhysicalSizeZ": georeference.z_microns,
        "PhysicalSizeY": height,
        "PhysicalSizeX": width,
        "TimeIncrement": georeference.frame_seconds,
    }
    if times := georeference.times:
        seconds = [(time - times[0]).total_seconds() for time in times for _ in range(raster.stack_lengths.get("z", 1))]
        metadata |= {"AcquisitionDate": times[0].isoformat(), "Plane": {"DeltaT": seconds}}
    return {name: value for name, value in metadata.items() if value}


def _assemble_cog(
    raster: LazyRaster, levels: list[TileStore], path: Path, is_bigtiff: bool, with_palette: bool
) -> None:
    """Write all the directories first, and then the tiles from the smallest level up.

    No library accepts compressed tiles in that order. So tifffile writes the directories of an image with empty tiles,
    the tiles are appended, and tifffile updates their offsets.
    """
    geo_tags = _create_geo_tags(raster, path)
    with tifffile.TiffWriter(path, bigtiff=is_bigtiff, ome=False) as tiff:
        for level in levels:
            page = _describe_page(raster, level, with_palette)
            if raster.source.stack_axes:
                is_multiband = raster.shape[0] > 1
                page |= {"planarconfig": "separate"} if is_multiband else {"shape": page["shape"][1:]}
            page |= {"extratags": geo_tags} if level is levels[0] else {"subfiletype": 1}
            tiff.write((b"" for _ in level.byte_counts), metadata=None, **page)
    level_offsets = []
    with path.open("ab") as file:
        for level in reversed(levels):
            level_offsets.append(file.tell())
            file.writelines(level.read_compressed_tiles())
    with tifffile.TiffFile(path, mode="r+") as tiff_file:
        for index, (level, offset) in enumerate(zip(levels, reversed(level_offsets), strict=True)):
            tags = tiff_file.pages[index].aspage().tags
            tags["TileOffsets"].overwrite((offset + level.byte_counts.cumsum() - level.byte_counts).tolist())
            tags["TileByteCounts"].overwrite(level.byte_counts.tolist())


def _hash_tiles(level: TileStore) -> str:
    digest = hashlib.sha256()
    for data in level.read_compressed_tiles():
        digest.update(data)
    return digest.hexdigest()


def _write_class_names(raster: LazyRaster, path: Path) -> None:
    if not raster.band_layout:
        write_class_sidecar(path, raster.legend)


def _count_bytes(levels: list[TileStore]) -> int:
    return sum(int(level.byte_counts.sum()) + 8 * len(level.byte_counts) for level in levels)


def _describe_page(raster: LazyRaster, level: TileStore, with_palette: bool) -> dict[str, Any]:
    """Return the arguments of `tifffile.TiffWriter.write` for one level."""
    shape = level.grid.shape
    page = {"shape": shape, "dtype": raster.dtype, "tile": TILE_SHAPE, "compression": "zlib", "software": SOFTWARE}
    if raster.band_layout:
        bands = raster.band_layout.bands
        page["photometric"] = "rgb" if tuple(band.colour for band in bands) == RGB else "minisblack"
        page |= {"shape": (*shape, len(bands)), "planarconfig": "contig"} if len(bands) > 1 else {}
    elif with_palette:
        colours = np.zeros((np.iinfo(raster.dtype).max + 1, 3), np.uint16)
        colours[1 : raster.legend.class_count + 1] = raster.legend.colours
        page |= {"photometric": "palette", "colormap": 257 * colours.T}
    elif len(shape) > 2:
        page["photometric"] = "minisblack"
    if microns := raster.source.georeference.microns:
        axes = zip(microns, shape[-2:], raster.shape[-2:], strict=True)
        y_resolution, x_resolution = (1e4 / pixel_size * size / full_size for pixel_size, size, full_size in axes)
        page |= {"resolution": (x_resolution, y_resolution), "resolutionunit": "centimeter"}
    return page


def _create_geo_tags(raster: LazyRaster, path: Path) -> list[Any]:
    """Return the tags that GDAL writes to a file of one pixel. What TIFF cannot hold stays in GDAL's sidecar."""
    georeference = raster.source.georeference
    layout = raster.band_layout
    time_labels = raster.source.time_labels
    band_count = math.prod(raster.pixel_shape) * max(1, len(time_labels))
    profile = {
        "dtype": raster.dtype,
        "nodata": layout.nodata if layout else 0,
        "crs": georeference.crs or (rasterio.CRS() if georeference.gcps else None),
        "transform": georeference.transform and rasterio.Affine(*georeference.transform[:6]),
        "gcps": [GroundControlPoint(*gcp) for gcp in georeference.gcps] or None,
        "rpcs": georeference.rpcs and RPC(**georeference.rpcs),
    }
    with (
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        rasterio.open(path, "w", "GTiff", 1, 1, band_count, **profile) as dataset,
    ):
        if layout:
            bands = layout.bands * max(1, len(time_labels))
            dataset.descriptions = [band.name for band in bands]
            dataset.scales = [band.scale for band in bands]
            dataset.offsets = [band.offset for band in bands]
        if time_labels:
            dataset.descriptions = time_labels
            dataset.update_tags(**{BAND_AXIS_TAG: "t"})
    with tifffile.TiffFile(path) as tiff:
        return [tag.astuple() for tag in tiff.pages.first.tags if tag.code in GEO_TAGS]
