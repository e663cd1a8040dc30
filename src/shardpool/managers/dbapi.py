"""Connections of any PEP 249 driver, for a `Pool`.

A borrower gets a proxy, through which the manager sees its statements and their errors. A block
that ends cleanly is committed, and every return rolls back. What `connect` set up cannot be done
again on the same session, so one that a borrower may have changed is replaced.
"""

from collections.abc import Callable
from contextlib import closing
from functools import wraps
from traceback import walk_tb
from typing import Any, TypeVar

from shardpool import Manager, Meta, adapters
from shardpool.adapters import PEP249Guard
from shardpool.adapters.sql import CHANGES_SESSION, Catalog

__all__ = ["DBAPI"]

_C = TypeVar("_C")


class DBAPI(adapters.RetriesOutages, Manager[_C]):
    """Pools what `connect` returns.

    Args:
        connect: Opens a connection, and configures each one alike. It is called with no arguments.
        ping: The statement that proves a connection alive.
        ping_after: A connection idle for this long is pinged at checkout, as is one on whose socket
            something has arrived. 0 pings always, and None only for that second reason.
        thread_bound: True if the driver ties a connection to the thread that opened it.
        clean_session: None replaces a connection whose borrower may have changed the session.
            True replaces each at its return, and False none.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """What an override of `connect` does to a connection is no borrower's doing."""
        super().__init_subclass__(**options)
        if (override := vars(cls).get("connect")) is not None:

            @wraps(override)
            def connect(self: Any) -> Any:
                conn = override(self)
                PEP249Guard.of(conn).forget()
                return conn

            cls.connect = connect  # type: ignore[method-assign]

    def __init__(
        self,
        connect: Callable[[], _C],
        *,
        ping: str = "SELECT 1",
        ping_after: adapters.Duration | None = 1.0,
        thread_bound: bool = False,
        clean_session: bool | None = None,
    ) -> None:
        is_connection = hasattr(type(connect), "cursor")  # sqlite3's are callable too.
        if is_connection or not callable(connect):
            raise TypeError(
                "connect must be a function that opens a connection, such as "
                f"`lambda: driver.connect(...)`, not {type(connect).__name__}"
            )
        if not isinstance(ping, str):
            raise TypeError(f'ping must be a statement like "SELECT 1", not {type(ping).__name__}')
        self._connect = adapters.callback("connect", connect)
        self._ping_statement = ping
        self._ping_after = adapters.ping_threshold(ping_after)
        self.thread_bound = adapters.flag("thread_bound", thread_bound)
        self._clean = clean_session is not None and adapters.flag("clean_session", clean_session)
        self._cleans_after = 0 if clean_session is False else CHANGES_SESSION
        self._catalogs = adapters.PerProcess(dict[type, Catalog])
        self._outdated = adapters.OutdatedErrors()

    def connect(self) -> _C:
        conn: Any = self._connect()
        try:
            conn.commit()  # Or the first rollback would undo what `connect` set up.
            guard = PEP249Guard(conn, self._catalogs())
            guard.learn()
        except BaseException:
            conn.close()
            raise
        self._outdated.opened(conn)
        proxy: _C = guard.proxy(conn)
        return proxy

    def outdated(self, conn: _C, error: Exception) -> adapters.Outdated:
        if (guard := PEP249Guard.of(conn)).overrun:
            return "connection"
        return self._outdated(guard.conn, error)

    def recycle(self, conn: _C, meta: Meta) -> None:
        guard = PEP249Guard.of(conn)
        adapters.check_connection(guard.conn, meta, lambda _: self._ping(guard), self._ping_after)

    def _ping(self, guard: PEP249Guard) -> None:
        with closing(guard.conn.cursor()) as cursor:
            cursor.execute(self._ping_statement)
            if cursor.description:
                cursor.fetchall()
        guard.roll_back()

    def begin(self, conn: _C) -> None:
        PEP249Guard.of(conn).begins = True

    def renew(self, conn: _C) -> _C:
        fresh: _C = PEP249Guard.renew(conn)
        return fresh

    def commit(self, conn: _C) -> None:
        PEP249Guard.of(conn).commit()

    def reset(self, conn: _C) -> None:
        guard = PEP249Guard.of(conn)
        if self._clean or guard.exposed or guard.reset() & self._cleans_after:
            raise adapters.Spent

    def cancel(self, conn: _C) -> None:
        """Stop the borrower's statement, if the driver has `cancel()` or `interrupt()`."""
        PEP249Guard.cancel(conn)

    def socket_of(self, conn: _C) -> int | None:
        return adapters.socket_of(PEP249Guard.of(conn).conn)

    def disconnect(self, conn: _C) -> None:
        guard = PEP249Guard.of(conn)
        guard.make_closable()
        with adapters.closing_fully(guard.conn):
            guard.conn.close()

    def survives(self, conn: _C, error: Exception) -> bool:
        """True unless the driver reports a fault in the connection, or was itself interrupted."""
        kinds = {kind.__name__ for kind in type(error).__mro__}  # PEP 249 gives only their names.
        if kinds & {"InterfaceError", "OperationalError"}:
            return False
        if "DatabaseError" in kinds:
            return True
        driver = _package(conn.__class__.__module__)
        frames = walk_tb(error.__traceback__)
        return all(_package(frame.f_globals.get("__name__", "")) != driver for frame, _ in frames)


def _package(module: str) -> str:
    return module.partition(".")[0]
