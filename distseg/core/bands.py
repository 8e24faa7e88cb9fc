"""Band names: deriving them from file names, normalising them, and selecting bands by them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from distseg.core.errors import InputError, format_option
from distseg.core.paths import get_file_name
from distseg.core.raster import Band

BAND_NAME = re.compile(r"b(?:and)?0*(\d+a?)", re.IGNORECASE)
# The flags, angles and previews that Landsat, Sentinel-2, HLS, MODIS and Planet deliver with the bands.
AUXILIARY_BAND_WORDS = set(
    """qa bqa qa10 qa20 qa60 qc quality flags scl cld snw cldprb snwprb msk mask fmask cfmask cloud cloudmask udm udm2
    aot wvp saa sza vaa vza atran cdist drad emis emsd trad urad opacity thumb thumbnail preview browse""".split()  # noqa: SIM905
)
# The common names of STAC's electro-optical extension, and other spellings that catalogues use.
COMMON_NAMES = set(
    """pan coastal blue green green05 yellow red rededge rededge071 rededge075 rededge078 nir nir08 nir09 cirrus swir16
    swir22 lwir lwir11 lwir12""".split()  # noqa: SIM905
)
COMMON_NAME_ALIASES = {
    "rededge1": "rededge071",
    "rededge2": "rededge075",
    "rededge3": "rededge078",
    "swir1": "swir16",
    "swir2": "swir22",
}
NEAR_INFRARED_NAMES = ("nir", "nir08")
MAX_LISTED_NAME_COUNT = 30


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)


def strip_common_words(names: Sequence[str]) -> list[list[str]]:
    """Return the words of each name, without the leading and trailing words that all names have in common."""
    word_lists = [split_words(name) for name in names]
    for end in (0, -1):
        while all(len(words) > 1 for words in word_lists) and len({words[end].casefold() for words in word_lists}) == 1:
            for words in word_lists:
                words.pop(end)
    return word_lists


def get_distinctive_names(names: Sequence[str]) -> list[str]:
    """Return `names` without their common leading and trailing words. A single name is unchanged."""
    return ["_".join(words) for words in strip_common_words(names)] if len(names) > 1 else list(names)


def derive_band_names(paths: Sequence[str]) -> list[str]:
    """Return a unique name for each band file: B04 for T18SVG_B04_10m.jp2, else the words that distinguish it."""
    stems = [PurePosixPath(get_file_name(path)).stem for path in paths]
    word_lists = strip_common_words(stems)
    band_names = [next(filter(BAND_NAME.fullmatch, reversed(words)), "_".join(words)) for words in word_lists]
    for names in (band_names, ["_".join(words) for words in word_lists]):
        if len(set(names)) == len(names) and all(name and not name.isdecimal() for name in names):
            return names
    return stems


def detect_auxiliary_bands(names: Sequence[str]) -> list[bool]:
    """Return whether each of a scene's files or variables is named as a quality, angle or preview layer."""
    return [not AUXILIARY_BAND_WORDS.isdisjoint(map(str.casefold, words)) for words in strip_common_words(names)]


def normalize_band_name(name: str) -> str:
    """Return a key that is equal for B04, b4 and band_4."""
    match = BAND_NAME.fullmatch(re.sub(r"[ _-]", "", name))
    return f"b{match[1].lower()}" if match else name.strip().casefold()


def split_band_list(requested_bands: str | int | Iterable[int | str]) -> list[str]:
    """Return the items of a `bands` option."""
    items = str(requested_bands).split(",") if isinstance(requested_bands, str) else requested_bands
    return [str(item).strip() for item in (items if isinstance(items, Iterable) else [items])]


def normalize_common_name(name: str) -> str | None:
    """Return the common name that `name` spells, or None if it is not one."""
    key = name.strip().casefold()
    return key if key in COMMON_NAMES else COMMON_NAME_ALIASES.get(key)


def select_bands(
    source_name: str,
    bands: Sequence[Band],
    requested_bands: str | int | Sequence[int | str],
    numbered_count: int,
    derived_bands: Mapping[str, Band],
) -> list[Band]:
    """Return the bands that a `bands` option selects. Only the first `numbered_count` of `bands` have numbers.

    The keys of `derived_bands` are lower-case names, which take precedence.
    """
    selected_bands = []
    for item in split_band_list(requested_bands):
        match = re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", item)
        if match and all(1 <= int(number) <= numbered_count for number in match.groups() if number):
            selected_bands += _select_range(bands, int(match[1]) - 1, int(match[2] or match[1]) - 1)
        elif band := derived_bands.get(item.casefold()) or find_named_band(source_name, bands, item):
            selected_bands.append(band)
        else:
            names = [band.full_name for band in bands if band.name or band.colour][:MAX_LISTED_NAME_COUNT]
            alternatives = f", or from {', '.join(names)}" if names else ""
            raise InputError(f"{source_name} has no band {item!r}; choose from 1 to {numbered_count}{alternatives}.")
    if not selected_bands or len({(band.number, band.name) for band in selected_bands}) < len(selected_bands):
        raise InputError(f"{format_option('bands', requested_bands)} must name at least one band, and none twice.")
    return selected_bands


def find_named_band(source_name: str, bands: Sequence[Band], name: str) -> Band | None:
    """Return the band that has `name` as its name, its common name or its colour."""
    key = normalize_band_name(name)
    matches = [band for band in bands if normalize_band_name(band.display_name) == key]
    matches = matches or _find_by_common_name(bands, normalize_common_name(name))
    matches = matches or [band for band in bands if band.colour == key]
    if not matches and (match := re.fullmatch(r"s[rt]_(b\d+)", key)):  # Landsat's files have names such as SR_B4.
        return find_named_band(source_name, bands, match[1])
    if len(matches) > 1:
        raise InputError(f"{source_name} has several bands named {name!r}; select by number, from 1 to {len(bands)}.")
    return matches[0] if matches else None


def match_common_names(
    source_name: str, reference_bands: Sequence[Band], bands: Sequence[Band], reference_name: str
) -> list[Band] | None:
    """Return the bands of the same spectral ranges as `reference_bands`, or None if one side does not name its ranges.

    Names such as B4 would mislead here, since sensors number their bands differently.
    """
    has_product = any(band.common_name for band in (*reference_bands, *bands))
    if not (has_product and any(map(_get_common_name, reference_bands)) and any(map(_get_common_name, bands))):
        return None
    matches: list[Band] = []
    missing_names = []
    for reference in reference_bands:
        if common_name := _get_common_name(reference):
            candidates = _find_by_common_name(bands, common_name)
        else:
            candidates = [band for band in bands if band.name == reference.name and not band.common_name]
        if len(candidates) == 1 and candidates[0] not in matches:
            matches += candidates
        else:
            missing_names.append(reference.full_name)
    if missing_names:
        raise InputError(
            f"{source_name} lacks the bands {', '.join(missing_names)} of {reference_name}; use only the bands that "
            f"both have, as in {format_option('bands', 'blue,green,red,nir')}."
        )
    return matches


def name_dated_band(band: Band, time_label: str) -> Band:
    """Return the feature that holds `band` at one date, such as 2023-05-01_B04. The label has no underscore."""
    return replace(band, name=f"{time_label}_{band.display_name}", colour=None)


def list_undated_bands(dated_bands: Sequence[Band]) -> tuple[Band, ...]:
    """Return the bands of one date, given the features of `name_dated_band` for all dates."""
    parts = [band.display_name.partition("_") for band in dated_bands]
    return tuple(
        replace(band, name=None if name == f"band_{band.number}" else name)
        for band, (time_label, _, name) in zip(dated_bands, parts, strict=True)
        if time_label == parts[0][0]
    )


def _get_common_name(band: Band) -> str | None:
    return band.common_name or normalize_common_name(band.name or "")


def _find_by_common_name(bands: Sequence[Band], common_name: str | None) -> list[Band]:
    """Most sensors have only one of the wide and the narrow near-infrared band, which then stands for both."""
    matches = [band for band in bands if common_name and _get_common_name(band) == common_name]
    if matches or common_name not in NEAR_INFRARED_NAMES:
        return matches
    return [band for band in bands if _get_common_name(band) in NEAR_INFRARED_NAMES]


def _select_range(bands: Sequence[Band], first_index: int, last_index: int) -> list[Band]:
    step = 1 if first_index <= last_index else -1
    return [bands[index] for index in range(first_index, last_index + step, step)]
