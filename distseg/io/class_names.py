"""Class names in the metadata of label images."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
lazy from xml.etree import ElementTree

lazy import zarr

from distseg.core.legend import ClassLegend
from distseg.core.paths import ZARR_MARKERS, list_source_paths
from distseg.io.errors import translate_read_errors

CLASS_NAMES = "class_names"  # The attribute of a DataArray or a Zarr array that lists the names from class 1.
NON_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# The name, GDALRATFieldType and GDALRATFieldUsage of each column of the raster attribute table.
ATTRIBUTE_COLUMNS = (("Value", 0, 5), ("Class_Name", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8))


def write_class_sidecar(path: Path, legend: ClassLegend) -> None:
    """Add the names to GDAL's sidecar of the image at `path`, as category names and as a raster attribute table."""
    if not legend.names:
        return
    names = [NON_XML_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", name) for name in legend.names]
    sidecar_path = Path(f"{path}.aux.xml")
    root = ElementTree.parse(sidecar_path).getroot() if sidecar_path.exists() else ElementTree.Element("PAMDataset")
    band = root.find("PAMRasterBand[@band='1']")
    if band is None:
        band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for name in ("", *names):
        ElementTree.SubElement(categories, "Category").text = name
    table = ElementTree.SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
    for index, column in enumerate(ATTRIBUTE_COLUMNS):
        definition = ElementTree.SubElement(table, "FieldDefn", index=str(index))
        for tag, value in zip(("Name", "Type", "Usage"), column, strict=True):
            ElementTree.SubElement(definition, tag).text = str(value)
    for index, (name, colour) in enumerate(zip(names, legend.colours, strict=True)):
        row = ElementTree.SubElement(table, "Row", index=str(index))
        for value in (index + 1, name, *colour):
            ElementTree.SubElement(row, "F").text = str(value)
    ElementTree.ElementTree(root).write(sidecar_path, "utf-8", xml_declaration=False)


def read_class_names(source: Any) -> dict[int, str]:
    """Return the name of each named value of a label image, which is a local path or a DataArray."""
    if not (paths := list_source_paths(source)):
        return _read_attributes(getattr(source, "attrs", {}))
    path = paths[0]
    with translate_read_errors(path, "has damaged class names ({}); write it again."):
        if os.path.isfile(f"{path}.aux.xml"):
            categories = ElementTree.parse(f"{path}.aux.xml").iterfind("PAMRasterBand/CategoryNames/Category")
            return {value: category.text for value, category in enumerate(categories) if category.text}
        for node in (Path(path, "labels"), Path(path)):
            if any((node / marker).is_file() for marker in ZARR_MARKERS):
                attributes: Mapping[str, Any] = zarr.open(node, mode="r").attrs
                return _read_attributes(attributes.get("ome", attributes))
    return {}


def _read_attributes(attributes: Mapping[str, Any]) -> dict[int, str]:
    properties = attributes.get("image-label", {}).get("properties", ())
    ome_names = {entry["label-value"]: str(entry["name"]) for entry in properties if "name" in entry}
    return ome_names or dict(enumerate(map(str, attributes.get(CLASS_NAMES, ())), 1))
