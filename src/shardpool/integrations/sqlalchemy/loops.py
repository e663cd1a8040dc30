"""The records of an `AsyncShardPool`, which event loops share.

`LoopRecords` runs in SQLAlchemy's greenlets, and awaits the pool from there. The pool's manager
goes the other way, and starts a greenlet for each hook.
"""

import asyncio
import sys
import threading
import weakref
from collections.abc import Coroutine
from contextlib import closing, nullcontext, suppress
from functools import cache
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

from sqlalchemy import exc
from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.util.concurrency import await_only, greenlet_spawn

from shardpool import AsyncLease, AsyncManager, AsyncPool, FastPath, Meta, adapters
from shardpool.adapters import LoopLoans, PerProcess, close_soon, drop

from .proxy import FairyProxy
from .records import PoolRecord, Records, close_record

T = TypeVar("T")

_CLOSE_TIMEOUT = 2.0
"""Seconds for a close, in which asyncpg waits for the server."""

_POLL = 0.002
"""How often a loop looks whether another has set up the engine's first connection."""

_MOST_CANCELLATIONS = 100
"""Each wait on a task's way out takes one more."""


class LoopRecords(Records):
    """`most_idle` is for each loop. Were it shared, one loop could leave the others none."""

    pool: AsyncPool[ConnectionPoolEntry]

    def _set_up(self, options: dict[str, Any]) -> None:
        self._movable = getattr(self._owner._dialect, "driver", None) == "psycopg"
        if self._owner._lazy_begin:
            _hold_raw_connections()
        self._first_dial = _AnyLoopLock()
        self._loans = LoopLoans(self._reclaim)
        self._manager = (_MovingManager if self._movable else _RecordManager)(self)
        self.pool = AsyncPool(self._manager, **options)
        self._acquire = lambda pool=self.pool: _wait(pool.acquire())  # type: ignore[misc]

    @staticmethod
    def _sleep(seconds: float) -> None:
        _wait(asyncio.sleep(seconds))

    def _lent(self, record: PoolRecord) -> None:
        self._loans()[record] = _Borrower(self._loans.running_loop())

    def take_back(self, record: PoolRecord) -> None:
        lender = cast(LoopRecords | None, record.lender)
        if lender is not None and (loan := lender._loans().pop(record, None)) is not None:
            loan.end()
            super().take_back(record)

    def _reclaim(self, loop: asyncio.AbstractEventLoop) -> None:
        """Free the places that a closed loop has left in use, and end their sessions.

        A psycopg connection whose task has finished is spared, as it works on the next loop.
        """
        self._first_dial.unwind_holder(loop)
        for record, _ in self._loans.take(loop, lambda loan: self._movable and loan.finished):
            lease, record.lease, record.lender = record.lease, None, None
            record.reusable = False  # Its borrower still has it.
            drop(lease, shut_down=self.socket_of(record))

    def _acquire_now(self) -> AsyncLease[ConnectionPoolEntry]:
        return _wait(adapters.acquire(self.pool, 0))

    def _has_room_for(self, record: PoolRecord) -> bool:
        return self._most_idle is None or self.pool.local_idle() < self._most_idle

    def _end(self, lease: AsyncLease[ConnectionPoolEntry], *, keep: bool) -> None:
        # The collector may have interrupted some other greenlet, which must not be made to wait.
        if not cast(PoolRecord, lease.conn).collected:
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

    def open(self) -> PoolRecord:
        _spare_ending_threads()
        self._loans.running_loop()
        dispatch = self._owner.dispatch
        for listeners in dispatch.first_connect, dispatch.connect:
            cast(Any, listeners.for_modify(dispatch))._exec_once_mutex = self._first_dial
        return super().open()


class _AnyLoopLock:
    """Replaces the lock under which SQLAlchemy sets up a first connection: that serves one loop."""

    def __init__(self) -> None:
        self._lock = PerProcess(threading.Lock)
        self._holder: asyncio.Task[Any] | None = None  # written under `_lock`

    def __enter__(self) -> None:
        while not self._lock().acquire(blocking=False):
            _wait(asyncio.sleep(_POLL))
        self._holder = asyncio.current_task()

    def __exit__(self, *exc_info: object) -> None:
        self._holder = None
        self._lock().release()

    def unwind_holder(self, loop: asyncio.AbstractEventLoop) -> None:
        """Cancel a holder whose loop has closed. Only then will SQLAlchemy repeat the set-up."""
        holder = self._holder
        if holder is None or holder.get_loop() is not loop or not self._lock().locked():
            return
        coroutine: Any = holder.get_coro()
        for _ in range(_MOST_CANCELLATIONS):
            try:
                coroutine.throw(asyncio.CancelledError())
            except (asyncio.CancelledError, Exception):
                return


class _Borrower:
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


class _RecordManager(adapters.RetriesOutages, AsyncManager[ConnectionPoolEntry]):
    """Loops keep it alive, so it holds its records weakly: a dropped engine can be collected."""

    def __init__(self, records: LoopRecords) -> None:
        self._records = weakref.ref(records)
        self.abandoned = False  # set once, by `LoopRecords.abandon`

    async def connect(self) -> PoolRecord:
        if (records := self._records()) is None:
            raise exc.InvalidRequestError("this pool's engine has been disposed of, or dropped")
        return await greenlet_spawn(records.open)

    async def recycle(self, record: Any, meta: Meta) -> None:
        if (records := self._records()) is not None:
            await greenlet_spawn(records.recycle, record, meta)

    async def disconnect(self, record: Any) -> None:
        async with asyncio.timeout(_CLOSE_TIMEOUT):
            is_open = record.driver is not None and record.dbapi_connection is not None
            with record.driver.closing() if is_open else nullcontext():
                if (records := self._records()) is None:
                    await greenlet_spawn(close_record, record, abandoned=self.abandoned)
                else:
                    await greenlet_spawn(records.close, record)

    def outdated(self, record: Any, error: Exception) -> adapters.Outdated:
        records = self._records()
        return records.outdated(record, error) if records else None

    def socket_of(self, record: Any) -> int | None:
        return Records.socket_of(record)

    async def cancel(self, record: Any) -> None:
        if (driver := record.driver) is not None and (step := driver.cancel(record.dial)):
            await step


class _MovingManager(_RecordManager):
    """psycopg's connections use a loop only while a command runs."""

    def detach(self, record: ConnectionPoolEntry) -> ConnectionPoolEntry:
        return record

    async def attach(self, record: Any) -> Any:
        """A lock belongs to any loop where it was contended."""
        if (conn := record.dbapi_connection) is not None:
            conn._connection.lock = asyncio.Lock()
            if hasattr(conn, "_execute_mutex"):
                conn._execute_mutex = asyncio.Lock()
        return record

    def fast_path(self, record: Any) -> FastPath | None:
        """Other drivers close their socket when the server does, and its number is then reused."""
        records = self._records()
        return records.fast_path(record) if records else None


@cache
def _hold_raw_connections() -> None:
    """The caller of `get_raw_connection` goes on outside a greenlet, where no checkout can wait."""
    kind: Any = resolve_name("sqlalchemy.ext.asyncio:AsyncConnection")  # It imports greenlet.

    async def get_raw_connection(self: Any, get: Any = kind.get_raw_connection) -> Any:
        if isinstance(proxy := await get(self), FairyProxy) and proxy._pool._lazy_begin:
            await greenlet_spawn(proxy._expose)
        return proxy

    kind.get_raw_connection = get_raw_connection


def _spare_ending_threads() -> None:
    """Without the GIL, greenlet's search for leaks can crash the process as a thread ends."""
    if (native := sys.modules.get("greenlet._greenlet")) and not _has_gil():
        native.enable_optional_cleanup(False)


def _has_gil() -> bool:
    return sys.version_info < (3, 13) or sys._is_gil_enabled()


def _wait(step: Coroutine[Any, Any, T]) -> T:
    with closing(step):  # Outside a greenlet, it is never begun.
        return await_only(step)
