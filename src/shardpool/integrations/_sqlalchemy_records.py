"""The records that a `ShardPool` lends between one `dispose()` and the next.

A record outlives its connections, and so does the user's `record_info`: when the pool closes one,
the record becomes a spare, which the next dial fills. Nothing here takes a lock, because the
collector can return a connection at any point on any thread.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, cast

import sqlalchemy.pool
from sqlalchemy.pool import ConnectionPoolEntry

from shardpool import Manager, Meta, Pool, adapters
from shardpool.adapters import PerProcess
from shardpool.integrations._sqlalchemy_check import check, has_server
from shardpool.integrations._sqlalchemy_record import Record

_SPARE_WAIT = 0.25
"""Seconds that a dial waits for the record of a connection that is being closed."""

_SPARE_POLL = 0.002
"""How often it looks whether that close has ended and left no spare."""


class Records(Manager[ConnectionPoolEntry]):
    """Lends records from `pool`, and is that pool's manager.

    Args:
        most_idle: A record that comes back when so many are idle is dropped. None keeps all.
    """

    def __init__(
        self,
        owner: sqlalchemy.pool.Pool,
        make_pool: Callable[["Records"], Pool[ConnectionPoolEntry]],
        *,
        most_idle: int | None,
        ping_after: float,
    ) -> None:
        self._owner = owner
        self._most_idle = most_idle
        self._ping_after = ping_after
        # With `most_idle`, the records that no borrower has, in order of arrival. A record's
        # holder adds or removes it, in a single step that the dict's own lock guards.
        self.returned = PerProcess(dict[Record, None])
        self.spares = PerProcess(SimpleQueue[Record])
        # Each caller of `close_idle` adds its own list and removes it, in single steps.
        self._closers = PerProcess(dict[int, list[Record]])
        self._outdated = adapters.OutdatedErrors()
        self._retired = False  # set once, by `retire`
        self._abandoned = False  # set once, by `abandon`
        self.pool = make_pool(self)

    # Lending

    def lend(self, *, queue: bool) -> Record:
        try:
            lease = self.pool.acquire() if queue else adapters.acquire(self.pool, 0)
        finally:
            if self._retired:
                self.retire()
        record = cast(Record, lease.conn)
        record.lease, record.lender = lease, self
        if self._most_idle is not None:
            self.returned().pop(record, None)
        return record

    def take_back(self, record: Record) -> None:
        """End a loan. A record that was lent before the latest `dispose()` is not kept."""
        lease, lender, record.lease, record.lender = record.lease, record.lender, None, None
        if lease is None or record.inherited:
            return
        if not (record.reusable and lender is self and self._has_room_for(record)):
            record.reusable = False
            try:
                record.close()  # Here, as listeners and SQLite expect.
            finally:
                lease.discard()
        elif record.dbapi_connection is None:
            lease.discard()
        else:
            lease.release()

    def _has_room_for(self, record: Record) -> bool:
        """Count the record as returned. Of several that race for the last place, the first wins."""
        if (most := self._most_idle) is None:
            return True
        returned = self.returned()
        returned[record] = None
        if len(returned) <= most or record in islice(returned.copy(), most):
            return True
        del returned[record]
        return False

    # Ending

    def close_idle(self) -> None:
        """Close the idle connections on this thread, and let no other be lent again."""
        closers = self._closers()
        handed: list[Record] = []
        try:
            closers[id(handed)] = handed
            adapters.drain(self.pool)
        finally:
            closers.pop(id(handed), None)
            self._close_all(handed)

    def retire(self) -> None:
        """Close the pool once nobody waits in it. Until then its waiters share its cap."""
        self._retired = True
        if not self.pool.metrics().pending:
            self.pool.close(wait=0)

    def abandon(self) -> None:
        """If the owner is dropped, let go of the connections without closing them."""
        self._abandoned = True

    def _close_all(self, records: list[Record]) -> None:
        """Empty a list that another thread may be emptying too."""
        while True:
            try:
                record = records.pop(0)
            except IndexError:
                return
            self.returned().pop(record, None)
            self._close(record)

    def _close(self, record: Record) -> None:
        conn = record.dbapi_connection
        try:
            record.close()
        except ReferenceError:  # The engine was dropped, and its listeners with it.
            if conn is not None and not self._abandoned:
                with suppress(Exception), adapters.closing_fully(conn):
                    conn.close()

    # The manager's hooks

    def connect(self) -> Record:
        spare = self._spare()
        record = spare or Record(self._owner)
        if has_server(self._owner):  # Otherwise the borrower connects it.
            try:
                record.get_connection()
            except BaseException:
                record.reusable = spare is not None
                self.disconnect(record)
                raise
            self._outdated.opened(record.dbapi_connection)
        if self._most_idle is not None:
            self.returned()[record] = None  # Its caller may have gone.
        return record

    def retryable(self, error: Exception) -> bool:
        return adapters.retryable(getattr(error, "orig", None) or error)

    def outdated(self, record: Any, error: Exception) -> adapters.Outdated:
        return self._outdated(record.dbapi_connection, error)

    def socket_of(self, record: Any) -> int | None:
        return adapters.socket_of(record.dbapi_connection)

    def _spare(self) -> Record | None:
        """The pool closes a connection on one thread while it dials the next on another."""
        spares, deadline = self.spares(), time.monotonic() + _SPARE_WAIT
        while True:
            coming = spares.empty() and time.monotonic() < deadline and self._is_closing()
            try:
                return spares.get(coming, _SPARE_POLL)
            except Empty:
                if not coming:
                    return None

    def _is_closing(self) -> bool:
        now = self.pool.metrics()
        return now.created > now.closed + now.live + now.parked + now.taken

    def recycle(self, record: Any, meta: Meta) -> None:
        check(self._owner, record, meta, self._ping_after)

    def disconnect(self, record: Any) -> None:
        closers = self._closers()
        if handed_to := list(closers.copy().values()):
            handed_to[0].append(record)
            if id(handed_to[0]) not in closers:  # Read after the append: the closer has just left.
                self._close_all(handed_to[0])
            return
        try:
            self._close(record)
        finally:
            record.ping_error = None
            if record.reusable and record.dbapi_connection is None:
                self.spares().put(record)
            else:
                self.returned().pop(record, None)
