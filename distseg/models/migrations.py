"""The schemas of released model files, and the migration of each to the next version.

These schemas are frozen, and a migration reads no default of today's options.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distseg.features.base import FloatArray, validate_shape
from distseg.method.sweep import find_first_maximum
from distseg.method.validity_indices import compute_calinski_harabasz
from distseg.models.schema import PositiveCount, Record, SampleRecord, convert_to_document, convert_to_record

type Document = dict[str, Any]


class BandV1(Record, frozen=True):
    name: str | None
    number: int
    scale: float
    offset: float
    step: float | None


class ClusteringV1(Record, frozen=True):
    k: PositiveCount
    fitted: FloatArray
    sizes: list[PositiveCount]
    errors: FloatArray


class ModelV1(Record, frozen=True):
    """The keys of version 1 that its migration reads. The others are unchanged in version 2."""

    sample: SampleRecord | None
    bands: list[BandV1]
    sweep: list[ClusteringV1]


class SettingsV2(Record, frozen=True, kw_only=True):
    """The defaults are the only method that version 1 knew."""

    init: str = "split"
    index: str = "ray-turi"
    distance: str = "euclidean"
    centre: str = "mean"
    k_min: int = 2
    seed: int = 0
    space: str | None = None
    clip: float | None = None
    standardize: bool = False
    pca: int | None = None
    context: int | None = None
    spatial: float | None = None


class FeaturesV2(Record, frozen=True, kw_only=True):
    limits: FloatArray | None = None
    mean: FloatArray | None = None
    deviation: FloatArray | None = None
    axes: FloatArray | None = None
    white: float = 1.0
    rgb: tuple[int, ...] = (0, 1, 2)
    side: float = 0.0
    steps: FloatArray | None = None


class ModelV2(Record, frozen=True):
    """The keys of version 2 that its migration reads. The others are unchanged in version 3."""

    settings: SettingsV2
    bands: list[BandV1]
    rgb: tuple[int, ...] | None
    features: FeaturesV2


def migrate_version_1(document: Document) -> Document:
    model = convert_to_record(document, ModelV1)
    scale = np.array([band.scale for band in model.bands])
    sweep = []
    parent = 0
    for entry, clustering in zip(document["sweep"], model.sweep, strict=True):
        sizes = np.array(clustering.sizes, np.float64)
        validate_shape("fitted", clustering.fitted, clustering.k, len(scale))
        validate_shape("sizes", sizes, clustering.k)
        validate_shape("errors", clustering.errors, clustering.k)
        score = compute_calinski_harabasz(clustering.fitted * scale, sizes, math.fsum(clustering.errors))
        added_keys = {"scores": {"calinski-harabasz": float(score)}, "cycled": False, "averages": None}
        sweep.append(entry | added_keys | {"parent": parent if clustering.k > 1 else None})
        parent = find_first_maximum(clustering.errors / sizes)
    settings = SettingsV2(seed=model.sample.seed if model.sample else 0)
    added_keys = convert_to_document({"settings": settings, "estimated": False, "features": FeaturesV2()})
    return {**document, **added_keys, "sweep": sweep}


def migrate_version_2(document: Document) -> Document:
    model = convert_to_record(document, ModelV2)
    settings = model.settings
    is_derived = settings.space or settings.pca or settings.context or settings.spatial
    band_steps = [band.step for band in model.bands]
    # Version 2 has no dtypes, so a band gets the widest one that agrees with what is known.
    dtype = "uint8" if model.rgb else "float64" if is_derived or any(band_steps) else "int64"
    changed_keys = {
        "settings": convert_to_document(settings) | {"outliers": "keep"},
        "bands": [convert_to_document(band) | {"colour": None, "dtype": dtype} for band in model.bands],
        "transforms": list(_generate_transforms(settings, model.features)),
        "steps": model.features.steps if is_derived else band_steps if any(band_steps) else None,
        "stored_options": {"band_files": True},  # No release that wrote version 2 read a product's metadata.
        "scene_fingerprint": None,
        "had_mask": False,
    }
    return {**document, **convert_to_document(changed_keys)}


def _generate_transforms(settings: SettingsV2, features: FeaturesV2) -> Iterator[Document]:
    if settings.clip:
        yield {"option": "clip", "percent": settings.clip, "limits": features.limits}
    if settings.space:
        yield {"option": "space", "space": settings.space, "white": features.white, "rgb": features.rgb}
    if settings.standardize:
        yield {"option": "standardize", "enabled": True, "mean": features.mean, "deviation": features.deviation}
    if settings.pca:
        # Version 2 subtracts the mean once, whether it standardizes, projects or does both.
        mean = np.zeros_like(features.mean) if settings.standardize else features.mean
        yield {"option": "pca", "component_count": settings.pca, "mean": mean, "axes": features.axes}
    if settings.context:
        yield {"option": "context", "square_radius": settings.context}
    if settings.spatial:
        yield {"option": "spatial", "weight": settings.spatial, "side": features.side}


# Each function converts a document of the version in its key to the next version.
MIGRATIONS: dict[int, Callable[[Document], Document]] = {1: migrate_version_1, 2: migrate_version_2}
