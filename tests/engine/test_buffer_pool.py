import pickle

import numpy as np

from distseg.engine.backends.cpu.buffer_pool import BufferPool

DTYPE = np.dtype(np.uint16)


def test_allocate_array_reuses_memory_only_after_the_last_view_is_gone():
    pool = BufferPool()
    view = pool.allocate_array((4, 100), DTYPE)[:2].reshape(-1)
    address = view.ctypes.data
    other = pool.allocate_array((4, 100), DTYPE)
    assert not np.shares_memory(view, other)
    del view
    assert pool.allocate_array((3, 100), DTYPE).ctypes.data == address
    assert pool.allocate_array((5, 100), DTYPE).shape == (5, 100)


def test_pickling_omits_the_buffers():
    pool = BufferPool()
    pool.allocate_array((10**5,), DTYPE)
    assert len(pickle.dumps(pool)) < 200
