"""Opens GDAL datasets with our settings, and lists the files behind them."""

import os
import re
import threading
import warnings
from contextlib import suppress
from typing import Any

lazy import rasterio
lazy from rasterio.errors import NotGeoreferencedWarning, RasterioIOError

from distseg.core.paths import get_storage_location
from distseg.io.remote import get_retry_settings, is_remote

GDAL_SETTINGS: dict[str, Any] = {
    "GDAL_CACHEMAX": 48 * 2**20,  # The default is 5% of the machine's memory, whatever the run's limit.
    "GDAL_NUM_THREADS": 1,  # JPEG 2000 would use every core of the node in each of our threads.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,  # That optimisation reads a truncated file without an error.
}
VIRTUAL_DRIVERS = ("VRT", "GTI")  # Their files are datasets, which have files of their own.

_open_lock = threading.Lock()  # The warning filters are global to the process.


def create_environment(**settings: Any) -> Any:
    return rasterio.Env(**GDAL_SETTINGS, **get_retry_settings(), **settings)


def open_gdal_dataset(path: str, level: int = 0) -> Any:
    with _open_lock, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        return rasterio.open(make_absolute_name(path), **({"overview_level": level - 1} if level else {}))


def make_absolute_name(path: str) -> str:
    """Return a dataset's name with an absolute path, since workers and lazy labels may have another directory."""
    if os.path.exists(path):
        return os.path.abspath(path)  # This also keeps rasterio from parsing a file named zip:a.tif as a URL.
    driver, _, rest = path.partition(":")
    file, _, variable = rest.rpartition(":")
    if variable and os.path.isfile(file := file.strip('"')):
        return f'{driver}:"{os.path.abspath(file)}":{variable}'
    if archive := re.fullmatch(r"(/vsi(?:zip|tar|gzip)/)([^/{].*)", path):
        return path if is_remote(path) else archive[1] + os.path.join(os.getcwd(), archive[2])
    return path


def list_dataset_files(dataset: Any) -> tuple[str, ...]:
    """Return the files, archives and URLs of a dataset, with its sidecars and the sources of nested VRTs.

    GDAL lists only a VRT's direct sources, and not their sidecars. Remote sources are listed but not opened.
    """
    names = dict.fromkeys(dataset.files)
    pending_names = list(names)[1:] if dataset.driver in VIRTUAL_DRIVERS else []
    while pending_names:
        name = pending_names.pop()
        if is_remote(name):
            continue
        with suppress(RasterioIOError), open_gdal_dataset(name) as source:  # A sidecar is not a dataset.
            new_names = [file for file in map(_normalize_name, source.files) if file not in names]
            names |= dict.fromkeys(new_names)
            pending_names += new_names if source.driver in VIRTUAL_DRIVERS else []
    return tuple(dict.fromkeys(name if is_remote(name) else get_storage_location(name) for name in names))


def list_path_files(path: str) -> tuple[str, ...]:
    """Return the files behind a path that another library has opened, which for a raster file was GDAL."""
    if is_remote(path) or os.path.isdir(path) or path.lower().endswith((".nc", ".nc4")):
        return (path,)
    with suppress(RasterioIOError), create_environment(), open_gdal_dataset(path) as dataset:
        return list_dataset_files(dataset)
    return (path,)


def _normalize_name(name: str) -> str:
    """Return one spelling of each local file, so that VRTs that refer to each other end the search."""
    return os.path.normpath(name) if os.path.exists(name) else name
