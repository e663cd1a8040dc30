"""Starts the dials that no acquire has asked for. Guarded by the pool's lock.

They keep each shard at `min_idle` and the pool at `min_total`, and probe a backend that is failing.
All give way to waiters, and all follow the backend's one back-off, `needs_rest`.
"""

from contextvars import Context
from math import inf

from .._engine import now
from .._engine.states import ConnectionState
from .backend import Backend
from .connection import Mobility
from .idle import IdleSet
from .limiter import Limiter
from .registry import Registry
from .shard import Shard
from .waiter import PATIENCE, Dial, Purpose

BUDGET_PAUSE = 1.0
"""Seconds between tries for `min_total` that cannot start a dial, unless someone waits."""


class Replenisher:
    def __init__(
        self, registry: Registry, backend: Backend, limiter: Limiter, idle: IdleSet
    ) -> None:
        self.common: Shard | None = None  # a `Pool`'s shard with no thread, from which all may take
        self._registry, self._backend, self._limiter, self._idle = registry, backend, limiter, idle
        self._awaited_until = -inf  # a call of `wait` is under way
        self._paused_until = -inf

    def warm(self, shard: Shard, context: Context) -> Dial | bool:
        """Take one step towards `min_idle`. Gives its dial, or else whether there was a step."""
        registry = self._registry
        if shard.idle_count >= registry.config.min_idle:
            return False
        given_up = now() - (registry.config.acquire_timeout or inf)
        for dial in registry.dials:
            tops_up = dial.purpose in (Purpose.WARM, Purpose.REFILL)
            if tops_up and dial.shard is shard and dial.started > given_up:
                dial.purpose = Purpose.WARM
                return dial
        return self._top_up(shard, Purpose.WARM, context)

    def refill(self, shard: Shard) -> None:
        """Start at most one dial. Its end takes the next step; or, if it hangs, the next tick."""
        # A dial for any purpose may yet end up idle, so they all count.
        while shard.idle_count + shard.reserved < self._registry.config.min_idle:
            if self._backend.needs_rest() or self._top_up(shard, Purpose.REFILL) is not True:
                return

    def await_total(self) -> bool:
        """Say whether `min_total` are open. If not, a caller is waiting for them."""
        self._idle.reap_all()  # what has been retired does not count
        ready = self._registry.usable >= self._registry.config.min_total
        self._awaited_until = -inf if ready else now() + PATIENCE
        return ready

    def stop_awaiting(self) -> None:
        self._awaited_until = -inf

    def awaited(self) -> int:
        """How many more dials a call of `wait` needs."""
        return self._shortfall() if now() < self._awaited_until else 0

    def keep_total(self) -> None:
        backend, awaited = self._backend, now() < self._awaited_until
        if self._shortfall() <= 0 or self._registry.queue.queued:
            return
        if not awaited and (backend.needs_rest() or now() < self._paused_until):
            return
        while self._shortfall() > 0 and not (backend.failure and self._registry.dials):
            if not self._dial_anywhere([self.common] if self.common else None, needed=awaited):
                if self._limiter.room > 0 and not backend.paced:  # else a dial's end tries again
                    self._paused_until = now() + BUDGET_PAUSE
                return

    def retire_surplus(self) -> None:
        """With a `min_total`, this and not the engine applies `idle_timeout`."""
        config = self._registry.config
        if not config.min_total or config.idle_timeout is None:
            return
        connections = [each for each in self._registry.connections() if not each.retired_as]
        kept = sum(each.state != ConnectionState.CLOSING for each in connections)
        cutoff = now() - config.idle_timeout
        expired = [each for each in connections if each.is_idle and each.idle_since <= cutoff]
        expired.sort(key=lambda each: each.idle_since)
        for connection in expired[: max(kept - config.min_total, 0)]:
            connection.retire("expired_by_idleness")

    @property
    def probes(self) -> bool:
        """Whether the backend may come back unseen, which would leave its state untrue."""
        backend = self._backend
        may_pass = backend.failure is None or backend.failure.retryable
        may_dial = self._registry.mobility is not Mobility.ONE_THREAD  # else only its owner may
        return backend.state == "failing" and backend.has_answered and may_pass and may_dial

    def probe(self) -> None:
        registry = self._registry
        in_flight = len(registry.dials)  # if one hangs, one more may be spent beside it
        spare = not in_flight or (in_flight == 1 and self._limiter.room > 1)
        if self.probes and spare and not (registry.queue.pending or self._backend.needs_rest()):
            self._dial_anywhere([*registry.shards(), self._backend.failed_shard], needed=False)

    def _shortfall(self) -> int:
        registry = self._registry
        return registry.config.min_total - registry.usable - len(registry.dials)

    def _dial_anywhere(self, shards: list[Shard | None] | None, *, needed: bool) -> bool:
        for shard in filter(None, shards or self._registry.shards()):
            runs = shard.loop is None or (shard.loop.is_running() and not shard.ended)
            if runs and shard.size < shard.max_size:
                return self._limiter.try_dial(shard, Purpose.SPARE, needed=needed) is not None
        return False

    def _top_up(
        self, shard: Shard, purpose: Purpose, context: Context | None = None
    ) -> Dial | bool:
        """Find or dial one more idle connection for a shard, if nobody else needs it."""
        # The room is claimed first, because the owner may be unparking into it without the lock.
        if shard.ended or self._registry.queue.queued or not shard.try_grow():
            return False
        if (connection := self._idle.pop_common(shard)) is not None:
            self._idle.push(shard, connection)
            return True
        shard.shrink()
        return self._limiter.try_dial(shard, purpose, needed=False, context=context) or False
