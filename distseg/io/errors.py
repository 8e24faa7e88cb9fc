"""Translates the errors of decoders, file systems and servers to one sentence that names the file and the cause."""

import errno
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from distseg.core.errors import InputError, RunError
from distseg.core.paths import redact_message, redact_url
from distseg.io.remote import TRANSIENT_HTTP_STATUSES, is_remote

DAMAGED = "is truncated or damaged ({}); fetch or export it again."
UNREADABLE = "cannot be opened as an image ({}); check that it is one, and that it is complete."
UNSUPPORTED = "is not in a format that distseg reads ({}); convert it to GeoTIFF, OME-TIFF or Zarr."

_UNSUPPORTED_TEXT = re.compile(
    r"not recognized as being in a supported|not a TIFF file|codec not available|missing codec"
    r"|compression support is not configured|not supported|not implemented|cannot yet read|requires the .* package",
    re.IGNORECASE,
)
_CONNECTION_TEXT = re.compile(r"CURL error|Could ?n.t (connect|resolve)|Failed to connect|timed out", re.IGNORECASE)
_HTTP_STATUS_TEXT = re.compile(r"(?:HTTP (?:error|response) code[^:]*(?:://\S+)?:|response_code=) ?(\d+)")
# These modules raise their own classes for a broken connection, and most are optional dependencies.
_NETWORK_MODULES = ("aiohttp.", "botocore.", "aiobotocore.", "fsspec.exceptions")
_SYSTEM_ERRNOS = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE)


class _HttpFailureLog(logging.Handler):
    """Keeps each thread's last failed request. GDAL only logs the server's answer, and then raises a decoding error."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.thread_state = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        if _HTTP_STATUS_TEXT.search(message := record.getMessage()):
            self.thread_state.message = message


_http_failure_log = _HttpFailureLog()
logging.getLogger("rasterio").addHandler(_http_failure_log)


def create_damage_error(path: str, detail: str) -> InputError:
    return InputError(f"{redact_url(path)} {DAMAGED.format(detail)}")


@contextmanager
def translate_read_errors(path: str, problem: str) -> Iterator[None]:
    """Raise `InputError` with the template `problem`, unless the error has a cause other than the file's content."""
    _http_failure_log.thread_state.message = ""
    try:
        yield
    except InputError, RunError, MemoryError:
        raise
    except Exception as error:  # Each codec, store and protocol raises its own classes.
        translated_error = _translate_error(path, problem, error)
        try:
            raise translated_error from None
        finally:
            # GDAL's errors do not survive pickling, and Dask would then replace the type of ours.
            translated_error.__context__ = None


def _translate_error(path: str, problem: str, error: BaseException) -> Exception:
    name = redact_url(path)
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    detail = redact_message(str(causes[-1]) or type(causes[-1]).__name__, path)
    detail = " ".join(detail.split()).rstrip(".")
    if isinstance(error, ImportError) and is_remote(path):
        return InputError(f"{name} needs further packages; run pip install 'distseg[remote]'.")
    status = _find_http_status(causes)
    if status and status >= HTTPStatus.BAD_REQUEST:
        answer = f"HTTP {status} {HTTPStatus(status).phrase}" if status in HTTPStatus else f"HTTP {status}"
        if status in TRANSIENT_HTTP_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return RunError(f"the server of {name} answered {answer}; run the same command again to resume.")
        return InputError(f"the server of {name} answered {answer}; check the URL and the credentials.")
    if any(type(cause).__name__ == "NoCredentialsError" for cause in causes):
        return InputError(f"{name} needs credentials ({detail}); set the AWS_* variables.")
    if status == 0 or any(map(_is_connection_error, causes)):
        return RunError(f"the connection to {name} failed ({detail}); run the same command again to resume.")
    if any(isinstance(cause, OSError) and cause.errno in _SYSTEM_ERRNOS for cause in causes):
        return RunError(f"the system could not read {name} ({detail}).")
    if isinstance(error, PermissionError) or "Permission denied" in detail:
        return InputError(f"{name} cannot be read ({detail}); check its permissions.")
    if isinstance(error, FileNotFoundError) or "No such file or directory" in detail:
        return InputError(f"{name} or a file that it refers to does not exist ({detail}); check the path.")
    is_unsupported = isinstance(error, NotImplementedError) or _UNSUPPORTED_TEXT.search(detail)
    return InputError(f"{name} {(UNSUPPORTED if is_unsupported else problem).format(detail)}")


def _find_http_status(causes: list[BaseException]) -> int | None:
    """Return the status of a failed request of aiohttp, botocore or GDAL. GDAL's is 0 if there was no answer."""
    for cause in causes:
        if isinstance(status := getattr(cause, "status", None), int):
            return status
        if isinstance(response := getattr(cause, "response", None), dict) and "ResponseMetadata" in response:
            return int(response["ResponseMetadata"].get("HTTPStatusCode", 0))
    texts = [*map(str, causes), _http_failure_log.thread_state.message]
    return next((int(match[1]) for match in map(_HTTP_STATUS_TEXT.search, texts) if match), None)


def _is_connection_error(error: BaseException) -> bool:
    is_network_class = type(error).__module__.startswith(_NETWORK_MODULES)
    return (
        is_network_class
        or isinstance(error, ConnectionError | TimeoutError)
        or bool(_CONNECTION_TEXT.search(str(error)))
    )
