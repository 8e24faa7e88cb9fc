"""The preview of an image and of its labels, as data URLs."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from distseg.core.colours import parse_hex_colour
from distseg.models.prediction import create_predictor
from distseg.postprocessing.mean_image import stretch_contrast
from distseg.postprocessing.preview import Preview
from distseg.report.data import ReportData

STRETCH_PERCENTILES = (1, 99)  # An image that is not a photograph is stretched between these.
STRETCH_SAMPLE_SIZE = 2**16
GAMMA = 0.75  # Most land cover is dark.


@dataclass(frozen=True, eq=False)
class PreviewRenderer:
    """`decimation` keeps every n-th row and column of the preview."""

    data: ReportData
    preview: Preview

    @cached_property
    def area_multiples(self) -> NDArray[np.float64]:
        """The area of each point of the preview, in units of `PixelAreas.area_quantum`."""
        coordinates = (np.arange(0, size, self.preview.stride) for size in self.data.raster.shape[-2:])
        plane = self.data.pixel_areas.compute_multiples(*coordinates)
        return plane.reshape(-1)[self.preview.sample.flat_indices % plane.size]

    @property
    def plane_labels(self) -> dict[str, list[str]]:
        """For each of the axes t and z, the name of each of its indices in the preview."""
        raster = self.data.raster
        names = {"t": [label.removeprefix("t") for label in raster.time_labels]}
        return {
            axis: [names[axis][index] if axis in names else str(index) for index in indices]
            for axis, indices in zip(raster.stack_axes, self.preview.plane_indices, strict=True)
        }

    @property
    def initial_coordinates(self) -> dict[str, int]:
        """The preview's indices of the plane that is shown first: the middle slice of the first date."""
        return {axis: len(labels) // 2 if axis == "z" else 0 for axis, labels in self.plane_labels.items()}

    @property
    def initial_plane_index(self) -> int:
        return self.initial_coordinates.get("z", 0)

    @property
    def is_stretched(self) -> bool:
        raster = self.data.raster
        return not (raster.dtype == np.uint8 and (raster.rgb_indices or len(raster.bands) == 1))

    @property
    def channel_names(self) -> list[str]:
        """The names of the bands that are displayed as red, green and blue."""
        return [self.data.raster.bands[index].display_name for index in self.preview.display_band_indices]

    def compute_labels(self, k: int) -> NDArray[Any]:
        """Return the label of each point, before any label filter."""
        if k == self.data.k and not self.data.applied_filters:
            return self.preview.sample.labels
        return create_predictor(self.data.model, k, self.preview.extractor).label_features(self.preview.sample.features)

    def expand_to_image(self, point_values: NDArray[Any], decimation: int) -> NDArray[Any]:
        """Return a (plane, y, x) array of the points' values, in which invalid pixels are 0."""
        image = np.zeros(self.preview.shape, point_values.dtype)
        image.reshape(-1)[self.preview.sample.flat_indices] = point_values
        return np.ascontiguousarray(image.reshape(-1, *image.shape[-2:])[:, ::decimation, ::decimation])

    def render_images(self, decimation: int) -> list[str]:
        values = self.preview.sample.display_values
        if self.is_stretched:
            values = values * np.sign(self.data.raster.scale[self.preview.display_band_indices])
            limits = np.percentile(values[:: 1 + len(values) // STRETCH_SAMPLE_SIZE], STRETCH_PERCENTILES, axis=0)
            values = 255 * (stretch_contrast(values, *limits) / 255) ** GAMMA
        rgba = np.column_stack([values, np.full(len(values), 255)]).astype(np.uint8)
        return self._encode_data_urls(rgba.view(np.uint32)[:, 0], decimation, level=85, lossless=False, method=2)

    def render_written_labels(self, decimation: int) -> list[str]:
        class_colours = ((*parse_hex_colour(colour), 255) for colour in self.data.table.colours)
        palette = np.array([(0, 0, 0, 0), *class_colours], np.uint8).view(np.uint32)[:, 0]
        return self._encode_data_urls(
            palette[self.preview.sample.labels], decimation, level=10, lossless=True, method=0
        )

    def _encode_data_urls(self, packed_rgba: NDArray[np.uint32], decimation: int, **quality: Any) -> list[str]:
        """Return a WebP image of the points' colours for each plane. Invalid pixels are transparent."""
        planes = self.expand_to_image(packed_rgba, decimation)
        images = (imagecodecs.webp_encode(rgba, **quality) for rgba in planes.view(np.uint8).reshape(*planes.shape, 4))
        return [f"data:image/webp;base64,{base64.b64encode(image).decode()}" for image in images]
