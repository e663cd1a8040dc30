"""Managers for psycopg 3.

A connection is handed out alive, outside any transaction, and with the settings that it had when it
was opened. While nothing is amiss, a checkout and a return together make one system call and send
nothing. No check waits beyond the acquire's deadline.
"""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from operator import attrgetter
from typing import Any

from psycopg import AsyncConnection, Connection, OperationalError, ProgrammingError
from psycopg.errors import Diagnostic, error_from_result
from psycopg.pq import ExecStatus, TransactionStatus

from shardpool import AsyncManager, Manager, Meta
from shardpool.managers._liveness import LONGEST_PING, ping_threshold, ping_timeout, watch
from shardpool.managers._options import Duration, callback, postgres_address

__all__ = ["Psycopg", "AsyncPsycopg"]

_AnyConnection = Connection[Any] | AsyncConnection[Any]

_BETWEEN_COMMANDS = TransactionStatus.IDLE, TransactionStatus.INTRANS, TransactionStatus.INERROR
_MOST_READS = 64  # For one checkout, which a flood of notifications must not hold up.

# All that a borrower can leave changed on the client's side, read in one call. These are the fields
# behind psycopg's properties, each of which would cost a Python call on every return.
_client_state = attrgetter(
    "_autocommit",
    "_isolation_level",
    "_read_only",
    "_deferrable",
    "row_factory",
    "_pipeline",
    "_tpc",
)


class _Baseline:
    """A connection as it was opened. Never changes, and is used by the connection's holder only.

    It is kept as `conn._pool`, whose presence also stops `with conn:` from closing the connection.
    """

    __slots__ = ("readable", "state", "settings", "row_factory")

    def __init__(self, conn: _AnyConnection) -> None:
        self.readable = watch(conn.fileno())
        self.state = _client_state(conn)
        self.settings = {
            name: getattr(conn, name)
            for name in ("autocommit", "isolation_level", "read_only", "deferrable")
        }
        self.row_factory = conn.row_factory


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
            _keep_baseline(conn)
        except BaseException:
            conn.close()
            raise
        return conn

    # The next three run on every checkout or return. Each opens with a test for "nothing to do"
    # that calls no function of ours, and takes `Any` so as to reach the baseline without a cast.

    def recycle(self, conn: Any, meta: Meta) -> None:
        readable = conn._pool.readable
        if (readable(0) and not _read_notifications(conn)) or meta.idle_for >= self._ping_after:
            deadline = time.monotonic() + ping_timeout(meta.time_left)
            for _ in _ping(conn):
                left = deadline - time.monotonic()
                if left <= 0 or not readable(left * 1000):
                    raise OperationalError("the server did not answer a ping in time")

    def commit(self, conn: Any) -> None:
        if conn.pgconn.transaction_status and _can_commit(conn):
            conn.commit()

    def reset(self, conn: Any) -> None:
        baseline = conn._pool
        if (
            conn.pgconn.transaction_status
            or _client_state(conn) != baseline.state
            or conn.lock.locked()
        ):
            _require_at_rest(conn)
            conn.rollback()
            for setter, value in _restore(conn):
                setter(value)

    def survives(self, conn: Connection[Any], error: Exception) -> bool:
        return _at_rest(conn)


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
            _keep_baseline(conn)
        except BaseException:
            await conn.close()
            raise
        return conn

    async def recycle(self, conn: Any, meta: Meta) -> None:
        readable = conn._pool.readable
        if (readable(0) and not _read_notifications(conn)) or meta.idle_for >= self._ping_after:
            loop, descriptor, arrived = asyncio.get_running_loop(), conn.fileno(), asyncio.Event()
            async with asyncio.timeout(LONGEST_PING):
                for _ in _ping(conn):
                    # Watched only while waiting: a read that fails closes the descriptor.
                    loop.add_reader(descriptor, arrived.set)
                    try:
                        await arrived.wait()
                    finally:
                        loop.remove_reader(descriptor)
                    arrived.clear()

    async def commit(self, conn: Any) -> None:
        if conn.pgconn.transaction_status and _can_commit(conn):
            await conn.commit()

    async def reset(self, conn: Any) -> None:
        baseline = conn._pool
        if (
            conn.pgconn.transaction_status
            or _client_state(conn) != baseline.state
            or conn.lock.locked()
        ):
            _require_at_rest(conn)
            await conn.rollback()
            for setter, value in _restore(conn):
                await setter(value)

    def survives(self, conn: AsyncConnection[Any], error: Exception) -> bool:
        return _at_rest(conn)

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


def _keep_baseline(conn: Any) -> None:
    conn._pool = _Baseline(conn)


def _read_notifications(conn: Any) -> bool:
    """Read what an idle connection has received, and say whether notifications explain it.

    Raises if the server has closed, or has sent the notice that comes just before it does.
    """
    notices: list[str] = []

    def note(notice: Diagnostic) -> None:
        notices.append(str(notice.message_primary))

    conn.add_notice_handler(note)
    try:
        for _ in range(_MOST_READS):
            conn.pgconn.consume_input()
            if not conn._pool.readable(0):
                break
        notified = _deliver_notifications(conn)
    finally:
        conn.remove_notice_handler(note)
    if notices or conn.closed:
        raise OperationalError(notices[0] if notices else "the connection is lost")
    return notified


def _deliver_notifications(conn: _AnyConnection) -> bool:
    """Pass what libpq has queued to psycopg's handlers or backlog. Say whether there was any."""
    pgconn, notified = conn.pgconn, False
    while notification := pgconn.notifies():
        notified = True
        if pgconn.notify_handler:
            pgconn.notify_handler(notification)
    return notified


def _ping(conn: _AnyConnection) -> Iterator[None]:
    """Run an empty query, which begins no transaction. Yields to wait until input arrives.

    `conn.execute` has no deadline, and when cancelled it dials the server to say so.
    """
    pgconn = conn.pgconn
    pgconn.send_query(b"")
    while True:
        while pgconn.is_busy():
            yield
            pgconn.consume_input()
        if (result := pgconn.get_result()) is None:
            break
        if result.status != ExecStatus.EMPTY_QUERY:
            raise error_from_result(result)
    _deliver_notifications(conn)


def _at_rest(conn: _AnyConnection) -> bool:
    """Say whether the connection is open, with no command, stream or pipeline under way."""
    return (
        conn.pgconn.transaction_status in _BETWEEN_COMMANDS
        and not conn.lock.locked()
        and not conn._pipeline
    )


def _require_at_rest(conn: _AnyConnection) -> None:
    # A generator left suspended holds the connection's lock: commit or rollback would hang on it.
    if conn.closed:
        raise OperationalError("the connection is closed")
    if not _at_rest(conn):
        raise ProgrammingError(
            "the connection is still in a query, stream(), copy(), notifies() or pipeline(): "
            "finish or close that before the lease ends"
        )


def _can_commit(conn: _AnyConnection) -> bool:
    """As with psycopg's own `with`, a connection that was closed inside the block is no error."""
    if conn.closed:
        return False
    _require_at_rest(conn)
    return True


def _restore(conn: Any) -> Iterator[tuple[Callable[[Any], Any], Any]]:
    """Restore the row factory, and yield the setter and the value for each changed setting."""
    baseline: _Baseline = conn._pool
    conn.row_factory = baseline.row_factory
    for name, value in baseline.settings.items():
        if getattr(conn, name) != value:
            yield getattr(conn, f"set_{name}"), value
