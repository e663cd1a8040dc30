"""What the managers share for telling a live idle connection from a dead one.

A peer that closed has made the socket readable, which one system call shows. A peer that vanished
shows nothing, so a connection that has been idle for long enough is also pinged.
"""

import math
import select
from collections.abc import Callable

from ._options import Duration, seconds

Readable = Callable[[float], object]
"""Waits up to that many milliseconds, and is true if input, an error or a close has arrived."""

SHORTEST_PING = 0.05
"""What a ping gets when the acquire has no time left, so that `timeout=0` spares a healthy peer."""

LONGEST_PING = 2.0
"""After this, the rest of the acquire's time is better spent on a new connection."""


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


def ping_threshold(ping_after: Duration | None) -> float:
    """Return the option `ping_after` as the idle seconds from which a connection is pinged."""
    return math.inf if ping_after is None else seconds("ping_after", ping_after, zero=True)
