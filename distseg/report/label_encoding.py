"""Encodes the label images of all Ks together, for `labels.js`.

Pixels that share their class at every K form a cell. One image of cell indices and a lookup table for each K
take a fraction of the space of an image for each K.
"""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_KEY_COUNT = 2**63


def encode_label_images(images: Sequence[NDArray[Any]]) -> dict[str, Any]:
    """Return a JSON object in which ``tables[i][cells]`` is ``images[i]``, a (..., y, x) array of labels."""
    height, width = images[0].shape[-2:]
    keys = np.zeros(images[0].size, np.int64)
    key_count = 1
    for image in images:
        radix = int(image.max()) + 1
        if key_count * radix >= MAX_KEY_COUNT:
            keys = np.unique_inverse(keys).inverse_indices
            key_count = len(keys)
        keys = keys * radix + image.ravel()
        key_count *= radix
    _, first_indices, cells = np.unique(keys, return_index=True, return_inverse=True)
    tables = [_encode_array(image.ravel()[first_indices]) for image in images]
    return {"width": width, "height": height, "cells": _encode_array(cells), "tables": tables}


def _encode_array(values: NDArray[Any]) -> dict[str, Any]:
    dtype = np.min_scalar_type(int(values.max())).newbyteorder("<")
    compressed = zlib.compress(values.astype(dtype).tobytes(), level=3)
    return {"itemSize": dtype.itemsize, "base64": base64.b64encode(compressed).decode()}
