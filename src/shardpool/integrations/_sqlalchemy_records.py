"""The records that a pool lends between one `dispose()` and the next.

A record outlives its connections, and so does the user's `record_info`: when the pool closes one,
the record becomes a spare, which the next dial fills. Nothing here takes a lock, because the
collector can return a connection at any point on any thread.
"""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import sqlalchemy.pool
from sqlalchemy.pool import ConnectionPoolEntry

from shardpool import AsyncPool, Pool, adapters
from shardpool.adapters import PerProcess
from shardpool.integrations._sqlalchemy_check import has_server
from shardpool.integrations._sqlalchemy_record import Record

_SPARE_WAIT = 0.25
"""Seconds that a dial waits for the record of a connection that is being closed."""

_SPARE_POLL = 0.002
"""How often it looks whether that close has ended and left no spare."""


class Records(ABC):
    """Lends records from `pool`, and opens and closes them for it.

    Args:
        options: Those of `pool`.
        most_idle: A record that comes back when so many are idle is dropped. None keeps all.
    """

    pool: Pool[ConnectionPoolEntry] | AsyncPool[ConnectionPoolEntry]

    def __init__(
        self,
        owner: sqlalchemy.pool.Pool,
        options: dict[str, Any],
        *,
        most_idle: int | None,
        ping_after: float,
    ) -> None:
        self._owner = owner
        self._most_idle = most_idle
        self._ping_after = ping_after
        self.spares = PerProcess(SimpleQueue[Record])
        self._retired = False  # set once, by `retire`
        self._abandoned = False  # set once, by `abandon`
        self._set_up(options)

    def lend(self, *, queue: bool) -> Record:
        try:
            lease = self._acquire(queue)
        finally:
            if self._retired:
                self.retire()
        record: Record = lease.conn
        record.lease, record.lender = lease, self
        return record

    def take_back(self, record: Record) -> None:
        """End a loan. A record that was lent before the latest `dispose()` is not kept."""
        lease, lender, record.lease, record.lender = record.lease, record.lender, None, None
        if lease is None or not record.mark[0]:
            return
        if not (record.reusable and lender is self and self._has_room_for(record)):
            record.reusable = False
            try:
                record.close()  # Here, as listeners and SQLite expect.
            finally:
                self._end(lease, keep=False)
        else:
            self._end(lease, keep=record.dbapi_connection is not None)

    def retire(self) -> None:
        """Close the pool once nobody waits in it. Until then its waiters share its cap."""
        self._retired = True
        if not self.pool.metrics().pending:
            self._close_pool()

    def abandon(self) -> None:
        """If the owner is dropped, let go of the connections without closing them."""
        self._abandoned = True

    def open(self) -> Record:
        """A dial: give a record, connected unless that is for its borrower to do."""
        spare = self._spare()
        record = spare or Record(self._owner)
        if has_server(self._owner):
            try:
                record.get_connection()
            except BaseException:
                record.reusable = spare is not None
                self.close(record)
                raise
        return record

    def close(self, record: Record) -> None:
        """Close the record's connection, and keep the record as a spare if it is reusable."""
        try:
            close_record(record, abandoned=self._abandoned)
        finally:
            record.ping_error = None
            if record.reusable and record.dbapi_connection is None:
                self.spares().put(record)
            else:
                self._forget(record)

    def _forget(self, record: Record) -> None:  # noqa: B027
        """Called for a record that is gone for good."""

    def _spare(self) -> Record | None:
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
        """Make `pool`."""

    @abstractmethod
    def _acquire(self, queue: bool) -> Any:
        """Give a lease of `pool`."""

    @abstractmethod
    def _has_room_for(self, record: Record) -> bool:
        """Whether `most_idle` lets a record that has come back stay."""

    @abstractmethod
    def _end(self, lease: Any, *, keep: bool) -> None:
        """Release the lease, or discard it."""

    @abstractmethod
    def _close_pool(self) -> None:
        """Close `pool`, without waiting."""

    @abstractmethod
    def _sleep(self, seconds: float) -> None: ...


def close_record(record: Record, *, abandoned: bool) -> None:
    conn = record.dbapi_connection
    try:
        record.close()
    except ReferenceError:  # The engine was dropped, and its listeners with it.
        if conn is not None and not abandoned:
            with suppress(Exception), adapters.closing_fully(conn):
                conn.close()


def retryable(error: Exception) -> bool:
    return adapters.retryable(getattr(error, "orig", None) or error)
