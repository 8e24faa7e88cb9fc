"""The contract that every feature transform meets."""

import json

import numpy as np
import pytest
from helpers import make_rgb_image

import distseg
from distseg.core.chunk import Chunk
from distseg.core.options import FeatureOptions
from distseg.core.windows import ChunkGrid, get_full_window
from distseg.features.transforms import FEATURE_TRANSFORMS
from distseg.models.schema import convert_to_document, parse_transforms

OPTION_VALUES = {
    "clip": 2,
    "space": "lab",
    "standardize": True,
    "pca": 2,
    "mnf": 2,
    "whiten": True,
    "context": 2,
    "spatial": 0.5,
}
IMAGE = make_rgb_image(40).astype(np.uint16)
VALID = np.random.default_rng(0).random(IMAGE.shape[:2]) < 0.8


@pytest.fixture(scope="module", params=FEATURE_TRANSFORMS, ids=lambda transform_type: transform_type.__name__)
def pipeline(request):
    name = request.param.get_option_name()
    return distseg.fit(IMAGE, k=1, **{name: OPTION_VALUES[name]}).feature_pipeline


def compute_features(pipeline, values, valid, chunk_shape):
    """Return the (..., y, x, feature) values, computed chunk by chunk. Invalid pixels get 0."""
    whole = Chunk(get_full_window(valid.shape), values, valid)
    features = np.zeros((*valid.shape, pipeline.feature_count))
    for window in ChunkGrid(valid.shape, chunk_shape):
        points = pipeline.transform_chunk(whole.select_window(window), valid.shape, np.asarray, np.asarray)
        features[window][valid[window]] = points
    return features


def test_every_feature_option_has_one_transform():
    names = [transform_type.get_option_name() for transform_type in FEATURE_TRANSFORMS]
    assert sorted(names) == sorted(FeatureOptions.get_specs())


def test_features_do_not_depend_on_chunking_or_invalid_pixels(pipeline):
    expected = compute_features(pipeline, IMAGE, VALID, VALID.shape)
    image = np.where(VALID[..., None], IMAGE, 60_000)
    original_image = image.copy()
    np.testing.assert_array_equal(compute_features(pipeline, image, VALID, (7, 13)), expected)
    np.testing.assert_array_equal(image, original_image)


def test_planes_of_stack_are_independent(pipeline):
    stack = compute_features(pipeline, np.stack([IMAGE, IMAGE[::-1]]), np.stack([VALID, ~VALID]), (2, 17, 40))
    np.testing.assert_array_equal(stack[0], compute_features(pipeline, IMAGE, VALID, VALID.shape))
    np.testing.assert_array_equal(stack[1], compute_features(pipeline, IMAGE[::-1], ~VALID, VALID.shape))


def test_flags_describe_features(pipeline):
    features = compute_features(pipeline, IMAGE, VALID, VALID.shape)[VALID]
    pointwise_features = pipeline.transform_points(IMAGE[VALID])
    assert np.array_equal(pointwise_features, features) == pipeline.is_pointwise
    np.testing.assert_array_equal(pointwise_features, features[:, : pointwise_features.shape[1]])
    assert np.array_equal(features, IMAGE[VALID]) != pipeline.changes_stored_values
    assert len(set(pipeline.get_feature_names(["a", "b", "c"]))) == features.shape[1]
    if pipeline.keeps_bands:
        np.testing.assert_array_equal(features[:, :3], IMAGE[VALID])


def test_bounds_contain_features(pipeline):
    units = pipeline.get_units(is_absolute=False)
    features = compute_features(pipeline, IMAGE, VALID, VALID.shape)[VALID] * units.scale + units.offset
    minimum, maximum = pipeline.transform_bounds(lambda: (IMAGE.min(axis=(0, 1)), IMAGE.max(axis=(0, 1))))
    assert (minimum <= features).all()
    assert (features <= maximum).all()


def test_parameters_survive_serialization(pipeline):
    document = json.loads(json.dumps(convert_to_document(pipeline.transforms)))
    [transform] = parse_transforms(document)
    transform.validate_parameters(3)
    restored = type(pipeline)(pipeline.scale, pipeline.offset, (transform,))
    expected = compute_features(pipeline, IMAGE, VALID, VALID.shape)
    np.testing.assert_array_equal(compute_features(restored, IMAGE, VALID, VALID.shape), expected)
    np.testing.assert_array_equal(restored.get_units(False)[:2], pipeline.get_units(False)[:2])
