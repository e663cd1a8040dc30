"""Connections of any PEP 249 driver, for a `Pool`.

A block that ends cleanly is committed. Every return rolls back, and puts autocommit and the
isolation level back as `connect` left them, so the next borrower starts clean. Where the driver
shows its socket, a checkout sees that the server has closed it, and keeps to its deadline.
"""

from collections.abc import Callable
from contextlib import closing
from traceback import walk_tb
from typing import Any, ClassVar, Protocol, TypeVar

from shardpool import Manager, Meta, adapters

__all__ = ["DBAPI"]


class _Connection(Protocol):
    def cursor(self) -> Any: ...
    def commit(self) -> object: ...
    def rollback(self) -> object: ...
    def close(self) -> object: ...


_C = TypeVar("_C", bound=_Connection)
_ABSENT = object()


class DBAPI(Manager[_C]):
    """Pools what `connect` returns.

    Args:
        connect: Opens a connection, and configures each one alike. It is called with no arguments.
        ping: The statement that proves a connection alive.
        ping_after: A connection idle for this long is pinged at checkout, as is one on whose socket
            something has arrived. 0 pings always, and None only for that second reason.
        thread_bound: True if the driver ties a connection to the thread that opened it.
    """

    # PEP 249 leaves these to each driver. They are the names in use.
    _SETTINGS: ClassVar[tuple[str, ...]] = (
        "autocommit",
        "isolation_level",
        "readonly",
        "read_only",
        "deferrable",
    )

    def __init__(
        self,
        connect: Callable[[], _C],
        *,
        ping: str = "SELECT 1",
        ping_after: adapters.Duration | None = 1.0,
        thread_bound: bool = False,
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
        # Every dial replaces this whole, with an equal value. It is never changed in place.
        self._defaults: tuple[tuple[str, object], ...] = ()

    def connect(self) -> _C:
        conn = self._connect()
        try:
            conn.commit()  # Or the first rollback would undo what `connect` set up.
            found = [(name, _setting(conn, name)) for name in self._SETTINGS]
        except BaseException:
            conn.close()
            raise
        self._defaults = tuple((name, value) for name, value in found if value is not _ABSENT)
        return conn

    def recycle(self, conn: _C, meta: Meta) -> None:
        adapters.check_connection(conn, meta, self._ping, self._ping_after)

    def _ping(self, conn: _C) -> None:
        with closing(conn.cursor()) as cursor:
            cursor.execute(self._ping_statement)
            if cursor.description:
                cursor.fetchall()
        conn.rollback()

    def commit(self, conn: _C) -> None:
        _end_transaction(conn, "commit")

    def reset(self, conn: _C) -> None:
        _end_transaction(conn, "rollback")  # First, for some drivers commit when a setting changes.
        for name, default in self._defaults:
            if _setting(conn, name) != default:
                _restore(conn, name, default)
                _end_transaction(conn, "rollback")  # Others have begun a transaction by now.

    def disconnect(self, conn: _C) -> None:
        with adapters.closing_fully(conn):
            conn.close()

    def survives(self, conn: _C, error: Exception) -> bool:
        """True unless the driver reports a fault in the connection, or was itself interrupted."""
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if kinds & {"InterfaceError", "OperationalError"}:
            return False
        if "DatabaseError" in kinds:
            return True
        driver = _package(type(conn).__module__)
        frames = walk_tb(error.__traceback__)
        return all(_package(frame.f_globals.get("__name__", "")) != driver for frame, _ in frames)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _end_transaction(conn: Any, verb: str) -> None:
    # In autocommit mode, sqlite3 and psycopg2 ignore commit() and rollback() even after a BEGIN.
    if getattr(conn, "autocommit", None) is True and _in_transaction(conn):
        with closing(conn.cursor()) as cursor:
            cursor.execute(verb)
    else:
        getattr(conn, verb)()


def _in_transaction(conn: Any) -> bool:
    if status := getattr(conn, "get_transaction_status", None):
        return bool(status())
    return getattr(conn, "in_transaction", False) is True


def _setting(conn: Any, name: str) -> object:
    """Read an attribute or, as the MySQL drivers have it, the getter beside a setter method."""
    value = getattr(conn, name, _ABSENT)
    if _is_setter(name, value):
        getter = getattr(conn, f"get_{name}", None)
        return getter() if getter else _ABSENT
    return value


def _restore(conn: Any, name: str, value: object) -> None:
    if _is_setter(name, setter := getattr(conn, name)):
        setter(value)
    else:
        setattr(conn, name, value)


def _is_setter(name: str, value: object) -> bool:
    return name == "autocommit" and callable(value)
