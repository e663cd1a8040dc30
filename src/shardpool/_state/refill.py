"""Keeps a shard at `min_idle`, for `warm()` and for the reaper."""

from dataclasses import dataclass

from .._engine import WaitQueue
from .dialer import Dialer
from .idle import IdleSet
from .shard import Purpose, Shard
from .waiter import Completion, Waiter


@dataclass(eq=False)
class Refiller:
    """Guarded by the pool's lock."""

    _min_idle: int
    _queue: WaitQueue[Waiter]
    _idle: IdleSet
    _dialer: Dialer

    def warm(self, shard: Shard, completion: Completion) -> bool:
        """Take one step towards `min_idle`, and say whether there was one to take."""
        if shard.idle_count >= self._min_idle:
            return False
        stepped = shard.top_up is not None or self._top_up(shard, Purpose.WARM)
        if shard.top_up is not None:
            shard.top_up.warmers.append(completion)
            completion.pending += 1
        return stepped

    def refill(self, shard: Shard) -> None:
        """Start at most one dial. Its end takes the next step; or, if it hangs, the next tick."""
        dials = len(shard.dials)  # one for any purpose may yet end up idle, so they count
        while len(shard.dials) == dials and shard.idle_count + shard.reserved < self._min_idle:
            if not self._top_up(shard, Purpose.REFILL):
                return

    def _top_up(self, shard: Shard, purpose: Purpose) -> bool:
        """Find or dial one more idle connection for a shard, if nobody else needs it."""
        # The room is claimed first, because the owner may be unparking into it without the lock.
        if shard.ended or self._queue.queued or not shard.try_grow():
            return False
        if (connection := self._idle.pop_common(shard)) is not None:
            self._idle.push(shard, connection)
        elif (dial := self._dialer.try_dial(shard, purpose)) is not None:
            shard.top_up = dial
        else:
            shard.shrink()
            return False
        return True
