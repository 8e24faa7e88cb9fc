import pytest

from distseg.engine.backends.cuda.backend import CUDA_TUNING
from distseg.engine.tuning import EngineTuning, PointOrder


@pytest.mark.parametrize(
    ("last_k", "is_lloyd", "is_spilled", "expected"),
    [
        (4, True, False, PointOrder(False, 64)),
        (6, True, False, PointOrder(False, 16)),
        (6, True, True, PointOrder(False, 1)),
        (10, True, False, PointOrder(False, 1)),
        (25, True, False, PointOrder(True, 1)),
        (4, False, False, PointOrder(False, 1)),
        (25, False, False, PointOrder(False, 1)),
    ],
)
def test_select_point_order_sorts_more_finely_for_more_passes(last_k, is_lloyd, is_spilled, expected):
    assert EngineTuning().select_point_order(last_k, is_lloyd, is_spilled) == expected


def test_select_point_order_keeps_the_bands_for_cuda():
    assert not CUDA_TUNING.select_point_order(25, True, False).uses_principal_axes
