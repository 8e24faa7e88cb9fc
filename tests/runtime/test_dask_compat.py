import dask.array as da
import numpy as np

from distseg.runtime.dask_compat import create_window_argument


def test_create_window_argument_passes_each_block_its_slices_without_a_task():
    lengths = ((2, 1), (3,))
    image = np.arange(9).reshape(3, 3)
    windows = create_window_argument(lengths)
    array = da.blockwise(
        lambda window: image[window],
        "yx",
        windows,
        "yx",
        new_axes=dict(zip("yx", lengths, strict=True)),
        meta=image,
        align_arrays=False,
    )
    np.testing.assert_array_equal(array.compute(scheduler="synchronous"), image)
    assert len(array.dask) == array.npartitions == 2
