"""The pixels on a coarse regular grid, from which a report draws its pictures."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.chunk import Chunk
from distseg.core.raster import Raster
from distseg.core.windows import Shape, ceil_divide, get_relative_window, intersect_windows
from distseg.models.fitted_model import FittedModel
from distseg.models.prediction import RasterFeatureExtractor
from distseg.postprocessing.mean_image import select_display_bands

MAX_FEATURE_BYTES = 48e6
MAX_PREVIEW_SIDE = 2000
MAX_PLANE_COUNT = 36
STACK_POINT_FACTOR = 4  # The planes of a stack together have at most this many times the points of a single plane.


class PreviewSample(NamedTuple):
    """The valid pixels of a preview."""

    flat_indices: NDArray[np.intp]  # (point,): in the preview's C order.
    display_values: NDArray[Any]  # (point, 3)
    labels: NDArray[Any]  # (point,)
    features: NDArray[Any]  # (point, feature)


@dataclass(frozen=True, eq=False)
class Preview:
    """Every `stride`-th row and column of some planes of a raster."""

    shape: Shape
    stride: int
    plane_indices: list[list[int]]  # For each axis before y, the raster's indices of the planes.
    display_band_indices: list[int]
    extractor: RasterFeatureExtractor
    sample: PreviewSample


@dataclass(frozen=True, eq=False)
class PreviewAccumulator:
    extractor: RasterFeatureExtractor
    display_band_indices: list[int]
    stride: int
    plane_indices: list[list[int]]

    @classmethod
    def from_model(cls, model: FittedModel, raster: Raster, max_point_count: int) -> Self:
        extractor = RasterFeatureExtractor.from_model(model, raster)
        example = extractor.transform_points(np.zeros((1, len(raster.bands)), raster.dtype))
        point_bytes = len(model.features) * (8 if model.feature_pipeline.is_derived else example.itemsize)
        plane_indices = _select_planes(raster.shape[:-2])
        plane_count = math.prod(map(len, plane_indices))
        point_count = min(max_point_count * min(plane_count, STACK_POINT_FACTOR), int(MAX_FEATURE_BYTES / point_bytes))
        plane_shape = raster.shape[-2:]
        stride = max(math.sqrt(plane_count * math.prod(plane_shape) / point_count), max(plane_shape) / MAX_PREVIEW_SIDE)
        return cls(extractor, select_display_bands(raster), math.ceil(stride), plane_indices)

    @property
    def shape(self) -> Shape:
        return *map(len, self.plane_indices), *(ceil_divide(size, self.stride) for size in self.extractor.shape[-2:])

    def compute_state(self, chunk: Chunk, labels: NDArray[Any]) -> list[PreviewSample]:
        samples = []
        for plane in np.ndindex(self.shape[:-2]):
            starts = (indices[index] for indices, index in zip(self.plane_indices, plane, strict=True))
            window = (*(slice(start, start + 1) for start in starts), *chunk.window[-2:])
            if intersect_windows(window, chunk.window) == window:
                plane_labels = labels[get_relative_window(window, chunk.window)]
                samples += self._sample_plane(plane, chunk.select_window(window), plane_labels)
        return samples

    def _sample_plane(self, plane: tuple[int, ...], chunk: Chunk, labels: NDArray[Any]) -> list[PreviewSample]:
        index: tuple[Any, ...] = (
            *[0] * len(plane),
            *(slice(-span.start % self.stride, None, self.stride) for span in chunk.window[-2:]),
        )
        values = chunk.values[index]
        valid = np.ones(values.shape[:-1], bool) if chunk.valid is None else chunk.valid[index]
        if not valid.any():
            return []
        points = values[valid]
        if self.extractor.pipeline.is_pointwise:
            features = self.extractor.transform_points(points)
        else:
            is_on_grid = np.zeros(chunk.shape, bool)
            is_on_grid[index] = True
            features = self.extractor.transform_chunk(chunk.select_pixels(is_on_grid), np.asarray)
        coordinates = [
            indices + ceil_divide(span.start, self.stride)
            for indices, span in zip(valid.nonzero(), chunk.window[-2:], strict=True)
        ]
        flat_indices = np.ravel_multi_index((*plane, *coordinates), self.shape)
        return [PreviewSample(flat_indices, points[:, self.display_band_indices], labels[index][valid], features)]

    def merge_states(self, left: list[PreviewSample], right: list[PreviewSample]) -> list[PreviewSample]:
        return left + right

    def finalize_state(self, state: list[PreviewSample]) -> Preview | None:
        """Return the preview, or None if none of its pixels is valid."""
        if not state:
            return None
        unordered = PreviewSample(*map(np.concatenate, zip(*state, strict=True)))
        order = unordered.flat_indices.argsort()
        sample = PreviewSample(*(array[order] for array in unordered))
        return Preview(self.shape, self.stride, self.plane_indices, self.display_band_indices, self.extractor, sample)


def _select_planes(stack_shape: Shape) -> list[list[int]]:
    """Return evenly spaced indices along each axis, with at most `MAX_PLANE_COUNT` combinations."""
    counts = [min(size, MAX_PLANE_COUNT) for size in stack_shape]
    while math.prod(counts) > MAX_PLANE_COUNT:
        counts[counts.index(max(counts))] -= 1
    axes = zip(stack_shape, counts, strict=True)
    return [np.linspace(0, size - 1, count).round().astype(int).tolist() for size, count in axes]
