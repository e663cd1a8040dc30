"""What the queue knows of a waiter, and how a thread sleeps."""

import threading
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from ..states import IN_QUEUE, WaiterState
from ..waker import Waker
from .clock import now
from .lease import LeaseBase
from .shard import ShardBase

S = TypeVar("S", bound=ShardBase[Any])


class ThreadWaker(SimpleQueue[None]):
    __slots__ = ()

    def wake(self) -> None:
        if self.empty():
            self.put(None)

    def wait(self, seconds: float) -> None:
        try:
            self.get(True, min(seconds, threading.TIMEOUT_MAX))
        except Empty:
            pass


class WaiterBase(Generic[S]):
    """While it is in the queue it is written under the pool's lock; otherwise by its caller."""

    __slots__ = ("shard", "lease", "waker", "context", "state", "turn", "queued_at", "waits")

    def __init__(self, lease: LeaseBase[Any, S], waker: Waker) -> None:
        self.shard: S = lease._shard
        # Made by the caller's thread, because CPython may put off finalizing an object that dies
        # on another thread than its maker's, and that would delay the report of a leak.
        self.lease = lease
        self.waker = waker
        self.context = copy_context()  # its caller's, for a dial
        self.state = WaiterState.NEW  # read by its caller without the lock, so written last
        self.turn = 0  # its place in the order of arrival, kept if a grant is rejected
        self.queued_at: float | None = None  # while its wait is being timed
        self.waits = 0  # the waits that have been timed

    def set_state(self, state: WaiterState) -> None:
        if state in IN_QUEUE or self.state in IN_QUEUE:
            self.shard.queue.move(self, state)
        else:
            self.state = state

    def start_clock(self) -> bool:
        """Time its wait, if it is QUEUED. Says whether this is the first."""
        if self.state != WaiterState.QUEUED or self.queued_at is not None:
            return False
        self.queued_at = now()
        self.waits += 1
        return self.waits == 1

    def try_join(self) -> bool:
        """As its caller: join the queue of a saturated pool, which needs no transition."""
        shard = self.shard
        return bool(
            shard.queue.saturated
            and self.state == WaiterState.NEW
            and not shard.ended
            and threading.get_ident() not in shard.locking
            and shard.lock.run(shard.queue.try_join, self)
        )

    def finish(self) -> None:
        """Let go of the lease. Another thread may still refer to us, and must not hide a leak."""
        del self.lease
