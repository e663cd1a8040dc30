"""`sqlite3` connections for a `Pool`.

Beyond what `DBAPI` does, a return closes the borrower's cursors and blobs. A half-read cursor
outlasts a rollback, and would hold the next borrower to an old snapshot on which writes fail.
"""

import os
import sqlite3
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from shardpool import Manager, adapters
from shardpool.managers._sqlite_paths import database_name
from shardpool.managers.dbapi import DBAPI

__all__ = ["SQLite"]

_WAL_PAUSE = 0.005

if TYPE_CHECKING:  # `typing.TypeVar` takes a default only from Python 3.13.
    import typing_extensions

    _C = typing_extensions.TypeVar("_C", bound=sqlite3.Connection, default=sqlite3.Connection)
else:
    _C = TypeVar("_C")


class SQLite(DBAPI[_C]):
    """Pools connections to one SQLite database.

    Args:
        path: A file name, in which `~` is expanded, or a `file:` URI.
        wal: Switch the database to write-ahead logging, so that readers and a writer can overlap.
        timeout: How long a statement waits for another connection's lock.
        configure: Called with each new connection, to set pragmas, functions or a `row_factory`.
        check_same_thread: If true, connections stay on their thread: see `Manager.thread_bound`.
        factory: The class to open.
        **options: Passed on to `sqlite3.connect`.
    """

    _SETTINGS = ("autocommit", "isolation_level", "row_factory", "text_factory")

    recycle = Manager.recycle  # No server can go away, and the pool skips a default hook.

    def __init__(
        self,
        path: str | bytes | os.PathLike[str],
        *,
        wal: bool = True,
        timeout: float | timedelta = 5.0,
        configure: Callable[[_C], object] | None = None,
        check_same_thread: bool = False,
        factory: type[_C] = sqlite3.Connection,  # type: ignore[assignment]
        **options: Any,
    ) -> None:
        database = database_name(path, uri=options.get("uri"))
        patience = adapters.seconds("timeout", timeout, zero=True)
        adapters.callback("configure", configure)
        adapters.flag("wal", wal)
        options |= {
            "uri": database.startswith("file:")
            or options.get("uri", False),  # ATTACH heeds it too.
            "timeout": patience,
            "check_same_thread": adapters.flag("check_same_thread", check_same_thread),
            "factory": _tracking(factory),
        }

        def connect() -> _C:
            try:
                conn: _C = sqlite3.connect(database, **options)
            except sqlite3.OperationalError as error:
                error.add_note(f"The database is {database.partition('?')[0]!r}.")
                raise
            try:
                if wal:
                    _switch_to_wal(conn, patience)
                if configure is not None:
                    configure(conn)
            except BaseException:
                conn.close()
                raise
            return conn

        super().__init__(connect, thread_bound=check_same_thread)

    def commit(self, conn: _C) -> None:
        _close_handles(conn)  # An unfinished `INSERT ... RETURNING` would stop the commit.
        super().commit(conn)

    def reset(self, conn: _C) -> None:
        _close_handles(conn)
        super().reset(conn)

    def survives(self, conn: _C, error: Exception) -> bool:
        """True: there is no wire to fall out of step, and `reset` fails on a broken connection."""
        return True

    def disconnect(self, conn: _C) -> None:
        # With a statement unfinished, SQLite puts off the close, and keeps its locks meanwhile.
        try:
            _close_handles(conn)
        except sqlite3.ProgrammingError:
            pass  # The borrower closed it.
        super().disconnect(conn)


class _Tracking(sqlite3.Connection):
    """A connection that knows its cursors and blobs. `sqlite3` has no way to list them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Filled and emptied by whoever holds the connection. The collector may remove entries from
        # any thread, so it is never iterated.
        self._handles: WeakSet[sqlite3.Cursor | sqlite3.Blob] = WeakSet()
        super().__init__(*args, **kwargs)

    def _track(self, handle: Any) -> Any:
        self._handles.add(handle)
        return handle

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        return self._track(super().cursor(*args, **kwargs))

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        return self._track(super().execute(*args, **kwargs))

    def executemany(self, *args: Any, **kwargs: Any) -> Any:
        return self._track(super().executemany(*args, **kwargs))

    def executescript(self, *args: Any, **kwargs: Any) -> Any:
        return self._track(super().executescript(*args, **kwargs))

    def blobopen(self, *args: Any, **kwargs: Any) -> Any:
        return self._track(super().blobopen(*args, **kwargs))


def _tracking(factory: object) -> type:
    if factory is sqlite3.Connection:
        return _Tracking
    if not (isinstance(factory, type) and issubclass(factory, sqlite3.Connection)):
        raise TypeError("factory must be a subclass of sqlite3.Connection")
    return type(factory.__name__, (_Tracking, factory), {})


def _close_handles(conn: Any) -> None:
    while conn._handles:
        try:
            handle = conn._handles.pop()
        except KeyError:  # The last one was collected just now.
            return
        handle.close()


def _switch_to_wal(conn: sqlite3.Connection, patience: float) -> None:
    # Under `autocommit=False` a transaction is always open, and the mode cannot change inside one.
    if begun := conn.in_transaction:
        conn.execute("commit")
    deadline = time.monotonic() + patience
    while True:
        try:
            conn.execute("pragma journal_mode = wal").fetchall()
            break
        except sqlite3.OperationalError as error:
            code = error.sqlite_errorcode & 0xFF
            if code == sqlite3.SQLITE_READONLY:
                break
            # The switch upgrades a read lock, so SQLite fails it at once, whatever the timeout.
            if code != sqlite3.SQLITE_BUSY or time.monotonic() >= deadline:
                raise
            time.sleep(_WAL_PAUSE)
    if begun:
        conn.execute("begin")
