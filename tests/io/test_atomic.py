"""No data is lost, and nothing unfinished looks finished."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
import zarr
from helpers import UTM, make_multispectral_image, read_labels, write_image

import distseg
from distseg.io.atomic import write_atomically

LABELS = np.arange(400, dtype=np.uint16).reshape(20, 20) % 3


def fail_on_progress(status):
    raise AssertionError("the work began")


def read_files(excluded_directory=None):
    return {
        path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and excluded_directory not in path.parts
    }


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def write_vrt(path, source):
    Path(path).write_text(
        '<VRTDataset rasterXSize="96" rasterYSize="96"><VRTRasterBand dataType="UInt16" band="1"><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>'
    )
    return path


@pytest.mark.parametrize("existing", ["labels.tif", "labels.model.json"])
def test_existing_output_is_refused_before_the_work(existing):
    Path(existing).write_text("mine")
    with pytest.raises(distseg.InputError, match=f"{existing} exists; pass overwrite=True"):
        distseg.segment(make_multispectral_image(), "labels.tif", progress=fail_on_progress)
    assert (os.listdir(), Path(existing).read_text()) == ([existing], "mine")


def test_output_created_during_the_run_is_not_replaced():
    with pytest.raises(distseg.InputError, match="exists"):
        distseg.write(LABELS, "labels.tif", progress=lambda status: Path("labels.tif").write_text("mine"))
    assert read_files() == {Path("labels.tif"): b"mine"}


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_input_is_never_replaced(create_link):
    create_link(write_image("a.tif", make_multispectral_image()), "alias.tif")
    rasterio.shutil.copy("a.tif", "a.vrt", driver="VRT")
    for source, output in [
        ("a.tif", "./a.tif"),
        ("a.tif", "alias.tif"),
        ("a.vrt", "a.tif"),
        (distseg.open_raster("a.tif"), "a.tif"),
    ]:
        with pytest.raises(distseg.InputError, match="is the input"):
            distseg.segment(source, output, overwrite=True)
    with pytest.raises(distseg.InputError, match="is the input"):
        distseg.write(distseg.segment("a.tif", k=2).labels, "a.tif", overwrite=True)


def test_source_of_nested_vrt_is_never_replaced():
    outer = write_vrt("outer.vrt", write_vrt("inner.vrt", write_image("a.tif", make_multispectral_image())))
    with pytest.raises(distseg.InputError, match="is the input"):
        distseg.segment(outer, "a.tif", overwrite=True)


def test_input_named_like_a_sidecar_of_the_output_is_not_deleted():
    mask = write_image("labels.tif.msk", np.ones((96, 96), np.uint8))
    with pytest.raises(distseg.InputError, match="is the input"):
        distseg.segment(make_multispectral_image(), "labels.tif", mask=mask)


@pytest.mark.parametrize("output", ["a.zarr", "a.zarr/image/b.zarr"])
def test_store_that_overlaps_the_input_is_refused(output):
    zarr.create_group("a.zarr").create_array("image", data=make_multispectral_image())
    with pytest.raises(distseg.InputError, match="is the input"):
        distseg.segment("a.zarr/image", output, overwrite=True)


def add_array(path, name):
    zarr.open_group(path, mode="a", zarr_format=2, use_consolidated=False).create_array(name, data=np.arange(3))


def test_overwrite_refuses_directories_with_foreign_content():
    Path("documents.zarr").mkdir()
    Path("documents.zarr/thesis.txt").touch()
    zarr.create_group("version3.zarr").create_array("measurements", data=np.arange(3))
    add_array("lookalike.zarr", "labels")
    for name in ("extended.zarr", "annotated.zarr", "extended.ome.zarr"):
        distseg.write(LABELS, name)
    add_array("extended.zarr", "image")
    add_array("extended.ome.zarr", "measurements")
    Path("annotated.zarr/labels/notes.txt").touch()
    expected = read_files()
    for output in os.listdir():
        with pytest.raises(distseg.InputError, match="holds files that distseg did not write"):
            distseg.write(LABELS, output, overwrite=True)
    assert read_files() == expected


def test_overwrite_replaces_own_stores_including_those_of_release_0_2():
    distseg.convert(write_image("a.tif", make_multispectral_image(), nodata=0, **UTM), "copy.zarr")
    distseg.write(LABELS, "released.ome.zarr")
    attributes = json.loads(Path("released.ome.zarr/.zattrs").read_text())
    del attributes["software"]
    Path("released.ome.zarr/.zattrs").write_text(json.dumps(attributes))
    Path("empty.zarr").mkdir()
    for output, array_name in [("copy.zarr", "labels"), ("released.ome.zarr", "0"), ("empty.zarr", "labels")]:
        distseg.write(LABELS + 1, output, overwrite=True)
        np.testing.assert_array_equal(zarr.open_array(f"{output}/{array_name}"), LABELS + 1)
    assert not Path("copy.zarr/image").exists()


@pytest.mark.parametrize("output", ["labels.tif", "labels.zarr", "labels.png"])
def test_failed_run_leaves_the_old_output_and_only_its_checkpoint(output):
    distseg.segment(make_multispectral_image(), output, k=2)
    expected = read_files()

    def interrupt_labelling(status):
        if status.stage == "labelling" and status.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        distseg.segment(make_multispectral_image(), output, k=3, overwrite=True, progress=interrupt_labelling)
    assert read_files("checkpoint") == expected
    distseg.segment(make_multispectral_image(), output, k=3, overwrite=True)
    assert read_labels(output).max() == 3
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("is_modified", [False, True])
def test_output_of_a_run_stopped_while_publishing_is_replaced_unless_modified(is_modified):
    def write_outputs():
        with write_atomically([Path("first"), Path("second")], overwrite=False) as outputs:
            for output in outputs:
                output.path.write_text("new")

    Path("second.ovr").mkdir()  # Removing this sidecar fails after the first output is published.
    with pytest.raises(OSError, match=r"second\.ovr"):
        write_outputs()
    Path("second.ovr").rmdir()
    if is_modified:
        os.utime("first", (1e9, 1e9))
        with pytest.raises(distseg.InputError, match="first exists"):
            write_outputs()
    else:
        write_outputs()
        assert sorted(os.listdir()) == ["first", "second"]


@pytest.mark.parametrize("name", ["a b #1 ?%20 {x}", "日本語 é", "zip:a!b", "a::b", "-dash"])
@pytest.mark.parametrize("suffix", [".tif", ".zarr", ".png", ".ome.tif"])
def test_unusual_file_names_are_written_and_read_back(name, suffix):
    Path(name).mkdir()
    distseg.segment(make_multispectral_image(), f"{name}/{name}{suffix}", k=3)
    assert distseg.fit(f"{name}/{name}{suffix}").k == 3


def test_overwrite_removes_the_old_sidecars():
    distseg.segment(write_image("a.tif", make_multispectral_image(), **UTM), "labels.png", k=2)
    assert Path("labels.png.aux.xml").exists()
    distseg.segment(make_multispectral_image(), "labels.png", k=2, overwrite=True)
    assert distseg.info("labels.png")["crs"] is None


def test_new_outputs_get_the_default_mode():
    distseg.segment(make_multispectral_image(), "labels.zarr", k=2)
    Path("directory").mkdir()
    Path("file").touch()
    assert get_mode("labels.zarr") == get_mode("labels.zarr/labels") == get_mode("directory")
    assert get_mode("labels.model.json") == get_mode("labels.zarr/labels/0.0") == get_mode("file")


@pytest.mark.parametrize(("output", "mode"), [("a.tif", 0o600), ("a.png", 0o440), ("a.zarr", 0o700)])
def test_overwrite_keeps_the_mode(output, mode):
    labels = distseg.segment(write_image("scene.tif", make_multispectral_image(), **UTM), k=2).labels
    distseg.write(labels, output)
    os.chmod(output, mode)
    distseg.write(labels, output, overwrite=True)
    assert set(map(get_mode, Path().glob("a.*"))) == {mode}


def test_model_save_replaces_other_content_only_with_overwrite():
    first, second = (distseg.fit(make_multispectral_image(), k=k) for k in (2, 3))
    first.save("model.json")
    first.save("model.json")
    with pytest.raises(distseg.InputError, match="exists; pass overwrite=True"):
        second.save("model.json")
    assert distseg.Model.load("model.json").k == 2
    second.save("model.json", overwrite=True)
    assert distseg.Model.load("model.json").k == 3


@pytest.mark.parametrize(
    "output", ["https://host/a.tif", "s3://key:hunter2@bucket/a.tif", "s3://a.tif", "s3://b//a.tif"]
)
def test_unsupported_output_url_is_refused(output):
    with pytest.raises(distseg.InputError, match="cannot be an output") as caught:
        distseg.write(LABELS, output)
    assert "hunter2" not in str(caught.value)
