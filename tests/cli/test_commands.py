import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import UTM, find_free_port, make_multispectral_image, make_rgb_image, read_labels, run_cli, write_image


@pytest.fixture(autouse=True)
def write_scene():
    write_image("scene.tif", make_multispectral_image(), **UTM)


def test_segment_prints_sweep_table_and_reason():
    process = run_cli("segment", "scene.tif", "-o", "labels.tif", "--k-max", 9)
    k = json.loads(Path("labels.model.json").read_text())["k"]
    [chosen] = [line for line in process.stdout.splitlines() if "chosen" in line]
    assert (process.returncode, int(chosen.split()[0])) == (0, k)
    assert f"K = {k} (modified): it has the smallest validity" in process.stdout
    assert "sweeping" in process.stderr


def test_segment_json_is_only_standard_output():
    summary = json.loads(run_cli("segment", "scene.tif", "-o", "labels.tif", "-k", 4, "--sample", 999, "--json").stdout)
    assert (summary["k"], summary["rule"], summary["pixels"]) == (4, "fixed", 96 * 96)
    assert "sampled" in summary["notes"][0]
    last = summary["sweep"][-1]
    assert last.keys() >= {"k", "centres", "counts", "iterations", "validity", "score"}
    assert last["centres"] == sorted(last["centres"], key=sum)


def test_fit_then_apply_equals_segment():
    assert run_cli("fit", "scene.tif", "-o", "model.json", "--k-max", 9, "--quiet").stdout == ""
    assert run_cli("apply", "model.json", "scene.tif", "-o", "applied.tif", "-k", 8, "--quiet").stderr == ""
    run_cli("segment", "scene.tif", "-o", "direct.tif", "-k", 8)
    np.testing.assert_array_equal(read_labels("applied.tif"), read_labels("direct.tif"))


def test_info_describes_converted_store():
    assert run_cli("convert", "scene.tif", "-o", "copy.zarr", "--bands", "4,3").returncode == 0
    assert "UTM zone 33N" in run_cli("info", "copy.zarr").stdout
    summary = json.loads(run_cli("info", "copy.zarr", "--json").stdout)
    assert (summary["width"], len(summary["bands"]), summary["transform"]) == (96, 2, list(UTM["transform"])[:6])


def test_demo_selects_six_classes():
    assert json.loads(run_cli("demo", "-o", "out", "--json").stdout)["k"] == 6
    np.testing.assert_array_equal(read_labels("out/labels.png"), read_labels("out/labels.tif"))
    assert "6 classes" in Path("out/report.html").read_text("utf-8")
    assert run_cli("demo", "-o", "out").returncode == 2


def test_batch_continues_after_bad_scene_and_skips_current_outputs():
    Path("bad.png").write_text("no image")
    arguments = ["batch", "bad.png", "scene.tif", "-o", "out", "-k", 3, "--json"]
    process = run_cli(*arguments)
    assert (process.returncode, [json.loads(line)["status"] for line in process.stdout.splitlines()]) == (
        3,
        ["failed", "done"],
    )
    write_image("bad.png", make_rgb_image(), "PNG")
    process = run_cli(*arguments)
    assert (process.returncode, [json.loads(line)["status"] for line in process.stdout.splitlines()]) == (
        0,
        ["done", "skipped"],
    )
    assert "would both become" in run_cli("batch", "scene.tif", "scene.png", "-o", "out").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.tif -o a.tif", "missing.tif does not exist"),
        ("text.tif -o a.tif", "text.tif is not in a format that distseg reads"),
        ("scene.tif", "Missing option '-o'"),
        ("scene.tif -o a.jpg", "end it with .tif"),
        ("scene.tif -o scene.tif --overwrite", "is the input"),
        ("scene.tif -o text.tif", "exists; pass --overwrite"),
        ("scene.tif -o nowhere/a.tif", "cannot be written"),
        ("scene.tif -o text.tif/a.tif", "cannot be written"),
        ("scene.tif -o a.tif -k 0", "-k 0 is invalid; use an integer from 1 to 1000"),
        ("scene.tif -o a.tif -k many", "not a valid integer"),
        ("scene.tif -o a.tif -k 9 --k-max 5", "-k 9 exceeds --k-max 5"),
        ("scene.tif -o a.tif --k-min 30", "--k-min 30 exceeds"),
        ("scene.tif -o a.tif --kmax 5", "--k-max"),
        ("scene.tif -o a.tif --memory-limit lots", "--memory-limit lots is invalid; use a size"),
        ("scene.tif -o a.tif --memory-limit 50MB", "needs at least"),
        ("scene.tif -o a.tif --nodata nothing", "--nodata nothing is invalid"),
        ("scene.tif -o a.tif --select t", "such as t=0,z=3"),
        ("scene.tif -o a.tif --work-dir nowhere", "--work-dir nowhere is invalid"),
    ],
)
def test_segment_reports_bad_input_in_one_line(arguments, message):
    Path("text.tif").write_text("no image")
    process = run_cli("segment", *arguments.split())
    assert (process.returncode, process.stdout, len(process.stderr.splitlines())) == (2, "", 1)
    assert message in process.stderr
    assert sorted(os.listdir()) == ["scene.tif", "text.tif"]


@pytest.mark.slow
def test_fit_reports_unreachable_scheduler():
    process = run_cli("fit", "scene.tif", "-o", "a.json", "--scheduler", f"tcp://127.0.0.1:{find_free_port()}")
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)


def start_long_run(*options, **streams):
    write_image("large.tif", make_multispectral_image(512))
    return subprocess.Popen(
        [sys.executable, "-m", "distseg", "segment", "large.tif", "-o", "a.tif", "-k", "999", *options], **streams
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_leaves_only_checkpoint(number):
    def restore_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start_long_run(stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint) as run:
        next(line for line in run.stderr if "sweeping" in line)
        run.send_signal(number)
        assert "Traceback" not in run.stderr.read()
    remaining_files = sorted(
        path.name for path in Path().rglob("*") if path.is_file() and "checkpoint" not in path.parts
    )
    assert (run.returncode, remaining_files) == (128 + number, ["large.tif", "scene.tif"])


@pytest.mark.slow
def test_ctrl_c_does_not_make_local_workers_print_tracebacks():
    config = Path(__file__).parents[2] / "cluster_configs/local.yaml"
    restore_sigint = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with start_long_run("--cluster", config, stderr=subprocess.PIPE, text=True, **restore_sigint) as run:
        next(line for line in run.stderr if "sweeping" in line)
        os.killpg(run.pid, signal.SIGINT)
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == 130


def test_terminal_shows_k_iteration_and_remaining_time():
    primary_descriptor, secondary_descriptor = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    # An estimate needs 1% of the sweep, which a smaller K reaches sooner.
    with start_long_run("-k", "100", stderr=secondary_descriptor, env=environment) as run:
        os.close(secondary_descriptor)
        terminal_output = b""
        try:
            while b" left" not in terminal_output or b"K = " not in terminal_output:
                terminal_output += os.read(primary_descriptor, 4096)
        finally:
            run.kill()
            os.close(primary_descriptor)
    assert b", iteration " in terminal_output


def test_cli_import_loads_no_heavy_library():
    script = "import sys, distseg.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "numba", "dask", "rasterio", "zarr", "xarray"} & set(loaded)
