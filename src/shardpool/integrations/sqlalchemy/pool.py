"""SQLAlchemy's pool interface, for threads and for event loops alike.

SQLAlchemy runs its async pools in greenlets, where plain code can await. So one class serves both.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from typing import Any, Self, cast

import sqlalchemy.pool
from sqlalchemy import Dialect, event, exc
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.pool import ConnectionPoolEntry, PoolProxiedConnection
from sqlalchemy.pool.base import _AsyncConnDialect

from shardpool import (
    AsyncPool,
    Budget,
    Event,
    Pool,
    PoolClosed,
    PoolTimeout,
    TooManyWaiters,
    adapters,
)
from shardpool.adapters import (
    Duration,
    PerProcess,
    all_from_text,
    count,
    flag,
    from_text,
    ping_threshold,
    seconds,
    time_limit,
)
from shardpool.adapters.sql import Session

from .drivers import DriverOptions, driver_for
from .drivers.base import CommitRefused
from .loops import LoopRecords
from .proxy import FairyProxy
from .records import PoolRecord, Records, closing_fully, has_server
from .threads import ThreadRecords

_OF_THE_POOL = """
    idle_timeout leak_timeout max_waiters max_connecting retry_for min_total budget max_lifetime
    max_uses reap_interval on_event name
""".split()  # noqa: SIM905


class BaseShardPool(sqlalchemy.pool.Pool):
    """All of a pool but its `Records`, which know whether to block or to await."""

    _records_type: Callable[..., Records]
    _successor: Self | None = None  # what `recreate` made; set once

    def __init__(
        self,
        creator: Any,
        pool_size: int = 5,
        max_overflow: int = 10,
        timeout: Duration | None = 30.0,
        use_lifo: bool = False,
        recycle: float = -1,
        ping_after: Duration | None = 1.0,
        idle_timeout: Duration | None = None,
        leak_timeout: Duration | None = None,
        max_waiters: int | None = None,
        max_connecting: int | None = None,
        retry_for: Duration | None = 5,
        min_total: int = 0,
        budget: Budget | None = None,
        # `create_engine` passes on only the arguments that are named here, and not keyword-only.
        max_lifetime: Duration | None = None,
        max_uses: int | None = None,
        reap_interval: Duration = 30,
        on_event: Callable[[Event], object] | None = None,
        name: str | None = None,
        clean_session: bool | None = None,
        lazy_begin: bool = False,
        **kw: Any,
    ) -> None:
        given = locals()
        self._options = all_from_text({option: given[option] for option in _OF_THE_POOL})
        self._size = count("pool_size", from_text("pool_size", pool_size))
        least = -1 if self._size else -math.inf
        self._max_overflow = count(
            "max_overflow", from_text("max_overflow", max_overflow), least=least
        )
        self._timeout = time_limit("pool_timeout", from_text("pool_timeout", timeout), zero=True)
        self._use_lifo, self._ping_after = use_lifo, from_text("ping_after", ping_after)
        clean = from_text("clean_session", clean_session)
        self._clean_session = None if clean is None else flag("clean_session", clean)
        self._lazy_begin = flag("lazy_begin", from_text("lazy_begin", lazy_begin))
        recycle = from_text("pool_recycle", recycle)  # -1 is SQLAlchemy's way to say never.
        lifetime: Any = -1 if recycle in (None, -1) else seconds("pool_recycle", recycle, zero=True)
        self._bind(self._dialect)
        super().__init__(creator, recycle=lifetime, **kw)
        self._records = self._new_records()  # Replaced whole by `dispose`.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_dialect":  # `create_engine(pool=...)` sets it on a pool that is already made.
            self._bind(value)

    def _bind(self, dialect: Any) -> None:
        self._driver_type = kind = driver_for(dialect)
        self._settings = DriverOptions(
            dialect, self._clean_session, self._lazy_begin, PerProcess(dict)
        )
        if not isinstance(dialect, Dialect):
            return
        if self._lazy_begin and (kind is None or dialect.name != "postgresql"):
            raise ValueError(
                "lazy_begin needs PostgreSQL, with psycopg, psycopg2, asyncpg or pg8000"
            )
        if not event.contains(dialect, "handle_error", _report):  # An earlier pool has listened.
            event.listen(dialect, "handle_error", _report)
            if kind is not None:
                event.listen(dialect, "do_connect", partial(_prepare_dial, kind))

    def _should_wrap_creator(self, creator: Any) -> Any:
        dial = super()._should_wrap_creator(creator)
        return lambda record: record.adopt(dial) if isinstance(record, PoolRecord) else dial(record)

    def _new_records(self) -> Records:
        size, overflow = self._size, self._max_overflow
        cap = None if size == 0 or overflow == -1 else size + overflow
        options: dict[str, Any] = {
            "max_size": cap,
            "max_total": cap,
            "acquire_timeout": self._timeout,
        }
        options |= self._options
        options["max_lifetime"] = self._lifetime()
        if options["name"] is None:
            options["name"] = self._orig_logging_name
        return self._records_type(
            self,
            options,
            most_idle=size if size > 0 and overflow != 0 else None,
            ping_after=ping_threshold(self._ping_after),
        )

    def _lifetime(self) -> float | None:
        """The shorter of `max_lifetime` and, where any thread may close, `pool_recycle`."""
        given = time_limit("max_lifetime", self._options["max_lifetime"])
        recycle = self._recycle if self._recycle > 0 and has_server(self) else None
        return min(filter(None, (given, recycle)), default=None)

    def connect(self) -> PoolProxiedConnection:
        return FairyProxy(self)

    def _do_get(self) -> ConnectionPoolEntry:
        """Borrow, across any `dispose`.

        As in `QueuePool`, a waiter stays under the old cap, and tries the new one only when its
        time is up. So a disposal neither floods the server nor fails anyone.
        """
        first = records = self._records
        queue = self._timeout != 0
        while True:
            try:
                record = records.lend(queue)
                break
            except PoolClosed:
                if records is self._records:
                    raise
            except (PoolTimeout, TooManyWaiters) as error:
                if records is self._records:
                    raise exc.TimeoutError(str(error), code="3o7r") from error
                queue = False
            records = self._records
        record.reusable = records is first  # One that outwaited `dispose` is not kept.
        if record.ping_error is not None:
            failure, record.ping_error = record.ping_error, None
            record._checkin_failed(failure, _fairy_was_created=False)
            raise failure
        if not record.starttime:  # It has never been connected.
            try:
                record.get_connection()
            except BaseException:
                record.reusable = False
                self._do_return_conn(record)
                raise
        events = self.dispatch
        if record.driver is not None and (events.checkout or events.reset or events.checkin):
            record.touched, record.dbapi_connection = True, record.driver.lent
        return record

    def _do_return_conn(self, record: Any) -> None:
        self._records.take_back(record)

    def _close_connection(self, connection: Any, *, terminate: bool = False) -> None:
        # An invalidation closes the connection here, on the borrower's thread.
        with closing_fully(connection):
            super()._close_connection(connection, terminate=terminate)

    def dispose(self) -> None:
        old = self._records
        try:
            old.close_idle()
        finally:
            self._records = self._new_records()
            old.retire()
        self.logger.info("Pool disposed. %s", self.status())

    def recreate(self) -> Self:
        if not _engine_is_closing():  # If it is, all that is here was opened by latecomers.
            self._records.abandon()
        self.logger.info("Pool recreating")
        self._successor = type(self)(
            self._creator,
            pool_size=self._size,
            max_overflow=self._max_overflow,
            timeout=self._timeout,
            use_lifo=self._use_lifo,
            recycle=self._recycle,
            ping_after=self._ping_after,
            clean_session=self._clean_session,
            lazy_begin=self._lazy_begin,
            pre_ping=self._pre_ping,
            echo=self.echo,
            logging_name=self._orig_logging_name,
            reset_on_return=self._reset_on_return,
            dialect=self._dialect,
            _dispatch=self.dispatch,
            **self._options,
        )
        return self._successor

    def status(self) -> str:
        return (
            f"Pool size: {self.size()}  Connections in pool: {self.checkedin()} "
            f"Current Overflow: {self.overflow()} "
            f"Current Checked out connections: {self.checkedout()}"
        )

    def size(self) -> int:
        """Return `pool_size`."""
        return self._size

    def timeout(self) -> float | None:
        """Return `pool_timeout`."""
        return self._timeout

    def checkedin(self) -> int:
        """Count the idle connections and, as `QueuePool` does, those that await a reconnect."""
        metrics = self._records.pool.metrics()
        return metrics.idle + metrics.parked + self._records.spares().qsize()

    def checkedout(self) -> int:
        """Count the connections in use."""
        metrics = self._records.pool.metrics()
        return metrics.live - metrics.idle

    def overflow(self) -> int:
        """Count the connections beyond `pool_size`. As with `QueuePool`, this can be negative."""
        metrics, spares = self._records.pool.metrics(), self._records.spares().qsize()
        return metrics.live + metrics.parked + spares - self._size if self._size else 0


class ShardPool(BaseShardPool):
    """Takes the arguments of `QueuePool`, and these others through `create_engine`.

    Args:
        clean_session: When to discard the session's state and run the connect listeners again: by
            default after a borrower who may have changed it. True is at every return, False never.
        lazy_begin: On PostgreSQL under READ COMMITTED, the reads before a transaction's first
            write or lock begin no transaction, and hold no connection between them.
        ping_after: A connection idle for this long is pinged at checkout. None never pings.
        idle_timeout, max_lifetime, max_uses, leak_timeout, max_waiters, max_connecting: As for
            `shardpool.Pool`, all off by default.
        retry_for, min_total, budget, reap_interval, on_event: As for `shardpool.Pool`, with its
            defaults.
        name: As for `shardpool.Pool`. The default is `pool_logging_name`.
    """

    _is_asyncio = False  # which `create_async_engine` refuses
    _records_type = ThreadRecords

    @property
    def shardpool(self) -> Pool[ConnectionPoolEntry]:
        """The pool underneath, for `metrics()` and `invalidate()`. `dispose()` replaces it."""
        return cast(ThreadRecords, self._records).pool


class AsyncShardPool(BaseShardPool):
    """For `create_async_engine`, with the arguments of `ShardPool`.

    One engine serves any number of event loops under one cap. Each loop keeps up to `pool_size`
    idle connections. psycopg's move between loops, and other drivers' close with their loop.
    """

    _is_asyncio = True
    _dialect = _AsyncConnDialect()
    _records_type = LoopRecords

    @property
    def shardpool(self) -> AsyncPool[ConnectionPoolEntry]:
        """The pool underneath, for `metrics()` and `invalidate()`. `dispose()` replaces it."""
        return cast(LoopRecords, self._records).pool


def _prepare_dial(kind: Any, dialect: object, record: object, args: Any, keywords: Any) -> None:
    if "async_creator_fn" not in keywords:  # The user's own function may take no more keywords.
        kind.prepare_dial(args, keywords)


def _report(context: ExceptionContext) -> None:
    """Show the pool a borrower's error, and have a commit name it if it lost the session."""
    connection, error = context.connection, context.original_exception
    record = getattr(getattr(connection, "_dbapi_connection", None), "_connection_record", None)
    if connection is None or not isinstance(record, PoolRecord) or record.lease is None:
        return
    if not context.is_disconnect:
        adapters.report_error(record.lease, error)
    elif record.driver is not None and (session := record.driver.session).unsaved:
        lost, transaction = Session(session.catalog, CommitRefused), connection.get_transaction()
        lost.lost = session.lost or error

        @event.listens_for(connection, "commit")
        def refuse(connection: Any) -> None:
            if connection.get_transaction() is transaction:
                lost.require_nothing_lost()


def _engine_is_closing() -> bool:
    """Whether the caller is `Engine.dispose(close=True)`. The engine does not tell its pool."""
    return any(
        frame.f_code.co_qualname == "Engine.dispose" and frame.f_locals.get("close")
        for frame, _ in walk_stack(sys._getframe())
    )
