import dask.array as da
import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from distseg.sklearn import AutoKMeans

X, TRUE_LABELS = make_blobs(3000, 4, centers=5, cluster_std=0.2, random_state=1)


@parametrize_with_checks([AutoKMeans(), AutoKMeans(3, init="kmeans++")])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_fit_predict_finds_k_in_pipeline():
    pipeline = make_pipeline(StandardScaler(), AutoKMeans())
    assert adjusted_rand_score(pipeline.fit_predict(X), TRUE_LABELS) == 1
    assert pipeline.score(X) == pytest.approx(-pipeline[-1].inertia_)


def test_fit_of_dask_array_equals_fit_of_numpy_array():
    table = da.from_array(X, (700, 3))
    eager = AutoKMeans().fit(X)
    lazy = AutoKMeans().fit(table)
    np.testing.assert_array_equal(lazy.cluster_centers_, eager.cluster_centers_)
    np.testing.assert_array_equal(lazy.labels_.compute(), eager.labels_)
    np.testing.assert_array_equal(lazy.transform(table).compute().argmin(axis=1), eager.labels_)
    with pytest.raises(ValueError, match="NaN"):
        AutoKMeans().fit(da.where(table == X[5, 2], np.nan, table))


def test_fit_accepts_more_rows_than_maximum_image_side():
    tall = (da.arange(2**24 + 2, chunks=2**22) % 2).astype(np.uint8)[:, None]
    assert AutoKMeans().fit(tall).model_.counts.tolist() == [2**23 + 1] * 2
