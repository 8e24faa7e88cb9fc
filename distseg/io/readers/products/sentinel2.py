"""Sentinel-2 products of Levels 1C and 2A. The band files are opened directly.

GDAL's SENTINEL2 driver would apply neither nodata nor the offset, and would read a missing file as zeros.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import NamedTuple
lazy from xml.etree import ElementTree

from distseg.core.options import InputOptions
from distseg.core.raster import Product
from distseg.io.readers.base import SourceDataset
from distseg.io.readers.products.dataset import (
    create_dataset,
    create_several_products_error,
    parse_time,
    translate_metadata_errors,
)
from distseg.io.readers.products.files import ProductFiles, is_archive
from distseg.io.readers.products.layers import ProductBand


class SpectralBand(NamedTuple):
    common_name: str
    resolution: int  # In metres. The 60 m bands serve the atmospheric correction, and are not used by default.


# The order is that of `band_id` in the metadata.
BANDS = {
    "B01": SpectralBand("coastal", 60),
    "B02": SpectralBand("blue", 10),
    "B03": SpectralBand("green", 10),
    "B04": SpectralBand("red", 10),
    "B05": SpectralBand("rededge071", 20),
    "B06": SpectralBand("rededge075", 20),
    "B07": SpectralBand("rededge078", 20),
    "B08": SpectralBand("nir", 10),
    "B8A": SpectralBand("nir08", 20),
    "B09": SpectralBand("nir09", 60),
    "B10": SpectralBand("cirrus", 60),
    "B11": SpectralBand("swir16", 20),
    "B12": SpectralBand("swir22", 20),
}
FURTHER_LAYERS = ("SCL", "AOT", "WVP")
INVALID_VALUES = (0, 65535)  # No data, and saturated.
QUANTIFICATION_VALUE = 10_000
FIRST_BASELINE_WITH_OFFSET = 4.0
BASELINE_OFFSET = -1000
METADATA_NAMES = ("MTD_MSIL1C.xml", "MTD_MSIL2A.xml")
IMAGE_NAME = re.compile(r"(T\d\d[A-Z]{3}_\d{8}T\d{6})_(B[01]\d|B8A|SCL|AOT|WVP)(?:_(\d\d)m)?(?:\.(?:jp2|tiff?))?")
IMAGE_PATTERNS = ("GRANULE/*/IMG_DATA/*", "GRANULE/*/IMG_DATA/*/*")
MAX_IMAGE_DEPTH = 4  # GRANULE/name/IMG_DATA/R10m


class _Image(NamedTuple):
    member: str
    is_present: bool = True


@dataclass(frozen=True)
class _Metadata:
    description: str = "Sentinel-2 band files"
    acquired: datetime | None = None
    quantification_value: float | None = None
    offsets: dict[str, float] = field(default_factory=dict)  # In stored units.
    image_members: tuple[str, ...] = ()  # Without their suffixes.


class Sentinel2Driver:
    """Opens a .SAFE directory, its archive, its MTD file, or a directory of band files that have ESA's names."""

    def can_open(self, source: object) -> bool:
        if not isinstance(source, str):
            return False
        if is_archive(source):
            return bool(_find_metadata_members(ProductFiles.from_archive(source)))
        if not os.path.isdir(source):
            return os.path.basename(source) in METADATA_NAMES and os.path.isfile(source)
        return _has_metadata(Path(source)) or len(_list_acquisitions(source)) == 1

    def open_dataset(self, source: str, options: InputOptions) -> SourceDataset:
        files, band_directory = _list_product_files(source)
        metadata_members = _find_metadata_members(files)
        if len(metadata_members) > 1:
            raise create_several_products_error(source, len(metadata_members), "MTD_MSIL*.xml")
        metadata = _Metadata()
        notes: tuple[str, ...] = ()
        if metadata_members:
            with translate_metadata_errors(source):
                metadata = _parse_metadata(files.read_member(metadata_members[0]), metadata_members[0])
        else:
            notes = (
                f"{source}: without MTD_MSIL1C.xml or MTD_MSIL2A.xml the values are stored numbers, not reflectance, "
                "and from processing baseline 04.00 they include an offset of 1000.",
            )
        images = _select_images(files.members, metadata.image_members)
        if band_directory is not None:
            members = (member for member in files.members if PurePosixPath(member).parent == band_directory)
            images = {name: image for name, image in images.items() if name == "SCL"} | _select_images(members, ())
        has_only_coarse_bands = all(BANDS[name].resolution == 60 for name in images.keys() & BANDS.keys())
        bands = [
            _describe_band(name, files.get_path(images[name].member), images[name], metadata, has_only_coarse_bands)
            for name in (*BANDS, *FURTHER_LAYERS)
            if name in images
        ]
        product = Product(metadata.description, metadata.acquired)
        return create_dataset(source, product, bands, files.local_paths, options, notes)


def _list_product_files(source: str) -> tuple[ProductFiles, PurePosixPath | None]:
    """Return the product's files, and the directory among them to which `source` restricts the bands."""
    if is_archive(source):
        return ProductFiles.from_archive(source), None
    directory = Path(os.path.abspath(source if os.path.isdir(source) else os.path.dirname(source)))
    for root in (directory, *directory.parents[:MAX_IMAGE_DEPTH]):
        if _has_metadata(root) and (root == directory or directory.relative_to(root).parts[0] == "GRANULE"):
            files = ProductFiles.from_directory(root, *METADATA_NAMES, "T*", *IMAGE_PATTERNS)
            return files, None if root == directory else PurePosixPath(directory.relative_to(root).as_posix())
    return ProductFiles.from_directory(directory, "T*"), None


def _has_metadata(directory: Path) -> bool:
    return any(os.path.isfile(directory / name) for name in METADATA_NAMES)


def _list_acquisitions(directory: str) -> set[str]:
    """Return the tiles and times in the names of a directory's band files."""
    matches = (IMAGE_NAME.fullmatch(path.name) for path in Path(directory).glob("T*.*"))
    return {match[1] for match in matches if match and match[2] in BANDS}


def _find_metadata_members(files: ProductFiles) -> list[str]:
    return [member for member in files.members if PurePosixPath(member).name in METADATA_NAMES]


def _parse_metadata(content: bytes, member: str) -> _Metadata:
    root = ElementTree.fromstring(content)

    def find_text(tag: str) -> str:
        return (root.findtext(f".//{{*}}{tag}") or "").strip()

    is_level_2 = member.endswith("2A.xml")
    baseline = find_text("PROCESSING_BASELINE")
    names = list(BANDS)
    offset_elements = root.iterfind(".//{*}BOA_ADD_OFFSET" if is_level_2 else ".//{*}RADIO_ADD_OFFSET")
    offsets = {names[int(element.attrib["band_id"])]: float(element.text or "") for element in offset_elements}
    quantification = find_text("BOA_QUANTIFICATION_VALUE" if is_level_2 else "QUANTIFICATION_VALUE")
    level = "2A surface" if is_level_2 else "1C top-of-atmosphere"
    description = f"{find_text('SPACECRAFT_NAME') or 'Sentinel-2'} Level-{level} reflectance"
    directory = PurePosixPath(member).parent
    return _Metadata(
        f"{description}, baseline {baseline}" if baseline else description,
        parse_time(find_text("PRODUCT_START_TIME")),
        float(quantification or QUANTIFICATION_VALUE) or QUANTIFICATION_VALUE,
        offsets,
        tuple(f"{directory / (element.text or '').strip()}" for element in root.iterfind(".//{*}IMAGE_FILE")),
    )


def _select_images(members: Iterable[str], declared_members: Iterable[str]) -> dict[str, _Image]:
    """Return the finest file of each band. If that is missing, a coarser copy does not silently replace it."""
    candidates = [*map(_Image, members), *(_Image(f"{member}.jp2", False) for member in declared_members)]
    ranked = []
    for image in candidates:
        if match := IMAGE_NAME.fullmatch(PurePosixPath(image.member).name):
            ranked.append((int(match[3] or 0), not image.is_present, match[2], image))
    return {name: image for *_, name, image in sorted(ranked, reverse=True)}


def _describe_band(name: str, path: str, image: _Image, metadata: _Metadata, is_coarse_default: bool) -> ProductBand:
    if name not in BANDS:
        return ProductBand(name, path, is_present=image.is_present)
    divisor = metadata.quantification_value
    return ProductBand(
        name,
        path,
        BANDS[name].common_name,
        scale=divisor and 1 / divisor,
        offset=divisor and metadata.offsets.get(name, 0) / divisor,
        invalid_values=INVALID_VALUES,
        is_default=BANDS[name].resolution < 60 or is_coarse_default,
        is_present=image.is_present,
    )
