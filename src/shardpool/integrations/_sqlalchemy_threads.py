"""The records of a `ShardPool`, which threads share."""

import time
from itertools import islice
from typing import Any

from sqlalchemy.pool import ConnectionPoolEntry

from shardpool import Lease, Manager, Meta, Pool, Reservoir, adapters
from shardpool.adapters import PerProcess
from shardpool.integrations._sqlalchemy_check import check, has_server
from shardpool.integrations._sqlalchemy_record import Record
from shardpool.integrations._sqlalchemy_records import Records, close_record, retryable

_LARGEST_RESERVOIR = 1024
"""Idle connections beyond it stay with their threads. Every place is built in advance."""


class ThreadRecords(Records, Manager[ConnectionPoolEntry]):
    """Is also the manager of its `pool`. `most_idle` is for the whole process."""

    pool: Pool[ConnectionPoolEntry]

    def _set_up(self, options: dict[str, Any]) -> None:
        # With `most_idle`, the records that no borrower has, in order of arrival. A record's
        # holder adds or removes it, in a single step that the dict's own lock guards.
        self.returned = PerProcess(dict[Record, None])
        # Each caller of `close_idle` adds its own list and removes it, in single steps.
        self._closers = PerProcess(dict[int, list[Record]])
        self._outdated = adapters.OutdatedErrors()
        # With overflow, idle connections are shared through a reservoir of `pool_size`. Were they
        # kept by their threads, any other thread would open an overflow connection beside them.
        most = self._most_idle
        reservoir = None if most is None else Reservoir(min(most, _LARGEST_RESERVOIR))
        self.pool = Pool(self, reservoir=reservoir, **options)

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    # Lending

    def _acquire(self, queue: bool) -> Lease[ConnectionPoolEntry]:
        return self.pool.acquire() if queue else adapters.acquire(self.pool, 0)

    def lend(self, *, queue: bool) -> Record:
        record = super().lend(queue=queue)
        if self._most_idle is not None:
            self.returned().pop(record, None)
        return record

    def _end(self, lease: Lease[ConnectionPoolEntry], *, keep: bool) -> None:
        if keep:
            lease.release()
        else:
            lease.discard()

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

    def _close_pool(self) -> None:
        self.pool.close(wait=0)

    def _close_all(self, records: list[Record]) -> None:
        """Empty a list that another thread may be emptying too."""
        while True:
            try:
                record = records.pop(0)
            except IndexError:
                return
            self.returned().pop(record, None)
            close_record(record, abandoned=self._abandoned)

    # The manager's hooks

    def connect(self) -> Record:
        record = self.open()
        if has_server(self._owner):
            self._outdated.opened(record.dbapi_connection)
        if self._most_idle is not None:
            self.returned()[record] = None  # Its caller may have gone.
        return record

    def retryable(self, error: Exception) -> bool:
        return retryable(error)

    def outdated(self, record: Any, error: Exception) -> adapters.Outdated:
        return self._outdated(record.dbapi_connection, error)

    def socket_of(self, record: Any) -> int | None:
        return adapters.socket_of(record.dbapi_connection)

    def recycle(self, record: Any, meta: Meta) -> None:
        check(self._owner, record, meta, self._ping_after, adapters.check_connection)

    def disconnect(self, record: Any) -> None:
        closers = self._closers()
        if handed_to := list(closers.copy().values()):
            handed_to[0].append(record)
            if id(handed_to[0]) not in closers:  # Read after the append: the closer has just left.
                self._close_all(handed_to[0])
            return
        self.close(record)

    def _forget(self, record: Record) -> None:
        self.returned().pop(record, None)
