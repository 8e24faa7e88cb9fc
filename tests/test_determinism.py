"""Chunks, threads, processes and memory change no bit."""

import os

import dask.array as da
import numpy as np
import pytest
from helpers import CHOICES, UTM, get_fit_results, make_multispectral_image, make_rgb_image, read_labels, write_image
from hypothesis import given, settings
from hypothesis import strategies as st

import distseg


def add_nodata(image, value):
    image[:130, :210] = image[300, ::7] = value
    return image


SOURCES = {
    "uint16": lambda: (add_nodata(make_multispectral_image(600), 0), {"nodata": 0}),
    "float32": lambda: (add_nodata(make_multispectral_image(600).astype(np.float32) / 9999, np.nan), {}),
    "rgb": lambda: (np.tile(make_rgb_image(550), (2, 2, 1)), {}),
}


@pytest.mark.parametrize("sample", [None, 20_000])
@pytest.mark.parametrize("kind", SOURCES)
def test_segment_is_independent_of_chunks_threads_and_processes(kind, sample, cluster):
    image, profile = SOURCES[kind]()
    write_image("scene.tif", image, tiled=True, **UTM, **profile)
    expected = distseg.segment("scene.tif", "first.tif", k_max=8, sample=sample)
    execution_variants = [
        {"chunks": 97, "workers": 2},
        {"chunks": 512, "workers": 1},
        {"chunks": 2000},
        {"chunks": 300, "scheduler": cluster.scheduler_address},
    ]
    for execution in execution_variants:
        actual = distseg.segment("scene.tif", "other.tif", k_max=8, sample=sample, overwrite=True, **execution)
        assert actual.model.to_json() == expected.model.to_json()
        np.testing.assert_array_equal(read_labels("other.tif"), read_labels("first.tif"))
        np.testing.assert_array_equal(actual.labels, read_labels("first.tif"))


@pytest.mark.parametrize("image", [make_multispectral_image, make_rgb_image])
def test_fit_with_spilled_points_gives_same_result_and_removes_them(image):
    image = np.tile(image(700), (4, 3, 1))
    os.mkdir("scratch")
    low_memory = {"memory_limit": "430MB", "work_dir": "scratch"}
    spill_directories = set()
    model = distseg.fit(
        image, k_max=6, progress=lambda status: spill_directories.update(os.listdir("scratch")), **low_memory
    )
    assert get_fit_results(model) == get_fit_results(distseg.fit(image, k_max=6))
    assert spill_directories
    assert not os.listdir("scratch")


def test_sample_draws_about_n_valid_pixels_and_adds_note():
    image = add_nodata(make_multispectral_image(400).astype(np.float32), np.nan)
    valid = np.isfinite(image).all(axis=2)
    result = distseg.segment(image, sample=5000, k=4)
    assert result.model.pixels == valid.sum()
    assert result.model.sample.pixels == result.model.counts.sum() == pytest.approx(5000, rel=0.05)
    assert "sampled" in result.notes[0]
    np.testing.assert_array_equal(result.labels > 0, valid)
    assert get_fit_results(distseg.fit(image, sample=5000, k=4, seed=1)) != get_fit_results(result.model)


def test_sample_above_pixel_count_fits_every_pixel():
    assert (
        distseg.fit(make_multispectral_image(), sample=10**6, k=3).to_json()
        == distseg.fit(make_multispectral_image(), k=3).to_json()
    )


OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        **{name: st.sampled_from(values) for name, values in CHOICES.items()},
        "clip": st.floats(0, 20),
        "standardize": st.booleans(),
        "pca": st.integers(1, 3),
        "context": st.integers(1, 12),
        "spatial": st.floats(0.01, 3),
        "sample": st.integers(300, 900),
        "seed": st.integers(0, 9),
    },
)
SINGLE_OPTIONS = [{name: value} for name, values in CHOICES.items() for value in values]
SINGLE_OPTIONS += [{"clip": 2}, {"standardize": True}, {"pca": 2}, {"context": 3}, {"spatial": 0.5}]


def check_chunking_and_apply(image, options, chunks):
    expected = distseg.segment(image, k_max=5, workers=1, **options)
    expected.model.save("model.json", overwrite=True)
    lazy_image = da.from_array(image, (chunks + 3, 20, -1))
    assert distseg.fit(lazy_image, k_max=5, chunks=chunks, **options).to_json() == expected.model.to_json()
    labels = distseg.apply("model.json", lazy_image, chunks=chunks).labels.values
    np.testing.assert_array_equal(labels, expected.labels)
    if expected.model.counts.sum() == expected.model.pixels and "preset" not in options:  # The preset smooths labels.
        np.testing.assert_array_equal(np.bincount(labels.ravel())[1:], expected.model.counts)


def make_masked_image(dtype):
    image = np.ma.masked_array(make_rgb_image(37).astype(dtype) * (1 if dtype == "u1" else 3.7)).astype(dtype)
    image[5:14, 20:] = image[30, ::3] = np.ma.masked
    return image


@pytest.mark.parametrize("options", SINGLE_OPTIONS, ids=str)
def test_single_option_is_independent_of_chunking_and_reproduced_by_apply(options):
    check_chunking_and_apply(make_masked_image("u2"), options, 16)


@settings(max_examples=20)
@given(OPTIONS, st.sampled_from(["u1", "u2", "f4"]), st.integers(9, 30))
def test_option_combination_is_independent_of_chunking_and_reproduced_by_apply(options, dtype, chunks):
    check_chunking_and_apply(make_masked_image(dtype), options, chunks)


@pytest.mark.parametrize(
    "options",
    [
        {"space": "lab", "clip": 1, "standardize": True, "pca": 2, "init": "kmeans++", "index": "dunn-53"},
        {"centre": "median", "distance": "absolute", "index": "davies-bouldin"},
        {"space": "hsv", "init": "random", "index": "silhouette"},
    ],
)
def test_histogram_fit_on_cluster_equals_per_pixel_fit(options, cluster):
    image = np.tile(make_rgb_image(550), (2, 2, 1))
    write_image("scene.tif", image, tiled=True)
    assert distseg.info("scene.tif", **options)["plan"]["counted"]
    counted = distseg.fit("scene.tif", k=3, scheduler=cluster.scheduler_address, **options)
    # Three 16-bit bands have too many possible values to count.
    write_image("wide.tif", image.astype(np.uint16), tiled=True, photometric="rgb")
    assert not distseg.info("wide.tif", **options)["plan"]["counted"]
    assert get_fit_results(distseg.fit("wide.tif", k=3, **options)) == get_fit_results(counted)
