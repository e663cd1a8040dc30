"""The records that a pool lends between one `dispose()` and the next.

A record outlives its connections, and so does the user's `record_info`: when the pool closes one,
the record becomes a spare, which the next dial fills. Nothing here takes a lock, because the
collector can return a connection at any point on any thread.
"""

import asyncio
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, cast

from sqlalchemy import Dialect, exc
from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.pool.base import ResetStyle, _ConnectionRecord

from shardpool import AsyncPool, FastPath, Meta, Pool, adapters
from shardpool.adapters import PerProcess

from .drivers import Driver

_SPARE_WAIT = 0.25
"""Seconds that a dial waits for the record of a connection that is being closed."""

_SPARE_POLL = 0.002
"""How often it looks whether that close has ended and left no spare."""


class PoolRecord(_ConnectionRecord):
    """Starts unconnected. Its fields are written only by the one thread that holds it."""

    driver: Driver | None = None  # of its connection, if that is of a kind that we know
    lease: Any = None
    lender: object = None  # the `Records` that it is on loan from
    fairy: object = None  # kept alive for its `FairyProxy`
    ping_error: Exception | None = None  # what `pool_pre_ping` owes the next borrower
    reusable = True  # whether it gets another connection once this one has closed
    used = False  # whether this connection has had a borrower

    # Of the present loan:
    touched = False  # whether anything may have been sent
    exposed = False  # whether the borrower may have kept something of the driver's
    collected = False  # whether the borrower left it to the collector

    def __init__(self, pool: Any) -> None:
        self.mark = adapters.process_mark()
        # A record that held its pool strongly would keep a dropped engine's connections open.
        self._pool: Any = weakref.proxy(pool)
        super().__init__(cast(Any, self._pool), connect=False)

    def adopt(self, dial: Callable[[Any], Any]) -> Any:
        """Open a DBAPI connection, and give the object that is to stand for it."""
        self.driver, self.used, self.dial = None, False, partial(dial, weakref.proxy(self))
        conn, kind, settings = dial(self), self._pool._driver_type, self._pool._settings
        if kind is None or not kind.serves(conn, settings.dialect):
            return conn
        record: Any = weakref.ref(self)  # The driver's connection may outlive it.
        self.driver = kind(conn, settings, lambda: record()._configure_again())
        return self.driver.conn

    def _ConnectionRecord__connect(self) -> None:
        super()._ConnectionRecord__connect()  # type: ignore[misc]
        if self.driver is not None:
            try:
                self.driver.learn_level()
                self.driver.settle()
            except BaseException as error:
                self.invalidate(error)
                raise

    def _configure_again(self) -> None:
        """After a cleaning it is as good as new, and what `info` says of it no longer holds."""
        self.info.clear()
        self._pool.dispatch.connect(self.dbapi_connection, self)

    def reset(self) -> None:
        """After SQLAlchemy's own reset, undo the rest of what the borrower did, or invalidate."""
        if (driver := self.driver) is None or self.dbapi_connection is None:
            return
        try:
            if self.exposed:
                driver.renew()
            self.dbapi_connection = driver.conn
            if self._pool._reset_on_return is ResetStyle.reset_none and driver.in_transaction():
                return  # The application wants it to outlast the return.
            stays_changed = self._pool._clean_session is False and driver.session.changed
            if not driver.reset():
                self.close()
            elif stays_changed and self._pool._lazy_begin:
                driver.learn_level()
                driver.roll_back()
        except BaseException as error:
            self.invalidate(error)
            if not isinstance(error, Exception):
                raise

    @property
    def socket_holder(self) -> Any:
        """What to ask for its socket. A driver that we do not know must have offered one."""
        conn = self.dbapi_connection
        if conn is not None and self.driver is not None:
            return self.driver.raw
        return conn if hasattr(type(conn), "fileno") else None


class Records(ABC):
    """Lends records from `pool`, and opens and closes them for it.

    Args:
        options: Those of `pool`.
        most_idle: A record that comes back when so many are idle is dropped. None keeps all.
    """

    pool: Pool[ConnectionPoolEntry] | AsyncPool[ConnectionPoolEntry]
    _acquire: Callable[[], Any]

    def __init__(
        self,
        owner: Any,
        options: dict[str, Any],
        *,
        most_idle: int | None,
        ping_after: float,
    ) -> None:
        self._owner = owner
        self._most_idle = most_idle
        self._ping_after = ping_after
        self.spares = PerProcess(SimpleQueue[PoolRecord])
        self._outdated = adapters.OutdatedErrors()
        self._retired = False  # set once, by `retire`
        self._abandoned = False  # set once, by `abandon`
        self._set_up(options)

    def lend(self, queue: bool) -> PoolRecord:
        while True:
            try:
                lease = self._acquire() if queue else self._acquire_now()
            finally:
                if self._retired:
                    self.retire()
            record: PoolRecord = lease.conn
            # Under `fast_path`, the check that would have seen this has been skipped.
            if not (record.used and record.driver and record._is_hard_or_soft_invalidated()):
                break
            try:
                self._close_stale(record, "was invalidated")
            finally:
                self._end(lease, keep=False)
        record.lease, record.lender, record.used = lease, self, True
        record.touched = record.exposed = record.collected = False
        self._lent(record)
        return record

    def take_back(self, record: PoolRecord) -> None:
        """End a loan. A record that was lent before the latest `dispose()` is not kept."""
        lease, lender, record.lease, record.lender = record.lease, record.lender, None, None
        record.fairy = None
        if lease is None or not record.mark[0]:
            return
        try:
            if not (record.reusable and lender is self and self._has_room_for(record)):
                record.reusable = False
                record.close()  # Here, as listeners and SQLite expect.
            elif record.driver is None and self._owner._clean_session:
                record.close()
            elif record.touched or self._owner._clean_session:
                record.reset()
        finally:
            self._end(lease, keep=record.dbapi_connection is not None)

    def retire(self) -> None:
        """Close the pool once nobody waits in it. Until then its waiters share its cap."""
        self._retired = True
        if not self.pool.metrics().pending:
            self._close_pool()

    def abandon(self) -> None:
        """If the owner is dropped, let go of the connections without closing them."""
        self._abandoned = True

    def open(self) -> PoolRecord:
        """A dial: give a record, connected unless that is for its borrower to do."""
        spare = self._spare()
        record = spare or PoolRecord(self._owner)
        if has_server(self._owner):
            try:
                record.get_connection()
            except BaseException:
                record.reusable = spare is not None
                self.close(record)
                raise
        if record.driver is not None:
            self._outdated.opened(record.driver.raw)
        return record

    def close(self, record: PoolRecord) -> None:
        """Close the record's connection, and keep the record as a spare if it is reusable."""
        try:
            close_record(record, abandoned=self._abandoned)
        finally:
            record.ping_error = record.driver = None
            if record.reusable and record.dbapi_connection is None:
                self.spares().put(record)
            else:
                self._forget(record)

    def outdated(self, record: Any, error: Exception) -> adapters.Outdated:
        return self._outdated(record.driver and record.driver.raw, error)

    @staticmethod
    def socket_of(record: Any) -> int | None:
        return adapters.socket_of(record.socket_holder)

    def fast_path(self, record: Any) -> FastPath | None:
        owner, descriptor = self._owner, self.socket_of(record)
        if record.driver is None or descriptor is None or owner._pre_ping or owner._recycle == 0:
            return None
        return FastPath(descriptor, self._ping_after)

    def recycle(self, record: Any, meta: Meta) -> None:
        """Close the record's connection and raise, unless it is fit to hand out.

        The borrower runs it, with the events of `pool_pre_ping`.
        """
        pool, conn = self._owner, record.dbapi_connection
        if conn is None and not has_server(pool):  # It is for its first borrower to connect.
            return
        dialect, holder = pool._dialect, record.socket_holder
        loop = asyncio.get_running_loop() if pool._is_asyncio else None
        too_old = 0 < pool._recycle < time.time() - record.starttime
        if too_old or record._is_hard_or_soft_invalidated():
            self._close_stale(
                record, reason := "exceeded timeout" if too_old else "was invalidated"
            )
            raise exc.DisconnectionError(f"the connection {reason}")
        try:
            if not has_server(pool):
                if meta.idle_for >= self._ping_after and not pool._pre_ping:
                    _check_file(pool._dialect, conn)
            elif pool._pre_ping:
                pool.logger.debug("Pool pre-ping on connection %s", conn)
                adapters.check_connection(holder, meta, lambda _: _ping(dialect, conn), 0, loop)
                record.fresh = True  # so that SQLAlchemy does not ping it again
            else:
                ping = partial(_ping_cleanly, dialect, conn)
                adapters.check_connection(holder, meta, ping, self._ping_after, loop)
        except Exception as error:
            if isinstance(error, exc.DisconnectionError):
                if error.invalidate_pool and pool._invalidate_time < record.starttime:
                    pool._invalidate_time = time.time()
            elif pool._pre_ping and not isinstance(error, TimeoutError):
                record.ping_error = error
                return
            record.invalidate(error)
            raise

    def _close_stale(self, record: PoolRecord, reason: str) -> None:
        """SQLAlchemy would reconnect it too, but on the caller's thread with no deadline."""
        self._owner.logger.info("Connection %r %s; recycling", record.dbapi_connection, reason)
        record.close()

    def _forget(self, record: PoolRecord) -> None:  # noqa: B027
        """Called for a record that is gone for good."""

    def _spare(self) -> PoolRecord | None:
        """The pool closes a connection in one job while it dials the next in another."""
        spares, deadline = self.spares(), time.monotonic() + _SPARE_WAIT
        while True:
            coming = spares.empty() and time.monotonic() < deadline and self._is_closing()
            try:
                return spares.get_nowait()
            except Empty:
                if not coming:
                    return None
            self._sleep(_SPARE_POLL)

    def _is_closing(self) -> bool:
        now = self.pool.metrics()
        return now.created > now.closed + now.live + now.parked + now.taken

    @abstractmethod
    def close_idle(self) -> None:
        """Close the idle connections, and let no other be lent again."""

    @abstractmethod
    def _set_up(self, options: dict[str, Any]) -> None:
        """Make `pool` and `_acquire`."""

    @abstractmethod
    def _acquire_now(self) -> Any:
        """Give a lease of `pool`, without queueing for it."""

    @abstractmethod
    def _lent(self, record: PoolRecord) -> None: ...

    @abstractmethod
    def _has_room_for(self, record: PoolRecord) -> bool:
        """Whether `most_idle` lets a record that has come back stay."""

    @abstractmethod
    def _end(self, lease: Any, *, keep: bool) -> None:
        """Release the lease, or discard it."""

    @abstractmethod
    def _close_pool(self) -> None:
        """Close `pool`, without waiting."""

    @abstractmethod
    def _sleep(self, seconds: float) -> None: ...


def close_record(record: PoolRecord, *, abandoned: bool) -> None:
    conn = record.dbapi_connection
    try:
        record.close()
    except ReferenceError:  # The engine was dropped, and its listeners with it.
        if conn is not None and not abandoned:
            with suppress(Exception), closing_fully(conn):
                conn.close()


def closing_fully(conn: Any) -> AbstractContextManager[None]:
    is_pg8000 = conn.__class__.__module__.startswith("pg8000.")
    return adapters.closing_fully(conn) if is_pg8000 else nullcontext()


def has_server(pool: Any) -> bool:
    """Whether connections are known to cross a network. Others may insist on a single thread."""
    dialect = pool._dialect
    return isinstance(dialect, Dialect) and getattr(dialect, "name", None) != "sqlite"


def _check_file(dialect: Any, conn: Any) -> None:
    """Reject only a closed connection: its replacement may be another, empty database."""
    if isinstance(dialect, Dialect):  # A pool with no engine has no way to ping.
        with suppress(dialect.loaded_dbapi.Error):
            _ping(dialect, conn)


def _ping(dialect: Any, conn: Any) -> None:
    # In the first releases of 2.0, `do_ping` itself fires `handle_error`.
    if not getattr(dialect, "_do_ping_w_event", dialect.do_ping)(conn):
        raise exc.InvalidatePoolError()


def _ping_cleanly(dialect: Any, conn: Any, _: object) -> None:
    _ping(dialect, conn)
    dialect.do_rollback(conn)  # With some drivers the ping begins a transaction.
