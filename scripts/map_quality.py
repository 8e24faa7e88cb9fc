"""Print the adjusted Rand index of each labelled scene: by default, with the thematic preset, and by GaussianMixture.

No method is told the number of classes. docs/quality.md lists the scenes and where they come from.
"""

import argparse
import json
import logging
import statistics
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyogrio.raw
import rasterio
import rasterio.features
import shapely
from numpy.typing import NDArray
from rasterio.errors import NotGeoreferencedWarning
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import distseg

METHODS = ("default", "--preset thematic", "GaussianMixture")
PEER_MAX_K = 12
PEER_SAMPLE_SIZE = 5000
PEER_MAX_BAND_COUNT = 10  # More bands are reduced to this many principal components, as distseg reduces them.


class Scene(NamedTuple):
    images: list[str]  # One file, or one for each band.
    reference: str  # A raster on the scene's grid, or polygons with the field `class`.
    bands: str | None = None


class Score(NamedTuple):
    adjusted_rand_index: float
    k: int


SCENES = {
    "Salinas-A": Scene(["multi/salinas_a.tif"], "truth/salinas_a.tif"),
    "North Carolina": Scene(["multi/l7_nc"], "truth/l7_nc_labelled.tif"),
    "Elkton": Scene([f"multi/l8_elkton/L8-B{band}-Elkton-VA.tiff" for band in range(1, 8)], "truth/l8_elkton.tif"),
    "Leipzig": Scene(["labelled/s2_leipzig.tif"], "labelled/s2_leipzig_truth.tif"),
    "Chiapas 1999": Scene(["chiapas/LE70220491999322EDC01_stack.gtif"], "chiapas/training_data.shp", "1-6"),
    "Chiapas 2002": Scene(["chiapas/LE70220492002106EDC00_stack.gtif"], "chiapas/training_data.shp", "1-6"),
    "nuclei": Scene(["labelled/nuclei.tif"], "labelled/nuclei_truth.tif"),
}


def read_reference(path: Path, image_path: Path) -> np.ma.MaskedArray[Any, Any]:
    """Return the (y, x) classes, masked where a pixel is unlabelled: at nodata, or at 0 if none is declared."""
    with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        if path.suffix != ".shp":
            with rasterio.open(path) as file:
                return np.ma.masked_equal(file.read(1), file.nodata or 0)
        _, _, geometries, [names] = pyogrio.raw.read(path, columns=["class"])
        shapes = zip(shapely.from_wkb(geometries), (np.unique(names, return_inverse=True)[1] + 1).tolist(), strict=True)
        with rasterio.open(image_path) as file:
            classes = rasterio.features.rasterize(shapes, file.shape, transform=file.transform)
        return np.ma.masked_equal(classes, 0)


def run_gaussian_mixture(source: Any, bands: str | None) -> NDArray[np.int64]:
    """Return the labels, from 1, of the mixture with the lowest BIC on a seeded sample."""
    raster = distseg.open_raster(source, bands=bands).compute()
    valid = raster["valid"].values
    points = raster.values[valid].astype(np.float64)
    if points.shape[1] > PEER_MAX_BAND_COUNT:
        points = PCA(PEER_MAX_BAND_COUNT, random_state=0).fit_transform(points)
    sample = np.random.default_rng(0).permutation(points)[:PEER_SAMPLE_SIZE]
    mixtures = (GaussianMixture(k, random_state=0).fit(sample) for k in range(2, PEER_MAX_K + 1))
    labels = np.zeros(valid.shape, np.int64)
    labels[valid] = min(mixtures, key=lambda mixture: mixture.bic(sample)).predict(points) + 1
    return labels


def score_method(method: str, scene: Scene, directory: Path) -> Score:
    paths = [directory / name for name in scene.images]
    source: Any = paths if len(paths) > 1 else paths[0]
    if method == "GaussianMixture":
        labels = run_gaussian_mixture(source, scene.bands)
    else:
        labels = distseg.segment(
            source, bands=scene.bands, preset=None if method == "default" else "thematic"
        ).labels.values
    reference = read_reference(directory / scene.reference, paths[0])
    is_scored = (labels > 0) & ~np.ma.getmaskarray(reference)
    return Score(adjusted_rand_score(reference.data[is_scored].astype(int), labels[is_scored]), int(labels.max()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory that holds the scenes and their labels")
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--peer-cache", type=Path, metavar="FILE.json", help="keep GaussianMixture's scores here")
    options = parser.parse_args()
    logging.getLogger("distseg").setLevel(logging.ERROR)
    cache_path = options.peer_cache
    peer_scores = json.loads(cache_path.read_text()) if cache_path and cache_path.exists() else {}
    print(f"| scene | {' | '.join(METHODS)} |\n|---{'|--:' * len(METHODS)}|")
    rows = []
    for name in options.scenes:
        if name not in peer_scores:
            peer_scores[name] = score_method(METHODS[-1], SCENES[name], options.directory)
            if cache_path:
                cache_path.write_text(json.dumps(peer_scores))
        scores = [score_method(method, SCENES[name], options.directory) for method in METHODS[:-1]]
        rows.append([*scores, Score(*peer_scores[name])])
        print(f"| {name} | {' | '.join(f'{index:.2f} (K = {k})' for index, k in rows[-1])} |", flush=True)
    means = (statistics.fmean(score.adjusted_rand_index for score in column) for column in zip(*rows, strict=True))
    print(f"| mean | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
