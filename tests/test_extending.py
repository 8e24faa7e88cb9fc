"""The example classes of docs/architecture.md work as that page says."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import get_fit_results, make_multispectral_image

import distseg
from distseg.features.base import FeatureTransform, ValueBounds
from distseg.features.pipeline import FeaturePipeline
from distseg.io.readers import registry
from distseg.io.readers.drivers.array import ArrayDriver
from distseg.pipeline.outputs import OUTPUT_PRODUCTS, OutputProduct
from distseg.pipeline.request import create_segment_request
from distseg.pipeline.segmentation import execute_request
from distseg.pipeline.statistics import create_table_accumulator

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


@pytest.fixture(scope="module")
def examples():
    names = [ArrayDriver, FeatureTransform, OutputProduct, ValueBounds, create_table_accumulator, dataclasses]
    namespace = {value.__name__: value for value in names} | {"np": np}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        exec(example, namespace)
    return namespace


def test_example_filter_merges_classes(examples):
    prediction = execute_request(create_segment_request(make_multispectral_image(), None, False, {"k": 4}))
    expected = distseg.Result.from_prediction(prediction).labels.values.clip(0, 2)
    prediction.labels = examples["CapFilter"](2).filter_labels(prediction.labels, None)
    np.testing.assert_array_equal(distseg.Result.from_prediction(prediction).labels, expected)


def test_example_feature_scales_points(examples):
    pipeline = FeaturePipeline(np.ones(2), np.zeros(2), (examples["Gain"](3.0),))
    assert pipeline.transform_points(np.array([[1, 2]], np.uint16)).tolist() == [[3, 6]]


def test_example_product_writes_shares(examples, monkeypatch):
    monkeypatch.setitem(OUTPUT_PRODUCTS, "shares", examples["SharesProduct"]())
    request = create_segment_request(make_multispectral_image(), None, False, {"k": 4})
    model = execute_request(dataclasses.replace(request, targets={"shares": Path("shares.txt")})).model
    np.testing.assert_array_equal(np.loadtxt("shares.txt"), model.counts / model.pixels)


def test_example_driver_opens_npy_file(examples, monkeypatch):
    monkeypatch.setattr(registry, "DRIVERS", [examples["NpyDriver"](), *registry.DRIVERS])
    np.save("scene.npy", make_multispectral_image())
    expected = get_fit_results(distseg.fit(make_multispectral_image(), k=4))
    assert get_fit_results(distseg.fit("scene.npy", k=4)) == expected
