"""Settings that make GDAL and fsspec retry the transient failures of a server. s3fs retries by default."""

import os
import re
from collections.abc import Awaitable, Callable
from typing import Any
lazy import asyncio

lazy import aiohttp

TRANSIENT_HTTP_STATUSES = (408, 429, 500, 502, 503, 504)
# GDAL roughly doubles the delay, in seconds, with each retry. Environment variables of these names take precedence.
DEFAULT_RETRY_SETTINGS = {"GDAL_HTTP_MAX_RETRY": "5", "GDAL_HTTP_RETRY_DELAY": "0.5"}


def is_remote(path: str) -> bool:
    """Return whether `path` is a URL or is in one of GDAL's network file systems, possibly inside an archive."""
    is_local_url = re.match(r"(file|zip|tar|gzip|vrt)(\+file)?://(?!.*://)", path)
    return bool(re.search(r"/vsi(curl|s3|gs|az|adls|oss|swift|webhdfs)", path) or ("://" in path and not is_local_url))


def get_retry_settings() -> dict[str, str]:
    return {name: os.environ.get(name, default) for name, default in DEFAULT_RETRY_SETTINGS.items()}


def get_storage_options(url: str) -> dict[str, Any]:
    """Return the fsspec options for `url`."""
    return {"client_kwargs": {"middlewares": (_retry_request,)}} if url.startswith(("http://", "https://")) else {}


async def _retry_request(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """Retry with GDAL's settings, as an aiohttp client middleware. fsspec's HTTP file system never retries."""
    settings = get_retry_settings()
    for attempt in range(int(settings["GDAL_HTTP_MAX_RETRY"])):
        try:
            response = await send(request)
        except aiohttp.ClientConnectionError:
            pass
        else:
            if response.status not in TRANSIENT_HTTP_STATUSES:
                return response
            response.release()
        await asyncio.sleep(float(settings["GDAL_HTTP_RETRY_DELAY"]) * 2**attempt)
    return await send(request)
