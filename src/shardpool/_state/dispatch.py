"""Matches waiters with connections and places.

After `run`, nobody waits while something that they could use is free. Every transition ends with
it, so whatever frees a place also wakes a waiter.
"""

from dataclasses import dataclass, field
from math import inf

from .._engine import SharedFlags, WaitQueue, now
from .._engine.states import ConnectionState
from .connection import Connection, Form, Mobility
from .dialer import Dialer
from .idle import IdleSet
from .limiter import Limiter
from .registry import Registry
from .shard import Dial, Jobs, Purpose, Shard, Transfer
from .stats import Stats
from .waiter import PATIENCE, Waiter

STAND_BY = 0.5
"""Seconds after which the other waiters start a paced dial that the oldest has not."""

TURN_WHEN_FULL = 1.0
"""Seconds that a loop keeps a connection which cannot move, while a full backend refuses others."""


def _oldest(first: Waiter | None, second: Waiter | None) -> Waiter | None:
    return second if first is None or (second is not None and second.turn < first.turn) else first


@dataclass(eq=False)
class Dispatcher:
    """Guarded by the pool's lock."""

    _mobility: Mobility
    _flags: SharedFlags
    _queue: WaitQueue[Waiter]
    _idle: IdleSet
    _limiter: Limiter
    _dialer: Dialer
    _registry: Registry
    _stats: Stats
    _jobs: Jobs
    closed: bool = False
    shrinking: bool = False  # the next connection to come back is to be closed
    # While dials are paced, when waiters are to look again. They read it without the lock.
    look_at: float = inf
    _newly_queued: list[Waiter] = field(default_factory=list)  # in this transition

    def run(self) -> None:
        """Provide for every waiter that can be provided for."""
        queue, flags = self._queue, self._flags
        self._dialer.review()
        if wanted := self._anyone_wants_a_return():
            # We set the flag and then look; a return publishes and then reads the flag.
            flags.busy = True
            while self._provide():
                pass
            wanted = self._anyone_wants_a_return()
        flags.busy = wanted or self.closed or self.shrinking
        # If anyone is left queued, the last step looked in every cache, and no return enters one.
        queue.saturated = self._limiter.full and self._idle.empty and bool(queue.first_queued())
        if queue.saturated:
            self._stats.count_joins_at(self._limiter.obstacle or "budget", queue.joined)
        if self._dialer.pacer.active and queue.pending:
            self._keep_pace()
        else:
            self.look_at = inf
        if self._mobility.on_loops and queue.pending and self._dialer.in_flight:
            self._dialer.make_room()

    def steal_for(self, waiter: Waiter) -> bool:
        """Serve a waiter that has dialled in vain with an idle connection, if there is one."""
        shard = waiter.shard
        swaps = isinstance(waiter.source, Dial) and not self._mobility.on_loops
        fits = swaps or shard.size < shard.max_size
        return self._mobility.movable and fits and self._steal(waiter)

    def dial_for(self, waiter: Waiter) -> bool:
        shard = waiter.shard
        if shard.size >= shard.max_size:
            return False
        if (dial := self._dialer.try_dial(shard, Purpose.CALLER)) is None:
            return False
        shard.grow()
        waiter.rely_on(dial)
        return True

    def enqueue(self, waiter: Waiter) -> None:
        waiter.enqueue()
        self._newly_queued.append(waiter)

    def start_clocks(self) -> None:
        """Count as waits those that this transition queued and could not provide for."""
        while self._newly_queued:
            if (waiter := self._newly_queued.pop()).start_clock():
                limit = self._dialer.obstacle(waiter.shard) or "max_size"
                self._stats.count("waits")
                self._stats.count(f"waits_at_{limit}")
                if limit not in ("max_total", "budget", "backend"):  # there it would have stolen
                    self._stats.count_skew(waiter.shard, self._registry.connections())

    def place(self, shard: Shard, connection: Connection) -> None:
        """Deal with a connection in hand: close it, hand it to a waiter, or put it away."""
        self._idle.cancel_slot(connection)
        moment = now()
        if connection.state == ConnectionState.LEASED:
            connection.check_in(moment)
        if not self._flags.usable(connection, moment):
            self._idle.schedule_close(shard, connection)
        elif (waiter := self._taker(shard, connection, dialling=True)) is not None:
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

    def offer_idle(self, shard: Shard, *, dialling: bool) -> None:
        """Offer a shard's idle connections to waiters, others' `dialling` ones too if asked."""
        self._idle.collect(shard)
        while shard.idle and self._taker(shard, shard.idle[-1], dialling=dialling):
            if (connection := self._idle.pop(shard)) is None:
                break
            if (waiter := self._taker(shard, connection, dialling=dialling)) is None:
                self._idle.push(shard, connection)
                break
            self._give(waiter, shard, connection)

    def _keep_pace(self) -> None:
        """The oldest waiter starts a paced dial, as there may be no thread for a timer."""
        self._queue.saturated = False  # the engine's waiters would sleep through their turn
        if self.look_at == inf:
            for shard in self._registry.shards():
                for waiter in self._queue.all_in(shard):
                    shard.lock.later(waiter.waker.wake)
        if (first := self._queue.first_queued()) and not first.keeps_pace:
            first.keeps_pace = True
            first.shard.lock.later(first.waker.wake)
        self.look_at = self._dialer.next_look(first.shard if first else None)

    def _anyone_wants_a_return(self) -> bool:
        """Whether some waiter could use another shard's: the connection, or else its place."""
        return bool(self._queue.first() if self._mobility.movable else self._queue.first_queued())

    def _may_steal(self) -> bool:
        """An unmovable connection can only be closed for its place, which helps only at a limit."""
        at_limit = self._limiter.full or self._dialer.health.full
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
        if self._dialer.in_trouble and self._mobility.movable and self._steal(waiter):
            return True
        if waiter.takes_spare and (dial := self._spare_dial(shard)):
            waiter.rely_on(dial)
        elif self.dial_for(waiter):
            if not waiter.waits:
                self._stats.count_skew(shard, self._registry.connections())
        else:
            return self._may_steal() and self._steal(waiter)
        return True

    def _steal(self, waiter: Waiter) -> bool:
        if (stolen := self._idle.steal(from_caches=not self._queue.saturated)) is None:
            return False
        self._stats.count("stolen", self._mobility.movable and stolen[0] is not waiter.shard)
        self._give(waiter, *stolen)
        return True

    @staticmethod
    def _spare_dial(shard: Shard) -> Dial | None:
        spare = [d for d in shard.dials if d.purpose is Purpose.SPARE and d.waiter is None]
        return spare[-1] if spare else None

    def _taker(self, shard: Shard, connection: Connection, *, dialling: bool) -> Waiter | None:
        """The waiter that a connection of `shard` should go to."""
        queue, mobility = self._queue, self._mobility
        own = queue.first_in(shard)
        if mobility.portable(connection):
            return _oldest(own, queue.first() if dialling else queue.first_queued())
        # Serving another loop may cost a close and a dial. So a connection stays with its own
        # loop's waiters while it is new, and after that the order of arrival decides.
        turn = PATIENCE if self._limiter.full else TURN_WHEN_FULL
        if self._may_steal() and (mobility.movable or now() - connection.born > turn):
            return _oldest(own, queue.first_queued())
        return own

    def _give(self, waiter: Waiter, shard: Shard, connection: Connection) -> None:
        """Get a connection of `shard`, or at least its place, to `waiter`."""
        if waiter.shard is shard:
            waiter.grant(connection)
        elif self._mobility.portable(connection):
            if isinstance(waiter.source, Dial) and not (self._mobility.on_loops or shard.ended):
                waiter.source.move_to(shard)  # a swap, or that shard would soon dial as well
            else:
                waiter.shard.grow()
                self._registry.shrink(shard)
            self._idle.move(connection, waiter.shard)
            waiter.grant(connection)
        else:
            waiter.rely_on(transfer := Transfer())
            if self._mobility.movable:
                self._jobs.start_detach(shard, connection, transfer)
            else:
                self._idle.schedule_close(shard, connection, transfer)
