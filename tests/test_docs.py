"""The manual's examples run: on the real rasters if they are there, else on generated ones."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tifffile
from conftest import SHARED
from helpers import UTM, make_multispectral_image, make_rgb_image, make_volume, write_image, write_slices
from product_scenes import write_manual_inputs

from distseg.cli.commands import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def write_example_inputs():
    write_image("scene.tif", make_multispectral_image(), **UTM)
    if (SHARED / "data").is_dir():
        shutil.copytree(SHARED / "data/multi/l7_nc", "landsat")
        shutil.copy(SHARED / "data/micro/CMU-1-Small-Region.svs", "slide.svs")
    else:
        Path("landsat").mkdir()
        for band in range(6):
            write_image(f"landsat/B{band + 1}.tif", make_multispectral_image()[..., band], **UTM)
        description = "Aperio Image Library\n96x96|MPP = 0.499"
        tifffile.imwrite("slide.svs", make_rgb_image(), tile=(32, 32), description=description, metadata=None)
    write_manual_inputs(Path())
    write_slices("slices", make_volume())


@pytest.mark.parametrize(
    ("page", "expected_files"),
    [
        ("README.md", "report.html classes.csv eight.tif distseg-demo/report.html"),
        pytest.param(
            "docs/satellite.md",
            "cover.tif cover.csv cover.html six.csv district.tif seasons/july.csv",
            marks=pytest.mark.slow,
        ),
        pytest.param("docs/slide.md", "tissue.ome.tif tissue.csv tissue.html stains.ome.tif", marks=pytest.mark.slow),
        pytest.param(
            "docs/volumes.md", "phases.ome.zarr phases.csv phases.html clean.ome.tif clean.csv", marks=pytest.mark.slow
        ),
        ("docs/python.md", "labels.tif model.json"),
    ],
)
def test_manual_examples_run(page, expected_files):
    write_example_inputs()
    namespace, path = {}, f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, example in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        if language == "sh":
            subprocess.run(["bash", "-ec", example], env=os.environ | {"PATH": path}, check=True)
        else:
            exec(example, namespace)
    assert [name for name in expected_files.split() if not Path(name).exists()] == []


def test_cli_reference_lists_every_flag():
    reference = (ROOT / "docs/cli.md").read_text("utf-8")
    flags = {max(option.opts, key=len) for command in cli.commands.values() for option in command.params}
    assert [flag for flag in flags - {"--output"} if flag[0] == "-" and f"`{flag}" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
