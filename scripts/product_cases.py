"""The benchmark's cases for satellite products, areas of interest and mosaics."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from timing import Benchmark, Row, call_in_subprocess, measure_process

TILE_SIDE = 10_980
SAMPLE = ("--sample", "1000000")
API_CALL = "import sys, distseg; distseg.segment(sys.argv[1], sys.argv[2], sample=1_000_000, overwrite=True)"


def _get_product(benchmark: Benchmark) -> Path:
    scene = benchmark.get_scene("six-band", TILE_SIDE, ".zarr")
    return Path(call_in_subprocess("product_scenes.convert_to_sentinel2", scene, scene.with_suffix(".product")))


def measure_product(benchmark: Benchmark) -> Iterator[Row]:
    product = _get_product(benchmark)
    peer = benchmark.measure_peer("rioxarray-sample-then-label", product, benchmark.directory / "peer.zarr")
    work = "Sentinel-2 L2A product, ten JPEG 2000 bands, --sample 1000000"
    command = benchmark.measure_distseg(["segment", product], "command.zarr", *SAMPLE)
    yield Row(work, command, "rioxarray, sample-then-label", peer)
    arguments = ["-c", API_CALL, product, benchmark.directory / "api.zarr"]
    api_call = benchmark.measure_median(partial(measure_process, arguments, python=sys.executable))
    yield Row("the same through the Python API", api_call, "rioxarray, sample-then-label", peer)
    benchmark.verify_equal_labels("command.zarr", "api.zarr")


def measure_area(benchmark: Benchmark) -> Iterator[Row]:
    """The polygon is a diamond in the middle of the scene."""
    [scene] = _get_pieces(benchmark, TILE_SIDE, 1, 1)
    radius = 10 * (TILE_SIDE // benchmark.options.shrink) * (0.01 / 2) ** 0.5
    x, y = 500_000 + 7 * radius, 5_000_000 - 7 * radius
    corners = [[x - radius, y], [x, y + radius], [x + radius, y], [x, y - radius], [x - radius, y]]
    crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
    polygon = benchmark.directory / "area.geojson"
    polygon.write_text(json.dumps({"type": "Polygon", "crs": crs, "coordinates": [corners]}))
    whole = benchmark.measure_distseg(["segment", scene], "whole.tif")
    area = benchmark.measure_distseg(["segment", scene], "area.tif", "--aoi", polygon)
    yield Row(f"--aoi of 1% of {scene.parent.stem}", area, "the whole scene", whole)


def measure_mosaic(benchmark: Benchmark) -> Iterator[Row]:
    """The fit is sampled, so that reading is a large part of the time."""
    options = (*SAMPLE, "--memory-limit", "1GB")
    whole = benchmark.measure_distseg(["segment", *_get_pieces(benchmark, TILE_SIDE, 1, 1)], "whole.tif", *options)
    for row_count, column_count in [(2, 2), (10, 20)]:
        pieces = _get_pieces(benchmark, TILE_SIDE, row_count, column_count)
        mosaic = benchmark.measure_distseg(["segment", *pieces], "mosaic.tif", "--mosaic", *options)
        yield Row(f"mosaic of {len(pieces)} overlapping scenes, sampled, within 1 GB", mosaic, "one file", whole)
        benchmark.verify_equal_labels("whole.tif", "mosaic.tif")


def _get_pieces(benchmark: Benchmark, side: int, row_count: int, column_count: int) -> list[Path]:
    scene = benchmark.get_scene("six-band", side, ".zarr")
    directory = scene.with_suffix(f".{row_count}x{column_count}")
    return list(call_in_subprocess("product_scenes.split_into_pieces", scene, directory, row_count, column_count))
