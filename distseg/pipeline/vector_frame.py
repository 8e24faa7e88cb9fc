"""The relation of a run's raster to vector data: the coordinates of its polygons, and its zones."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from distseg.core.errors import InputError
from distseg.core.georeference import Transform
from distseg.core.options import Options
from distseg.core.raster import Raster
from distseg.core.windows import Shape
from distseg.io.readers.source import open_source
lazy from distseg.io.vectors import read_features, require_vector_extra
lazy from distseg.postprocessing.zones import Zones


@dataclass(frozen=True, eq=False)
class VectorFrame:
    image: Any
    raster: Raster
    options: Options

    @cached_property
    def full_shape(self) -> Shape:
        """The shape of the image's pyramid level 0, to whose pixels QuPath's coordinates refer."""
        if not self.options.input.level or self.raster.georeference.transform:
            return self.raster.shape
        return open_source(self.image, replace(self.options.input, level=0, mask=None, mask_values=None)).shape

    @property
    def transform(self) -> Transform:
        """The mapping from the raster's pixel edges to map coordinates, or else to the pixels of level 0."""
        height, width = self.raster.shape[-2:]
        full_height, full_width = self.full_shape[-2:]
        return self.raster.georeference.transform or (full_width / width, 0, 0, 0, full_height / height, 0)

    @cached_property
    def zones(self) -> Zones | None:
        options = self.options.zones
        if options.zones is None:
            return None
        return Zones.from_features(read_features(options.zones, self.raster, self.full_shape), options.zone_field)


def validate_polygon_source(raster: Raster) -> None:
    """Raise `InputError` if the labels of `raster` cannot become polygons."""
    require_vector_extra("Creating polygons")
    if raster.georeference.is_georeferenced and not raster.georeference.transform:
        raise InputError(f"{raster.name} has no affine transform, which polygons need; warp it to a map grid first.")
