"""Keeps the failure of one TLS connection from spreading to the others that its thread uses.

OpenSSL queues errors by thread. Python 3.13 and 3.14 leave a failed write in that queue, and raise
it again for every read that must wait, on any socket (https://github.com/python/cpython/issues/148594).
A handshake empties the queue, so a thread that dials for itself recovers. Our callers do not dial.
"""

import sys
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any


def clear_tls_errors() -> None:
    """Empty the calling thread's queue, in a microsecond or two."""
    if ssl := sys.modules.get("ssl"):
        # Python has no call for this, but does it whenever it reports a bad certificate.
        with suppress(ssl.SSLError):
            _context(ssl).load_verify_locations(cadata="not a certificate")


@cache
def _context(ssl: ModuleType) -> Any:
    """Shared by all threads. Nothing is ever loaded into it."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
