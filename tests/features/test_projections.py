import numpy as np
import pytest
import scipy.linalg
from helpers import make_multispectral_image

import distseg

IMAGE = make_multispectral_image(48)


def compute_features(model, points):
    return model.feature_pipeline.transform_points(points)


@pytest.mark.parametrize("options", [{}, {"pca": 3}, {"standardize": True}, {"mnf": 4}], ids=str)
def test_whiten_gives_uncorrelated_features_of_unit_variance(options):
    features = compute_features(distseg.fit(IMAGE, k=1, whiten=True, **options), IMAGE.reshape(-1, 6))
    np.testing.assert_allclose(np.cov(features.T, bias=True), np.eye(features.shape[1]), atol=1e-6)


def test_whiten_does_not_amplify_the_rounding_of_dependent_bands():
    image = np.dstack([IMAGE[..., :2], IMAGE[..., :2].sum(axis=2)]).astype(np.float32) / 7
    features = compute_features(distseg.fit(image, k=1, whiten=True), image.reshape(-1, 3))
    np.testing.assert_allclose(features.var(axis=0), [1, 1, 0], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_mnf_solves_the_generalised_eigenproblem_of_neighbour_differences(dtype):
    valid = np.random.default_rng(0).random(IMAGE.shape[:2]) < 0.8
    values = np.where(valid[..., None], IMAGE, np.nan)
    differences = np.concatenate([np.diff(values, axis=axis).reshape(-1, 6) for axis in (0, 1)])
    noise = np.cov(differences[~np.isnan(differences[:, 0])].T, bias=True) / 2
    ratios, axes = scipy.linalg.eigh(np.cov(values[valid].T, bias=True), noise)
    model = distseg.fit(np.ma.masked_array(IMAGE.astype(dtype), np.isnan(values)), k=1, mnf=3, chunks=17)
    [transform] = model.feature_pipeline.transforms
    np.testing.assert_allclose(transform.variances, ratios[:2:-1])
    np.testing.assert_allclose(np.abs(transform.axes), np.abs(axes.T[:2:-1]), rtol=1e-6)
    assert model.features == ["MNF1", "MNF2", "MNF3"]


def test_mnf_rejects_too_many_components_and_isolated_pixels():
    with pytest.raises(distseg.InputError, match="mnf=7 exceeds the 6 bands"):
        distseg.fit(IMAGE, mnf=7)
    with pytest.raises(distseg.InputError, match="no two valid pixels that are neighbours"):
        distseg.fit(IMAGE, mnf=2, mask=np.indices(IMAGE.shape[:2]).sum(axis=0) % 2)
