"""A manager for asyncpg.

A connection is handed out alive and outside any transaction, and only on the loop that opened it.
While nothing is amiss, a checkout and a return send nothing.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg

from shardpool import AsyncManager, Meta
from shardpool.adapters import LONGEST_PING, Duration, callback, ping_threshold, watch
from shardpool.managers._conninfo import postgres_address

__all__ = ["Asyncpg"]

_CLOSE_TIMEOUT = 2.0


class Asyncpg(AsyncManager[asyncpg.Connection]):
    """Pools `asyncpg.Connection`s. Statements commit themselves; an open transaction rolls back.

    Args:
        dsn: A URL, or a plain or `async` function that returns one for each connection.
        configure: A plain or `async` function, called with each new connection.
        ping_after: A connection idle for this long is pinged at checkout. None never pings.
        connect_kwargs: Passed to `asyncpg.connect`.
    """

    immovable_reason = "an asyncpg connection works only on the event loop that opened it"

    def __init__(
        self,
        dsn: str | Callable[[], str | Awaitable[str]] | None = None,
        *,
        configure: Callable[[asyncpg.Connection], object] | None = None,
        ping_after: Duration | None = 1.0,
        **connect_kwargs: Any,
    ) -> None:
        self._dsn = dsn
        self._configure = callback("configure", configure, awaited=True)
        self._ping_after = ping_threshold(ping_after)
        self._connect_kwargs = connect_kwargs
        # Connections between `survives` and `reset`. Each is added and removed by its holder, and
        # the set's own lock guards those single steps. A clean return only sees that it is empty.
        self._unproven: set[asyncpg.Connection] = set()

    async def connect(self) -> asyncpg.Connection:
        dsn = self._dsn() if callable(self._dsn) else self._dsn
        if inspect.isawaitable(dsn):
            dsn = await dsn
        if dsn is not None:
            dsn = postgres_address("dsn", dsn)
        conn = await asyncpg.connect(dsn, **self._connect_kwargs)
        try:
            if self._configure and inspect.isawaitable(configuring := self._configure(conn)):
                await configuring
        except BaseException:
            conn.terminate()
            raise
        return conn

    async def recycle(self, conn: asyncpg.Connection, meta: Meta) -> None:
        if conn.is_closed():
            raise asyncpg.InterfaceError("the connection is closed")
        # asyncpg reads whenever the loop turns, but the loop may not have turned since a close.
        readable = watch(conn._transport.get_extra_info("socket").fileno())
        if readable(0) or meta.idle_for >= self._ping_after:
            await _ping(conn)

    def survives(self, conn: asyncpg.Connection, error: Exception) -> bool:
        # Another task may still be running a query, and only a query of ours can show that.
        self._unproven.add(conn)
        return _at_rest(conn)

    async def reset(self, conn: asyncpg.Connection) -> None:
        if not _at_rest(conn):
            raise asyncpg.InterfaceError("the connection is closed, or is cancelling a query")
        if unproven := bool(self._unproven) and conn in self._unproven:
            self._unproven.remove(conn)
        if conn.is_in_transaction() or conn._top_xact:
            conn._top_xact = None  # Or the next `transaction()` would take itself for a nested one.
            await conn.execute("rollback")
        elif unproven:
            await _ping(conn)

    async def disconnect(self, conn: asyncpg.Connection) -> None:
        self._unproven.discard(conn)
        try:
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await conn.close()  # Unlike `terminate`, this stops a query that is still running.
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
            conn.terminate()


def _at_rest(conn: asyncpg.Connection) -> bool:
    return not conn.is_closed() and not conn._protocol._is_cancelling()


async def _ping(conn: asyncpg.Connection) -> None:
    try:
        await conn.execute("select", timeout=LONGEST_PING)
    except (TimeoutError, asyncio.CancelledError):
        conn.terminate()  # A polite close would wait on the same silent network.
        raise
