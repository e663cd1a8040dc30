"""A pool's one queue of waiters, for threads and tasks alike, and the pool's lock.

Waiters are served in order of arrival, except that one whose shard is full holds up nobody else. So
each shard lists its own waiters, and the queue lists those shards by their first. A search then
skips a full shard in one step, however many wait there.

The lock is here so that the engine can take it: at the cap, to join and to hand a connection on are
each one short step under it, with no decision to make.
"""

import threading
from bisect import bisect_left, insort
from operator import attrgetter
from typing import Any, Generic, TypeVar

from ..states import IN_QUEUE, WaiterState
from .clock import now

W = TypeVar("W", bound=Any)

_turn = attrgetter("turn")


class WaitQueue(Generic[W]):
    """Written under `lock`. `saturated`, `pending` and `queued` are also read without, as hints."""

    def __init__(self, max_waiters: int, wait_bounds: tuple[float, ...]) -> None:
        self.lock = threading.Lock()
        self.saturated = False  # the cap is reached, nothing is idle, and every return comes here
        self.pending = 0  # the waiters
        self.queued = 0  # those of them that are QUEUED
        self.joined = 0  # how many have come by `try_join`
        self.wait_seconds = 0.0
        self.wait_counts = [0] * len(wait_bounds)
        self._wait_bounds = wait_bounds
        self.max_waiters = max_waiters
        self._turns = 0
        self._firsts: list[W] = []  # of each shard that has waiters, in turn

    def first(self) -> W | None:
        """The oldest waiter whose shard has room."""
        for waiter in self._firsts:
            if waiter.shard.size < waiter.shard.max_size:
                return waiter
        return None

    def first_queued(self) -> W | None:
        """The same, among those that have no dial under way."""
        best: W | None = None
        for first in self._firsts if self.queued else ():
            if best is not None and best.turn < first.turn:
                break
            if first.shard.size < first.shard.max_size:
                for waiter in first.shard.waiters:
                    if waiter.state == WaiterState.QUEUED:
                        best = waiter if best is None else min(best, waiter, key=_turn)
                        break
        return best

    def first_in(self, shard: Any) -> W | None:
        return shard.waiters[0] if shard.waiters else None

    def all_in(self, shard: Any) -> list[W]:
        return shard.waiters.copy()  # type: ignore[no-any-return]

    def try_join(self, waiter: W) -> bool:
        """Queue a newcomer, if all that it can do is to wait for a return."""
        shard = waiter.shard
        if not self.saturated or self.queued >= self.max_waiters or shard.size >= shard.max_size:
            return False
        self.move(waiter, WaiterState.QUEUED)
        waiter.start_clock()
        self.joined += 1
        return True

    def take_turn(self, source: Any, movable: bool) -> W | None:
        """The waiter that a return to `source` is for, now charged for it; unless that is moot."""
        waiter, own = self.first(), self.first_in(source)
        if waiter is None or (own is not None and own.turn < waiter.turn):
            waiter = own
        if waiter is None or waiter.state != WaiterState.QUEUED:
            return None
        if waiter.shard is not source:
            if not movable or not waiter.shard.try_grow():
                return None
            source.shrink()
        return waiter

    def move(self, waiter: W, state: WaiterState) -> None:
        """Change a waiter's state, and with it whether it is in the queue."""
        old = waiter.state
        if waiter.queued_at is not None:
            seconds, waiter.queued_at = now() - waiter.queued_at, None
            self.wait_seconds += seconds
            self.wait_counts[bisect_left(self._wait_bounds, seconds)] += 1
        if change := (state in IN_QUEUE) - (old in IN_QUEUE):
            self._relist(waiter, joins=change > 0)
            self.pending += change
        self.queued += (state == WaiterState.QUEUED) - (old == WaiterState.QUEUED)
        waiter.state = state

    def _relist(self, waiter: W, *, joins: bool) -> None:
        shard, firsts = waiter.shard, self._firsts
        waiters = shard.waiters
        if waiters:
            del firsts[bisect_left(firsts, waiters[0].turn, key=_turn)]
        if joins:
            if not waiter.turn:
                waiter.turn = self._turns = self._turns + 1
            insort(waiters, waiter, key=_turn)
        else:
            del waiters[bisect_left(waiters, waiter.turn, key=_turn)]
        if waiters:
            insort(firsts, waiters[0], key=_turn)
        shard.waiting = len(waiters)
