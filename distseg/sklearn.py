"""The engine as a scikit-learn estimator, for (sample, feature) tables."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from dask.base import is_dask_collection
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.metrics import pairwise_distances
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from distseg.api.functions import fit
from distseg.core.errors import InputError
from distseg.core.nodata import MAX_VALID_MAGNITUDE
from distseg.core.options import DEFAULT_K_MAX, ClusteringOptions, InputOptions
from distseg.core.raster import Raster
from distseg.io.readers.drivers.array import open_array
from distseg.io.readers.source import MAX_BAND_COUNT
from distseg.models.prediction import RasterFeatureExtractor, create_predictor

ACCEPTED_DTYPES = (np.float64, np.float32, np.int64, np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8)


class AutoKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """Exact K-means that finds the number of clusters itself.

    `X` is a NumPy array, a DataFrame or a Dask array. A Dask array is fitted out of core, on the active
    Client if there is one, and its labels and distances stay lazy.

    Parameters
    ----------
    n_clusters : int, optional
        By default it is chosen, from `k_min` to `k_max`.
    k_min, k_max, init, index, rule, distance, centre, outliers, sample
        As for `distseg.segment`.
    random_state : int, RandomState or None
        The seed of a sample or a random start.

    Attributes
    ----------
    n_clusters_ : int
    cluster_centers_ : (n_clusters_, n_features) float64
        In ascending order of their sums.
    labels_ : (n_samples,) int32
        From 0.
    inertia_ : float
        The summed squared distance of the fitted samples to their centres.
    n_iter_ : int
        At the chosen K.
    model_ : distseg.Model
        Every K of the sweep.
    """

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        k_min: int = ClusteringOptions.k_min,
        k_max: int = DEFAULT_K_MAX,
        init: str = ClusteringOptions.init,
        index: str = ClusteringOptions.index,
        rule: str = ClusteringOptions.rule,
        distance: str = ClusteringOptions.distance,
        centre: str = ClusteringOptions.centre,
        outliers: str = ClusteringOptions.outliers,
        sample: int | None = None,
        random_state: Any = ClusteringOptions.seed,
    ) -> None:
        self.n_clusters = n_clusters
        self.k_min = k_min
        self.k_max = k_max
        self.init = init
        self.index = index
        self.rule = rule
        self.distance = distance
        self.centre = centre
        self.outliers = outliers
        self.sample = sample
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows of the (n_samples, n_features) table `X`. `y` is ignored."""
        X = self._validate_table(X, reset=True)
        if self.rule == "adjacency":
            raise InputError("rule='adjacency' needs neighbouring pixels, which a table lacks; use rule='auto'.")
        options = self.get_params()
        k = options.pop("n_clusters")
        seed = options.pop("random_state")
        if k is not None:
            if k > len(X):
                raise InputError(f"n_samples={len(X)} should be at least n_clusters={k}.")
            options |= {"k": k, "k_min": None, "k_max": None}
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        model = fit(_convert_to_raster(X), seed=int(seed), **options)
        if model.pixels < len(X):
            raise InputError(
                f"X holds NaN, infinity or values of {MAX_VALID_MAGNITUDE:g} or more; impute or drop those rows."
            )
        clustering = model.get_clustering()
        self.model_ = model
        self.n_clusters_ = model.k
        self.cluster_centers_ = clustering.centres
        self.inertia_ = clustering.sse
        self.n_iter_ = clustering.iterations
        self._n_features_out = model.k
        self.labels_ = self._compute_labels(X)
        return self

    def predict(self, X: Any) -> Any:
        """Return the index of the nearest centre for each row of `X`."""
        check_is_fitted(self)
        return self._compute_labels(self._validate_table(X, reset=False))

    def transform(self, X: Any) -> Any:
        """Return the (n_samples, n_clusters_) distances of the rows of `X` to the centres."""
        check_is_fitted(self)
        X = self._validate_table(X, reset=False)
        metric = "manhattan" if self.model_.settings.distance == "absolute" else "minkowski"
        if not is_dask_collection(X):
            return pairwise_distances(X, self.cluster_centers_, metric)
        chunks = X.chunks[0], (self.n_clusters_,)
        return X.map_blocks(pairwise_distances, self.cluster_centers_, metric, chunks=chunks, meta=np.empty((0, 0)))

    def score(self, X: Any, y: Any = None) -> float:
        """Return the negated sum of the squared distances of the rows of `X` to their nearest centres."""
        check_is_fitted(self)
        return -float((np.asarray(self.transform(X).min(axis=1)) ** 2).sum())

    def _validate_table(self, X: Any, reset: bool) -> Any:
        if not (is_dask_collection(X) and hasattr(X, "map_blocks")):
            return validate_data(self, X, reset=reset, dtype=ACCEPTED_DTYPES)
        if X.ndim != 2 or np.isnan(X.shape).any() or not X.size:
            raise InputError(
                f"X has the shape {X.shape}, but must be 2-D and not empty; "
                "if its row count is unknown, call compute_chunk_sizes()."
            )
        return validate_data(self, X, reset=reset, skip_check_array=True).rechunk({1: -1})

    def _compute_labels(self, X: Any) -> Any:
        extractor = RasterFeatureExtractor.from_model(self.model_, _convert_to_raster(X))
        predictor = create_predictor(self.model_, None, extractor)

        def label_rows(rows: NDArray[Any]) -> NDArray[np.int32]:
            points = check_array(rows, dtype=ACCEPTED_DTYPES, order="C", ensure_min_samples=0)
            return predictor(points).astype(np.int32) - 1

        if is_dask_collection(X):
            return X.map_blocks(label_rows, drop_axis=1, meta=np.empty(0, np.int32))
        return label_rows(X)


def _convert_to_raster(table: Any) -> Raster:
    """Return a raster of one column. It has neither nodata nor colours, and no limit on its height."""
    if table.shape[1] > MAX_BAND_COUNT:
        raise InputError(
            f"X has {table.shape[1]:,} features, which exceeds the limit of {MAX_BAND_COUNT:,}; reduce them first."
        )
    raster = open_array(table[:, None, :], InputOptions(band_axis=2))
    bands = tuple(replace(band, colour=None, number=band.index + 1) for band in raster.bands)
    return replace(raster, name="X", bands=bands, source_band_count=len(bands))
