"""Checking and closing for a driver of which we know little: its socket, and how to ping it."""

import os
import socket
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedRWPair, UnsupportedOperation
from typing import Any

from .._manager import Meta
from .._runtime.tls import recover_from_tls
from ._liveness import ping_timeout, watch

_CLOSED = -1  # As a closed socket has it.


def check_connection(
    conn: Any, meta: Meta, ping: Callable[[Any], object], ping_after: float
) -> None:
    """Call `ping(conn)` if input has arrived or `ping_after` has passed, within the deadline.

    Only the driver can tell a notification from a goodbye, so input alone rejects nothing. Where
    the socket is out of sight, input goes unseen and the ping has no deadline.
    """
    descriptor = _descriptor(conn)
    due = meta.idle_for >= ping_after
    if descriptor == _CLOSED:
        ping(conn)
    elif descriptor is not None and (due or watch(descriptor)(0)) and _is_socket(descriptor):
        with _cut_off(descriptor, after=ping_timeout(meta.time_left)):
            ping(conn)
    elif due:
        ping(conn)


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


def _descriptor(conn: Any) -> int | None:
    """Return the socket of a connection that has `fileno()`, or is pg8000's or PyMySQL's."""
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


def _is_socket(descriptor: int) -> bool:
    """A `fileno()` may be that of a file or a pipe, whose being readable says nothing."""
    try:
        return os.name == "nt" or stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    except OSError:
        return False


@contextmanager
def _cut_off(descriptor: int, *, after: float) -> Iterator[None]:
    """Shut a socket down if the block lasts too long, which makes any driver's read fail."""
    # A duplicate, because a driver that fails closes its descriptor and the number is reused.
    duplicate = socket.dup(descriptor)
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        with suppress(OSError), socket.socket(fileno=socket.dup(duplicate)) as sock:
            sock.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(after, expire)
    try:
        timer.start()
        try:
            yield
        except Exception:
            if not expired.is_set():
                raise
        finally:
            timer.cancel()
            timer.join()
    finally:
        socket.close(duplicate)
    if expired.is_set():
        raise TimeoutError("the server did not answer a ping in time")
