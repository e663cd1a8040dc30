"""The records of a `ShardPool`, which threads share."""

import time
from itertools import islice
from typing import Any

from sqlalchemy.pool import ConnectionPoolEntry

from shardpool import Lease, Manager, Pool, Reservoir, adapters
from shardpool.adapters import PerProcess

from .records import PoolRecord, Records, close_record

_LARGEST_RESERVOIR = 1024
"""Idle connections beyond it stay with their threads. Every place is built in advance."""


class ThreadRecords(Records, adapters.RetriesOutages, Manager[ConnectionPoolEntry]):
    """Is also the manager of its `pool`. `most_idle` is for the whole process."""

    pool: Pool[ConnectionPoolEntry]

    def _set_up(self, options: dict[str, Any]) -> None:
        # With `most_idle`, the records that no borrower has, in order of arrival. A record's
        # holder adds or removes it, in a single step that the dict's own lock guards.
        self.returned = PerProcess(dict[PoolRecord, None])
        # Each caller of `close_idle` adds its own list and removes it, in single steps.
        self._closers = PerProcess(dict[int, list[PoolRecord]])
        # With overflow, idle connections are shared through a reservoir of `pool_size`. Without
        # one, a thread would open an overflow connection beside another thread's idle one.
        most = self._most_idle
        reservoir = None if most is None else Reservoir(min(most, _LARGEST_RESERVOIR), lazy=True)
        self.pool = Pool(self, reservoir=reservoir, **options)
        self._acquire = self.pool.acquire

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    # Lending

    def _acquire_now(self) -> Lease[ConnectionPoolEntry]:
        return adapters.acquire(self.pool, 0)

    def _lent(self, record: PoolRecord) -> None:
        if self._most_idle is not None:
            self.returned().pop(record, None)

    def _end(self, lease: Lease[ConnectionPoolEntry], *, keep: bool) -> None:
        if keep:
            lease.release()
        else:
            lease.discard()

    def _has_room_for(self, record: PoolRecord) -> bool:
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
        handed: list[PoolRecord] = []
        try:
            closers[id(handed)] = handed
            adapters.drain(self.pool)
        finally:
            closers.pop(id(handed), None)
            self._close_all(handed)

    def _close_pool(self) -> None:
        self.pool.close(wait=0)

    def _close_all(self, records: list[PoolRecord]) -> None:
        """Empty a list that another thread may be emptying too."""
        while True:
            try:
                record = records.pop(0)
            except IndexError:
                return
            self.returned().pop(record, None)
            close_record(record, abandoned=self._abandoned)

    # The manager's hooks, beside those of `Records`

    def connect(self) -> PoolRecord:
        record = self.open()
        if self._most_idle is not None:
            self.returned()[record] = None  # Its caller may have gone.
        return record

    def cancel(self, record: Any) -> None:
        if (driver := record.driver) is not None:
            driver.cancel(record.dial)

    def disconnect(self, record: Any) -> None:
        closers = self._closers()
        if handed_to := list(closers.copy().values()):
            handed_to[0].append(record)
            if id(handed_to[0]) not in closers:  # Read after the append: the closer has just left.
                self._close_all(handed_to[0])
            return
        self.close(record)

    def _forget(self, record: PoolRecord) -> None:
        self.returned().pop(record, None)
