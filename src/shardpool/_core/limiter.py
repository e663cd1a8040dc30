"""May another connection be opened, and now? Guarded by the pool's lock.

A connection holds a *place* under the limits from before its dial until after its close.
"""

from contextvars import Context
from enum import StrEnum, auto
from math import inf

from .._engine import now
from .backend import PACE, Backend, entropy
from .connection import Connection
from .registry import Registry
from .shard import Shard
from .share import BudgetShare, Place
from .waiter import Dial, Purpose

LIFETIME_JITTER = 0.05


class Obstacle(StrEnum):
    """What keeps a shard from dialling. Each has a `waits_at_` counter in `Metrics`."""

    MAX_SIZE = auto()
    MAX_TOTAL = auto()
    BUDGET = auto()
    MAX_CONNECTING = auto()
    BACKEND = auto()


class Limiter:
    def __init__(self, registry: Registry, backend: Backend, share: BudgetShare | None) -> None:
        self.share = share
        self._registry, self._backend, self._dials = registry, backend, registry.dials

    @property
    def in_use(self) -> int:
        """The most connections that the backend may be seeing from this pool."""
        return self._registry.open + len(self._dials)

    @property
    def room(self) -> float:
        """How many more dials the pool's own limits allow. A resize can make it negative."""
        config = self._registry.config
        connecting = (config.max_connecting or inf) - len(self._dials)
        return min((config.max_total or inf) - self.in_use, connecting)

    @property
    def cap(self) -> Obstacle | None:
        """The limit on the whole pool that has been reached, if one has."""
        if self.in_use >= (self._registry.config.max_total or inf):
            return Obstacle.MAX_TOTAL
        return Obstacle.BUDGET if self.share is not None and self.share.refused else None

    @property
    def has_its_share(self) -> bool:
        """Whether its budget allows it no more dials at once, in case they all hang."""
        return self.share is not None and not self.share.may_dial

    def obstacle(self, shard: Shard) -> Obstacle | None:
        """What keeps `shard` from dialling as it likes. Without the lock, it is a hint."""
        if shard.size >= shard.max_size:
            return Obstacle.MAX_SIZE
        if cap := self.cap:
            return cap
        if self.room <= 0:
            return Obstacle.MAX_CONNECTING
        return Obstacle.BACKEND if self._backend.paced or self.has_its_share else None

    def next_look(self, shard: Shard | None) -> float:
        """When the pace may allow what it now refuses."""
        moment, start = now(), inf if shard is None else self._next_start(shard)
        return start if moment < start < moment + 2 * PACE else moment + PACE

    def try_dial(
        self, shard: Shard, purpose: Purpose, *, needed: bool, context: Context | None = None
    ) -> Dial | None:
        """Start a dial, if the limits and the pace allow. It is `needed` if a caller waits."""
        too_soon = self._backend.paced and now() < self._next_start(shard)
        if too_soon or self.room <= 0 or self.cap or self.has_its_share:
            return None
        # The room is claimed atomically, as the owner may be unparking into it without the lock.
        if purpose is Purpose.CALLER:
            shard.grow()  # but not this owner, which has a waiter
        elif not shard.try_grow():
            return None
        place = None
        if self.share is not None and (place := self.share.take(needed=needed)) is None:
            shard.shrink()
            return None
        dial = Dial(shard, purpose, self._registry.flags.generation, place, context)
        shard.reserved += 1
        self._dials[dial] = None
        self._registry.add_shard(shard)
        self._backend.dial_started(dial)
        self._registry.jobs.start_dial(dial)
        return dial

    def admit(self, dial: Dial, conn: object) -> Connection:
        """End a dial that has succeeded. The connection takes over its place and its room."""
        self._end(dial)
        connection = Connection(conn, dial.place, dial.shard.id, dial.generation, now())
        lifetime = self._registry.config.max_lifetime or inf
        connection.expires = connection.born + lifetime * (1 - LIFETIME_JITTER * entropy.random())
        self._registry.add(connection)
        return connection

    def refund(self, dial: Dial, error: BaseException | None) -> None:
        """End a dial that has given nothing."""
        dial.error = error if dial.purpose is Purpose.WARM else None
        self._end(dial)
        self._registry.shrink(dial.shard)
        self._give_back(dial.place)

    def release(self, connection: Connection) -> None:
        """The one way by which a connection's place is freed."""
        self._registry.remove(connection)
        self._give_back(connection.place)

    def make_room(self, *, owed: bool = False) -> None:
        """Cancel a stuck dial whose place a waiter needs, or is `owed`. Only a task's can be."""
        for dial in self._backend.expendable():
            shard = dial.shard
            full = shard.size >= shard.max_size and shard.waiting
            needed = owed or full or self.room <= 0 or self.cap or self.has_its_share
            if needed and shard.loop and dial.purpose not in (Purpose.CANCELLED, Purpose.WARM):
                dial.purpose = Purpose.CANCELLED
                self._backend.dial_cancelled()
                self._registry.jobs.cancel_dial(dial)
                return

    def _next_start(self, shard: Shard) -> float:
        if shard.loop is not None:  # where a hung dial can be cancelled, it keeps no place
            return self._backend.next_start(inf)
        return self._backend.next_start(min(self.room, max(shard.max_size - shard.size, 1)))

    def _end(self, dial: Dial) -> None:
        del self._dials[dial]
        dial.shard.reserved -= 1
        dial.ended = True
        if self.share is not None:
            self.share.dial_ended()

    def _give_back(self, place: Place | None) -> None:
        if self.share is not None and place is not None:
            self.share.give_back(place)
