import numpy as np
import pytest
import rasterio
import tifffile
from helpers import UTM, make_multispectral_image, make_rgb_image, write_image
from scipy import ndimage
from skimage import color
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

import distseg
from distseg.features.colour_spaces import COLOUR_SPACES
from distseg.models.schema import convert_to_document


def convert_to_hsv(rgb):
    hue, saturation, value = np.moveaxis(color.rgb2hsv(rgb), -1, 0)
    return np.stack([saturation * np.cos(2 * np.pi * hue), saturation * np.sin(2 * np.pi * hue), value], axis=-1)


def convert_to_ohta(rgb):
    red, green, blue = np.moveaxis(rgb.astype(float), -1, 0)
    return np.stack([(red + green + blue) / 3, (red - blue) / 2, (2 * green - red - blue) / 4], axis=-1)


def convert_to_stains(stain_vectors, rgb):
    """scikit-image divides optical density by 6, and raises black to 1e-6 instead of one level."""
    matrix = np.linalg.inv([*stain_vectors[:2], np.cross(*stain_vectors[:2])])
    return 6 * color.separate_stains(np.maximum(rgb, 1), matrix)[..., :2]


EXPECTED_CONVERSIONS = {
    "he": lambda rgb: convert_to_stains(color.rgb_from_hed, rgb),
    "hdab": lambda rgb: convert_to_stains(color.rgb_from_hdx, rgb),
    "lab": color.rgb2lab,
    "ycbcr": color.rgb2ycbcr,
    "hsv": convert_to_hsv,
    "ohta": convert_to_ohta,
    "od": lambda rgb: -np.log10(np.maximum(rgb, 1) / 255),
}


def assert_fixed_point(image, features, k=4, **options):
    """Assert that the fit is a fixed point of K-means on the (y, x, feature) `features`, and return its model."""
    result = distseg.segment(image, k=k, **options)
    clustering = result.model.sweep[k]
    labels = result.labels.values
    means = [[values[labels == label].mean(axis=0) for label in range(1, k + 1)] for values in (features, image)]
    np.testing.assert_allclose(clustering.feature_centres, means[0], atol=1e-6 * np.nanmax(np.abs(features)))
    np.testing.assert_allclose(clustering.means, means[1], rtol=1e-6)
    nearest = np.square(features[..., None, :] - clustering.feature_centres).sum(axis=-1).argmin(axis=-1) + 1
    np.testing.assert_array_equal(labels[labels > 0], nearest[labels > 0])
    assert clustering.centres.sum(axis=1).tolist() == sorted(clustering.centres.sum(axis=1))
    return result.model


@pytest.mark.parametrize("space", COLOUR_SPACES)
def test_colour_spaces_agree_with_scikit_image_and_stay_within_their_bounds(space):
    levels = np.arange(0, 256, 5, dtype=np.uint8)
    rgb = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(-1, 3)
    actual = COLOUR_SPACES[space].convert(rgb.T / 255, 255).T
    np.testing.assert_allclose(actual, EXPECTED_CONVERSIONS[space](rgb), atol=1e-10)
    assert (actual.min(axis=0) >= np.array(COLOUR_SPACES[space].minimum) - 1e-12).all()
    assert (actual.max(axis=0) <= np.array(COLOUR_SPACES[space].maximum) + 1e-12).all()
    assert_fixed_point(make_rgb_image(), EXPECTED_CONVERSIONS[space](make_rgb_image()), space=space)


def test_hsv_joins_reds_on_both_sides_of_zero_degrees():
    image = np.array([[[255, 0, 9], [255, 9, 0], [0, 255, 0], [0, 255, 90]]] * 9, np.uint8)
    assert len(set(distseg.segment(image, k=3, space="hsv", band_axis=-1).labels.values[0, :2])) == 1


def test_colour_space_uses_band_names_and_bit_depth_of_values():
    write_image("bgr.tif", make_rgb_image()[..., ::-1].astype(np.uint16) * 16, names=["blue", "green", "red"])
    model = distseg.fit("bgr.tif", k=1, space="lab")
    expected = color.rgb2lab(make_rgb_image() * (16 / 4095)).mean(axis=(0, 1))
    np.testing.assert_allclose(model.sweep[1].feature_centres[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "image",
    [make_multispectral_image(), make_multispectral_image().astype(np.int32) - 3000, make_multispectral_image() / 8],
    ids=["u2", "i4", "f8"],
)
def test_clip_clamps_each_tail(image):
    ordered = np.sort(image.reshape(-1, 6), axis=0)
    tail = int(96 * 96 * 0.025)
    assert_fixed_point(image, image.clip(ordered[tail], ordered[-1 - tail]), clip=2.5)


def test_clip_keeps_outliers_from_forming_class():
    image = make_multispectral_image()
    image[::40, ::40] = 60_000
    assert distseg.fit(image, k=4, outliers="keep").counts.min() == 9
    assert distseg.fit(image, k=4, clip=1).counts.min() > 500


def test_standardize_equalizes_variances_and_removes_dominance_note():
    image = make_multispectral_image() * [1, 1, 1, 9, 1, 1]
    assert "band_4 holds 9" in distseg.fit(image, k=2).notes[0]
    assert "--standardize" in distseg.fit(image, k=2, pca=2).notes[1]
    model = assert_fixed_point(image, (image - image.mean(axis=(0, 1))) / image.std(axis=(0, 1)), standardize=True)
    np.testing.assert_array_equal(model.centres, model.sweep[4].means)
    assert not model.notes


@pytest.mark.parametrize("image", [make_multispectral_image(), make_multispectral_image() / 7], ids=["uint16", "float"])
def test_pca_equals_scikit_learn_including_signs(image):
    components = PCA(3, svd_solver="full").fit_transform(image.reshape(-1, 6).astype(float))
    assert assert_fixed_point(image, components.reshape(96, 96, 3), pca=3).features == ["PC1", "PC2", "PC3"]


def test_context_is_the_mean_of_the_valid_neighbours():
    image = make_multispectral_image().astype(np.float32)
    image[20:40, 30:35] = image[::7, ::5] = np.nan
    valid = np.isfinite(image)
    square = np.ones((5, 5, 1))
    sums, counts = (ndimage.convolve(plane, square, mode="constant") for plane in (np.nan_to_num(image), 1.0 * valid))
    assert_fixed_point(image, np.dstack([image, sums / counts.clip(1)]), context=2, chunks=17)


def test_spatial_weight_of_one_gives_position_variance_of_values():
    image = make_multispectral_image()[:60]
    position = np.dstack(np.mgrid[:60, :96] + 0.5)
    position *= np.sqrt(image.var(axis=(0, 1)).sum() / ((60**2 + 96**2) / 12))
    assert_fixed_point(image, np.dstack([image, position]), spatial=1)


def test_context_does_not_change_weight_of_position():
    alone, with_context = (distseg.fit(make_multispectral_image(), k=1, spatial=1, context=radius) for radius in (0, 2))
    np.testing.assert_array_equal(*(model.sweep[1].fitted[:, -2:] for model in (alone, with_context)))


def test_transforms_are_fitted_on_all_pixels_despite_sample():
    whole, sampled = (
        distseg.fit(make_multispectral_image(), k=2, clip=1, pca=2, sample=sample).feature_pipeline
        for sample in (None, 500)
    )
    assert convert_to_document(whole.transforms) == convert_to_document(sampled.transforms)


def test_constant_image_gives_one_class_with_features():
    options = {"space": "lab", "clip": 1, "standardize": True, "pca": 2, "context": 1}
    result = distseg.segment(np.full((9, 9, 3), 7, np.uint8), **options)
    assert result.model.centres.tolist() == [[7, 7, 7]] * result.k
    assert result.k == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": "lab"}, "needs three bands, and the array has 6"),
        ({"pca": 7}, "pca=7 exceeds the 6 bands"),
        ({"clip": 50}, "clip=50 is invalid"),
        ({"spatial": float("nan")}, "spatial=nan is invalid"),
        ({"context": 101}, "from 0 to 100"),
        ({"init": "best"}, "use one of split"),
    ],
)
def test_fit_refuses_invalid_feature_options(options, message):
    with pytest.raises(distseg.InputError, match=message):
        distseg.fit(make_multispectral_image(), **options)


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_painted_rgb_image_holds_class_means(suffix):
    write_image("photo.png", make_rgb_image(300), "PNG")
    distseg.segment("photo.png", "a.tif", k=4, space="lab", painted=f"p{suffix}")
    with rasterio.open("a.tif") as label_file, rasterio.open(f"p{suffix}") as painted:
        labels = label_file.read(1)
        values = np.moveaxis(painted.read(), 0, -1)
    means = np.array([make_rgb_image(300)[labels == label].mean(axis=0) for label in range(1, 5)])
    np.testing.assert_array_equal(values, np.rint(means)[labels - 1])


def test_painted_scene_keeps_bands_georeference_and_nodata():
    image = make_multispectral_image(300)
    image[:9] = 0
    result = distseg.segment(write_image("a.tif", image, names=list("abcdef"), nodata=0, **UTM), k=3, painted="p.tif")
    with rasterio.open("p.tif") as file:
        assert (file.descriptions, file.transform, file.nodata) == (tuple("abcdef"), UTM["transform"], 0)
        expected = np.vstack([np.zeros(6), np.rint(result.model.centres)])[result.labels.values]
        np.testing.assert_array_equal(np.moveaxis(file.read(), 0, -1), expected)
    distseg.apply(result.model, "a.tif", painted="p.png")
    with rasterio.open("p.png") as file:
        assert (file.count, len(np.unique(file.read().reshape(3, -1), axis=1).T)) == (3, 4)


@pytest.mark.parametrize("options", [{}, {"pca": 10}])
def test_hyperspectral_labels_agree_with_ground_truth(data, options):
    labels = distseg.segment(data / "multi/salinas_a.tif", **options).labels.values
    truth = tifffile.imread(data / "truth/salinas_a.tif")
    assert adjusted_rand_score(truth[truth > 0], labels[truth > 0]) > 0.65


@pytest.mark.parametrize(
    ("options", "expected_stages"),
    [
        ({"standardize": True}, ["measuring"]),
        ({"context": 1, "spatial": 1}, ["measuring"]),
        ({"standardize": True, "pca": 2}, ["measuring", "averaging"]),
        ({"clip": 1}, ["clipping", "averaging"]),
    ],
)
def test_features_take_only_necessary_passes(options, expected_stages):
    statuses = []
    distseg.fit(make_multispectral_image(), k=2, workers=1, progress=statuses.append, **options)
    finished_stages = [status.stage for status in statuses if status.done == 1]
    assert [stage for stage in finished_stages if stage not in ("reading", "sweeping")] == expected_stages


@pytest.mark.parametrize("divisor", [1, 7.0])
def test_class_means_from_centres_equal_measured_means(divisor):
    """A scale of 2 changes no rounding, but makes the fit measure the class means in a pass."""
    image = make_multispectral_image() if divisor == 1 else make_multispectral_image() / divisor
    with rasterio.open(write_image("scaled.tif", image), "r+") as file:
        file.scales = [2] * 6
    unscaled, scaled = (distseg.fit(source, k=4, context=1).sweep[4].means for source in (image, "scaled.tif"))
    np.testing.assert_array_equal(2 * unscaled, scaled)


@pytest.mark.parametrize("options", [{"clip": 1}, {"standardize": True}, {"pca": 2}, {"context": 1}])
def test_fit_refuses_image_without_valid_pixel(options):
    with pytest.raises(distseg.InputError, match="no valid pixel"):
        distseg.fit(np.zeros((20, 20, 6), np.uint16), nodata=0, **options)


def test_stains_are_clustered_within_tissue_mask_from_coarser_level():
    concentrations = np.zeros((64, 64, 3))
    concentrations[16:48, :32, 0] = concentrations[16:48, 32:, 1] = 0.2
    slide = np.round(255 * color.combine_stains(concentrations, color.rgb_from_hdx)).astype(np.uint8)
    with tifffile.TiffWriter("slide.ome.tif") as tiff:
        tiff.write(slide, subifds=2)
        tiff.write(slide[::2, ::2], subfiletype=1)
        tiff.write(slide[::4, ::4], subfiletype=1)
    distseg.segment("slide.ome.tif", "tissue.ome.tif", level=2, k=2)
    result = distseg.segment("slide.ome.tif", mask="tissue.ome.tif", mask_values=1, space="hdab", k=2)
    np.testing.assert_array_equal(result.labels > 0, concentrations.any(axis=-1))
    centres = sorted(result.model.sweep[2].feature_centres.tolist())
    np.testing.assert_allclose(centres, [[0, 1.2], [1.2, 0]], atol=0.01)
