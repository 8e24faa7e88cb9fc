"""Identifies the time, slice, row, column and band axes of an array, and applies the `select` option."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distseg.core.errors import InputError, format_option
from distseg.core.georeference import Georeference
from distseg.core.options import InputOptions
from distseg.core.raster import STACK_AXES

ROW_NAMES = {"y", "lat", "latitude", "rlat", "northing", "row", "rows", "line", "lines", "height"}
COLUMN_NAMES = {"x", "lon", "long", "longitude", "rlon", "easting", "col", "cols", "column", "columns", "width"}
BAND_NAMES = {"band", "bands", "c", "channel", "channels", "s", "wavelength", "variable"}
# The indices along these axes are separate images, so they become bands only on request.
IMAGE_AXIS_NAMES = {"t", "z", "p", "date", "depth", "level", "lev", "plev", "page", "scene", "tile", "angle", "phase"}
SLICE_AXIS_NAMES = {"z", "depth", "level", "lev", "plev"}
ABBREVIATIONS = {"time": "t", "channel": "c", "position": "p"}
MAX_LISTED_IMAGE_COUNT = 50
TYPICAL_MAX_BAND_COUNTS = (4, 16, 512)  # Of colour, multispectral and hyperspectral images.


@dataclass(frozen=True)
class Axes:
    """The indices of an array's row, column, band, time and slice axes."""

    y: int
    x: int
    band: int | None
    fixed: tuple[int | None, ...]  # For each axis, the index that is selected along it, or None if it remains.
    stack: Mapping[str, int] = frozendict()  # Those of t and z that remain, in that order.
    selected_slice: int = 0  # The index along z, if that axis does not remain.

    @property
    def raster_axes(self) -> tuple[int, ...]:
        """The array's axes in the order of `Raster.shape`."""
        return *self.stack.values(), self.y, self.x

    def select_entries[T](self, entries: Sequence[T]) -> tuple[T, ...]:
        """Return the entries of the raster's axes, given one for each axis of the array."""
        return tuple(entries[axis] for axis in self.raster_axes)

    def build_index(self, window: Sequence[Any], bands: Any) -> tuple[Any, ...]:
        """Return the index into the array of these bands of a window of the raster."""
        free_indices = dict(zip((*self.raster_axes, self.band), (*window, bands), strict=True))
        return tuple(free_indices.get(axis, index) for axis, index in enumerate(self.fixed))

    def transpose_selection(self, selection: Any) -> Any:
        """Return the (..., y, x, band) view of ``array[self.build_index(...)]``."""
        order = self.raster_axes if self.band is None else (*self.raster_axes, self.band)
        transposed = selection.transpose(list(map(sorted(order).index, order)))
        return transposed[..., None] if self.band is None else transposed

    def select_georeference(self, georeference: Georeference) -> Georeference:
        """Return the georeference of the raster, given that of the whole array."""
        georeference = georeference if "z" in self.stack else georeference.remove_slices(self.selected_slice)
        return georeference if "t" in self.stack else georeference.remove_times()


def normalize_axis_name(dim: Any) -> str:
    """Return a key that is equal for Time, time and t."""
    return ABBREVIATIONS.get(str(dim).lower(), str(dim).lower())


def find_axes(
    name: str, dims: Sequence[Any], shape: Sequence[int], options: InputOptions, roles: Sequence[str | None] = ()
) -> Axes:
    """Identify the axes of the array `name`.

    `dims` holds each axis's name, or None. `roles` may hold "x", "y", "z" or "t" for an axis that metadata identifies.
    """
    display_names = [f"dim_{axis}" if dim is None else str(dim).lower() for axis, dim in enumerate(dims)]
    names = list(map(normalize_axis_name, display_names))
    keys = [role or axis_name for role, axis_name in zip(roles or names, names, strict=True)]
    fixed = _resolve_selection(name, names, keys, shape, options)
    if options.stack and options.stack not in map(_get_stack_role, keys):
        keys = _name_stack_axis(keys, shape, fixed, options)
    free_axes = [axis for axis in range(len(shape)) if axis not in fixed]
    if len(free_axes) < 2 or 0 in shape:
        raise InputError(f"{name} has the shape {tuple(shape)}, but an image needs rows and columns.")

    if options.band_axis is None:
        band_axes = (axis for axis in free_axes if keys[axis] in BAND_NAMES)
        band = max(band_axes, key=lambda axis: (shape[axis] > 1, axis), default=None)
    else:
        band = options.band_axis % len(shape)
        if len(shape) < 3 or band in fixed:
            option = format_option("band_axis", options.band_axis)
            raise InputError(f"{option} is not a third axis of {name}, which has the shape {tuple(shape)}.")
    free_axes = [axis for axis in free_axes if axis != band]

    y, x = (next((axis for axis in free_axes if keys[axis] in group), None) for group in (ROW_NAMES, COLUMN_NAMES))
    candidates = [axis for axis in free_axes if keys[axis] not in IMAGE_AXIS_NAMES and "time" not in keys[axis]]
    if y is None or x is None:
        if len(candidates) < 2:
            raise InputError(f"{name} has the axes {', '.join(display_names)}; name its rows y and its columns x.")
        while len(candidates) > 2 + (band is None) and (singletons := [a for a in candidates if shape[a] == 1]):
            candidates.remove(singletons[0])
        if band is None and len(candidates) == 3:
            band = candidates.pop(_infer_band_position(name, [shape[axis] for axis in candidates]))
        y, x = candidates[-2:]
    elif band is None and len(others := [a for a in candidates if a not in (y, x) and shape[a] > 1]) == 1:
        band = others[0]

    further_axes = [axis for axis in free_axes if axis not in (y, x, band) and shape[axis] > 1]
    axes_by_role = {_get_stack_role(keys[axis]): axis for axis in further_axes}
    stack = {role: axes_by_role[role] for role in STACK_AXES if role in axes_by_role}
    if unselected := [axis for axis in further_axes if axis not in stack.values()]:
        ranges = " and ".join(f"{display_names[axis]} (0 to {shape[axis] - 1})" for axis in unselected)
        remedy = format_option("select", ",".join(f"{display_names[axis]}=0" for axis in unselected))
        if any(dims[axis] is None or keys[axis] == "page" for axis in unselected):
            remedy += f", or {format_stack_remedy()}"
        if band is None and len(shape) == 3:
            remedy += f", or use that axis as the bands with {format_option('band_axis', unselected[0])}"
        raise InputError(f"{name} has more than one image along {ranges}; choose one with {remedy}.")
    remaining_axes = {y, x, band, *stack.values()}
    indices = tuple(None if axis in remaining_axes else fixed.get(axis, 0) for axis in range(len(shape)))
    selected_slice = next((index for axis, index in fixed.items() if _get_stack_role(keys[axis]) == "z"), 0)
    return Axes(y, x, band, indices, stack, selected_slice)


def format_stack_remedy() -> str:
    return f"set {format_option('stack', 'z')} for a volume or {format_option('stack', 't')} for a time series"


def select_position(name: str, image_count: int, options: InputOptions) -> tuple[int, InputOptions]:
    """Return which of a file's separate images to read, and the options that remain for that image."""
    if image_count == 1:
        return 0, options
    selection = {normalize_axis_name(axis): index for axis, index in options.axis_indices.items()}
    position_options = InputOptions(select={"p": selection.pop("p")} if "p" in selection else None)
    axes = find_axes(name, ["p", "c", "y", "x"], [image_count, 1, 1, 1], position_options)
    return axes.fixed[0] or 0, replace(options, select=selection)


def select_image(name: str, descriptions: Sequence[str], options: InputOptions) -> tuple[int, InputOptions]:
    """Like `select_position`, but an error lists the images by their `descriptions`."""
    if len(descriptions) > 1 and "p" not in map(normalize_axis_name, options.axis_indices):
        entries = [f"p={index}: {text}" for index, text in enumerate(descriptions[:MAX_LISTED_IMAGE_COUNT])]
        if len(descriptions) > len(entries):
            entries.append(f"and so on to p={len(descriptions) - 1}")
        raise InputError(
            f"{name} holds {len(descriptions):,} images ({'; '.join(entries)}); "
            f"choose one with {format_option('select', 'p=0')}."
        )
    return select_position(name, len(descriptions), options)


def validate_level(name: str, level: int, level_count: int) -> None:
    if level >= level_count:
        remedy = f"choose from 0 to {level_count - 1}" if level_count > 1 else "it has no pyramid"
        raise InputError(f"{name} has no level {level}; {remedy}.")


def _get_stack_role(key: str) -> str | None:
    if key in ("t", "date") or "time" in key:
        return "t"
    return "z" if key in SLICE_AXIS_NAMES else None


def _name_stack_axis(
    keys: list[str], shape: Sequence[int], fixed: Mapping[int, int], options: InputOptions
) -> list[str]:
    """Return `keys` with the option `stack` as that of the first axis that has no other meaning."""
    band = None if options.band_axis is None else options.band_axis % len(shape)
    known_names = ROW_NAMES | COLUMN_NAMES | BAND_NAMES | IMAGE_AXIS_NAMES - {"page"}
    free_axes = [axis for axis in range(len(shape)) if axis not in (*fixed, band) and shape[axis] > 1]
    candidates = [axis for axis in free_axes if keys[axis] not in known_names and not _get_stack_role(keys[axis])]
    if not (options.stack and candidates) or len(free_axes) < 3:
        return keys
    return [options.stack if axis == candidates[0] else key for axis, key in enumerate(keys)]


def _resolve_selection(
    name: str, names: list[str], keys: list[str], shape: Sequence[int], options: InputOptions
) -> dict[int, int]:
    """Return the index that the `select` option gives each axis that it names."""
    fixed = {}
    for requested_axis, index in options.axis_indices.items():
        key = normalize_axis_name(requested_axis)
        if key not in names + keys:
            if index == 0 and key in IMAGE_AXIS_NAMES:
                continue  # Formats drop axes of length 1.
            raise InputError(f"{name} has no axis {requested_axis!r} to select; its axes are {', '.join(names)}.")
        axis = (names if key in names else keys).index(key)
        if not 0 <= index < shape[axis]:
            raise InputError(f"{requested_axis}={index} is outside {name}; select from 0 to {shape[axis] - 1}.")
        fixed[axis] = index
    return fixed


def _infer_band_position(name: str, shape: list[int]) -> int:
    """Return 0 or -1, if only that end of an unnamed three-dimensional `shape` is a plausible band count."""
    first, middle, last = shape
    for maximum in TYPICAL_MAX_BAND_COUNTS:
        is_colour_count = maximum == TYPICAL_MAX_BAND_COUNTS[0]
        if (first <= maximum) != (last <= maximum) and (is_colour_count or min(first, last) < middle):
            return 0 if first <= maximum else -1
    raise InputError(
        f"{name} has the shape {tuple(shape)}, whose bands may be first or last; "
        f"set {format_option('band_axis', 0)} or {format_option('band_axis', -1)}, or {format_stack_remedy()}."
    )
