"""`sqlite3` connections for a `Pool`.

Beyond what `DBAPI` does, a return closes the borrower's cursors and blobs. A half-read cursor
outlasts a rollback, and would hold the next borrower to an old snapshot on which writes fail.
"""

import os
import sqlite3
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlsplit
from weakref import WeakSet

from shardpool import Manager, adapters
from shardpool.managers.dbapi import DBAPI

__all__ = ["SQLite"]

_WAL_PAUSE = 0.005


class SQLite(DBAPI[sqlite3.Connection]):
    """Pools connections to one SQLite database.

    Args:
        path: A file name, in which `~` is expanded, or a `file:` URI.
        wal: Switch the database to write-ahead logging, so that readers and a writer can overlap.
        timeout: How long a statement waits for another connection's lock.
        configure: Called with each new connection, to set pragmas, functions or a `row_factory`.
        check_same_thread: If true, connections stay on their thread: see `Manager.thread_bound`.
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
        configure: Callable[[sqlite3.Connection], object] | None = None,
        check_same_thread: bool = False,
        **options: Any,
    ) -> None:
        database = _database(path)
        patience = adapters.seconds("timeout", timeout, zero=True)
        adapters.callback("configure", configure)
        adapters.flag("wal", wal)
        options |= {
            "uri": database.startswith("file:"),
            "timeout": patience,
            "check_same_thread": adapters.flag("check_same_thread", check_same_thread),
            "factory": _tracking(options.get("factory", sqlite3.Connection)),
        }

        def connect() -> sqlite3.Connection:
            try:
                conn: sqlite3.Connection = sqlite3.connect(database, **options)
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

    def commit(self, conn: sqlite3.Connection) -> None:
        _close_handles(conn)  # An unfinished `INSERT ... RETURNING` would stop the commit.
        super().commit(conn)

    def reset(self, conn: sqlite3.Connection) -> None:
        _close_handles(conn)
        super().reset(conn)

    def survives(self, conn: sqlite3.Connection, error: Exception) -> bool:
        """True: there is no wire to fall out of step, and `reset` fails on a broken connection."""
        return True

    def disconnect(self, conn: sqlite3.Connection) -> None:
        # With a statement unfinished, SQLite puts off the close, and keeps its locks meanwhile.
        try:
            _close_handles(conn)
        except sqlite3.ProgrammingError:
            pass  # The borrower closed it.
        conn.close()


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


def _database(path: str | bytes | os.PathLike[str]) -> str:
    """Settle `path` into a name under which every connection finds the same database."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    name = os.fsdecode(path)
    if _is_private(name):
        raise ValueError(
            "path names an in-memory or temporary database, so each connection of the pool would "
            "get an empty one of its own. Use a file, if need be in a temporary directory"
        )
    if name.startswith("file:"):
        return name
    if "://" in name:
        raise ValueError("path must be a file name such as 'app.db', or a 'file:' URI, not a URL")
    return os.path.abspath(os.path.expanduser(name))  # Later dials may follow a chdir.


def _is_private(name: str) -> bool:
    if not name.startswith("file:"):
        return name.strip() in ("", ":memory:")
    uri = urlsplit(name)
    query = dict(parse_qsl(uri.query))
    if query.get("vfs") == "memdb":
        return not uri.path.startswith("/")
    in_memory = uri.path == ":memory:" or query.get("mode") == "memory"
    return not uri.path or (in_memory and query.get("cache") != "shared")
