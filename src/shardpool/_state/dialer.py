"""The dials in flight: whether another may start, and what the end of one says of the backend."""

from math import inf

from .._config import Config
from .._engine import SharedFlags, now
from .connection import Connection
from .health import Failure, Health
from .limiter import Limiter
from .pacer import PACE, Pacer, entropy
from .registry import Registry
from .shard import Dial, Jobs, Purpose, Shard
from .stats import Stats

LIFETIME_JITTER = 0.05
MAX_BACKOFF = 60.0


class Dialer:
    """Guarded by the pool's lock."""

    def __init__(
        self,
        config: Config,
        flags: SharedFlags,
        limiter: Limiter,
        registry: Registry,
        stats: Stats,
        jobs: Jobs,
    ) -> None:
        self.health = Health(config, stats)
        self.pacer = Pacer(self.health)
        self.config = config
        self._flags = flags
        self._limiter = limiter
        self._registry = registry
        self._stats = stats
        self._jobs = jobs

    @property
    def in_flight(self) -> int:
        return len(self.pacer.dials)

    @property
    def room(self) -> float:
        """How many more dials the pool's own limits allow."""
        return min(self._limiter.room, (self.config.max_connecting or inf) - self.in_flight)

    @property
    def has_its_share(self) -> bool:
        """Whether its budget allows it no more dials at once, in case they all hang."""
        return self._limiter.share is not None and not self._limiter.share.may_dial

    @property
    def held_back(self) -> bool:
        """Whether no shard may dial as it likes. Without the lock, it is a hint."""
        return self._limiter.full or self._at_bound() or self.pacer.active

    @property
    def in_trouble(self) -> bool:
        """Whether a dial is a poorer bet than another shard's idle connection."""
        return self.pacer.active or self.health.failure is not None

    def review(self) -> None:
        """Take in the time that has passed."""
        if self.pacer.active or self.pacer.dials or self.health.failure is not None:
            self.health.review()
            self.pacer.review()

    def obstacle(self, shard: Shard) -> str | None:
        """What keeps `shard` from dialling, if anything does: an option, or "backend"."""
        if shard.size >= shard.max_size:
            return "max_size"
        if limit := self._limiter.obstacle:
            return limit
        if self._at_bound():
            return "max_connecting"
        return "backend" if self.pacer.active or self.has_its_share else None

    def next_look(self, shard: Shard | None) -> float:
        """When the pace may allow what it now refuses."""
        moment = now()
        start = inf if shard is None else self._next_start(shard)
        return start if moment < start < moment + 2 * PACE else moment + PACE

    def try_dial(self, shard: Shard, purpose: Purpose, *, needed: bool = True) -> Dial | None:
        """Start a dial, if the limits and the pace allow. The caller sees to room in `shard`."""
        too_soon = self.pacer.active and now() < self._next_start(shard)
        if too_soon or self._at_bound() or self.has_its_share:
            return None
        if (permit := self._limiter.try_acquire(needed=needed)) is None:
            return None
        dial = Dial(shard, permit, self._flags.generation, purpose)
        self.pacer.started(dial)
        self._stats.count("retries", self.health.failure is not None)
        self._jobs.start_dial(dial)
        return dial

    def succeeded(self, dial: Dial, conn: object) -> Connection:
        """Give the new connection, which takes over the dial's permit and room."""
        self._end(dial)
        self.pacer.succeeded(dial)
        self.health.succeeded()
        self.pacer.review()
        dial.shard.refill_failures = 0
        connection = Connection(conn, dial.permit, dial.shard.id, dial.generation, now())
        lifetime = (self.config.max_lifetime or inf) * (1 - LIFETIME_JITTER * entropy.random())
        connection.expires = connection.born + lifetime
        self._registry.add(connection)
        return connection

    def failed(self, dial: Dial, failure: Failure) -> Failure:
        """Give the failure as it is to be understood."""
        self.called_off(dial)
        self._stats.count("connect_failures")
        # Of a burst that fills a backend, the refusals may have begun before the last success.
        if failure.full or not self.pacer.overtaken(dial):
            wanted = min(dial.started, dial.waiter.since if dial.waiter else inf)
            failure = self.health.failed(failure, wanted=wanted, started=dial.started)
            self.pacer.failed(dial)
        self.pacer.review()
        return failure

    def called_off(self, dial: Dial) -> None:
        """Free the dial's permit and room."""
        shard = dial.shard
        denied = dial.permit.place is not None and dial.permit.place.granted is False
        self._end(dial)
        dial.permit.release()
        self._registry.shrink(shard)
        if dial.purpose is Purpose.REFILL and not denied:
            shard.refill_failures = min(shard.refill_failures + 1, 30)
            pause = min(self.config.reap_interval * 2**shard.refill_failures, MAX_BACKOFF)
            shard.refill_after = now() + pause * entropy.uniform(0.5, 1)

    def make_room(self, *, owed: bool = False) -> None:
        """Cancel a stuck dial whose place a waiter needs, or is `owed`. Only a task's can be."""
        for dial in self.pacer.expendable():
            shard = dial.shard
            full = shard.size >= shard.max_size and shard.waiting
            needed = owed or full or self.room <= 0 or self._limiter.full or self.has_its_share
            if shard.loop is None or dial.purpose is Purpose.CANCELLED or not needed:
                continue
            if not dial.warmers:
                dial.purpose = Purpose.CANCELLED
                self.pacer.cancelled(dial)
                self._jobs.cancel_dial(dial)
                return

    def _next_start(self, shard: Shard) -> float:
        room = inf  # where a hung dial can be cancelled, it keeps no place
        if shard.loop is None:
            room = min(self.room, max(shard.max_size - shard.size, 1))
        return self.pacer.next_start(room=room, sharing=self._registry.open > 0)

    def _at_bound(self) -> bool:
        return self.in_flight >= (self.config.max_connecting or inf)

    def _end(self, dial: Dial) -> None:
        del self.pacer.dials[dial]
        if self._limiter.share is not None:
            self._limiter.share.dial_ended()
        dial.shard.dials.remove(dial)
        if dial.shard.top_up is dial:
            dial.shard.top_up = None
