import numpy as np
import pytest
from helpers import get_fit_results, make_multispectral_image

import distseg


def test_fit_treats_integer_valued_floats_as_integers():
    assert get_fit_results(distseg.fit(make_multispectral_image().astype(np.float32), k_max=6)) == get_fit_results(
        distseg.fit(make_multispectral_image(), k_max=6)
    )


@pytest.mark.parametrize("outlier", [1e20, -9.99e15])
@pytest.mark.parametrize("row_count", [1, 70])
def test_fit_names_an_extreme_outlier_and_a_remedy_that_works(outlier, row_count):
    image = make_multispectral_image().astype(np.float32)
    image[5 : 5 + row_count, 9, 2] = outlier
    with pytest.raises(distseg.InputError, match="band 'band_3' contains the outlier") as caught:
        distseg.fit(image)
    remedy = str(caught.value).partition("nodata=")[2].removesuffix(".")
    assert float(remedy) == pytest.approx(outlier)
    assert distseg.fit(image, nodata=remedy, k=2).pixels == 96 * 96 - row_count


@pytest.mark.parametrize(
    "band",
    [
        lambda rng: 10 ** rng.uniform(-25, 0, (64, 64)),
        lambda rng: rng.random((64, 64)) * (rng.random((64, 64)) < 0.05),
        lambda rng: rng.choice([0.0, 1.0], (64, 64)),
        lambda rng: rng.choice([0.0, 0.1 + 0.2, 0.3, 1.0], (64, 64)),
        lambda rng: rng.random((64, 64)) * 1e-25,
    ],
    ids=["probabilities", "sparse", "binary", "rounding noise", "tiny"],
)
def test_fit_accepts_skewed_bands(band):
    assert distseg.fit(band(np.random.default_rng(0)), k=2).pixels == 64 * 64
