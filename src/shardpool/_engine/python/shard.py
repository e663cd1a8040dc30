"""The part of a shard that its owner uses without the pool's lock."""

from asyncio import AbstractEventLoop, _get_running_loop
from collections.abc import Callable, Container, Generator
from contextvars import ContextVar
from threading import get_ident, main_thread
from typing import Any, Generic, Protocol, TypeVar

from ..states import WaiterState
from .cache import Cache
from .connection import ConnectionBase, SharedFlags
from .ring import Ring
from .wait_queue import WaitQueue

R = TypeVar("R", bound=ConnectionBase)

Trouble = BaseException | tuple[Generator[Any, Any, Any], object] | None
"""Why a hook is not simply done: what it raised; or its steps, and the first that it awaits."""


class _Mark(Protocol):
    def __getitem__(self, index: int, /) -> int: ...


class _Lock(Protocol):
    def run(self, step: Callable[..., Any], /, *args: Any) -> Any: ...

    def later(self, effect: Callable[[], object]) -> None: ...


class ShardBase(Generic[R]):
    """A cache of recent returns in front of the idle stack, and copies of the hot settings.

    Only the owner pushes to the cache and pops its newest. Any holder of the pool's lock may
    `drain` it into `idle`, which is how a sleeping thread's connections reach others.
    """

    __slots__ = (
        "id", "loop", "flags", "ring", "queue", "moves_freely", "parks", "direct", "max_size",
        "min_idle", "timeout", "lease_type", "meta_type", "recycle", "renew", "commit", "reset",
        "locking", "mark", "owner", "ended", "has_owner_jobs", "idle", "waiters", "waiting",
        "acquires", "unparked", "_cache", "_places", "_claims", "task_of", "job_variable",
        "runs_jobs",
    )  # fmt: skip

    # Set by a subclass. It takes the queue's lock safely, which Python code cannot do by itself.
    lock: _Lock

    def __init__(
        self,
        *,
        id: int,
        owner: int,
        loop: AbstractEventLoop | None,
        flags: SharedFlags,
        ring: Ring | None,
        queue: WaitQueue[Any],
        moves_freely: bool,
        direct: bool,
        announces: bool,  # whether to call `waited`; in this engine all waits are the slow path's
        coarse: bool,  # whether hits may read a coarser clock; this engine has none
        max_size: int,
        min_idle: int,
        timeout: float | None,
        lease_type: type[Any],
        meta_type: type[Any],
        waiter_type: type[Any],
        recycle: Callable[..., object] | None,
        renew: Callable[..., object] | None,
        commit: Callable[..., object] | None,
        reset: Callable[..., object] | None,
        locking: Container[int],
        mark: _Mark,
        task_of: Callable[[AbstractEventLoop], object],
        job_variable: ContextVar[Any],
    ) -> None:
        self.id = id
        self.loop = loop  # of an `AsyncPool`: its owner is whichever thread runs that
        self.flags = flags
        self.ring = ring
        self.queue = queue
        self.moves_freely = moves_freely  # its connections change shards with no hook
        # Whether the hit path may use the ring. A signal could cut this engine's ring operations
        # short, so the main thread leaves them to the slow path, which is shielded.
        self.parks = moves_freely and owner != main_thread().ident
        self.direct = direct  # whether `checkout` may serve hits
        self.max_size = max_size  # this and the next are rewritten under the pool's lock
        self.min_idle = min_idle
        self.timeout = timeout
        self.lease_type = lease_type
        self.meta_type = meta_type
        self.recycle = recycle
        self.renew = renew
        self.commit = commit
        self.reset = reset
        self.locking = locking  # the threads that are inside a pool's lock
        self.mark = mark  # of the process that made it
        self.task_of = task_of  # gives the task that a loop is running
        self.job_variable = job_variable  # set in the context of a thread pool's coroutine

        self.owner = owner  # a thread id; zeroed by that thread as it ends, and set by an adopter
        self.runs_jobs = False  # the owner is a thread pool's thread; written by the owner
        self.ended = False  # its thread or loop is over; written under the pool's lock
        self.has_owner_jobs = False  # work awaits the owner; set by anyone, cleared by the owner
        self.idle: list[R] = []  # older than the cache, oldest first; under the pool's lock
        self.waiters: list[Any] = []  # in turn; under the pool's lock
        self.waiting = 0  # their number, which the owner reads without it
        self.acquires = 0  # written by the owner
        self.unparked = 0  # written by the owner
        self._cache: Cache[R] = Cache()
        self._places: list[None] = []  # an atomic counter, as its length
        self._claims: list[None] = []  # the same, and attempts to grow that may yet fail

    @property
    def size(self) -> int:
        """Connections charged to this shard: idle, leased or being opened."""
        return len(self._places)

    @property
    def idle_count(self) -> int:
        return len(self.idle) + len(self._cache.items)

    def grow(self) -> None:
        self._claims.append(None)
        self._places.append(None)

    def try_grow(self) -> bool:
        """Grow unless that would pass `max_size`. Of two callers that race, both may fail."""
        self._claims.append(None)
        if len(self._claims) <= self.max_size:
            self._places.append(None)
            return True
        self._claims.pop()
        return False

    def shrink(self) -> None:
        self._places.pop()
        self._claims.pop()

    def drain(self) -> None:
        """Move the cache onto `idle`. The caller holds the pool's lock."""
        self._cache.drain_into(self.idle)

    def at_home(self) -> bool:
        """Whether the caller is the owner, and may run hooks."""
        if not self.mark[0]:
            return False
        if self.loop is not None:
            return self.loop is _get_running_loop()
        thread = get_ident()
        return thread == self.owner and thread not in self.locking

    def call(self, hook: Callable[..., Any], *args: object) -> Trouble:
        """Run a hook as far as it goes without awaiting."""
        try:
            result = hook(*args)
            if self.loop is not None:
                steps = result.__await__()
                for suspension in steps:
                    return steps, suspension
        except BaseException as error:
            return error
        return None

    def lend(self) -> Any:
        """A lease, not yet handed out, on the next connection if that needs no lock; else None."""
        if self.flags.busy or self.waiting or self.ended or self.has_owner_jobs:
            return None
        lease = self.lease_type(self)
        try:
            for lease._connection in self._cache.newest:
                return lease
        except IndexError:
            pass
        if self.ring is None or not self.parks or self.idle or not self.try_grow():
            return None
        connection = lease._connection = self.ring.pop()
        if connection is None:
            self.shrink()
            return None
        connection.move_to(self.id)
        self.unparked += connection.opener != self.id
        return lease

    def stow(self, lease: Any, connection: R) -> bool:
        """Put a lease's connection away, or hand it on. False if that needs a transition."""
        flags, ring, slot = self.flags, self.ring, None
        if self.ended or self.has_owner_jobs:
            return False
        if flags.busy or self.waiting:
            return self.hand_off(lease, self.moves_freely)
        if ring is not None and self.idle_count >= self.min_idle:
            if not self.parks:
                return False
            slot = ring.reserve()
        try:
            lease._connection = None
            if ring is None or slot is None:
                self._cache.push(connection)
            else:
                connection.park()
                ring.publish(slot, connection)
                self.shrink()
            # We publish and then read the flags; a waiter sets a flag and then looks. So one of
            # the two sees the other.
            if flags.busy or self.waiting or self.ended:
                self.settle()
        except BaseException:
            self.settle()  # a signal came between publishing and looking
            raise
        return True

    def hand_off(self, lease: Any, movable: bool) -> bool:
        """Give a checked-in connection to the oldest waiter, if that needs no decision."""
        may_lock = self.queue.queued and not self.ended and get_ident() not in self.locking
        return bool(may_lock and self.lock.run(self._hand_off, lease, movable))

    def _hand_off(self, lease: Any, movable: bool) -> bool:
        if (waiter := self.queue.take_turn(self, movable)) is None:
            return False
        lease._connection.move_to(waiter.shard.id)
        waiter.lease._connection, lease._connection = lease._connection, None
        self.lock.later(waiter.waker.wake)
        waiter.set_state(WaiterState.GRANTED)
        return True

    def settle(self) -> None:
        """Offer what was just put away to whoever began to wait meanwhile."""
        raise NotImplementedError
