"""Landsat 4 to 9 products of Collection 2, Levels 1 and 2."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
lazy from xml.etree import ElementTree

from distseg.core.options import InputOptions
from distseg.core.paths import get_natural_sort_key
from distseg.core.raster import Product
from distseg.io.readers.base import SourceDataset
from distseg.io.readers.products.dataset import (
    create_dataset,
    create_several_products_error,
    parse_time,
    translate_metadata_errors,
)
from distseg.io.readers.products.files import ProductFiles, is_archive
from distseg.io.readers.products.layers import NON_SURFACE_COMMON_NAMES, ProductBand

# The groups are the product's identifier, which spells its sensor, satellite and level, and the name of the layer.
FILE_NAME = re.compile(r"(L[COTEM]0[4-9]_L[12][A-Z]{2}_\d{6}_\d{8}_\d{8}_02_(?:T1|T2|RT))_(\w+)\.(?i:tif|txt|xml|json)")
BAND_LAYER = re.compile(r"(?:S[RT]_)?(B(\d+)(?:_VCID_\d)?)")
# The common names of the bands, in the order of their numbers.
OLI_NAMES = ("coastal", "blue", "green", "red", "nir08", "swir16", "swir22", "pan", "cirrus", "lwir11", "lwir12")
TM_NAMES = ("blue", "green", "red", "nir08", "swir16", "lwir", "swir22", "pan")
MSS_NAMES = ("green", "red", "nir08", "nir")
# The scale and offset of every Level-2 product.
LEVEL_2_UNITS = {"SR": (2.75e-05, -0.2), "ST": (0.00341802, 149.0)}

type Metadata = Mapping[str, Mapping[str, str]]  # The fields of each group of the MTL file.


class LandsatDriver:
    """Opens a product's directory, its archive or its MTL file. Level 2 needs no MTL file."""

    def can_open(self, source: object) -> bool:
        if not (isinstance(source, str) and os.path.exists(source)):
            return False
        if os.path.isdir(source) or is_archive(source):
            products = _list_products(_list_product_files(source))
            return any("MTL" in layers or any(name[:4] == "SR_B" for name in layers) for layers in products.values())
        match = FILE_NAME.fullmatch(os.path.basename(source))
        return bool(match and match[2] == "MTL")

    def open_dataset(self, source: str, options: InputOptions) -> SourceDataset:
        files = _list_product_files(source)
        products = _list_products(files)
        if len(products) > 1:
            raise create_several_products_error(source, len(products), "*_MTL.txt")
        [(identifier, members)] = products.items()
        with translate_metadata_errors(source):
            metadata_member = members.pop("MTL", None)
            metadata = _parse_metadata(files.read_member(metadata_member)) if metadata_member else {}
            paths = {name: files.get_path(member) for name, member in members.items() if member[-3:].upper() == "TIF"}
            declared_names = (FILE_NAME.fullmatch(text) for text in metadata.get("PRODUCT_CONTENTS", {}).values())
            missing = {match[2]: match[0] for match in declared_names if match and match[0].upper().endswith("TIF")}
            bands = [
                describe_layer(identifier, name, path, metadata, is_present=name in paths)
                for name, path in (missing | paths).items()
            ]
            product = _describe_product(identifier, metadata)
        bands.sort(key=lambda band: get_natural_sort_key(band.name))
        return create_dataset(source, product, bands, files.local_paths, options)


def describe_layer(identifier: str, layer: str, path: str, metadata: Metadata, is_present: bool = True) -> ProductBand:
    """Describe a layer such as SR_B4 or QA_PIXEL. Only Level 1 needs `metadata` for its units."""
    match = BAND_LAYER.fullmatch(layer)
    if not match:
        return ProductBand(layer, path, is_present=is_present)
    names = MSS_NAMES if identifier[1] == "M" else OLI_NAMES if identifier[3] in "89" else TM_NAMES
    # The high-gain thermal band of Landsat 7 would make the common name ambiguous.
    common_name = None if layer.endswith("VCID_2") else names[int(match[2]) - 1]
    units: tuple[float | None, float | None] = LEVEL_2_UNITS.get(layer[:2], (None, None))
    invalid_values: tuple[float, ...] = (0,)
    if metadata and layer[:2] != "ST":
        field = f"BAND_{match[1][1:]}"
        is_level_2 = layer[:2] == "SR"
        group = metadata["LEVEL2_SURFACE_REFLECTANCE_PARAMETERS" if is_level_2 else "LEVEL1_RADIOMETRIC_RESCALING"]
        is_reflective = common_name is not None and not common_name.startswith("lwir")
        quantity = "REFLECTANCE" if is_reflective else "RADIANCE"
        # Level 1 is not corrected for the sun's elevation, which is negative in a night scene.
        sine = math.sin(math.radians(float(metadata["IMAGE_ATTRIBUTES"]["SUN_ELEVATION"])))
        divisor = sine if is_reflective and not is_level_2 and sine > 0 else 1
        units = float(group[f"{quantity}_MULT_{field}"]) / divisor, float(group[f"{quantity}_ADD_{field}"]) / divisor
        limits = group if is_level_2 else metadata.get("LEVEL1_MIN_MAX_PIXEL_VALUE", {})
        invalid_values = 0, int(limits.get(f"QUANTIZE_CAL_MAX_{field}", 65535))
    is_default = common_name is not None and common_name not in NON_SURFACE_COMMON_NAMES
    return ProductBand(match[1], path, common_name, *units, invalid_values, is_default, is_present)


def _list_product_files(source: str) -> ProductFiles:
    if is_archive(source):
        return ProductFiles.from_archive(source)
    if os.path.isdir(source):
        return ProductFiles.from_directory(source, "L[COTEM]0*")
    directory, name = os.path.split(source)
    return ProductFiles.from_directory(directory, f"{name.rpartition('_MTL')[0]}_*")


def _list_products(files: ProductFiles) -> dict[str, dict[str, str]]:
    """Return, for each product identifier, the member of each layer."""
    products: dict[str, dict[str, str]] = {}
    for member in files.members:
        if (match := FILE_NAME.fullmatch(PurePosixPath(member).name)) and not match[2].endswith("stac"):
            products.setdefault(match[1], {})[match[2]] = member
    return products


def _parse_metadata(content: bytes) -> Metadata:
    """Parse an MTL file in any of its three formats."""
    text = content.decode("utf-8-sig").strip()
    if text.startswith("{"):
        return dict(json.loads(text)["LANDSAT_METADATA_FILE"])
    if text.startswith("<"):
        root = ElementTree.fromstring(content)
        return {group.tag: {field.tag: field.text or "" for field in group} for group in root}
    groups: dict[str, dict[str, str]] = {}
    fields: dict[str, str] = {}
    for line in text.splitlines():
        key, _, value = (part.strip().strip('"') for part in line.partition("="))
        if key == "GROUP":
            fields = groups.setdefault(value, {})
        else:
            fields[key] = value
    if fields.get("END_GROUP") != "LANDSAT_METADATA_FILE":
        raise ValueError("it does not end with END_GROUP = LANDSAT_METADATA_FILE")
    return groups


def _describe_product(identifier: str, metadata: Metadata) -> Product:
    level = "2 surface" if identifier[6] == "2" else "1 top-of-atmosphere"
    time = metadata.get("IMAGE_ATTRIBUTES", {}).get("SCENE_CENTER_TIME", "00:00")
    acquired = parse_time(f"{identifier.split('_')[3]}T{time.replace(':', '')}")
    return Product(f"Landsat {identifier[3]} Collection 2 Level-{level} reflectance", acquired)
