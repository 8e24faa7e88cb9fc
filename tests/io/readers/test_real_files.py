"""Real files, with default options."""

import numpy as np
import pytest
import rasterio
import rioxarray
import tifffile
from helpers import read_labels, read_pixels

import distseg

RGB = "red green blue"
S2 = "B02 B03 B04 B08 B11 B12"
LANDSAT = " ".join(f"B{number}" for number in range(1, 12))

# Each value holds the band names or the band count, and the valid pixel count.
EXPECTED = {
    "classic/jet_4.2.05.tiff": (RGB, 512 * 512),
    "classic/mandrill_4.2.03.tiff": (RGB, 512 * 512),
    "classic/peppers_4.2.07.tiff": (RGB, 512 * 512),
    "formats/bgra_uint16.tif": ("blue green red", 127_316),
    "formats/byte.tif": (1, 400),
    "formats/envi_bil.img": (S2, 80 * 96),
    "formats/float32_nan_2x3.tif": (1, 5),
    "formats/float32_nodata_huge.tif": (1, 98),
    "formats/float64_nan_declared.tif": (1, 46_464),
    "formats/float64_nan_undeclared.tif": (1, 46_464),
    "formats/gcps_only.tif": (1, 60),
    "formats/gdal_6band.zarr": (6, 80 * 96),
    "formats/gdal_byte.zarr": (1, 400),
    "formats/goes_geostationary_mask.tif": (RGB, 230_052),
    "formats/int16_nodata_neg9999.tif": (1, 176_127),
    "formats/int16_scale_offset.tif": (2, 65_530),
    "formats/modis_int16.nc": (1, 39_988),
    "formats/one_colour_mask.tif": (RGB, 49_152),
    "formats/palette.tif": (RGB, 123 * 166),
    "formats/planar_rgb.tif": (RGB, 1960),  # It has an undeclared black border.
    "formats/rgb_internal_mask_cog.tif": (RGB, 86_117),
    "formats/rgb_jpeg_ycbcr_cog.tif": (RGB, 88_856),
    "formats/rgb_nodata0.tif": (RGB, 86_492),
    "formats/rgb_nodata0_small_cog.tif": (RGB, 9527),
    "formats/rgb_sidecar_mask.tif": (RGB, 86_117),
    "formats/rgba_cog.tif": (RGB, 78_812),
    "formats/rotated_float64.tif": (1, 100),
    "formats/rotated_no_crs.tif": (1, 150),
    "formats/rpcs_only.tif": (1, 53_052),
    "formats/striped_rgb.tif": (RGB, 171 * 171),
    "formats/uint16.jp2": (1, 100 * 100),
    "formats/vrt_gcps/white-gemini-iv.vrt": (3, 768 * 1024),
    "formats/vrt_stack/stack.vrt": ("B02 B03 B04 B08", 80 * 96),
    "formats/worldfile_jpeg.jpg": (RGB, 80 * 96),
    "formats/worldfile_png.png": (RGB, 80 * 96),
    "micro/CMU-1-Small-Region.svs": (RGB, 2967 * 2220),
    "micro/OS-1-detail.ome.tif": (RGB, 1101 * 1101),
    "micro/cells-2c.ome.tif": (2, 131 * 93),
    "micro/hela-cells.tif": (3, 512 * 672),
    "micro/multi-channel.ome.tif": (3, 167 * 439),
    "micro/nuclei_golgi_hyperstack.tif": (2, 220 * 204),
    "micro/nuclei_v04.ome.zarr": (1, 682 * 682),
    "micro/tubhiswt_C0.ome.tif": (2, 512 * 512),
    "micro/tubhiswt_C1.ome.tif": (2, 512 * 512),
    "micro/xyc_v05.ome.zarr": (3, 64 * 64),
    "multi/l7_nc": (6, 135_092),
    "multi/l8_elkton": (LANDSAT, 169 * 186),
    "multi/l8_marburg": (LANDSAT, 41 * 41),
    "multi/naip_4band.tif": (4, 300 * 300),
    "multi/naip_nir_tagged_alpha.tif": (4, 204 * 266),
    "multi/s2_1024_6band.tif": (S2, 1024 * 1024),
    "multi/s2_mixed": ("B01 B02 B03 B04 B05 B08 B8A B11 B12", 240 * 240),
    "multi/salinas_a.tif": (204, 83 * 86),
    "truth/l7_nc_labelled.tif": (1, 2872),
    "truth/l7_nc_strata.tif": (1, 216_626),
    "truth/l8_elkton.tif": (1, 1626),
    "truth/salinas_a.tif": (1, 83 * 86),
}
REFUSED = {
    "formats/all_nodata.tif": "has no valid pixel",
    "formats/complex_int16.tif": "holds complex samples",
    "classic": "separate pictures.*distseg batch",
    "formats": "separate pictures.*distseg batch",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_segment_finds_expected_bands_and_valid_pixels(data, name):
    bands, valid_pixel_count = EXPECTED[name]
    model = distseg.segment(data / name, "labels.tif", k_max=4).model
    band_names = [band["name"] for band in distseg.info(data / name)["bands"]]
    assert (len(band_names) if isinstance(bands, int) else " ".join(band_names), model.pixels) == (
        bands,
        valid_pixel_count,
    )
    # Outliers are labelled but not fitted.
    label_counts = np.bincount(read_labels("labels.tif").ravel())[1:]
    assert label_counts.sum() == model.pixels
    assert (label_counts >= model.counts).all()


@pytest.mark.parametrize("name", REFUSED)
def test_fit_refuses_file_with_its_cause(data, name):
    with pytest.raises(distseg.InputError, match=REFUSED[name]):
        distseg.fit(data / name)


def test_undeclared_border_is_invalid(data):
    with rasterio.open(data / "formats/planar_rgb.tif") as file:
        np.testing.assert_array_equal(read_pixels(file.name)[1], file.read().any(axis=0))


def test_netcdf_variables_are_bands_at_one_time(data):
    path = data / "formats/planetscope_subdatasets.nc"
    raster = distseg.open_raster(path, select="time=1")
    assert raster["band"].values.tolist() == ["blue", "green"]
    with rasterio.open(f"netcdf:{path}:green") as file:
        np.testing.assert_array_equal(raster[..., 1], file.read(2))
        assert (raster.rio.crs, raster.rio.transform()) == (file.crs, file.transform)
        np.testing.assert_array_equal(distseg.open_raster(path)[..., 1], file.read())


@pytest.mark.parametrize(
    ("name", "microns"),
    [
        ("CMU-1-Small-Region.svs", 0.499),
        ("OS-1-detail.ome.tif", 0.2271),
        ("cells-2c.ome.tif", 0.25),
        ("hela-cells.tif", 0.0515),
        ("nuclei_golgi_hyperstack.tif", 0.5158),
        ("multi-channel.ome.tif", None),
        ("tubhiswt_C1.ome.tif", None),
    ],
)
def test_microscopy_file_has_expected_values_and_pixel_size(data, name, microns):
    expected = tifffile.imread(data / "micro" / name)
    values, _ = read_pixels(data / "micro" / name, chunks=200)
    np.testing.assert_array_equal(values, np.moveaxis(expected, np.argmin(expected.shape), -1))
    assert distseg.info(data / "micro" / name)["microns"] == (microns and pytest.approx((microns,) * 2, abs=1e-4))


def test_both_files_of_one_ome_tiff_are_one_image(data):
    assert len(distseg.info(sorted(data.glob("micro/tubhiswt*")))["bands"]) == 2


def test_coarser_bands_are_repeated(data):
    values, _ = read_pixels(data / "multi/s2_mixed", bands="B4,B3,B1")
    np.testing.assert_array_equal(
        values[..., 2], read_labels(data / "multi/s2_mixed/B01_60m.tif").repeat(6, 0).repeat(6, 1)
    )


GEOREFERENCED_NAMES = [name for name in EXPECTED if name.startswith("formats") and not name.endswith(".zarr")]


@pytest.mark.parametrize("name", GEOREFERENCED_NAMES)
def test_labels_have_georeference_of_input(data, name):
    def read_georeference(path):
        with rasterio.open(path) as file:
            gcps, gcp_crs = file.gcps
            points = [(point.row, point.col, point.x, point.y, point.z) for point in gcps]
            return file.crs or gcp_crs, file.transform, points, file.rpcs and file.rpcs.to_dict()

    result = distseg.segment(data / name, "direct.tif", k=1)
    distseg.write(result.labels, "lazy.tif")
    distseg.write(result.labels, "labels.zarr")
    distseg.apply(result.model, distseg.open_raster(data / name), "array.tif")
    distseg.segment("labels.zarr", "again.tif")
    for path in ("direct.tif", "lazy.tif", "array.tif", "again.tif"):
        assert read_georeference(path) == read_georeference(data / name), path


@pytest.mark.filterwarnings("ignore:(Scales|Offsets) differ across bands")
def test_rioxarray_scene_gives_same_fit_as_file(data):
    path = data / "formats/int16_scale_offset.tif"
    with rioxarray.open_rasterio(path) as array:
        assert distseg.fit(array, k=5).summary()["sweep"] == distseg.fit(path, k=5).summary()["sweep"]
