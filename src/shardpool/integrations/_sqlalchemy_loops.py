"""The records of an `AsyncShardPool`, which event loops share.

`LoopRecords` runs in SQLAlchemy's greenlets, and awaits the pool from there. The pool's manager
goes the other way, and starts a greenlet for each hook.
"""

import asyncio
import threading
import weakref
from collections.abc import Coroutine
from contextlib import closing, suppress
from typing import Any, TypeVar, cast

from sqlalchemy import exc
from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.util.concurrency import await_only, greenlet_spawn

from shardpool import AsyncLease, AsyncManager, AsyncPool, Meta, adapters
from shardpool.adapters import PerProcess
from shardpool.integrations import _sqlalchemy_drivers as drivers
from shardpool.integrations._on_loops import close_soon, drop
from shardpool.integrations._sqlalchemy_check import check
from shardpool.integrations._sqlalchemy_record import Record
from shardpool.integrations._sqlalchemy_records import Records, close_record, retryable

T = TypeVar("T")

_CLOSE_TIMEOUT = 2.0
"""Seconds for a close, in which asyncpg waits for the server."""

_LOCK_POLL = 0.002


class LoopRecords(Records):
    """`most_idle` is for each loop. Were it shared, one loop could leave the others none."""

    pool: AsyncPool[ConnectionPoolEntry]

    def _set_up(self, options: dict[str, Any]) -> None:
        movable = getattr(self._owner._dialect, "driver", None) == "psycopg"
        self._first_dial = _AnyLoopLock()
        self._manager = (_MovingManager if movable else _Manager)(self)
        self.pool = AsyncPool(self._manager, **options)

    def _sleep(self, seconds: float) -> None:
        _wait(asyncio.sleep(seconds))

    def _acquire(self, queue: bool) -> AsyncLease[ConnectionPoolEntry]:
        return _wait(self.pool.acquire() if queue else adapters.acquire(self.pool, 0))

    def _has_room_for(self, record: Record) -> bool:
        return self._most_idle is None or self.pool.local_idle() < self._most_idle

    def _end(self, lease: AsyncLease[ConnectionPoolEntry], *, keep: bool) -> None:
        # The collector may have interrupted some other greenlet, which must not be made to wait.
        if not cast(Record, lease.conn).collected:
            with suppress(exc.MissingGreenlet):
                return _wait(lease.release() if keep else lease.discard())
        return drop(lease)

    def close_idle(self) -> None:
        with suppress(exc.MissingGreenlet):  # From `sync_engine`. `retire` closes them, unawaited.
            _wait(adapters.drain(self.pool))

    def _close_pool(self) -> None:
        close_soon(self.pool)

    def abandon(self) -> None:
        super().abandon()
        self._manager.abandoned = True

    def open(self) -> Record:
        dispatch = self._owner.dispatch
        for listeners in dispatch.first_connect, dispatch.connect:
            cast(Any, listeners.for_modify(dispatch))._exec_once_mutex = self._first_dial
        return super().open()

    def check(self, record: Record, meta: Meta) -> None:
        check(self._owner, record, meta, self._ping_after, drivers.check_connection)


class _AnyLoopLock:
    """Replaces the lock under which SQLAlchemy sets up a first connection: that serves one loop."""

    def __init__(self) -> None:
        self._lock = PerProcess(threading.Lock)

    def __enter__(self) -> None:
        while not self._lock().acquire(blocking=False):
            _wait(asyncio.sleep(_LOCK_POLL))

    def __exit__(self, *exc_info: object) -> None:
        self._lock().release()


class _Manager(AsyncManager[ConnectionPoolEntry]):
    """Loops keep it alive, so it holds its records weakly: a dropped engine can be collected."""

    def __init__(self, records: LoopRecords) -> None:
        self._records = weakref.ref(records)
        self._outdated = adapters.OutdatedErrors()
        self.abandoned = False  # set once, by `LoopRecords.abandon`

    async def connect(self) -> Record:
        if (records := self._records()) is None:
            raise exc.InvalidRequestError("this pool's engine has been disposed of, or dropped")
        record = await greenlet_spawn(records.open)
        self._outdated.opened(drivers.driver_of(record.dbapi_connection))
        return record

    async def recycle(self, record: Any, meta: Meta) -> None:
        if (records := self._records()) is not None:
            await greenlet_spawn(records.check, record, meta)

    async def disconnect(self, record: Any) -> None:
        async with asyncio.timeout(_CLOSE_TIMEOUT):
            with drivers.closing_fully(record.dbapi_connection):
                if (records := self._records()) is None:
                    await greenlet_spawn(close_record, record, abandoned=self.abandoned)
                else:
                    await greenlet_spawn(records.close, record)

    def retryable(self, error: Exception) -> bool:
        return retryable(error)

    def outdated(self, record: Any, error: Exception) -> adapters.Outdated:
        return self._outdated(drivers.driver_of(record.dbapi_connection), error)

    def socket_of(self, record: Any) -> int | None:
        return drivers.socket_of(record.dbapi_connection)


class _MovingManager(_Manager):
    """psycopg's connections use a loop only while a command runs."""

    def detach(self, record: ConnectionPoolEntry) -> ConnectionPoolEntry:
        return record

    async def attach(self, record: ConnectionPoolEntry) -> ConnectionPoolEntry:
        if record.dbapi_connection is not None:
            drivers.renew_locks(record.dbapi_connection)
        return record


def _wait(step: Coroutine[Any, Any, T]) -> T:
    with closing(step):  # Outside a greenlet, it is never begun.
        return await_only(step)
