"""The drivers that have no manager of their own. Their borrowers use a guard's proxies."""

import socket
import struct
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, ClassVar
from weakref import WeakSet

from shardpool import adapters
from shardpool.adapters.sql import CHANGES_SESSION, UNKNOWN, Catalog, Session
from shardpool.adapters.sql.mysql import MySQL
from shardpool.adapters.sql.postgresql import PostgreSQL
from shardpool.adapters.sql.sqlite import SQLite

from .base import CommitRefused, Driver, DriverOptions

_CANCEL_REQUEST = struct.pack("!ii", 16, 80877102)  # its length, and PostgreSQL's code for it
_CANCEL_TIMEOUT = 2.0
_FAILED = 3  # libpq's status of a transaction that can only roll back


class _Guarded(Driver):
    wraps_cursors = True
    _catalog_type: ClassVar[type[Catalog]]

    def __init__(self, conn: Any, settings: DriverOptions, configure: Callable[[], None]) -> None:
        super().__init__(conn, settings, configure)
        catalog = settings.shared().setdefault(self._catalog_type, self._catalog_type())
        self._guard = adapters.PEP249Guard(conn)
        self._guard.session = self.session = Session(catalog, CommitRefused)
        self.lent = self._guard.proxy(conn)

    def settle(self) -> None:
        self.conn.commit()
        self._guard.learn()
        self._guard.forget()

    def renew(self) -> None:
        self.lent = self._guard.renew(self.lent)

    def reset(self) -> bool:
        return not self._must_clean(bool(self._guard.reset() & CHANGES_SESSION)) or self._clean()

    def _clean(self) -> bool:
        return False

    def watching(self, cursor: Any) -> Any:
        return self._guard.proxy(cursor, self.lent, "cursor")

    def is_busy(self) -> bool:
        return self._guard.running

    def cut_off(self) -> None:
        self._guard.make_closable()
        self.conn.close()


class Sqlite3(_Guarded):
    packages = {"sqlite3"}  # noqa: RUF012
    reads_on_demand = True
    _catalog_type = SQLite

    def _clean(self) -> bool:
        """Only a close would clean it, and that destroys a database that is in memory."""
        with closing(self.conn.cursor()) as cursor:
            cursor.row_factory = None
            return not cursor.execute("pragma database_list").fetchall()[0][2]

    def in_transaction(self) -> bool:
        return bool(self.conn.in_transaction)

    def cancel(self, dial: Callable[[], Any]) -> None:
        self._guard.cancel(self.lent)


class OtherMySQL(_Guarded):
    """None of these can have the server reset a session, so a changed one is closed."""

    packages = {"MySQLdb", "mysql", "mariadb", "cymysql", "aiomysql", "asyncmy"}  # noqa: RUF012
    _catalog_type = MySQL

    def driver_connection(self) -> Any:
        if self._is_async:  # Its coroutines are out of the guard's sight.
            self.session.effects |= UNKNOWN
        return super().driver_connection()

    def in_transaction(self) -> bool:
        return self.session.unsaved

    def cancel(self, dial: Callable[[], Any]) -> None:
        """They have no call for it."""


class _PostgreSQL(_Guarded):
    _catalog_type = PostgreSQL

    def _clean(self) -> bool:
        conn = self.conn
        usual, conn.autocommit = conn.autocommit, True
        with closing(conn.cursor()) as cursor:
            cursor.execute(PostgreSQL.CLEAN)
        conn.autocommit = usual
        self._forget_notifications()
        self._configure()
        self.settle()
        return True

    def _forget_notifications(self) -> None:
        self.conn.notifications.clear()


class Pg8000(_PostgreSQL):
    packages = {"pg8000"}  # noqa: RUF012

    def commit(self) -> None:
        """pg8000 refuses to commit a failed transaction, even one that has lost nothing."""
        if self.conn._transaction_status == b"E" and not self.session.unsaved:
            self.roll_back()
        super().commit()

    def in_transaction(self) -> bool:
        return bool(self.conn._transaction_status != b"I")

    def cancel(self, dial: Callable[[], Any]) -> None:
        if self._guard.running:
            server = self.conn._usock
            with socket.socket(server.family) as line:
                line.settimeout(_CANCEL_TIMEOUT)
                line.connect(server.getpeername())
                line.sendall(_CANCEL_REQUEST + self.conn._backend_key_data)
                line.recv(1)  # The server hangs up once it has acted.


class Psycopg2(_PostgreSQL):
    """Its C functions refuse a proxy, so the application gets the real objects, unwatched."""

    packages = {"psycopg2", "psycopg2cffi"}  # noqa: RUF012
    _FIELDS = "autocommit", "isolation_level", "readonly", "deferrable", "cursor_factory"

    @staticmethod
    def prepare_dial(args: Any, keywords: dict[str, Any]) -> None:
        conninfo = " ".join(map(str, [*args, keywords.get("dsn")]))
        keywords.update(adapters.libpq_timeout(conninfo, keywords))

    def settle(self) -> None:
        super().settle()
        self._fields = {name: getattr(self.conn, name) for name in self._FIELDS}
        self._cursors: WeakSet[Any] = WeakSet()
        self._unseen = self._exposed = False

    def expose(self) -> Any:
        self.session.effects |= UNKNOWN
        self._unseen = self._exposed = True
        return self.conn

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        self.session.effects |= UNKNOWN
        self._unseen = True
        self._cursors.add(cursor := self.conn.cursor(*args, **kwargs))
        return cursor

    def commit(self) -> None:
        if self._unseen and self.conn.info.transaction_status == _FAILED:
            said = self.conn.info.error_message or "a statement on the driver's own cursor failed"
            self.session.lost = self.session.lost or self.conn.InternalError(said)
        super().commit()

    def reset(self) -> bool:
        if self._unseen:
            for cursor in self._cursors:
                with suppress(self.conn.Error):  # A named one has ended with its transaction.
                    cursor.close()
            if self._exposed:  # Only a close can stop a borrower who has kept it.
                return False
            self._guard.roll_back()
            for name, value in self._fields.items():
                if getattr(self.conn, name) != value:
                    setattr(self.conn, name, value)
            self._unseen = False
        return super().reset()

    def _forget_notifications(self) -> None:
        del self.conn.notifies[:]

    def in_transaction(self) -> bool:
        return bool(self.conn.info.transaction_status)

    def cancel(self, dial: Callable[[], Any]) -> None:
        self.conn.cancel()
