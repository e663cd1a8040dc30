"""What a borrower gets, and what a `Connection` runs on."""

import sys
import weakref
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from typing import Any

from sqlalchemy import exc
from sqlalchemy.pool import PoolProxiedConnection
from sqlalchemy.pool.base import _ConnectionFairy

from shardpool import PoolError, adapters, cancelled
from shardpool.adapters.sql import COMMITS, ROLLS_BACK

from .cursor import PLAIN_VALUES, StatementCursor, is_sqlalchemy
from .drivers.base import CommitRefused, Driver

_LIVENESS = {"closed", "broken", "_connection"}  # what dialects read to see if a connection is lost


class ConnectionReturned(PoolError, exc.ResourceClosedError, AttributeError):
    """It is an `AttributeError` so that `hasattr` can still be asked."""

    def __init__(self) -> None:
        super().__init__("this connection has gone back to its pool: check out another")


class FairyProxy(PoolProxiedConnection):
    """Holds SQLAlchemy's own proxy, the *fairy*, which fires the events of a checkout and return.

    Under `lazy_begin` it holds none between reads. Only its borrower uses it.

    SQLAlchemy rolls back a fairy that is collected, and in a forked child that would end the
    parent's transaction. So the record keeps the fairy alive until this proxy lets it go.
    """

    _fairy: Any = None
    _driver: Driver | None = None  # of the latest connection, if its driver is known
    _checkouts = 0
    _closed = False
    _lazy = False  # whether it may still give its connection back early
    _owes_begin = False  # whether a read has skipped the BEGIN of the present transaction
    _cursors: set[Any] | None = None  # weak references to SQLAlchemy's, which its results may keep

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._take()

    def __del__(self) -> None:
        if (fairy := self._fairy) is not None and (record := fairy._connection_record) is not None:
            record.collected = True
            self._let_go()

    # Taking and returning

    def _take(self) -> Any:
        fairy: Any = _ConnectionFairy._checkout(self._pool)
        record = fairy._connection_record
        self._mark, self._driver = record.mark, record.driver
        self._lazy = record.driver is not None and record.driver.may_skip_begin
        if self._lazy and record.touched:  # A checkout listener may have chosen a stricter level.
            self._lazy = record.driver.level() == record.driver.usual_level
        self._checkouts += 1
        self._fairy = record.fairy = fairy
        return fairy

    def _use(self, sends: bool = True) -> Any:
        """The fairy, about to be used. Under `lazy_begin` it may have to be checked out first.

        If the caller `sends` a statement, it is the caller's job whose cancel must end it.
        """
        if (fairy := self._fairy) is None:
            if self._closed:
                raise ConnectionReturned
            while self._pool._successor is not None:
                self._pool = self._pool._successor
            try:
                fairy = self._take()
            except exc.MissingGreenlet:
                raise exc.InvalidRequestError(
                    "with lazy_begin, no connection is held between reads: "
                    "await get_raw_connection() before this"
                ) from None
        if not self._mark[0]:
            raise exc.InvalidRequestError(
                "this connection was checked out before the fork, and belongs to the parent "
                "process: close it or its session, and check out another"
            )
        if fairy.dbapi_connection is None:  # A listener has returned it.
            raise ConnectionReturned
        if (record := fairy._connection_record) is not None:
            record.touched = True
            if sends and record.lease is not None:
                adapters.follow_job(record.lease)
        return fairy

    def _let_go(self) -> Any:
        """Give up the fairy to the caller, who returns it; unless it is the parent process's."""
        fairy, self._fairy = self._fairy, None
        if fairy is None:
            return None
        if not self._mark[0]:
            adapters.keep_forever(fairy)
            return None
        if (record := fairy._connection_record) is not None:
            record.fairy = None
        return fairy

    def _give_back(self, rolled_back: bool) -> None:
        if (fairy := self._let_go()) is None:
            return
        record, driver = fairy._connection_record, self._driver
        if driver is not None and record is not None:
            cursors = self._cursors
            left_open = cursors and [each for ref in cursors.copy() if _is_open(each := ref())]
            record.exposed |= bool(left_open)
            if record.exposed and driver.is_busy():  # A rollback would wait, perhaps for ever.
                fairy.detach()
                driver.cut_off()
                return
            if left_open and driver.reads_on_demand:
                for cursor in left_open:
                    cursor._read_ahead()
            rolled_back = rolled_back or not (record.touched or fairy._echo)
        fairy._close_special(rolled_back)

    def _rest(self, *, after_read: bool = False) -> None:
        """Give the connection back until the next statement, if nothing keeps it."""
        if not self._lazy or (driver := self._driver) is None:
            return
        self._owes_begin = after_read
        has_done_more = after_read and driver.session.effects & ~(COMMITS | ROLLS_BACK)
        if driver.session.changed:
            self._pin("a change of the session")
        elif not (has_done_more or driver.in_transaction()):
            self._give_back(rolled_back=after_read)

    def _pin(self, reason: str) -> Any:
        """Keep the connection until the proxy is closed, and begin transactions as usual."""
        fairy = self._use()
        if self._lazy:
            self._lazy = False
            adapters.pin(fairy._connection_record.lease, reason)
        return fairy

    def _expose(self) -> Driver | None:
        """The borrower is about to get something of the driver's, which it could keep."""
        if (record := self._pin("use of the driver's connection")._connection_record) is not None:
            record.exposed = True
        if self._owes_begin and (driver := self._driver) and not driver.in_transaction():
            with closing(driver.lent.cursor()) as cursor:  # Or the driver's own work might commit.
                cursor.execute("select 1")
        self._owes_begin = False
        return self._driver

    def _close_special(self, transaction_reset: bool = False) -> None:
        self._closed = True
        self._give_back(transaction_reset)

    close = _close_special

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        if self._fairy is not None and soft and self._mark[0]:
            self._fairy.invalidate(e, soft)
        elif not soft:
            self._closed = True
            if (fairy := self._let_go()) is not None:
                fairy.invalidate(e)

    def detach(self) -> None:
        fairy = self._pin("detach()")
        if (driver := self._driver) is not None:
            driver.disown()
            fairy.dbapi_connection, self._driver = driver.conn, None
        fairy.detach()

    # Statements and transactions

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        driver = self._driver
        if sys._getframe(1).f_code.co_name != "create_default_cursor":
            return self._other_cursor(is_sqlalchemy(), args, kwargs)
        if self._lazy or (driver is not None and driver.wraps_cursors):
            cursor = StatementCursor(self)
        else:
            cursor = self._use().dbapi_connection.cursor()
        if driver is not None and not self._pool._is_asyncio:
            if (cursors := self._cursors) is None:
                cursors = self._cursors = set()
            cursors.add(weakref.ref(cursor, cursors.discard))
        return cursor

    def _other_cursor(self, streams: bool, args: Any, kwargs: Any) -> Any:
        """A server-side cursor of SQLAlchemy's, or any of the application's."""
        if streams:
            self._pin("a server-side cursor")
            self._owes_begin = False  # It begins one itself.
        if (driver := self._expose()) is None:
            cursor = self._fairy.cursor(*args, **kwargs)
        else:
            cursor = (driver.lent if streams else driver).cursor(*args, **kwargs)
        if not streams:  # It keeps its proxy alive, as in `engine.raw_connection().cursor()`.
            with suppress(TypeError):
                weakref.finalize(cursor, id, self)
        return cursor

    def commit(self) -> None:
        self._owes_begin = False
        if self._fairy is None and not self._closed:
            return
        fairy = self._use(sends=False)
        if cancelled():  # Its query may have ended early, with no error.
            self.rollback()
            raise CancelledError("not committed: the job was cancelled")
        if (driver := self._driver) is None:
            fairy.dbapi_connection.commit()
            return
        try:
            driver.commit()
        except Exception as error:
            if (cause := driver.session.lost) is None:
                raise
            with suppress(Exception):  # After a commit that fails, SQLAlchemy rolls nothing back.
                driver.roll_back()
            driver.session.lost = None
            raise CommitRefused(str(error)) from cause
        self._rest()

    def rollback(self) -> None:
        self._owes_begin = False
        if self._closed or (self._fairy is not None and self._mark[0]):
            fairy = self._use(sends=False)
            (self._driver.lent if self._driver else fairy.dbapi_connection).rollback()
            if self._lazy:
                self._rest()

    # What lies behind it

    @property
    def dbapi_connection(self) -> Any:  # type: ignore[override]
        return None if self._closed else self._dbapi_connection_for(is_sqlalchemy())

    def _dbapi_connection_for(self, trusted: bool) -> Any:
        if trusted:
            fairy, driver = self._pin("an execution option"), self._driver
            return driver.lent if driver else fairy.dbapi_connection
        return driver.expose() if (driver := self._expose()) else self._fairy.dbapi_connection

    @property
    def driver_connection(self) -> Any:  # type: ignore[override]
        if self._closed:
            return None
        driver = self._expose()
        return driver.driver_connection() if driver else self._fairy.driver_connection

    @property
    def connection(self) -> Any:
        _ = self._use().connection  # for SQLAlchemy's warning that it is deprecated
        return self.dbapi_connection

    @property
    def info(self) -> Any:
        return {} if self._closed else self._for_info().info

    @property
    def record_info(self) -> Any:
        return None if self._closed else self._for_info().record_info

    def _for_info(self) -> Any:
        return self._pin("use of its info") if self._lazy else self._fairy

    @property
    def is_valid(self) -> bool:
        fairy = self._fairy
        return not self._closed if fairy is None else fairy.dbapi_connection is not None

    @property
    def is_detached(self) -> bool:
        return self._closed if self._fairy is None else self._fairy._connection_record is None

    @property
    def _connection_record(self) -> Any:
        return self._fairy and self._fairy._connection_record

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_pool":
            raise AttributeError(name)
        if (driver := self._driver) is None or hasattr(_ConnectionFairy, name):
            return getattr(self._use(), name)
        if (trusted := is_sqlalchemy()) and name in _LIVENESS:
            return getattr(driver.conn, name)
        value = getattr(self._dbapi_connection_for(True), name)
        if trusted or isinstance(value, PLAIN_VALUES):
            return value
        return getattr(self._dbapi_connection_for(False), name)


def _is_open(cursor: Any) -> bool:
    """psycopg marks a cursor as closed, and PyMySQL takes its connection away."""
    if isinstance(cursor, StatementCursor):
        return cursor._checkout >= 0
    return not (cursor is None or getattr(cursor, "closed", False) or cursor.connection is None)
