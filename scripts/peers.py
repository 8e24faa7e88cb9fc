"""The peers of the benchmark. `python peers.py NAME ARGUMENT...` runs one as a process.

Each peer imports only its own libraries. SuperKMeans has no wheel for Python 3.15, so this file also runs on 3.12.
"""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SAMPLE_SIZE = 1_000_000


def run_scikit_learn(task_path: str) -> None:
    """Run Lloyd's iteration to strict convergence. The pixels and each K's initial centres are given to it."""
    from sklearn.cluster import KMeans

    task = np.load(task_path)
    points = task["points"].astype(np.float32)
    iteration_count = sum(
        KMeans(k, init=task[f"k{k}"], n_init=1, tol=0, max_iter=2000, algorithm="lloyd").fit(points).n_iter_
        for k in range(2, len(task["iteration_counts"]) + 2)
    )
    Path(task_path).with_suffix(".iterations").write_text(str(iteration_count))


def run_superkmeans(task_path: str) -> None:
    """Run as many iterations on every pixel as distseg took at each K. SuperKMeans accepts no initial centres."""
    from superkmeans import SuperKMeans

    task = np.load(task_path)
    points = task["points"].astype(np.float32)
    all_points = {"hierarchical": False, "sampling_fraction": 1.0, "max_points_per_cluster": len(points)}
    total_iteration_count = 0
    for k, iteration_count in enumerate(task["iteration_counts"].tolist(), 2):
        estimator = SuperKMeans(k, points.shape[1], iters=iteration_count, early_termination=False, **all_points)
        estimator.train(points)
        total_iteration_count += len(estimator.iteration_stats)
    Path(task_path).with_suffix(".iterations").write_text(str(total_iteration_count))


def run_sample_then_label(scene: str, output: str, stack_axis: str = "") -> None:
    """Run the usual shortcut: default K-means on a million pixels for each K, then `predict` chunk by chunk."""
    import dask.array as da

    image = da.from_zarr(scene)
    _sample_then_label(image[..., None] if stack_axis else image, output)  # A volume has no axis of bands.


def run_rioxarray(product: str, output: str) -> None:
    """Stack a Sentinel-2 product's ten bands at 10 m, keeping their 16 bits, and then sample and label clear pixels."""
    import dask.array as da
    import rioxarray

    def open_layer(name: str) -> Any:
        [path] = Path(product).glob(f"GRANULE/*/IMG_DATA/*/*_{name}_*")
        factor = 2 if path.stem.endswith("20m") else 1
        layer: Any = rioxarray.open_rasterio(path, chunks={"y": 1024, "x": 1024}, lock=False)
        chunks = tuple(tuple(factor * length for length in axis) for axis in layer.chunks[1:])
        enlarged = layer.data[0].map_blocks(lambda block: block.repeat(factor, 0).repeat(factor, 1), chunks=chunks)
        return enlarged.rechunk(1024)

    names = ["B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B11", "B12"]
    is_clear = da.isin(open_layer("SCL"), [0, 1, 3, 8, 9, 10], invert=True)
    image = da.stack([open_layer(name) for name in names], axis=2).rechunk({2: -1}) * is_clear[..., None]
    _sample_then_label(image, output, is_zero_nodata=True)


def _sample_then_label(image: Any, output: str, is_zero_nodata: bool = False) -> None:
    from dask.base import compute
    from dask.delayed import delayed
    from scipy.spatial.distance import pdist
    from sklearn.cluster import KMeans
    from threadpoolctl import ThreadpoolController

    sample_fraction = SAMPLE_SIZE / math.prod(image.shape[:-1])

    def draw_sample(block: NDArray[Any], seed: int) -> NDArray[Any]:
        points = block.reshape(-1, block.shape[-1])
        indices: NDArray[np.int64] = np.random.default_rng(seed).integers(
            len(points), size=round(sample_fraction * len(points))
        )
        return points[indices]

    tasks = (delayed(draw_sample)(block, seed) for seed, block in enumerate(image.to_delayed().ravel()))
    sample = np.vstack(compute(*tasks)).astype(np.float32)
    sample = sample[sample[:, 0] > 0] if is_zero_nodata else sample
    estimators = [KMeans(k, random_state=0).fit(sample) for k in range(2, 26)]
    best = min(estimators[2:], key=lambda fit: fit.inertia_ / pdist(fit.cluster_centers_, "sqeuclidean").min())
    thread_pools = ThreadpoolController()

    def label_block(block: NDArray[Any]) -> NDArray[np.uint8]:
        with thread_pools.limit(limits=1, user_api="openmp"):  # Dask already uses every core.
            labels: NDArray[Any] = best.predict(block.reshape(-1, block.shape[-1]).astype(np.float32))
        plane = labels.astype(np.uint8).reshape(block.shape[:-1])
        return np.where(block[..., 0] > 0, plane + 1, 0) if is_zero_nodata else plane

    _store_labels(image.map_blocks(label_block, drop_axis=image.ndim - 1, dtype=np.uint8), output)


def run_read_write(scene: str, output: str) -> None:
    """Read every chunk once with Dask and Zarr, and write the high bits of the first band as labels."""
    import dask.array as da

    image = da.from_zarr(scene)
    shift = 5 if image.itemsize == 1 else 9
    labels = image.map_blocks(lambda block: (block[..., 0] >> shift).astype(np.uint8), drop_axis=2, dtype=np.uint8)
    _store_labels(labels, output)


def run_api_loop(output_directory: str, *scenes: str) -> None:
    import distseg

    Path(output_directory).mkdir(exist_ok=True)
    for scene in scenes:
        with suppress(distseg.InputError):
            distseg.segment(scene, Path(output_directory, Path(scene).name), overwrite=True)


def _store_labels(labels: Any, output: str) -> None:
    import zarr

    target = zarr.create_array(output, shape=labels.shape, chunks=labels.chunksize, dtype=labels.dtype, overwrite=True)
    labels.store(target, lock=False)


PEERS: dict[str, Callable[..., None]] = {
    "scikit-learn": run_scikit_learn,
    "superkmeans": run_superkmeans,
    "sample-then-label": run_sample_then_label,
    "rioxarray-sample-then-label": run_rioxarray,
    "read-write": run_read_write,
    "api-loop": run_api_loop,
}

if __name__ == "__main__":
    PEERS[sys.argv[1]](*sys.argv[2:])
