"""Tells a budget what the pool needs, and gives up what a budget or a resize has taken away.

Guarded by the pool's lock.
"""

from dataclasses import dataclass, field
from math import inf

from .._engine import SharedFlags, WaitQueue, now
from .._engine.states import ConnectionState
from .connection import Connection
from .dialer import Dialer
from .idle import IdleSet
from .limiter import Claim, Limiter, Permit
from .refill import Refiller
from .registry import Registry
from .waiter import Waiter

UNNEEDED_AFTER = 0.25
"""Seconds after which an idle connection, or a peak of waiters, no longer counts as a need."""

STUCK_AFTER = 0.15
"""Seconds with no return, or in one close, after which others should not count on this pool."""

RESTING_AFTER = 0.02
"""Seconds of idleness after which its last connection may go to a pool that has none."""


@dataclass(eq=False)
class Shrinker:
    _flags: SharedFlags
    _queue: WaitQueue[Waiter]
    _limiter: Limiter
    _dialer: Dialer
    _idle: IdleSet
    _refiller: Refiller
    _registry: Registry
    target: float = inf  # the budget's
    # The connections that are to close when they come back, and when each would have expired.
    _marked: dict[Permit, float] = field(default_factory=dict)
    _closing_since: dict[Permit, float] = field(default_factory=dict)
    _hung: int = 0  # of those closes
    _peak: int = 0
    _peak_until: float = -inf
    _turned_away_until: float = -inf
    _progress: tuple[int, int] = (0, 0)
    _progress_at: float = -inf

    def ask_budget(self, *, for_a_leaver: bool = False) -> None:
        """A caller who is about to leave unserved will not be there when the budget looks."""
        share = self._limiter.share
        if share is not None and self._limiter.obstacle == "budget" and (wanted := self._wanted()):
            if for_a_leaver:
                self._note_need(self._kept() + wanted)
                self._turned_away_until = now() + UNNEEDED_AFTER
            share.ask()

    def claim(self) -> Claim:
        moment, connections = now(), list(self._registry.connections())
        self._closing_since = {
            each.permit: self._closing_since.get(each.permit, moment)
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
        return Claim(
            kept=kept,
            need=max(used, peak),
            waiting=self._queue.queued,
            stuck=kept > 0 and moment - self._progress_at > STUCK_AFTER,
            resting=sum(seconds > RESTING_AFTER for seconds in idle_for) == kept,
        )

    def run(self) -> bool:
        """Close idle connections down to the limits. True if the next to come back must go too."""
        if self._limiter.share is not None:
            self._limiter.share.set_floor(self._limiter.config.min_total)
        if not (self._marked or self.target < inf or self._limiter.room < 0):
            return False
        if self._excess() > 0:
            self._flags.busy = True  # and then look, so that no return slips into a cache unseen
        while self._excess() > 0 and self._idle.close_one("yielded"):
            pass
        owes = self._excess() > 0
        for connection in self._registry.connections() if owes or self._marked else ():
            if owes:
                self._mark(connection)
            elif connection.permit in self._marked and connection.retired_as == "yielded":
                connection.reprieve(self._marked[connection.permit])
        if owes:
            self._dialer.make_room(owed=True)
        else:
            self._marked.clear()
        return owes

    def _mark(self, connection: Connection) -> None:
        """Not one that has yet to serve the caller who waited for it."""
        if connection.uses and not connection.retired_as:
            self._marked[connection.permit] = connection.expires
            connection.retire("yielded")

    def _kept(self) -> int:
        return self._limiter.in_use - self._registry.closing

    def _excess(self) -> float:
        hung = min(self._hung, self._registry.closing)  # in the budget's eyes, those are kept
        return self._kept() - min(self.target - hung, self._limiter.config.max_total or inf)

    def _wanted(self) -> int:
        """How many more connections the pool would open now, but for its budget."""
        callers = self._queue.queued if self._queue.first_queued() else 0
        most = int(not self._dialer.has_its_share) if self._dialer.pacer.active else inf
        room = self._dialer.room + self._registry.closing
        return int(max(min(max(callers, self._refiller.awaited()), room, most), 0))

    def _note_need(self, need: int) -> None:
        if need >= self._peak or now() >= self._peak_until:
            self._peak, self._peak_until = need, now() + UNNEEDED_AFTER
