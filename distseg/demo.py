"""A generated landscape, for the demo and for benchmarks."""

from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray

from distseg.api.functions import apply, segment
from distseg.api.model import Model
from distseg.core.progress import ProgressCallback
from distseg.io.atomic import validate_targets, write_atomically
from distseg.io.workspace import create_directory

BANDS = ("blue", "green", "red", "nir", "swir1", "swir2")
# Reflectance x 10,000, from the lowest ground to the highest.
COVER_SPECTRA = {
    "water": (620, 540, 330, 190, 110, 80),
    "sand": (1900, 2350, 2750, 3300, 4100, 3600),
    "crops": (480, 950, 620, 4600, 2000, 950),
    "soil": (950, 1250, 1600, 2250, 3100, 2500),
    "forest": (260, 480, 290, 2700, 1150, 480),
    "rock": (1500, 1600, 1650, 1750, 1700, 1400),
}
COVER_THRESHOLDS = (0.22, 0.3, 0.52, 0.66, 0.9)  # The fraction of the area below each change of cover.


def generate_landscape(side: int, seed: int = 0, blur: float = 0.0) -> NDArray[Any]:
    """Return a (side, side, 6) uint16 scene. `blur` mixes neighbouring covers, as real ground does."""
    generator = np.random.default_rng(seed)
    height = _generate_fractal_noise(generator, side, 1.9)
    rank = height.argsort(axis=None).argsort().reshape(side, side) / height.size
    cover = np.searchsorted(COVER_THRESHOLDS, rank).astype(float)
    scene = np.empty((side, side, len(BANDS)), np.uint16)
    cover += blur * _generate_fractal_noise(generator, side, 1.2)
    illumination = 1 + (0.012 + blur / 4) * _generate_fractal_noise(generator, side, 1.3)
    for band, spectrum in enumerate(np.transpose(list(COVER_SPECTRA.values()))):
        values = np.interp(cover, range(len(COVER_SPECTRA)), spectrum) * illumination + generator.normal(
            0, 25, cover.shape
        )
        scene[..., band] = values.clip(1, 10_000)
    return scene


def _generate_fractal_noise(generator: np.random.Generator, side: int, smoothness: float) -> NDArray[Any]:
    """Return noise of unit variance whose amplitude falls as a power of frequency."""
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 2 / side
    field = np.fft.irfft2(np.fft.rfft2(generator.normal(size=(side, side))) / frequency**smoothness, (side, side))
    return np.asarray((field - field.mean()) / field.std())


def run_demo(output_directory: Path, overwrite: bool, progress: ProgressCallback | None) -> Model:
    create_directory(output_directory)
    names = ["scene.tif", "labels.tif", "labels.png", "classes.csv", "report.html", "labels.model.json"]
    scene, labels, png_labels, table, report, _ = targets = [output_directory / name for name in names]
    validate_targets(targets, overwrite)
    with write_atomically([scene], overwrite) as [output]:
        values = generate_landscape(768).transpose(2, 0, 1)
        georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}
        with rasterio.open(
            output.path, "w", "GTiff", *values.shape[::-1], dtype=values.dtype, tiled=True, **georeference
        ) as file:
            file.write(values)
            file.descriptions = BANDS
    model = segment(scene, labels, table=table, report=report, overwrite=overwrite, progress=progress).model
    apply(model, scene, png_labels, overwrite=overwrite, progress=progress)
    return model
