"""How the Redis pool opens, checks and closes connections.

They are typed `Any` here: `connection_class` can be any class, and redis-py's own are untyped.
"""

import time
import weakref
from contextlib import suppress
from socket import socket
from typing import Any

import redis

from shardpool import Manager, Meta, adapters
from shardpool.adapters import PerProcess
from shardpool.integrations._redis_metrics import IDLE, Tally, record_dial


class Connections(Manager[Any]):
    """Gets each connection from its owner's `make_connection()`, and knows which are open."""

    def __init__(self, owner: redis.ConnectionPool, ping_after: float) -> None:
        self._ping_after = ping_after
        self._owner = weakref.ref(owner)  # so that dropping the owner closes its connections
        self._class, self._kwargs = owner.connection_class, owner.connection_kwargs
        # An entry is added by the dial, and removed by whoever closes the connection or gives it
        # away. The dict's own lock guards those single steps.
        self.open = PerProcess(dict[Any, Tally])
        self._outdated = adapters.OutdatedErrors()

    def connect(self) -> Any:
        if (owner := self._owner()) is None:  # Someone kept `.shardpool`, and dropped the rest.
            conn: Any = self._class(**self._kwargs)
            conn.connect()
            return conn
        started = time.monotonic()
        conn = owner.make_connection()
        unlimited = getattr(conn, "socket_connect_timeout", 0) is None
        if unlimited and "socket_connect_timeout" not in owner.connection_kwargs:
            conn.socket_connect_timeout = adapters.CONNECT_TIMEOUT
        # Listed before it connects, so that a `set_retry` or a new token meanwhile reaches it.
        tally = self.open()[conn] = Tally(owner)
        try:
            conn.connect()
        except BaseException:
            self.disconnect(conn)
            raise
        tally.count_as(IDLE)
        record_dial(owner, started)
        return conn

    def retryable(self, error: Exception) -> bool:
        return adapters.retryable(error)

    def outdated(self, conn: Any, error: Exception) -> adapters.Outdated:
        return self._outdated(conn, error)

    def recycle(self, conn: Any, meta: Meta) -> None:
        if not hasattr(conn, "_sock"):
            conn.connect()  # It may not say whether it is closed, and this is harmless if not.
        # `can_read` raises if the server has closed, and would dial if we had.
        if not is_reusable(conn) or conn.can_read():
            raise redis.ConnectionError("the connection is closed, or has an unread reply")
        if meta.idle_for >= self._ping_after and isinstance(getattr(conn, "_sock", None), socket):
            _ping(conn, adapters.ping_timeout(meta.time_left))
        conn.re_auth()

    def disconnect(self, conn: Any) -> None:
        self.disown(conn)
        conn.disconnect()

    def socket_of(self, conn: Any) -> int | None:
        return adapters.socket_of(conn)

    def disown(self, conn: Any) -> None:
        self.count_as(conn, None)
        self.open().pop(conn, None)

    def count_as(self, conn: Any, state: object) -> None:
        if tally := self.open().get(conn):
            tally.count_as(state)


def _ping(conn: Any, seconds: float) -> None:
    conn.send_command("PING", check_health=False)
    if not conn.can_read(timeout=seconds):
        raise TimeoutError("the server did not answer a ping in time")
    with suppress(redis.ResponseError):  # A user who may not ping has had an answer all the same.
        conn.read_response()


def is_reusable(conn: Any) -> bool:
    """Say whether a connection is open, as far as it tells, and not marked for a reconnect."""
    return (
        getattr(conn, "_sock", True) is not None
        and getattr(conn, "is_connected", True)
        and not conn.should_reconnect()
    )
