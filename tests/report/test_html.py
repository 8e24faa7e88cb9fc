import re
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from helpers import make_multispectral_image

import distseg


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "k"), [((900, 900, 12), 25), ((16, 16, 400), 70)], ids=["noise", "long sweep"])
def test_report_stays_under_ten_megabytes(shape, k):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    distseg.segment(image, report="report.html", k_max=k, sample=1000, band_axis=2)
    assert 2e6 < Path("report.html").stat().st_size < 10e6


def test_report_states_k_min_and_display_bands(model):
    page = Path("report.html").read_text("utf-8")
    assert f"K = {model.k} was chosen from K = 4 and above (--k-min 4), where {model.reason}" in page
    assert min(map(int, re.findall(r'<button type="button" data-k="(\d+)"', page))) >= 4
    assert re.search('<circle data-k="3"[^>]*class="excluded"', page)
    assert "<bdi>B04</bdi> as red, <bdi>B03</bdi> as green, <bdi>B02</bdi> as blue" in page


def test_report_of_given_k_has_no_runners_up():
    distseg.segment(make_multispectral_image(), report="report.html", k=6)
    page = Path("report.html").read_text("utf-8")
    assert "K = 6 was given" in page
    assert not re.search('Runners-up|Chosen|class="runner"', page)


def test_repr_html_shows_images_without_computing_dask_graph():
    result = distseg.segment(make_multispectral_image(), k=4)
    assert result._repr_html_().count('<img src="data:image/webp') == 2
    unreadable = da.zeros((96, 96, 6), dtype=np.uint16).map_blocks(pytest.fail, meta=np.empty((0, 0, 0), np.uint16))
    lazy = distseg.apply(result.model, unreadable, ignore_units=True)._repr_html_()
    assert (lazy.count("<img"), lazy.count("<tr")) == (0, 5)
