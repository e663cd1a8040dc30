"""The records of an `AsyncShardPool`, which event loops share.

`LoopRecords` runs in SQLAlchemy's greenlets, and awaits the pool from there. The pool's manager
goes the other way, and starts a greenlet for each hook.
"""

import asyncio
import socket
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
from shardpool.integrations._loop_watch import LoopWatch
from shardpool.integrations._on_loops import close_soon, drop, shutdown_of
from shardpool.integrations._sqlalchemy_check import check
from shardpool.integrations._sqlalchemy_loop_lock import AnyLoopLock
from shardpool.integrations._sqlalchemy_record import Record
from shardpool.integrations._sqlalchemy_records import Records, close_record, retryable

T = TypeVar("T")

_CLOSE_TIMEOUT = 2.0
"""Seconds for a close, in which asyncpg waits for the server."""


class LoopRecords(Records):
    """`most_idle` is for each loop. Were it shared, one loop could leave the others none."""

    pool: AsyncPool[ConnectionPoolEntry]

    def _set_up(self, options: dict[str, Any]) -> None:
        self._movable = getattr(self._owner._dialect, "driver", None) == "psycopg"
        self._first_dial = AnyLoopLock(self._sleep)
        # A borrower adds its entry, and whoever pops that ends the lease. The dict's own lock
        # guards those single steps.
        self._loans = PerProcess(dict[Record, _Loan])
        self._loops = LoopWatch(self._reclaim)
        self._manager = (_MovingManager if self._movable else _Manager)(self)
        self.pool = AsyncPool(self._manager, **options)

    @staticmethod
    def _sleep(seconds: float) -> None:
        _wait(asyncio.sleep(seconds))

    def lend(self, *, queue: bool) -> Record:
        record = super().lend(queue=queue)
        self._loans()[record] = _Loan(self._loops.running_loop())
        return record

    def take_back(self, record: Record) -> None:
        lender = cast(LoopRecords | None, record.lender)
        if lender is not None and (loan := lender._loans().pop(record, None)) is not None:
            loan.end()
            super().take_back(record)

    def _reclaim(self, loop: asyncio.AbstractEventLoop) -> None:
        """Free the places that a closed loop has left in use, and end their sessions.

        A psycopg connection whose task has finished is spared, as it works on the next loop.
        """
        loans = self._loans()
        for record, loan in loans.copy().items():
            stranded = loan.loop is loop and not (self._movable and loan.finished)
            if stranded and loans.pop(record, None) is not None:
                lease, record.lease, record.lender = record.lease, None, None
                record.reusable = False  # Its borrower still has it.
                with shutdown_of(drivers.socket_of(record.dbapi_connection)) as shutdown:
                    shutdown(socket.SHUT_RDWR)
                drop(cast(AsyncLease[ConnectionPoolEntry], lease))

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


class _Loan:
    """Who checked a record out. The task is held weakly, or its connection is never collected."""

    __slots__ = ("loop", "finished", "_task")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.finished = False  # whether the task has ended uncancelled; written on `loop`
        task = asyncio.current_task()
        self._task = task and weakref.ref(task)
        if task is not None:
            task.add_done_callback(self._note_end)

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        self.finished = not (task.cancelled() or task.cancelling())

    def end(self) -> None:
        """A task is safe to touch only from its loop. Elsewhere, the callback stays."""
        if self._task and self.loop is asyncio._get_running_loop() and (task := self._task()):
            task.remove_done_callback(self._note_end)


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
