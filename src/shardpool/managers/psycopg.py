"""Managers for psycopg 3.

A connection is handed out alive, outside any transaction, and with the settings that it had when it
was opened. While nothing is amiss, a checkout and a return together make one system call and send
nothing. No check of ours waits beyond the acquire's deadline.
"""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from psycopg import AsyncConnection, Connection, ProgrammingError

from shardpool import AsyncManager, FastPath, Manager, Meta, adapters
from shardpool.adapters import Duration, callback, ping_threshold, ping_timeout
from shardpool.managers._conninfo import dialing, require_text
from shardpool.managers._psycopg_conninfo import parse
from shardpool.managers._psycopg_rules import (
    at_rest,
    can_commit,
    needs_commit,
    ping,
    read_notifications,
)
from shardpool.managers._psycopg_session import Sessions, disown
from shardpool.managers._steps import run, run_async

__all__ = ["Psycopg", "AsyncPsycopg"]

if TYPE_CHECKING:  # `typing.TypeVar` takes a default only from Python 3.13.
    import typing_extensions

    _C = typing_extensions.TypeVar("_C", bound=Connection[Any], default=Connection[Any])
    _A = typing_extensions.TypeVar("_A", bound=AsyncConnection[Any], default=AsyncConnection[Any])
else:
    _C, _A = TypeVar("_C"), TypeVar("_A")


class Psycopg(Manager[_C]):
    """Pools `psycopg.Connection`s. A `with` block commits on a clean exit, and else rolls back.

    Args:
        conninfo: A connection string or URL, or a function that returns one for each connection.
        configure: Called with each new connection. What it does is committed, and every return
            restores the settings that it leaves.
        reset: Called at each return, after the rollback. What it does is committed, and if it
            raises the connection is closed.
        check: Called before a connection is lent again. If it raises, the caller gets another.
        clean_session: At each return, discard the session's state and run `configure` again.
        ping_after: A connection idle for this long is pinged at checkout. None never pings.
        connection_class: The class to open.
        kwargs: A function that returns more keywords for each connection, such as a password.
        connect_kwargs: Passed to `psycopg.connect`. `connect_timeout` is 10 s unless it is set.
    """

    def __init__(
        self,
        conninfo: str | Callable[[], str] = "",
        *,
        configure: Callable[[_C], object] | None = None,
        reset: Callable[[_C], object] | None = None,
        check: Callable[[_C], object] | None = None,
        clean_session: bool = False,
        ping_after: Duration | None = 1.0,
        connection_class: type[_C] = Connection,  # type: ignore[assignment]
        kwargs: Callable[[], Mapping[str, Any]] = dict,
        **connect_kwargs: Any,
    ) -> None:
        self._conninfo = callback("conninfo", _as_function(conninfo))
        self._sessions = Sessions(configure, reset, check, clean_session, awaited=False)
        self._ping_after = ping_threshold(ping_after)
        self._connection_class = connection_class
        self._kwargs = callback("kwargs", kwargs)
        self._connect_kwargs = connect_kwargs

    def connect(self) -> _C:
        conninfo, keywords = self._conninfo(), {**self._connect_kwargs, **self._kwargs()}
        with _dialing(conninfo, keywords) as conninfo:
            conn = self._connection_class.connect(conninfo, **_timed(conninfo, keywords))
        try:
            run(self._sessions.set_up(conn))
        except BaseException:
            disown(conn)
            conn.close()
            raise
        return conn

    def recycle(self, conn: Any, meta: Meta) -> None:
        readable = conn._pool.readable
        if (readable(0) and not read_notifications(conn)) or meta.idle_for >= self._ping_after:
            deadline = time.monotonic() + ping_timeout(meta.time_left)
            for _ in ping(conn):
                left = deadline - time.monotonic()
                if left <= 0 or not readable(left * 1000):
                    raise TimeoutError("the server did not answer a ping in time")
        if self._sessions.always_checks:
            run(self._sessions.check(conn))

    def commit(self, conn: Any) -> None:
        if conn.pgconn.transaction_status and needs_commit(conn):
            conn.commit()

    def reset(self, conn: Any) -> None:
        if self._sessions.always_resets or not conn._pool.is_clean(conn):
            run(self._sessions.reset(conn))

    def retryable(self, error: Exception) -> bool:
        return adapters.retryable(error)

    def fast_path(self, conn: _C) -> FastPath:
        return self._sessions.fast_path(conn, self._ping_after)

    def outdated(self, conn: _C, error: Exception) -> adapters.Outdated:
        return self._sessions.outdated(conn, error)

    def survives(self, conn: _C, error: Exception) -> bool:
        return at_rest(conn)

    def can_commit(self, conn: _C) -> bool:
        return can_commit(conn)

    def socket_of(self, conn: _C) -> int | None:
        return adapters.socket_of(conn)

    def disown(self, conn: _C) -> None:
        disown(conn)


class AsyncPsycopg(AsyncManager[_A]):
    """Pools `psycopg.AsyncConnection`s, as `Psycopg` does. They can move between loops.

    `conninfo`, `kwargs`, `configure`, `reset` and `check` may be plain or `async` functions.
    """

    def __init__(
        self,
        conninfo: str | Callable[[], str | Awaitable[str]] = "",
        *,
        configure: Callable[[_A], object] | None = None,
        reset: Callable[[_A], object] | None = None,
        check: Callable[[_A], object] | None = None,
        clean_session: bool = False,
        ping_after: Duration | None = 1.0,
        connection_class: type[_A] = AsyncConnection,  # type: ignore[assignment]
        kwargs: Callable[[], Mapping[str, Any] | Awaitable[Mapping[str, Any]]] = dict,
        **connect_kwargs: Any,
    ) -> None:
        self._conninfo = _as_function(conninfo)
        self._sessions = Sessions(configure, reset, check, clean_session, awaited=True)
        self._ping_after = ping_threshold(ping_after)
        self._connection_class = connection_class
        self._kwargs = callback("kwargs", kwargs, awaited=True)
        self._connect_kwargs = connect_kwargs

    async def connect(self) -> _A:
        if inspect.isawaitable(conninfo := self._conninfo()):
            conninfo = await conninfo
        if inspect.isawaitable(more := self._kwargs()):
            more = await more
        keywords = {**self._connect_kwargs, **more}
        with _dialing(conninfo, keywords) as conninfo:
            conn = await self._connection_class.connect(conninfo, **_timed(conninfo, keywords))
        try:
            await run_async(self._sessions.set_up(conn))
        except BaseException:
            disown(conn)
            await conn.close()
            raise
        return conn

    async def recycle(self, conn: Any, meta: Meta) -> None:
        readable = conn._pool.readable
        if (readable(0) and not read_notifications(conn)) or meta.idle_for >= self._ping_after:
            loop, descriptor, arrived = asyncio.get_running_loop(), conn.fileno(), asyncio.Event()
            async with asyncio.timeout(ping_timeout(meta.time_left)):
                for _ in ping(conn):
                    # Watched only while waiting: a read that fails closes the descriptor.
                    loop.add_reader(descriptor, arrived.set)
                    try:
                        await arrived.wait()
                    finally:
                        loop.remove_reader(descriptor)
                    arrived.clear()
        if self._sessions.always_checks:
            await run_async(self._sessions.check(conn))

    async def commit(self, conn: Any) -> None:
        if conn.pgconn.transaction_status and needs_commit(conn):
            await conn.commit()

    async def reset(self, conn: Any) -> None:
        if self._sessions.always_resets or not conn._pool.is_clean(conn):
            await run_async(self._sessions.reset(conn))

    def retryable(self, error: Exception) -> bool:
        return adapters.retryable(error)

    def fast_path(self, conn: _A) -> FastPath:
        return self._sessions.fast_path(conn, self._ping_after)

    def outdated(self, conn: _A, error: Exception) -> adapters.Outdated:
        return self._sessions.outdated(conn, error)

    def survives(self, conn: _A, error: Exception) -> bool:
        return at_rest(conn)

    def can_commit(self, conn: _A) -> bool:
        return can_commit(conn)

    def socket_of(self, conn: _A) -> int | None:
        return adapters.socket_of(conn)

    def disown(self, conn: _A) -> None:
        disown(conn)

    def detach(self, conn: _A) -> _A:
        return conn

    async def attach(self, parked: _A) -> _A:
        parked.lock = asyncio.Lock()  # The old one belongs to any loop where it was contended.
        return parked


def _as_function(conninfo: str | Callable[[], Any]) -> Callable[[], Any]:
    if callable(conninfo):
        return conninfo
    text = require_text("conninfo", conninfo)
    return lambda: text


def _dialing(conninfo: object, keywords: dict[str, Any]) -> AbstractContextManager[str]:
    return dialing("conninfo", conninfo, keywords, parse, ProgrammingError)


def _timed(conninfo: str, keywords: dict[str, Any]) -> dict[str, Any]:
    return keywords | adapters.libpq_timeout(conninfo, keywords)
