import numpy as np
import pytest
from helpers import make_multispectral_image, write_image

import distseg

NAMES = ["B02", "B03", "B04", "B08", "B11", "B12"]
IMAGE = make_multispectral_image()


def test_predict_matches_bands_by_name():
    result = distseg.segment(write_image("a.tif", IMAGE, names=NAMES), bands="B8,B04", k=4)
    path = write_image("b.tif", IMAGE[..., ::-1], names=NAMES[::-1])
    np.testing.assert_array_equal(result.model.predict(path), result.labels)


def test_predict_repeats_selection_of_unnamed_bands():
    result = distseg.segment(IMAGE, bands=[6, 5, 4, 3, 2, 1], k=4)
    np.testing.assert_array_equal(result.model.predict(IMAGE), result.labels)


def test_predict_refuses_other_band_count():
    with pytest.raises(distseg.InputError, match=r"has 6 bands, but the model was fitted on 3 \(band_1, band_2"):
        distseg.fit(IMAGE[..., :3], k=3).predict(IMAGE)


def test_predict_ignores_date_in_every_band_name():
    result = distseg.segment(write_image("a.tif", IMAGE, names=[f"nc_2000_{index}0" for index in range(6)]), k=4)
    path = write_image("b.tif", IMAGE[..., ::-1], names=[f"nc_2001_{index}0" for index in reversed(range(6))])
    np.testing.assert_array_equal(result.model.predict(path), result.labels)


def test_predict_refuses_other_band_names_unless_bands_are_selected():
    result = distseg.segment(write_image("a.tif", IMAGE, names=NAMES), k=4)
    path = write_image("b.tif", IMAGE, names=[*NAMES[:5], "B8A"])
    with pytest.raises(distseg.InputError, match=r"b.tif lacks the model's B12.*bands="):
        result.model.predict(path)
    np.testing.assert_array_equal(result.model.predict(path, bands="1,2,3,4,5,6"), result.labels)
