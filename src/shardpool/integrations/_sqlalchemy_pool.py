"""SQLAlchemy's pool interface, for threads and for event loops alike.

SQLAlchemy runs its async pools in greenlets, where plain code can await. So one class serves both.
"""

import math
import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any, Self

import sqlalchemy.pool
from sqlalchemy import exc
from sqlalchemy.pool import ConnectionPoolEntry, PoolProxiedConnection

from shardpool import Budget, Event, PoolClosed, PoolTimeout, TooManyWaiters, adapters
from shardpool.adapters import (
    Duration,
    all_from_text,
    from_text,
    ping_threshold,
    seconds,
    time_limit,
)
from shardpool.integrations._sqlalchemy_check import has_server
from shardpool.integrations._sqlalchemy_events import listen_to
from shardpool.integrations._sqlalchemy_record import ForkGuard, Record
from shardpool.integrations._sqlalchemy_records import Records


class BaseShardPool(sqlalchemy.pool.Pool):
    """All of a pool but its `Records`, which know whether to block or to await."""

    _records_type: Callable[..., Records]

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
        **kw: Any,
    ) -> None:
        size = _whole_number("pool_size", pool_size, least=0)
        overflow = _whole_number("max_overflow", max_overflow, least=-1 if size else -math.inf)
        lifetime = _recycle_time(recycle)
        timeout = time_limit("pool_timeout", from_text("pool_timeout", timeout), zero=True)
        ping_after = from_text("ping_after", ping_after)
        super().__init__(creator, recycle=lifetime, **kw)
        self._size, self._max_overflow, self._ping_after = size, overflow, ping_after
        self._timeout, self._use_lifo = timeout, use_lifo
        self._options = all_from_text(
            {
                "idle_timeout": idle_timeout,
                "leak_timeout": leak_timeout,
                "max_waiters": max_waiters,
                "max_connecting": max_connecting,
                "retry_for": retry_for,
                "min_total": min_total,
                "budget": budget,
                "max_lifetime": max_lifetime,
                "max_uses": max_uses,
                "reap_interval": reap_interval,
                "on_event": on_event,
                "name": name,
            }
        )
        self._records = self._new_records()  # Replaced whole by `dispose`.
        listen_to(self._dialect)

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
        proxy = super().connect()
        ForkGuard(proxy)
        return proxy

    def _do_get(self) -> ConnectionPoolEntry:
        record = self._borrow()
        if record.ping_error is not None:
            error, record.ping_error = record.ping_error, None
            record._checkin_failed(error, _fairy_was_created=False)
            raise error
        if not record.starttime:  # It has never been connected.
            try:
                record.get_connection()
            except BaseException:
                record.reusable = False
                self._do_return_conn(record)
                raise
        return record

    def _borrow(self) -> Record:
        """Borrow, across any `dispose`.

        As in `QueuePool`, a waiter stays under the old cap, and tries the new one only when its
        time is up. So a disposal neither floods the server nor fails anyone.
        """
        first = records = self._records
        queue = self._timeout != 0
        while True:
            try:
                record = records.lend(queue=queue)
            except PoolClosed:
                if records is self._records:
                    raise
            except (PoolTimeout, TooManyWaiters) as error:
                if records is self._records:
                    raise exc.TimeoutError(str(error), code="3o7r") from error
                queue = False
            else:
                record.reusable = records is first  # One that outwaited `dispose` is not kept.
                return record
            records = self._records

    def _do_return_conn(self, record: Any) -> None:
        self._records.take_back(record)

    def _close_connection(self, connection: Any, *, terminate: bool = False) -> None:
        # An invalidation closes the connection here, on the borrower's thread.
        with adapters.closing_fully(connection):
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
        return type(self)(
            self._creator,
            pool_size=self._size,
            max_overflow=self._max_overflow,
            timeout=self._timeout,
            use_lifo=self._use_lifo,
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


def _engine_is_closing() -> bool:
    """Whether the caller is `Engine.dispose(close=True)`. The engine does not tell its pool."""
    return any(
        frame.f_code.co_qualname == "Engine.dispose" and frame.f_locals.get("close")
        for frame, _ in walk_stack(sys._getframe())
    )


def _whole_number(option: str, value: Any, *, least: float) -> int:
    number = from_text(option, value)
    if not isinstance(number, int) or number < least:
        raise ValueError(f"{option} must be a whole number, {least} or more, not {number!r}")
    return number


def _recycle_time(value: Any) -> Any:
    """Return `pool_recycle` in seconds, where -1 is SQLAlchemy's way to say never."""
    value = from_text("pool_recycle", value)
    return -1 if value in (None, -1) else seconds("pool_recycle", value, zero=True)
