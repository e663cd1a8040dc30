"""What the managers share for telling a live idle connection from a dead one.

A peer that closed has made the socket readable, which one system call shows. A peer that vanished
shows nothing, so a connection that has been idle for long enough is also pinged.
"""

import math
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from .._config import Duration, seconds
from .._manager import Meta

if sys.platform == "linux":
    from fcntl import ioctl
    from termios import TIOCOUTQ

Readable = Callable[[float], object]
"""Waits up to that many milliseconds, and is true if input, an error or a close has arrived."""

SHORTEST_PING = 0.05
"""What a ping gets when the acquire has no time left, so that `timeout=0` spares a healthy peer."""

LONGEST_PING = 2.0
"""After this, the rest of the acquire's time is better spent on a new connection."""

_LONGEST_QUEUE = 120.0  # PgBouncer's own default limit
_HIGHEST_PID = 2**22


def watch(descriptor: int) -> Readable:
    """Return the `Readable` of a socket. It holds no descriptor, and serves one user at a time."""
    if not hasattr(select, "poll"):  # Windows, whose `select` takes any descriptor.
        return lambda wait: select.select([descriptor], [], [], wait / 1000)[0]
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return poller.poll


def ping_timeout(time_left: float | None) -> float:
    """Return how long a ping may take: half of what the acquire has left, so that it can dial."""
    half = math.inf if time_left is None else time_left / 2
    return min(max(half, SHORTEST_PING), LONGEST_PING)


def ping_is_due(conn: Any, meta: Meta, ping_after: float) -> bool:
    """Whether it has been idle for long enough. A hurried caller's is not sent into a queue."""
    if meta.idle_for < ping_after:
        return False
    return meta.time_left is None or meta.time_left > 2 * SHORTEST_PING or not _has_pooler(conn)


def ping_waits(conn: Any, descriptor: int, time_left: float | None) -> Iterator[float]:
    """How long to wait for a ping's answer. Take the next whenever one passes: at last it raises.

    A pooler such as PgBouncer queues a ping like any query. If one has received it, the ping gets
    all of the caller's time, and then fails with no `TimeoutError`, as nothing is wrong with the
    other connections.
    """
    has_pooler, first = _has_pooler(conn), ping_timeout(time_left)
    end = time.monotonic() + (_LONGEST_QUEUE if time_left is None else time_left) - SHORTEST_PING

    def waits() -> Iterator[float]:
        yield first
        if not (has_pooler and _has_arrived(descriptor)):
            raise TimeoutError("the server did not answer a ping in time")
        yield max(end - time.monotonic(), 0)
        raise ConnectionError("a ping is still waiting in the pooler's queue")

    return waits()


def _has_pooler(conn: Any) -> bool:
    """PostgreSQL tells a client the id of its process. A pooler has none, and makes one up."""
    with suppress(Exception):
        if hasattr(conn, "get_server_pid"):  # asyncpg
            pid = conn.get_server_pid()
        elif hasattr(conn, "_backend_key_data"):  # pg8000
            pid = int.from_bytes(conn._backend_key_data[:4])
        else:  # psycopg's own libpq object, or a connection of psycopg 2 or 3
            pid = (conn if hasattr(conn, "backend_pid") else conn.info).backend_pid
        return not 0 < pid <= _HIGHEST_PID
    return False


def _has_arrived(descriptor: int) -> bool:
    """Whether the peer has acknowledged all that was sent, as far as the system tells."""
    if sys.platform == "linux":
        with suppress(OSError):
            return not any(ioctl(descriptor, TIOCOUTQ, bytes(4)))
    return True


def ping_threshold(ping_after: Duration | None) -> float:
    """Return the option `ping_after` as the idle seconds from which a connection is pinged."""
    return math.inf if ping_after is None else seconds("ping_after", ping_after, zero=True)
