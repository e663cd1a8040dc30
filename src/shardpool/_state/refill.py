"""Keeps each shard at `min_idle`, and the pool at `min_total`."""

from dataclasses import dataclass
from math import inf

from .._config import Config
from .._engine import WaitQueue, now
from .._engine.states import ConnectionState
from .dialer import Dialer
from .idle import IdleSet
from .registry import Registry
from .shard import Purpose, Shard
from .waiter import Completion, Waiter

TOTAL_PAUSE = 1.0
"""Seconds after a failed or refused dial for `min_total` before the next, unless someone waits."""


def idle_limit(config: Config) -> float:
    """The `idle_timeout` for the engine to apply."""
    return inf if config.min_total else config.idle_timeout or inf


@dataclass(eq=False)
class Refiller:
    """Guarded by the pool's lock."""

    config: Config
    _queue: WaitQueue[Waiter]
    _idle: IdleSet
    _dialer: Dialer
    _registry: Registry
    common: Shard | None = None  # a `Pool`'s shard with no thread, from which all may take
    in_use: bool = False  # a first caller has come, whose own dial counts towards `min_total`
    awaited_until: float = -inf  # a call of `wait` is under way
    _total_after: float = -inf

    def warm(self, shard: Shard, completion: Completion) -> bool:
        """Take one step towards `min_idle`, and say whether there was one to take."""
        if shard.idle_count >= self.config.min_idle:
            return False
        stepped = shard.top_up is not None or self._top_up(shard, Purpose.WARM)
        if shard.top_up is not None:
            shard.top_up.warmers.append(completion)
            completion.pending += 1
        return stepped

    def refill(self, shard: Shard) -> None:
        """Start at most one dial. Its end takes the next step; or, if it hangs, the next tick."""
        dials = len(shard.dials)  # one for any purpose may yet end up idle, so they count
        min_idle = self.config.min_idle
        while len(shard.dials) == dials and shard.idle_count + shard.reserved < min_idle:
            if not self._top_up(shard, Purpose.REFILL):
                return

    @property
    def open(self) -> int:
        return self._registry.open - self._registry.closing

    def awaited(self) -> int:
        """How many more dials a call of `wait` needs."""
        return self._shortfall() if now() < self.awaited_until else 0

    def keep_total(self) -> None:
        health, moment = self._dialer.health, now()
        awaited = moment < self.awaited_until
        failing = health.full or (health.failure and moment < health.failed_at + TOTAL_PAUSE)
        pausing = not awaited and (failing or moment < self._total_after)
        if self._shortfall() <= 0 or self._queue.queued or pausing or not self.in_use:
            return
        for shard in self._shards_for_total():
            while self._shortfall() > 0 and shard.try_grow():
                one_at_a_time = health.failure is not None and self._dialer.in_flight
                if one_at_a_time or not self._dialer.try_dial(shard, Purpose.TOTAL, needed=awaited):
                    shard.shrink()
                    self._total_after = moment + TOTAL_PAUSE * (self._dialer.room > 0)
                    return
                self._registry.add_shard(shard)

    def retire_surplus(self) -> None:
        """With a `min_total`, this and not the engine applies `idle_timeout`."""
        config = self.config
        if not config.min_total or config.idle_timeout is None:
            return
        connections = [each for each in self._registry.connections() if not each.retired_as]
        surplus = (
            sum(each.state != ConnectionState.CLOSING for each in connections) - config.min_total
        )
        cutoff = now() - config.idle_timeout
        expired = [each for each in connections if each.is_idle and each.idle_since <= cutoff]
        for connection in sorted(expired, key=lambda each: each.idle_since)[: max(surplus, 0)]:
            connection.retire("expired_by_idleness")

    def _shortfall(self) -> int:
        return self.config.min_total - self.open - self._dialer.in_flight

    def _shards_for_total(self) -> list[Shard]:
        if self.common is not None:
            return [self.common]
        return [
            s for s in self._registry.shards() if s.loop and s.loop.is_running() and not s.ended
        ]

    def _top_up(self, shard: Shard, purpose: Purpose) -> bool:
        """Find or dial one more idle connection for a shard, if nobody else needs it."""
        # The room is claimed first, because the owner may be unparking into it without the lock.
        if shard.ended or self._queue.queued or not shard.try_grow():
            return False
        if (connection := self._idle.pop_common(shard)) is not None:
            self._idle.push(shard, connection)
        elif (dial := self._dialer.try_dial(shard, purpose, needed=False)) is not None:
            shard.top_up = dial
        else:
            shard.shrink()
            return False
        return True
