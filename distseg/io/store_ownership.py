"""Recognises the Zarr stores that distseg wrote, which are the only directories that it replaces."""

import json
import re
from typing import Any

from distseg.core.raster import SOFTWARE
from distseg.io.shared_directory import SharedDirectory

_COORDINATES = "y|x|spatial_ref"
# The arrays of labels, of a converted image, and of an OME-Zarr pyramid.
_LAYOUTS = [
    re.compile(rf"\.z(group|attrs|metadata)|zarr\.json|labels\.vrt|({arrays})/(\.zarray|\.zattrs|zarr\.json|[\d./]+)")
    for arrays in (f"labels|{_COORDINATES}", f"image|valid|{_COORDINATES}", r"\d+")
]
_VIEWER_FILES = (".DS_Store", "Thumbs.db", ".aux.xml")  # File browsers and GDAL leave these in any directory.


def is_replaceable_store(store: SharedDirectory, is_unfinished: bool) -> bool:
    """Return whether `store` is empty, or has distseg's attributes and no file that distseg does not write.

    A store whose publication `is_unfinished` may lack its attributes.
    """
    names = [name for name in store.list_files() if not name.endswith(_VIEWER_FILES)]
    if not any(all(map(layout.fullmatch, names)) for layout in _LAYOUTS):
        return False
    metadata_name = next((name for name in ("zarr.json", ".zattrs") if name in names), None)
    if metadata_name is None:
        return is_unfinished or not names
    try:
        metadata = json.loads(store.read_files([metadata_name])[0])
        return _has_distseg_attributes(metadata["attributes"] if metadata_name == "zarr.json" else metadata)
    except ValueError, LookupError, TypeError, AttributeError:
        return False


def _has_distseg_attributes(attributes: dict[str, Any]) -> bool:
    if attributes.get("software") == SOFTWARE:
        return True
    # The OME-Zarr labels of release 0.2.0 do not name their software.
    [pyramid] = attributes["multiscales"]
    return (
        attributes.keys() == {"multiscales", "image-label"}
        and attributes["image-label"].keys() == {"version", "colors"}
        and pyramid.keys() == {"version", "name", "axes", "datasets", "type"}
        and (pyramid["version"], pyramid["name"], pyramid["type"]) == ("0.4", "labels", "nearest")
    )
