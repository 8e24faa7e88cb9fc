"""Exact K-means segmentation of large rasters that finds the number of classes itself."""

import sys

from distseg.core.errors import InputError, RunError
from distseg.core.version import VERSION

# These load on first use, so that `distseg --help` does not wait for Numba and Dask.
__lazy_modules__ = [
    "distseg.api.functions",
    "distseg.api.maps",
    "distseg.api.model",
    "distseg.api.result",
    "distseg.batching.scenes",
    "distseg.core.progress",
    "distseg.method.clustering",
    "distseg.postprocessing.assessment",
]

# The engine alone also loads on Python 3.12, which GPU images ship.
if sys.version_info >= (3, 15):  # noqa: UP036
    from distseg.api.functions import apply, batch, convert, fit, info, open_raster, segment, write
    from distseg.api.maps import assess, legend
    from distseg.api.model import Model
    from distseg.api.result import Result
    from distseg.batching.scenes import Outcome
    from distseg.core.progress import Status
    from distseg.method.clustering import Clustering
    from distseg.postprocessing.assessment import Assessment

__version__ = VERSION
__all__ = [
    "Assessment",
    "Clustering",
    "InputError",
    "Model",
    "Outcome",
    "Result",
    "RunError",
    "Status",
    "apply",
    "assess",
    "batch",
    "convert",
    "fit",
    "info",
    "legend",
    "open_raster",
    "segment",
    "write",
]
