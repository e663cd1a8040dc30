"""`sqlite3` connections for a `Pool`. This opens them, and `DBAPI` does the rest."""

import os
import sqlite3
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from shardpool import Manager, adapters
from shardpool.managers.dbapi import DBAPI
from shardpool.managers.sqlite._paths import database_name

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
        clean_session: None replaces a connection whose borrower may have changed it, as by a
            pragma or a temporary table. True replaces each at its return, and False none.
        **options: Passed on to `sqlite3.connect`.
    """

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
        clean_session: bool | None = None,
        **options: Any,
    ) -> None:
        database = database_name(path, uri=options.get("uri"))
        patience = adapters.seconds("timeout", timeout, zero=True)
        adapters.callback("configure", configure)
        adapters.flag("wal", wal)
        if not (isinstance(factory, type) and issubclass(factory, sqlite3.Connection)):
            raise TypeError("factory must be a subclass of sqlite3.Connection")
        options |= {
            "uri": database.startswith("file:") or options.get("uri", False),  # also for ATTACH
            "timeout": patience,
            "check_same_thread": adapters.flag("check_same_thread", check_same_thread),
            "factory": factory,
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

        super().__init__(connect, thread_bound=check_same_thread, clean_session=clean_session)

    def survives(self, conn: _C, error: Exception) -> bool:
        """True: there is no wire to fall out of step, and `reset` fails on a broken connection."""
        return True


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
