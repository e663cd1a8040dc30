"""Keeps the failure of one TLS connection from spreading to the others that its thread uses.

OpenSSL queues errors by thread. Python 3.13 and 3.14 leave a failed write in that queue, and raise
it again for every read that must wait, on any socket (https://github.com/python/cpython/issues/148594).
A handshake empties the queue, so a thread that dials for itself recovers. Our callers do not dial.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from traceback import walk_tb


def recover_from_tls(error: object) -> None:
    """Empty the calling thread's queue, if the `ssl` module had a part in `error`.

    Other errors must not reach OpenSSL, whose locks a forked child may have inherited shut.
    """
    if any(map(_raised_by_ssl, _chain(error))):
        ssl = sys.modules["ssl"]
        # Python has no call for this, but does it whenever it reports a bad certificate.
        with suppress(ssl.SSLError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata="none")


def _chain(error: object) -> Iterator[BaseException]:
    """An error and those that led to it, since a driver raises its own in place of the socket's."""
    seen = set()
    while isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__ if error.__cause__ is None else error.__cause__


def _raised_by_ssl(error: BaseException) -> bool:
    return isinstance(error, OSError) and any(
        frame.f_globals.get("__name__") == "ssl" for frame, _ in walk_tb(error.__traceback__)
    )
