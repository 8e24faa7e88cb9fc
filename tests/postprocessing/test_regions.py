"""Sieving and polygons agree with whole-image implementations for any tiling."""

import numpy as np
import pytest
import rasterio.features
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from distseg import InputError
from distseg.api.dataarrays import convert_array_to_labels
from distseg.core.options import ExecutionOptions
from distseg.core.windows import ChunkGrid
from distseg.kernels.regions import Runs
from distseg.postprocessing.pixel_area import PixelAreas
from distseg.postprocessing.polygons import Polygonizer
from distseg.postprocessing.run_store import RunStore
from distseg.postprocessing.sieve import Sieve
from distseg.scan.context import open_context


@st.composite
def draw_labels(draw, axis_counts=(2,)):
    """Draw noise, optionally smoothed, in which there are holes, diagonal contacts, ties and nodata."""
    axis_count = draw(st.sampled_from(axis_counts))
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = generator.integers(1, {2: 22, 3: 9, 4: 6}[axis_count], axis_count)
    labels = generator.integers(draw(st.integers(0, 1)), draw(st.integers(2, 6)), shape, np.uint8)
    return ndimage.median_filter(labels, draw(st.integers(1, 2)))


def sieve_whole_image(labels, min_pixel_count, axes):
    structure = ndimage.generate_binary_structure(labels.ndim, 1)
    for axis in set(range(labels.ndim)) - set(axes):
        structure.swapaxes(0, axis)[::2] = False
    while True:
        regions = np.zeros(labels.shape, int)
        for label in np.unique(labels[labels > 0]):
            components = ndimage.label(labels == label, structure)[0]
            regions += np.where(components, components + regions.max(), 0)
        masks = {region: regions == region for region in range(1, regions.max() + 1)}
        ranks = {region: (mask.sum(), -mask.argmax()) for region, mask in masks.items()}
        choices = {}
        for region, mask in masks.items():
            neighbours = set(regions[ndimage.binary_dilation(mask, structure)]) - {0, region}
            if neighbours and mask.sum() < min_pixel_count:
                choices[region] = max(neighbours, key=ranks.get)
        if not choices:
            return labels
        merged = labels.copy()
        for region in choices:
            path = [region]
            while path[-1] in choices and choices[path[-1]] not in path:
                path.append(choices[path[-1]])
            target = max(path[-2:], key=ranks.get) if path[-1] in choices else path[-1]
            merged[masks[region]] = labels[masks[target]][0]
        labels = merged


@pytest.fixture(scope="module")
def context():
    with open_context(ExecutionOptions(workers=1)) as opened:
        yield opened


@settings(max_examples=50)
@given(draw_labels((2, 3, 4)), st.integers(2, 20), st.data())
def test_sieve_equals_whole_image_for_any_tiling(labels, min_pixel_count, data):
    """The first of more than two axes may be time."""
    axes = tuple(range(data.draw(st.integers(0, min(1, labels.ndim - 2))), labels.ndim))
    grid = ChunkGrid(labels.shape, tuple(data.draw(st.integers(1 + size // 6, size)) for size in labels.shape))
    sieve = Sieve(labels.shape, axes, min_pixel_count)
    tiles = [Runs.from_labels(labels[window]) for window in grid]
    while updates := sieve.decide_open_regions(grid, list(map(sieve.summarize_tile, grid, tiles, strict=True))):
        for update in updates:
            tiles[update.tile_index] = sieve.merge_regions(grid[update.tile_index], tiles[update.tile_index], update)
    expected = sieve_whole_image(labels, min_pixel_count, axes)
    for window, tile in zip(grid, tiles, strict=True):
        inner = tuple(slice(size // 3, size) for size in tile.shape)
        np.testing.assert_array_equal(tile.labels.repeat(tile.lengths), expected[window].ravel())
        np.testing.assert_array_equal(tile.decode_window(inner, np.uint8), expected[window][inner])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([1, 1, 1, 2, 3, 3, 3], [1, 1, 1, 1, 3, 3, 3]),  # Of equal neighbours, the first wins.
        ([3, 3, 3, 2, 1, 1, 1], [3, 3, 3, 3, 1, 1, 1]),
        ([1, 1, 1, 2, 3, 3, 3, 3], [1, 1, 1, 3, 3, 3, 3, 3]),
        ([1, 0, 0, 0, 2, 3, 3, 0], [1, 0, 0, 0, 3, 3, 3, 0]),  # Nodata is no neighbour.
    ],
)
def test_sieve_labels_follows_tie_and_nodata_rules(context, row, expected):
    labels = convert_array_to_labels(np.array([row], np.uint8))
    store = RunStore.create_empty(labels, context, max_tile_side=2)
    Sieve(labels.shape, (0, 1), 3).sieve_labels(labels, store, context)
    assert store.read_window((slice(0, 1), slice(0, len(row)))).tolist() == [expected]
    directory = store.directory
    del store
    assert not directory.exists()


@settings(max_examples=30)
@given(draw_labels(), st.integers(1, 150), st.sampled_from([1, -1]))
def test_trace_polygons_equals_gdal_for_any_strip_height(context, labels, strip_pixel_count, y_step):
    transform = (2, 0, 5, 0, y_step, 7)
    polygonizer = Polygonizer.from_labels(convert_array_to_labels(labels), context, strip_pixel_count=strip_pixel_count)
    traced = []
    for batch in polygonizer.trace_polygons(transform, PixelAreas("m2", 2.0)):
        polygons = batch.decode_geometries()
        assert shapely.is_valid(polygons).all()
        assert shapely.equals_exact(polygons, shapely.orient_polygons(polygons)).all()
        assert shapely.area(polygons).tolist() == batch.areas.tolist() == (2 * batch.pixel_counts).tolist()
        traced += zip(shapely.to_wkt(shapely.normalize(polygons)), batch.labels, strict=True)
    shapes = rasterio.features.shapes(labels, labels > 0, transform=rasterio.Affine(*transform))
    expected = [(shapely.geometry.shape(shape).simplify(0).normalize().wkt, label) for shape, label in shapes]
    assert sorted(traced) == sorted(expected)
    assert polygonizer.region_count == len(expected)


def test_polygonizer_refuses_too_many_regions(context):
    labels = convert_array_to_labels((np.indices((6, 6)).sum(axis=0) % 2).astype(np.uint8))
    assert Polygonizer.from_labels(labels, context, 18, 12).region_count == 18
    with pytest.raises(InputError, match=r"18 regions, and the limit for polygons is 17; .* min_area="):
        Polygonizer.from_labels(labels, context, 17, 12)
