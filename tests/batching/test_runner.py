import csv
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
import rasterio
import tifffile
from helpers import UTM, get_fit_results, make_multispectral_image, read_labels, write_image
from test_released_formats import BATCHES, copy_stored_batch, write_batch_scenes, write_scene

import distseg
from distseg.batching.dispatch import MAX_SINGLE_TASK_VALUES
from distseg.batching.provenance import Provenance, inspect_output, record_output
from distseg.batching.scenes import discover_scenes
from distseg.core.errors import override_spelling
from distseg.core.options import InputOptions

BAND_NAMES = ["B02", "B03", "B04", "B08", "B11", "B12"]


def write_date(path, seed=0):
    Path(path).parent.mkdir(exist_ok=True)
    return write_image(path, make_multispectral_image(64, seed), names=BAND_NAMES, **UTM)


def write_dates(count):
    return [write_date(f"d{seed}.tif", seed) for seed in range(count)]


def write_damaged_scene(path):
    """Write a scene that opens, and fails only when its middle is read."""
    write_image(path, make_multispectral_image(600), names=BAND_NAMES, compress="deflate", tiled=True)
    with tifffile.TiffFile(path) as tiff, open(path, "r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[4])
        file.write(bytes(5000))
    return path


def write_vrt(path, source):
    Path(path).write_text(
        '<VRTDataset rasterXSize="64" rasterYSize="64"><VRTRasterBand dataType="UInt16" band="1"><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>'
    )
    return path


def run_batch(scenes, output="out", **options):
    """Return the status of each scene."""
    return [outcome.status for outcome in distseg.batch(scenes, output, **({"k": 3} | options))]


def get_error(scene, output="out", **options):
    [outcome] = distseg.batch([scene], output, **({"k": 3} | options))
    return outcome.error


def read_summary():
    return list(map(json.loads, Path("out/summary.jsonl").read_text().splitlines()))


def read_outputs(directory="out"):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*") if path.name != "summary.jsonl"}


def assert_current_labels(scene, path, **options):
    np.testing.assert_array_equal(read_labels(path), distseg.segment(scene, k=3, **options).labels)


@pytest.mark.parametrize("is_distributed", [False, True])
def test_second_run_redoes_only_failed_and_changed_scenes(is_distributed, cluster):
    options = {"tables": True, "scheduler": cluster.scheduler_address if is_distributed else None}
    scenes = write_dates(4)
    write_damaged_scene("d1.tif")
    assert run_batch(scenes, **options) == ["done", "failed", "done", "done"]
    lines = {line["scene"]: line for line in read_summary()}
    assert (len(lines), lines["d0.tif"]["k"], "d1.tif is truncated" in lines["d1.tif"]["error"]) == (4, 3, True)
    write_date("d1.tif", 1)
    os.utime("d2.tif", (1e9, 1e9))
    write_date("d3.tif", 9)
    assert run_batch(scenes, **options) == ["skipped", "done", "skipped", "done"]
    for scene in scenes:
        assert_current_labels(scene, f"out/{scene}")
    assert len(read_outputs()) == 3 * 4


def test_large_scenes_take_the_whole_cluster_and_small_ones_a_task_each(cluster):
    Path("large.vrt").write_text(
        f'<VRTDataset rasterXSize="{MAX_SINGLE_TASK_VALUES // 8000 + 1}" rasterYSize="8000">'
        '<VRTRasterBand dataType="Byte" band="1"/></VRTDataset>'
    )
    statuses = []
    outcomes = []
    options = {"scheduler": cluster.scheduler_address, "progress": statuses.append, "on_scene": outcomes.append}
    assert run_batch(["large.vrt", *write_dates(3)], k=None, k_max=3, **options) == ["done"] * 4
    assert outcomes[-1].scene == "large.vrt"
    assert [status[:2] for status in statuses].count(("labelling", 0)) == 1


def test_workers_spell_options_as_the_caller_does(cluster):
    scenes = [write_image(name, np.zeros((8, 8, 6), np.uint16)) for name in ("a.tif", "b.tif")]
    with override_spelling(is_command_line=True):
        outcomes = distseg.batch(scenes, "out", k=3, scheduler=cluster.scheduler_address)
    assert all("-k 3" in outcome.error for outcome in outcomes)


def test_labels_of_another_scene_or_other_options_are_neither_skipped_nor_replaced():
    june, july = write_date("june/a.tif"), write_date("july/a.tif", 1)
    for path in (june, july):
        os.utime(path, (1e9, 1e9))  # The sizes are equal too.
    run_batch([june])
    expected = read_outputs()
    assert "other options" in get_error(june, k=4)
    assert "holds the labels of" in get_error(july)
    os.remove(june)
    assert "holds the labels of" in get_error(july)
    assert run_batch([june]) == ["skipped"]
    assert read_outputs() == expected
    assert [line["status"] for line in read_summary()] == ["done", "failed", "failed", "failed", "skipped"]
    assert run_batch([july], overwrite=True) == ["done"]


def test_moved_scene_and_copied_directory_stay_current():
    run_batch([write_date("old/a.tif")])
    os.rename("old", "new")
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    assert run_batch(["new/a.tif"], "copy", workers=1) == ["skipped"]
    assert run_batch([write_date("new/a.tif", 1)], "copy") == ["done"]


def test_change_with_equal_size_and_time_is_detected_without_the_summary():
    os.utime(write_date("a.tif"), (1e9, 1e9))
    run_batch(["a.tif"])
    os.remove("out/summary.jsonl")
    assert run_batch(["a.tif"]) == run_batch(["a.tif"]) == ["skipped"]
    assert len(read_summary()) == 1
    os.utime(write_date("a.tif", 1), (1e9, 1e9))
    assert run_batch(["a.tif"]) == ["done"]
    assert_current_labels("a.tif", "out/a.tif")


def test_changed_mask_or_new_sidecar_is_detected():
    mask = np.ones((64, 64), np.uint8)
    run_batch([write_date("a.tif")], mask=write_image("mask.tif", mask))
    mask[:10] = 0
    assert run_batch(["a.tif"], mask=write_image("mask.tif", mask)) == ["done"]
    assert not read_labels("out/a.tif")[:10].any()
    Path("a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><Scale>9</Scale></PAMRasterBand></PAMDataset>'
    )
    assert run_batch(["a.tif"], mask="mask.tif") == ["done"]


def test_changed_source_of_nested_vrt_is_detected():
    scene = write_vrt("outer.vrt", write_vrt("inner.vrt", write_date("a.tif")))
    assert run_batch([scene]) + run_batch([scene]) == ["done", "skipped"]
    write_date("a.tif", 1)
    assert run_batch([scene]) == ["done"]


@pytest.mark.parametrize("output", ["scene/out", "scene"])
def test_directory_scene_is_redone_for_a_new_band_but_not_for_its_own_outputs(output):
    Path("scene").mkdir()
    for index in range(2):
        write_image(f"scene/B{index}.tif", make_multispectral_image(64)[..., index])
    assert run_batch(["scene"], output, tables=True) + run_batch(["scene"], output) == ["done", "skipped"]
    write_image("scene/B2.tif", make_multispectral_image(64)[..., 2])
    assert run_batch(["scene"], output) == ["done"]


def test_added_report_uses_the_stored_model_and_keeps_modified_outputs():
    run_batch([write_date("a.tif")], tables=True)
    Path("out/a.csv").write_text("class,name\n1,water\n")
    write_image("out/a.tif", np.ones((64, 64), np.uint8))
    expected = read_outputs()
    statuses = []
    [outcome] = distseg.batch(["a.tif"], "out", k=3, tables=True, reports=True, progress=statuses.append)
    assert (outcome.status, sum("was modified" in note for note in outcome.notes)) == ("done", 2)
    assert "sweeping" not in {status.stage for status in statuses}
    assert "out of date, but was modified" in get_error(write_date("a.tif", 1))
    assert read_outputs().items() > expected.items()


@pytest.mark.parametrize("name", ["a.tif", "a.model.json", "a.csv"])
def test_file_without_a_record_is_neither_trusted_nor_replaced(name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert f"{name} exists, and no record" in get_error(write_date("a.tif"), tables=True)
    assert read_outputs() == {name: b"mine"}


def test_table_of_an_earlier_run_follows_the_new_labels():
    run_batch([write_date("a.tif")], tables=True)
    run_batch([write_date("a.tif", 1)])
    with open("out/a.csv") as file:
        pixel_counts = [int(row["pixels"]) for row in csv.DictReader(file)]
    assert pixel_counts == np.bincount(read_labels("out/a.tif").ravel())[1:].tolist()


def test_source_of_one_scene_is_not_replaced_by_the_labels_of_another():
    scenes = [write_date("a.tif"), write_vrt("b.vrt", write_date("out/a.tif", 1))]
    expected = Path("out/a.tif").read_bytes()
    assert run_batch(scenes, overwrite=True) == ["failed", "done"]
    assert Path("out/a.tif").read_bytes() == expected


def test_output_of_an_overlapping_batch_is_not_taken_for_current():
    scenes = write_dates(2)
    assert run_batch(scenes, on_scene=lambda outcome: run_batch(scenes[1:], k=2)) == ["done", "failed"]
    assert read_labels("out/d1.tif").max() == 2


def test_record_is_true_whether_or_not_the_output_is_published():
    old, new = Provenance("a", "old", ""), Provenance("a", "new", "")
    target, temporary_path = Path("a.tif"), Path("temporary")
    target.write_text("old")
    record_output(target, target, old)
    temporary_path.write_text("new content")
    record_output(target, temporary_path, new)
    assert inspect_output(target) == (old, False)
    temporary_path.replace(target)
    assert inspect_output(target) == (new, False)


@pytest.fixture
def address():
    """The server has its own process, because GDAL waits for some responses with the GIL held."""
    command = [sys.executable, Path(__file__).with_name("range_server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.terminate()


@pytest.mark.parametrize("spell_url", [str, "/vsicurl/{}".format, lambda url: f"/vsicurl?url={quote(url, safe='')}"])
def test_url_is_current_by_its_validators_and_its_credentials_are_stored_nowhere(spell_url, address, caplog):
    os.utime(write_date("a.tif"), (1e9, 1e9))
    scenes = [spell_url(f"http://user:hunter2@{address}/{name}?signature=hunter2") for name in ("a.tif", "missing.tif")]
    with caplog.at_level(logging.WARNING, "distseg"):
        outcomes = distseg.batch(scenes, "out", k=3, reports=True)
    assert [outcome.status for outcome in outcomes] == ["done", "failed"]
    texts = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    messages = [record.getMessage() for record in caplog.records if record.name == "distseg"]
    assert "hunter2" not in repr([outcomes, messages, texts])
    assert run_batch([scenes[0].replace("hunter2", "renewed")]) == ["skipped"]
    write_date("a.tif", 1)
    assert run_batch(scenes[:1]) == ["done"]
    assert_current_labels("a.tif", "out/a.tif")


@pytest.mark.parametrize("output", ["labels", "."])
def test_glob_may_include_sidecars_checksums_and_outputs(output):
    write_image("a.png", make_multispectral_image(20)[..., 0], "PNG", worldfile=True, **UTM)
    for name in ("a.json", "a.png.md5", "a.png.sha256", "SHA256SUMS", "README.txt", "a_MTL.xml"):
        Path(name).write_text("{}")
    for expected in ("done", "skipped"):
        assert run_batch(sorted(Path().glob("[!.]*")), output, tables=True) == [expected]


def test_text_grid_is_a_scene():
    scenes = discover_scenes(["a.txt", "a.prj"], Path("out"), (), InputOptions())
    assert [scene.source for scene in scenes] == ["a.txt"]


@pytest.mark.parametrize("is_distributed", [False, True])
def test_shared_model_is_that_of_all_the_valid_pixels(is_distributed, cluster):
    images = [make_multispectral_image(64, 0), make_multispectral_image(90, 1)[:, :70], make_multispectral_image(50, 2)]
    images[1][:9] = 0
    write_image("a.tif", images[0], names=BAND_NAMES)
    write_image("b.tif", images[1], names=BAND_NAMES, nodata=0)
    with rasterio.open(write_image("c.tif", images[2][..., ::-1] + 1000, names=BAND_NAMES[::-1]), "r+") as file:
        file.offsets = [-1000] * 6
    write_damaged_scene("d.tif")
    write_image("e.tif", make_multispectral_image()[..., :2])
    scenes = [f"{name}.tif" for name in "abcde"]
    scheduler = cluster.scheduler_address if is_distributed else None
    options = {"shared": True, "k": None, "k_max": 6, "scheduler": scheduler}
    assert run_batch(scenes, **options) == ["done"] * 3 + ["failed"] * 2
    points = np.concatenate([image.reshape(-1, 1, 6) for image in (images[0], images[1][9:], images[2])])
    model = distseg.Model.load("out/shared.model.json")
    expected = distseg.fit(points, k_max=6, band_axis=2)
    assert (model.k, model.pixels) == (expected.k, expected.pixels)
    np.testing.assert_array_equal(model.centres, expected.centres)
    np.testing.assert_array_equal(read_labels("out/c.tif"), expected.predict(images[2]))

    assert run_batch([*scenes, *write_dates(1)], **options) == ["skipped"] * 3 + ["failed"] * 2 + ["done"]
    assert get_fit_results(distseg.Model.load("out/shared.model.json")) == get_fit_results(model)
    with pytest.raises(distseg.InputError, match="was made with other options"):
        distseg.batch(scenes, "out", shared=True, k=2)


def test_shared_model_without_a_scene_that_is_now_readable_needs_a_decision():
    scenes = write_dates(3)
    Path("d1.tif").write_bytes(b"incomplete")
    assert run_batch(scenes, shared=True) == ["done", "failed", "done"]
    write_date("d1.tif", 1)
    with pytest.raises(distseg.InputError, match=r"fitted without d1\.tif.*overwrite=True.*apply="):
        run_batch(scenes, shared=True)
    assert run_batch(scenes, apply="out/shared.model.json") == ["skipped", "done", "skipped"]
    assert run_batch(scenes, shared=True, overwrite=True) == ["done"] * 3
    assert distseg.Model.load("out/shared.model.json").pixels == 3 * 64**2


def test_shared_model_refuses_scenes_in_different_units():
    reflectance = (make_multispectral_image(64) / 10_000).astype(np.float32)
    scenes = [*write_dates(2), write_image("other.tif", reflectance, names=BAND_NAMES)]
    with pytest.raises(distseg.InputError, match=r"other\.tif.*ignore_units"):
        run_batch(scenes, shared=True)
    assert not read_outputs()
    assert run_batch(scenes, shared=True, ignore_units=True) == ["done"] * 3


def test_shared_context_does_not_reach_from_one_scene_into_the_next():
    scenes = [write_image(f"{value}.tif", np.full((8, 8), value, np.uint8)) for value in (10, 200)]
    distseg.batch(scenes, "out", shared=True, context=3)
    assert distseg.Model.load("out/shared.model.json").sweep[2].feature_centres.tolist() == [[10, 10], [200, 200]]


def test_applied_model_labels_every_scene_and_is_part_of_the_provenance():
    model = distseg.fit(make_multispectral_image(), "model.json", k_max=6)
    scenes = write_dates(2)
    assert [outcome.k for outcome in distseg.batch(scenes, "out", apply="model.json", k=5, majority=1)] == [5, 5]
    np.testing.assert_array_equal(read_labels("out/d1.tif"), model.predict("d1.tif", k=5, majority=1))
    assert run_batch(scenes, apply=model, k=5, majority=1) == ["skipped"] * 2
    distseg.fit(make_multispectral_image(seed=1), "model.json", k_max=6, overwrite=True)
    assert "another model" in get_error("d0.tif", apply="model.json", k=5, majority=1)
    with pytest.raises(distseg.InputError, match="give only k="):
        distseg.batch(scenes, "out", apply="model.json", pca=2)


@pytest.mark.parametrize("name", BATCHES)
def test_released_directory_gains_reports_and_follows_changes(name):
    copy_stored_batch(name)
    scenes = write_batch_scenes()
    options = {"k": None} | BATCHES[name]
    expected = read_outputs(name)
    assert run_batch(scenes, name, **options, outliers="keep") == ["skipped"] * 2
    assert run_batch(scenes, name, **options, reports=True) == ["done"] * 2
    assert read_outputs(name).items() > expected.items()
    write_scene("uint16", "b.tif", seed=5)
    assert run_batch(scenes, name, **options) == ["skipped", "done"]


def test_released_directory_keeps_outputs_modified_since_and_refuses_other_options():
    copy_stored_batch("batch-separate")
    options = {"output": "batch-separate", "k": None} | BATCHES["batch-separate"]
    scenes = write_batch_scenes()
    Path("batch-separate/a.csv").write_text("edited")
    os.utime("batch-separate/a.csv", (4e9, 4e9))
    for path in scenes:
        write_scene("uint16", path, seed=5)
    assert "other options" in get_error("b.tif", **options | {"k_max": 5})
    assert run_batch(scenes, **options) == ["failed", "done"]
    assert Path("batch-separate/a.csv").read_text() == "edited"
