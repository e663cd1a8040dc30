"""Managers for psycopg 3.

A connection is handed out alive, outside any transaction, and with the settings that it had when it
was opened. While nothing is amiss, a checkout and a return together make one system call and send
nothing. No check waits beyond the acquire's deadline.
"""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from psycopg import AsyncConnection, Connection, OperationalError

from shardpool import AsyncManager, Manager, Meta
from shardpool.adapters import LONGEST_PING, Duration, callback, ping_threshold, ping_timeout
from shardpool.managers._conninfo import postgres_address
from shardpool.managers._psycopg_rules import (
    at_rest,
    can_commit,
    client_state,
    keep_baseline,
    ping,
    read_notifications,
    require_at_rest,
    restore,
)

__all__ = ["Psycopg", "AsyncPsycopg"]


class Psycopg(Manager[Connection[Any]]):
    """Pools `psycopg.Connection`s. A `with` block commits on a clean exit, and else rolls back.

    Args:
        conninfo: A connection string or URL, or a function that returns one for each connection.
        configure: Called with each new connection. What it does is committed, and every return
            restores the settings that it leaves.
        ping_after: A connection idle for this long is pinged at checkout. None never pings.
        connection_class: The class to open.
        connect_kwargs: Passed to `psycopg.connect`.
    """

    def __init__(
        self,
        conninfo: str | Callable[[], str] = "",
        *,
        configure: Callable[[Connection[Any]], object] | None = None,
        ping_after: Duration | None = 1.0,
        connection_class: type[Connection[Any]] = Connection,
        **connect_kwargs: Any,
    ) -> None:
        self._conninfo = callback("conninfo", _as_function(conninfo))
        self._configure = callback("configure", configure)
        self._ping_after = ping_threshold(ping_after)
        self._connection_class = connection_class
        self._connect_kwargs = connect_kwargs

    def connect(self) -> Connection[Any]:
        conninfo = postgres_address("conninfo", self._conninfo())
        conn = self._connection_class.connect(conninfo, **self._connect_kwargs)
        try:
            if self._configure:
                self._configure(conn)
                conn.commit()
            keep_baseline(conn)
        except BaseException:
            conn.close()
            raise
        return conn

    # The next three run on every checkout or return. Each opens with a test for "nothing to do"
    # that calls no function of ours, and takes `Any` so as to reach the baseline without a cast.

    def recycle(self, conn: Any, meta: Meta) -> None:
        readable = conn._pool.readable
        if (readable(0) and not read_notifications(conn)) or meta.idle_for >= self._ping_after:
            deadline = time.monotonic() + ping_timeout(meta.time_left)
            for _ in ping(conn):
                left = deadline - time.monotonic()
                if left <= 0 or not readable(left * 1000):
                    raise OperationalError("the server did not answer a ping in time")

    def commit(self, conn: Any) -> None:
        if conn.pgconn.transaction_status and can_commit(conn):
            conn.commit()

    def reset(self, conn: Any) -> None:
        baseline = conn._pool
        if (
            conn.pgconn.transaction_status
            or client_state(conn) != baseline.state
            or conn.lock.locked()
        ):
            require_at_rest(conn)
            conn.rollback()
            for setter, value in restore(conn):
                setter(value)

    def survives(self, conn: Connection[Any], error: Exception) -> bool:
        return at_rest(conn)


class AsyncPsycopg(AsyncManager[AsyncConnection[Any]]):
    """Pools `psycopg.AsyncConnection`s, as `Psycopg` does. They can move between loops.

    `conninfo` and `configure` may be plain or `async` functions.
    """

    def __init__(
        self,
        conninfo: str | Callable[[], str | Awaitable[str]] = "",
        *,
        configure: Callable[[AsyncConnection[Any]], object] | None = None,
        ping_after: Duration | None = 1.0,
        connection_class: type[AsyncConnection[Any]] = AsyncConnection,
        **connect_kwargs: Any,
    ) -> None:
        self._conninfo = _as_function(conninfo)
        self._configure = callback("configure", configure, awaited=True)
        self._ping_after = ping_threshold(ping_after)
        self._connection_class = connection_class
        self._connect_kwargs = connect_kwargs

    async def connect(self) -> AsyncConnection[Any]:
        if inspect.isawaitable(conninfo := self._conninfo()):
            conninfo = await conninfo
        conninfo = postgres_address("conninfo", conninfo)
        conn = await self._connection_class.connect(conninfo, **self._connect_kwargs)
        try:
            if self._configure:
                if inspect.isawaitable(configuring := self._configure(conn)):
                    await configuring
                await conn.commit()
            keep_baseline(conn)
        except BaseException:
            await conn.close()
            raise
        return conn

    async def recycle(self, conn: Any, meta: Meta) -> None:
        readable = conn._pool.readable
        if (readable(0) and not read_notifications(conn)) or meta.idle_for >= self._ping_after:
            loop, descriptor, arrived = asyncio.get_running_loop(), conn.fileno(), asyncio.Event()
            async with asyncio.timeout(LONGEST_PING):
                for _ in ping(conn):
                    # Watched only while waiting: a read that fails closes the descriptor.
                    loop.add_reader(descriptor, arrived.set)
                    try:
                        await arrived.wait()
                    finally:
                        loop.remove_reader(descriptor)
                    arrived.clear()

    async def commit(self, conn: Any) -> None:
        if conn.pgconn.transaction_status and can_commit(conn):
            await conn.commit()

    async def reset(self, conn: Any) -> None:
        baseline = conn._pool
        if (
            conn.pgconn.transaction_status
            or client_state(conn) != baseline.state
            or conn.lock.locked()
        ):
            require_at_rest(conn)
            await conn.rollback()
            for setter, value in restore(conn):
                await setter(value)

    def survives(self, conn: AsyncConnection[Any], error: Exception) -> bool:
        return at_rest(conn)

    def detach(self, conn: AsyncConnection[Any]) -> AsyncConnection[Any]:
        return conn

    async def attach(self, parked: AsyncConnection[Any]) -> AsyncConnection[Any]:
        parked.lock = asyncio.Lock()  # The old one belongs to any loop where it was contended.
        return parked


def _as_function(conninfo: str | Callable[[], Any]) -> Callable[[], Any]:
    if callable(conninfo):
        return conninfo
    address = postgres_address("conninfo", conninfo)
    return lambda: address
