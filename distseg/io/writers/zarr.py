"""Writers of Zarr and OME-Zarr labels, and of an image's Zarr copy."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any, Literal
lazy from xml.etree import ElementTree

import numpy as np
lazy import zarr

from distseg.core.chunk import Chunk
from distseg.core.legend import ClassLegend
from distseg.core.nodata import cast_nodata
from distseg.core.raster import SOFTWARE, Raster
from distseg.io.cf_coordinates import GRID_MAPPING
from distseg.io.class_names import CLASS_NAMES
from distseg.io.destinations.base import PendingOutput
from distseg.io.readers.variables import VALID
from distseg.io.shared_directory import SharedDirectory
from distseg.io.stack_coordinates import TIMES, WORLD, create_raster_coordinates
from distseg.io.writers.base import RasterWriter
from distseg.io.writers.chunk_files import ArrayLayout, ChunkFileReader, describe_dimensions
from distseg.io.writers.writing_pass import run_writing_pass
from distseg.scan.context import RunContext, States
from distseg.scan.lazy_raster import TILE_SIDE, LazyRaster


class ZarrWriter(RasterWriter):
    """Writes Zarr version 3. GDAL takes the fill value for nodata, and in version 2 xarray would then return floats."""

    suffixes = (".zarr",)

    def write_raster(self, raster: LazyRaster, output: PendingOutput, context: RunContext) -> States:
        reader, states = write_chunks(raster, "labels", ".", output, context)
        group, attributes = _create_georeferenced_group(raster.source, output.path, zarr_format=3)
        attributes |= {"nodata": 0, "palette": raster.legend.hex_colours}
        if raster.legend.names:
            attributes[CLASS_NAMES] = list(raster.legend.names)
        reader.layout.write_metadata(group, (*raster.source.stack_axes, "y", "x"), attributes, fill_value=0)
        # xarray expects consolidated metadata, and zarr warns that the specification does not have it yet.
        with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
            zarr.consolidate_metadata(group.store)
        if raster.source.georeference.is_rotated and not raster.source.stack_axes:
            _write_vrt(raster, output.path / "labels.vrt")
        return states


class OmeZarrWriter(RasterWriter):
    """Writes a label image of OME-NGFF 0.4."""

    suffixes = (".ome.zarr",)

    def write_raster(self, raster: LazyRaster, output: PendingOutput, context: RunContext) -> States:
        reader, states = write_chunks(raster, "0", "/", output, context)
        layouts = [reader.layout]
        while max((shape := reader.layout.grid.shape)[-2:]) > TILE_SIDE:
            reader, _ = write_chunks(raster.create_overview(reader, shape), str(len(layouts)), "/", output, context)
            layouts.append(reader.layout)
        axes, scale, translation = _describe_axes(raster.source)
        # Decimation keeps the first pixel, so all the levels have the same translation.
        translations = [{"type": "translation", "translation": translation}] if any(translation) else []
        datasets = [
            {
                "path": layout.name,
                "coordinateTransformations": [
                    {"type": "scale", "scale": [*scale[:-2], *(size * 2**level for size in scale[-2:])]},
                    *translations,
                ],
            }
            for level, layout in enumerate(layouts)
        ]
        attributes: dict[str, Any] = {
            "multiscales": [
                {"version": "0.4", "name": "labels", "axes": axes, "datasets": datasets, "type": "nearest"}
            ],
            "image-label": {"version": "0.4", **describe_classes(raster.legend)},
            "software": SOFTWARE,
        }
        if times := raster.source.georeference.times:
            attributes[TIMES] = [time.isoformat() for time in times]
        group = zarr.create_group(output.path, zarr_format=2, attributes=attributes)
        for layout in layouts:
            layout.write_metadata(group, None, {}, fill_value=0)
        return states


def describe_classes(legend: ClassLegend) -> dict[str, Any]:
    """Return the colours and names of the classes, as OME-NGFF's `image-label` holds them."""
    colours = [{"label-value": label, "rgba": [*colour, 255]} for label, colour in enumerate(legend.colours, 1)]
    properties = [{"label-value": label, "name": name} for label, name in enumerate(legend.names or (), 1)]
    return {"colors": colours, **({"properties": properties} if properties else {})}


def _describe_axes(raster: Raster) -> tuple[list[dict[str, str]], list[float], list[float]]:
    """Return the axes of OME-NGFF, with the scale and the translation along each."""
    georeference = raster.georeference
    plane = zip("yx", georeference.microns or (None, None), georeference.translation or (0.0, 0.0), strict=True)
    calibration = {
        "t": (georeference.frame_seconds, 0.0),
        "z": (georeference.z_microns, georeference.z_translation or 0.0),
        **{axis: (size, start) for axis, size, start in plane},
    }
    entries = []
    for axis in (*raster.stack_axes, "y", "x"):
        size, start = calibration[axis]
        axis_type, unit = ("time", "second") if axis == "t" else ("space", "micrometer")
        entries.append(({"name": axis, "type": axis_type, **({"unit": unit} if size else {})}, size or 1.0, start))
    axes, scale, translation = map(list, zip(*entries, strict=True))
    return axes, scale, translation


def write_copy(raster: Raster, output: PendingOutput, context: RunContext) -> None:
    """Write the (band, ..., y, x) values as stored, and their mask if any pixel can be invalid."""
    group, attributes = _create_georeferenced_group(raster, output.path, zarr_format=2)
    if any(band.name or band.colour for band in raster.bands):
        attributes["long_name"] = [band.display_name for band in raster.bands]
    if (raster.scale != 1).any() or raster.offset.any():
        attributes |= {"scales": raster.scale.tolist(), "offsets": raster.offset.tolist()}
    nodata, *other_nodata = {cast_nodata(band.nodata, band.dtype) for band in raster.bands}
    if nodata is not None and not other_nodata:
        attributes["nodata"] = nodata
    grid = context.plan_pass(raster).grid
    directory = output.open_shared_directory("copy")
    dims = (*raster.stack_axes, "y", "x")
    valid = None
    if raster.may_have_nodata:
        valid = ArrayLayout.from_pass(VALID, grid, np.dtype(bool))
        valid.write_metadata(group, dims, {})
        output.add_members(directory, valid.list_file_names())
    else:
        attributes[VALID] = "all"  # Nothing in the copy is to be taken for undeclared fill.
    image = ArrayLayout.from_pass("image", grid, raster.dtype, leading_shape=(len(raster.bands),))
    image.write_metadata(group, ("band", *dims), attributes)
    output.add_members(directory, image.list_file_names())
    context.map_chunks("copying", raster, partial(_copy_chunk, directory, image, valid), list)
    zarr.consolidate_metadata(group.store)


def _create_georeferenced_group(
    raster: Raster, path: Path, zarr_format: Literal[2, 3]
) -> tuple[zarr.Group, dict[str, Any]]:
    """Return a group with the raster's coordinates, and the attributes that link an array to them."""
    group = zarr.create_group(path, zarr_format=zarr_format, attributes={"software": SOFTWARE})
    coordinates = create_raster_coordinates(raster, encodes_times=True)
    for name, (dims, values, attributes) in coordinates.items():
        metadata = describe_dimensions(group, dims, attributes)
        # GDAL would take a coordinate that equals a fill value of 0 for nodata.
        fill_value = np.nan if zarr_format == 3 and values.dtype.kind == "f" else None
        group.create_array(
            name,
            data=values,
            fill_value=fill_value,
            config={"write_empty_chunks": True},
            chunk_key_encoding={"name": "v2", "separator": "."},
            **metadata,
        )
    links = {"grid_mapping": GRID_MAPPING} if GRID_MAPPING in coordinates else {}
    scalar_names = " ".join(name for name in (GRID_MAPPING, WORLD) if name in coordinates)
    return group, links | ({"coordinates": scalar_names} if scalar_names else {})


def _write_vrt(raster: LazyRaster, path: Path) -> None:
    """Describe the array `labels` to GDAL, whose Zarr driver cannot read a rotated transform."""
    georeference = raster.source.georeference
    assert georeference.transform
    a, b, c, d, e, f = georeference.transform[:6]
    height, width = raster.shape
    dataset = ElementTree.Element("VRTDataset", rasterXSize=str(width), rasterYSize=str(height))
    ElementTree.SubElement(dataset, "SRS").text = georeference.crs
    ElementTree.SubElement(dataset, "GeoTransform").text = ",".join(map(str, (c, a, b, f, d, e)))
    data_type = "Byte" if raster.dtype == np.uint8 else "UInt16"
    band = ElementTree.SubElement(dataset, "VRTRasterBand", dataType=data_type, band="1")
    ElementTree.SubElement(band, "NoDataValue").text = "0"
    source = ElementTree.SubElement(band, "SimpleSource")
    ElementTree.SubElement(source, "SourceFilename", relativeToVRT="1").text = "labels"
    ElementTree.ElementTree(dataset).write(path, "utf-8")


def write_chunks(
    raster: LazyRaster,
    name: str,
    separator: str,
    output: PendingOutput,
    context: RunContext,
    singleton_axes: tuple[int, ...] = (),
) -> tuple[ChunkFileReader, States]:
    grid = context.plan_pass(raster.source, raster.halo).grid
    layout = ArrayLayout.from_pass(name, grid, raster.dtype, separator=separator, singleton_axes=singleton_axes)
    written = run_writing_pass(raster, layout.encode_window, _merge_files, output, context)
    output.add_members(written.directory, layout.list_file_names())
    return ChunkFileReader(layout, written.directory), written.states


def _merge_files(chunks: list[dict[str, bytes]]) -> tuple[dict[str, bytes], None]:
    return {name: data for files in chunks for name, data in files.items()}, None


def _copy_chunk(directory: SharedDirectory, image: ArrayLayout, valid: ArrayLayout | None, chunk: Chunk) -> None:
    files = image.encode_window(chunk.window, np.moveaxis(chunk.values, -1, 0))
    if valid:
        files |= valid.encode_window(chunk.window, np.ones(chunk.shape, bool) if chunk.valid is None else chunk.valid)
    directory.write_files(files)
