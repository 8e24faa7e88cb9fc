"""The client of S3-compatible storage."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
lazy import asyncio

lazy import fsspec
lazy from botocore.exceptions import BotoCoreError, ClientError
lazy from fsspec.asyn import sync

from distseg.core.errors import InputError
from distseg.core.paths import S3Path, redact_message

MAX_CONCURRENT_REQUESTS = 32


def get_s3_filesystem() -> Any:
    """Return an s3fs file system that reaches the same endpoint as GDAL, and sees other processes' changes."""
    settings: dict[str, Any] = {"use_listings_cache": False}
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not endpoint and (endpoint := os.environ.get("AWS_S3_ENDPOINT")) and "://" not in endpoint:
        endpoint = f"{'https' if _read_gdal_flag('AWS_HTTPS', default=True) else 'http'}://{endpoint}"
    if endpoint:
        settings["endpoint_url"] = endpoint
    if _read_gdal_flag("AWS_NO_SIGN_REQUEST", default=False):
        settings["anon"] = True
    try:
        return fsspec.filesystem("s3", **settings)
    except ImportError:
        raise InputError("s3:// URLs need s3fs; install distseg with its [remote] extra.") from None


def list_objects(prefix: S3Path) -> list[str]:
    """Return the names, relative to `prefix`, of all the objects below it."""
    locations = get_s3_filesystem().find(f"{prefix.location}/")
    names = (location[len(prefix.location) + 1 :] for location in locations)
    return [name for name in names if name]


def remove_objects(prefix: S3Path, names: list[str]) -> None:
    """Remove exactly these objects. `rm` would expand a name that looks like a glob pattern."""
    filesystem = get_s3_filesystem()
    run_for_each(filesystem._rm_file, [((prefix / name).location,) for name in names])


def run_for_each(coroutine_function: Any, argument_lists: list[tuple[Any, ...]]) -> list[Any]:
    """Call a coroutine method of the file system concurrently, once for each list of arguments."""

    async def run_all() -> list[Any]:
        semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)

        async def run_one(arguments: tuple[Any, ...]) -> Any:
            async with semaphore:
                return await coroutine_function(*arguments)

        # Every request ends before an error is raised, so that none of them outlives the clean-up.
        return await asyncio.gather(*map(run_one, argument_lists), return_exceptions=True)

    results: list[Any] = sync(get_s3_filesystem().loop, run_all)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


@contextmanager
def translate_s3_errors(path: S3Path, error_type: type[Exception]) -> Iterator[None]:
    """Raise the errors of s3fs and botocore as `error_type`."""
    get_s3_filesystem()
    try:
        yield
    except (OSError, BotoCoreError, ClientError) as error:
        detail = redact_message(str(error)).rstrip(".")
        raise error_type(
            f"{path} cannot be written ({detail}); check the bucket, the endpoint and the credentials."
        ) from None


def _read_gdal_flag(name: str, default: bool) -> bool:
    return os.environ[name].upper() not in ("NO", "FALSE", "OFF", "0") if name in os.environ else default
