"""Finds a model's bands in another scene."""

from collections.abc import Sequence
from dataclasses import replace

from distseg.core.bands import get_distinctive_names, list_undated_bands, match_common_names, normalize_band_name
from distseg.core.errors import InputError, format_option
from distseg.core.raster import RGB, Band, Raster
from distseg.models.fitted_model import FittedModel

MAX_LISTED_NAME_COUNT = 30


def match_bands(
    model: FittedModel | Raster, source_name: str, bands: Sequence[Band], default_bands: Sequence[Band]
) -> Sequence[Band]:
    """Select the model's bands from `bands`. Its derived bands are computed again by their expressions."""
    if isinstance(model, FittedModel) and model.stored_options.get("time") == "features":
        model = replace(model, bands=list_undated_bands(model.bands))  # The bands are selected for each date.
    plain_bands = tuple(band for band in model.bands if not band.expression)
    if len(plain_bands) == len(model.bands):
        return _match_plain_bands(model, source_name, bands, default_bands)
    matches = list(
        plain_bands and _match_plain_bands(replace(model, bands=plain_bands), source_name, bands, default_bands)
    )
    for index, band in enumerate(model.bands):
        if band.expression:
            matches.insert(index, band)
    return matches


def _match_plain_bands(
    model: FittedModel | Raster, source_name: str, bands: Sequence[Band], default_bands: Sequence[Band]
) -> Sequence[Band]:
    """Match by common name, by name, by colour, by number, or else take the `default_bands`."""
    if matches := match_common_names(source_name, model.bands, bands, "the model"):
        return matches
    named_bands = [band for band in bands if band.name]
    model_names = [band.name for band in model.bands if band.name]
    missing_names: list[str] = []
    # The second spelling drops the words that all of a scene's names share, such as its date.
    for spell_names in (list, get_distinctive_names):
        scene_keys = map(normalize_band_name, spell_names([band.display_name for band in named_bands]))
        band_by_key = dict(zip(scene_keys, named_bands, strict=True))
        model_keys = list(map(normalize_band_name, spell_names(model_names)))
        if len(set(model_keys)) == len(model.bands):
            if band_by_key.keys() >= set(model_keys):
                return [band_by_key[key] for key in model_keys]
            pairs = zip(model_names, model_keys, strict=True)
            missing_names = missing_names or [name for name, key in pairs if key not in band_by_key]
    band_by_colour = {band.colour: band for band in default_bands}
    if model.rgb_indices and band_by_colour.keys() >= set(RGB):
        return [band_by_colour[colour] for _, colour in sorted(zip(model.rgb_indices, RGB, strict=True))]
    if missing_names and all(band.name for band in default_bands):
        raise InputError(
            f"{source_name} lacks the model's {format_band_names(missing_names)}, and has "
            f"{format_band_names([band.display_name for band in default_bands])}; if those are the same bands under "
            f"other names, list them with {format_option('bands')} in the order {format_band_names(model_names)}."
        )
    has_same_count = model.source_band_count in (len(default_bands), len(bands))
    if has_same_count and all(band.number <= len(bands) for band in model.bands):
        return [bands[band.number - 1] for band in model.bands]
    return default_bands


def validate_band_count(model: FittedModel, raster: Raster) -> None:
    if len(raster.bands) != len(model.bands):
        names = format_band_names([band.display_name for band in model.bands])
        remedy = f"select the matching ones with {format_option('bands')}"
        if model.stored_options.get("time") == "features":
            remedy = f"give {len(model.bands) // len(list_undated_bands(model.bands))} dates, as in the fit"
        raise InputError(
            f"{raster.name} has {len(raster.bands)} bands, but the model was fitted on {len(model.bands)} "
            f"({names}); {remedy}."
        )


def format_band_names(names: Sequence[str]) -> str:
    return ", ".join([*names[:MAX_LISTED_NAME_COUNT], *["..."] * (len(names) > MAX_LISTED_NAME_COUNT)])
