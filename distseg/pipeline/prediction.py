"""The labels that one K of a model gives a raster, and the statistics that passes over them have produced."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from distseg.core.fingerprints import compute_fingerprint
from distseg.core.legend import ClassLegend
from distseg.core.options import FilterOptions, Options
from distseg.core.raster import Raster
from distseg.core.windows import Window, add_halos
from distseg.models.fitted_model import FittedModel
from distseg.models.prediction import RasterFeatureExtractor, create_predictor, label_chunk
from distseg.pipeline.vector_frame import VectorFrame
from distseg.postprocessing.filters import create_label_filters
from distseg.postprocessing.pixel_area import PixelAreas
from distseg.runtime.planning import ScanPlan
from distseg.scan.accumulator import Accumulator
from distseg.scan.context import RunContext, States
from distseg.scan.lazy_raster import LazyRaster

logger = logging.getLogger("distseg")

# A factory also serves as the key of its statistic.
type AccumulatorFactory[Result] = Callable[[Prediction, RunContext], Accumulator[Any, Result]]


@dataclass(eq=False)
class Prediction:
    model: FittedModel
    k: int
    raster: Raster
    labels: LazyRaster  # After all label filters.
    options: Options
    is_fitted: bool  # Whether the model was fitted on this raster.
    format_apply_command: Callable[[int, Mapping[str, Any]], str]  # Its arguments are K and the label filters.
    frame: VectorFrame
    identifiers: Mapping[str, str]  # The leading columns of the table.
    notes: tuple[str, ...] = field(init=False)
    _requested_statistics: dict[AccumulatorFactory[Any], None] = field(default_factory=dict, init=False)
    _statistics: dict[AccumulatorFactory[Any], Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.notes = self.raster.notes

    @cached_property
    def pixel_areas(self) -> PixelAreas:
        return PixelAreas.from_raster(self.raster)

    @property
    def class_means(self) -> NDArray[np.float64]:
        """The model's (class, band) means. Those of the classes that a legend merges are weighted by pixel count."""
        clustering = self.model.get_clustering(self.k)
        if not (legend := self.options.filters.legend):
            return clustering.means
        weights = np.equal.outer(
            range(1, self.labels.legend.class_count + 1), legend.label_values
        ) * clustering.counts.clip(1)
        return np.asarray(weights @ clustering.means / weights.sum(axis=1, keepdims=True))

    def add_notes(self, notes: Iterable[str]) -> None:
        for note in notes:
            logger.warning(note)
            self.notes += (note,)

    def has_statistic(self, factory: AccumulatorFactory[Any]) -> bool:
        return factory in self._statistics

    def get_statistic[Result](self, factory: AccumulatorFactory[Result]) -> Result:
        return cast("Result", self._statistics[factory])

    def request_statistics(self, factories: Iterable[AccumulatorFactory[Any]]) -> None:
        self._requested_statistics |= dict.fromkeys(factories)

    def compute_statistics(
        self, context: RunContext, write_labels: Callable[[LazyRaster], States] | None = None
    ) -> None:
        """Compute all requested statistics that are missing in one pass: that of `write_labels`, if it is given."""
        missing = (factory for factory in self._requested_statistics if not self.has_statistic(factory))
        accumulators = {factory: factory(self, context) for factory in missing}
        labels = replace(self.labels, accumulators=tuple(accumulators.values()))
        if labels.checkpoint and (zones := self.frame.zones):
            # A stopped pass keeps its accumulators' states, which depend on the zones.
            key = compute_fingerprint(
                labels.checkpoint.key, zones.features.layer.fingerprint, self.options.zones.zone_field
            )
            labels = replace(labels, checkpoint=labels.checkpoint._replace(key=key))
        if write_labels:
            states = write_labels(labels)
        elif accumulators:
            states = context.compute_raster(replace(labels, stage="measuring"), _discard_labels, list).states
        else:
            return
        for (factory, accumulator), state in zip(accumulators.items(), states, strict=True):
            self._statistics[factory] = accumulator.finalize_state(state)


def predict_labels(
    model: FittedModel, k: int, raster: Raster, options: FilterOptions, context: RunContext
) -> LazyRaster:
    """Return each pixel's class, after the label filters that `options` select."""
    extractor = RasterFeatureExtractor.from_model(model, raster)
    predictor = create_predictor(model, k, extractor)
    labels = LazyRaster(
        source=raster,
        compute_chunk=partial(label_chunk, extractor, predictor),
        dtype=predictor.label_values.dtype,
        legend=ClassLegend.from_hex_colours(model.palette(k)),
        halo=raster.compute_halo(model.feature_pipeline.radius),
    )
    for label_filter in create_label_filters(options):
        labels = label_filter.filter_labels(labels, context)
    return labels


def plan_prediction(raster: Raster, feature_radius: int, options: FilterOptions, context: RunContext) -> ScanPlan:
    """Plan the labelling pass before there is a model."""
    halo = raster.compute_halo(feature_radius)
    for label_filter in create_label_filters(options):
        halo = add_halos(halo, label_filter.compute_halo(raster))
    return context.plan_pass(raster, halo)


def _discard_labels(window: Window, labels: NDArray[Any]) -> None:
    pass
