import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distseg.core.windows import (
    ChunkGrid,
    create_probe_windows,
    expand_window,
    get_full_window,
    get_window_shape,
    split_into_strips,
)


@st.composite
def draw_grid_and_halo(draw):
    axis_count = draw(st.integers(2, 4))
    shape, chunk_shape, halo = (draw(st.tuples(*[st.integers(minimum, 6)] * axis_count)) for minimum in (1, 1, 0))
    return ChunkGrid(shape, chunk_shape), halo


@given(draw_grid_and_halo(), st.integers(1, 5), st.integers(1, 3))
def test_chunk_grid_batches_cover_each_pixel_once(grid_and_halo, max_batch_size, thread_count):
    grid, _ = grid_and_halo
    visit_counts = np.zeros(grid.shape, int)
    for batch in grid.split_into_batches(max_batch_size, thread_count):
        assert 0 < len(batch) <= max_batch_size
        for chunk_index in batch:
            visit_counts[grid[chunk_index]] += 1
    assert (visit_counts == 1).all()


@given(draw_grid_and_halo(), st.integers(0, 1000))
def test_find_overlapping_chunks_reassembles_padded_window(grid_and_halo, chunk_index):
    grid, halo = grid_and_halo
    values = np.arange(np.prod(grid.shape)).reshape(grid.shape)
    window = expand_window(grid[chunk_index % len(grid)], halo, grid.shape)
    assembled = np.full(get_window_shape(window), -1)
    for overlap in grid.find_overlapping_chunks(window):
        assembled[overlap.in_window] = values[grid[overlap.chunk_index]][overlap.in_chunk]
    np.testing.assert_array_equal(assembled, values[window])


def test_split_into_strips_keeps_c_order():
    values = np.arange(9 * 4 * 5).reshape(9, 4, 5)
    strips = split_into_strips(get_full_window(values.shape), band_count=2**12, halo=(0, 1, 1))
    assert len(strips) == 9
    np.testing.assert_array_equal(np.concatenate([values[strip].ravel() for strip in strips]), values.ravel())


def test_create_probe_windows_stays_inside_raster():
    windows = create_probe_windows((2, 10, 300), max_count_per_axis=3, side=64)
    assert [get_window_shape(window) for window in windows] == [(1, 10, 64)] * 6
    assert max(window[2].stop for window in windows) <= 300
