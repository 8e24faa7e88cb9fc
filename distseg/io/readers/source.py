"""Opens any source as one `Raster`, with its bands selected and its invalid pixels defined."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from distseg.core.errors import InputError, format_option
from distseg.core.options import InputOptions
from distseg.core.paths import PathLike, list_source_paths, redact_url
from distseg.core.raster import SOFTWARE, Raster
from distseg.core.sizes import parse_lengths
from distseg.core.windows import Shape
from distseg.io.readers.axes import normalize_axis_name
from distseg.io.readers.base import DeferredLayer, Layer, SourceDataset
from distseg.io.readers.block_cache import cache_decoded_blocks
from distseg.io.readers.masks import apply_mask, create_user_mask
from distseg.io.readers.nodata import detect_undeclared_fill, override_nodata
from distseg.io.readers.pictures import apply_alpha
from distseg.io.readers.registry import open_dataset
from distseg.io.readers.selection import BandSelection, BandSelector, match_template_bands, validate_band
from distseg.io.readers.stacking import stack_bands
from distseg.runtime.planning import LARGE_BLOCK_BYTES
lazy from distseg.io.readers.areas import apply_vector_mask, crop_to_area
lazy from distseg.io.readers.clouds import CloudLayer, QualityMask, format_cloud_notes
lazy from distseg.io.readers.mosaic import MAX_OPEN_SCENE_COUNT, join_scenes
lazy from distseg.io.readers.planes import convert_bands_to_planes, list_planes, select_plane, stack_scenes
lazy from distseg.io.readers.time_reduction import reduce_time
lazy from distseg.io.vectors import is_vector_source

__all__ = ["MAX_BAND_COUNT", "MAX_PIXEL_COUNT", "BandSelector", "open_source", "restore_time_axis"]

MAX_SIDE = 2**24
MAX_PIXEL_COUNT = 2**40
MAX_BAND_COUNT = 4096

type MemoryValidator = Callable[[Raster], object]


def open_source(
    source: Any,
    options: InputOptions,
    validate_memory: MemoryValidator = lambda _: None,
    select_default_bands: BandSelector | None = None,
    cache_directory: PathLike | None = None,
) -> Raster:
    """Open `source` with the first driver that accepts it, and apply `options`.

    Opening decodes a few storage blocks, so `validate_memory` may first refuse a raster whose blocks are large.
    `select_default_bands` chooses the bands unless `options` do. With a `cache_directory`, a slow codec's blocks are
    decoded only once.
    """
    if isinstance(source, Raster):
        return source
    # The axis that the option `stack` adds exists only once the source is open.
    selection = {normalize_axis_name(axis): index for axis, index in options.axis_indices.items()}
    plane_index = selection.pop(options.stack, None) if options.stack else None
    scene_options = options if plane_index is None else replace(options, select=selection)
    opener = _SceneOpener(scene_options, validate_memory, cache_directory)
    if options.stack and options.mosaic:
        raise InputError(
            f"{format_option('stack', options.stack)} and {format_option('mosaic', True)} each say what the inputs "
            "are; give only one."
        )
    if options.stack and (planes := list_planes(source)):
        raster, cloud_layers = opener.open_stack(planes, select_default_bands, len(list_source_paths(source)) == 1)
        source = planes[0]
    elif options.mosaic or options.crs or options.resolution:
        sources = source if options.mosaic and isinstance(source, list | tuple) and source else [source]
        raster, cloud_layers = opener.open_mosaic(sources, select_default_bands)
    else:
        raster, cloud_layers = opener.open_scene(source, select_default_bands)
    if options.pixel_size:
        raster = _apply_pixel_size(raster, options)
    if options.mask is None and options.mask_values is not None:
        raise InputError(f"{format_option('mask_values', options.mask_values)} needs {format_option('mask')}.")
    if options.mask is not None and is_vector_source(options.mask):
        raster = apply_vector_mask(raster, options, _find_full_shape(source, raster, scene_options))
    elif options.mask is not None:
        raster = apply_mask(raster, create_user_mask(opener.open_mask(raster), raster, options.mask_value_ranges))
    if options.is_cropped:
        raster = crop_to_area(raster, options, _find_full_shape(source, raster, scene_options))
    if options.stack and plane_index is not None:
        raster = select_plane(raster, options.stack, plane_index)
    notes = format_cloud_notes(cloud_layers, raster) if cloud_layers else ()
    if options.time and options.time != "keep":
        raster = reduce_time(raster, options.time)
        _validate_size(raster, f"Select fewer dates or bands, or set {format_option('time', 'median')}.")
        if cache_directory is not None and raster.reader.capabilities.is_streaming:
            raster = cache_decoded_blocks(raster, cache_directory)
    return replace(raster, files=_resolve_files(raster.files), notes=raster.notes + notes)


@dataclass(frozen=True)
class _SceneOpener:
    options: InputOptions
    validate_memory: MemoryValidator
    cache_directory: PathLike | None

    def open_scene(self, source: Any, selector: BandSelector | None) -> tuple[Raster, list[CloudLayer]]:
        """Return one scene with its own masks, and the layer by which its clouds are masked."""
        return self._assemble_scene(open_dataset(source, self.options), selector)

    def open_stack(
        self, sources: Sequence[Any], selector: BandSelector | None, is_directory: bool
    ) -> tuple[Raster, list[CloudLayer]]:
        """Return the scenes as slices or dates. Of many scenes, none keeps a file open or has a cache of its own."""
        options = replace(self.options, stack=None)
        is_large = len(sources) > MAX_OPEN_SCENE_COUNT
        # A median has a cache of its own, so it reads each date only once.
        cache_directory = None if is_large or options.time == "median" else self.cache_directory
        opener = replace(self, options=options, cache_directory=cache_directory)
        scenes: list[Raster] = []
        cloud_layers: list[CloudLayer] = []
        for source in sources:
            dataset = open_dataset(source, options)
            if dataset.layers and dataset.layers[0].software == SOFTWARE and is_directory:
                continue
            scene, layers = opener._assemble_scene(dataset, selector, is_probed=not scenes)
            if is_large and scene.reader.capabilities.is_streaming:
                scene, layers = copy.deepcopy((scene, layers))
            scenes.append(scene)
            cloud_layers += layers
            if scene.source_band_count > 1:  # A single band may be named after its plane.
                selector = selector or partial(match_template_bands, scene)
        if not scenes:
            raise InputError(f"{redact_url(sources[0])} and the rest are outputs of distseg; list them to stack them.")
        raster = stack_scenes(scenes, self.options)
        _validate_size(raster, "Stack fewer planes.")
        if self.cache_directory is not None and is_large and options.time != "median":
            raster = cache_decoded_blocks(raster, self.cache_directory)
        return raster, cloud_layers

    def _assemble_scene(
        self, dataset: SourceDataset, selector: BandSelector | None, is_probed: bool = True
    ) -> tuple[Raster, list[CloudLayer]]:
        """Unless `is_probed`, pixels are read only if the scene's valid pixels depend on them."""
        options = self.options
        has_stack_axis = any(options.stack in layer.raster.stack_axes for layer in dataset.layers)
        if options.stack and not has_stack_axis:
            dataset = convert_bands_to_planes(dataset, options.stack)
        elif not options.bands:
            dataset = restore_time_axis(dataset)
        selection = BandSelection(dataset, options, self._prepare_layer, selector)
        raster = selection.stack_source_bands()
        for create_mask in dataset.masks:
            raster = apply_mask(raster, create_mask(raster))
        raster, cloud_layers = self._apply_quality_layers(dataset, raster)
        if is_probed and raster.reader.capabilities.is_streaming and not (options.is_cropped or options.mosaic):
            # A header that contradicts the data fails here, before any work.
            raster.reader.read_window((slice(0, 1),) * len(raster.shape), raster.band_indices)
        if options.nodata is None:
            raster = detect_undeclared_fill(raster, dataset.fill_needs_border, seeks_sentinels=is_probed)
        else:
            raster = override_nodata(raster, options.nodata)
        return selection.derive_bands(raster), cloud_layers

    def open_mosaic(self, sources: Sequence[Any], selector: BandSelector | None) -> tuple[Raster, list[CloudLayer]]:
        """Of many scenes, none keeps a file open or has a cache of its own."""
        is_large = len(sources) > MAX_OPEN_SCENE_COUNT
        opener = replace(self, cache_directory=None) if is_large else self
        scenes: list[Raster] = []
        cloud_layers: list[CloudLayer] = []
        for source in sources:
            scene, layers = opener.open_scene(source, selector)
            if is_large and scene.reader.capabilities.is_streaming:
                scene, layers = copy.deepcopy((scene, layers))
            scenes.append(scene)
            cloud_layers += layers
            selector = selector or partial(match_template_bands, scene)
        raster, is_warped = join_scenes(scenes, self.options)
        _validate_size(raster, f"Increase {format_option('resolution')}, or join fewer scenes.")
        if self.cache_directory is not None and (is_large or is_warped) and raster.reader.capabilities.is_streaming:
            raster = cache_decoded_blocks(raster, self.cache_directory)
        return raster, cloud_layers

    def open_mask(self, target: Raster) -> Raster:
        """Open the raster of the option `mask` with its stored values, since a palette defines only their display."""
        # An unnamed axis of the mask is the target's innermost one.
        options = InputOptions(band_files=True, stack=next(reversed(target.stack_axes), None))
        if self.options.stack and list_planes(self.options.mask):
            return open_source(self.options.mask, InputOptions(stack=self.options.stack))
        dataset = open_dataset(self.options.mask, options)
        mask_axes = {axis for layer in dataset.layers for axis in layer.raster.stack_axes}
        indices = self.options.axis_indices.items()
        if selection := {axis: index for axis, index in indices if normalize_axis_name(axis) in mask_axes}:
            dataset = open_dataset(self.options.mask, replace(options, select=selection))
        elif options.stack and _has_band_for_each_plane(dataset, target):
            dataset = convert_bands_to_planes(dataset, options.stack)
        dataset = restore_time_axis(dataset)
        if dataset.product:
            raise InputError(f"the mask {dataset.name} is a whole product; give the file of one of its layers.")
        rasters = [self._prepare_layer(layer).raster for layer in dataset.layers]
        mask = stack_bands(
            dataset.name, [(raster, band) for raster in rasters for band in raster.bands if band.colour != "alpha"]
        )
        for band in mask.bands:
            validate_band(mask.name, band)
        for create_mask in dataset.masks:
            mask = apply_mask(mask, create_mask(mask))
        files = (file for layer in dataset.layers for file in layer.raster.files)
        return replace(mask, files=(*files, *dataset.files, *mask.files))

    def _prepare_layer(self, layer: Layer | DeferredLayer) -> Layer:
        layer = layer.open_layer() if isinstance(layer, DeferredLayer) else layer
        _validate_size(layer.raster, "Check its header.")
        if layer.raster.reader.capabilities.storage_block_bytes > LARGE_BLOCK_BYTES:
            self.validate_memory(layer.raster)
        if self.cache_directory is not None:
            layer = replace(layer, raster=cache_decoded_blocks(layer.raster, self.cache_directory))
        return apply_alpha(layer)

    def _apply_quality_layers(self, dataset: SourceDataset, raster: Raster) -> tuple[Raster, list[CloudLayer]]:
        cloud_layers = []
        for layer in dataset.quality_layers:
            quality = self._prepare_layer(layer.source).raster
            predicates = [layer.create_defect_predicate(raster.bands)]
            if layer.is_cloud and self.options.clouds != "keep":
                cloud_layers.append(CloudLayer(quality, predicates[0], layer.is_cloud))
                predicates.append(layer.is_cloud)
            raster = apply_mask(raster, QualityMask(quality, raster, predicates))
        return raster, cloud_layers


def restore_time_axis(dataset: SourceDataset) -> SourceDataset:
    """Return a GeoTIFF that distseg wrote with a band for each date as a time series, and any other unchanged."""
    has_dates = len(dataset.layers) == 1 and dataset.layers[0].has_dates_as_bands
    return convert_bands_to_planes(dataset, "t") if has_dates else dataset


def _has_band_for_each_plane(dataset: SourceDataset, target: Raster) -> bool:
    """Return whether `dataset` is one plane with as many bands, other than colours, as `target` has planes."""
    rasters = [layer.raster for layer in dataset.layers]
    if len(rasters) != 1 or rasters[0].stack_axes or rasters[0].colour_band_indices:
        return False
    return (len(rasters[0].bands),) == target.shape[:-2]


def _apply_pixel_size(raster: Raster, options: InputOptions) -> Raster:
    """Return `raster` with the option `pixel_size` as its calibration. One length applies to all the axes."""
    option = format_option("pixel_size", options.pixel_size)
    if raster.georeference.is_georeferenced:
        raise InputError(f"{option} cannot apply to {raster.name}, whose georeferencing gives its pixel size; omit it.")
    lengths = parse_lengths(options.pixel_size)
    *depths, height, width = lengths * 3 if len(lengths) == 1 else lengths
    z_microns = depths[0] if depths and "z" in raster.stack_axes else raster.georeference.z_microns
    georeference = replace(
        raster.georeference, microns=(height, width), translation=None, z_microns=z_microns, z_translation=None
    )
    old = raster.georeference
    if old.microns and not np.allclose([*old.microns, old.z_microns or 0], [height, width, z_microns or 0], rtol=1e-6):
        georeference = replace(georeference, world_matrix=None)  # It holds the voxel size that is replaced.
    # An array's own coordinates would contradict the new size, unless they cannot be replaced under their names.
    coordinates = None if raster.dims == (*raster.stack_axes, "y", "x") else raster.coords
    return replace(raster, georeference=georeference, coords=coordinates)


def _find_full_shape(source: Any, raster: Raster, options: InputOptions) -> Shape:
    """Return the shape of the image to which pixel coordinates refer: level 0 of an image without a transform."""
    if not options.level or raster.georeference.transform:
        return raster.shape
    return open_dataset(source, replace(options, level=0)).layers[0].raster.shape


def _resolve_files(files: Iterable[str]) -> tuple[str, ...]:
    """Return each local file once as an absolute path, and again as its target if it lies behind a symbolic link."""
    resolved: list[str] = []
    for file in files:
        resolved += [os.path.abspath(file), os.path.realpath(file)] if os.path.lexists(file) else [file]
    return tuple(dict.fromkeys(resolved))


def _validate_size(raster: Raster, remedy: str) -> None:
    if max(raster.shape) > MAX_SIDE or raster.pixel_count > MAX_PIXEL_COUNT or len(raster.bands) > MAX_BAND_COUNT:
        size = " x ".join(f"{side:,}" for side in reversed(raster.shape))
        raise InputError(
            f"{raster.name} declares {size} pixels in {len(raster.bands):,} bands; the limits are {MAX_SIDE:,} a side, "
            f"{MAX_PIXEL_COUNT:,} pixels and {MAX_BAND_COUNT:,} bands. {remedy}"
        )
