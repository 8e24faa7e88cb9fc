import json
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    UTM,
    get_fit_results,
    make_multispectral_image,
    make_rgb_image,
    make_volume,
    read_labels,
    run_cli,
    write_image,
    write_slices,
)

import distseg
from distseg.pipeline.preparation import MIN_CHECKPOINT_SECONDS


def interrupt_run(image, stage, k=None, save_points=False, /, **options):
    """Stop a run when it reaches `stage` and `k`. With `save_points`, reading is slow enough to be checkpointed."""

    def handle_status(status):
        if save_points and status[:2] == ("reading", 0):
            time.sleep(MIN_CHECKPOINT_SECONDS)
        if (status.stage, status.k) == (stage, k):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        distseg.segment(image, "labels.tif", progress=handle_status, **options)


def resume_run(image, **options):
    """Return the result, and the stages and Ks that were worked on."""
    steps = set()
    result = distseg.segment(
        image, "labels.tif", progress=lambda status: steps.add(status.k or status.stage), **options
    )
    assert not list(Path().rglob(".distseg*"))
    expected = distseg.segment(image, **options)
    assert result.model.to_json() == expected.model.to_json()
    np.testing.assert_array_equal(read_labels("labels.tif"), expected.labels)
    return result, steps


@pytest.mark.parametrize(
    ("divisor", "options"),
    [
        (None, {"init": "kmeans++", "index": "silhouette"}),
        (None, {"pca": 2, "context": 1, "clip": 1}),
        (3, {"sample": 3000}),
        (3, {"pca": 2, "context": 1, "clip": 1}),
    ],
    ids=str,
)
def test_run_resumes_from_the_saved_points_and_the_last_k(divisor, options):
    image = make_multispectral_image(64)
    interrupt_run(write_image("a.tif", image / divisor if divisor else image), "sweeping", 6, True, k_max=7, **options)
    result, steps = resume_run("a.tif", k_max=7, **options)
    assert not steps & {"reading", 2, 3, 4, 5}
    assert result.notes[-1] == "Resumed from a checkpoint: the sweep is done up to K = 5."


def test_sweep_of_an_array_resumes_on_a_file_with_the_same_pixels():
    interrupt_run(make_multispectral_image(), "sweeping", 5, k=6)
    assert resume_run(write_image("a.tif", make_multispectral_image()), k=6, chunks=40)[1] & {2, 3, 4, 5, 6} == {5, 6}


@pytest.mark.slow
def test_histogram_in_a_work_directory_resumes_on_a_cluster(cluster):
    Path("work").mkdir()
    options = {"k": 4, "space": "lab", "work_dir": "work"}
    interrupt_run(write_image("a.tif", make_rgb_image(1100)), "sweeping", 3, True, workers=8, **options)
    assert list(Path("work").rglob("*.points"))
    assert "counting" not in resume_run("a.tif", scheduler=cluster.scheduler_address, **options)[1]


@pytest.mark.parametrize("next_run", ["resume", "apply"])
def test_stopped_run_names_its_work_directory_and_any_next_run_removes_it(next_run, caplog):
    for name in ("first", "second"):
        Path(name).mkdir()
    with caplog.at_level(logging.WARNING):
        interrupt_run(write_image("a.tif", make_multispectral_image()), "sweeping", 3, True, k=4, work_dir="first")
    [directory] = Path("first").absolute().iterdir()
    assert str(directory) in caplog.text
    assert not directory.stat().st_mode & 0o077
    if next_run == "resume":
        assert "reading" not in resume_run("a.tif", k=4, work_dir="second")[1]
    else:
        distseg.apply(distseg.fit("a.tif", k=2), "a.tif", "labels.tif")
    assert not list(Path().rglob(".distseg*"))


def test_finished_fit_is_not_repeated():
    interrupt_run(write_image("a.tif", make_multispectral_image()), "labelling", k_max=5)
    assert resume_run("a.tif", k_max=5)[1] == {"labelling"}


def test_run_on_a_stack_resumes_the_sweep_and_then_the_labelling():
    write_slices("frames", make_volume((6, 20, 600)))
    options = {"stack": "t", "k": 4, "chunks": 256, "context": 1, "majority": 1, "table": "labels.csv"}
    distseg.segment("frames", "labels.tif", **options)
    expected = {path: path.read_bytes() for path in Path().glob("labels.*")}
    for path in expected:
        path.unlink()
    interrupt_run("frames", "sweeping", 4, True, **options)
    statuses = []
    interrupt_run("frames", "overviews", **options)
    min(Path().rglob("*.segment")).unlink()
    result = distseg.segment("frames", "labels.tif", progress=statuses.append, **options)
    assert not {status.stage for status in statuses} & {"reading", "sweeping"}
    assert re.fullmatch(r"Resumed from a checkpoint: labelling is done for [1-9]\d* of \d+ chunks.", result.notes[-1])
    assert {path: path.read_bytes() for path in Path().glob("labels.*")} == expected


def test_labelling_resumes_with_identical_labels_table_and_report():
    write_image("a.tif", np.tile(make_multispectral_image(), (11, 11, 1)), **UTM)
    options = {"k": 3, "sample": 2000, "chunks": 256, "majority": 1, "table": "labels.csv", "report": "labels.html"}
    distseg.segment("a.tif", "labels.tif", **options)
    expected = {path: path.read_bytes() for path in Path().glob("labels.*")}
    for path in expected:
        path.unlink()
    interrupt_run("a.tif", "overviews", **options)
    for record_path in sorted(Path().rglob("*.segment"))[:5]:  # This is the state after a kill at 80%.
        record_path.unlink()
    result = distseg.segment("a.tif", "labels.tif", **options)
    assert result.notes[-1] == "Resumed from a checkpoint: labelling is done for 20 of 25 chunks."
    assert {path: path.read_bytes() for path in Path().glob("labels.*")} == expected


@pytest.mark.parametrize("change", [{"k": 2}, {"majority": 1}, {"table": "a.csv"}, {"nodata": 1}], ids=str)
def test_labelling_with_other_options_starts_again(change):
    write_image("a.tif", np.tile(make_multispectral_image(), (9, 9, 1)))
    model = distseg.fit(make_multispectral_image(), k_max=3)

    def interrupt_overviews(status):
        if status.stage == "overviews":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        distseg.apply(model, "a.tif", "labels.tif", k=3, chunks=256, progress=interrupt_overviews)
    assert len(list(Path().rglob("*.segment"))) == 16
    result = distseg.apply(model, "a.tif", "labels.tif", **{"k": 3, "chunks": 256} | change)
    assert not any(note.startswith("Resumed") for note in result.notes)


@pytest.mark.parametrize("stage", [("sweeping", 4), ("labelling", None)])
@pytest.mark.parametrize("change", ["a.tif", "mask.tif", {"bands": "1,2"}, {"init": "random"}, {"standardize": True}])
def test_checkpoint_of_other_input_or_options_is_not_used(stage, change, caplog):
    image = make_multispectral_image()
    mask = np.ones((96, 96), np.uint8)
    options = {"k_max": 5, "mask": write_image("mask.tif", mask)}
    save_points = stage[0] == "sweeping" and change in ("a.tif", "mask.tif", {"standardize": True})
    interrupt_run(write_image("a.tif", image), *stage, save_points, **options)
    if isinstance(change, str):
        status = os.stat(change)
        image[5, 5, 0] += 1
        mask[5, 5] = 0
        write_image(change, mask if change == "mask.tif" else image)
        os.utime(change, ns=(status.st_atime_ns, status.st_mtime_ns))
    with caplog.at_level(logging.WARNING):
        assert 2 in resume_run("a.tif", **options, **({} if isinstance(change, str) else change))[1]
    assert "Resumed" not in caplog.text


def test_damaged_checkpoint_is_redone():
    interrupt_run(write_image("a.tif", make_multispectral_image()), "sweeping", 6, True, k_max=6)
    next(Path().rglob("*k4.entry")).write_text("")
    with next(Path().rglob("*.points")).open("r+b") as file:
        file.write(b"\xff" * 8)
    assert resume_run("a.tif", k_max=6)[1] & {"reading", 3, 4} == {"reading", 4}


def test_second_run_with_the_same_output_is_refused():
    processes = []

    def start_second_run(status):
        if status.k == 3 and not processes:
            processes.append(run_cli("segment", "a.tif", "-o", "labels.tif", "-k", 2, "--overwrite"))

    write_image("a.tif", make_multispectral_image())
    result = distseg.segment("a.tif", "labels.tif", k=4, progress=start_second_run)
    assert (processes[0].returncode, "another run is writing" in processes[0].stderr) == (2, True)
    np.testing.assert_array_equal(read_labels("labels.tif"), result.labels)


@pytest.fixture
def small_disk():
    Path("disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", "disk"], check=False).returncode:
        pytest.skip("needs to mount a small disk")
    yield Path("disk")
    subprocess.run(["umount", "disk"], check=True)


@pytest.mark.parametrize("suffix", [".tif", ".zarr", ".png"])
def test_full_disk_is_named_and_the_run_resumes_with_free_space(small_disk, suffix):
    output = small_disk / f"labels{suffix}"
    filler = small_disk / "filler"
    expected = distseg.segment(write_image("a.tif", make_multispectral_image(300), **UTM), f"expected{suffix}", k=5)
    for free_bytes in range(0, 2**20, 4096):  # The disk fills at every point of the run.
        filler.unlink(missing_ok=True)
        filler.write_bytes(bytes(max(0, shutil.disk_usage(small_disk).free - free_bytes)))
        try:
            result = distseg.segment("a.tif", output, k=5)
            break
        except distseg.RunError as error:
            assert re.search("the disk of .* is full; free some space", str(error))
            assert [path.name for path in small_disk.glob("[!.]*")] == ["filler"]
    assert get_fit_results(result.model) == get_fit_results(expected.model)
    assert result.notes[-1] == "Resumed from a checkpoint: the fit is done."
    np.testing.assert_array_equal(read_labels(output), read_labels(f"expected{suffix}"))
    assert distseg.info(output)["crs"]


def test_json_output_reports_the_resumption():
    interrupt_run(write_image("a.tif", make_multispectral_image()), "sweeping", 4, k_max=5)
    process = run_cli("segment", "a.tif", "-o", "labels.tif", "--k-max", 5, "--json")
    assert json.loads(process.stdout)["notes"][0].startswith("Resumed")


@pytest.mark.slow
def test_killed_runs_and_workers_end_with_identical_outputs():
    script = Path(__file__).parents[2] / "scripts" / "faults.py"
    write_image("a.tif", make_multispectral_image(1000))
    command = [sys.executable, script, "a.tif", "--k-max", "6", "--chunks", "256", "--faults", "6"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.stdout.endswith("All 6 ended with identical outputs.\n"), process.stdout + process.stderr


@pytest.mark.slow
def test_run_succeeds_with_read_only_installation_and_home():
    """A file in place of each cache directory stops even root from writing."""
    shutil.copytree(Path(distseg.__file__).parent, "distseg", ignore=shutil.ignore_patterns("__pycache__"))
    for directory in [*(path.parent for path in Path("distseg").rglob("__init__.py")), Path()]:
        (directory / "__pycache__").touch()
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], os.path.abspath("__pycache__")) | {"NUMBA_CACHE_DIR": ""}
    write_image("a.tif", make_multispectral_image())
    process = run_cli("segment", "a.tif", "-o", "b.tif", "-k", 3, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
