"""Callers who wait, and what they wait for. Guarded by the pool's lock, unless a field says not."""

from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import Any

from .._engine import WaiterBase, Waker, now
from .._engine.states import WaiterState
from .connection import Connection
from .lock import PoolLock
from .shard import Shard
from .share import Place

PATIENCE = 0.1
"""Seconds that a waiter relies on another's dial, or on another loop, before it looks elsewhere."""

OWN_DIAL_PATIENCE = 0.25
"""The same for its own dial, after which it would rather have another shard's idle connection."""

CLOSE_WAIT = 1.0
"""Seconds that a caller waits for a close. One that takes longer goes on in the background."""


class Purpose(Enum):
    CALLER = auto()  # a waiter started it, and gets its error
    SPARE = auto()  # nobody waits for it, so the shard's next waiter may
    WARM = auto()  # for a call of `warm`
    REFILL = auto()  # for `min_idle`
    CANCELLED = auto()  # it hangs, and its place is needed


@dataclass(eq=False, slots=True)
class Dial:
    """A connection that is being opened."""

    shard: Shard
    purpose: Purpose
    generation: int
    place: Place | None  # if there is a budget
    context: Context | None = None  # its caller's
    started: float = field(default_factory=now)  # its job moves it on, once it has its place
    waiter: "Waiter | None" = None  # the one that relies on it
    job: Callable[[], Any] = field(init=False)  # a weak reference to its flow
    error: BaseException | None = None  # for `warm`, which reads this and the next with no lock
    ended: bool = False

    @property
    def awaits_budget(self) -> bool:
        return self.place is not None and not self.place.granted


@dataclass(eq=False, slots=True)
class Transfer:
    """Another loop is detaching a connection, or closing it for its place, for a waiter."""

    waiter: "Waiter | None" = None  # until it leaves, or loses patience


class Waiter(WaiterBase[Shard]):
    """One acquire that missed. It has no `__init__`, so that the native engine can make one."""

    # Written by its caller.
    since = deadline = inf
    queues = True  # else it waits for a dial or a close, but never for a return
    # Written under the pool's lock, once it is in the queue.
    takes_spare = True  # it may rely on a dial that it did not start
    keeps_pace = False  # it is to wake when the next paced dial is due
    source: Dial | Transfer | None = None  # what it relies on, while EXPECTING
    patient_until = inf  # when it stops relying on that, or on a close
    error: BaseException | None = None  # once REFUSED
    error_is_shared = False  # other callers get the same one
    timed_out_at_limit = False

    @property
    def own_dial(self) -> Dial | None:
        dial = self.source
        return dial if isinstance(dial, Dial) and dial.purpose is Purpose.CALLER else None

    def enqueue(self) -> None:
        self._become(WaiterState.QUEUED)
        if not self.queues:
            self.wait_for(CLOSE_WAIT)

    def rely_on(self, source: Dial | Transfer) -> None:
        """For a while. Meanwhile it takes any return that comes first."""
        self._become(WaiterState.EXPECTING)
        self.source, source.waiter = source, self
        if isinstance(source, Transfer):
            self.shard.grow()
            self.shard.reserved += 1
        patience = OWN_DIAL_PATIENCE if self.own_dial else PATIENCE
        self.wait_for(min(patience, (self.deadline - now()) / 2))

    def wait_for(self, patience: float) -> None:
        self.patient_until = now() + patience
        self.shard.lock.later(self.waker.wake)  # so that it sees how long it may sleep

    def grant(self, connection: Connection, state: WaiterState = WaiterState.GRANTED) -> None:
        """Give it a connection that is already charged to its shard."""
        if (dial := self.own_dial) is not None:
            dial.purpose = Purpose.SPARE
        self.lease._connection = connection
        self.shard.lock.later(self.waker.wake)
        self._become(state)

    def refuse(self, error: BaseException, *, shared: bool = False) -> None:
        self.error, self.error_is_shared = error, shared
        self.shard.lock.later(self.waker.wake)
        self._become(WaiterState.REFUSED)

    def leave(self) -> None:
        self._become(WaiterState.DONE)
        self.error = None  # or it, its traceback and the caller's frame make a cycle
        self.finish()

    def _become(self, state: WaiterState) -> None:
        if (source := self.source) is not None:
            self.source = source.waiter = None
            if isinstance(source, Transfer):  # its room was held for this waiter alone
                self.shard.reserved -= 1
                self.shard.shrink()
        self.patient_until = inf
        self.set_state(state)


@dataclass(eq=False, slots=True)
class Completion:
    """Lets a caller wait for work in the background."""

    waker: Waker
    pending: int = 0
    error: BaseException | None = None

    def finish_one(self, lock: PoolLock) -> None:
        self.pending -= 1
        lock.later(self.waker.wake)
