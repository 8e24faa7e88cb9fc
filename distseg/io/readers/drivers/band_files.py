"""Scenes with one file for each band, which are listed or found in a directory."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from distseg.core.bands import derive_band_names, split_words
from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.core.paths import get_natural_sort_key, redact_url
from distseg.core.raster import RGB, SOFTWARE
from distseg.io.readers.axes import format_stack_remedy
from distseg.io.readers.base import Layer, SourceDataset
from distseg.io.readers.drivers.unsupported import UnsupportedFormatDriver
from distseg.io.readers.pictures import expand_palette
from distseg.io.readers.stacking import format_scenes_remedy
from distseg.io.readers.variables import mark_auxiliary_layers

SUFFIXES = {".tif", ".tiff", ".gtiff", ".jp2", ".png", ".jpg", ".jpeg", ".img", ".vrt", ".nc", ".bil", ".bsq", ".svs"}
SLICE_PREFIXES = {"slice", "z", "t", "frame", "section", "plane", "time"}
BAND_PREFIXES = {"b", "band", "c", "ch", "channel", "w", "wavelength"}
MIN_UNNAMED_SLICE_COUNT = 24

type FileOpener = Callable[[str, InputOptions], SourceDataset]


@dataclass(frozen=True)
class FileListDriver:
    """Opens files as bands in the listed order, or in natural order if the list is alphabetical, as a glob's is."""

    open_file: FileOpener

    def can_open(self, source: object) -> bool:
        return isinstance(source, list) and bool(source) and all(isinstance(item, str) for item in source)

    def open_dataset(self, source: list[str], options: InputOptions) -> SourceDataset:
        paths = order_listed_paths(source)
        datasets = {path: self.open_file(path, options) for path in paths}
        if products := [dataset.name for dataset in datasets.values() if dataset.product]:
            raise InputError(f"{products[0]} is a whole product, not one band of a scene; {format_scenes_remedy()}.")
        datasets = _remove_duplicates(datasets)
        if len(datasets) > 1 and all(_is_picture(dataset.layers[0]) for dataset in datasets.values()):
            raise InputError(
                f"{redact_url(paths[0])} and the rest are separate pictures, not bands; {format_scenes_remedy()}."
            )
        return _join_datasets(f"the stack of {redact_url(source[0])} and {len(source) - 1} more", datasets)


@dataclass(frozen=True)
class DirectoryDriver:
    """Opens a directory's single-band rasters in natural order, without the outputs of distseg."""

    open_file: FileOpener

    def can_open(self, source: object) -> bool:
        return isinstance(source, str) and os.path.isdir(source)

    def open_dataset(self, source: str, options: InputOptions) -> SourceDataset:
        entries = [path for path in list_directory(source) if path.is_file()]
        paths = [os.fspath(path) for path in entries if path.suffix.lower() in SUFFIXES]
        datasets = {}
        errors = []
        for path in paths:
            try:
                datasets[path] = self.open_file(path, options)
            except InputError as error:
                errors.append(error)  # The error matters only if this is a directory of bands.
        datasets = _remove_duplicates(datasets)
        datasets = {path: dataset for path, dataset in datasets.items() if dataset.layers[0].software != SOFTWARE}
        band_datasets = {path: dataset for path, dataset in datasets.items() if _is_single_band(dataset)}
        if len(datasets) > 1 and 2 * len(band_datasets) <= len(datasets):
            raise InputError(f"{source} holds separate pictures, not one file for each band; {format_scenes_remedy()}.")
        if errors:
            raise errors[0]
        if not datasets:
            for path in filter(UnsupportedFormatDriver().can_open, map(os.fspath, entries)):
                self.open_file(path, options)  # This raises the error that names the format.
            raise InputError(f"{source} holds no raster; name the files, or the directory that they are in.")
        if _are_slices(band_datasets):
            raise InputError(
                f"{source} holds {len(band_datasets)} numbered files that look like the slices of a volume or a time "
                f"series; {format_stack_remedy()}, or list the files to use them as bands. "
                "`distseg batch` segments each file separately."
            )
        dataset = _join_datasets(source, band_datasets or datasets)
        return replace(dataset, layers=mark_auxiliary_layers(dataset.layers))


def order_listed_paths(paths: list[str]) -> list[str]:
    """Return `paths` in natural order if they are in alphabetical order, as a glob's are, or else unchanged."""
    is_alphabetical = paths in (sorted(paths), sorted(paths, key=lambda path: "".join(split_words(path.casefold()))))
    return sorted(paths, key=get_natural_sort_key) if is_alphabetical else paths


def list_directory(directory: str) -> list[Path]:
    """Return the entries that are not hidden, in natural order."""
    entries = (path for path in Path(directory).iterdir() if not path.name.startswith("."))
    return sorted(entries, key=lambda path: get_natural_sort_key(path.stem))


def _are_slices(datasets: dict[str, SourceDataset]) -> bool:
    """Return whether the files differ only in a number that follows a word such as "slice", or are very many."""
    stems = [re.split(r"(\d+)", Path(path).stem.casefold()) for path in datasets]
    if len(stems) < 2 or len({tuple(parts[::2]) for parts in stems}) > 1:
        return False
    varying = [index for index in range(1, len(stems[0]), 2) if len({parts[index] for parts in stems}) > 1]
    prefixes = {word for index in varying for word in split_words(stems[0][index - 1])[-1:]}
    if prefixes & SLICE_PREFIXES:
        return True
    is_georeferenced = any(dataset.layers[0].raster.georeference.is_georeferenced for dataset in datasets.values())
    return len(stems) >= MIN_UNNAMED_SLICE_COUNT and not (is_georeferenced or prefixes & BAND_PREFIXES)


def _is_single_band(dataset: SourceDataset) -> bool:
    return len(dataset.layers) == len(dataset.layers[0].raster.bands) == 1 and not _is_picture(dataset.layers[0])


def _is_picture(layer: Layer) -> bool:
    layer = layer if layer.raster.georeference.is_georeferenced else expand_palette(layer)
    return set(RGB) <= {band.colour for band in layer.raster.bands}


def _remove_duplicates(datasets: dict[str, SourceDataset]) -> dict[str, SourceDataset]:
    """Keep one path of each multi-file image, such as an OME-TIFF, since each of its files opens all of it."""
    first_paths: dict[object, str] = {}
    for path, dataset in datasets.items():
        files = frozenset(map(os.path.realpath, dataset.layers[0].raster.files))
        first_paths.setdefault(files if os.path.isfile(path) else path, path)
    return {path: datasets[path] for path in first_paths.values()}


def _join_datasets(name: str, datasets: dict[str, SourceDataset]) -> SourceDataset:
    layers: list[Layer] = []
    for band_name, dataset in zip(derive_band_names(list(datasets)), datasets.values(), strict=True):
        if _is_single_band(dataset) and len(datasets) > 1:
            [layer] = dataset.layers
            layers.append(layer.replace_raster(bands=(replace(layer.raster.bands[0], name=band_name, colour=None),)))
        else:
            layers += dataset.layers
    return SourceDataset(
        name,
        tuple(layers),
        masks=tuple(mask for dataset in datasets.values() for mask in dataset.masks),
        files=tuple(file for dataset in datasets.values() for file in dataset.files),
        notes=tuple(note for dataset in datasets.values() for note in dataset.notes),
    )
