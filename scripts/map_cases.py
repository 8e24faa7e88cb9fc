"""The benchmark's cases for minimum area and polygons, and their peers.

`python map_cases.py NAME ARGUMENT...` runs one step as a process. distseg takes the labels through a model that maps
each value to itself, so its times include a labelling pass that the peers do not have.
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

lazy import geopandas
lazy import numpy as np
lazy import rasterio
lazy import rasterio.features
lazy import scenes
lazy import tifffile
lazy from timing import Benchmark, Measurement, measure_process

lazy import distseg
lazy from distseg.core.windows import ChunkGrid, get_window_shape

CLASS_COUNT = 8
MIN_PIXEL_COUNT = 50  # Half a hectare at 10 m.
# The GeoTIFF tags of 10 m pixels in UTM zone 33N: the pixel scale, the tie point and the GeoKey directory.
GEO_TAGS: list[Any] = [
    (33550, "d", 3, (10, 10, 0)),
    (33922, "d", 6, (0, 0, 0, 300_000, 5_000_000, 0)),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)),
]

type Comparison = tuple[str, Measurement, str, Measurement]


def grow_labels(source_path: str, side: str, target: str, model_path: str) -> None:
    """Write labels whose blocks are the source image's classes, each with its own cyclic shift."""
    source = distseg.segment(scenes.read_source_image(source_path, is_rgb=False), k=CLASS_COUNT).labels.values
    generator = np.random.default_rng(0)
    grid = ChunkGrid((int(side),) * 2, (scenes.BLOCK_SIDE,) * 2)

    def generate_blocks() -> Iterator[Any]:
        for window in grid:
            axes = zip(source.shape, get_window_shape(window), strict=True)
            rows, columns = ((generator.integers(size) + np.arange(length)) % size for size, length in axes)
            yield source[rows].take(columns, axis=1)

    layout: dict[str, Any] = {"shape": grid.shape, "dtype": np.uint8, "tile": grid.chunk_shape, "compression": "zlib"}
    tifffile.imwrite(target, generate_blocks(), extratags=GEO_TAGS, **layout)
    distseg.fit(source, model_path, k=CLASS_COUNT, overwrite=True)


def run_gdal_sieve(labels: str, output: str) -> None:
    with rasterio.open(labels) as source:
        sieved = rasterio.features.sieve(source.read(1), MIN_PIXEL_COUNT)
        profile = source.profile | {"blockxsize": 256, "blockysize": 256, "zlevel": 1, "num_threads": "all_cpus"}
    with rasterio.open(output, "w", **profile) as target:
        target.write(sieved, 1)


def run_rasterio_shapes(labels: str, output: str) -> None:
    Path(output).unlink(missing_ok=True)
    with rasterio.open(labels) as source:
        shapes = rasterio.features.shapes(source.read(1), transform=source.transform)
        features = ({"geometry": shape, "properties": {"class": int(label)}} for shape, label in shapes)
        geopandas.GeoDataFrame.from_features(features, source.crs).to_file(output, use_arrow=True)


def run_api_sieve(model: str, labels: str, output: str) -> None:
    distseg.apply(model, labels, output, min_area=f"{MIN_PIXEL_COUNT}px", overwrite=True)


def run_api_polygons(model: str, labels: str, output: str) -> None:
    distseg.apply(model, labels, polygons=output, overwrite=True)


def measure_step(benchmark: Benchmark, function: Any, *arguments: Any) -> Measurement:
    return benchmark.measure_median(partial(measure_process, [__file__, function.__name__, *arguments]))


def prepare_labels(benchmark: Benchmark, side: int) -> tuple[Path, Path]:
    """Return the paths of the identity model and of the labels."""
    side //= benchmark.options.shrink
    labels = benchmark.directory / f"classes-{side}.tif"
    model = labels.with_suffix(".json")
    if not model.exists():
        arguments = [__file__, grow_labels.__name__, benchmark.options.multispectral or "", str(side), labels, model]
        measure_process(arguments)
    return model, labels


def compare_maps(benchmark: Benchmark) -> Iterator[Comparison]:
    model, labels = prepare_labels(benchmark, 10_980)
    directory = benchmark.directory
    peer = "GDAL's sieve", measure_step(benchmark, run_gdal_sieve, labels, directory / "peer.tif")
    command = benchmark.measure_distseg(["apply", model, labels], "sieved.tif", f"--min-area={MIN_PIXEL_COUNT}px")
    yield f"--min-area {MIN_PIXEL_COUNT}px, {labels.stem}", command, *peer
    yield "the same in Python", measure_step(benchmark, run_api_sieve, model, labels, directory / "api.tif"), *peer
    benchmark.verify_equal_labels("sieved.tif", "api.tif")

    sieved = directory / "peer.tif"
    polygons = directory / "polygons.gpkg"
    peer = (
        "rasterio's shapes and GeoPandas",
        measure_step(benchmark, run_rasterio_shapes, sieved, directory / "peer.gpkg"),
    )
    command = benchmark.measure_distseg(["apply", model, sieved], "copy.tif", "--polygons", polygons)
    yield "--polygons of the sieved labels", command, *peer
    yield "the same in Python", measure_step(benchmark, run_api_polygons, model, sieved, polygons), *peer


def compare_large_maps(benchmark: Benchmark) -> Iterator[Comparison]:
    model, labels = prepare_labels(benchmark, 32_768)
    measure = partial(benchmark.measure_distseg, ["apply", model, labels], "large.tif", "--memory-limit=1GB")
    plain = "neither", measure()
    min_area = f"--min-area={MIN_PIXEL_COUNT}px"
    yield f"--min-area {MIN_PIXEL_COUNT}px within 1 GB, {labels.stem}", measure(min_area), *plain
    yield "the same with --polygons", measure(min_area, "--polygons", benchmark.directory / "large.gpkg"), *plain


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent))  # The benchmark runs Python with -P.
    globals()[sys.argv[1]](*sys.argv[2:])
