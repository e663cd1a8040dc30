"""Does a caller wait, or fail? And with which words? Needs the pool's lock, and changes nothing.

The rule for dials: one fails a caller only if no later dial, and no other connection, is likely to
serve. No message quotes a manager.
"""

from math import inf

from .._engine import now
from .._engine.states import ConnectionState, WaiterState
from .._errors import PoolTimeout, TooManyWaiters
from .backend import Backend, Failure
from .connection import Connection
from .limiter import Limiter, Obstacle
from .registry import Registry
from .shard import Shard
from .waiter import Dial, Transfer, Waiter

RETURNS_EXPECTED_FOR = 5.0
"""Seconds after which, while dials fail, a lease no longer counts as coming back."""


class Refusals:
    def __init__(self, registry: Registry, backend: Backend, limiter: Limiter) -> None:
        self._registry, self._backend, self._limiter = registry, backend, limiter

    def wait_or_fail(
        self, waiter: Waiter, newcomer: bool, own: Failure | None
    ) -> BaseException | None:
        """The error, or None to wait. `own` is the failure of its dial, if that has just come."""
        backend, queue, shard = self._backend, self._registry.queue, waiter.shard
        failure = own or backend.failure
        if now() >= waiter.deadline:
            explains = failure and (own or self._could_have_made_failed_dial(waiter))
            if failure and explains and not self._could_be_served(shard, failure, failure.full):
                return failure.error
            return self.timeout(self._phase(waiter), waiter)

        hopeless = False
        if failure is not None:
            hopeless = self.is_hopeless(shard, failure)
            if own and not (waiter.queues and (not hopeless or self._another_dial_is_due(shard))):
                return failure.error
            if not own and (hopeless or not waiter.queues) and self._shares_failure(waiter):
                return failure.error

        if waiter.state != WaiterState.QUEUED:
            return None
        awaits_pace = self._limiter.obstacle(shard) is Obstacle.BACKEND
        if not (waiter.queues or awaits_pace) and (
            now() >= waiter.patient_until or (newcomer and not self._place_is_coming(shard))
        ):
            return self.timeout(self._phase(waiter), waiter)
        # If the next dial will either serve a newcomer or fail it, it lengthens no queue.
        if newcomer and queue.queued > queue.max_waiters and not (awaits_pace and hopeless):
            return self._too_many(shard)
        return None

    def is_hopeless(self, shard: Shard, failure: Failure) -> bool:
        return not (self._backend.will_retry(failure) or self._could_be_served(shard, failure))

    def _could_have_made_failed_dial(self, waiter: Waiter) -> bool:
        """Once a dial has timed out, a later one that is stuck counts as having failed too."""
        backend, shard = self._backend, waiter.shard
        stuck_start = backend.stuck_start if backend.failure and backend.failure.retryable else -inf
        return (
            waiter.since < max(backend.failed_start, stuck_start)
            and waiter.state != WaiterState.CHECKING
            and shard.size - shard.reserved < shard.max_size
        )

    def _shares_failure(self, waiter: Waiter) -> bool:
        """While dials are paced one answers for many, or a crowd would wait its turns to fail."""
        backend = self._backend
        held_back = waiter.state == WaiterState.QUEUED and backend.in_trouble
        stuck = waiter.since <= backend.stuck_start
        return (held_back or stuck) and self._could_have_made_failed_dial(waiter)

    def _another_dial_is_due(self, shard: Shard) -> bool:
        """A backend that is nearly full refuses some of a burst before it has admitted the rest."""
        return any(
            (self._registry.mobility.movable or dial.shard is shard)
            and not self._backend.is_slow(dial)
            for dial in self._registry.dials
        )

    def _could_be_served(self, shard: Shard, failure: Failure, however_late: bool = False) -> bool:
        """Whether the pool has a connection that `shard` can use, and that is or will be free."""
        registry, moment = self._registry, now()
        for each in registry.connections():
            if not (registry.mobility.movable or each.home == shard.id):
                continue
            state = each.state  # read once, as hits and returns change it without the lock
            if state == ConnectionState.LEASED:
                expected = however_late or self._is_expected(each, failure)
                if expected and self._holder_can_return(each):
                    return True
            elif state != ConnectionState.CLOSING and registry.flags.usable(each, moment):
                return True
        return False

    def _holder_can_return(self, connection: Connection) -> bool:
        """A thread that is waiting in an acquire returns nothing meanwhile."""
        shard = self._registry.shard(connection.home)
        return self._registry.mobility.on_loops or shard is None or not shard.waiting

    def _is_expected(self, connection: Connection, failure: Failure) -> bool:
        """Not if it is long overdue, nor if it has probably died as a sibling has."""
        backend, since = self._backend, connection.leased_at
        if failure.retryable and since < backend.lost_at > now() - 2 * RETURNS_EXPECTED_FOR:
            return False
        return now() - max(since, backend.first_failed_at) < RETURNS_EXPECTED_FOR

    def _place_is_coming(self, shard: Shard) -> bool:
        registry = self._registry
        if self._limiter.obstacle(shard) is Obstacle.BUDGET and not registry.open:
            return True
        return registry.queue.queued <= registry.closing and shard.size < shard.max_size

    # The words

    def _too_many(self, shard: Shard) -> TooManyWaiters:
        config = self._registry.config
        return TooManyWaiters(
            f"pool {config.name!r} already has max_waiters={config.max_waiters} "
            f"callers waiting ({self._limit(shard)})"
        )

    def timeout(self, phase: str, waiter: Waiter | None = None) -> PoolTimeout:
        registry, failure = self._registry, self._backend.failure
        waiting = registry.queue.queued - bool(waiter and waiter.state == WaiterState.QUEUED)
        counts = (
            f"{registry.open} open, {registry.parked} parked, "
            f"{len(registry.dials)} dialling, {waiting} more waiting"
        )
        hint = f"; the last dial raised {type(failure.error).__name__}" if failure else ""
        error = PoolTimeout(f"pool {registry.config.name!r} timed out {phase} ({counts}){hint}")
        error.__cause__ = failure.error if failure else None
        return error

    def _phase(self, waiter: Waiter) -> str:
        if waiter.state == WaiterState.CHECKING:
            return "checking a connection"
        if waiter.state == WaiterState.QUEUED:
            return f"waiting for a connection: {self._limit(waiter.shard)}"
        if isinstance(source := waiter.source, Transfer):
            return "waiting for another loop"
        awaits_budget = isinstance(source, Dial) and source.awaits_budget
        return "waiting for its budget's answer" if awaits_budget else "dialling"

    def not_ready(self) -> PoolTimeout:
        registry, share = self._registry, self._limiter.share
        phase = f"with {registry.usable} of min_total={registry.config.min_total} open"
        # A budget's refusal lapses between looks, so it is also the cause if no dial is.
        if share and (share.refused or not (registry.dials or self._backend.failure)):
            phase += f": budget={registry.config.budget} reached"
        return self.timeout(phase)

    def _limit(self, shard: Shard) -> str:
        share = self._limiter.share
        obstacle = self._limiter.obstacle(shard) or (
            Obstacle.BUDGET if share else Obstacle.MAX_SIZE
        )
        if obstacle is Obstacle.BACKEND:
            return f"the backend is {'full' if self._backend.full else 'not answering dials'}"
        reached = f"{obstacle}={getattr(self._registry.config, obstacle)} reached"
        if obstacle is Obstacle.BUDGET:
            return f"{reached} ({share.trouble})" if share and share.trouble else reached
        held = shard.size - shard.reserved - shard.idle_count
        if held and obstacle is not Obstacle.MAX_CONNECTING:
            return f"{reached}, and this thread holds {held} of them"
        return reached
