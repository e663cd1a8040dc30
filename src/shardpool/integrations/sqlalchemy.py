"""A SQLAlchemy pool: `create_engine(url, poolclass=ShardPool)`.

SQLAlchemy still opens, resets and closes each connection, so its events and invalidation work as
with `QueuePool`. What is pooled here is its record of the connection. At checkout, a
connection that the server has closed is replaced, and `pool_timeout` holds.
"""

import weakref
from typing import Any, Self

import sqlalchemy.pool
from sqlalchemy import Dialect, exc
from sqlalchemy.pool import ConnectionPoolEntry

from shardpool import Manager, Meta, Pool, PoolTimeout, Reservoir, TooManyWaiters, adapters
from shardpool.adapters import (
    Duration,
    PerProcess,
    all_from_text,
    from_text,
    ping_threshold,
    seconds,
    time_limit,
)
from shardpool.integrations._renewable import Renewable

__all__ = ["ShardPool"]

_LEASE = "shardpool.lease"  # A key of `record_info`, which only the record's holder touches.


class ShardPool(sqlalchemy.pool.Pool):
    """Takes the arguments of `QueuePool`, and these others through `create_engine`.

    Args:
        ping_after: A connection idle for this long is pinged at checkout. None never pings.
        idle_timeout, leak_timeout, max_waiters, max_connecting: As for `shardpool.Pool`, all off
            by default.
    """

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
        **kw: Any,
    ) -> None:
        size = _whole_number("pool_size", pool_size, least=0)
        overflow = _whole_number("max_overflow", max_overflow, least=-1)
        lifetime = _recycle_time(recycle)
        timeout = time_limit("pool_timeout", from_text("pool_timeout", timeout), zero=True)
        ping_after = from_text("ping_after", ping_after)
        super().__init__(creator, recycle=lifetime, **kw)
        self._size, self._max_overflow, self._ping_after = size, overflow, ping_after
        self._options = all_from_text(
            {
                "idle_timeout": idle_timeout,
                "leak_timeout": leak_timeout,
                "max_waiters": max_waiters,
                "max_connecting": max_connecting,
            }
        )
        cap = None if size == 0 or overflow == -1 else size + overflow
        # With overflow, idle connections are shared through a reservoir of `pool_size`. Were they
        # kept by their threads, any other thread would open an overflow connection beside them.
        self._overflows = size > 0 and overflow != 0
        self._records = _Records(self, ping_after)
        self._pools = Renewable(
            lambda: Pool(
                self._records,
                max_size=cap,
                max_total=cap,
                acquire_timeout=timeout,
                max_lifetime=lifetime if lifetime > 0 else None,
                reservoir=Reservoir(size) if self._overflows else None,
                name=self._orig_logging_name,
                **self._options,
            )
        )

    @property
    def shardpool(self) -> Pool[ConnectionPoolEntry]:
        """The pool underneath, for `metrics()` and `invalidate()`. `dispose()` replaces it."""
        return self._pools.current

    def _do_get(self) -> ConnectionPoolEntry:
        try:
            lease = self._pools.acquire()
        except (PoolTimeout, TooManyWaiters) as error:
            raise exc.TimeoutError(str(error), code="3o7r") from error
        record = lease.conn
        _notes(record)[_LEASE] = lease
        self._records.returned().discard(record)
        return record

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        lease = _notes(record).pop(_LEASE)
        returned = self._records.returned()
        is_overflow = (
            self._overflows and len(returned) >= self._size and self.checkedin() >= self._size
        )
        if is_overflow or record.dbapi_connection is None:
            lease.discard()
            return
        if self._overflows:
            returned.add(record)
        lease.release()

    def _close_connection(self, connection: Any, *, terminate: bool = False) -> None:
        # An invalidation closes the connection here, on the borrower's thread.
        with adapters.closing_fully(connection):
            super()._close_connection(connection, terminate=terminate)

    def dispose(self) -> None:
        self._pools.renew()
        self.logger.info("Pool disposed. %s", self.status())

    def recreate(self) -> Self:
        self.logger.info("Pool recreating")
        return type(self)(
            self._creator,
            pool_size=self._size,
            max_overflow=self._max_overflow,
            timeout=self.timeout(),
            recycle=self._recycle,
            ping_after=self._ping_after,
            pre_ping=self._pre_ping,
            echo=self.echo,
            logging_name=self._orig_logging_name,
            reset_on_return=self._reset_on_return,
            dialect=self._dialect,
            _dispatch=self.dispatch,
            **self._options,
        )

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
        return self.shardpool.config.acquire_timeout

    def checkedin(self) -> int:
        """Count the idle connections."""
        metrics = self.shardpool.metrics()
        return metrics.idle + metrics.parked

    def checkedout(self) -> int:
        """Count the connections in use."""
        metrics = self.shardpool.metrics()
        return metrics.live - metrics.idle

    def overflow(self) -> int:
        """Count the connections beyond `pool_size`. As with `QueuePool`, this can be negative."""
        metrics = self.shardpool.metrics()
        return metrics.live + metrics.parked - self._size if self._size else 0


class _Records(Manager[ConnectionPoolEntry]):
    def __init__(self, owner: ShardPool, ping_after: Duration | None) -> None:
        self._owner = owner
        self._ping_after = ping_threshold(ping_after)
        # Includes every idle record, so that most returns need not count them with `metrics()`.
        # A record's holder adds or removes it, in a single step that the set's own lock guards.
        self.returned = PerProcess(set[ConnectionPoolEntry])

    def connect(self) -> ConnectionPoolEntry:
        # A record that held its pool strongly would keep a dropped engine's connections open.
        return type(self._owner)._create_connection(weakref.proxy(self._owner))

    def recycle(self, record: Any, meta: Meta) -> None:
        # SQLAlchemy would reconnect such a record itself, on the caller's thread with no deadline.
        if record._is_hard_or_soft_invalidated():
            raise exc.DisconnectionError("the connection was invalidated")
        if isinstance(self._owner._dialect, Dialect):  # A pool with no engine has no way to ping.
            adapters.check_connection(record.dbapi_connection, meta, self._ping, self._ping_after)

    def _ping(self, conn: Any) -> None:
        dialect: Any = self._owner._dialect
        if not dialect.do_ping(conn):
            raise exc.DisconnectionError("the connection failed a ping")
        dialect.do_rollback(conn)  # With some drivers the ping begins a transaction.

    def disconnect(self, record: ConnectionPoolEntry) -> None:
        self.returned().discard(record)
        with adapters.closing_fully(conn := record.dbapi_connection):
            try:
                record.close()
            except ReferenceError:  # The engine was dropped, and its listeners with it.
                if conn is not None:
                    conn.close()


def _whole_number(option: str, value: Any, *, least: int) -> int:
    number = from_text(option, value)
    if not isinstance(number, int) or number < least:
        raise ValueError(f"{option} must be a whole number, {least} or more, not {number!r}")
    return number


def _recycle_time(value: Any) -> Any:
    """Return `pool_recycle` in seconds, where -1 is SQLAlchemy's way to say never."""
    value = from_text("pool_recycle", value)
    return -1 if value in (None, -1) else seconds("pool_recycle", value, zero=True)


def _notes(record: ConnectionPoolEntry) -> dict[Any, Any]:
    notes = record.record_info
    assert notes is not None  # Only a detached proxy has none.
    return notes
