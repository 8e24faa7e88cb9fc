"""`segment`, from an array to its labels, against the oracle."""

import dask.array as da
import numpy as np
import oracle
import pytest
import tifffile
from helpers import make_multispectral_image, make_rgb_image, read_labels, write_image
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import distseg

DTYPES = ["u1", "i1", "u2", "i2", ">u2", "u4", "i4", "i8", "f2", "f4", "f8", "?"]


def assert_segment_equals_oracle(image, valid, k_max, **options):
    result = distseg.segment(
        np.ma.MaskedArray(image, ~valid[..., None].repeat(image.shape[2], 2)),
        k_max=k_max,
        band_axis=-1,
        nodata="none",
        **options,
    )
    points = oracle.quantize_points(image[valid])
    expected_sweep = oracle.run_sweep(points, k_max)
    assert list(result.model.sweep) == list(expected_sweep)
    for k, expected in expected_sweep.items():
        actual = result.model.sweep[k]
        np.testing.assert_array_equal(actual.fitted, expected.centres)
        np.testing.assert_array_equal(actual.counts, np.bincount(oracle.compute_labels(expected))[1:])
        assert k == 1 or actual.iterations == expected.iterations
        # The oracle measures from the rounded centre, and so carries a little of its error.
        tolerance = np.square(np.spacing(np.abs(expected.centres).max(axis=0))).sum()
        intra = oracle.compute_distances(points.astype(float), expected.centres).min(axis=1).mean()
        assert actual.intra == pytest.approx(intra, rel=1e-9, abs=tolerance)
    labels = np.zeros(valid.shape, int)
    labels[valid] = oracle.compute_labels(expected_sweep[result.k])
    np.testing.assert_array_equal(result.labels, labels)


@st.composite
def generate_images(draw):
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = draw(st.tuples(st.integers(1, 24), st.integers(1, 24), st.integers(1, 5)))
    if dtype.kind == "f":
        values = st.integers(-2000, 2000).map(lambda value: value / 7)
    elif dtype.itemsize == 8:
        values = st.integers(2**40, 2**40 + 2**31)
    else:
        values = arrays.from_dtype(dtype)
    # Few levels make ties and repeated points; the ends of a type's range make overflows.
    levels = np.array(draw(st.lists(values, min_size=1, max_size=12)), dtype)
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    valid = rng.random(shape[:2]) < draw(st.sampled_from([1, 0.7, 0.1]))
    valid[: draw(st.integers(0, shape[0] - 1))] &= draw(st.booleans())
    assume(valid.any())
    return rng.choice(levels, shape), valid


@given(generate_images(), st.integers(2, 9), st.sampled_from([None, 5, 11]))
def test_segment_equals_the_oracle_for_every_dtype(image, k_max, chunks):
    assert_segment_equals_oracle(*image, k_max, chunks=chunks)


@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(2, 5))
def test_segment_equals_the_oracle_on_lattices_with_many_ties(seed, bands, levels):
    image = np.random.default_rng(seed).integers(levels, size=(20, 20, bands), dtype=np.uint8)
    assert_segment_equals_oracle(image, np.ones((20, 20), bool), 12)


LARGE_IMAGES = {
    "uint16": lambda: make_multispectral_image(200),
    "int16 around zero": lambda: make_multispectral_image(200).astype(np.int16) - 2000,
    "int32 over its range": lambda: ((make_multispectral_image(200).astype(np.int64) - 5000) * 400_001).astype(
        np.int32
    ),
    "float32": lambda: make_multispectral_image(200).astype(np.float32) / 10_000,
    "float64 far from zero": lambda: 1e5 + make_multispectral_image(200) / 7,
    "float64 a few ulps apart": lambda: 1 + make_multispectral_image(200) // 40 * 2.0**-52,
    "bands of unlike size": lambda: make_multispectral_image(200) * np.array([1e-9, 1, 1e3, 1e-3, 1, 1]),
    "one counted band": lambda: make_multispectral_image(300)[..., 3:4].astype(np.int16) - 3000,
    "two counted bands": lambda: make_rgb_image(300)[..., 1:],
    "40 bands": lambda: np.dstack([make_multispectral_image(64, seed) for seed in range(7)])[..., :40],
    "noise": lambda: np.random.default_rng(0).integers(0, 2**16, (160, 160, 3), np.uint16),
    "gradient": lambda: np.dstack(np.mgrid[:200, :200]).astype(np.uint16),
}


@pytest.mark.parametrize("name", LARGE_IMAGES)
def test_segment_equals_the_oracle_for_extreme_value_ranges(name):
    image = LARGE_IMAGES[name]()
    assert_segment_equals_oracle(image, np.ones(image.shape[:2], bool), 4, chunks=32, workers=2)


def test_segment_gives_the_same_result_through_a_histogram_and_lookup_table():
    small = make_rgb_image(96)
    model = distseg.fit(small, k_max=6)
    large = np.tile(small, (62, 62, 1))
    assert distseg.info(large)["plan"]["counted"]
    result = distseg.segment(large, k_max=6)
    for k, clustering in model.sweep.items():
        np.testing.assert_array_equal(result.model.sweep[k].fitted, clustering.fitted)
        np.testing.assert_array_equal(result.model.sweep[k].counts, clustering.counts * 62**2)
    np.testing.assert_array_equal(result.labels, np.tile(model.predict(small), (62, 62)))


@pytest.mark.slow
def test_fit_counts_more_than_2_to_the_32_pixels():
    rows = da.where(da.arange(66_000, chunks=2000) < 3, 200, 7).astype(np.uint8)
    model = distseg.fit(da.broadcast_to(rows[:, None], (66_000, 66_000), chunks=(2000, 2000)))
    assert (model.centres.tolist(), model.counts.tolist()) == ([[7], [200]], [65_997 * 66_000, 3 * 66_000])


@pytest.mark.slow
def test_segment_writes_uint16_labels_for_more_than_255_classes():
    image = np.random.default_rng(0).integers(0, 999, (20, 20, 2), np.uint16)
    result = distseg.segment(image, "labels.tif", k=260)
    assert result.labels.dtype == read_labels("labels.tif").dtype == np.uint16
    np.testing.assert_array_equal(
        read_labels("labels.tif").ravel(), oracle.compute_labels(oracle.run_sweep(image.reshape(-1, 2), 260)[260])
    )


@pytest.mark.parametrize("scales", [(0.5, 4.0), (-2.0, 0.25)])
def test_segment_applies_scale_and_offset_before_distances(scales):
    import rasterio

    image = make_multispectral_image()[..., 2:4]
    with rasterio.open(write_image("scaled.tif", image), "r+") as file:
        file.scales, file.offsets = scales, (100, -7)
    result = distseg.segment("scaled.tif", k=6)
    expected = oracle.run_sweep(image.reshape(-1, 2) * np.array(scales) + (100, -7), 6)[6]
    np.testing.assert_array_equal(result.labels.values.ravel(), oracle.compute_labels(expected))
    np.testing.assert_allclose(result.model.centres, sorted(expected.centres, key=sum), rtol=1e-12)


@pytest.mark.parametrize(
    "name",
    [
        "classic/jet_4.2.05.tiff",
        "classic/mandrill_4.2.03.tiff",
        "classic/peppers_4.2.07.tiff",
        pytest.param("multi/s2_1024_6band.tif", marks=pytest.mark.slow),
    ],
)
def test_segment_equals_the_reference_on_real_images(data, reference, name):
    """The test stops at K = 5, because the reference takes minutes for a whole sweep."""
    image = tifffile.imread(data / name)
    image = np.moveaxis(image, np.argmin(image.shape), -1)
    expected = reference.sweep(np.asfortranarray(image.reshape(-1, image.shape[2])), 5)
    result = distseg.segment(data / name, "labels.tif", k_max=5)
    assert result.k == reference.auto_minimum(expected)
    for k, clustering in expected.items():
        np.testing.assert_array_equal(result.model.sweep[k].fitted, clustering.centres)
        np.testing.assert_array_equal(result.model.sweep[k].sizes, clustering.counts)
        assert result.model.sweep[k].validity == pytest.approx(clustering.validity, rel=1e-12)
    np.testing.assert_array_equal(np.bincount(read_labels("labels.tif").ravel()), [0, *result.model.counts])
