import numpy as np
import oracle
import pytest
import tifffile
from helpers import get_fit_results, make_multispectral_image, make_rgb_image
from reproduce_papers import STARTS, record_initial_centres

import distseg


@pytest.mark.slow
@pytest.mark.parametrize("init", ["histogram", "equalized-histogram"])
@pytest.mark.parametrize("name", ["jet_4.2.05", "mandrill_4.2.03", "peppers_4.2.07"])
def test_histogram_initialization_equals_the_reference(data, reference, name, init):
    image = tifffile.imread(data / f"classic/{name}.tiff")
    points = image.reshape(-1, 3)
    model = distseg.fit(image, init=init, k_max=4)
    for k in (2, 4):
        expected = reference.kmeans(points, reference.histogram_centres(points, k, init != "histogram"))
        assert (model.sweep[k].fitted.tolist(), model.sweep[k].iterations) == (
            expected.centres.tolist(),
            expected.iterations,
        )


def test_histogram_initialization_ranks_levels_by_frequency_then_value():
    image = np.array([[[9, 5], [9, 5], [200, 5], [3, 7], [3, 5]]], np.uint8)
    assert record_initial_centres(image.transpose(1, 0, 2).repeat(9, axis=1), init="histogram", k=3)[1][
        -1
    ].tolist() == [
        [3, 5],
        [9, 7],
        [200, 5],
    ]


def test_equalized_histogram_initialization_uses_equalized_levels():
    image = np.array([[10, 10, 10, 20]], np.uint8)
    assert record_initial_centres(image, init="equalized-histogram", k=2)[1][-1].tolist() == [[191], [255]]


def test_histogram_initialization_uses_bin_midpoints_beyond_8_bits():
    image = np.array([[1000, 1001, 1009, 2000, 3560, 3560]], np.uint16)
    assert record_initial_centres(image, init="histogram", k=3)[1][-1].tolist() == [[1005], [3555], [2005]]


@pytest.mark.parametrize("init", STARTS)
def test_each_k_is_lloyd_from_its_start_and_a_fixed_k_is_that_k_of_the_sweep(init):
    image = make_multispectral_image(40)
    sweep = distseg.fit(image, init=init, k_max=6).sweep
    expected = oracle.run_lloyd(
        image.reshape(-1, 6).astype(float), record_initial_centres(image, init=init, k=5)[1][-1]
    )
    fixed = distseg.fit(image, init=init, k=5)
    assert sweep[5].fitted.tolist() == fixed.sweep[5].fitted.tolist() == expected.centres.tolist()
    assert list(fixed.sweep) == [5]


@pytest.mark.parametrize("init", ["kmeans++", "random"])
def test_random_initial_centres_do_not_depend_on_the_chunking(init):
    first, second = (distseg.fit(make_rgb_image(), init=init, k=6, seed=3, chunks=chunks) for chunks in (None, 31))
    assert get_fit_results(first) == get_fit_results(second)


@pytest.mark.parametrize("init", STARTS)
def test_fit_rejects_k_above_the_distinct_point_count(init):
    image = np.arange(400).reshape(20, 20) % 7
    with pytest.raises(distseg.InputError, match="k=12, but the array has only 7 distinct points"):
        distseg.fit(image, k=12, init=init)
    assert max(distseg.fit(image, init=init).sweep) == 7
    assert distseg.fit(image * 0, init=init).k == 1
