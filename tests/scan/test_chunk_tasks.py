"""Passes over rasters with more than two axes."""

import numpy as np
import pytest
from scipy.ndimage import maximum_filter

from distseg.core.raster import Band, Raster, RasterReader, ReaderCapabilities
from distseg.core.windows import ChunkGrid, get_relative_window
from distseg.scan.chunk_tasks import map_chunks_lazily
from distseg.scan.graphs import build_from_tasks
from distseg.scan.point_sources import sample_chunk

VOLUME = np.random.default_rng(0).integers(1000, size=(5, 9, 11, 1), dtype=np.uint16)
HALO = (1, 2, 0)


class VolumeReader(RasterReader):
    def __init__(self, is_streaming):
        self.capabilities = ReaderCapabilities((1, 1, 1), is_streaming=is_streaming)

    def read_window(self, window, band_indices):
        return VOLUME[window], None

    def build_blocks(self, grid, band_indices):
        return build_from_tasks(grid, lambda window: lambda: self.read_window(window, band_indices))


def map_volume(function, dtype, chunk_shape, is_streaming=True):
    raster = Raster("volume", VOLUME.shape[:3], (Band(0, VOLUME.dtype),), VolumeReader(is_streaming))
    return map_chunks_lazily(raster, HALO, ChunkGrid(raster.shape, chunk_shape), function, dtype).compute()


@pytest.mark.parametrize("is_streaming", [True, False])
def test_map_chunks_lazily_provides_halo_along_every_axis(is_streaming):
    def compute_maximum(chunk):
        padded = chunk.expand_by_halo(HALO)
        return maximum_filter(padded.values[..., 0], (3, 5, 1))[get_relative_window(chunk.window, padded.window)]

    actual = map_volume(compute_maximum, VOLUME.dtype, (2, 4, 5), is_streaming)
    np.testing.assert_array_equal(actual, maximum_filter(VOLUME[..., 0], (3, 5, 1)))


def test_sample_chunk_is_independent_of_chunking():
    def compute_mask(chunk):
        return sample_chunk(VOLUME.shape[:3], 0.3, 7, chunk).valid

    expected = map_volume(compute_mask, bool, VOLUME.shape[:3])
    assert expected.mean() == pytest.approx(0.3, abs=0.06)
    np.testing.assert_array_equal(map_volume(compute_mask, bool, (2, 4, 5)), expected)
