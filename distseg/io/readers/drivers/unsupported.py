"""Refuses, by name, the formats that distseg cannot read. GDAL would open the preview of some of them."""

import os
from typing import NoReturn

from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.core.paths import get_file_name, is_url, redact_url

TO_OME = "convert it to OME-Zarr or OME-TIFF, for example with bioformats2raw"
TO_BAND_FILES = "pass the directory of its band files"
FORMATS_BY_SUFFIX = {
    ".vms": ("a Hamamatsu VMS slide", TO_OME),
    ".vmu": ("a Hamamatsu VMU slide", TO_OME),
    ".vsi": ("an Olympus VSI slide", TO_OME),
    ".isyntax": ("a Philips iSyntax slide", "convert it to OME-Zarr with isyntax2raw"),
    ".oib": ("an Olympus OIB file", TO_OME),
    ".oir": ("an Olympus OIR file", TO_OME),
    ".safe": ("a SAFE product without MTD_MSIL1C.xml or MTD_MSIL2A.xml", TO_BAND_FILES),
}


class UnsupportedFormatDriver:
    def can_open(self, source: object) -> bool:
        return isinstance(source, str) and (is_url(source) or os.path.exists(source)) and bool(_identify_format(source))

    def open_dataset(self, source: str, options: InputOptions) -> NoReturn:
        raise create_format_error(source, *_identify_format(source))


def create_format_error(path: str, description: str, remedy: str) -> InputError:
    return InputError(f"{redact_url(path)} is {description}, which distseg does not read; {remedy}.")


def _identify_format(path: str) -> tuple[str, ...]:
    """Return the description and the remedy of the file's format, or nothing if it is not a known unsupported one."""
    name = get_file_name(path).lower()
    return next((entry for suffix, entry in FORMATS_BY_SUFFIX.items() if name.endswith(suffix)), ())
