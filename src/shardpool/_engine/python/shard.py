"""The part of a shard that its owner uses without the pool's lock."""

from asyncio import AbstractEventLoop, _get_running_loop
from collections import deque
from collections.abc import Callable, Container
from threading import get_ident, main_thread
from typing import Any

from ..._runtime.process import Mark
from .base import PARKED, EntryBase, Gate, Trouble
from .ring import Ring


class ShardBase:
    """A cache of recent returns in front of the idle stack, and copies of the hot settings.

    Only the owner pushes to the cache and pops its newest. Any holder of the pool's lock may
    `drain` it into `idle`, which is how a sleeping thread's connections reach others.
    """

    __slots__ = (
        "id", "loop", "gate", "ring", "parks", "direct", "max_size", "min_idle", "timeout",
        "lease_type", "meta_type", "recycle", "commit", "reset", "locking", "owner", "busy",
        "summoned", "idle", "acquires", "unparked", "mark", "_cache", "_newest", "_places",
        "_claims",
    )  # fmt: skip

    def __init__(
        self,
        *,
        id: int,
        owner: int,
        loop: AbstractEventLoop | None,
        gate: Gate,
        ring: Ring | None,
        parks: bool,
        direct: bool,
        coarse: bool,  # whether hits may read a coarser clock; this engine has none
        max_size: int,
        min_idle: int,
        timeout: float | None,
        lease_type: type[Any],
        meta_type: type[Any],
        recycle: Callable[..., object] | None,
        commit: Callable[..., object] | None,
        reset: Callable[..., object] | None,
        locking: Container[int],
        mark: Mark,
    ) -> None:
        self.id = id
        self.loop = loop  # of an `AsyncPool`: its owner is whichever thread runs that
        self.gate = gate
        self.ring = ring
        # Whether the hit path may use the ring. A signal could cut this engine's ring operations
        # short, so the main thread leaves them to the slow path, which is shielded.
        self.parks = parks and owner != main_thread().ident
        self.direct = direct  # whether `checkout` may serve hits
        self.max_size = max_size
        self.min_idle = min_idle
        self.timeout = timeout
        self.lease_type = lease_type
        self.meta_type = meta_type
        self.recycle = recycle
        self.commit = commit
        self.reset = reset
        self.locking = locking  # the threads that are inside a pool's lock
        self.mark = mark  # of the process that made it

        self.owner = owner  # a thread id; zeroed by that thread as it ends
        self.busy = False  # it has waiters, or has ended; written under the pool's lock
        self.summoned = False  # work awaits the owner; set by anyone, cleared by the owner
        self.idle: list[Any] = []  # older than the cache, oldest first; under the pool's lock
        self.acquires = 0  # written by the owner
        self.unparked = 0  # written by the owner
        self._cache: deque[EntryBase] = deque()
        self._newest = iter(self._cache.pop, None)
        self._places: list[None] = []  # an atomic counter, as its length
        self._claims: list[None] = []  # the same, and attempts to grow that may yet fail

    @property
    def size(self) -> int:
        """Connections charged to this shard: idle, leased or being opened."""
        return len(self._places)

    @property
    def idle_count(self) -> int:
        return len(self.idle) + len(self._cache)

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
        try:
            while self._cache:
                self.idle.append(self._cache.popleft())
        except IndexError:
            pass  # the owner took the last one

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
        if self.gate.busy or self.busy or self.summoned:
            return None
        lease = self.lease_type(self)
        try:
            # Unlike a call, a `for` stores its item before a signal handler can raise and lose it.
            for lease._entry in self._newest:
                return lease
        except IndexError:
            pass
        if self.ring is None or not self.parks or self.idle or not self.try_grow():
            return None
        entry = lease._entry = self.ring.pop()
        if entry is None:
            self.shrink()
            return None
        entry.home = self.id
        self.unparked += entry.opener != self.id
        return lease

    def _stow(self, lease: Any, moment: float) -> bool:
        """Put the connection of `lease` away, or return False if that needs the lock."""
        gate, ring, entry = self.gate, self.ring, lease._entry
        if gate.busy or self.busy or self.summoned:
            return False
        slot = None
        if ring is not None and self.idle_count >= self.min_idle:
            if not self.parks:
                return False
            slot = ring.reserve()
        entry.idle_since = moment
        try:
            lease._entry = None
            if ring is None or slot is None:
                self._cache.append(entry)
            else:
                entry.home = PARKED
                ring.publish(slot, entry)
                self.shrink()
            # We publish and then read the flags; a waiter sets a flag and then looks. So one of
            # the two sees the other.
            if gate.busy or self.busy:
                self.settle()
        except BaseException:
            self.settle()  # a signal came between publishing and looking
            raise
        return True

    def settle(self) -> None:
        """Offer what was just put away to whoever began to wait meanwhile."""
        raise NotImplementedError
