import base64
import csv
import re
import shlex
from pathlib import Path

import imagecodecs
import numpy as np
import ome_types
import pytest
import rasterio
import xarray as xr
from axe_playwright_python.sync_playwright import Axe
from click.testing import CliRunner
from helpers import UTM, make_multispectral_image, make_rgb_image, make_volume, read_labels, write_image

import distseg
from distseg.cli.commands import cli
from distseg.core.legend_table import LegendTable
from distseg.io.csv_files import FORMULA_START

HOSTILE_NAMES = ["<script>alert(1)</script>", "=1+1", "近赤外", '"><img src=x onerror=alert(1)>', "a,b", "{{ 7*7 }}"]
LEGEND = "class,name,colour\n1,water,#0000ff\n2,</script>crops,#ffff00\n3,,\n4,Water,\n"


def read_picture(page):
    """Return the (y, x, 4) RGBA colours of the picture of the classes."""
    url = page.evaluate("document.getElementById('labels').toDataURL()")
    return imagecodecs.png_decode(base64.b64decode(url.partition(",")[2]))


def read_palette(page):
    return page.locator("#editor .colour").evaluate_all("fields => fields.map((field) => field.value)")


def read_names(page):
    return page.locator("#editor .name").evaluate_all("fields => fields.map((field) => field.value)")


def read_pixel_counts(page):
    header, *rows = (row.strip().split("\t") for row in page.locator(".classes tr").all_inner_texts())
    return [int(row[header.index("Pixels")].replace(",", "")) for row in rows]


def colour_labels(labels, palette):
    return np.array([[0, 0, 0, 0], *([*bytes.fromhex(colour[1:]), 255] for colour in palette)])[labels]


def run_displayed_command(page):
    """Return the labels that the page's command writes, and their RGBA colours."""
    arguments = shlex.split(page.inner_text("#command"))[1:]
    result = CliRunner().invoke(cli, [*arguments, "--overwrite"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    with rasterio.open(arguments[arguments.index("-o") + 1]) as file:
        labels = file.read(1)
        colours = np.array(list(file.colormap(1).values()))
    return labels, colours[labels] * (labels > 0)[..., None]


def download_legend(page):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(download.value.suggested_filename)


def locate_class_interior(labels):
    """Return the row and column of a pixel, away from the edges, whose eight neighbours are in its class."""
    windows = np.lib.stride_tricks.sliding_window_view(labels[20:70, 20:70], (3, 3))
    return (np.argwhere(np.ptp(windows, axis=(2, 3)) == 0)[0] + 21).tolist()


def test_slider_updates_picture_and_table_and_keeps_colours(open_report, model):
    page = open_report()
    assert read_palette(page) == model.palette()
    previous_picture = None
    for k in range(2, 10):
        page.fill("#k", str(k))
        labels = model.predict("my scene.tif", k).values
        picture = read_picture(page)
        palette = read_palette(page)
        np.testing.assert_array_equal(picture, colour_labels(labels, palette))
        assert read_pixel_counts(page) == np.bincount(labels.ravel())[1:].tolist()
        assert len(set(palette)) == page.locator(".spectra polyline").count() == k
        assert previous_picture is None or (picture == previous_picture).all(axis=2).mean() > 0.5
        previous_picture = picture
    parent_labels = model.predict("my scene.tif", 8).values
    text = page.inner_text("[data-slot=flows]")
    parent, percent, child = map(int, re.search(r"Class (\d) of K = 8 supplies (\d+)% of class (\d)", text).groups())
    assert round(100 * (parent_labels[labels == child] == parent).mean()) == percent


@pytest.mark.parametrize(
    "options", [{"majority": 1, "min_area": "9px", "bands": "1,2,4"}, {"context": 1, "spatial": 0.3}], ids=str
)
def test_displayed_command_gives_displayed_picture(open_report, model, options):
    distseg.segment("my scene.tif", "labels.tif", report="report.html", k=4, chunks=40, overwrite=True, **options)
    page = open_report()
    labels, colours = run_displayed_command(page)
    np.testing.assert_array_equal(labels, read_labels("labels.tif"))
    np.testing.assert_array_equal(read_picture(page), colours)
    if "majority" in options:
        page.uncheck("#filtered")
    for k in (4, 3):
        page.fill("#k", str(k))
        labels, _ = run_displayed_command(page)
        np.testing.assert_array_equal(read_picture(page), colour_labels(labels, read_palette(page)))
        assert read_pixel_counts(page) == np.bincount(labels.ravel())[1:].tolist()


def test_downloaded_legend_gives_displayed_classes(open_report, model):
    page = open_report()
    page.fill("#k", "9")
    names = ["Straße", '=HYPERLINK("x");+1', "", " STRASSE ", *HOSTILE_NAMES[2:5], HOSTILE_NAMES[0], "a,b"]
    for field, name in zip(page.locator("#editor .name").all(), names, strict=True):
        field.fill(name)
    page.get_by_label("Colour of class 4").fill("#123456")
    page.keyboard.press("Escape")
    page.fill("#k", "3")
    page.fill("#k", "9")
    download_legend(page)
    assert LegendTable.from_option("legend.csv").names == (*names[:3], "Straße", *names[4:])
    assert not FORMULA_START.search(Path("legend.csv").read_text("utf-8-sig"))
    labels, colours = run_displayed_command(page)
    np.testing.assert_array_equal(read_picture(page), colours)
    assert colours[labels == 1][0].tolist() == [0x12, 0x34, 0x56, 255]
    rows = [row.split("\t") for row in page.locator("#merged tr").all_inner_texts()]
    assert [row[0] for row in rows] == [*names[:2], *names[4:8]]
    assert rows[0][1] == "1, 4"
    assert page.inner_text("#merged-size") == "Area, ha"
    expected_areas = np.bincount(labels.ravel())[1:] / 100
    assert [float(row[3]) for row in rows] == pytest.approx(expected_areas)


def test_report_shows_applied_legend_and_lets_it_be_edited(open_report, model):
    Path("cover.csv").write_text(LEGEND)
    options = {"k": 4, "legend": "cover.csv", "majority": 1, "report": "report.html", "overwrite": True}
    distseg.apply("labels.model.json", "my scene.tif", "cover.tif", **options)
    page = open_report()
    assert read_names(page) == ["water", "</script>crops"]
    assert read_palette(page) == ["#0000ff", "#ffff00"]
    np.testing.assert_array_equal(read_picture(page), colour_labels(read_labels("cover.tif"), read_palette(page)))
    np.testing.assert_array_equal(read_picture(page), run_displayed_command(page)[1])
    page.uncheck("#filtered")
    assert read_names(page) == ["water", "</script>crops", "", "Water"]
    assert read_pixel_counts(page) == model.sweep[4].counts.tolist()
    np.testing.assert_array_equal(read_picture(page), run_displayed_command(page)[1])


def test_pointer_reads_and_highlights_class_after_zoom_and_pan(open_report, model):
    page = open_report()
    labels = read_labels("labels.tif")
    row, column = locate_class_interior(labels)
    label = labels[row, column]
    page.click("#zoom-in")
    frame = page.locator(".frame").last
    frame.hover()
    box = frame.bounding_box()
    pixel_size = 2 * box["width"] / 96
    centre_x = box["x"] + box["width"] / 2
    centre_y = box["y"] + box["height"] / 2
    # Dragging by 10 pixels of the image moves the frame's top left corner from (24, 24) to (14, 14).
    page.mouse.down()
    page.mouse.move(centre_x + 10 * pixel_size, centre_y + 10 * pixel_size)
    page.mouse.up()
    assert page.locator(".selected").count() == 0
    page.mouse.click(box["x"] + (column - 13.5) * pixel_size, box["y"] + (row - 13.5) * pixel_size)
    assert page.inner_text("#readout") == f"Row {row}, column {column} is class {label}"
    np.testing.assert_array_equal(read_picture(page)[..., 3] == 255, labels == label)
    assert page.get_attribute(".spectra .selected", "data-label") == str(label)
    distances = np.linalg.norm(model.centres - model.centres[label - 1], axis=1)
    assert page.locator("#nearest bdi").all_inner_texts() == [f"class {i + 1}" for i in distances.argsort()[1:4]]


def test_wheel_and_pinch_zoom_both_pictures(open_report, model):
    page = open_report()
    frame = page.locator(".frame").first
    frame.hover()
    box = frame.bounding_box()

    def measure_zooms():
        page.evaluate("new Promise((resolve) => requestAnimationFrame(resolve))")
        return [page.locator(selector).bounding_box()["width"] / box["width"] for selector in ("#image", "#labels")]

    page.keyboard.down("Control")
    page.mouse.wheel(0, -150)
    page.keyboard.up("Control")
    page.wait_for_selector(".zoomed")
    assert measure_zooms() == pytest.approx([2, 2], rel=0.01)
    page.click("#zoom-reset")
    session = page.context.new_cdp_session(page)
    for kind, offsets in (("touchStart", (60, 90)), ("touchMove", (30, 120)), ("touchEnd", ())):
        points = [{"x": box["x"] + offset, "y": box["y"] + 50} for offset in offsets]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert measure_zooms() == pytest.approx([3, 3], rel=0.01)


def test_keyboard_selects_and_names_class_and_keeps_focus(open_report, model):
    page = open_report()
    for key in ("Tab", "Home", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#shown") == str(model.k)
    assert page.inner_text(":focus") == f"Back to {model.k}"
    for key in ("Tab", "+", "ArrowDown", "ArrowDown", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    label = read_labels("labels.tif")[49, 47]
    assert page.inner_text("#readout") == f"Row 49, column 47 is class {label}"
    assert page.inner_text("#editor [aria-pressed=true]") == str(label)
    for _ in range(8):
        page.keyboard.press("Tab")
    page.keyboard.type("water")
    assert page.locator("#merged th").first.inner_text() == "water"


def test_curve_and_class_column_stay_on_screen(open_report, model):
    page = open_report()
    page.add_style_tag(content="body { overflow-anchor: none }")  # Safari has no scroll anchoring.
    for k in (9, 2):
        mark = page.locator(f"circle[data-k='{k}']")
        mark.scroll_into_view_if_needed()
        mark.hover()
        expected_y = mark.bounding_box()["y"]
        mark.click()
        assert page.inner_text("#shown") == str(k)
        assert mark.bounding_box()["y"] == pytest.approx(expected_y, abs=2)
    assert page.locator("[data-slot=table] .scroll").evaluate("node => (node.scrollLeft = 999, node.scrollLeft)") > 200
    assert page.locator(".classes tbody th").first.bounding_box()["x"] > 0


def test_rgb_report_offers_contrasting_palette_and_is_accessible(open_report):
    result = distseg.segment(make_rgb_image(), report="report.html", k_max=5, majority=1, band_axis=2)
    page = open_report()
    assert read_palette(page) == result.model.palette()
    page.select_option("#palette", "contrasting")
    assert read_palette(page) != result.model.palette()
    np.testing.assert_array_equal(read_picture(page), colour_labels(result.labels.values, read_palette(page)))
    page.uncheck("#filtered")
    page.get_by_label("Highlight class 2").click()
    results = Axe().run(page)
    assert not results.violations_count, results.generate_report()


def test_outputs_escape_user_names(open_report):
    path = write_image("<b>=1+1 日本語 $(x).tif", make_multispectral_image(), names=HOSTILE_NAMES, **UTM)
    result = distseg.segment(path, "<i>.ome.tif", k=3, report="report.html", table="a.csv", painted="<p>&.ome.tif")
    page = open_report()
    assert page.inner_text("h1") == path
    assert page.locator("thead bdi").all_inner_texts() == HOSTILE_NAMES
    assert page.locator("script").count() == 2
    assert shlex.split(page.inner_text("code"))[2:4] == ["<i>.model.json", path]
    header = next(csv.reader(Path("a.csv").read_text("utf-8").splitlines()))
    assert header[5:11] == [f"mean_{name}" for name in HOSTILE_NAMES]
    for output_name in ("<i>.ome.tif", "<p>&.ome.tif"):
        assert ome_types.from_tiff(output_name, validate=True).images[0].pixels.size_x == 96
    assert not re.search("<script|<img src=x", result._repr_html_() + result.model._repr_html_())


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (np.full((9, 9), 3, np.uint8), {}),
        (make_rgb_image()[:1], {"band_axis": 2, "k": 4, "init": "random"}),
        (np.where(np.tri(96), np.nan, make_multispectral_image()[..., 0]), {"majority": 1, "sample": 900}),
        (np.arange(36).reshape(6, 6) % 3, {"index": "calinski-harabasz"}),
        (np.arange(2002, dtype=np.uint16)[None] % 2, {"nodata": 0}),
    ],
    ids=["constant", "one row", "one band", "exact classes", "no valid pixel in the preview"],
)
def test_report_renders_degenerate_images(open_report, image, options):
    result = distseg.segment(image, report="report.html", **options)
    assert read_pixel_counts(open_report()) == result.table["pixels"].tolist()


def test_report_of_apply_describes_applied_scene(open_report, model):
    other = make_multispectral_image(70, seed=3)
    distseg.apply(model, other, report="report.html", k=2, overwrite=True)
    page = open_report()
    page.fill("#k", "4")
    assert read_pixel_counts(page) == np.bincount(model.predict(other, 4).values.ravel())[1:].tolist()


def test_report_steps_through_slices_and_frames(open_report):
    movie = xr.DataArray(make_volume((2, 40, 12, 15)), dims=("t", "z", "y", "x"))
    labels = distseg.segment(movie, k=3, pixel_size="2um", report="report.html").labels.values
    page = open_report()
    colours = np.array([[*bytes.fromhex(colour[1:]), 255] for colour in read_palette(page)])
    images = set()
    for frame, position, z in [(0, 0, 0), (1, 17, 39), (1, 4, 9)]:
        page.get_by_role("slider", name="t", exact=True).fill(str(frame))
        page.get_by_role("slider", name="z", exact=True).fill(str(position))
        assert page.locator("output").all_inner_texts() == [str(frame), str(z)]
        np.testing.assert_array_equal(read_picture(page), colours[labels[frame, z] - 1])
        images.add(page.get_attribute("#image", "src"))
    assert len(images) == 3
    assert page.inner_text("#merged-size") == "Volume, µm³"
    assert Axe().run(page).violations_count == 0
