"""Callers who wait: for a connection, or for the end of background work."""

from contextvars import copy_context
from math import inf

from .._engine import WaiterBase, now
from .._engine.states import WaiterState
from .._engine.waker import Waker
from .connection import Connection
from .health import Failure
from .lock import PoolLock
from .shard import Dial, Purpose, Shard, Transfer

PATIENCE = 0.1
"""Seconds that a waiter relies on another's dial, or on another loop, before it looks elsewhere."""

OWN_DIAL_PATIENCE = 0.25
"""The same for its own dial, after which it would rather have another shard's idle connection."""

CLOSE_WAIT = 1.0
"""Seconds that a caller waits for a close. One that takes longer goes on in the background."""


class Waiter(WaiterBase[Shard]):
    """One acquire that missed. It has no `__init__`, so that the native engine can make one."""

    # Written by its caller.
    since = deadline = inf
    queues = True  # else it waits for a dial or a close, but never for a return
    # Written under the pool's lock, once it is in the queue.
    takes_spare = True  # it may rely on a dial that it did not start
    keeps_pace = False  # it is to wake when the next paced dial is due
    source: Dial | Transfer | None = None  # what it relies on, while DIALLING
    patient_until = inf  # when it stops relying on that, or on a close
    failure: Failure | None = None  # of its own dial, while it awaits a return
    error: BaseException | None = None  # once REFUSED
    error_is_shared = False  # other callers get the same one
    timed_out_at_limit = False

    @property
    def has_own_dial(self) -> bool:
        return isinstance(self.source, Dial) and self.source.purpose is Purpose.CALLER

    def enqueue(self) -> None:
        self._become(WaiterState.QUEUED)
        if not self.queues:
            self.patient_until = now() + CLOSE_WAIT
            self.shard.lock.later(self.waker.wake)

    def rely_on(self, source: Dial | Transfer) -> None:
        """For a while. Meanwhile it takes any return that comes first."""
        self._become(WaiterState.DIALLING)
        self.source, source.waiter = source, self
        if isinstance(source, Transfer):
            self.shard.grow()
            self.shard.transfers += 1
        self._wait_for(OWN_DIAL_PATIENCE if self.has_own_dial else PATIENCE)

    def await_a_return(self, failure: Failure) -> None:
        """Its dial has failed. But a connection may be on its way, so give that a moment."""
        self._become(WaiterState.DIALLING)
        self.failure = failure
        self._wait_for(PATIENCE)

    def grant(self, connection: Connection, state: WaiterState = WaiterState.GRANTED) -> None:
        """Give it a connection that is already charged to its shard."""
        if isinstance(self.source, Dial) and self.has_own_dial:
            self.source.purpose = Purpose.SPARE
        self.lease._connection = connection
        self.shard.lock.later(self.waker.wake)
        self._become(state)

    def begin_check(self) -> None:
        self.set_state(WaiterState.CHECKING)

    def pass_check(self) -> None:
        self.set_state(WaiterState.GRANTED)

    def refuse(self, error: BaseException, *, shared: bool = False) -> None:
        self.error, self.error_is_shared = error, shared
        self.shard.lock.later(self.waker.wake)
        self._become(WaiterState.REFUSED)

    def leave(self) -> None:
        self._become(WaiterState.DONE)
        self.error = None  # or it, its traceback and the caller's frame make a cycle
        self.finish()

    def _wait_for(self, patience: float) -> None:
        self.patient_until = now() + min(patience, (self.deadline - now()) / 2)
        self.shard.lock.later(self.waker.wake)  # so that it sees how long it may sleep

    def _become(self, state: WaiterState) -> None:
        if (source := self.source) is not None:
            self.source = source.waiter = None
            if isinstance(source, Transfer):  # its room was held for this waiter alone
                self.shard.transfers -= 1
                self.shard.shrink()
        self.patient_until, self.failure = inf, None
        self.set_state(state)


class Completion:
    """Lets a caller wait for background work. Written under the pool's lock."""

    __slots__ = ("waker", "context", "pending", "error")

    def __init__(self, waker: Waker) -> None:
        self.waker = waker
        self.context = copy_context()  # its caller's, for a dial
        self.pending = 0
        self.error: BaseException | None = None

    def finish_one(self, lock: PoolLock, error: BaseException | None = None) -> None:
        self.error = error
        self.pending -= 1
        lock.later(self.waker.wake)
