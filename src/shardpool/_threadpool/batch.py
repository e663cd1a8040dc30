"""A map, as one job that several workers run at once, in turns of about a millisecond.

Its items start strictly in order. While it is *listed*, either no worker is free or one is on its
way to look at it, so its reader adds items with no lock. They may start once they are *released*,
which puts the map behind every job that was queued before they were read.
"""

from collections import deque
from contextvars import Context
from typing import Any

from .._engine import now
from .._runtime.cancellation import Cancellation
from .._runtime.locked import locked
from .engine import BatchBase
from .future import JobFuture, Owner, Wait
from .scope import Family, Job, Scope
from .threads import PoolThread, calling_job

_SHARED_TURN = 512  # the most items in a turn while others run them too
_QUICK = 5e-7  # seconds for an item. Workers who share quicker ones only slow each other
_SHORTEST_SAMPLE = 1e-4
# A map keeps its place in line until it has run this long, and if only so many rounds are left.
_HEAD_START, _FEW_ROUNDS = 0.05, 8


class Batch(BatchBase):
    def __init__(
        self, job: "Map", fn: Any, capacity: int, star: bool, ordered: bool, context: Context | None
    ) -> None:
        super().__init__(fn, capacity, star, ordered, context)
        self.settle, self.wake = job.settle, job.wait.ring


class Map(Scope):
    """It is also the scope of its items. The scheduler's lock guards every write."""

    worker = None
    awaiter: Any = None
    family: Family | None
    is_coroutine = False

    def __init__(
        self, owner: Owner, fn: object, parent: Cancellation | None, group: Scope | None
    ) -> None:
        self._owner, self.function, self._group = owner, fn, group
        job = calling_job(owner)
        self.family, self.depth = (job.family, job.depth + 1) if job else (None, 0)
        self.since = now()
        self.wait = Wait()  # that of whoever takes the results
        self.watchers: list[Any] = []  # rung when it has ended
        self.is_read = False  # set by the reader, once no item is to come
        self._batches: deque[Batch] = deque()  # from the first with an item to start
        self._runners = self._released = 0
        self._began: float | None = None
        self._sample = (0.0, 0, False)  # when, how many had started, and whether it was crowded
        super().__init__(parent)
        self.ended = True  # whenever no item is running or ready

    # As a scope. What belongs to a group's map belongs to the group too.

    @property
    def scope(self) -> Any:
        return self

    def check_open(self) -> None:
        if self._group is not None:
            self._group.check_open()

    def add(self, job: Job) -> None:
        if job is not self:
            super().add(job)
        if self._group is not None:
            self._group.add(job)

    def fail(self, error: BaseException) -> None:
        if self._group is not None:
            self._group.fail(error)

    def stop(self) -> None:
        self.withdraw()
        super().stop()

    # Under the lock.

    def count_unreleased(self) -> int:
        return self._batches[-1].size - self._batches[-1].released if self._batches else 0

    def _count_unstarted(self) -> int:
        return self.count_unreleased() + sum(batch.ready for batch in self._batches)

    @property
    def unstarted(self) -> bool:
        return self in self._owner.maps

    def append(self, batch: Batch) -> None:
        """List it, with the items that have been read into `batch`."""
        self.ended, self._owner.maps[self] = False, None
        if not self._batches or self._batches[-1] is not batch:
            if self._batches:
                self.release()
            self._batches.append(batch)
        batch.listed = 1
        self.release()

    def release(self) -> None:
        if self._batches and (count := self._batches[-1].release()):
            self._released += count
            self._owner.submitted += count
            self.since = now()
            if self in self._owner.maps:
                self._owner.maps.move_to_end(self)

    def advance(self) -> bool:
        """Move on to the next item that can start. If there is none, it is no longer listed."""
        batches = self._batches
        while len(batches) > 1 and not batches[0].ready:
            batches.popleft()
        while batches and not batches[0].ready and self in self._owner.maps:
            self.release()
            if not batches[0].ready:
                self._unlist(batches[-1])
        if batches and batches[0].ready:
            return True
        self._owner.maps.pop(self, None)
        if not self._runners:
            self._end()
        return False

    def _unlist(self, last: Batch) -> None:
        last.listed = 0  # before the size is read, as the reader does the opposite
        if last.size > last.released:
            last.listed = 1
        else:
            self._owner.maps.pop(self, None)
            if self.family is not None:
                self.family.discard(self)

    def _end(self) -> None:
        self._batches = deque()  # not cleared: a signal handler may have interrupted `advance`
        self.ended = True
        if self.is_read and not self.jobs:
            self.detach()
        for watcher in self.watchers.copy():
            watcher.ring()

    def is_big(self, workers: int) -> bool:
        """Whether later jobs should have turns before it is done."""
        has_run = self._began is not None and now() - self._began > _HEAD_START
        return has_run and self._count_unstarted() > _FEW_ROUNDS * workers

    def is_crowded(self) -> bool:
        """Whether one more worker would slow it down."""
        then, before, crowded = self._sample
        if (elapsed := (moment := now()) - then) > _SHORTEST_SAMPLE:
            started = self._released - sum(batch.ready for batch in self._batches)
            crowded = elapsed * self._runners < (started - before) * _QUICK
            self._sample = (moment, started, crowded)
        return crowded and self._runners > 0

    def begin_turn(self) -> None:
        """The caller has advanced it, and will have it run."""
        self._runners += 1
        self._began = self._began or now()
        # Nobody else need be woken for a last item, if it is in the batch that the caller will run.
        if len(self._batches) == 1 and self._count_unstarted() == 1:
            self._unlist(self._batches[-1])

    # On a thread of the pool.

    def run(self, thread: PoolThread) -> None:
        batch, began = self._batches[0], now()
        try:
            thread.function = self.function
            if not self.cancelled:
                batch.run(thread, _SHARED_TURN if self._runners > 1 else batch.capacity)
        finally:
            thread.jobs_until = 2 * now() - began
            with self._owner.lock:
                self._runners -= 1
                self.advance()
        if self.cancelled:
            self.withdraw()

    def settle(self, thread: PoolThread, outcome: Any, raised: bool) -> JobFuture:
        future = JobFuture(self._owner)
        future.scope, future.family, future.depth = self, self.family, self.depth
        if not raised:
            with self._owner.lock:
                self.add(future)
        thread.settle(future, outcome, raised)
        return future

    # On any thread.

    @locked
    def withdraw(self, error: BaseException | None = None) -> None:
        """Cancel the items that have not started, or fail them with `error`."""
        while self.advance():
            outcome = JobFuture(self._owner)
            outcome.cancel() if error is None else outcome.set_exception(error)
            for batch in self._batches.copy():
                self._owner.dropped(self, batch.drop(outcome), error is not None)

    def disown(self) -> None:
        """In a child that one of its items has forked."""
        for batch in self._batches:
            batch.wake = lambda: None
        self.withdraw()

    @property
    def _lock(self) -> Any:
        return self._owner.lock
