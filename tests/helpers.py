import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import rasterio
import tifffile

import distseg
from distseg.core.option_fields import Choice
from distseg.core.options import ClusteringOptions, FeatureOptions
from distseg.demo import generate_landscape

CHOICES = {
    name: spec.parser.values
    for group in (ClusteringOptions, FeatureOptions)
    for name, spec in group.get_specs().items()
    if isinstance(spec.parser, Choice)
}
UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}


def make_multispectral_image(side=96, seed=0):
    """Return a (side, side, 6) uint16 image with overlapping classes."""
    return generate_landscape(side, seed, blur=0.4)


def make_rgb_image(side=96, seed=0):
    return (make_multispectral_image(side, seed)[..., 1:4] // 24).astype(np.uint8)


def make_volume(shape=(9, 30, 40), seed=0):
    """Return uint16 values of three noisy phases, in blocks of three voxels a side."""
    generator = np.random.default_rng(seed)
    phases = generator.integers(3, size=[size // 3 + 1 for size in shape])[np.ix_(*(np.arange(n) // 3 for n in shape))]
    return (3000 + 2000 * phases + generator.normal(0, 550, shape)).clip(1).astype(np.uint16)


def write_slices(directory, volume):
    Path(directory).mkdir()
    for index, plane in enumerate(volume):
        tifffile.imwrite(f"{directory}/slice_{index}.tif", plane)
    return directory


def write_image(path, image, driver="GTiff", names=None, **profile):
    """Write a (y, x) or (y, x, band) array through GDAL."""
    bands = np.atleast_3d(image).transpose(2, 0, 1)
    with rasterio.open(path, "w", driver, *bands.shape[::-1], dtype=bands.dtype, **profile) as file:
        file.write(bands)
        if names:
            file.descriptions = names
    return path


def read_labels(path):
    with rasterio.open(path) as file:
        return file.read(1)


def read_pixels(source, **options):
    """Return the (y, x, band) values that distseg reads, and its mask of valid pixels."""
    raster = distseg.open_raster(source, **options).compute()
    return raster.values, raster["valid"].values


def get_fit_results(model):
    """Return everything that a fit computes."""
    return model.k, model.pixels, model.summary()["sweep"]


def run_cli(*args, **settings):
    command = [sys.executable, "-m", "distseg", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **settings)


def start_local_cluster(workers, **settings):
    import dask
    from distributed import LocalCluster

    settings = {"threads_per_worker": 1, "memory_limit": "2GB", **settings}
    # By default an idle worker spends a few percent of a core on monitoring itself.
    monitoring = {"worker.profile.enabled": False, "admin.tick.interval": "1s", "admin.system-monitor.interval": "10s"}
    with dask.config.set({f"distributed.{key}": value for key, value in monitoring.items()}):
        return LocalCluster(n_workers=workers, host="127.0.0.1", dashboard_address="127.0.0.1:0", **settings)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
