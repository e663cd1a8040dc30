"""Checking and closing for a driver of which we know little: its socket, and how to ping it."""

import os
import socket
import stat
import threading
from asyncio import AbstractEventLoop as _Loop
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedRWPair, UnsupportedOperation
from typing import Any

from .._manager import Meta
from .._runtime.loops.companions import shared_claim
from .._runtime.loops.ticker import Ticker
from .._runtime.threads import unless_short
from .._runtime.tls import recover_from_tls
from ._liveness import ping_is_due, ping_waits, watch

_CLOSED = -1  # As a closed socket has it.


def check_connection(
    conn: Any,
    meta: Meta,
    ping: Callable[[Any], object],
    ping_after: float,
    loop: _Loop | None = None,
) -> None:
    """Call `ping(conn)` if input has arrived or `ping_after` has passed, within the deadline.

    Only the driver can tell a notification from a goodbye, so input alone rejects nothing. Where
    the socket is out of sight, input goes unseen and the ping has no deadline. A `ping` that
    lets a loop run, as in a greenlet, gives that `loop`.
    """
    descriptor = _descriptor(conn)
    if descriptor == _CLOSED or ping_is_due(conn, meta, ping_after) or _has_input(descriptor):
        with cut_off_if_silent(conn, meta.time_left, loop):
            ping(conn)


@contextmanager
def cut_off_if_silent(
    conn: Any, time_left: float | None, loop: _Loop | None = None
) -> Iterator[None]:
    """Give a block as long as a ping gets. Then shut the socket down, so that any read fails.

    A block that awaits gives its own `loop` for the timer. Any other uses one that the pool already
    has, and without one has no deadline.
    """
    descriptor = socket_of(conn)
    if descriptor is None or _identify(descriptor) is None:
        yield
        return
    alarm = _Alarm(descriptor, ping_waits(conn, descriptor, time_left), loop)
    try:
        yield
    except Exception:
        if alarm.stop() is None:
            raise
    finally:
        failure = alarm.stop()
    if failure is not None:
        raise failure


@contextmanager
def closing_fully(conn: Any) -> Iterator[None]:
    """Wrap a driver's `close()`, and also close the file that pg8000 leaves over its socket.

    Without the GIL, that file and its descriptor could otherwise last until a collection.
    """
    file = getattr(conn, "_sock", None)
    try:
        yield
    finally:
        if isinstance(file, BufferedRWPair):
            try:
                file.close()
            except OSError as error:  # It holds a goodbye, which a dead server cannot take.
                recover_from_tls(error)


def socket_of(conn: Any) -> int | None:
    """A manager's `socket_of`, for any driver that shows its socket. None once that is closed."""
    descriptor = _descriptor(conn)
    return None if descriptor == _CLOSED else descriptor


def shutdown_of(descriptor: int | None) -> Callable[[int], None]:
    """Give a socket's `shutdown`, which needs no loop or new descriptor, and ignores errors."""
    identity = None if descriptor is None else _identify(descriptor)

    def shutdown(how: int) -> None:
        # A driver that fails closes its descriptor, and the number is reused.
        if descriptor is not None and identity and _identify(descriptor) == identity:
            with suppress(OSError):
                sock = socket.socket(fileno=descriptor)
                try:
                    sock.shutdown(how)
                finally:
                    sock.detach()

    return shutdown


def _descriptor(conn: Any) -> int | None:
    """Return the socket of a connection that has `fileno()`, or is of a driver that we know."""
    if hasattr(conn, "get_server_pid") and conn._transport is not None:  # asyncpg
        conn = conn._transport.get_extra_info("socket")
        if conn is None:  # A transport with TLS forgets the socket that it has closed.
            return _CLOSED
    for name in None, "_usock", "_sock":
        holder = conn if name is None else getattr(conn, name, None)
        if callable(fileno := getattr(holder, "fileno", None)):
            try:
                number = fileno()
            except (NotImplementedError, UnsupportedOperation):
                return None
            except Exception:  # psycopg's raises once the connection is lost.
                return _CLOSED
            return max(number, _CLOSED) if isinstance(number, int) else None
    return None


def _has_input(descriptor: int | None) -> bool:
    return descriptor is not None and bool(watch(descriptor)(0)) and bool(_identify(descriptor))


def _identify(descriptor: int) -> tuple[int] | None:
    """What tells a socket from a later one with its number. None for a file or a pipe."""
    if os.name == "nt":
        return (descriptor,)
    with suppress(OSError):
        if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
            return (status.st_ino,)
    return None


class _Alarm:
    """Shuts a socket down when `waits` raises, unless it has been stopped."""

    def __init__(self, descriptor: int, waits: Iterator[float], loop: _Loop | None) -> None:
        self._shutdown, self._waits = shutdown_of(descriptor), waits
        self._where = loop or unless_short(shared_claim)
        self._lock = threading.Lock()  # guards the three fields below
        self._ticker: Ticker | None = None
        self._failure: OSError | None = None
        self._stopped = False
        self._ring()

    def stop(self) -> OSError | None:
        with self._lock:
            if self._ticker is not None and not self._stopped:
                self._ticker.stop()
            self._stopped = True
            return self._failure

    def _ring(self) -> None:
        with self._lock:
            if self._stopped or self._where is None:
                return
            try:
                self._ticker = Ticker(self._where, next(self._waits), self._ring, once=True)
            except OSError as failure:
                self._failure = failure
                self._shutdown(socket.SHUT_RDWR)
