"""Refuses a scene whose unnamed bands are not in the order of a model's named bands."""

import itertools

import numpy as np
from numpy.typing import NDArray

from distseg.core.errors import InputError, format_option
from distseg.core.raster import Raster
from distseg.features.base import FloatArray
from distseg.models.band_matching import format_band_names
from distseg.models.fitted_model import FittedModel
from distseg.models.prediction import compute_centre_distances, compute_pointwise_features

MAX_POINT_COUNT = 1024
MAX_SWEEP_K = 25  # More classes would slow the search and add little precision.
MAX_SWAPPED_BAND_COUNT = 16  # With more bands, only whole reorderings are tried.
# An order is wrong if its error is this many times both the fit's and that of another order,
MIN_ERROR_RATIO = 1.75
# and if that other order leaves at most this fraction of the error in excess of the fit's.
MAX_REMAINING_EXCESS = 0.25
# An order is also wrong if its median error is this many times both, since clouds can dominate the mean.
MIN_MEDIAN_ERROR_RATIO = 3
# A model of some of a scene's bands cannot try the others, so it refuses this many times the fit's error.
MAX_SUBSET_ERROR_RATIO = 9


def validate_band_order(model: FittedModel, raster: Raster, values: FloatArray) -> None:
    """Raise `InputError` if bands that were matched by position contradict the model's named bands.

    `values` are the probed (point, band) values of `raster`, in the source's units.
    """
    pairs = zip(model.bands, raster.bands, strict=True)
    if not len(values) or not any(model_band.name and not band.name for model_band, band in pairs):
        return
    search = _OrderSearch(model, values[:: -(-len(values) // MAX_POINT_COUNT)])
    identity = np.arange(len(model.bands))
    error = search.compute_error(identity)
    if error <= MIN_ERROR_RATIO * search.fit_error:
        return
    order, best_error = search.find_best_order()
    is_explained = best_error - search.fit_error <= MAX_REMAINING_EXCESS * (error - search.fit_error)
    median_error, best_median_error = (np.median(search.compute_point_errors(tried)) for tried in (identity, order))
    is_median_better = median_error > MIN_MEDIAN_ERROR_RATIO * max(best_median_error, search.fit_error)
    if (is_explained and error > MIN_ERROR_RATIO * best_error) or is_median_better:
        numbers = ",".join(str(raster.bands[index].number) for index in order)
        evidence = (
            f"the order {numbers} fits it far better"
            if len(order) <= MAX_SWAPPED_BAND_COUNT
            else "another order fits it far better"
        )
    elif len(model.bands) < raster.source_band_count and error > MAX_SUBSET_ERROR_RATIO * search.fit_error:
        evidence = f"bands {format_band_names([str(band.number) for band in raster.bands])} lie far from its classes"
    else:
        return
    raise InputError(
        f"the bands of {raster.name} have no names, and by position they do not fit the model: {evidence}. List the "
        f"numbers of {format_band_names([band.display_name for band in model.bands])} with {format_option('bands')}."
    )


class _OrderSearch:
    """Searches for the order of the bands that brings points closest to a model's centres."""

    def __init__(self, model: FittedModel, values: FloatArray) -> None:
        self._model = model
        self._values = values
        self._clustering = model.sweep[max(min(model.sweep), min(max(model.sweep), MAX_SWEEP_K))]
        self.fit_error = self._clustering.intra

    def compute_error(self, order: NDArray[np.intp]) -> float:
        return float(self.compute_point_errors(order).mean())

    def compute_point_errors(self, order: NDArray[np.intp]) -> FloatArray:
        """Return the squared distance of each point to its nearest centre."""
        features = compute_pointwise_features(self._model, self._values[:, order])
        return np.asarray(compute_centre_distances(self._clustering, features).min(axis=0) ** 2)

    def find_best_order(self) -> tuple[NDArray[np.intp], float]:
        """Start from the best of three orders, and swap pairs of bands while that lowers the error."""
        identity = np.arange(self._values.shape[1])
        model_means = np.average(self._clustering.means, axis=0, weights=self._clustering.counts)
        by_rank = self._values.mean(axis=0).argsort()[model_means.argsort().argsort()]
        order = min(identity, identity[::-1], by_rank, key=self.compute_error)
        error = self.compute_error(order)
        pairs = list(itertools.combinations(identity, 2)) if len(identity) <= MAX_SWAPPED_BAND_COUNT else []
        is_improved = True
        while is_improved:
            is_improved = False
            for first, second in pairs:
                swapped = order.copy()
                swapped[[first, second]] = order[[second, first]]
                if (swapped_error := self.compute_error(swapped)) < error:
                    order = swapped
                    error = swapped_error
                    is_improved = True
        return order, error
