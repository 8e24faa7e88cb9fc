import gc
import os
import pickle
from dataclasses import replace

import numpy as np
import psutil
import pytest
from helpers import UTM, make_multispectral_image, write_image

import distseg
from distseg.core.options import InputOptions
from distseg.core.raster import ReaderAdapter
from distseg.core.windows import ChunkGrid
from distseg.io.readers.block_cache import cache_decoded_blocks
from distseg.io.readers.masks import BlockMask, apply_mask
from distseg.io.readers.source import open_source

IMAGE = make_multispectral_image(150)


class CountingReader(ReaderAdapter):
    pixel_count = 0

    def read_window(self, window, band_indices):
        values, mask = self.inner.read_window(window, band_indices)
        self.pixel_count += values[..., 0].size
        return values, mask


@pytest.fixture
def jpeg2000_path():
    options = {"reversible": "yes", "quality": 100, "blockxsize": 64, "blockysize": 64}
    return write_image("a.jp2", IMAGE, "JP2OpenJPEG", **options, **UTM)


def test_cache_decodes_each_block_once_and_leaves_no_file(jpeg2000_path):
    raster = apply_mask(open_source(jpeg2000_path, InputOptions()), BlockMask(np.tri(3, dtype=bool), (50, 50)))
    counter = CountingReader(raster.reader)
    os.mkdir("cache")
    reader = cache_decoded_blocks(replace(raster, reader=counter), "cache").reader
    for window in [*ChunkGrid(raster.shape, (40, 150)), *ChunkGrid(raster.shape, (64, 23))]:
        values, mask = reader.read_window(window, (4, 1))
        np.testing.assert_array_equal(values, IMAGE[window][..., [4, 1]])
        np.testing.assert_array_equal(mask, np.kron(np.tri(3), np.ones((50, 50)))[window])
    assert counter.pixel_count == raster.pixel_count
    assert os.listdir("cache") == []
    assert isinstance(pickle.loads(pickle.dumps(reader)), CountingReader)
    gc.collect()
    descriptor_count = psutil.Process().num_fds()
    del reader
    assert psutil.Process().num_fds() == descriptor_count - 1


def test_segment_does_not_decode_jpeg2000_again_for_labels(jpeg2000_path):
    result = distseg.segment(jpeg2000_path, k=3)
    os.truncate(jpeg2000_path, 0)
    np.testing.assert_array_equal(result.labels, distseg.segment(IMAGE, k=3).labels)
