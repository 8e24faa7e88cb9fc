import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distseg.kernels.blocks import pack_points
from distseg.kernels.projection import MAX_AXIS_COUNT, compute_projected_boxes, estimate_principal_axes


def generate_points(rng, band_count, dtype, spread):
    """Return points near a plane, within `spread` of the top of the dtype's range."""
    fractions = rng.random((1500, 2)) @ rng.random((2, band_count)) * 0.49 + 0.01 * rng.random((1500, band_count))
    return (np.iinfo(dtype).max - spread * fractions).astype(dtype)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([2, 6, 40]), st.sampled_from([np.uint16, np.uint32]), st.booleans())
def test_compute_projected_boxes_contains_every_point(seed, band_count, dtype, is_narrow):
    rng = np.random.default_rng(seed)
    blocks = pack_points(generate_points(rng, band_count, dtype, 300 if is_narrow else np.iinfo(dtype).max))
    feature_weights = np.append(1, rng.choice([1, 0.3, 1e-45], band_count - 1))
    axes = estimate_principal_axes(blocks.values, blocks.point_count, feature_weights)
    projection = compute_projected_boxes(blocks.values, blocks.boxes, axes, feature_weights)

    positions = (blocks.values.transpose(2, 0, 1) - axes.offset).astype(np.longdouble) * feature_weights
    coordinates = positions @ axes.vectors.T
    if band_count > MAX_AXIS_COUNT:
        residuals = np.linalg.norm(positions - coordinates @ axes.vectors, axis=2)
        coordinates = np.dstack([coordinates, residuals])
    lower, upper = ((projection.boxes + projection.origin) * projection.steps).transpose(1, 0, 2)
    assert ((lower <= coordinates) & (coordinates <= upper)).all()
    np.testing.assert_allclose(axes.vectors @ axes.vectors.T, np.eye(len(axes.vectors)), atol=1e-14)


@pytest.mark.parametrize("value_count", [1, 1000], ids=["constant", "isotropic"])
def test_estimate_principal_axes_returns_none_without_dominant_axes(value_count):
    blocks = pack_points(np.random.default_rng(0).integers(value_count, size=(1000, 40), dtype=np.uint16))
    assert estimate_principal_axes(blocks.values, blocks.point_count, np.ones(40)) is None
