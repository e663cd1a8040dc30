"""Where connections are kept when nobody has them, and how they change shards."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from .._engine import Gate, Ring, now
from .lock import Guard
from .records import CLOSING, PARKED, Entry, Errand, Form, Outcome, Shard
from .stats import Ledger
from .waiters import Waiters


class Jobs(Protocol):
    """Starts the core's I/O in the background. Called outside the lock, and never blocks."""

    def start_dial(self, errand: Errand) -> None: ...

    def start_detach(self, shard: Shard, entry: Entry, errand: Errand | None) -> None: ...

    def start_close(
        self, shard: Shard | None, entry: Entry, errand: Errand | None, outcome: Outcome | None
    ) -> None: ...


@dataclass(frozen=True, slots=True)
class Mobility:
    """What the manager allows."""

    movable: bool  # connections may change shards
    hooked: bool  # a move calls `detach` and `attach`
    on_loops: bool  # only a shard's own loop may touch an attached connection

    def portable(self, entry: Entry) -> bool:
        """Whether another shard can take `entry` as it is."""
        return self.movable and (not self.on_loops or entry.form is Form.DETACHED)


class Stock:
    """The idle stacks and the ring. Guarded by the pool's lock.

    A connection that is passed in or returned is *in hand*: charged to a shard, but on no stack.
    """

    def __init__(
        self,
        *,
        min_idle: int,
        mobility: Mobility,
        ring: Ring | None,
        gate: Gate,
        ledger: Ledger,
        waiters: Waiters,
        guard: Guard,
        jobs: Jobs,
    ) -> None:
        self.ring = ring
        self._min_idle = min_idle
        self._mobility = mobility
        self._gate = gate
        self._ledger = ledger
        self._waiters = waiters
        self._guard = guard
        self._jobs = jobs
        # The shards whose `idle` is not empty, longest first: those that run, and those that ended.
        self.stocked: OrderedDict[Shard, None] = OrderedDict()
        self.orphaned: OrderedDict[Shard, None] = OrderedDict()

    @property
    def parked(self) -> int:
        return 0 if self.ring is None else self.ring.count()

    def collect(self, shard: Shard) -> None:
        """Bring the shard's lock-free cache onto its idle stack."""
        shard.drain()
        if shard.idle:
            (self.orphaned if shard.ended else self.stocked)[shard] = None

    def sweep(self) -> None:
        """Collect from every shard that owns something. Costs the connections, not the threads."""
        shards = self._ledger.shards
        for home in {entry.home for entry in self._ledger.entries}:
            if home in shards:
                self.collect(shards[home])

    def pop(self, shard: Shard, index: int = -1) -> Entry | None:
        """Take the shard's newest usable idle connection (its oldest, with index 0)."""
        while shard.idle:
            entry: Entry = shard.idle.pop(index)
            if not shard.idle:
                self._unlist(shard)
            if self._gate.usable(entry, now()):
                return entry
            self.doom(shard, entry)
        return None

    def pop_all(self, shard: Shard) -> list[Entry]:
        """Empty the shard's idle stack, oldest first."""
        shard.drain()
        entries = shard.idle.copy()
        shard.idle.clear()
        self._unlist(shard)
        return entries

    def pop_common(self, shard: Shard) -> Entry | None:
        """Take the reservoir's oldest, or one that an ended shard left. The caller grows."""
        while self.ring is not None and (entry := self.ring.pop()) is not None:
            if self._gate.usable(entry, now()):
                entry.home = shard.id
                self._ledger.count("unparked", entry.opener != shard.id)
                return entry  # type: ignore[no-any-return]
            self.doom(None, entry)
        while self.orphaned:
            orphanage = next(reversed(self.orphaned))
            if (entry := self.pop(orphanage)) is not None:
                self.move(entry, orphanage, shard)
                self._ledger.count("stolen")
                return entry
        return None

    def move(self, entry: Entry, source: Shard, target: Shard) -> None:
        """Move a connection in hand into room that `target` has already grown by."""
        entry.home = target.id
        if self._mobility.hooked and entry.form is Form.ATTACHED:
            entry.form = Form.MOVED
        self.shrink(source)

    def shrink(self, shard: Shard) -> None:
        shard.shrink()
        self._waiters.reconsider(shard)
        if shard.ended and not shard.size:
            self._ledger.drop_shard(shard)

    def admit(self, shard: Shard, entry: Entry) -> bool:
        """Reserve a slot in the ring for a surplus connection, if there is one to be had."""
        if self.ring is not None and shard.idle_count >= self._min_idle:
            entry.slot = self.ring.reserve()
        return entry.slot is not None

    def unseat(self, entry: Entry) -> None:
        """Give back the slot that `admit` reserved."""
        if self.ring is not None and entry.slot is not None:
            self.ring.cancel(entry.slot)
            entry.slot = None

    def keep(self, shard: Shard, entry: Entry) -> None:
        """Put away a usable connection that nobody waits for."""
        ready = not self._mobility.hooked or entry.form is Form.DETACHED
        if ready and self.admit(shard, entry):
            self._park(entry)
            self.shrink(shard)
        else:
            self.push(shard, entry)

    def push(self, shard: Shard, entry: Entry) -> None:
        """Put a connection on the idle stack. An ended shard keeps only what others can take."""
        if not shard.ended or self._mobility.portable(entry):
            shard.drain()
            shard.idle.append(entry)
            self.collect(shard)
        elif self._mobility.movable:
            self.order(shard, partial(self._jobs.start_detach, shard, entry, None))
        else:
            self.doom(shard, entry)

    def doom(
        self,
        shard: Shard | None,
        entry: Entry,
        errand: Errand | None = None,
        outcome: Outcome | None = None,
    ) -> None:
        """The one way to a close. The place stays in use until that has finished."""
        self.unseat(entry)
        self._count_retirement(entry)
        entry.home = CLOSING
        if shard is not None:
            self.shrink(shard)
        if outcome is not None:
            outcome.pending += 1
        self.order(shard, partial(self._jobs.start_close, shard, entry, errand, outcome))

    def order(self, shard: Shard | None, start: Callable[[], None]) -> None:
        """Start a job once the lock is released. A loop that is shutting down waits for that."""
        self._guard.later(start)
        if shard is not None:
            shard.unstarted.append(None)
            self._guard.later(shard.unstarted.pop)

    def reap(self, shard: Shard) -> None:
        """Close the shard's expired idle connections."""
        moment = now()
        for entry in self.pop_all(shard):
            if self._gate.usable(entry, moment):
                shard.idle.append(entry)
            else:
                self.doom(shard, entry)
        self.collect(shard)

    def reap_ring(self, outcome: Outcome | None = None) -> None:
        """Close expired parked connections, by sending the rest once round the ring."""
        moment, ring = now(), self.ring
        if ring is None or all(
            entry.home != PARKED or self._gate.usable(entry, moment)
            for entry in self._ledger.entries
        ):
            return
        for entry in list(iter(ring.pop, None)):
            if self._gate.usable(entry, moment):
                entry.slot = ring.reserve()  # fails only if newer returns have filled it
            if entry.slot is None:
                self.doom(None, entry, None, outcome)
            else:
                self._park(entry)

    def _count_retirement(self, entry: Entry) -> None:
        gate, moment = self._gate, now()
        if entry.generation != gate.generation:
            self._ledger.count("invalidated")
        elif entry.uses >= gate.max_uses:
            self._ledger.count("expired_by_uses")
        elif moment >= entry.expires:
            self._ledger.count("expired_by_age")
        elif moment - entry.idle_since >= gate.idle_timeout:
            self._ledger.count("expired_by_idleness")

    def _park(self, entry: Entry) -> None:
        slot, entry.slot = entry.slot, None
        assert self.ring is not None
        assert slot is not None
        entry.home = PARKED
        self.ring.publish(slot, entry)

    def _unlist(self, shard: Shard) -> None:
        self.stocked.pop(shard, None)
        self.orphaned.pop(shard, None)
