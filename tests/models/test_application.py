from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import rasterio
from helpers import make_multispectral_image, make_rgb_image, read_labels, write_image

import distseg
from distseg.core.options import InputOptions
from distseg.io.readers.source import open_source
from distseg.models.units import validate_common_units

NAMES = ["B02", "B03", "B04", "B08", "B11", "B12"]
WATER = (620, 540, 330, 190, 110, 80)
SOIL = (950, 1250, 1600, 2250, 3100, 2500)
IMAGE = make_multispectral_image()
NOISE = np.random.default_rng(0).normal(1, 0.03, IMAGE.shape)
FLUORESCENCE = np.random.default_rng(0).poisson(np.where(IMAGE[..., :2] > 2000, 30_000, 3)).astype(np.uint16)


def fill_rows(image, rows, value):
    filled = image.copy()
    filled[rows] = value
    return filled


def make_uniform_image(spectrum):
    return (NOISE * spectrum).astype(np.uint16)


@pytest.mark.parametrize("options", [{"nodata": 7}, {"nodata": "none"}, {"majority": 2}, {"nodata": 7, "majority": 1}])
@pytest.mark.parametrize("declared_nodata", [None, 9])
def test_apply_reproduces_stored_options(options, declared_nodata):
    write_image("a.tif", fill_rows(fill_rows(IMAGE, slice(5, 9), 7), slice(20, 24), 9), nodata=declared_nodata)
    distseg.segment("a.tif", "first.tif", k=4, **options)
    model = distseg.Model.load("first.model.json")
    assert model.stored_options == options
    distseg.apply("first.model.json", "a.tif", "second.tif")
    distseg.batch(["a.tif"], "batch", apply="first.model.json")
    for labels in (read_labels("second.tif"), read_labels("batch/a.tif"), model.predict("a.tif")):
        np.testing.assert_array_equal(labels, read_labels("first.tif"))


def test_explicit_options_override_stored_options():
    image = fill_rows(IMAGE, slice(5, 9), 7)
    model = distseg.segment(image, k=4, nodata=7, majority=2).model
    np.testing.assert_array_equal(model.predict(image, majority=0), distseg.segment(image, k=4, nodata=7).labels)
    assert model.predict(image, nodata="none").values.all()


@pytest.mark.parametrize(("nodata", "expected_rows"), [(7, [5, 20]), ("none", [20]), (np.nan, [20])])
def test_stored_nodata_does_not_unmask_declared_nodata_of_another_scene(nodata, expected_rows):
    write_image("a.tif", IMAGE.astype(np.float32), nodata=9)
    distseg.fit("a.tif", "model.json", k=4, nodata=nodata)
    image = make_multispectral_image(seed=1)
    image[5, :, 2] = 7
    image[20, :, 3] = 9
    labels = distseg.apply("model.json", write_image("b.tif", image, nodata=9)).labels.values
    assert np.flatnonzero(~labels.all(axis=1)).tolist() == expected_rows


def test_apply_notes_that_mask_of_fit_is_not_stored():
    mask = fill_rows(np.ones(IMAGE.shape[:2], np.uint8), slice(9), 0)
    fitted = distseg.segment(IMAGE, k=4, mask=mask)
    unmasked = distseg.apply(fitted.model, IMAGE)
    assert unmasked.labels.values.all()
    assert "fitted with a mask" in unmasked.notes[0]
    assert not distseg.apply(fitted.model, IMAGE, mask=mask).notes


OTHER_UNITS = {
    "fraction": (IMAGE, IMAGE / 10_000),
    "percent": (IMAGE, IMAGE / 100),
    "8 bits": (IMAGE, (IMAGE // 24).astype(np.uint8)),
    "one band": (IMAGE, IMAGE / [1, 1, 1, 10_000, 1, 1]),
    "8-bit fraction": (make_rgb_image(), make_rgb_image() / 255),
    "16 bits": (make_rgb_image(), make_rgb_image().astype(np.uint16) * 257),
    "12 bits": (make_rgb_image(), make_rgb_image().astype(np.uint16) * 16),
    "fluorescence": (FLUORESCENCE, FLUORESCENCE / 65_535),
}
SAME_UNITS = {
    "darker season": (IMAGE, (IMAGE * NOISE * 0.4).astype(np.uint16)),
    "water": (IMAGE.clip(1500), make_uniform_image(WATER) // 3),
    "resampled water": (IMAGE, NOISE * WATER),
    "cloud": (IMAGE, make_uniform_image(11_000)),
    "cloud over water": (make_uniform_image(WATER), make_uniform_image(11_000)),
    "dark fractions": (IMAGE / 10_000, NOISE * WATER / 30_000),
    "white slide": (make_rgb_image(), np.full((96, 96, 3), 255, np.uint8)),
    "zeros": (IMAGE, np.zeros(IMAGE.shape)),
    "empty field": (FLUORESCENCE + 500, FLUORESCENCE.clip(0, 5)),
    "hot pixels": (IMAGE / 10_000, np.where(NOISE > 1.11, 65_535, IMAGE / 10_000)),
    "mostly nodata": (IMAGE, fill_rows(IMAGE * 1.0, slice(1, None), np.nan)),
}


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("name", OTHER_UNITS)
def test_apply_refuses_other_units_before_writing(name, is_reversed):
    fitted_image, image = OTHER_UNITS[name][:: -1 if is_reversed else 1]
    model = distseg.fit(fitted_image, k=4)
    with pytest.raises(distseg.InputError, match=r"other units than the model.*ignore_units=True"):
        distseg.apply(model, image, "labels.tif", table="table.csv")
    assert not list(Path().iterdir())
    assert distseg.apply(model, image, ignore_units=True).k == 4


@pytest.mark.parametrize("name", SAME_UNITS)
def test_apply_accepts_different_scene_in_same_units(name):
    fitted_image, image = SAME_UNITS[name]
    assert distseg.apply(distseg.fit(fitted_image, k=4), image).k == 4


def test_apply_compares_units_after_scale():
    model = distseg.fit(IMAGE, k=4)
    with rasterio.open(write_image("a.tif", IMAGE), "r+") as file:
        file.scales = [1e-4] * 6
    with pytest.raises(distseg.InputError, match="other units"):
        model.predict("a.tif")


def test_batch_fails_only_scene_in_other_units():
    scenes = [write_image("a.tif", IMAGE), write_image("b.tif", IMAGE / 10_000)]
    outcomes = distseg.batch(scenes, "labels", apply=distseg.fit(IMAGE, k=4))
    assert [outcome.status for outcome in outcomes] == ["done", "failed"]
    assert not Path("labels/b.tif").exists()


@pytest.mark.parametrize("valid_columns", [slice(None), slice(-3, None)], ids=["whole", "sliver"])
def test_refusal_does_not_depend_on_chunking(valid_columns):
    image = np.full((700, 700, 6), np.nan, np.float32)
    image[:, valid_columns] = np.tile(IMAGE / 10_000, (8, 8, 1))[:700, :700][:, valid_columns]
    model = distseg.fit(IMAGE, k=4)
    messages = set()
    for source in (image, *(da.from_array(image, (*chunks, 6)) for chunks in [(700, 700), (90, 250)])):
        with pytest.raises(distseg.InputError, match="other units") as refusal:
            model.predict(source)
        messages.add(str(refusal.value))
    assert len(messages) == 1


def test_predict_computes_only_probed_chunks_of_dask_array():
    computed_blocks = []

    def create_block(block_id=None):
        computed_blocks.append(block_id)
        return IMAGE

    image = da.map_blocks(create_block, chunks=((96,) * 21, (96,) * 21, (6,)), meta=np.empty((0, 0, 0), np.uint16))
    model = distseg.fit(IMAGE, k=4)
    model.predict(image, ignore_units=True)
    assert not computed_blocks
    model.predict(image)
    assert sorted(computed_blocks) == [(row, column, 0) for row in (3, 10, 17) for column in (3, 10, 17)]


def test_validate_common_units_names_deviating_scene():
    images = {"a": IMAGE, "b": IMAGE, "water": NOISE * WATER, "cloud": NOISE * 11_000, "odd": IMAGE / 10_000}
    scenes = [open_source(write_image(f"{name}.tif", image), InputOptions()) for name, image in images.items()]
    validate_common_units(scenes[:-1])
    with pytest.raises(distseg.InputError, match=r"odd.tif is in other units than a.tif"):
        validate_common_units(scenes)


@pytest.mark.parametrize("features", [{}, {"standardize": True, "context": 1}])
@pytest.mark.parametrize("order", [[5, 4, 3, 2, 1, 0], [1, 2, 3, 4, 5, 0], [0, 1, 3, 2, 4, 5]])
def test_apply_refuses_unnamed_bands_in_other_order(order, features):
    model = distseg.fit(write_image("a.tif", IMAGE, names=NAMES), k=6, **features)
    image = make_multispectral_image(seed=1)
    numbers = ",".join(map(str, np.argsort(order) + 1))
    with pytest.raises(distseg.InputError, match=f"have no names.*the order {numbers} fits.*B02, B03"):
        model.predict(image[..., order])
    np.testing.assert_array_equal(model.predict(image[..., order], bands=numbers), model.predict(image))


def test_band_order_check_distinguishes_real_seasons_from_reversed_bands(data):
    paths = sorted((data / "chiapas").glob("*.gtif"))
    images = [distseg.open_raster(path, bands="1,2,3,4,5,6").values for path in paths]
    for fitted_image, image in (images, images[::-1]):
        model = distseg.fit(write_image("a.tif", fitted_image, names=NAMES), k=8)
        assert distseg.apply(model, image).k == 8
        with pytest.raises(distseg.InputError, match="the order 6,5,4,3,2,1 fits"):
            model.predict(image[..., ::-1])


def test_apply_refuses_unnamed_bands_that_contradict_model_of_some_bands():
    model = distseg.fit(write_image("a.tif", IMAGE, names=NAMES), k=6, bands="B02,B03,B11")
    np.testing.assert_array_equal(model.predict(IMAGE), model.predict("a.tif"))
    with pytest.raises(distseg.InputError, match="by position they do not fit"):
        model.predict(IMAGE[..., ::-1])


@pytest.mark.parametrize("spectrum", [WATER, SOIL, 11_000])
def test_apply_accepts_unnamed_bands_of_uniform_scene(spectrum):
    model = distseg.fit(write_image("a.tif", IMAGE, names=NAMES), k=4)
    assert distseg.apply(model, make_uniform_image(spectrum)).k == 4


@pytest.mark.parametrize("features", [{}, {"context": 1, "standardize": True}, {"distance": "absolute"}])
def test_apply_notes_scene_far_from_model(features):
    model = distseg.fit(IMAGE, k=6, **features)
    assert distseg.apply(model, IMAGE).notes == distseg.apply(model, make_multispectral_image(seed=1)).notes == ()
    for image in (IMAGE + 3000, da.from_array(IMAGE + 3000)):
        assert "far from what the model was fitted on" in distseg.apply(model, image).notes[0]
    assert "far from what the model" in distseg.apply(model, IMAGE / 10_000, ignore_units=True).notes[0]


def test_apply_runs_only_labelling_stage():
    stages = set()
    distseg.apply(distseg.fit(IMAGE, k_max=9), IMAGE, "a.tif", k=8, progress=lambda status: stages.add(status.stage))
    assert stages == {"labelling"}


def test_apply_honours_other_scale_and_dtype():
    result = distseg.segment(IMAGE, k=5)
    with rasterio.open(write_image("halves.tif", 2 * IMAGE + 1000), "r+") as file:
        file.scales = [0.5] * 6
        file.offsets = [-500] * 6
    for image in ("halves.tif", IMAGE.astype(np.float32), IMAGE.astype(np.int32)):
        np.testing.assert_array_equal(result.model.predict(image), result.labels)


def test_values_beyond_fitted_range_get_nearest_class():
    model = distseg.fit(np.linspace(0, 1, 100).reshape(10, 10), k=3)
    assert model.predict(np.array([[-50, 0.5, 1e6, np.nan]]), ignore_units=True).values.tolist() == [[1, 2, 3, 0]]
