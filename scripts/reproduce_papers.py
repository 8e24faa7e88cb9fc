"""Repeat the experiments of the two papers, and print them as Markdown tables.

    python scripts/reproduce_papers.py peppers.tiff jet.tiff mandrill.tiff

Ray and Turi's synthetic images are generated. The other tables are made for the given images.
"""

import argparse
import logging
import statistics
import timeit
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.cluster import KMeans

import distseg
from distseg.method.k_selection import select_k
from distseg.pipeline import sweeping

# For each image: the relative size of each cluster, and whether the first cluster is constant.
SYNTHETIC: dict[str, tuple[Sequence[float], bool]] = {
    "syn1": ([1, 1.5, 2.2, 3], True),
    "syn2": ([1] * 4, True),
    "syn3": (np.linspace(1, 3, 9).tolist(), False),
    "syn4": (np.linspace(1, 3, 16).tolist(), True),
    "syn5": ([1, 2], False),
}
INDICES = ("ray-turi", "davies-bouldin", "dunn-11", "dunn-33", "dunn-53", "calinski-harabasz", "silhouette", "elbow")
STARTS = ("histogram", "equalized-histogram", "kmeans++", "random")
TIMED_KS = range(2, 11)


class TimedFit(NamedTuple):
    seconds: float
    peer_seconds: float
    clustering: distseg.Clustering


def generate_synthetic_image(
    generator: np.random.Generator, sizes: Sequence[float], side: int, has_constant_cluster: bool = False
) -> NDArray[np.uint8]:
    """Return an image in which each cluster is uniform over a range of 30 in one band, and constant in the others.

    The paper gives no colours, so the centres are drawn from 15 to 240, at least 70 apart.
    """
    k = len(sizes)
    centres: list[NDArray[np.int64]] = []
    while len(centres) < k:
        centres = []
        for candidate in generator.integers(15, 241, (2000, 3)):
            if len(centres) < k and all(np.linalg.norm(candidate - other) >= 70 for other in centres):
                centres.append(candidate)
    labels = generator.choice(k, side * side, p=np.divide(sizes, np.sum(sizes)))
    points = np.array(centres)[labels]
    varying_bands = generator.integers(3, size=k)[labels]
    is_varying = (labels > 0) | (not has_constant_cluster)
    points[range(len(points)), varying_bands] += generator.integers(-15, 16, len(points)) * is_varying
    return np.asarray(points, np.uint8).reshape(side, side, 3)


def generate_synthetic_images(seed: int) -> dict[str, NDArray[np.uint8]]:
    generator = np.random.default_rng(seed)
    return {
        name: generate_synthetic_image(generator, sizes, 128, constant) for name, (sizes, constant) in SYNTHETIC.items()
    }


def record_initial_centres(image: Any, **options: Any) -> tuple[distseg.Model, list[NDArray[np.float64]]]:
    """Fit every pixel, and return the model with the initial centres of each K, which a model does not store."""
    with mock.patch.object(sweeping, "run_kmeans", wraps=vars(sweeping)["run_kmeans"]) as run_kmeans:
        model = distseg.fit(image, outliers="keep", **options)
    return model, [call.args[1] * (1 if model.step is None else model.step) for call in run_kmeans.call_args_list[1:]]


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print("", f"| {' | '.join(header)} |", "|---" + "|--:" * (len(header) - 1) + "|", sep="\n")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def format_selected_ks(image: NDArray[np.uint8], rules: Sequence[str]) -> list[str]:
    """Return, for each index, the K that each of `rules` selects."""
    sweeps = {index: distseg.fit(image, index=index, outliers="keep").sweep for index in INDICES}
    return [" / ".join(str(select_k(sweeps[index], index, rule, 2).k) for rule in rules) for index in INDICES]


def time_fit(image: NDArray[np.uint8], init: str, k: int, repeat_count: int) -> TimedFit:
    """Time distseg's whole fit, and scikit-learn's Lloyd iteration, which is given the same initial centres."""

    def measure_median(function: Callable[[], object]) -> float:
        return statistics.median(timeit.repeat(function, number=1, repeat=repeat_count + 1)[1:])

    model, initial_centres = record_initial_centres(image, k=k, init=init)
    peer = KMeans(k, init=initial_centres[-1], n_init=1, tol=0, max_iter=2000, algorithm="lloyd")
    seconds = measure_median(partial(distseg.fit, image, k=k, init=init, outliers="keep"))
    peer_seconds = measure_median(partial(peer.fit, image.reshape(-1, image.shape[-1]).astype(np.float32)))
    return TimedFit(seconds, peer_seconds, model.sweep[k])


def print_timings(images: dict[str, NDArray[np.uint8]], repeat_count: int) -> None:
    fits = {
        f"{name}, {init}": [time_fit(image, init, k, repeat_count) for k in TIMED_KS]
        for name, image in images.items()
        for init in STARTS
    }
    formatters: dict[str, Callable[[TimedFit], str]] = {
        "Milliseconds": lambda fit: f"{1000 * fit.seconds:.0f}",
        "Times as fast as scikit-learn from the same start": lambda fit: f"{fit.peer_seconds / fit.seconds:.1f}",
        "Iterations": lambda fit: str(fit.clustering.iterations),
        "SSE, in millions": lambda fit: f"{fit.clustering.sse / 1e6:.0f}",
    }
    for title, format_cell in formatters.items():
        print(f"{title}:")
        rows = ([name, *map(format_cell, row_fits)] for name, row_fits in fits.items())
        print_table(["image, start", *(f"K = {k}" for k in TIMED_KS)], rows)
    seconds = sum(fit.seconds for row_fits in fits.values() for fit in row_fits)
    peer_seconds = sum(fit.peer_seconds for row_fits in fits.values() for fit in row_fits)
    print(f"In all, distseg took {seconds:.2f} s and scikit-learn {peer_seconds / seconds:.1f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="*", type=Path, help="photographs with 8-bit bands")
    parser.add_argument("--seed", type=int, default=0, help="for the synthetic images")
    parser.add_argument("--repeats", type=int, default=3, help="report the median time of this many runs")
    options = parser.parse_args()
    logging.getLogger("distseg").setLevel(logging.ERROR)

    print("The K with the best score (global) on the synthetic images:")
    synthetic_images = generate_synthetic_images(options.seed).items()
    rows = ([name, len(SYNTHETIC[name][0]), *format_selected_ks(image, ["global"])] for name, image in synthetic_images)
    print_table(["image", "true K", *INDICES], rows)
    if images := {path.stem: distseg.open_raster(path).values for path in options.images}:
        print("K by the global / the modified rule:")
        rows = ([name, *format_selected_ks(image, ["global", "modified"])] for name, image in images.items())
        print_table(["image", *INDICES], rows)
        print_timings(images, options.repeats)


if __name__ == "__main__":
    main()
