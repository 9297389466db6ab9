"""On import, patch Tornado so that one broken TLS connection does not break the others in its process.

Python 3.14 leaves a system error in OpenSSL's queue, and the thread's next read on any connection raises
it (https://github.com/python/cpython/issues/148594). Dask then drops a healthy worker. The patch clears the
queue whenever a stream closes. Dask processes can load this module with `--preload`.
"""

import contextlib
import ssl

from tornado.iostream import SSLIOStream

_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_close_fd = SSLIOStream.close_fd


def _close_and_clear_errors(stream: SSLIOStream) -> None:
    _close_fd(stream)
    # Python has no function to clear the queue, but clears it when it rejects a cipher list.
    with contextlib.suppress(ssl.SSLError):
        _CONTEXT.set_ciphers("no such cipher")


SSLIOStream.close_fd = _close_and_clear_errors  # type: ignore[method-assign,assignment]
