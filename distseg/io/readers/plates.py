"""The wells and fields of an OME-Zarr plate."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from distseg.core.errors import InputError
from distseg.core.paths import is_url, make_absolute_path, redact_url
from distseg.io.errors import UNREADABLE, translate_read_errors
from distseg.io.readers.drivers.zarr import ZarrDriver, open_zarr_path
lazy from distseg.io.zarr_access import get_ome_attributes

# A path in the metadata becomes part of an output's name, and must not lead out of the plate.
WELL_PATH = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FIELD_PATH = re.compile(r"\w[\w.-]*")


class PlateField(NamedTuple):
    source: str  # The path or URL of the image.
    plate: str  # The file name of the plate.
    well: str  # The names of its row and its column, as in B3.
    field: str | None  # The image's name in the well, or None if the well cannot be read.


def list_plate_fields(source: str) -> list[PlateField]:
    """Return the fields of a plate or of one well, in the order of their metadata. Any other source has none."""
    if not ZarrDriver().can_open(source):
        return []
    try:
        attributes = _read_attributes(source)
    except InputError:
        return []  # Opening the source as an image reports the error.
    *parents, name = re.split(r"[/\\]", redact_url(make_absolute_path(source)).rstrip("/"))
    if "well" in attributes:
        return _list_well_fields(source, parents[-2], parents[-1] + name)
    if "plate" not in attributes:
        return []
    well_paths = _list_member_paths(source, attributes["plate"], "wells", WELL_PATH)
    return [
        field
        for path in well_paths
        for field in _list_well_fields(_join_path(source, path), name, path.replace("/", ""))
    ]


def _list_well_fields(source: str, plate: str, well: str) -> list[PlateField]:
    """An unreadable well is returned as one field, so that it fails without stopping the other wells."""
    with suppress(InputError):
        paths = _list_member_paths(source, _read_attributes(source).get("well"), "images", FIELD_PATH)
        return [PlateField(_join_path(source, path), plate, well, path) for path in paths]
    return [PlateField(source, plate, well, None)]


def _read_attributes(source: str) -> dict[str, Any]:
    with translate_read_errors(source, UNREADABLE):
        return dict(get_ome_attributes(open_zarr_path(source)))


def _list_member_paths(source: str, metadata: Any, key: str, pattern: re.Pattern[str]) -> list[str]:
    with suppress(LookupError, TypeError):
        paths = [member["path"] for member in metadata[key]]
        if all(map(pattern.fullmatch, paths)):
            return paths
    raise InputError(f"{redact_url(source)} does not list its {key} as OME-NGFF defines; correct its metadata.")


def _join_path(source: str, member_path: str) -> str:
    path, separator, query = source.partition("?") if is_url(source) else (source, "", "")
    return f"{path.rstrip('/')}/{member_path}{separator}{query}"
