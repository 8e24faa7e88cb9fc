"""Runs on images with the axes z and t."""

import itertools
from pathlib import Path

import nibabel
import numpy as np
import ome_types
import oracle
import pandas as pd
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from helpers import UTM, get_fit_results, make_volume, read_pixels, write_image, write_slices
from ome_zarr_models.v04.image_label import ImageLabel
from rio_cogeo.cogeo import cog_validate
from scipy import ndimage

import distseg
from distseg import InputError

VOLUME = make_volume((12, 30, 40))
MOVIE = make_volume((3, 5, 270, 20))
CALIBRATION = {"PhysicalSizeZ": 4.0, "PhysicalSizeY": 2.0, "PhysicalSizeX": 2.0, "TimeIncrement": 1.5}


def write_movie(path="movie.ome.tif", movie=MOVIE):
    tifffile.imwrite(path, movie, photometric="minisblack", metadata={"axes": "TZYX"[-movie.ndim :], **CALIBRATION})
    return path


def compute_box_sums(values, halo):
    return ndimage.correlate(values.astype(float), np.ones([2 * radius + 1 for radius in halo]), mode="constant")


def test_fit_of_volume_equals_oracle_for_any_storage_and_executor(cluster):
    result = distseg.segment(VOLUME, stack="z", k=3)
    expected = oracle.run_sweep(VOLUME.reshape(-1, 1), 3)[3]
    np.testing.assert_array_equal(result.model.centres, np.sort(expected.centres, axis=0))
    np.testing.assert_array_equal(result.labels, oracle.compute_labels(expected).reshape(VOLUME.shape))
    zarr.create_array("volume.zarr", data=VOLUME.T, chunks=(16, 16, 5), dimension_names=("x", "y", "z"))
    tifffile.imwrite("pages.tif", VOLUME, metadata=None)
    for source, options in [
        (write_slices("slices", VOLUME), {"stack": "z", "chunks": 16}),
        (sorted(map(str, Path("slices").iterdir())), {"stack": "z"}),
        (list(VOLUME), {"stack": "z"}),
        ("pages.tif", {"stack": "z"}),
        (xr.DataArray(VOLUME, dims=("depth", "y", "x")).chunk(7), {}),
        ("volume.zarr", {"scheduler": cluster.scheduler_address}),
        ("slices", {"stack": "z", "scheduler": cluster.scheduler_address}),
    ]:
        other = distseg.segment(source, k=3, **options)
        assert get_fit_results(other.model) == get_fit_results(result.model)
        np.testing.assert_array_equal(other.labels, result.labels)


@pytest.mark.parametrize("suffix", [".ome.zarr", ".ome.tif", ".zarr"])
def test_labels_keep_axes_and_calibration(suffix):
    result = distseg.segment(write_movie(), f"labels{suffix}", k=3, chunks=256)
    distseg.write(result.labels, f"copy{suffix}")
    assert result.labels.dims == ("t", "z", "y", "x")
    for path in (f"labels{suffix}", f"copy{suffix}"):
        np.testing.assert_array_equal(read_pixels(path)[0][..., 0], result.labels)
        description = distseg.info(path)
        assert (description["z_microns"], description["microns"], description["frame_seconds"]) == (4, (2, 2), 1.5)
    if suffix == ".ome.tif":
        pixels = ome_types.from_tiff("labels.ome.tif", validate=True).images[0].pixels
        assert (pixels.size_t, pixels.size_z, pixels.size_c) == (3, 5, 1)
    if suffix == ".ome.zarr":
        ImageLabel.from_zarr(zarr.open_group("labels.ome.zarr", mode="r"))
    if suffix != ".zarr":
        overview = read_pixels(f"labels{suffix}", level=1)[0][..., 0]
        np.testing.assert_array_equal(overview, result.labels[..., ::2, ::2])


def test_convert_keeps_axes_and_valid_voxels():
    distseg.convert(write_movie(), "copy.zarr", nodata=int(MOVIE[1, 2, 3, 4]))
    values, valid = read_pixels("copy.zarr")
    np.testing.assert_array_equal(values[..., 0], MOVIE)
    np.testing.assert_array_equal(valid, MOVIE[1, 2, 3, 4] != MOVIE)
    np.testing.assert_array_equal(read_pixels("copy.zarr", select="t=1")[1], valid[1])
    assert distseg.info("copy.zarr")["z_microns"] == 4


def test_nifti_labels_have_the_voxel_size_and_follow_a_selection():
    result = distseg.segment(write_movie(), "labels.nii.gz", k=3)
    image = nibabel.load("labels.nii.gz")
    np.testing.assert_array_equal(np.asarray(image.dataobj).T, result.labels)
    np.testing.assert_allclose(image.header.get_zooms(), (0.002, 0.002, 0.004, 1.5))

    affine = np.array([[-2.0, 0, 0, 90], [0, 0, 4, -12], [0, 2, 0, 7], [0, 0, 0, 1]])
    world = xr.DataArray(0, attrs={"matrix": (affine[:3] @ np.diag([1 / 2, 1 / 2, 1 / 4, 1])).ravel().tolist()})
    labels = result.labels[0].assign_coords(world=world)
    distseg.write(labels, "whole.nii")
    distseg.write(labels[1::2, 10:, 3:], "part.nii")
    np.testing.assert_allclose(nibabel.load("part.nii").affine, nibabel.load("whole.nii").slicer[3:, 10:, 1::2].affine)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "labels.png"}, "cannot hold the planes along t and z"),
        ({"output": "labels.tif"}, "cannot hold the planes along z .* select='z=0'"),
        ({"confidence": "confidence.tif"}, "cannot hold the planes along z"),
        ({"majority": 30}, "majority=30 spans 115,351 voxels"),
        ({"min_area": "5um2"}, "is measured in mm3"),
        ({"pixel_size": "2"}, "pixel_size='2' is invalid"),
        ({"mask": VOLUME}, "is not a pyramid level"),
        ({"mask": MOVIE[0, :4] > 0}, "has 4 planes along z, but .* 5 planes along z"),
    ],
)
def test_segment_refuses_before_the_fit(options, message):
    statuses = []
    with pytest.raises(InputError, match=message):
        distseg.segment(write_movie(), k=3, progress=statuses.append, **options)
    assert statuses == []


@pytest.mark.parametrize(("pixel_size", "z_radius"), [("1um", 2), ("2um,1um,1um", 1), ("9um,1um,1um", 0)])
def test_neighbourhoods_span_slices_by_distance_and_never_dates(pixel_size, z_radius):
    movie = MOVIE[:2, :, :24].copy()
    movie[0, 2, 5:9, 3:8] = 0
    source = xr.DataArray(movie, dims=("t", "z", "y", "x"))
    options = {"pixel_size": pixel_size, "nodata": 0}
    halo = (0, z_radius, 2, 2)
    valid = movie > 0
    means = compute_box_sums(movie, halo) / compute_box_sums(valid, halo).clip(1)
    result = distseg.segment(source, k=3, context=2, **options)
    labels = result.labels.values
    expected = [[movie[labels == label].mean(), means[labels == label].mean()] for label in (1, 2, 3)]
    np.testing.assert_allclose(result.model.sweep[3].feature_centres, expected, rtol=1e-7)

    votes = np.stack([compute_box_sums(labels == label, halo) for label in (1, 2, 3)])
    own_votes = np.take_along_axis(votes, labels.clip(1)[None] - 1, 0)[0]
    majority = np.where(valid & (own_votes < votes.max(axis=0)), votes.argmax(axis=0) + 1, labels)
    for chunked in (source, source.chunk(z=2, y=9)):
        np.testing.assert_array_equal(result.model.predict(chunked, majority=2, chunks=11, **options), majority)


def test_spatial_measures_z_in_the_unit_of_the_plane():
    volume = np.ones((8, 6, 20), np.uint16)
    thick = distseg.segment(volume, stack="z", pixel_size="9um,1um,1um", k=2, spatial=1)
    assert thick.model.features[-3:] == ["z", "y", "x"]
    np.testing.assert_array_equal(thick.labels.std(("y", "x")), 0)
    thin = distseg.segment(volume, stack="z", pixel_size="0.1um,1um,1um", k=2, spatial=1)
    np.testing.assert_array_equal(thin.labels.std("z"), 0)
    with pytest.raises(InputError, match="has no z axis"):
        thick.model.predict(volume[0])


def test_table_has_volumes_for_each_frame_and_class():
    result = distseg.segment(write_movie(), k=3, table="table.csv", chunks=256)
    table = pd.read_csv("table.csv")
    labels = result.labels.values
    assert list(zip(table["t"], table["class"], strict=True)) == list(itertools.product(range(3), (1, 2, 3)))
    for row in table.to_dict("records"):
        values = MOVIE[row["t"]][labels[row["t"]] == row["class"]]
        assert row["pixels"] == len(values)
        expected = len(values) * 16e-9, len(values) / MOVIE[0].size, values.mean()
        assert (row["volume_mm3"], row["share"], row["mean_band_1"]) == pytest.approx(expected)


def test_min_area_connects_slices_but_not_frames():
    movie = np.full((2, 4, 8, 8), 100, np.uint16)
    movie[0, :, 2, 2] = movie[:, 1:3, 5, 5] = 900
    labels = distseg.segment(write_movie(movie=movie), k=2, min_area="48um3", outliers="keep").labels.values
    assert np.argwhere(labels == 2).tolist() == [[0, z, 2, 2] for z in range(4)]


def test_map_outputs_cover_every_plane():
    import geopandas
    import shapely

    zones = geopandas.GeoDataFrame(geometry=[shapely.box(0, 0, 10, 6)])
    result = distseg.segment(
        write_movie(movie=MOVIE[:2, :2, :12]),
        "labels.ome.zarr",
        k=3,
        zones=zones,
        polygons="regions.gpkg",
        confidence="confidence.ome.tif",
        painted="painted.ome.tif",
    )
    labels = result.labels.values
    assert result.table["pixels"].tolist() == [(frame[:, :6, :10] == c).sum() for frame in labels for c in (1, 2, 3)]
    pixel_counts = result.polygons.groupby(["t", "z", "class"])["pixels"].sum()
    assert pixel_counts.to_dict() == {(t, z, c): (labels[t, z] == c).sum() for t, z, c in pixel_counts.index}
    assert result.polygons["area_mm2"].sum() == pytest.approx(labels.size * 4e-6)
    np.testing.assert_array_equal(tifffile.imread("painted.ome.tif"), result.model.centres.round()[labels - 1, 0])
    assert tifffile.imread("confidence.ome.tif").shape == labels.shape
    assessment = distseg.assess("labels.ome.zarr", result.labels[0])
    assert assessment.overall_accuracy == pytest.approx((labels == labels[0]).mean())
    with pytest.raises(InputError, match="describes one plane"):
        distseg.assess("labels.ome.zarr", zones)


def test_mask_applies_to_the_planes_that_it_lacks():
    path = write_movie()
    mask = MOVIE[0] > 5000
    np.testing.assert_array_equal(read_pixels(path, mask=mask)[1], np.broadcast_to(mask, MOVIE.shape))
    np.testing.assert_array_equal(read_pixels(path, mask=mask[1])[1], np.broadcast_to(mask[1], MOVIE.shape))
    mask_path = write_movie("mask.ome.tif", (MOVIE > 5000).astype(np.uint8))
    np.testing.assert_array_equal(read_pixels(path, mask=mask_path, select="z=2")[1], MOVIE[:, 2] > 5000)


def test_geotiff_has_a_band_for_each_date():
    dates = ["2023-05-01", "2023-06-11", "2023-07-02"]
    paths = [
        write_image(f"{name}_{date}.tif", VOLUME[4 * index], **UTM)
        for index, (name, date) in enumerate(zip("cab", dates, strict=True))
    ]
    result = distseg.segment(sorted(paths), "labels.tif", stack="t", k=3)
    np.testing.assert_array_equal(result.labels["t"], np.array(dates, "datetime64[us]"))
    assert result.table["t"].tolist() == np.repeat(dates, 3).tolist()
    assert cog_validate("labels.tif", strict=True, quiet=True) == (True, [], [])
    with rasterio.open("labels.tif") as file:
        assert (list(file.descriptions), file.transform, file.nodata) == (dates, UTM["transform"], 0)
        np.testing.assert_array_equal(file.read(), result.labels)
    distseg.write(result.labels, "labels.zarr")
    with xr.open_zarr("labels.zarr") as stored:
        np.testing.assert_array_equal(stored["t"], result.labels["t"])
    distseg.write(result.labels, "labels.ome.zarr")
    for path in ("labels.tif", "labels.zarr", "labels.ome.zarr"):
        assert distseg.info(path)["times"] == [f"{date}T00:00:00" for date in dates]
        np.testing.assert_array_equal(read_pixels(path, select="t=1")[0][..., 0], result.labels[1])


def test_batch_fits_one_model_on_volumes_of_different_depths():
    paths = [write_movie("a.ome.tif", VOLUME[:7]), write_movie("b.ome.tif", VOLUME[7:])]
    outcomes = distseg.batch(paths, "out", shared=True, k=3, confidence=True)
    assert [outcome.status for outcome in outcomes] == ["done"] * 2
    assert tifffile.imread("out/b.confidence.ome.tif").shape == VOLUME[7:].shape
    labels = np.concatenate([tifffile.imread(f"out/{path}") for path in paths])
    np.testing.assert_array_equal(labels, distseg.segment(VOLUME, stack="z", k=3).labels)
    assert [outcome.status for outcome in distseg.batch(paths, "out", shared=True, k=3)] == ["skipped"] * 2


def test_directory_of_slices_needs_stack_and_ignores_outputs():
    write_slices("slices", VOLUME)
    with pytest.raises(InputError, match=r"stack='z' for a volume .* list the files to use them as bands"):
        distseg.info("slices")
    np.testing.assert_array_equal(read_pixels("slices", stack="z", select="z=10")[0][..., 0], VOLUME[10])
    np.testing.assert_array_equal(read_pixels(VOLUME, stack="z", select="z=10")[0][..., 0], VOLUME[10])
    distseg.segment("slices", "slices/labels.ome.tif", stack="z", k=2)
    assert distseg.info("slices", stack="z")["shape"] == list(VOLUME.shape)
    tifffile.imwrite("slices/slice_99.tif", VOLUME[0, 1:])
    with pytest.raises(InputError, match=r"slice_99.tif has the shape \(29, 40\)"):
        distseg.info("slices", stack="z")
