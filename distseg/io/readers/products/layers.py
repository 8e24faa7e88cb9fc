"""The layers of a product. Its metadata describes the bands, so a file is opened only if its band is selected."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distseg.core.errors import InputError, format_option
from distseg.core.options import InputOptions
from distseg.core.paths import redact_url
from distseg.core.raster import RGB, Band
from distseg.io.readers.base import DeferredLayer, Layer
from distseg.io.readers.drivers.gdal import GdalDriver

# These bands show the atmosphere, measure heat, or repeat the others at a finer resolution.
NON_SURFACE_COMMON_NAMES = {"nir09", "cirrus", "pan", "lwir", "lwir11", "lwir12"}


@dataclass(frozen=True)
class ProductBand:
    """A band as a product's metadata declares it. Where a field is None, the file's own value counts."""

    name: str
    path: str
    common_name: str | None = None
    scale: float | None = None
    offset: float | None = None
    invalid_values: tuple[float, ...] = ()  # The nodata value, and then any value that marks saturation.
    is_default: bool = False
    is_present: bool = True
    index: int = 0  # The band's index in its file.


def defer_layer(source_name: str, band: ProductBand, options: InputOptions) -> DeferredLayer:
    colour = band.common_name if band.common_name in RGB else None
    description = Band(band.index, np.dtype(np.uint16), band.name, colour, common_name=band.common_name)
    return DeferredLayer(description, band.is_default, partial(_open_layer, source_name, band, description, options))


def _open_layer(source_name: str, band: ProductBand, description: Band, options: InputOptions) -> Layer:
    if not band.is_present:
        raise InputError(
            f"{source_name} lacks the file of its band {description.full_name}, {redact_url(band.path)}; download it "
            f"again, or select other bands with {format_option('bands')}."
        )
    raster = GdalDriver().open_dataset(band.path, InputOptions(level=options.level)).layers[0].raster
    if band.index >= len(raster.bands):
        raise InputError(f"{raster.name} has {len(raster.bands)} bands, fewer than {source_name} declares for it.")
    stored = raster.bands[band.index]
    opened = replace(
        description,
        dtype=stored.dtype,
        scale=stored.scale if band.scale is None else band.scale,
        offset=stored.offset if band.offset is None else band.offset,
        nodata=band.invalid_values[0] if band.invalid_values else stored.nodata,
        # Unlike `nodata`, these are invalid in any one band even if three 8-bit bands are selected.
        missing_values=band.invalid_values,
    )
    return Layer(replace(raster, bands=(opened,)))
