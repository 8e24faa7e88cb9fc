"""The meaning of the values of Sentinel-2's and Landsat's quality layers."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distseg.core.options import InputOptions
from distseg.core.raster import Band
from distseg.io.readers.base import QualityLayer, ValuePredicate
from distseg.io.readers.products.layers import ProductBand, defer_layer

SCL_DEFECT_CLASSES = (0, 1)  # No data; saturated or defective.
SCL_CLOUD_CLASSES = (3, 8, 9, 10)  # Cloud shadow; cloud of medium and of high probability; thin cirrus.
QA_PIXEL_FILL_BITS = 0b1
QA_PIXEL_CLOUD_BITS = 0b11110  # Dilated cloud, cirrus, cloud and cloud shadow.
# The bit of QA_RADSAT that flags the saturation of each band. Band 9 is that of Landsat 8 and 9.
SATURATION_BITS = {**{number: number - 1 for number in range(1, 8)}, 9: 8}


def find_quality_layers(source_name: str, bands: Sequence[ProductBand]) -> tuple[QualityLayer, ...]:
    """Return the quality layers among `bands`. They are read at full resolution, since overviews blend their codes."""
    rules: dict[str, tuple[Any, ValuePredicate | None]] = {
        "SCL": (lambda _: partial(_match_classes, SCL_DEFECT_CLASSES), partial(_match_classes, SCL_CLOUD_CLASSES)),
        "QA_PIXEL": (lambda _: partial(_match_bits, QA_PIXEL_FILL_BITS), partial(_match_bits, QA_PIXEL_CLOUD_BITS)),
        "QA_RADSAT": (_create_saturation_predicate, None),
    }
    return tuple(
        QualityLayer(defer_layer(source_name, band, InputOptions()), *rules[band.name])
        for band in bands
        if band.name in rules and band.is_present
    )


def check_cloud_layer(source_name: str, bands: Sequence[ProductBand], options: InputOptions) -> tuple[str, ...]:
    """Return a note if clouds are to be masked, and the product has no layer for that."""
    layers = [band for band in bands if band.name in ("SCL", "QA_PIXEL")]
    if options.clouds == "keep" or any(band.is_present for band in layers):
        return ()
    cause = f"the file of {layers[0].name} is missing" if layers else "it has no SCL or QA_PIXEL layer"
    return (f"{source_name}: clouds are not excluded, because {cause}.",)


def _create_saturation_predicate(bands: Sequence[Band]) -> ValuePredicate:
    numbers = {int(match[1]) for band in bands if (match := re.fullmatch(r"B(\d+)", band.name or ""))}
    return partial(_match_bits, sum(1 << SATURATION_BITS[number] for number in numbers & SATURATION_BITS.keys()))


def _match_classes(classes: Sequence[int], values: NDArray[Any]) -> NDArray[np.bool_]:
    # These few comparisons are several times as fast as `np.isin`.
    is_match = np.zeros(values.shape[:-1], bool)
    for value in classes:
        is_match |= values[..., 0] == value
    return is_match


def _match_bits(bits: int, values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(values[..., 0].astype(np.uint16, copy=False) & bits != 0)
