"""The files that a scene is read from, and the fingerprint of their content."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import msgspec

from distseg.batching.provenance import PROVENANCE_DIRECTORY, get_record_path, read_json, write_json
from distseg.batching.scenes import INPUT_SIDECAR_SUFFIXES, Scene
from distseg.batching.summary_log import SUMMARY_NAME
from distseg.core.errors import InputError
from distseg.core.fingerprints import compute_fingerprint
from distseg.core.options import InputOptions
from distseg.core.paths import is_url, make_absolute_path
from distseg.io.file_state import fingerprint_content, fingerprint_status, list_storage_locations
from distseg.io.readers.source import open_source
from distseg.models.band_matching import match_bands
from distseg.models.fitted_model import FittedModel
from distseg.pipeline.outputs import OUTPUT_PRODUCTS
from distseg.scan.context import RunContext

CACHE_SUFFIX = ".inputs.json"


class _CachedInputs(msgspec.Struct):
    """While the status of a local scene's files stays the same, the scene is neither opened nor hashed."""

    locations: list[str]
    status: str | None
    content: str | None


@dataclass
class SceneInputs:
    """Each property is computed on first use."""

    scene: Scene
    options: InputOptions
    model: FittedModel | None
    context: RunContext

    @cached_property
    def locations(self) -> list[str]:
        """The paths and URLs of the scene, its sidecars, its indirect sources and the mask. Empty if unreadable."""
        if self._cache:
            return self._cache.locations
        select_bands = partial(match_bands, self.model) if self.model else None
        # An explicit nodata value saves the search for undeclared fill.
        options = replace(self.options, nodata="none")
        if self.model:
            options = replace(options, band_files=options.band_files or "band_files" in self.model.stored_options)
        try:
            raster = open_source(self.scene.source, options, self.context.plan_pass, select_bands)
        except InputError:
            return []
        return list_storage_locations([*self._given_paths, *raster.files])

    @cached_property
    def fingerprint(self) -> str | None:
        """The fingerprint of the content of `locations`, or None if the scene is unreadable or has no validator."""
        if self._cache:
            return self._cache.content
        if not (locations := self.locations):
            return None
        is_local = not any(map(is_url, locations))
        # The status is taken first, so that a change during the hashing invalidates the cache.
        status = self._fingerprint_status(locations) if is_local else None
        content = fingerprint_content(locations, self._excluded_paths)
        if content and self.scene.is_virtual:
            content = compute_fingerprint(content, self.scene.identity)  # A container can hold several scenes.
        if is_local:
            with suppress(OSError):  # A read-only directory can still be found current.
                cache_path = get_record_path(self.scene.labels_path, CACHE_SUFFIX)
                write_json(cache_path, _CachedInputs(locations, status, content))
        return content

    @cached_property
    def _cache(self) -> _CachedInputs | None:
        cache = read_json(get_record_path(self.scene.labels_path, CACHE_SUFFIX), _CachedInputs)
        is_valid = cache and not any(map(is_url, cache.locations))
        return cache if is_valid and cache and cache.status == self._fingerprint_status(cache.locations) else None

    @property
    def _given_paths(self) -> list[str]:
        return [self.scene.source, *chain(*self.options.mask_paths.values())]

    @cached_property
    def _excluded_paths(self) -> set[str]:
        """The batch's own files, which may be inside a directory of bands."""
        directory = self.scene.labels_path.parent
        names = [SUMMARY_NAME, PROVENANCE_DIRECTORY, "."]
        paths = [*(directory / name for name in names), *map(self.scene.get_output_path, OUTPUT_PRODUCTS)]
        return set(map(os.path.realpath, paths))

    def _fingerprint_status(self, locations: list[str]) -> str:
        """Also cover the sidecars that do not exist yet, and the options that can select other files."""
        sidecars = [
            f"{base}{spelling}"
            for location in locations
            for base in (location, os.path.splitext(location)[0])
            for suffix in INPUT_SIDECAR_SUFFIXES
            for spelling in (suffix, suffix.upper())
        ]
        status = fingerprint_status([*locations, *filter(os.path.exists, sidecars)], self._excluded_paths)
        given_paths = list(map(make_absolute_path, self._given_paths))
        return compute_fingerprint(status, given_paths, replace(self.options, mask=None, aoi=None))
