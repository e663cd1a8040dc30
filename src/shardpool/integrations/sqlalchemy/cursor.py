"""The cursor of SQLAlchemy's own statements, where the pool must see each before it is sent."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from sqlalchemy import exc

from shardpool.adapters.sql import RECALLS, UNKNOWN, WRITES

PLAIN_VALUES = bool, int, float, str, bytes, type(None)
"""Through an attribute of one of these types, nobody can reach the server."""

_SEND_NOTHING = {"mogrify", "nextset", "scroll", "setinputsizes", "setoutputsize"}

_MOST_READ_AHEAD = 10_000
_UNREAD = object()  # stands for the rows beyond those


def is_sqlalchemy() -> bool:
    """Whether the caller's caller is SQLAlchemy, which keeps no connection past its return."""
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith("sqlalchemy."))


class StatementCursor:
    """Runs each statement on whichever connection its proxy then has, and takes one if need be.

    Under `lazy_begin`, a plain read runs with no transaction, and its connection goes back at once.
    """

    _proxy: Any  # its `FairyProxy`
    _cursor: Any = None  # the driver's, or the `_FetchedRows` that it gave
    _checkout = -1  # the proxy's count of checkouts, while the driver's is open
    _options: dict[str, Any] = {}  # noqa: RUF012 (what has been set on it; replaced whole)
    _failed = False

    def __init__(self, proxy: Any) -> None:
        self.__dict__["_proxy"] = proxy

    def execute(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        proxy = self._proxy
        cursor, driver = self._open(), proxy._driver
        if driver is None:  # It has been detached.
            return cursor.execute(statement, *args, **kwargs)
        if proxy._lazy:
            session, is_text = driver.session, isinstance(statement, str | bytes)
            effects = session.catalog.effects_of(statement) if is_text else UNKNOWN
            if not (effects or session.changed or driver.in_transaction()):
                return self._read(driver, statement, args, kwargs)
            if effects & RECALLS and not (effects | session.effects) & WRITES:
                raise exc.InvalidRequestError(
                    "with lazy_begin, lastval() and currval() work only in the transaction that "
                    "used the sequence: ask before the commit, or use RETURNING"
                )
        driver.watching(cursor).execute(statement, *args, **kwargs)
        if proxy._lazy and driver.session.changed:
            proxy._pin("a change of the session")
        return None

    def _read(self, driver: Any, statement: Any, args: Any, kwargs: Any) -> None:
        cursor, fields = self._cursor, self.__dict__
        holder, name, value = driver.autocommit_switch()
        usual = getattr(holder, name)
        setattr(holder, name, value)
        fields["_failed"] = True  # SQLAlchemy needs the connection, to see whether it is lost.
        try:
            driver.watching(cursor).execute(statement, *args, **kwargs)
        except BaseException:
            with suppress(Exception):  # It is closed.
                setattr(holder, name, usual)
            raise
        setattr(holder, name, usual)
        rows = deque(() if cursor.description is None else cursor.fetchall())
        fields.update(_cursor=_FetchedRows(cursor, rows), _checkout=-1, _failed=False)
        self._proxy._rest(after_read=True)

    def executemany(self, *args: Any, **kwargs: Any) -> Any:
        cursor, driver = self._open(), self._proxy._driver
        return (driver.watching(cursor) if driver else cursor).executemany(*args, **kwargs)

    def _open(self) -> Any:
        """The driver's cursor, on the connection that the proxy has now."""
        proxy = self._proxy
        fairy = proxy._use()
        if self._checkout != proxy._checkouts:
            cursor = (proxy._driver.conn if proxy._driver else fairy).cursor()
            self.__dict__.update(_cursor=cursor, _checkout=proxy._checkouts)
            for name, value in self._options.items():
                setattr(cursor, name, value)
        return self._cursor

    @property
    def description(self) -> Any:
        return None if self._cursor is None else self._cursor.description

    @property
    def rowcount(self) -> Any:
        return -1 if self._cursor is None else self._cursor.rowcount

    def fetchone(self) -> Any:
        return self._cursor.fetchone()

    def fetchmany(self, *args: Any, **kwargs: Any) -> Any:
        return self._cursor.fetchmany(*args, **kwargs)

    def fetchall(self) -> Any:
        return self._cursor.fetchall()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def close(self) -> None:
        """Some drivers read from the connection here, so it must still be this borrower's."""
        proxy = self._proxy
        if self._checkout == proxy._checkouts and proxy._fairy is not None:
            self.__dict__["_checkout"] = -1
            self._cursor.close()
            if self._failed:
                proxy._rest(after_read=True)

    def _read_ahead(self) -> None:
        """Left half read, a SQLite cursor would hold the next borrower to an old snapshot."""
        cursor, rows = self._cursor, deque[Any]()
        with suppress(Exception), closing(cursor):  # The reader is told when it gets that far.
            rows.append(_UNREAD)
            rows.extendleft(reversed(cursor.fetchmany(_MOST_READ_AHEAD)))
            if cursor.fetchone() is None:
                rows.pop()
        self.__dict__.update(_cursor=_FetchedRows(cursor, rows), _checkout=-1)

    async def _async_soft_close(self) -> None:
        """SQLAlchemy calls it as an async statement ends, once the rows are in memory."""
        if hasattr(self._cursor, "_async_soft_close"):
            await self._cursor._async_soft_close()

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__["_options"] = {**self._options, name: value}
        if self._cursor is not None:
            setattr(self._cursor, name, value)

    def __getattr__(self, name: str) -> Any:
        cursor = self._open() if self._cursor is None else self._cursor
        value = getattr(cursor.origin if type(cursor) is _FetchedRows else cursor, name)
        if isinstance(value, PLAIN_VALUES) or name in _SEND_NOTHING or is_sqlalchemy():
            return value
        if name == "connection":
            return self._proxy.dbapi_connection
        if not callable(value):
            return value
        driver = self._proxy._expose()
        if driver is not None:
            driver.session.effects |= UNKNOWN
        return getattr(self._open(), name)


class _FetchedRows:
    """A result that no longer needs its connection, not even to be decoded."""

    def __init__(self, origin: Any, rows: deque[Any]) -> None:
        self.origin, self.arraysize = origin, origin.arraysize
        self.description, self.rowcount = origin.description, origin.rowcount
        self._rows = rows

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        count = min(self.arraysize if size is None else size, len(self._rows))
        if count and self._rows[count - 1] is _UNREAD:
            raise exc.ResourceClosedError(
                "this result's connection has gone back to its pool: read the rows before that"
            )
        return [self._rows.popleft() for _ in range(count)]

    def fetchall(self) -> list[Any]:
        return self.fetchmany(len(self._rows))
