"""Writes satellite products in their delivered layouts, for the tests, the manual's examples and the benchmark."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import zarr
from affine import Affine
from numpy.typing import NDArray

from distseg.demo import generate_landscape

ORIGIN = (500_000, 5_000_000)
SENTINEL2_RESOLUTIONS = {
    **dict.fromkeys(["B02", "B03", "B04", "B08"], 10),
    **dict.fromkeys(["B05", "B06", "B07", "B8A", "B11", "B12", "SCL"], 20),
    **dict.fromkeys(["B01", "B09"], 60),
}
# For each band, the band of the generated landscape that it takes: blue, green, red, near and shortwave infrared.
SENTINEL2_SOURCE_BANDS = {"B01": 0, "B02": 0, "B03": 1, "B04": 2, "B05": 2, "B11": 4, "B12": 5}
LOSSLESS_JPEG_2000 = {"driver": "JP2OpenJPEG", "REVERSIBLE": "YES", "QUALITY": 100}

type Layers = Mapping[str, NDArray[Any]]


def write_layer(path: Path, values: NDArray[Any], resolution: float, origin: tuple[int, int] = ORIGIN) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    profile = LOSSLESS_JPEG_2000 if path.suffix == ".jp2" else {"tiled": True, "compress": "deflate"}
    transform = Affine(resolution, 0, origin[0], 0, -resolution, origin[1])
    height, width = values.shape
    with rasterio.open(
        path, "w", width=width, height=height, count=1, dtype=values.dtype, crs=32633, transform=transform, **profile
    ) as file:
        file.write(values, 1)


def create_sentinel2_layers(image: NDArray[np.uint16]) -> dict[str, NDArray[Any]]:
    """Return the layers, without an offset, of a six-band `image` at 10 m. A tenth of the rows are cloud."""
    layers = {}
    for name, resolution in SENTINEL2_RESOLUTIONS.items():
        step = resolution // 10
        layers[name] = np.maximum(image[::step, ::step, SENTINEL2_SOURCE_BANDS.get(name, 3)], 1)
    layers["SCL"] = np.full(layers["SCL"].shape, 4, np.uint8)
    layers["SCL"][: len(layers["SCL"]) // 10] = 9
    return layers


def write_sentinel2_product(
    directory: Path,
    layers: Layers,
    baseline: str = "05.11",
    date: str = "20250615",
    suffix: str = ".jp2",
    origin: tuple[int, int] = ORIGIN,
) -> Path:
    """Write a Level-2A .SAFE directory. From baseline 04.00, 1000 is added to each band's valid values."""
    offset = 1000 * (baseline >= "04.00")
    product = directory / f"S2B_MSIL2A_{date}T100000_N{baseline.replace('.', '')}_R122_T33TWK_{date}T120000.SAFE"
    elements = []
    for name, values in layers.items():
        resolution = SENTINEL2_RESOLUTIONS[name]
        member = f"GRANULE/L2A_T33TWK/IMG_DATA/R{resolution}m/T33TWK_{date}T100000_{name}_{resolution}m"
        stored = values if name == "SCL" else np.where((values == 0) | (values == 65535), values, values + offset)
        write_layer(product / f"{member}{suffix}", stored, resolution, origin)
        elements.append(f"<IMAGE_FILE>{member}</IMAGE_FILE>")
    elements += [f'<BOA_ADD_OFFSET band_id="{index}">{-offset}</BOA_ADD_OFFSET>' for index in range(13) if offset]
    (product / "MTD_MSIL2A.xml").write_text(
        '<n1:Level-2A_User_Product xmlns:n1="urn:level-2a"><n1:General_Info>'
        f"<PRODUCT_START_TIME>{date[:4]}-{date[4:6]}-{date[6:]}T10:00:00.024Z</PRODUCT_START_TIME>"
        f"<PROCESSING_BASELINE>{baseline}</PROCESSING_BASELINE><SPACECRAFT_NAME>Sentinel-2B</SPACECRAFT_NAME>"
        f"<BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>{''.join(elements)}"
        "</n1:General_Info></n1:Level-2A_User_Product>"
    )
    return product


def write_landsat_product(directory: Path, identifier: str, layers: Layers, sun_elevation: float = 30) -> Path:
    """Write a Collection 2 directory whose MTL file declares the usual factors of the identifier's level."""
    product = directory / identifier
    is_level_2 = identifier[6] == "2"
    factors: dict[str, float] = {}
    for name, values in layers.items():
        write_layer(product / f"{identifier}_{name}.TIF", values, 30)
        field = f"BAND_{name.rpartition('_B')[2].removeprefix('B')}"
        factors |= {
            f"REFLECTANCE_MULT_{field}": 2.75e-05 if is_level_2 else 0.002,
            f"REFLECTANCE_ADD_{field}": -0.2 if is_level_2 else -0.01,
            f"RADIANCE_MULT_{field}": 0.05,
            f"RADIANCE_ADD_{field}": 1.2,
            f"QUANTIZE_CAL_MAX_{field}": np.iinfo(values.dtype).max,
        }
    factor_groups = ["LEVEL1_MIN_MAX_PIXEL_VALUE", "LEVEL1_RADIOMETRIC_RESCALING"]
    groups: dict[str, Mapping[str, object]] = {
        "PRODUCT_CONTENTS": {f"FILE_NAME_{name}": f'"{identifier}_{name}.TIF"' for name in layers},
        "IMAGE_ATTRIBUTES": {"SUN_ELEVATION": sun_elevation, "SCENE_CENTER_TIME": '"09:45:10.1234560Z"'},
        **dict.fromkeys(["LEVEL2_SURFACE_REFLECTANCE_PARAMETERS"] if is_level_2 else factor_groups, factors),
    }
    lines = ["GROUP = LANDSAT_METADATA_FILE"]
    for group, fields in groups.items():
        lines += [f"GROUP = {group}", *(f"{key} = {value}" for key, value in fields.items()), f"END_GROUP = {group}"]
    (product / f"{identifier}_MTL.txt").write_text("\n".join([*lines, "END_GROUP = LANDSAT_METADATA_FILE", "END"]))
    return product


def write_stac_item(path: Path, assets: Mapping[str, Any], **properties: Any) -> Path:
    properties = {"datetime": "2025-06-15T10:00:00Z", **properties}
    item: dict[str, Any] = {"type": "Feature", "stac_version": "1.1.0", "id": path.stem, "geometry": None, "links": []}
    path.write_text(json.dumps(item | {"properties": properties, "assets": assets}))
    return path


def write_manual_inputs(directory: Path) -> None:
    """Write the downloads and the polygon that docs/satellite.md starts from."""
    layers = create_sentinel2_layers(generate_landscape(96, 0, blur=0.4))
    for date, name, east in [("20250615", "june", 0), ("20250715", "july", 0), ("20250615", "east", 900)]:
        origin = ORIGIN[0] + east, ORIGIN[1]
        product = write_sentinel2_product(directory / "unpacked" / name, layers, date=date, origin=origin)
        shutil.make_archive(str(directory / "downloads" / name), "zip", product.parent)
    corners = [[15.002 + 0.017 * math.sin(turn) ** 2, 45.149 + 0.003 * math.cos(turn)] for turn in (0, 1.5, 3, 0)]
    (directory / "district.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [corners]}))


def convert_to_sentinel2(scene: Path, directory: Path) -> Path:
    """Return the product of a six-band Zarr array, which is written unless `directory` holds it."""
    if not (paths := list(directory.glob("*.SAFE/MTD_MSIL2A.xml"))):
        return write_sentinel2_product(directory, create_sentinel2_layers(np.asarray(zarr.open_array(scene)[...])))
    return paths[0].parent


def split_into_pieces(scene: Path, directory: Path, row_count: int, column_count: int) -> list[Path]:
    """Return GeoTIFF files that cover a Zarr array. Each overlaps the next by a tenth, as Sentinel-2's tiles do."""
    array = zarr.open_array(scene)
    height, width, band_count = array.shape
    directory.mkdir(exist_ok=True)
    paths = []
    for row, column in np.ndindex(row_count, column_count):
        paths.append(directory / f"{row}-{column}.tif")
        if paths[-1].exists():
            continue
        top = height * row // row_count
        left = width * column // column_count
        rows = slice(top, math.ceil(height * (row + 1.1) / row_count))
        values = np.asarray(array[rows, left : math.ceil(width * (column + 1.1) / column_count)])
        transform = Affine(10, 0, ORIGIN[0] + 10 * left, 0, -10, ORIGIN[1] - 10 * top)
        profile = {"tiled": True, "compress": "zstd", "zstd_level": 1, "nodata": 0, "BIGTIFF": "YES"}
        temporary_path = directory / "partial.tif"
        size = values.shape[1], values.shape[0], band_count
        with rasterio.open(temporary_path, "w", "GTiff", *size, 32633, transform, values.dtype, **profile) as file:
            file.write(values.transpose(2, 0, 1))
        temporary_path.rename(paths[-1])
    return paths
