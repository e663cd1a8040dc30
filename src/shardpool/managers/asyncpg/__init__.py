"""A manager for asyncpg. `track` serves an adapter whose host opens the connections itself.

A connection is handed out alive, idle and outside any transaction, and only on the loop that opened
it. While nothing is amiss, a checkout and a return send nothing.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import asyncpg

from shardpool import AsyncManager, Meta, adapters
from shardpool.adapters import Duration, ping_threshold, watch
from shardpool.adapters.sql.postgresql import PostgreSQL

from ._connection import lend, renew, track
from ._tracker import InterfaceError, ProtocolTracker

__all__ = ["Asyncpg", "renew", "track"]

_CLOSE_TIMEOUT = 2.0

_Hook = Callable[[asyncpg.Connection], object] | None


class Asyncpg(adapters.SessionRules, AsyncManager[asyncpg.Connection]):
    """Pools `asyncpg.Connection`s. Outside a transaction, each statement commits itself.

    Each function may be plain or `async`, and what it does is committed.

    Args:
        dsn: A URL, or a function that returns one for each connection.
        configure: Called with each new connection.
        reset: Called at each return, after the rollback. If it raises, the connection is closed.
        check: Called before a connection is lent again. If it raises, the caller gets another.
        clean_session: Whether a return discards the session's state and runs `configure` again.
            By default it does if the borrower may have changed that state.
        ping_after: A connection idle for this long is pinged at checkout. None never pings.
        connect_kwargs: Passed to `asyncpg.connect`. `timeout` is 10 s unless it is set.
    """

    immovable_reason = "an asyncpg connection works only on the event loop that opened it"

    def __init__(
        self,
        dsn: str | Callable[[], str | Awaitable[str]] | None = None,
        *,
        configure: _Hook = None,
        reset: _Hook = None,
        check: _Hook = None,
        clean_session: bool | None = None,
        ping_after: Duration | None = 1.0,
        **connect_kwargs: Any,
    ) -> None:
        self._dsn = dsn
        super().__init__(configure, reset, check, clean_session, awaited=True)
        self._ping_after = ping_threshold(ping_after)
        self._catalog = adapters.PerProcess(PostgreSQL)
        self._connect_kwargs = connect_kwargs
        connect_kwargs.setdefault("timeout", adapters.CONNECT_TIMEOUT)

    async def connect(self) -> asyncpg.Connection:
        dsn = self._dsn() if callable(self._dsn) else self._dsn
        if inspect.isawaitable(dsn):
            dsn = await dsn
        keywords = self._connect_kwargs
        with adapters.dialing("dsn", "" if dsn is None else dsn, keywords, "postgresql") as found:
            raw = await asyncpg.connect(found[0] or None, **keywords)
        try:
            conn = track(raw, self._catalog())
            await self._set_up(conn)
            await conn.tracker.load_catalog()
        except BaseException:
            raw.terminate()
            raise
        self._outdated.opened(conn)
        return conn

    async def recycle(self, conn: asyncpg.Connection, meta: Meta) -> None:
        _require_at_rest(conn)
        # asyncpg reads whenever the loop turns, but the loop may not have turned since a close.
        raw, descriptor = conn.tracker.raw, conn._transport.get_extra_info("socket").fileno()
        if watch(descriptor)(0) or adapters.ping_is_due(raw, meta, self._ping_after):
            await _ping(raw, adapters.ping_waits(raw, descriptor, meta.time_left))
        await conn.tracker.load_catalog()
        if self._check:
            await _run_hook("check", self._check, conn)

    def survives(self, conn: asyncpg.Connection, error: Exception) -> bool:
        return bool(conn.tracker.at_rest)

    def begin(self, conn: asyncpg.Connection) -> None:
        conn.tracker.begins = True

    def renew(self, conn: asyncpg.Connection) -> asyncpg.Connection:
        return renew(conn)

    def disown(self, conn: asyncpg.Connection) -> None:
        conn.tracker.raw._proxy = None  # Without this cycle, dropping `conn` closes it at once.

    async def commit(self, conn: asyncpg.Connection) -> None:
        await conn.tracker.commit()

    async def reset(self, conn: asyncpg.Connection) -> None:
        _require_at_rest(conn)
        await (tracker := conn.tracker).roll_back()
        if self._clean or (self._clean is None and tracker.changed):
            await tracker.clean()
            await self._set_up(conn)
        tracker.session.clear()
        if self._reset:
            await _run_hook("reset", self._reset, conn)

    async def cancel(self, conn: asyncpg.Connection) -> None:
        if type(tracker := conn.tracker) is ProtocolTracker:  # Else its lease is over.
            await tracker.cancel()

    async def disconnect(self, conn: asyncpg.Connection) -> None:
        try:
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await conn.close()  # Unlike `terminate`, this stops a query that is still running.
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
            conn.terminate()
        finally:
            # Older asyncpg leaves the socket open if a close is cut short while it stops a query.
            if not conn._transport.is_closing():
                conn._transport.abort()

    async def _set_up(self, conn: asyncpg.Connection) -> None:
        """`configure` gets an object of its own, so that what it prepares outlasts a lease."""
        await _run_hook("configure", self._configure, lend(conn.tracker))
        conn.tracker.raw._proxy = conn  # Listeners are called with the borrower's.


def _require_at_rest(conn: asyncpg.Connection) -> None:
    if not conn.tracker.at_rest:
        raise InterfaceError(
            "the connection is closed, or an operation is still running on it: "
            "await every query before the lease ends"
        )


async def _run_hook(option: str, hook: _Hook, conn: asyncpg.Connection) -> None:
    """Commit what the hook does, and take the session as it leaves it for a clean one."""
    if hook is not None and inspect.isawaitable(result := hook(conn)):
        await result
    _require_at_rest(conn)
    conn._top_xact = None  # Or the next `transaction()` would take itself for a nested one.
    if conn.is_in_transaction() and await conn.execute("commit") != "COMMIT":
        raise InterfaceError(f"{option} left the connection in a failed transaction")
    conn.tracker.mark_clean()


async def _ping(conn: asyncpg.Connection, waits: Iterator[float]) -> None:
    answer = asyncio.ensure_future(conn.execute("select"))
    answer.add_done_callback(lambda done: done.cancelled() or done.exception())  # Never "unread".
    try:
        while not answer.done():
            await asyncio.wait([answer], timeout=next(waits))
        answer.result()
    except (OSError, asyncio.CancelledError):
        conn.terminate()  # A polite close would wait on the same silent network.
        raise
