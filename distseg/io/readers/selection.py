"""Selects a source's bands, and brings them to one grid."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from distseg.core.bands import match_common_names, normalize_band_name
from distseg.core.errors import InputError, format_option
from distseg.core.options import InputOptions
from distseg.core.paths import get_file_name
from distseg.core.raster import Band, Raster
from distseg.io.readers.base import DeferredLayer, Layer, SourceDataset
from distseg.io.readers.derived_bands import BandResolver, derive_bands, list_source_bands
from distseg.io.readers.pictures import expand_palette
from distseg.io.readers.stacking import stack_bands

# A selector receives the source's name, all its bands, and its default bands. It may also return derived bands.
type BandSelector = Callable[[str, Sequence[Band], Sequence[Band]], Sequence[Band]]
type LayerPreparer = Callable[[Layer | DeferredLayer], Layer]


class _Entry(NamedTuple):
    layer: Layer | DeferredLayer
    band: Band
    is_default: bool


class BandSelection:
    """The bands that the options, a selector or the source's defaults choose."""

    def __init__(
        self, dataset: SourceDataset, options: InputOptions, prepare_layer: LayerPreparer, selector: BandSelector | None
    ) -> None:
        self._dataset = dataset
        self._prepare_layer = prepare_layer
        layers = list(map(prepare_layer, dataset.layers))
        if len(layers) == 1:  # One file among a scene's bands holds intensities, whatever palette displays them.
            layers = [expand_palette(layers[0])]
        self._has_several_layers = len(layers) != 1
        # The bands of one file keep their numbers in it. A quality or thermal layer has no number, only a name.
        numbered = [
            _Entry(layer, band, band.index not in layer.auxiliary_band_indices and band.colour != "alpha")
            for layer in layers
            for band in layer.raster.bands
        ] + [_Entry(layer, layer.band, layer.is_default) for layer in dataset.deferred_layers]
        default_layers = {id(entry.layer) for entry in numbered if entry.is_default}
        unnumbered = [entry for entry in numbered if default_layers and id(entry.layer) not in default_layers]
        numbered = [entry for entry in numbered if not default_layers or id(entry.layer) in default_layers]
        self._entries = numbered + unnumbered
        bands = [replace(entry.band, number=number) for number, entry in enumerate(self._entries, 1)]
        self._default_bands = [band for band in bands if self._entries[band.number - 1].is_default] or bands
        self._resolver = BandResolver(dataset.name, bands, len(numbered), options)
        self._bands: Sequence[Band]
        if selector and options.bands is None:
            self._bands = selector(dataset.name, bands, self._default_bands)
        else:
            self._bands = self._resolver.select_bands(options.bands, self._default_bands)

    def stack_source_bands(self) -> Raster:
        """Return the source's bands that are selected, or from which a selected band is derived."""
        dataset = self._dataset
        selection = list(map(self._open_band, list_source_bands(self._bands, self._resolver)))
        for raster, band in selection:
            validate_band(raster.name, band)
        raster = stack_bands(dataset.name, selection, use_finest_grid=bool(dataset.product))
        notes = (self._format_band_origins(selection),) if self._has_several_layers else ()
        rasters = [layer.raster for layer in dataset.layers] or [raster for raster, _ in selection]
        return replace(
            raster,
            name=dataset.name if dataset.product else raster.name,
            source_band_count=len(self._default_bands),
            files=(*(file for source in rasters for file in source.files), *dataset.files),
            notes=(*notes, *dataset.notes, *raster.notes),
            product=dataset.product,
        )

    def derive_bands(self, raster: Raster) -> Raster:
        """Return the selected bands, given the raster of `stack_source_bands` with its invalid pixels defined."""
        return derive_bands(raster, self._bands, self._resolver, len(self._entries))

    def _open_band(self, band: Band) -> tuple[Raster, Band]:
        layer = self._entries[band.number - 1].layer
        if isinstance(layer, Layer):
            return layer.raster, band
        raster = self._prepare_layer(layer).raster
        return raster, replace(raster.bands[0], number=band.number)

    def _format_band_origins(self, selection: Sequence[tuple[Raster, Band]]) -> str:
        """Return the note that says which files or variables became the bands."""
        dataset = self._dataset
        if dataset.product:
            names = ", ".join(band.full_name for _, band in selection)
            return f"{dataset.name}: {dataset.product.description}; the bands are {names}."
        origins = (
            get_file_name(raster.name) if os.path.isfile(raster.name) else band.display_name
            for raster, band in selection
        )
        return f"{dataset.name}: the bands are {', '.join(dict.fromkeys(origins))}."


def match_template_bands(
    template: Raster, source_name: str, bands: Sequence[Band], default_bands: Sequence[Band]
) -> Sequence[Band]:
    """Select the bands of `template` from those of another scene of its mosaic."""
    plain_bands = [band for band in template.bands if not band.expression]
    matches = match_common_names(source_name, plain_bands, bands, template.name)
    if matches is None and all(band.name for band in (*plain_bands, *default_bands)):
        band_by_key = {normalize_band_name(band.display_name): band for band in bands}
        if missing := [band for band in plain_bands if normalize_band_name(band.display_name) not in band_by_key]:
            raise InputError(
                f"{source_name} lacks the band {missing[0].display_name} of {template.name}; select the bands that "
                f"all the scenes have, by name or by number, with {format_option('bands')}."
            )
        matches = [band_by_key[normalize_band_name(band.display_name)] for band in plain_bands]
    # Without the option `bands`, derived bands follow the others.
    return [*(default_bands if matches is None else matches), *(band for band in template.bands if band.expression)]


def validate_band(source_name: str, band: Band) -> None:
    if band.dtype.kind == "c":
        raise InputError(f"{source_name} holds complex samples, which have no order; segment their amplitude.")
    if band.dtype.kind not in "biuf":
        raise InputError(f"{source_name} holds {band.dtype} values; distseg takes integers and floats.")
    if not (band.scale and math.isfinite(band.scale + band.offset)):
        raise InputError(
            f"{source_name} gives {band.display_name} the scale {band.scale} and the offset {band.offset}; "
            "both must be finite and the scale non-zero, so correct its metadata."
        )
