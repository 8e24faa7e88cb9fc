import itertools
import math

import numpy as np
import pytest
from helpers import CHOICES, make_multispectral_image, make_rgb_image
from reproduce_papers import SYNTHETIC, generate_synthetic_images
from scipy.spatial.distance import cdist
from sklearn import metrics

import distseg
from distseg.core.options import DUNN_INDICES
from distseg.method.k_selection import select_k

IMAGES = {
    "uint16": make_multispectral_image(50),
    "rgb": make_rgb_image(50) // 8,
    "float": make_multispectral_image(50)[..., :2] / 7,
}
PEERS = {
    "davies-bouldin": metrics.davies_bouldin_score,
    "calinski-harabasz": metrics.calinski_harabasz_score,
    "silhouette": lambda points, labels: metrics.silhouette_score(cdist(points, points), labels, metric="precomputed"),
}


def get_points_and_labels(image, model, k):
    points = image.reshape(-1, image.shape[-1]).astype(float)
    quantized = points if model.step is None else np.rint(points / model.step) * model.step
    return quantized, model.predict(image, k).values.ravel()


@pytest.mark.parametrize("index", PEERS)
@pytest.mark.parametrize("kind", IMAGES)
def test_index_equals_scikit_learn(index, kind):
    model = distseg.fit(IMAGES[kind], index=index, k_max=7)
    for entry in model.summary()["sweep"][::2]:
        expected = PEERS[index](*get_points_and_labels(IMAGES[kind], model, entry["k"]))
        assert entry["score"] == pytest.approx(expected, rel=1e-9)
    assert not model.estimated


def compute_dunn_index(groups, centres, separation, diameter, metric):
    def compute_separations(s, t):
        pairs = cdist(groups[s], groups[t], metric)
        across = [cdist(groups[a], centres[[b]], metric) for a, b in ((s, t), (t, s))]
        return pairs.min(), pairs.max(), pairs.mean(), cdist(centres, centres, metric)[s, t], np.vstack(across).mean()

    def compute_diameters(s):
        pairs = cdist(groups[s], groups[s], metric)
        n = len(groups[s])
        return pairs.max(), pairs.sum() / max(1, n * (n - 1)), 2 * cdist(groups[s], centres[[s]], metric).mean()

    min_separation = min(
        compute_separations(s, t)[separation - 1] for s, t in itertools.combinations(range(len(groups)), 2)
    )
    return min_separation / max(compute_diameters(s)[diameter - 1] for s in range(len(groups)))


@pytest.mark.parametrize("index", DUNN_INDICES)
@pytest.mark.parametrize(("distance", "metric"), [("euclidean", "euclidean"), ("absolute", "cityblock")])
def test_dunn_index_equals_brute_force(index, distance, metric):
    image = make_rgb_image(30) // 4
    image[0, 0] = 255  # This makes a class of one pixel.
    model = distseg.fit(image, index=index, k=5, distance=distance)
    points, labels = get_points_and_labels(image, model, 5)
    expected = compute_dunn_index(
        [points[labels == label] for label in range(1, 6)], model.centres, *map(int, index[-2:]), metric
    )
    assert model.sweep[5].scores[index] == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize(
    ("index", "estimated"),
    [pytest.param("silhouette", True, marks=pytest.mark.slow), ("dunn-31", True), ("dunn-53", False)],
)
def test_fit_marks_estimated_indices(index, estimated):
    model = distseg.fit(make_multispectral_image(150), index=index, k=3)
    assert model.summary()["estimated"] == any("estimates" in note for note in model.notes) == estimated
    if index == "silhouette":
        exact = metrics.silhouette_score(*get_points_and_labels(make_multispectral_image(150), model, 3))
        assert 0 < abs(model.sweep[3].scores[index] - exact) < 0.01


def test_fit_keeps_the_indices_that_need_no_pass():
    sweep = distseg.fit(make_multispectral_image(), k_max=6, index="dunn-43").sweep
    assert sweep[4].scores.keys() == {"ray-turi", "calinski-harabasz", "elbow", "dunn-43"}
    assert sweep[4].scores["elbow"] == pytest.approx((sweep[2].sse + sweep[6].sse) / 2 - sweep[4].sse)


@pytest.mark.parametrize("index", ["calinski-harabasz", "elbow", "dunn-43"])
def test_select_k_mirrors_an_index_where_larger_is_better(index):
    sweep = distseg.fit(make_multispectral_image(), index=index).sweep
    scores = {k: clustering.scores[index] for k, clustering in sweep.items()}
    first_minimum = next((k for k in range(3, 25) if scores[k - 1] > scores[k] < scores[k + 1]), 1)
    assert select_k(sweep, index, "global", 2).k == max(scores, key=scores.get)
    assert select_k(sweep, index, "global", 9).k == max(range(9, 26), key=scores.get)
    assert select_k(sweep, index, "modified", 2).k == max(range(first_minimum + 1, 26), key=scores.get)


@pytest.mark.parametrize("index", sorted(set(CHOICES["index"]) - {"elbow"}))
def test_constant_classes_have_the_best_score(index):
    assert distseg.fit(np.arange(400).reshape(20, 20) % 4 * 50, index=index).k == 4
    assert math.isnan(distseg.fit(np.ones((4, 4)), index=index).sweep[1].scores[index])


@pytest.mark.parametrize("index", ["ray-turi", "davies-bouldin", pytest.param("dunn-11", marks=pytest.mark.slow)])
def test_index_finds_the_k_of_the_papers_synthetic_images(index):
    chosen_ks = {
        name: distseg.fit(image[:20], index=index, rule="global").k
        for name, image in generate_synthetic_images(0).items()
    }
    assert chosen_ks == {name: len(sizes) for name, (sizes, _) in SYNTHETIC.items()}
