import numpy as np
import pandas as pd
import pytest
from helpers import make_multispectral_image, read_labels
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import distseg
from distseg.kernels.majority import apply_majority_filter
from distseg.postprocessing.filters import LABEL_FILTERS


def compute_majority_by_counting(labels, radius):
    filtered = labels.copy()
    for y, x in np.argwhere(labels):
        square = labels[max(0, y - radius) : y + radius + 1, max(0, x - radius) : x + radius + 1]
        votes = np.bincount(square[square > 0])
        filtered[y, x] = labels[y, x] if votes[labels[y, x]] == votes.max() else votes.argmax()
    return filtered


@settings(max_examples=60)
@given(
    arrays(
        np.uint16, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.sampled_from([0, 1, 2, 32, 33, 300])
    ),
    st.integers(1, 4),
)
def test_apply_majority_filter_equals_brute_force(labels, radius):
    np.testing.assert_array_equal(
        apply_majority_filter(np.pad(labels, radius), (radius, radius), 300),
        compute_majority_by_counting(labels, radius),
    )


@pytest.mark.parametrize("chunks", [None, 1, 17])
def test_majority_crosses_chunks_and_preserves_nodata(chunks):
    image = make_multispectral_image(20) / 1 if chunks == 1 else np.tile(make_multispectral_image(40), (1, 27, 1)) / 1
    image[5:9, 3:14] = np.nan
    plain = distseg.segment(image, k=5, context=1)
    filtered = distseg.segment(image, "a.tif", k=5, context=1, majority=2, chunks=chunks)
    expected = compute_majority_by_counting(plain.labels.values, 2)
    np.testing.assert_array_equal(filtered.labels, expected)
    np.testing.assert_array_equal(read_labels("a.tif"), expected)


FILTER_VALUES = {
    "legend": pd.DataFrame({"class": range(1, 6), "name": list("ababc")}),
    "majority": 2,
    "min_area": "9px",
}


@pytest.mark.parametrize("name", LABEL_FILTERS)
def test_label_filter_contract(name):
    """A filter changes labels, keeps nodata and valid pixels apart, and does not depend on the chunking."""
    image = make_multispectral_image(60) / 1
    image[5:9, 3:14] = np.nan
    model = distseg.fit(image, k=5)
    options = {name: FILTER_VALUES[name]}
    labels = model.predict(image, **options).values
    assert (labels != model.predict(image).values).any()
    np.testing.assert_array_equal(labels > 0, np.isfinite(image).all(axis=2))
    np.testing.assert_array_equal(model.predict(image, chunks=7, **options), labels)
