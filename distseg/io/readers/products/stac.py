"""STAC Items of versions 1.0 and 1.1. Only the assets of the selected bands are opened, and no link is followed."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

lazy import fsspec

from distseg.core.bands import normalize_common_name
from distseg.core.errors import InputError, format_option
from distseg.core.options import InputOptions
from distseg.core.paths import get_file_name, is_url, redact_url
from distseg.core.raster import Product
from distseg.io.errors import DAMAGED, translate_read_errors
from distseg.io.readers.base import SourceDataset
from distseg.io.readers.products import landsat, sentinel2
from distseg.io.readers.products.dataset import create_dataset, parse_time, translate_metadata_errors
from distseg.io.readers.products.files import MAX_METADATA_BYTES, read_metadata
from distseg.io.readers.products.layers import NON_SURFACE_COMMON_NAMES, ProductBand
from distseg.io.remote import get_storage_options, is_remote

JSON_SUFFIXES = (".json", ".geojson")
RASTER_SUFFIXES = (".tif", ".tiff", ".jp2")
RASTER_MEDIA_TYPES = ("image/tiff", "image/jp2", "image/vnd.stac.geotiff")
DISPLAY_ROLES = {"visual", "thumbnail", "overview", "graphic"}  # Catalogues also use these as the keys of assets.
API_ITEM_PATH = re.compile(r".*/collections/[^/]+/items/[^/]+/?")
SENTINEL2_LAYER = re.compile(r"(?:^|_)(B[01]\d|B8A|SCL|AOT|WVP)(?:_(\d\d)m)?$", re.IGNORECASE)
MAX_SEARCHED_FILE_COUNT = 16  # A directory with more JSON files is not that of one Item.

type Fields = Mapping[str, Any]


class StacDriver:
    """Opens an Item: its file, its URL, a pystac object, a dictionary, or the directory of it and its assets."""

    def can_open(self, source: object) -> bool:
        if not isinstance(source, str):
            is_document = isinstance(source, dict) and "stac_version" in source
            return is_document or any(base.__module__.startswith("pystac") for base in type(source).__mro__)
        if is_url(source):
            path = urlsplit(redact_url(source)).path
            return bool(API_ITEM_PATH.fullmatch(path)) or (path.endswith(JSON_SUFFIXES) and ".zarr" not in path)
        return bool(_find_item_file(source)) if os.path.isdir(source) else _is_stac_file(source)

    def open_dataset(self, source: Any, options: InputOptions) -> SourceDataset:
        name = redact_url(source) if isinstance(source, str) else "the STAC object"
        with translate_metadata_errors(name):
            item, location = _load_document(source)
            if item.get("type") != "Feature" or "assets" not in item:
                raise InputError(
                    f"{name} is not a STAC Item but a {item.get('type', 'JSON document')}; pass one Item, or a list of "
                    f"Items with {format_option('mosaic', True)}."
                )
            name = name if isinstance(source, str) else f"the STAC Item {item['id']}"
            properties = item["properties"]
            bands = _describe_assets(name, item, location)
            description = ", ".join(filter(None, ["STAC Item", item.get("collection"), properties.get("platform")]))
            product = Product(description, parse_time(properties.get("datetime") or properties.get("start_datetime")))
        paths = [*filter(None, [location]), *(band.path for band in bands)]
        return create_dataset(name, product, bands, list(filter(os.path.isfile, paths)), options)


def _is_stac_file(path: str | Path) -> bool:
    if not os.fspath(path).lower().endswith(JSON_SUFFIXES):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return b'"stac_version"' in file.read(MAX_METADATA_BYTES)
    return False


def _find_item_file(directory: str) -> str | None:
    """Return the directory's only Item whose assets were downloaded with it."""
    paths = list(Path(directory).glob("*.json"))
    item_paths = []
    for path in filter(_is_stac_file, paths if len(paths) <= MAX_SEARCHED_FILE_COUNT else []):
        with suppress(InputError), translate_metadata_errors(directory):
            bands = _describe_assets(directory, *_load_document(os.fspath(path)))
            default_paths = [band.path for band in bands if band.is_default and band.common_name]
            if any(map(os.path.isfile, default_paths)) and not any(map(is_remote, default_paths)):
                item_paths.append(os.fspath(path))
    return item_paths[0] if len(item_paths) == 1 else None


def _load_document(source: Any) -> tuple[Fields, str | None]:
    """Return the document, and the location against which its relative hrefs are resolved."""
    if isinstance(source, dict):
        return source, next((link["href"] for link in source.get("links", ()) if link["rel"] == "self"), None)
    if not isinstance(source, str):
        location = source.get_self_href() if hasattr(source, "get_self_href") else None
        return source.to_dict(transform_hrefs=False), location  # Transforming hrefs would fetch the root catalogue.
    path = _find_item_file(source) or source if os.path.isdir(source) else source
    with translate_read_errors(path, DAMAGED):
        opened = fsspec.open(path, expand=False, **get_storage_options(path)) if is_url(path) else open(path, "rb")  # noqa: SIM115
        with opened as file:
            content = read_metadata(file, redact_url(path))
    return json.loads(content), path if is_url(path) else os.path.abspath(path)


def _resolve_href(href: str, location: str | None) -> str:
    if location and is_url(location) and not is_url(href):
        # `urljoin` knows HTTP, but not the schemes of object stores.
        scheme, _, rest = location.partition("://")
        href = scheme + urljoin(f"http://{rest}", href).removeprefix("http")
    if href.startswith("file://"):
        return unquote(urlsplit(href).path)
    if is_url(href) or href.startswith("/vsi"):
        return href
    return os.path.abspath(os.path.join(os.path.dirname(location or ""), href))


def _describe_assets(source_name: str, item: Fields, location: str | None) -> list[ProductBand]:
    """Return the bands of the raster assets. Of several copies of a band, the finest one counts, and then the first."""
    candidates: list[tuple[float, ProductBand]] = []
    for key, asset in item["assets"].items():
        file_name = PurePosixPath(get_file_name(asset["href"]))
        is_raster = file_name.suffix.lower() in RASTER_SUFFIXES or asset.get("type", "").startswith(RASTER_MEDIA_TYPES)
        roles = {key, *asset.get("roles", ())}
        if not is_raster or (roles & DISPLAY_ROLES and "data" not in roles) or key.startswith(("visual", "TCI")):
            continue
        path = _resolve_href(asset["href"], location)
        band_fields = list(_list_band_fields(asset))
        for index, fields in enumerate(band_fields):
            name = key if len(band_fields) == 1 else fields.get("name") or f"{key}_{index + 1}"
            band = _describe_band(name, path, index, fields)
            resolution = float(fields.get("gsd") or fields.get("spatial_resolution") or 0)
            if match := landsat.FILE_NAME.fullmatch(file_name.name):
                known = landsat.describe_layer(match[1], match[2], path, {})
                band = replace(known, scale=band.scale or known.scale, offset=band.offset or known.offset)
            elif _is_sentinel2(item) and (
                match := SENTINEL2_LAYER.search(key) or SENTINEL2_LAYER.search(file_name.stem)
            ):
                band = _describe_sentinel2_band(band, match[1].upper(), item["properties"])
                resolution = float(match[2] or resolution)
            is_present = is_remote(path) or path.startswith("/vsi") or os.path.isfile(path)
            if location and is_remote(location) and not is_remote(path):
                raise InputError(f"{source_name} is remote, but its asset {key!r} is a local file; correct the Item.")
            candidates.append((resolution or float("inf"), replace(band, is_present=is_present)))
    finest: dict[str, ProductBand] = {}
    for _, band in sorted(candidates, key=lambda candidate: candidate[0]):
        finest.setdefault(band.name, band)
    bands = [finest[name] for name in dict.fromkeys(band.name for _, band in candidates)]
    # An Item's assets have no order, and catalogues often list them alphabetically.
    order = {name: index for index, name in enumerate(sentinel2.BANDS if _is_sentinel2(item) else ())}
    bands.sort(key=lambda band: order.get(band.name, _get_band_number(band.name)))
    counts = Counter(band.common_name for band in bands)
    return [replace(band, common_name=None) if counts[band.common_name] > 1 else band for band in bands]


def _get_band_number(name: str) -> float:
    match = re.fullmatch(r"B(\d+)(A?)", name)
    return int(match[1]) + len(match[2]) / 2 if match else float("inf")


def _list_band_fields(asset: Fields) -> Iterator[Fields]:
    """Yield the fields of each band without their extensions' prefixes. A band inherits those of its asset."""
    lists = (asset.get(key) or () for key in ("eo:bands", "raster:bands", "bands"))
    band_entries: list[tuple[Fields, ...]] = list(zip_longest(*lists, fillvalue={}))
    for entries in band_entries or [()]:
        yield {key.rpartition(":")[2]: value for fields in (asset, *entries) for key, value in fields.items()}


def _describe_band(name: str, path: str, index: int, fields: Fields) -> ProductBand:
    common_name = normalize_common_name(fields.get("common_name") or name)
    is_spectral = common_name is not None or "center_wavelength" in fields
    scale, offset, nodata = (
        None if fields.get(key) is None else float(fields[key]) for key in ("scale", "offset", "nodata")
    )
    return ProductBand(
        name.upper() if name.upper() in ("SCL", "QA_PIXEL", "QA_RADSAT") else name,
        path,
        common_name,
        scale,
        offset,
        invalid_values=() if nodata is None else (nodata,),
        is_default=is_spectral and common_name not in NON_SURFACE_COMMON_NAMES,
        index=index,
    )


def _is_sentinel2(item: Fields) -> bool:
    """Return whether the Item is one of ESA's products, and not one derived from them, which has its own units."""
    properties = item["properties"]
    has_product_fields = any(key in properties for key in ("s2:processing_baseline", "s2:product_type"))
    return has_product_fields or str(properties.get("product:type", "")).startswith("S2MSI")


def _describe_sentinel2_band(band: ProductBand, name: str, properties: Fields) -> ProductBand:
    if name not in sentinel2.BANDS:
        return replace(band, name=name, common_name=None, is_default=False)
    offset = band.offset
    if properties.get("earthsearch:boa_offset_applied"):
        offset = 0.0  # These assets declare the offset although it has been subtracted from their values.
    elif offset is None:
        baseline = float(properties.get("s2:processing_baseline") or properties.get("processing:version") or 0)
        has_offset = baseline >= sentinel2.FIRST_BASELINE_WITH_OFFSET
        offset = sentinel2.BASELINE_OFFSET / sentinel2.QUANTIFICATION_VALUE if has_offset else 0.0
    common_name, resolution = sentinel2.BANDS[name]
    return replace(
        band,
        name=name,
        common_name=common_name,
        scale=band.scale or 1 / sentinel2.QUANTIFICATION_VALUE,
        offset=offset,
        invalid_values=sentinel2.INVALID_VALUES,
        is_default=resolution < 60,
    )
