"""Opens the input of a run, and refuses early a run that cannot finish."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from distseg.core.errors import InputError, format_option
from distseg.core.options import InputOptions, Options
from distseg.core.paths import PathLike
from distseg.core.raster import Raster
from distseg.features.pipeline import FeaturePipeline
from distseg.io.readers.source import BandSelector, open_source
from distseg.runtime.planning import validate_plans
from distseg.scan.context import RunContext

logger = logging.getLogger("distseg")

# The cost of a Gaussian, and the pixels that its covariance needs, grow with the square of the feature count.
DEFAULT_COMPONENT_COUNT = 10
MAX_REFINED_FEATURE_COUNT = 64

type Planner = Callable[[Raster], object]


def open_input(
    image: Any,
    options: InputOptions,
    context: RunContext,
    planners: Sequence[Planner],
    select_bands: BandSelector | None = None,
    cache_directory: PathLike | None = None,
) -> Raster:
    """Open `image`. A memory limit that any of the run's `planners` would refuse is refused before the work."""

    def validate_memory(raster: Raster) -> None:
        validate_plans(*(partial(plan, raster) for plan in planners))

    raster = open_source(image, options, validate_memory, select_bands, cache_directory)
    validate_memory(raster)
    if raster.reader.capabilities.is_streaming:
        context.session.check_readable(list(filter(os.path.exists, raster.files)))
    for note in raster.notes:
        logger.warning(note)
    return raster


def adapt_to_band_count(raster: Raster, options: Options) -> Options:
    """Resolve the defaults that depend on the band count: a preset's rule, and the components of a refinement."""
    if options.clustering.preset and len(raster.bands) == 1:
        # On one band, merging by adjacency cuts a smooth range of values into classes of similar size.
        options = replace(options, clustering=replace(options.clustering, rule="auto"))
    if not options.clustering.refine:
        return options
    features = options.features
    if len(raster.bands) > DEFAULT_COMPONENT_COUNT and not (features.pca or features.mnf):
        features = replace(features, pca=DEFAULT_COMPONENT_COUNT)
    feature_count = FeaturePipeline.from_options(features, raster).feature_count
    if feature_count > MAX_REFINED_FEATURE_COUNT:
        remedy = format_option("mnf" if features.mnf else "pca")
        raise InputError(
            f"{format_option('refine', options.clustering.refine)} takes at most {MAX_REFINED_FEATURE_COUNT} features, "
            f"and the fit of {raster.name} has {feature_count}; lower {remedy}."
        )
    return replace(options, features=features)


def balance_derived_bands(raster: Raster, options: Options) -> Options:
    """Standardize a fit that mixes derived and plain bands, since an index would otherwise count for nothing."""
    is_mixed = len({band.expression is None for band in raster.bands}) > 1
    if not is_mixed or options.features.standardize or options.features.space:
        return options
    logger.warning(f"{raster.name} has derived and plain bands, so each band is standardized to the same weight.")
    return replace(options, features=replace(options.features, standardize=True))
