"""Matches waiters with connections and places.

After `run`, nobody waits while something that they could use is free. Every transition ends with
it, so whatever frees a place also wakes a waiter.
"""

from math import inf

from .._engine import now
from .._engine.states import ConnectionState, WaiterState
from .backend import Backend
from .connection import Connection, Form
from .idle import IdleSet
from .limiter import Limiter, Obstacle
from .registry import Registry
from .shard import Shard
from .waiter import CLOSE_WAIT, PATIENCE, Dial, Purpose, Transfer, Waiter

STAND_BY = 0.5
"""Seconds after which the other waiters start a paced dial that the oldest has not."""

TURN_WHEN_FULL = 1.0
"""Seconds that a loop keeps a connection which cannot move, while a full backend refuses others."""


def _oldest(first: Waiter | None, second: Waiter | None) -> Waiter | None:
    return second if first is None or (second is not None and second.turn < first.turn) else first


class Dispatcher:
    """Guarded by the pool's lock."""

    def __init__(
        self, registry: Registry, backend: Backend, limiter: Limiter, idle: IdleSet
    ) -> None:
        self._registry, self._backend, self._limiter, self._idle = registry, backend, limiter, idle
        self._queue, self._flags, self._mobility = registry.queue, registry.flags, registry.mobility
        self._look_at = inf  # while dials are paced, when waiters are to look again
        self._newly_queued: list[Waiter] = []  # in this transition

    def run(self, *, divert: bool) -> None:
        """Provide for every waiter that can be. With `divert`, no return may stay in its shard."""
        queue, flags, limiter = self._queue, self._flags, self._limiter
        self._backend.review()
        if wanted := self._anyone_wants_a_return():
            # We set the flag and then look; a return publishes and then reads the flag.
            flags.busy = True
            while self._provide():
                pass
            wanted = self._anyone_wants_a_return()
        flags.busy = wanted or divert
        # If anyone is left queued, the last step looked in every cache, and no return enters one.
        cap = limiter.cap if queue.first_queued() and self._idle.empty else None
        queue.saturated = cap is not None
        if cap is not None:
            self._registry.count_joins_at(cap)
        if self._backend.paced and queue.pending:
            self._keep_pace()
        else:
            self._look_at = inf
        if self._mobility.on_loops and queue.pending and self._registry.dials:
            limiter.make_room()

    def look_at(self, waiter: Waiter) -> float:
        """When a waiter is to look again, though nobody wakes it. Needs no lock."""
        paced = self._look_at + STAND_BY * (not waiter.keeps_pace)
        return min(waiter.deadline, waiter.patient_until, paced)

    def look_elsewhere(self, waiter: Waiter) -> None:
        """For a waiter that has lost patience with what it relies on."""
        if waiter.state == WaiterState.QUEUED:
            waiter.patient_until = now() + CLOSE_WAIT
        elif (dial := waiter.own_dial) is None:
            waiter.takes_spare = False
            self.enqueue(waiter)
        elif not self.steal_for(waiter):
            waiter.patient_until = now() + PATIENCE
            if dial in self._backend.stuck():
                self._dial_for(waiter)

    def steal_for(self, waiter: Waiter) -> bool:
        """Serve a waiter that has dialled in vain with an idle connection, if there is one."""
        shard = waiter.shard
        swaps = isinstance(waiter.source, Dial) and not self._mobility.on_loops
        fits = swaps or shard.size < shard.max_size
        return self._mobility.movable and fits and self._steal(waiter)

    def enqueue(self, waiter: Waiter) -> None:
        waiter.enqueue()
        self._newly_queued.append(waiter)

    def start_clocks(self) -> None:
        """Count as waits those that this transition queued and could not provide for."""
        while self._newly_queued:
            if (waiter := self._newly_queued.pop()).start_clock():
                obstacle = self._limiter.obstacle(waiter.shard) or Obstacle.MAX_SIZE
                self._registry.counts.update(("waits", f"waits_at_{obstacle}"))
                if obstacle in (Obstacle.MAX_SIZE, Obstacle.MAX_CONNECTING):  # else it would steal
                    self._registry.count_skew(waiter.shard)

    def place(self, shard: Shard, connection: Connection) -> None:
        """Deal with a connection in hand: close it, hand it to a waiter, or put it away."""
        self._idle.cancel_slot(connection)
        moment = now()
        if connection.state == ConnectionState.LEASED:
            connection.check_in(moment)
        if not self._flags.usable(connection, moment):
            self._idle.schedule_close(shard, connection)
        elif (waiter := self._taker(shard, connection, expecting=True)) is not None:
            self._give(waiter, shard, connection)
        else:
            self._idle.keep(shard, connection)

    def must_detach(self, shard: Shard, connection: Connection) -> bool:
        """Whether a return is about to leave its shard, and so needs the manager's `detach`."""
        on_loops = self._mobility.on_loops
        if connection.form is Form.DETACHED or not self._flags.usable(connection, now()):
            return False
        waiter = _oldest(self._queue.first_in(shard), self._queue.first())
        if waiter is None:
            return self._idle.reserve_slot(shard, connection) or bool(on_loops and shard.ended)
        return on_loops and waiter.shard is not shard

    def offer_idle(self, shard: Shard, *, expecting: bool) -> None:
        """Offer a shard's idle connections to waiters, others' `expecting` ones too if asked."""
        self._idle.collect(shard)
        while shard.idle and self._taker(shard, shard.idle[-1], expecting=expecting):
            if (connection := self._idle.pop(shard)) is None:
                break
            if (waiter := self._taker(shard, connection, expecting=expecting)) is None:
                self._idle.push(shard, connection)
                break
            self._give(waiter, shard, connection)

    def _keep_pace(self) -> None:
        """The oldest waiter starts a paced dial, as there may be no thread for a timer."""
        self._queue.saturated = False  # the engine's waiters would sleep through their turn
        if self._look_at == inf:
            for shard in self._registry.shards():
                for waiter in self._queue.all_in(shard):
                    shard.lock.later(waiter.waker.wake)
        if (first := self._queue.first_queued()) and not first.keeps_pace:
            first.keeps_pace = True
            first.shard.lock.later(first.waker.wake)
        self._look_at = self._limiter.next_look(first.shard if first else None)

    def _anyone_wants_a_return(self) -> bool:
        """Whether some waiter could use another shard's: the connection, or else its place."""
        return bool(self._queue.first() if self._mobility.movable else self._queue.first_queued())

    def _may_steal(self) -> bool:
        """An unmovable connection can only be closed for its place, which helps only at a limit."""
        at_limit = self._limiter.cap is not None or self._backend.full
        return self._mobility.movable or (self._mobility.on_loops and at_limit)

    def _provide(self) -> bool:
        """Take one step for one waiter: the cheapest that there is. False if there is none."""
        queue, idle = self._queue, self._idle
        if (waiter := queue.first()) and (connection := idle.pop_common(waiter.shard)):
            waiter.shard.grow()
            waiter.grant(connection)
            return True
        if (waiter := queue.first_queued()) is None:
            return False
        shard = waiter.shard
        poor_bet = self._backend.paced or self._backend.failure  # than another's idle connection
        if (poor_bet or idle.steals_first) and self._mobility.movable and self._steal(waiter):
            return True
        if waiter.takes_spare and (dial := self._spare_dial(shard)):
            waiter.rely_on(dial)
        elif self._dial_for(waiter):
            if not waiter.waits:
                self._registry.count_skew(shard)
        else:
            return self._may_steal() and self._steal(waiter)
        return True

    def _steal(self, waiter: Waiter) -> bool:
        if (stolen := self._idle.steal(from_caches=not self._queue.saturated)) is None:
            return False
        if self._mobility.movable and stolen[0] is not waiter.shard:
            self._registry.counts["stolen"] += 1
            self._idle.keep_one(False)
        self._give(waiter, *stolen)
        return True

    def _dial_for(self, waiter: Waiter) -> bool:
        shard, context = waiter.shard, waiter.context
        if shard.size >= shard.max_size:
            return False
        if dial := self._limiter.try_dial(shard, Purpose.CALLER, needed=True, context=context):
            waiter.rely_on(dial)
        return dial is not None

    def _spare_dial(self, shard: Shard) -> Dial | None:
        for dial in reversed(self._registry.dials) if shard.reserved else ():
            if dial.shard is shard and dial.purpose is Purpose.SPARE and dial.waiter is None:
                return dial
        return None

    def _taker(self, shard: Shard, connection: Connection, *, expecting: bool) -> Waiter | None:
        """The waiter that a connection of `shard` should go to."""
        queue, mobility = self._queue, self._mobility
        own = queue.first_in(shard)
        if mobility.portable(connection):
            return _oldest(own, queue.first() if expecting else queue.first_queued())
        # Serving another loop may cost a close and a dial. So a connection stays with its own
        # loop's waiters while it is new, and after that the order of arrival decides.
        turn = PATIENCE if self._limiter.cap else TURN_WHEN_FULL
        if self._may_steal() and (mobility.movable or now() - connection.born > turn):
            return _oldest(own, queue.first_queued())
        return own

    def _give(self, waiter: Waiter, shard: Shard, connection: Connection) -> None:
        """Get a connection of `shard`, or at least its place, to `waiter`."""
        if waiter.shard is shard:
            waiter.grant(connection)
        elif self._mobility.portable(connection):
            if isinstance(waiter.source, Dial) and not (self._mobility.on_loops or shard.ended):
                waiter.source.shard = shard  # a swap, or that shard would soon dial as well
                waiter.shard.reserved -= 1
                shard.reserved += 1
            else:
                waiter.shard.grow()
                self._registry.shrink(shard)
            self._idle.move(connection, waiter.shard)
            waiter.grant(connection)
        else:
            waiter.rely_on(transfer := Transfer())
            if self._mobility.movable:
                self._registry.jobs.start_detach(shard, connection, transfer)
            else:
                self._idle.schedule_close(shard, connection, transfer)
