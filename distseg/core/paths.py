"""Paths and URLs: recognising, redacting and ordering them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

type PathLike = str | os.PathLike[str]
type OutputPath = Path | S3Path

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
LABELS_GROUP = "labels"  # The member of an OME-Zarr image that holds its label images.

# GDAL's "/vsicurl?option=value&url=...", whose options can hold cookies and headers.
_VSICURL_OPTIONS = re.compile(r'(/vsicurl(?:_streaming)?)/?\?([^}"]*)')
# A password may contain unescaped delimiters, so it extends to the last "@", unless it is a port number.
_USER_INFO = re.compile(r"(?<=://)(?:[^/:@\[]*:(?!:|\d*(?:[/?#]|$))(?:(?!://).)*|[^/?#]*)@")
# A query ends where the enclosing syntax resumes: GDAL's braces or quotes, fsspec's "::", or rasterio's "!".
_QUERY = re.compile(r'[?#](?:(?!::\w+(?:::|://)|!/|!\w[^&=]*$)[^}"])*')
_URL_IN_TEXT = re.compile(r"(?:/vsi\w+[/?]|\w[\w+.-]*://)[^\s'\"]*[^\s'\",.:;)]")
_ARCHIVE_MEMBER = re.compile(r"(\.(?:zip|tar|tgz|gz|7z|rar))[/!][^?]*", re.IGNORECASE)
_VSI_SCHEMES = {"s3": "s3://", "gs": "gs://", "az": "az://", "adls": "abfs://", "curl": ""}
MIN_SECRET_LENGTH = 4  # Removing shorter strings, such as the 1 of "v=1", would garble a message.


@dataclass(frozen=True)
class S3Path:
    """An object, or a prefix of objects, in S3-compatible storage."""

    location: str  # "bucket/key", without a trailing slash.

    def __str__(self) -> str:
        return f"s3://{self.location}"

    def __truediv__(self, name: str) -> S3Path:
        return S3Path(f"{self.location}/{name}")

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    def with_name(self, name: str) -> S3Path:
        return S3Path(self.location.rpartition("/")[0]) / name


def is_url(path: str) -> bool:
    return "://" in path or bool(_VSICURL_OPTIONS.search(path))


def is_zarr_node(path: PathLike) -> bool:
    """Return whether `path` is the local directory of a Zarr array or group."""
    return any(os.path.isfile(os.path.join(path, marker)) for marker in ZARR_MARKERS)


def is_image_labels_path(path: PathLike | OutputPath) -> bool:
    """Return whether `path` is IMAGE/labels/NAME in a local Zarr group."""
    if isinstance(path, S3Path):
        return False
    parent = Path(os.path.abspath(path)).parent
    return parent.name == LABELS_GROUP and is_zarr_node(parent.parent)


def get_output_directory(path: PathLike) -> Path:
    """Return the directory for an output's temporary data. The `labels` group of an image may not exist yet."""
    return Path(os.path.abspath(path)).parents[1] if is_image_labels_path(path) else Path(path).parent


def get_file_name(path: str) -> str:
    """Return the last component of a path, or of a URL without its query."""
    if not is_url(path):
        return PurePosixPath(path.replace("\\", "/")).name
    return PurePosixPath(urlsplit(redact_url(path)).path).name


def redact_url(path: str) -> str:
    """Return a path in the form that messages and files may hold: each URL in it loses its credentials and query."""
    if not is_url(path):
        return path
    return _QUERY.sub("", _USER_INFO.sub("", _expand_vsicurl_options(path)))


def redact_message(message: str, path: str = "") -> str:
    """Remove from a library's `message` the credentials of any URL, and those of `path` wherever they occur."""
    if is_url(path):
        message = message.replace(path, redact_url(path))
    message = _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), message)
    for secret in sorted(_find_secrets(path), key=len, reverse=True):
        message = message.replace(secret, "" if secret.startswith("?") else "***")
    return message


def get_storage_location(path: str) -> str:
    """Return the local path or the plain URL, with its credentials, of the file that holds the bytes of `path`.

    That removes GDAL's driver prefixes and virtual file systems, fsspec's chains, and the name of an archive's member.
    """
    if os.path.lexists(path):
        return os.path.abspath(path)
    location = _expand_vsicurl_options(path)
    if match := re.search(r'"(.+)"', location) or re.fullmatch(r"(?i)netcdf:(.+):[^:]+", location):
        location = match[1]
    if match := re.search(r"\{([^{}]+)\}", location):
        location = match[1]
    location = re.split(r"::(?=\w+://|/)", location)[-1]
    location = re.sub(r"^(?:/vsi(?:zip|gzip|tar|7z|rar)/(?=/vsi|(?!vsi))|/vsi\w+(?=/vsi))+", "", location)
    location = re.sub(r"^(?:zip|gzip|tar)(?:\+|://)|^file://", "", location).removeprefix("file://")
    if match := re.match(r"/vsi(s3|gs|az|adls|curl)(?:_streaming)?/", location):
        location = _VSI_SCHEMES[match[1]] + location[match.end() :]
    if location != path:
        location = _ARCHIVE_MEMBER.sub(r"\1", location, count=1)
    return location if is_url(location) else os.path.abspath(location)


def _expand_vsicurl_options(path: str) -> str:
    return _VSICURL_OPTIONS.sub(lambda match: f"{match[1]}/{_parse_options(match[2]).get('url', '')}", path)


def _parse_options(query: str) -> dict[str, str]:
    return {name: unquote(value) for name, _, value in (option.partition("=") for option in query.split("&"))}


def _find_secrets(path: str) -> set[str]:
    """Return the passwords, queries and query values of `path`, as written and with or without percent-encoding."""
    secrets = set()
    for text in {path, _expand_vsicurl_options(path)} if is_url(path) else ():
        secrets |= {match[0][:-1].split(":", 1)[-1] for match in _USER_INFO.finditer(text)}
        for query in _QUERY.findall(_USER_INFO.sub("", text)):
            secrets |= {query, *(value for name, value in _parse_options(query[1:]).items() if name != "url")}
    spellings = (spelling for secret in secrets for spelling in (secret, unquote(secret), quote(secret, safe="")))
    return {spelling for spelling in spellings if len(spelling) >= MIN_SECRET_LENGTH}


def make_absolute_path(path: PathLike) -> str:
    """Return a path that names the same file from any working directory. A URL is unchanged."""
    return os.path.abspath(path) if os.path.lexists(path) else os.fspath(path)


def get_natural_sort_key(name: str) -> list[int | str]:
    """Return a key by which B2 sorts before B10, and B8A between B08 and B09."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.casefold())]


def list_source_paths(source: object) -> list[str]:
    """Return the paths and URLs that `source` consists of, or an empty list if it is any other object."""
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    return list(map(os.fspath, items)) if all(isinstance(item, str | os.PathLike) for item in items) else []
