"""The driver's side of a session: all that psycopg lets a borrower change without the server."""

from operator import attrgetter
from typing import Any

from psycopg.adapt import AdaptersMap

# The fields behind psycopg's properties. Its setters would take the lock and check the server.
_TRANSACTION = "_autocommit", "_isolation_level", "_read_only", "_deferrable", "row_factory"
_FACTORIES = "cursor_factory", "server_cursor_factory"
_HANDLERS = "_notice_handlers", "_notify_handlers"
_THRESHOLDS = "prepare_threshold", "prepared_max"
# An adapters map copies these tables before it writes, so as a rule comparing them takes no time.
_TABLES = "_loaders", "_dumpers", "types._registry"

_read_tables = attrgetter(*_TABLES)
_read_some = attrgetter(*_TRANSACTION, "_pipeline", "_tpc")
_read_all = attrgetter(
    *_TRANSACTION,
    "_pipeline",
    "_tpc",
    *_FACTORIES,
    *(f"_prepared.{name}" for name in _THRESHOLDS),
    *_HANDLERS,
    *(f"_adapters.{name}" for name in _TABLES),
)


class Settings:
    """A record, which never changes: the `whole`, or only of transactions and the row factory."""

    __slots__ = ("read", "values", "_fields", "_handlers", "_adapters")

    def __init__(self, conn: Any, *, whole: bool) -> None:
        names = (*_TRANSACTION, *_FACTORIES, *_THRESHOLDS) if whole else _TRANSACTION
        self._fields = {name: getattr(conn, name) for name in names}
        self._handlers = {name: list(getattr(conn, name)) for name in _HANDLERS}
        self._adapters = AdaptersMap(conn.adapters) if whole else None
        self.read = _read_all if whole else _read_some
        """Gives `values` for a connection that has not changed."""
        self.values = self.read(conn)
        if whole:  # Those that change in place must be compared with our copies.
            copies = *self._handlers.values(), *_read_tables(self._adapters)
            self.values = self.values[: -len(copies)] + copies

    def restore(self, conn: Any) -> None:
        for name, value in self._fields.items():
            setattr(conn, name, value)
        conn._begin_statement = b""
        if self._adapters is not None:
            conn._adapters = AdaptersMap(self._adapters)
            for name, handlers in self._handlers.items():
                getattr(conn, name)[:] = handlers
