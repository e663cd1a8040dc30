"""What becomes of waiters when a dial fails or is slow. Guarded by the pool's lock.

The rule: a dial fails a caller only if no later dial, and no other connection, is likely to serve.
"""

from dataclasses import dataclass, field
from math import inf

from .._engine import SharedFlags, WaitQueue, now
from .._engine.states import ConnectionState, WaiterState
from .connection import Mobility
from .dialer import Dialer
from .dispatch import Dispatcher
from .health import Failure
from .limiter import Permit
from .registry import Registry
from .shard import Dial, Purpose
from .waiter import PATIENCE, Waiter

RETURNS_EXPECTED_FOR = 5.0
"""Seconds without a sign of life after which leased connections no longer count as coming back."""


@dataclass(eq=False)
class Fallback:
    _mobility: Mobility
    _flags: SharedFlags
    _queue: WaitQueue[Waiter]
    _dialer: Dialer
    _dispatcher: Dispatcher
    _registry: Registry
    _answers_until: float = -inf  # the latest failure is news to callers who came before this
    _lost_at: float = -inf  # when a check last found a connection dead
    _returns_until: float = -inf
    _uses: dict[Permit, int] = field(default_factory=dict)  # as last seen

    def connection_lost(self) -> None:
        self._lost_at = now()

    def dial_failed(self, dial: Dial, failure: Failure) -> bool:
        """Decide for the dial's waiter, and for those that it speaks for. True if any is told."""
        health, pacer, waiter = self._dialer.health, self._dialer.pacer, dial.waiter
        latest = health.failure is failure
        if latest:
            self._answers_until = max(dial.started, pacer.last_stuck_start())
            if health.failures == 1:
                went_away = failure.retryable and now() - self._lost_at < RETURNS_EXPECTED_FOR
                self._returns_until = -inf if went_away else now() + RETURNS_EXPECTED_FOR
                self._uses = self._count_uses()
        told = False
        if waiter is not None and dial.purpose is Purpose.CALLER:
            told = self._own_dial_failed(waiter, failure)
        elif waiter is not None:
            self._dispatcher.enqueue(waiter)
        if latest and (pacer.active or pacer.last_stuck_start() > -inf):
            self._dispatcher.run()  # first, what is idle
            told |= self._share(failure)
        return told

    def look_again(self, waiter: Waiter) -> None:
        """For a waiter whose own dial is slow, or has failed for good."""
        dial, failure = waiter.source, waiter.failure
        if self._dispatcher.steal_for(waiter):
            return
        waiter.patient_until = now() + PATIENCE
        if isinstance(dial, Dial):
            if dial in self._dialer.pacer.stuck():
                self._dispatcher.dial_for(waiter)
        elif (
            failure is None or self._dialer.health.failure is None or self._could_be_served(waiter)
        ):
            self._dispatcher.enqueue(waiter)
        else:
            waiter.refuse(failure.error)

    def review_hang(self) -> None:
        """Once a dial has timed out, one that hangs too answers its callers with that error."""
        failure, stuck_start = self._dialer.health.failure, self._dialer.pacer.last_stuck_start()
        if failure is not None and failure.retryable and stuck_start > self._answers_until:
            self._answers_until = stuck_start
            self._share(failure)

    def explains_timeout(self, waiter: Waiter) -> BaseException | None:
        """The dial error that is the reason for this waiter's timeout, if one is."""
        failure = self._dialer.health.failure
        if failure is None or waiter.state == WaiterState.CHECKING or not self._concerns(waiter):
            return None
        return None if self._could_be_served(waiter, for_good=failure.full) else failure.error

    def answer_is_near(self, waiter: Waiter) -> bool:
        """Whether the next dial will serve this waiter or fail it, so that it is no queue's."""
        health = self._dialer.health
        return (
            health.failure is not None
            and self._dialer.obstacle(waiter.shard) == "backend"
            and not health.will_retry(health.failure)
            and not self._could_be_served(waiter)
        )

    def _own_dial_failed(self, waiter: Waiter, failure: Failure) -> bool:
        waiter.await_a_return(failure)
        if self._dispatcher.steal_for(waiter):
            return False
        if not waiter.queues:
            waiter.refuse(failure.error)
        elif self._dialer.health.will_retry(failure):
            self._dispatcher.enqueue(waiter)
        elif not (self._could_be_served(waiter) or self._another_dial_may_serve(waiter)):
            waiter.refuse(failure.error)
        return waiter.state == WaiterState.REFUSED

    def _share(self, failure: Failure) -> bool:
        """Under pacing one dial answers for many, or a crowd would wait its turns to fail."""
        retrying, told = self._dialer.health.will_retry(failure), False
        stuck_start = self._dialer.pacer.last_stuck_start()
        for shard in self._registry.shards():
            waiters = [
                waiter
                for waiter in self._queue.all_in(shard)
                if (waiter.state == WaiterState.QUEUED or waiter.since <= stuck_start)
                and not (retrying and waiter.queues)
                and self._concerns(waiter)
            ]
            could_be_served = bool(waiters) and self._could_be_served(waiters[0])
            for waiter in waiters:
                if not (could_be_served and waiter.queues):
                    waiter.refuse(failure.error, shared=True)
                    told = True
        return told

    def _concerns(self, waiter: Waiter) -> bool:
        """Whether the latest failure is of a dial that this waiter could have made itself."""
        shard = waiter.shard
        return waiter.since <= self._answers_until and shard.size - shard.reserved < shard.max_size

    def _another_dial_may_serve(self, waiter: Waiter) -> bool:
        """A backend that is nearly full refuses some of a burst before it has admitted the rest."""
        dials = self._dialer.pacer.dials if self._mobility.movable else waiter.shard.dials
        return any(map(self._dialer.pacer.is_young, dials))

    def _could_be_served(self, waiter: Waiter, *, for_good: bool = False) -> bool:
        """Whether the pool has a connection that `waiter` can use, and that is or will be free."""
        moment, uses = now(), self._count_uses()
        if any(count > self._uses.get(permit, count) for permit, count in uses.items()):
            self._returns_until = moment + RETURNS_EXPECTED_FOR
        self._uses = uses
        for connection in self._registry.connections():
            in_reach = self._mobility.movable or connection.home == waiter.shard.id
            if not in_reach or connection.state == ConnectionState.CLOSING:
                continue
            if connection.state != ConnectionState.LEASED:
                if self._flags.usable(connection, moment):
                    return True
            elif (for_good or moment < self._returns_until) and self._can_return(connection.home):
                return True
        return False

    def _can_return(self, shard_id: int) -> bool:
        """A thread that is waiting in an acquire returns nothing meanwhile."""
        shard = self._registry.shard(shard_id)
        return self._mobility.on_loops or shard is None or not shard.waiting

    def _count_uses(self) -> dict[Permit, int]:
        return {each.permit: each.uses for each in self._registry.connections()}
