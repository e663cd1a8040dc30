"""What a pool does for a backend in trouble, whether or not anyone calls.

Guarded by the pool's lock.
"""

from dataclasses import dataclass
from math import inf

from .._config import Config
from .._engine import SharedFlags, WaitQueue, now
from .._engine.states import ConnectionState
from .connection import Connection
from .dialer import Dialer
from .idle import IdleSet
from .limiter import Permit
from .pacer import JITTER, entropy
from .refill import idle_limit
from .registry import Registry
from .shard import Jobs, Purpose, Shard
from .waiter import Waiter

PERIOD = 0.25
"""Seconds between two looks."""

IDLE_WHEN_FULL = 1.0
"""The `idle_timeout` while the backend is full."""

TURN_WHEN_FULL = 5.0
"""Seconds after which a pool that is still being refused gives up one connection.

Otherwise a process that has none would starve for as long as the others stayed busy.
"""


@dataclass(eq=False)
class Watch:
    config: Config
    _flags: SharedFlags
    _queue: WaitQueue[Waiter]
    _dialer: Dialer
    _idle: IdleSet
    _registry: Registry
    _jobs: Jobs
    sheds: bool = False  # it has shortened the idle timeout
    last_shard: Shard | None = None  # of a `Pool`'s last failed dial, whose thread may end
    _due: float = -inf  # when the next look is expected
    _wanted_at: float = -inf  # when a caller was last seen waiting
    _turn_ends: float = inf
    _given_up: Permit | None = None

    def keep_up(self) -> None:
        """See that a look is coming, if one is needed. A timer that was not to be had is redone."""
        health, moment = self._dialer.health, now()
        if self.sheds != health.full:
            self.sheds, self._turn_ends = health.full, inf
            usual = idle_limit(self.config)
            self._flags.idle_timeout = min(usual, IDLE_WHEN_FULL) if health.full else usual
        if health.full or self._should_probe():
            self._wanted_at = moment if self._queue.pending else self._wanted_at
            if moment > self._due + 1:
                self._due = moment + PERIOD
                self._jobs.watch_later(PERIOD)

    def look(self) -> None:
        self._due = -inf
        self._dialer.review()
        if self._dialer.health.full:
            self._idle.reap_all()
            self._take_turns()
        else:
            self._probe()

    def closed(self, connection: Connection) -> None:
        """A close has made room in a full backend: for us, unless it was meant for others."""
        if connection.permit is self._given_up:
            self._dialer.pacer.skip_a_turn()
        elif self._dialer.health.full:
            self._dialer.pacer.allow_one()

    def _take_turns(self) -> None:
        moment, refused = now(), self._dialer.health.failure is not None and self._queue.pending
        leased = [c for c in self._registry.connections() if c.state == ConnectionState.LEASED]
        if self._turn_ends == inf or not self._registry.open:
            self._turn_ends = moment + TURN_WHEN_FULL * entropy.uniform(1, JITTER)
        elif moment >= self._turn_ends and refused and leased:
            busiest = max(leased, key=lambda each: each.uses)  # it is likely to be back soon
            busiest.retire()
            self._given_up, self._turn_ends = busiest.permit, inf

    def _should_probe(self) -> bool:
        health = self._dialer.health
        may_pass = health.failure is None or health.failure.retryable
        return health.state == "failing" and health.has_answered and may_pass

    def _probe(self) -> None:
        """Dial, so that the state is true without callers. The longer they stay away, the rarer."""
        health, moment = self._dialer.health, now()
        if not self._should_probe() or self._queue.pending:
            return
        unwanted = moment - max(self._wanted_at, health.changed_at)
        pause = min(max(unwanted / 20, PERIOD / 2), self.config.reap_interval)
        in_flight = self._dialer.in_flight  # if one hangs, one more may be spent beside it
        spare = not in_flight or (in_flight == 1 and self._dialer.room > 1)
        if moment - health.failed_at < pause or not spare:
            return
        for shard in filter(None, [*self._registry.shards(), self.last_shard]):
            runs = shard.loop is None or (shard.loop.is_running() and not shard.ended)
            if runs and shard.try_grow():
                if self._dialer.try_dial(shard, Purpose.SPARE, needed=False) is None:
                    shard.shrink()
                else:
                    self._registry.add_shard(shard)
                return
