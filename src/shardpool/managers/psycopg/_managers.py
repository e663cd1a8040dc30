"""The hooks of `Psycopg` and `AsyncPsycopg`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from psycopg import AsyncConnection, Connection, ProgrammingError

from shardpool import AsyncManager, Manager, Meta, adapters
from shardpool.adapters import (
    Duration,
    Steps,
    await_steps,
    callback,
    dialing,
    ping_is_due,
    ping_waits,
    run_steps,
)
from shardpool.managers.psycopg._connection import disown, pgconn_of, renew
from shardpool.managers.psycopg._conninfo import parse
from shardpool.managers.psycopg._liveness import (
    at_rest,
    await_input,
    cancel,
    close,
    needs_commit,
    ping,
    read_notifications,
)
from shardpool.managers.psycopg._sessions import Sessions

if TYPE_CHECKING:  # `typing.TypeVar` takes a default only from Python 3.13.
    import typing_extensions

    _C = typing_extensions.TypeVar("_C", bound=Connection[Any], default=Connection[Any])
    _A = typing_extensions.TypeVar("_A", bound=AsyncConnection[Any], default=AsyncConnection[Any])
else:
    _C, _A = TypeVar("_C"), TypeVar("_A")


class _Common(Sessions):
    """What does not depend on whether the driver blocks."""

    _conninfo: Callable[[], Any]
    _kwargs: Callable[[], Any]
    _connect_kwargs: dict[str, Any]
    _connection_class: type[Any]

    def _connect(self) -> Steps[Any]:
        conninfo = yield self._conninfo()
        keywords = {**self._connect_kwargs, **(yield self._kwargs())}
        dial = dialing("conninfo", conninfo, keywords, "postgresql", ProgrammingError, parse)
        with dial as (conninfo, _):
            timeout = adapters.libpq_timeout(conninfo, keywords)
            conn = yield self._connection_class.connect(conninfo, **(keywords | timeout))
        yield from self.adopt(conn)
        return conn

    def _ping_waits(self, conn: Any, meta: Meta) -> Iterator[float] | None:
        """None if it needs no ping."""
        pgconn = pgconn_of(conn)
        has_news = conn._tracker.readable(0) and not read_notifications(conn)
        if has_news or ping_is_due(pgconn, meta, self._ping_after):
            return ping_waits(pgconn, pgconn.socket, meta.time_left)
        return None

    renew, disown = staticmethod(renew), staticmethod(disown)

    def begin(self, conn: Any) -> None:
        conn._tracker.begins = conn._tracker.owes_begin = True
        conn._autocommit = False  # The return restores it.

    def survives(self, conn: Any, error: Exception) -> bool:
        return at_rest(conn)


class Psycopg(_Common, Manager[_C]):
    """Pools `psycopg.Connection`s. A `with` block commits on a clean exit, and else rolls back.

    Args:
        conninfo: A connection string or URL, or a function that returns one for each connection.
        configure: Called with each new connection. What it does is committed, and every return
            restores the settings that it leaves.
        reset: Called at each return, after the rollback. What it does is committed, and if it
            raises the connection is closed.
        check: Called before a connection is lent again. If it raises, the caller gets another.
        clean_session: When to discard the session's state and run `configure` again: by default
            after a borrower who may have changed it. True is at every return, and False never.
        lazy_begin: Under READ COMMITTED, begin a transaction only at its first write or lock.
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
        clean_session: bool | None = None,
        lazy_begin: bool = False,
        ping_after: Duration | None = 1.0,
        connection_class: type[_C] = Connection,  # type: ignore[assignment]
        kwargs: Callable[[], Mapping[str, Any]] = dict,
        **connect_kwargs: Any,
    ) -> None:
        self._conninfo = callback("conninfo", adapters.connection_string("conninfo", conninfo))
        rules = configure, reset, check, clean_session
        super().__init__(*rules, lazy_begin=lazy_begin, ping_after=ping_after, awaited=False)
        self._connection_class = connection_class
        self._kwargs = callback("kwargs", kwargs)
        self._connect_kwargs = connect_kwargs

    def connect(self) -> _C:
        return run_steps(self._connect())  # type: ignore[no-any-return]

    def recycle(self, conn: Any, meta: Meta) -> None:
        if (waits := self._ping_waits(conn, meta)) is not None:
            wait = next(waits)
            for _ in ping(conn):
                while not conn._tracker.readable(wait * 1000):
                    wait = next(waits)
        if self.always_checks:
            run_steps(self._run_check(conn))

    def commit(self, conn: Any) -> None:
        if needs_commit(conn):
            conn.commit()

    def reset(self, conn: Any) -> None:
        if self._needs_reset(conn):
            run_steps(self._restore(conn))

    def cancel(self, conn: _C) -> None:
        run_steps(cancel(conn))

    def disconnect(self, conn: _C) -> None:
        run_steps(close(conn, time.sleep))


class AsyncPsycopg(_Common, AsyncManager[_A]):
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
        clean_session: bool | None = None,
        lazy_begin: bool = False,
        ping_after: Duration | None = 1.0,
        connection_class: type[_A] = AsyncConnection,  # type: ignore[assignment]
        kwargs: Callable[[], Mapping[str, Any] | Awaitable[Mapping[str, Any]]] = dict,
        **connect_kwargs: Any,
    ) -> None:
        self._conninfo = adapters.connection_string("conninfo", conninfo)
        rules = configure, reset, check, clean_session
        super().__init__(*rules, lazy_begin=lazy_begin, ping_after=ping_after, awaited=True)
        self._connection_class = connection_class
        self._kwargs = callback("kwargs", kwargs, awaited=True)
        self._connect_kwargs = connect_kwargs

    async def connect(self) -> _A:
        return await await_steps(self._connect())  # type: ignore[no-any-return]

    async def recycle(self, conn: Any, meta: Meta) -> None:
        if (waits := self._ping_waits(conn, meta)) is not None:
            wait = next(waits)
            for _ in ping(conn):
                while not await await_input(conn.fileno(), wait):
                    wait = next(waits)
        if self.always_checks:
            await await_steps(self._run_check(conn))

    async def commit(self, conn: Any) -> None:
        if needs_commit(conn):
            await conn.commit()

    async def reset(self, conn: Any) -> None:
        if self._needs_reset(conn):
            await await_steps(self._restore(conn))

    async def cancel(self, conn: _A) -> None:
        await await_steps(cancel(conn))

    async def disconnect(self, conn: _A) -> None:
        await await_steps(close(conn, asyncio.sleep))

    def detach(self, conn: _A) -> _A:
        return conn

    async def attach(self, parked: _A) -> _A:
        parked.lock = asyncio.Lock()  # The old one belongs to any loop where it was contended.
        return parked
