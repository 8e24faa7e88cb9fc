import contextlib
import shutil
from pathlib import Path

import pytest
from helpers import UTM, make_multispectral_image, write_image

import distseg

BAND_NAMES = ["B02", "B03", "B04", "B08", "B11", "B12"]
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    """The path of a scene. Its directory also holds labels.model.json and report.html, of a sweep from K = 2 to 9."""
    directory = tmp_path_factory.mktemp("report")
    path = directory / "my scene.tif"
    write_image(path, make_multispectral_image(), names=BAND_NAMES, **UTM)
    with contextlib.chdir(directory):
        distseg.segment(path.name, "labels.tif", report="report.html", k_min=4, k_max=9, chunks=40)
    return path


@pytest.fixture
def model(scene, tmp_path):
    """The scene's model. The scene's directory is copied to the working directory."""
    shutil.copytree(scene.parent, tmp_path, dirs_exist_ok=True)
    return distseg.Model.load("labels.model.json")


@pytest.fixture(scope="module")
def chromium_page():
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGUMENTS)
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        browser.close()


@pytest.fixture
def open_report(chromium_page):
    """Yield a function that opens report.html at the width of a phone. The page must log nothing and fetch nothing."""
    page = chromium_page
    events = []
    listeners = {
        "console": lambda message: events.append(message),
        "pageerror": lambda error: events.append(error),
        "dialog": lambda dialog: dialog.type == "beforeunload" or events.append(dialog),
        "request": lambda request: request.url.startswith(("data:", "blob:", "file:")) or events.append(request),
    }
    for kind, listener in listeners.items():
        page.on(kind, listener)

    def open_page():
        page.goto(Path("report.html").absolute().as_uri())
        page.wait_for_selector("#editor li")
        return page

    yield open_page
    for kind, listener in listeners.items():
        page.remove_listener(kind, listener)
    assert not events
    assert page.evaluate("document.documentElement.scrollWidth") == 390
