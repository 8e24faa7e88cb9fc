"""What every `OutputProduct` guarantees."""

import os
from pathlib import Path

import pytest
from helpers import UTM, make_multispectral_image, write_image

import distseg
from distseg.core.options import ClusteringOptions, ExecutionOptions, Options, OutputOptions
from distseg.pipeline.outputs import OUTPUT_PRODUCTS, validate_output_paths
from distseg.pipeline.request import Request
from distseg.pipeline.segmentation import execute_request

pytestmark = pytest.mark.parametrize("name", OUTPUT_PRODUCTS)


def write_product(name, overwrite=False, **execution):
    path = Path("output" + OUTPUT_PRODUCTS[name].suffixes[0])
    options = Options(clustering=ClusteringOptions(k=3), execution=ExecutionOptions(**execution))
    execute_request(Request("scene.tif", options, validate_output_paths({name: path}), overwrite))
    assert set(os.listdir()) == {"scene.tif", path.name}
    return path.read_bytes()


def test_product_stands_alone_and_is_independent_of_chunks_and_threads(name, monkeypatch):
    monkeypatch.setenv("OGR_CURRENT_DATE", "2000-01-01T00:00:00.000Z")  # A GeoPackage records when it was written.
    write_image("scene.tif", make_multispectral_image(300), **UTM)
    expected = write_product(name, workers=1)
    assert expected
    with pytest.raises(distseg.InputError, match="exists"):
        write_product(name)
    assert write_product(name, overwrite=True, chunks=256, workers=2) == expected


def test_product_refuses_an_unknown_suffix(name):
    with pytest.raises(distseg.InputError, match=f"end it with {OUTPUT_PRODUCTS[name].suffixes[0]}"):
        validate_output_paths({name: "output.unknown"})


def test_product_has_an_option(name):
    assert name in ("labels", "model", *OutputOptions.get_specs())
