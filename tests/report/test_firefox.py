"""Playwright cannot drive a distribution's Firefox, so this test uses Mozilla's Marionette client."""

import base64
import gc
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import rasterio
from axe_playwright_python.base import AXE_SCRIPT
from helpers import find_free_port

import distseg

pytestmark = [
    pytest.mark.filterwarnings("ignore:The profile module is deprecated"),  # mozprofile imports it.
    pytest.mark.filterwarnings("ignore:'return' in a 'finally' block"),  # The client has one, which compiling reports.
    pytest.mark.filterwarnings("ignore:unclosed:ResourceWarning"),  # The client leaks a socket for each failed attempt.
]

TIMEOUT_SECONDS = 120


@pytest.fixture
def firefox(tmp_path):
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox")
    from marionette_driver.marionette import Marionette

    preferences = {
        "browser.download.dir": str(tmp_path),
        "browser.download.folderList": 2,
        "browser.download.alwaysOpenPanel": False,
        "network.dns.disabled": True,  # This stops all background networking.
        "dom.ipc.processPrelaunch.enabled": False,
    }
    browser = Marionette(
        port=find_free_port(),
        bin=executable,
        app="fxdesktop",
        headless=True,
        prefs=preferences,
        workspace=str(tmp_path),
        gecko_log=str(tmp_path / "gecko.log"),
    )
    try:
        browser.start_session()
        browser.timeout.implicit = TIMEOUT_SECONDS
        yield browser
    finally:
        browser.cleanup()
        gc.collect()  # The warnings about leaks must not reach a later test.


def test_report_names_merges_and_downloads_legend(model, firefox):
    from marionette_driver import Wait
    from marionette_driver.keys import Keys

    def find_element(selector):
        return firefox.find_element("css selector", selector)

    firefox.navigate(Path("report.html").absolute().as_uri())
    find_element("#editor li")
    find_element("#k").send_keys(Keys.END)
    find_element("#zoom-in").click()
    find_element("figure + figure .frame").click()
    row, column, label = (int(word.strip(",")) for word in find_element("#readout").text.split() if word[0].isdigit())
    assert model.predict("my scene.tif", 9).values[row, column] == label
    assert find_element("#editor [aria-pressed=true]").text == str(label)

    for label, name in {1: "=water", 2: "", 7: "=Water"}.items():
        field = find_element(f"#editor [data-label='{label}'] .name")
        field.send_keys(Keys.END, Keys.BACK_SPACE * len("class 1"), name, Keys.ESCAPE)
    assert find_element("#merged td").text == "1, 7"
    script = f"{AXE_SCRIPT}; axe.run().then((results) => arguments[0](results.violations))"
    assert firefox.execute_async_script(script, sandbox=None, script_timeout=1000 * TIMEOUT_SECONDS) == []

    find_element("#download").click()
    legend_path = Path("legend.csv")
    Wait(firefox, TIMEOUT_SECONDS).until(lambda _: legend_path.exists() and legend_path.stat().st_size)
    result = distseg.apply(model, "my scene.tif", "cover.tif", k=9, legend=legend_path)
    assert result.table["name"].tolist()[:2] == ["=water", "class 3"]
    with rasterio.open("cover.tif") as file:
        labels = file.read(1)
        expected = np.array(list(file.colormap(1).values()))[labels] * (labels > 0)[..., None]
    url = firefox.execute_script("return document.getElementById('labels').toDataURL()")
    np.testing.assert_array_equal(imagecodecs.png_decode(base64.b64decode(url.partition(",")[2])), expected)
