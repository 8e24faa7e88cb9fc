"""The inputs of the benchmark, and its steps that load distseg."""

import hashlib
import json
import logging
import os
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import tifffile
import zarr
from layouts import write_multispectral_layouts, write_rgb_layouts
from numpy.typing import NDArray
from reproduce_papers import record_initial_centres
from zarr.codecs import BloscCodec
lazy import dask.array as da
lazy from dask_ml.cluster import KMeans
lazy from distributed import Client, wait

import distseg
from distseg.core.raster import assemble_window
from distseg.core.windows import ChunkGrid, Window, ceil_divide, get_window_shape
from distseg.demo import generate_landscape

BLOCK_SIDE = 1024
SMALL_SCENE_SIDE = 128
GDAL_NODATA_TAG = 42113


def read_source_image(path: str | None, is_rgb: bool) -> NDArray[Any]:
    if path:
        return distseg.open_raster(path).values
    image = generate_landscape(BLOCK_SIDE, blur=0.4)
    return (image[..., 1:4] // 24).clip(0, 255).astype(np.uint8) if is_rgb else image


def grow_scene(source_path: str | None, kind: str, side: int, target: Path) -> None:
    """Write a scene in which each block is the source image with its own cyclic shift, gain and noise.

    A kind such as "13-band" interpolates that many bands between the source's.
    """
    shape = (max(1, side // 64), side * 64) if kind == "thin" else (side, side)
    source = read_source_image(source_path, kind == "rgb")
    source_band_count = source.shape[2]
    band_count = int(kind.removesuffix("-band")) if kind[0].isdigit() else source_band_count
    dtype: Any = np.dtype(np.float32) if kind == "float32" else source.dtype
    noise = 2 if source.itemsize == 1 else 12
    band_positions = np.linspace(0, source_band_count - 1, band_count)
    interpolation = [np.interp(band_positions, range(source_band_count), row) for row in np.eye(source_band_count)]
    generator = np.random.default_rng(0)

    def generate_block(window: Window) -> NDArray[Any]:
        if kind == "noise":
            return np.asarray(generator.integers(10_000, size=(*get_window_shape(window), band_count), dtype=dtype))
        if kind == "gradient":
            gradient: NDArray[Any] = np.moveaxis(np.mgrid[window], 0, -1) @ np.linspace([9, 1], [1, 6], band_count).T
            return np.asarray(gradient, dtype)
        axes = zip(source.shape[:2], get_window_shape(window), strict=True)
        rows, columns = ((generator.integers(size) + np.arange(length)) % size for size, length in axes)
        values: NDArray[Any] = source[rows].take(columns, axis=1) * np.float32(generator.uniform(0.95, 1.05))
        if band_count != source_band_count:
            values = values @ np.array(interpolation, np.float32)
        values += generator.integers(-noise, noise, values.shape, np.int8, endpoint=True)
        if kind == "mostly-nodata":
            values[np.mgrid[window].sum(axis=0) > 0.775 * side] = 0
        return values / 10_000 if kind == "float32" else values.clip(0, np.iinfo(dtype).max).astype(dtype)

    grid = ChunkGrid(shape, (BLOCK_SIDE, BLOCK_SIDE))
    temporary_path = target.with_name(f"partial-{target.name}")
    if target.suffix == ".zarr":
        array = zarr.create_array(
            temporary_path,
            shape=(*shape, band_count),
            dtype=dtype,
            chunks=(*grid.chunk_shape, band_count),
            compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
            overwrite=True,
        )
        for window in grid:
            array[window] = generate_block(window)
    else:
        is_small = side <= 2 * BLOCK_SIDE
        blocks = ((window, (generate_block(window), None)) for window in grid)
        tifffile.imwrite(
            temporary_path,
            assemble_window(shape, blocks)[0] if is_small else map(generate_block, grid),
            shape=(*shape, band_count),
            dtype=dtype,
            tile=(min(256, ceil_divide(shape[0], 16) * 16), 256) if is_small else grid.chunk_shape,
            extratags=[(GDAL_NODATA_TAG, "s", 0, "0", True)] if kind == "mostly-nodata" else [],
            photometric="rgb" if kind == "rgb" else "minisblack",
            planarconfig="contig",
            compression="zstd",
            compressionargs={"level": 1},
            bigtiff=True,
        )
    temporary_path.rename(target)


def write_small_scenes(source_path: str | None, count: int, directory: Path) -> list[Path]:
    """Write random crops of the source image, and truncate one of them."""
    directory.mkdir(exist_ok=True)
    source = read_source_image(source_path, is_rgb=False)
    generator = np.random.default_rng(0)
    paths = [directory / f"{index}.tif" for index in range(count)]
    for path in paths:
        top, left = generator.integers(np.array(source.shape[:2]) - SMALL_SCENE_SIDE + 1)
        crop = source[top : top + SMALL_SCENE_SIDE, left : left + SMALL_SCENE_SIDE]
        tifffile.imwrite(path, crop, photometric="minisblack", planarconfig="contig")
    os.truncate(paths[count // 2], 50_000)
    return paths


def save_sweep_task(scene: Path, k_max: int, target: Path, options: Mapping[str, Any] = frozendict()) -> int:
    """Save the valid pixels and distseg's initial centres at each K, and return distseg's iteration count."""
    logging.getLogger("distseg").setLevel(logging.ERROR)
    model, initial_centres = record_initial_centres(scene, k_max=k_max, **options)
    raster = distseg.open_raster(scene, **options).compute()
    iteration_counts = [clustering.iterations for clustering in model.sweep.values()]
    arrays: dict[str, Any] = {f"k{len(centres)}": centres for centres in initial_centres}
    np.savez(target, points=raster.values[raster["valid"].values], iteration_counts=iteration_counts, **arrays)
    return sum(iteration_counts)


def compare_dask_ml(scene: Path, k: int) -> list[tuple[int, float]]:
    """Return the iteration count and seconds of distseg and of dask-ml, on arrays that the workers already hold."""
    _, [initial_centres] = record_initial_centres(scene, k=k, init="histogram")

    def measure_fit(run_fit: Callable[[], int]) -> tuple[int, float]:
        start_time = time.perf_counter()
        return run_fit(), time.perf_counter() - start_time

    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        image = da.from_zarr(scene).persist()
        # dask-ml would truncate the centres of integer points.
        table = image.rechunk((BLOCK_SIDE, -1, -1)).reshape(-1, image.shape[2]).astype(np.float32).persist()
        wait([image, table])
        # A first, small fit of each loads its modules on the workers.
        distseg.fit(image[:256, :256], k=k, init="histogram")
        KMeans(k, init=initial_centres.astype(np.float32), max_iter=1).fit(table[: 256**2])
        peer = KMeans(k, init=initial_centres.astype(np.float32), tol=1e-30, max_iter=2000)
        return [
            measure_fit(lambda: distseg.fit(image, k=k, init="histogram").sweep[k].iterations),
            measure_fit(lambda: peer.fit(table).n_iter_),
        ]


def convert_to_layouts(scene: Path, directory: Path) -> dict[str, str]:
    index_path = directory / "layouts.json"
    if not index_path.exists():
        directory.mkdir()
        image = np.asarray(zarr.open_array(scene)[:])
        paths = (write_rgb_layouts if image.dtype == np.uint8 else write_multispectral_layouts)(image, directory)
        index_path.write_text(json.dumps({layout: path.name for layout, path in paths.items()}))
    return {layout: str(directory / name) for layout, name in json.loads(index_path.read_text()).items()}


def hash_labels(path: Path) -> str:
    """Return a hash of the label values, which does not depend on their format."""
    digest = hashlib.sha256()
    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as dataset:
        for top in range(0, dataset.height, BLOCK_SIDE):
            window = ((top, min(top + BLOCK_SIDE, dataset.height)), (0, dataset.width))
            digest.update(dataset.read(1, window=window).tobytes())
    return digest.hexdigest()
