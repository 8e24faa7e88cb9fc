"""What every `RasterWriter` guarantees."""

import os
from dataclasses import replace
from pathlib import Path

import dask.array as da
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from helpers import read_labels, read_pixels, write_image

import distseg
from distseg.core.legend import ClassLegend
from distseg.core.options import ExecutionOptions, InputOptions
from distseg.io.atomic import write_atomically
from distseg.io.readers.source import open_source
from distseg.io.writers.registry import RASTER_WRITERS
from distseg.scan.context import open_context
from distseg.scan.lazy_raster import LazyRaster, PassCheckpoint

LABELS = np.random.default_rng(0).integers(0, 9, (130, 100), np.uint8).repeat(9, 0).repeat(12, 1)
CHUNK_COUNT = 25  # With a side of 256.

pytestmark = pytest.mark.parametrize("writer", RASTER_WRITERS, ids=lambda writer: writer.suffixes[0])


class HistogramAccumulator:
    def compute_state(self, chunk, labels):
        return np.bincount(labels.reshape(-1), minlength=9)

    def merge_states(self, left, right):
        return left + right


def write_labels(writer, stem, max_chunk_count=CHUNK_COUNT, key="key", labels=LABELS, **options):
    """Return the number of chunks that were computed. The run is interrupted after `max_chunk_count` of them."""
    windows = []

    def compute_chunk(chunk):
        if len(windows) >= max_chunk_count:
            raise KeyboardInterrupt
        windows.append(chunk.window)
        return chunk.values[..., 0]

    if labels.ndim == 2:
        write_image("source.tif", labels, tiled=True)
    else:
        tifffile.imwrite("source.tif", labels, ome=True, photometric="minisblack", metadata={"axes": "TZYX"})
    source = open_source("source.tif", InputOptions(nodata="none"))
    raster = LazyRaster(source, compute_chunk, LABELS.dtype, ClassLegend(tuple((index, 0, 0) for index in range(8))))
    raster = replace(raster, accumulators=(HistogramAccumulator(),), checkpoint=PassCheckpoint(key, print))
    with (
        open_context(ExecutionOptions(**{"chunks": 256, "workers": 1, **options})) as context,
        write_atomically([Path(stem + writer.suffixes[0])], overwrite=False) as [output],
    ):
        [histogram] = writer.write_raster(raster, output, context)
    np.testing.assert_array_equal(histogram, np.bincount(labels.reshape(-1)))
    return len(windows)


def read_output(path):
    if path.endswith(".nii"):
        return np.asarray(nibabel.load(path, mmap=False).dataobj).T.squeeze()
    if path.endswith(".ome.tif"):
        return tifffile.imread(path)
    if not path.endswith(".zarr"):
        return read_labels(path)
    return zarr.open_group(path, mode="r")["0" if path.endswith(".ome.zarr") else "labels"][:]


def read_files(stem, writer):
    root = Path(stem + writer.suffixes[0])
    return {path.relative_to(root): path.read_bytes() for path in [root, *root.rglob("*")] if path.is_file()}


def test_write_raster_computes_each_chunk_once_and_leaves_only_the_output(writer):
    assert write_labels(writer, "labels") == CHUNK_COUNT
    path = "labels" + writer.suffixes[0]
    assert set(os.listdir()) - {f"{path}.aux.xml"} == {"source.tif", path}
    np.testing.assert_array_equal(read_output(path), LABELS)


def test_write_raster_resumes_with_identical_bytes_and_states(writer):
    with pytest.raises(KeyboardInterrupt):
        write_labels(writer, "resumed", max_chunk_count=20)
    assert not list(Path().glob("resumed*"))
    assert write_labels(writer, "resumed", workers=2) == 5
    write_labels(writer, "expected")
    assert read_files("resumed", writer) == read_files("expected", writer)
    assert not list(Path().glob(".*"))


def test_write_raster_resumes_a_stack(writer):
    if not writer.stack_axes:
        pytest.skip("The format holds one plane.")
    stack = LABELS[:, :300].reshape(2, 5, -1, 300)
    stack = stack if "z" in writer.stack_axes else stack.reshape(10, 1, -1, 300)
    chunk_count = write_labels(writer, "expected", labels=stack)
    with pytest.raises(KeyboardInterrupt):
        write_labels(writer, "resumed", max_chunk_count=chunk_count - 1, labels=stack)
    assert write_labels(writer, "resumed", labels=stack) == 1
    assert read_files("resumed", writer) == read_files("expected", writer)
    path = "resumed" + writer.suffixes[0]
    values = read_output(path) if "z" in writer.stack_axes else read_pixels(path)[0][..., 0]
    np.testing.assert_array_equal(values, stack.squeeze())


def test_write_raster_recomputes_damaged_segments(writer):
    with pytest.raises(KeyboardInterrupt):
        write_labels(writer, "labels", max_chunk_count=20)
    files = [path for path in Path().glob(".distseg*/**/*") if path.is_file()]
    damaged_path = min(path for path in files if path.suffix != ".segment")
    damaged_path.write_bytes(bytes(damaged_path.stat().st_size))
    min(path for path in files if path.suffix == ".segment").write_bytes(b"")
    assert write_labels(writer, "labels") in (6, 7)  # The two damaged files may belong to one segment.
    np.testing.assert_array_equal(read_output("labels" + writer.suffixes[0]), LABELS)


def test_write_raster_ignores_the_checkpoint_of_another_key(writer):
    with pytest.raises(KeyboardInterrupt):
        write_labels(writer, "labels", max_chunk_count=20)
    assert write_labels(writer, "labels", key="other") == CHUNK_COUNT


@pytest.mark.parametrize("chunk_side", [97, 700])
def test_write_raster_on_worker_processes_with_mismatched_chunks(writer, chunk_side, cluster):
    path = "labels" + writer.suffixes[0]
    distseg.write(da.from_array(LABELS, (333, 411)), path, chunks=chunk_side, scheduler=cluster.scheduler_address)
    np.testing.assert_array_equal(read_output(path), LABELS)
