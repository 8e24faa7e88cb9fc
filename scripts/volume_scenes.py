"""Generated volumes and time series for the benchmark."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import rasterio
import zarr
from scenes import read_source_image
from zarr.codecs import BloscCodec

import distseg
from distseg.core.windows import ChunkGrid, Shape, get_window_shape

# The grey levels of pores, clay, quartz and a dense mineral, and the values of a smooth field that separate them.
PHASE_LEVELS = np.array([9000, 19_000, 27_000, 44_000], np.float32)
PHASE_THRESHOLDS = (-1.0, -0.4, 2.2)
CT_NOISE = 1800
CROP_COUNT = 12
CLOUD_FRACTION = 0.2
CLOUD_SIDE = 96


def write_phases(shape: Shape, target: Path) -> None:
    """Write a noisy CT volume, or a plane with the same distribution of values, in chunks of about 2 million voxels."""
    generator = np.random.default_rng(0)
    chunk_shape = (128,) * 3 if len(shape) == 3 else (1024, 2048)
    temporary_path = target.with_name(f"partial-{target.name}")
    array = zarr.create_array(
        temporary_path,
        shape=shape,
        dtype=np.uint16,
        chunks=chunk_shape,
        compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
        dimension_names=tuple("zyx"[-len(shape) :]),
        overwrite=True,
    )
    for window in ChunkGrid(shape, chunk_shape):
        positions = np.ogrid[window]
        # In a plane, the third wave runs along a diagonal.
        waves = positions if len(shape) == 3 else (*positions, (positions[0] + 2 * positions[1]) * 0.43)
        field = sum(
            np.sin(wave / period, dtype=np.float32) for wave, period in zip(waves, (5.1, 6.3, 7.7), strict=True)
        )
        noise = generator.standard_normal(get_window_shape(window), np.float32) * CT_NOISE
        array[window] = (PHASE_LEVELS[np.digitize(field, PHASE_THRESHOLDS)] + noise).clip(0, 2**16 - 1)
    temporary_path.rename(target)


def write_dates(source_path: str | None, side: int, date_count: int, directory: Path) -> None:
    """Write a GeoTIFF of four bands for each date. Each class of the source greens at its own time, under clouds."""
    generator = np.random.default_rng(0)
    source = read_source_image(source_path, is_rgb=False)[..., :4]
    index = np.ix_(*(np.arange(side) % size for size in source.shape[:2]))
    crops = distseg.segment(source, k=CROP_COUNT).labels.values[index]
    image = source[index].astype(np.float32)
    peaks = generator.uniform(0.2, 0.8, CROP_COUNT + 1)
    profile = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 300_000, 0, -10, 5_000_000), "nodata": 0}
    temporary_path = directory.with_name(f"partial-{directory.name}")
    temporary_path.mkdir(exist_ok=True)
    cloud_cells = np.ix_(*[np.arange(side) // CLOUD_SIDE] * 2)
    for number in range(date_count):
        greenness = np.exp(-(((number / date_count - peaks) / 0.15) ** 2))
        gains = (1 + np.outer(greenness, [-0.1, 0.05, -0.35, 0.6])).astype(np.float32)
        values = (image * gains[crops] + generator.standard_normal(image.shape, np.float32) * 25).clip(1, 2**16 - 1)
        values[(generator.random((side // CLOUD_SIDE + 1,) * 2) < CLOUD_FRACTION)[cloud_cells]] = 0
        path = temporary_path / f"{date(2023, 1, 1) + timedelta(365 * number // date_count)}.tif"
        with rasterio.open(
            path, "w", "GTiff", side, side, 4, dtype="uint16", tiled=True, compress="zstd", **profile
        ) as file:
            file.write(values.astype(np.uint16).transpose(2, 0, 1))
    temporary_path.rename(directory)


def are_labels_equal(first: Path, second: Path) -> bool:
    return bool((distseg.open_raster(first).data == distseg.open_raster(second).data).all())
