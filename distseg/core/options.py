"""Every option, declared once. The option `k_max` has the flag `--k-max`.

After adding an option, run scripts/generate_keywords.py to update the type hints of the public functions.
"""

import difflib
import math
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

lazy from dask.utils import parse_bytes

from distseg.core.errors import InputError, format_option
from distseg.core.legend_table import LegendTable
from distseg.core.option_fields import Choice, Integer, OptionGroup, Real, declare_option, filter_options, parse_flag
from distseg.core.paths import PathLike, list_source_paths
from distseg.core.progress import ProgressCallback
from distseg.core.sizes import normalize_lengths, normalize_size
lazy from distseg.core.expressions import parse_definitions

DUNN_INDICES = tuple(f"dunn-{separation}{diameter}" for separation in range(1, 6) for diameter in range(1, 4))
DEFAULT_K_MAX = 25
MAX_CLASS_COUNT = 1000
MAX_RADIUS = 100
DEFAULT_WORKER_TIMEOUT = 600  # seconds
# The values that a preset gives the options that are not set. docs/quality.md says how they were chosen.
PRESETS: dict[str, dict[str, Any]] = {
    "thematic": {"rule": "adjacency", "refine": "gaussian", "majority": 2},
}


@dataclass(frozen=True)
class ClusteringOptions(OptionGroup):
    """The clustering method."""

    title = "Method"

    preset: str | None = declare_option(
        "The options that agree best with labelled scenes. Any other option overrides its part.",
        None,
        Choice(tuple(PRESETS)),
    )
    k: int | None = declare_option("Use this many classes instead of choosing.", "N", Integer(1, MAX_CLASS_COUNT))
    k_min: int = declare_option("The smallest K to choose.", "N", Integer(2, MAX_CLASS_COUNT), default=2)
    k_max: int | None = declare_option(
        "The largest K to try.", "N", Integer(2, MAX_CLASS_COUNT), default_text=str(DEFAULT_K_MAX)
    )
    rule: str = declare_option(
        "How to choose K: from the scores, or by merging classes that are often neighbours.",
        None,
        Choice(("auto", "global", "modified", "adjacency")),
        default="auto",
    )
    refine: str | None = declare_option(
        "Give each class its own covariance and prior.", None, Choice(("gaussian", "none")), default_text="none"
    )
    sample: int | None = declare_option("Fit on about N pixels instead of all.", "N", Integer(1))
    seed: int = declare_option("For samples and random starts.", "N", Integer(0, 2**64 - 1), default=0)
    init: str = declare_option(
        "Where K-means starts: split, histogram, equalized-histogram, kmeans++ or random.",
        "START",
        Choice(("split", "histogram", "equalized-histogram", "kmeans++", "random")),
        default="split",
    )
    index: str = declare_option(
        "What scores each K: ray-turi, davies-bouldin, calinski-harabasz, silhouette, elbow, or dunn-11 to dunn-53.",
        "INDEX",
        Choice(("ray-turi", "davies-bouldin", "calinski-harabasz", "silhouette", "elbow", *DUNN_INDICES)),
        default="ray-turi",
    )
    distance: str = declare_option(
        "The distance between points and centres.", None, Choice(("euclidean", "absolute")), default="euclidean"
    )
    centre: str = declare_option("The centre of a class.", None, Choice(("mean", "median")), default="mean")
    outliers: str = declare_option(
        "Whether saturated pixels, and those of a tiny class such as hot pixels, leave the fit.",
        None,
        Choice(("exclude", "keep")),
        default="exclude",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.refine == "none":
            object.__setattr__(self, "refine", None)
        if self.is_absolute and (self.refine or self.merges_classes):
            name, remedy = ("refine", "none") if self.refine else ("rule", "auto")
            raise InputError(
                f"{format_option(name, getattr(self, name))} needs Euclidean distances; "
                f"omit {format_option('distance', self.distance)}, or set {format_option(name, remedy)}."
            )
        if self.merges_classes and self.index != ClusteringOptions.index:
            raise InputError(
                f"{format_option('rule', self.rule)} chooses K by modularity, and so cannot use "
                f"{format_option('index', self.index)}; omit that, or set {format_option('rule', 'auto')}."
            )
        if self.k and self.k_max and self.k > self.k_max:
            raise InputError(
                f"{format_option('k', self.k)} exceeds {format_option('k_max', self.k_max)}; give only one of them."
            )
        if self.k_min > max(2, self.last_k):
            raise InputError(
                f"{format_option('k_min', self.k_min)} exceeds the largest K to try, {self.last_k}; lower it."
            )

    @property
    def last_k(self) -> int:
        """The K at which the sweep ends. Merging down to a fixed K starts from at least twice as many classes."""
        if self.merges_classes:
            return self.k_max or min(max(DEFAULT_K_MAX, 2 * (self.k or 0)), MAX_CLASS_COUNT)
        return self.k or self.k_max or DEFAULT_K_MAX

    @property
    def merges_classes(self) -> bool:
        return self.rule == "adjacency" and self.k != 1

    @property
    def is_absolute(self) -> bool:
        return self.distance == "absolute"

    @property
    def is_lloyd(self) -> bool:
        return self.centre == "mean" and not self.is_absolute


@dataclass(frozen=True)
class FeatureOptions(OptionGroup):
    """The features that are clustered, if not the bands as they are."""

    title = "Features"

    space: str | None = declare_option(
        "Cluster in this colour space: lab, hsv, ycbcr, ohta, od (optical density), or the stains he or hdab.",
        "SPACE",
        Choice(("lab", "hsv", "ycbcr", "ohta", "od", "he", "hdab")),
    )
    clip: float | None = declare_option(
        "Clamp this much of each band, at either end.", "PERCENT", Real(50), is_zero_disabled=True
    )
    standardize: bool = declare_option("Give every band the same weight.", None, parse_flag, default=False)
    pca: int | None = declare_option("Cluster the first N principal components.", "N", Integer(1))
    mnf: int | None = declare_option(
        "Cluster the N components with the least noise: the minimum noise fraction.",
        "N",
        Integer(0),
        is_zero_disabled=True,
    )
    whiten: bool = declare_option("Cluster principal components of unit variance.", None, parse_flag, default=False)
    context: int | None = declare_option(
        "Add the mean of each pixel's neighbourhood.", "RADIUS", Integer(0, MAX_RADIUS), is_zero_disabled=True
    )
    spatial: float | None = declare_option(
        "Add position; at 1 it counts as much as the values.", "WEIGHT", Real(1e6), is_zero_disabled=True
    )


def _parse_nodata(value: Any) -> float | str:
    try:
        return "none" if str(value).strip().lower() == "none" else float(value)
    except TypeError, ValueError:
        raise ValueError("a number, or 'none'") from None


def _parse_axis_indices(value: Any) -> dict[str, int]:
    try:
        if isinstance(value, str):
            pairs = (item.split("=") for item in value.split(","))
            return {axis.strip().lower(): int(index) for axis, index in pairs}
        return {axis.lower(): operator.index(index) for axis, index in value.items()}
    except ValueError, TypeError, AttributeError:
        raise ValueError("a list of axes and indices, such as t=0,z=3") from None


def _validate_axis_indices(value: Any) -> Any:
    _parse_axis_indices(value)
    return value


def _parse_value_ranges(value: Any) -> list[tuple[int, int]]:
    """Return the inclusive ranges of a text such as "1,4-6", of an integer, or of a collection of those."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else str(value).split(",")
    matches = [re.fullmatch(r"\s*(-?\d+)\s*(?:-\s*(-?\d+)\s*)?", str(item)) for item in items]
    ranges = [(int(match[1]), int(match[2] or match[1])) for match in matches if match]
    if not 0 < len(ranges) == len(matches) or any(first > last for first, last in ranges):
        raise ValueError("a list of integers and ascending ranges, such as 1,4-6")
    return ranges


def _normalize_value_ranges(value: Any) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in _parse_value_ranges(value))


def _normalize_definitions(value: Any) -> tuple[str, ...] | None:
    return parse_definitions(value) or None


def _normalize_bounds(value: Any) -> str:
    try:
        west, south, east, north = bounds = list(map(float, value.split(",") if isinstance(value, str) else value))
        if west < east and south < north and all(map(math.isfinite, bounds)):
            return ",".join(repr(number).removesuffix(".0") for number in bounds)
    except TypeError, ValueError:
        pass
    raise ValueError("four numbers W,S,E,N with W below E and S below N")


def _normalize_crs(value: Any) -> str:
    return value.to_wkt() if hasattr(value, "to_wkt") else f"EPSG:{value}" if str(value).isdecimal() else str(value)


def _parse_resolution(value: Any) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except TypeError, ValueError:
        pass
    raise ValueError("a positive number, in the units of the output's CRS")


@dataclass(frozen=True)
class InputOptions(OptionGroup):
    """The bands and pixels of the input that take part."""

    title = "Input"

    bands: str | Sequence[int | str] | None = declare_option(
        "The bands to use: numbers from 1, ranges, names, or indices such as ndvi.", "2-4,nir"
    )
    expression: str | Sequence[str] | Mapping[str, str] | None = declare_option(
        "Add a band that is computed from others; repeatable.", "NAME=FORMULA", _normalize_definitions, is_multiple=True
    )
    nodata: float | str | None = declare_option(
        "Replaces the input's nodata value.", "VALUE|none", _parse_nodata, is_stored=True
    )
    clouds: str | None = declare_option(
        "Whether to exclude the cloud, cirrus and shadow that a product flags.",
        None,
        Choice(("mask", "keep")),
        default_text="mask",
        is_stored=True,
    )
    band_files: bool = declare_option(
        "Read a product's directory as plain files, without its metadata.",
        None,
        parse_flag,
        default=False,
        is_stored=True,
    )
    aoi: Any = declare_option("Crop to these polygons, and exclude the pixels outside them.", "FILE")
    bounds: str | Sequence[float] | None = declare_option(
        "Crop to these bounds, in the output's CRS or in degrees.", "W,S,E,N", _normalize_bounds
    )
    mosaic: bool = declare_option(
        "The inputs are adjacent scenes; the first valid pixel wins.", None, parse_flag, default=False
    )
    crs: Any = declare_option("The output's CRS.", "CRS", _normalize_crs, default_text="the first scene's")
    resolution: float | None = declare_option(
        "The output's pixel size, in the units of its CRS.", "SIZE", _parse_resolution, default_text="the first scene's"
    )
    mask: Any = declare_option("Polygons to keep, or a raster on any grid that is 0 at pixels to exclude.", "FILE")
    mask_values: str | int | Sequence[int | str] | None = declare_option(
        "The values of the mask to keep, instead of all but 0.", "1,4-6", _normalize_value_ranges
    )
    level: int = declare_option("The pyramid level; 0 is full resolution.", "N", Integer(0), default=0)
    select: str | Mapping[str, int] | None = declare_option(
        "The index, from 0, to take along each further axis.", "t=0,z=3", _validate_axis_indices
    )
    band_axis: int | None = declare_option("The axis of a bare array that holds the bands.", "N", Integer(-4, 3))
    stack: str | None = declare_option(
        "The inputs, a directory's files or an unnamed axis are slices or dates.", None, Choice(("z", "t"))
    )
    time: str | None = declare_option(
        "Label each date; cluster each pixel's whole series; or cluster its median.",
        None,
        Choice(("keep", "features", "median")),
        default_text="keep",
        is_stored=True,
    )
    pixel_size: str | Sequence[str] | None = declare_option(
        "The size of a pixel, or of a voxel along z, y and x.",
        "5um,1um,1um",
        normalize_lengths,
        default_text="the file's",
    )

    @property
    def definitions(self) -> tuple[str, ...]:
        """The `expression` option as texts of the form name=formula."""
        return tuple(self.expression or ())

    @property
    def bounding_box(self) -> tuple[float, ...]:
        """The `bounds` option as west, south, east and north, or else empty."""
        return () if self.bounds is None else tuple(map(float, str(self.bounds).split(",")))

    @property
    def mask_sources(self) -> dict[str, Any]:
        """The values of the options that name further inputs, if they are given."""
        return {name: value for name in ("mask", "aoi") if (value := getattr(self, name)) is not None}

    @property
    def mask_paths(self) -> dict[str, list[str]]:
        """The `mask_sources` that are files or URLs."""
        return {name: paths for name, value in self.mask_sources.items() if (paths := list_source_paths(value))}

    @property
    def is_cropped(self) -> bool:
        return self.aoi is not None or self.bounds is not None

    @property
    def axis_indices(self) -> dict[str, int]:
        """The `select` option as lower-case axis names and indices from 0."""
        return _parse_axis_indices(self.select or {})

    @property
    def mask_value_ranges(self) -> list[tuple[int, int]]:
        """The `mask_values` option as inclusive ranges."""
        return [] if self.mask_values is None else _parse_value_ranges(self.mask_values)


@dataclass(frozen=True)
class FilterOptions(OptionGroup):
    """Filters that change the labels after prediction."""

    title = "Label filters"

    legend: Any = declare_option("Name, colour and merge the classes.", "FILE.csv", LegendTable.from_option)
    majority: int | None = declare_option(
        "Give each pixel the most frequent class around it.", "RADIUS", Integer(0, MAX_RADIUS), is_stored=True
    )
    min_area: str | None = declare_option(
        "Merge smaller regions into their largest neighbour: px, m2, ha, km2, um2, mm2, um3 or mm3.",
        "0.5ha",
        normalize_size,
        is_stored=True,
    )


@dataclass(frozen=True)
class ZoneOptions(OptionGroup):
    """The polygons by which the class table is divided."""

    title = "Zones"

    zones: Any = declare_option("Give the table a row for each of these polygons and each class.", "FILE")
    zone_field: str | None = declare_option("The field that names the zones.", "NAME", default_text="their numbers")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zone_field is not None and self.zones is None:
            raise InputError(f"{format_option('zone_field', self.zone_field)} needs {format_option('zones')}.")


@dataclass(frozen=True)
class MatchingOptions(OptionGroup):
    """The checks that a scene suits a model. No option here changes a label."""

    title = "Applying a model"

    ignore_units: bool = declare_option(
        "Accept a scene whose values seem to be in other units or band order.", None, parse_flag, default=False
    )


@dataclass(frozen=True)
class OutputOptions(OptionGroup):
    """The files to write besides the labels and the model."""

    title = "Further outputs"

    table: PathLike | None = declare_option("Also write each class's pixels, area and band statistics.", "FILE.csv")
    report: PathLike | None = declare_option("Also write a page that shows the classes at every K.", "FILE.html")
    painted: PathLike | None = declare_option("Also write each pixel as its class's mean: .tif or .png.", "IMAGE")
    polygons: PathLike | None = declare_option("Also write each region's polygon: .gpkg, .fgb or .geojson.", "FILE")
    confidence: PathLike | None = declare_option(
        "Also write how much nearer each pixel is to its class than to the next, from 1 to 100.", "FILE.tif"
    )


def _parse_memory_limit(value: Any) -> int:
    try:
        byte_count = parse_bytes(value)
    except ValueError, OverflowError, AttributeError:
        byte_count = 0
    if byte_count <= 0 or not any(map(str.isdigit, str(value))):
        raise ValueError("a size such as 4GB or 1500MB")
    return byte_count


def _validate_writable_directory(value: Any) -> Any:
    if not (os.path.isdir(value) and os.access(value, os.W_OK)):
        raise ValueError("a directory that exists and is writable")
    return value


@dataclass(frozen=True)
class ExecutionOptions(OptionGroup):
    """The resources of a run. No option here changes a result."""

    title = "Running"

    device: str = declare_option("Where K-means runs.", None, Choice(("cpu", "cuda")), default="cpu")
    workers: int | None = declare_option("The thread count.", "N", Integer(1, 4096), default_text="all cores")
    memory_limit: int | float | str | None = declare_option(
        "The limit for the whole run.", "4GB", _parse_memory_limit, default_text="most of the free memory"
    )
    chunks: int | None = declare_option("Work in squares of this many pixels a side.", "SIDE", Integer(1))
    work_dir: PathLike | None = declare_option(
        "For points that do not fit in memory.", "DIR", _validate_writable_directory, default_text="beside the output"
    )
    scheduler: str | None = declare_option("Run on this Dask scheduler's workers.", "ADDRESS")
    cluster: PathLike | None = declare_option("Run on the cluster that this file describes.", "FILE.yaml")
    worker_timeout: float | None = declare_option(
        "Fail after this long without a worker.", "SECONDS", Real(1e9), default_text=str(DEFAULT_WORKER_TIMEOUT)
    )
    progress: ProgressCallback | None = declare_option(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        conflicting = [format_option(name) for name in ("workers", "scheduler", "cluster") if getattr(self, name)]
        if len(conflicting) > 1:
            raise InputError(f"{' and '.join(conflicting)} each select the threads that do the work; give only one.")

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory_limit is None else int(self.memory_limit)

    @property
    def progress_callback(self) -> ProgressCallback:
        return self.progress or (lambda status: None)

    def get_worker_timeout(self, default: float | None = None) -> float:
        """Return the seconds for which a cluster may have no worker."""
        candidates = (self.worker_timeout, default, DEFAULT_WORKER_TIMEOUT)
        return next(seconds for seconds in candidates if seconds is not None)


# The groups that each kind of run accepts, in the order of the help.
type OptionGroups = tuple[type[OptionGroup], ...]
CONVERT_GROUPS: OptionGroups = (InputOptions, ExecutionOptions)
FIT_GROUPS: OptionGroups = (InputOptions, ClusteringOptions, FeatureOptions, ExecutionOptions)
LEGEND_GROUPS: OptionGroups = (InputOptions, MatchingOptions, ExecutionOptions)
APPLY_GROUPS: OptionGroups = (
    OutputOptions,
    InputOptions,
    MatchingOptions,
    FilterOptions,
    ZoneOptions,
    ExecutionOptions,
)
_SCENE_OPTIONS: OptionGroups = (InputOptions, ClusteringOptions, FeatureOptions, FilterOptions, ZoneOptions)
BATCH_GROUPS: OptionGroups = (*_SCENE_OPTIONS, MatchingOptions, ExecutionOptions)
SEGMENT_GROUPS: OptionGroups = (OutputOptions, *_SCENE_OPTIONS, ExecutionOptions)


def _expand_preset(keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add the values of a preset's options. `preset` remains only if `rule` is the preset's, which may yet change."""
    preset = ClusteringOptions(preset=keywords.get("preset")).preset
    if preset is None:
        return keywords
    values = PRESETS[preset] | {name: value for name, value in keywords.items() if value is not None}
    # Only the rules that read scores can use an index.
    if keywords.get("rule") or keywords.get("index"):
        values |= {"preset": None, "rule": keywords.get("rule") or "auto"}
    return values


@dataclass(frozen=True)
class Options:
    """All the options of one run."""

    clustering: ClusteringOptions = field(default_factory=ClusteringOptions)
    features: FeatureOptions = field(default_factory=FeatureOptions)
    input: InputOptions = field(default_factory=InputOptions)
    filters: FilterOptions = field(default_factory=FilterOptions)
    zones: ZoneOptions = field(default_factory=ZoneOptions)
    matching: MatchingOptions = field(default_factory=MatchingOptions)
    outputs: OutputOptions = field(default_factory=OutputOptions)
    execution: ExecutionOptions = field(default_factory=ExecutionOptions)

    @property
    def pairs_neighbours(self) -> bool:
        """Whether the fit takes a pass over the pairs of neighbouring pixels."""
        return self.clustering.merges_classes or bool(self.features.mnf)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], groups: OptionGroups) -> Self:
        """Validate keyword arguments, which must belong to `groups`."""
        accepted_names = [name for group in groups for name in group.get_specs()]
        for name in keywords.keys() - set(accepted_names):
            matches = difflib.get_close_matches(name, accepted_names, 1)
            suggestion = f"; did you mean {matches[0]!r}?" if matches else "."
            raise TypeError(f"{name!r} is not an option of this function{suggestion}")
        keywords = _expand_preset(keywords)
        return cls(**{name: group(**filter_options(keywords, group)) for name, group in cls.__annotations__.items()})

    def get_stored_values(self) -> dict[str, Any]:
        """Return the given values of the options that a model stores."""
        return {
            name: value
            for group in vars(self).values()
            for name, value in group.get_non_default_values().items()
            if group.get_specs()[name].is_stored
        }

    def fill_defaults(self, values: Mapping[str, Any]) -> Self:
        """Return these options with `values` for those that were not given."""
        groups = {
            name: replace(group, **filter_options(values, type(group)) | group.get_non_default_values())
            for name, group in vars(self).items()
        }
        return replace(self, **groups)
