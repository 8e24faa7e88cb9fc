"""Keeps the failure of one TLS connection from closing the others (https://github.com/python/cpython/issues/148594).

After a write to a closed peer, CPython leaves the error in OpenSSL's queue for the thread. Each later read that would
block then raises that error, on any connection, so the loss of one worker would disconnect the whole cluster.
"""

import ssl
from contextlib import suppress

from tornado.iostream import IOStream, SSLIOStream


def isolate_tls_errors() -> None:
    """Make this process clear the queue whenever it closes one of Dask's TLS streams. A second call does nothing."""
    SSLIOStream.close_fd = _close_and_clear_errors  # type: ignore[method-assign]


def dask_setup(server: object) -> None:
    """The entry point for the ``--preload`` option of Dask's commands."""
    isolate_tls_errors()


def _close_and_clear_errors(self: IOStream) -> None:
    IOStream.close_fd(self)
    # The ssl module has no function that clears the queue, but it does so when it rejects a list of ciphers.
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no-such-cipher")
