"""Short hashes by which options, arrays and models are compared between runs."""

import dataclasses
import hashlib
import json
import os
from typing import Any

import numpy as np

from distseg.core.option_fields import OptionGroup


def compute_fingerprint(*values: Any) -> str:
    """Hash JSON's types, paths, arrays and dataclasses.

    An option that has its default value is omitted, so a release that adds an option changes no fingerprint.
    """
    return hashlib.sha256(json.dumps(values, default=_convert_to_json).encode()).hexdigest()[:32]


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, OptionGroup):
        return sorted(value.get_non_default_values().items())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(type(value), "__geo_interface__"):  # The `repr` of a geometry is abbreviated.
        return [value.__geo_interface__, str(getattr(value, "crs", None))]
    if hasattr(value, "__array__"):
        array = np.ascontiguousarray(value)
        return [array.dtype.str, array.shape, hashlib.sha256(array.data).hexdigest()]
    return repr(value)
