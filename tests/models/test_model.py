import numpy as np
import pytest
import zarr
from helpers import make_multispectral_image, make_rgb_image, read_labels

import distseg

IMAGE = make_multispectral_image()


def test_predict_refuses_k_outside_sweep():
    with pytest.raises(distseg.InputError, match="k=5 is not in the model; choose from 2 to 4"):
        distseg.fit(IMAGE, k_max=4).predict(IMAGE, k=5)


def test_palette_uses_rgb_centres_and_has_no_duplicates():
    image = np.array([[[200, 10, 10], [10, 10, 90]]], np.uint8)
    assert distseg.fit(image, band_axis=-1).palette() == ["#0a0a5a", "#c80a0a"]
    assert len(set(distseg.fit(make_multispectral_image(32), k=300).palette())) == 300


def test_table_summary_and_model_file_agree_on_band_names():
    result = distseg.segment(make_rgb_image(), "labels.tif", k=3)
    table_names = [column.removeprefix("mean_") for column in result.table if column.startswith("mean_")]
    assert table_names == result.model.summary()["bands"] == ["red", "green", "blue"]
    assert distseg.Model.load("labels.model.json").features == table_names


def test_outputs_of_one_result_agree():
    result = distseg.segment(IMAGE, "direct.zarr", k=4)
    distseg.write(result.labels, "later.tif")
    np.testing.assert_array_equal(zarr.open("direct.zarr")["labels"], read_labels("later.tif"))
    assert distseg.Model.load("direct.model.json").to_json() == result.model.to_json()
