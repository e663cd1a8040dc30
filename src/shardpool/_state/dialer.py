"""The dials in flight: whether another may start, and what the end of one means."""

import random
from math import inf

from .._config import Config
from .._engine import SharedFlags, now
from .connection import Connection
from .limiter import Limiter
from .registry import Registry
from .shard import Dial, Jobs, Purpose, Shard

LIFETIME_JITTER = 0.05
MAX_BACKOFF = 60.0

_random = random.SystemRandom()  # unaffected by the program's seeds, and by forks


class Dialer:
    """Guarded by the pool's lock."""

    def __init__(
        self, config: Config, flags: SharedFlags, limiter: Limiter, registry: Registry, jobs: Jobs
    ) -> None:
        self.in_flight = 0
        self.last_error: BaseException | None = None  # until a dial succeeds
        self._config = config
        self._flags = flags
        self._limiter = limiter
        self._registry = registry
        self._jobs = jobs

    @property
    def held_back(self) -> bool:
        """Whether no shard may dial. Without the lock, it is a hint."""
        return self._limiter.full or self._at_bound()

    def obstacle(self, shard: Shard) -> str | None:
        """The option that keeps `shard` from dialling, if one does."""
        if shard.size >= shard.max_size:
            return "max_size"
        if self._limiter.full:
            return "max_total"
        return "max_connecting" if self._at_bound() else None

    def try_dial(self, shard: Shard, purpose: Purpose) -> Dial | None:
        """Start a dial, if the limits allow. The caller sees to the room in `shard`."""
        if self._at_bound() or (permit := self._limiter.try_acquire()) is None:
            return None
        self.in_flight += 1
        dial = Dial(shard, permit, self._flags.generation, purpose)
        self._jobs.start_dial(dial)
        return dial

    def succeeded(self, dial: Dial, conn: object) -> Connection:
        """Give the new connection, which takes over the dial's permit and room."""
        self._end(dial)
        self.last_error, dial.shard.refill_failures = None, 0
        connection = Connection(conn, dial.permit, dial.shard.id, dial.generation, now())
        lifetime = (self._config.max_lifetime or inf) * (1 - LIFETIME_JITTER * _random.random())
        connection.expires = connection.born + lifetime
        self._registry.add(connection)
        return connection

    def failed(self, dial: Dial) -> bool:
        """Free the dial's permit and room. Says whether the failure is its waiter's to see."""
        shard = dial.shard
        self._end(dial)
        dial.permit.release()
        self._registry.shrink(shard)
        if dial.purpose is Purpose.REFILL:
            shard.refill_failures = min(shard.refill_failures + 1, 30)
            pause = min(self._config.reap_interval * 2**shard.refill_failures, MAX_BACKOFF)
            shard.refill_after = now() + pause * _random.uniform(0.5, 1)
        return dial.purpose is Purpose.CALLER

    def _at_bound(self) -> bool:
        return self.in_flight >= (self._config.max_connecting or inf)

    def _end(self, dial: Dial) -> None:
        self.in_flight -= 1
        dial.shard.dials.remove(dial)
        if dial.shard.top_up is dial:
            dial.shard.top_up = None
