"""Gives up the connections that a budget, a resize or a full backend wants back.

It also tells a budget what the pool needs. Guarded by the pool's lock.
"""

from math import inf

from .._engine import now
from .._engine.states import ConnectionState
from .backend import JITTER, Backend, entropy
from .connection import Connection
from .idle import IdleSet
from .limiter import Limiter, Obstacle
from .registry import Registry
from .replenish import Replenisher
from .share import Demand

IDLE_WHEN_FULL = 1.0
"""The `idle_timeout` while the backend is full."""

YIELD_WHEN_FULL = 5.0
"""Seconds after which a pool that is still being refused gives up one connection.

Otherwise a process that has none would starve for as long as the others stayed busy.
"""

UNNEEDED_AFTER = 0.25
"""Seconds after which an idle connection, or a peak of waiters, no longer counts as a need."""

STUCK_AFTER = 0.15
"""Seconds with no return, or in one close, after which others should not count on this pool."""

RESTING_AFTER = 0.02
"""Seconds of idleness after which its last connection may go to a pool that has none."""


class Shrinker:
    def __init__(
        self,
        registry: Registry,
        backend: Backend,
        limiter: Limiter,
        idle: IdleSet,
        replenisher: Replenisher,
    ) -> None:
        self.active = False  # `run` may have work, even with a healthy backend
        self.given_up = 0  # the number of the last connection to be left to other processes
        self._registry, self._backend, self._limiter, self._idle = registry, backend, limiter, idle
        self._replenisher, self._queue = replenisher, registry.queue
        self._target = inf  # the budget's
        # The connections that are to close when they come back, and when each would have expired.
        self._marked: dict[int, float] = {}
        self._closing_since: dict[int, float] = {}
        self._hung = 0  # of those closes
        self._peak, self._peak_until = 0, -inf
        self._turned_away_until, self._yield_at = -inf, inf
        self._progress, self._progress_at = (0, 0), -inf

    def meet(self, target: float) -> None:
        self._target, self.active = target, True

    def make_way(self) -> None:
        """While the backend is full: close what is idle, and now and then a busy connection."""
        self._idle.reap_all()
        leased = [c for c in self._registry.connections() if c.state == ConnectionState.LEASED]
        if self._yield_at == inf or not self._registry.open:
            self._yield_at = now() + YIELD_WHEN_FULL * entropy.uniform(1, JITTER)
        elif now() >= self._yield_at and self._backend.failure and self._queue.pending and leased:
            busiest = max(leased, key=lambda each: each.uses)  # it is likely to be back soon
            busiest.retire()
            self.given_up, self._yield_at = busiest.number, inf

    def ask_budget(self, *, for_a_leaver: bool = False) -> None:
        """A caller who is about to leave unserved will not be there when the budget looks."""
        if (share := self._limiter.share) is None:
            return
        # If nothing is in a waiter's way, the budget refused it a moment ago, and that has lapsed.
        first, refused = self._queue.first_queued(), self._limiter.cap is Obstacle.BUDGET
        lapsed = first and self._limiter.obstacle(first.shard) in (None, Obstacle.BUDGET)
        if (refused or lapsed) and (wanted := self._wanted()):
            if for_a_leaver:
                self._note_need(self._kept() + wanted)
                self._turned_away_until = now() + UNNEEDED_AFTER
            share.ask()

    def demand(self) -> Demand:
        moment, connections = now(), self._registry.connections()
        self._closing_since = {
            each.number: self._closing_since.get(each.number, moment)
            for each in connections
            if each.state == ConnectionState.CLOSING
        }
        self._hung = sum(moment - since > STUCK_AFTER for since in self._closing_since.values())
        kept = self._kept() + self._hung
        idle_for = [moment - each.idle_since for each in connections if each.is_idle]
        if wanted := self._wanted():
            self._note_need(kept + wanted)
        used = kept - sum(seconds > UNNEEDED_AFTER for seconds in idle_for)
        progress = self._limiter.in_use, sum(each.uses for each in connections)
        if progress != self._progress or idle_for:
            self._progress, self._progress_at = progress, moment
        peak = self._peak if moment < self._peak_until else 0
        if not wanted and moment >= self._turned_away_until:
            peak = min(peak, kept)  # callers who have all been served are no reason to take more
        return Demand(
            kept=kept,
            need=max(used, peak),
            waiting=self._queue.queued,
            stuck=kept > 0 and moment - self._progress_at > STUCK_AFTER,
            resting=sum(seconds > RESTING_AFTER for seconds in idle_for) == kept,
        )

    def run(self) -> bool:
        """Close idle connections down to the limits. True if the next to come back must go too."""
        config, flags, full = self._registry.config, self._registry.flags, self._backend.full
        usual = inf if config.min_total else config.idle_timeout or inf
        flags.idle_timeout = min(usual, IDLE_WHEN_FULL) if full else usual
        self._yield_at = self._yield_at if full else inf
        if self._limiter.share is not None:
            self._limiter.share.set_floor(config.min_total)
        if self._excess() > 0:
            flags.busy = True  # and then look, so that no return slips into a cache unseen
        while self._excess() > 0 and self._idle.close_one("yielded"):
            pass
        owes = self._excess() > 0
        for connection in self._registry.connections() if owes or self._marked else ():
            if owes:
                self._mark(connection)
            elif connection.number in self._marked and connection.retired_as == "yielded":
                connection.expires, connection.retired_as = self._marked[connection.number], None
        if owes:
            self._limiter.make_room(owed=True)
        else:
            self._marked.clear()
        self.active = owes or full or self._target < inf
        return owes

    def _mark(self, connection: Connection) -> None:
        """Not one that has yet to serve the caller who waited for it."""
        if connection.uses and not connection.retired_as:
            self._marked[connection.number] = connection.expires
            connection.retire("yielded")

    def _kept(self) -> int:
        return self._limiter.in_use - self._registry.closing

    def _excess(self) -> float:
        hung = min(self._hung, self._registry.closing)  # in the budget's eyes, those are kept
        return self._kept() - min(self._target - hung, self._registry.config.max_total or inf)

    def _wanted(self) -> int:
        """How many more connections the pool would open now, but for its budget."""
        callers = self._queue.queued if self._queue.first_queued() else 0
        most = int(not self._limiter.has_its_share) if self._backend.paced else inf
        room = self._limiter.room + self._registry.closing
        return int(max(min(max(callers, self._replenisher.awaited()), room, most), 0))

    def _note_need(self, need: int) -> None:
        if need >= self._peak or now() >= self._peak_until:
            self._peak, self._peak_until = need, now() + UNNEEDED_AFTER
