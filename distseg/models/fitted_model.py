"""The data of a fitted model: every K of a sweep, and how its features are computed."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from distseg.core.colours import deduplicate_colours, format_hex_colour, generate_distinct_colours
from distseg.core.errors import InputError, format_option
from distseg.core.options import ClusteringOptions, FeatureOptions
from distseg.core.raster import Band
from distseg.features.pipeline import FeaturePipeline
from distseg.method.adjacency import MODULARITY
from distseg.method.clustering import Clustering

# A model records the outcome of these options instead of their values.
OPTIONS_WITH_OUTCOMES = frozenset({"preset", "k", "k_max", "rule", "sample"})


class Sample(NamedTuple):
    pixels: int
    seed: int


class Settings(SimpleNamespace):
    """The options of a fit's method and features, each as an attribute."""

    @classmethod
    def from_options(cls, clustering: ClusteringOptions, features: FeatureOptions) -> Self:
        values = asdict(clustering) | asdict(features)
        return cls(**{name: value for name, value in values.items() if name not in OPTIONS_WITH_OUTCOMES})

    # These methods have the underscores of a named tuple's, so that they cannot collide with an option.
    def _asdict(self) -> dict[str, Any]:
        return dict(vars(self))

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    """A finished sweep. `distseg.Model` documents the public attributes."""

    k: int
    rule: str
    reason: str
    sweep: Mapping[int, Clustering]
    bands: tuple[Band, ...]  # The model file keeps neither their `index` nor their `nodata`.
    source_band_count: int
    rgb_indices: tuple[int, ...] | None  # The indices of red, green and blue, if the bands are 8-bit RGB.
    pixels: int
    sample: Sample | None
    notes: tuple[str, ...]
    settings: Settings
    estimated: bool
    feature_pipeline: FeaturePipeline
    step: NDArray[np.float64] | None  # (feature,): the quantization steps, or None for integer features.
    # The values that the fit was given for options that are declared with `is_stored`. They are defaults for `apply`.
    stored_options: Mapping[str, Any] = field(default_factory=dict)
    scene_fingerprint: str | None = None  # It identifies the fitted scene if `nodata` is stored.
    had_mask: bool = False  # Whether the fit was given a mask, which is not stored.

    def __repr__(self) -> str:
        return f"Model(k={self.k}, rule={self.rule!r}, bands={len(self.bands)}, pixels={self.pixels})"

    @property
    def centres(self) -> NDArray[np.float64]:
        """The (k, band) centres in the source's units. Row 0 is class 1."""
        return self.sweep[self.k].centres

    @property
    def counts(self) -> NDArray[np.int64]:
        """The (k,) count of fitted pixels in each class."""
        return self.sweep[self.k].counts

    @property
    def features(self) -> list[str]:
        """The names of the clustered features, which are the columns of `Clustering.feature_centres`."""
        return self.feature_pipeline.get_feature_names([band.display_name for band in self.bands])

    @property
    def score_name(self) -> str:
        """The key of `Clustering.scores` that compares the Ks of this model."""
        return MODULARITY if MODULARITY in self.sweep[self.k].scores else self.settings.index

    def get_clustering(self, k: int | None = None) -> Clustering:
        """Return the clustering for `k`, by default the chosen K."""
        if k is not None and k not in self.sweep:
            available = f"from {min(self.sweep)} to {max(self.sweep)}" if len(self.sweep) > 1 else self.k
            raise InputError(f"{format_option('k', k)} is not in the model; choose {available}, or fit again.")
        return self.sweep[self.k if k is None else k]

    def palette(self, k: int | None = None) -> list[str]:
        """Return the colours of classes 1 to `k` as #rrggbb. For RGB input they are the colours of the centres."""
        clustering = self.get_clustering(k)
        if not self.rgb_indices:
            return list(map(format_hex_colour, generate_distinct_colours(clustering.k)))
        stored = (clustering.centres - self.feature_pipeline.offset) / self.feature_pipeline.scale
        return list(map(format_hex_colour, deduplicate_colours(stored[:, self.rgb_indices].clip(0, 255))))

    def summary(self) -> dict[str, Any]:
        """Return the dictionary that ``--json`` prints. Centres and counts are in label order."""
        return {
            **self.describe_fit(),
            "bands": [band.display_name for band in self.bands],
            "features": self.features,
            "sweep": [
                {
                    "k": k,
                    "centres": clustering.centres.tolist(),
                    "means": clustering.means.tolist(),
                    "feature_centres": clustering.feature_centres.tolist(),
                    "counts": clustering.counts.tolist(),
                    "iterations": clustering.iterations,
                    "cycled": clustering.cycled,
                    "refinement_iterations": clustering.refinement_iterations,
                    "sse": clustering.sse,
                    "validity": replace_non_finite(clustering.validity),
                    "score": replace_non_finite(clustering.scores[self.score_name]),
                    "scores": {name: replace_non_finite(score) for name, score in clustering.scores.items()},
                }
                for k, clustering in self.sweep.items()
            ],
        }

    def describe_fit(self) -> dict[str, Any]:
        """Return the keys that the summary and the model file have in common."""
        return {
            "k": self.k,
            "rule": self.rule,
            "reason": self.reason,
            "pixels": self.pixels,
            "sample": self.sample and self.sample._asdict(),
            "notes": list(self.notes),
            "settings": self.settings._asdict(),
            "estimated": self.estimated,
        }


def replace_non_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
