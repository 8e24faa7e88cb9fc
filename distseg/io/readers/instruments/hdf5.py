"""HDF5 files. Those that hold only planes are passed to GDAL, which would take the slices of a volume for bands."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyfive

from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.core.windows import Window
from distseg.io.errors import UNREADABLE, translate_read_errors
from distseg.io.readers.axes import normalize_axis_name, select_image, validate_level
from distseg.io.readers.base import Layer, ProcessLocal, SourceDataset
from distseg.io.readers.drivers.gdal import GdalDriver
from distseg.io.readers.instruments.base import (
    FrameArray,
    InstrumentDriver,
    create_calibration,
    create_layer,
    format_shape,
)
from distseg.io.readers.instruments.hdf5_file import Hdf5File, get_chunk_shape, get_text, validate_file_size

VOXEL_SIZE = "element_size_um"  # Fiji's and ilastik's attribute, along z, y and x.


class Hdf5Driver(InstrumentDriver):
    description = "an HDF5 volume"
    module_names = ("pyfive",)
    suffixes = (".h5", ".hdf5", ".nxs")

    def can_open(self, source: object) -> bool:
        return super().can_open(source) and os.path.isfile(str(source))

    def open_dataset(self, source: str, options: InputOptions) -> SourceDataset:
        validate_file_size(source)
        try:
            is_volume = _is_volume_file(source, options)
        except InputError:
            with suppress(InputError):  # GDAL reads some layouts that pyfive does not, but calls damage another format.
                return GdalDriver().open_dataset(source, options)
            raise
        return super().open_dataset(source, options) if is_volume else GdalDriver().open_dataset(source, options)

    def open_layer(self, source: str, options: InputOptions) -> Layer:
        validate_level(source, options.level, 1)
        file = ProcessLocal(partial(Hdf5File, os.path.abspath(source)))
        datasets = _list_images(file.get_value().root)
        descriptions = [f"{dataset.name}, {format_shape(_get_dims(dataset), dataset.shape)}" for dataset in datasets]
        index, options = select_image(source, descriptions, options)
        dataset = datasets[index]
        dims = _get_dims(dataset)
        if not any(dims) and dataset.ndim > 2 and options.band_axis is None:
            dims[0] = "page"  # Nothing says whether this axis holds bands, slices or dates.
        read_frame = partial(_read_dataset, file, dataset.name)
        array = FrameArray(dataset.shape, dataset.dtype.newbyteorder("="), get_chunk_shape(dataset), 0, read_frame)
        microns = dict(zip("xyz", np.ravel(dataset.attrs.get(VOXEL_SIZE, []))[::-1], strict=False))
        return create_layer(source, array, dims, options, create_calibration(microns))


def _is_volume_file(path: str, options: InputOptions) -> bool:
    """With `bands` or `band_axis`, several datasets are the bands of one image, as in a file that has only planes."""
    with translate_read_errors(path, UNREADABLE), pyfive.File(path) as root:
        datasets = [] if "HDFEOS" in root else _list_images(root)  # GDAL knows the georeferencing of HDF-EOS.
    is_selected = "p" in map(normalize_axis_name, options.axis_indices)
    are_bands = len(datasets) > 1 and not is_selected and (options.bands or options.band_axis is not None)
    return not are_bands and any(_count_axes(dataset) > 2 for dataset in datasets)


def _list_images(root: Any) -> list[Any]:
    datasets = {dataset.name: dataset for dataset in _iterate_datasets(root) if _count_axes(dataset) >= 2}
    return [dataset for _, dataset in sorted(datasets.items()) if dataset.dtype.kind in "biuf"]


def _iterate_datasets(group: Any) -> Iterator[Any]:
    """pyfive's own traversal fails at a dangling link, which is None."""
    for node in map(group.get_lazy_view, group):
        if isinstance(node, pyfive.Dataset):
            yield node
        elif isinstance(node, pyfive.Group) and node.parent is group:
            yield from _iterate_datasets(node)


def _count_axes(dataset: Any) -> int:
    return sum(size > 1 for size in dataset.shape or ())


def _get_dims(dataset: Any) -> list[str | None]:
    """Return the axis names that ilastik's `axistags`, HDF5's dimension labels or a voxel size give."""
    if tags := get_text(dataset, "axistags"):
        names = [axis["key"] for axis in json.loads(tags)["axes"]]
    else:
        labels = dataset.attrs.get("DIMENSION_LABELS", ())
        names = [label.decode() if isinstance(label, bytes) else label for label in labels]
    if len(names) == dataset.ndim:
        return [name.lower() or None for name in names]
    return [*"zyx"] if dataset.ndim == np.size(dataset.attrs.get(VOXEL_SIZE)) == 3 else [None] * dataset.ndim


def _read_dataset(file: ProcessLocal[Hdf5File], path: str, indices: tuple[int, ...], window: Window) -> NDArray[Any]:
    return file.get_value().read_window(path, window)
