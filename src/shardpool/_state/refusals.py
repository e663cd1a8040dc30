"""The errors with which a pool turns a caller away. Each says why, and none quotes a manager."""

from dataclasses import dataclass

from .._config import Config
from .._engine.states import WaiterState
from .._errors import PoolClosed, PoolTimeout, TooManyWaiters
from .dialer import Dialer
from .limiter import BudgetShare
from .registry import Registry
from .shard import Shard, Transfer
from .waiter import Waiter


@dataclass(eq=False)
class Refusals:
    """All but `closed` need the pool's lock."""

    config: Config
    _dialer: Dialer
    _registry: Registry
    _share: BudgetShare | None

    def closed(self) -> PoolClosed:
        return PoolClosed(f"pool {self.config.name!r} is closed")

    def too_many(self, shard: Shard) -> TooManyWaiters:
        return TooManyWaiters(
            f"pool {self.config.name!r} already has max_waiters={self.config.max_waiters} "
            f"callers waiting ({self._limit(shard)})"
        )

    def phase(self, waiter: Waiter) -> str:
        if waiter.state == WaiterState.CHECKING:
            return "checking a connection"
        if waiter.state == WaiterState.QUEUED:
            return f"waiting for a connection: {self._limit(waiter.shard)}"
        return "waiting for another loop" if isinstance(waiter.source, Transfer) else "dialling"

    def timeout(self, phase: str, *, parked: int, waiting: int) -> PoolTimeout:
        counts = (
            f"{self._registry.open} open, {parked} parked, "
            f"{self._dialer.in_flight} dialling, {waiting} more waiting"
        )
        cause = failure.error if (failure := self._dialer.health.failure) else None
        hint = f"; the last dial raised {type(cause).__name__}" if cause is not None else ""
        error = PoolTimeout(f"pool {self.config.name!r} timed out {phase} ({counts}){hint}")
        error.__cause__ = cause
        return error

    def not_ready(self, open_now: int) -> str:
        phase = f"with {open_now} of min_total={self.config.min_total} open"
        # A refusal lapses between looks, so the budget is also the cause if no dial is.
        dialling = self._dialer.in_flight or self._dialer.health.failure is not None
        if self._share and (self._share.refused or not dialling):
            return f"{phase}: budget={self.config.budget} reached"
        return phase

    def _limit(self, shard: Shard) -> str:
        option = self._dialer.obstacle(shard) or ("budget" if self._share else "max_size")
        if option == "backend":
            return f"the backend is {'full' if self._dialer.health.full else 'not answering dials'}"
        reached = f"{option}={getattr(self.config, option)} reached"
        if option == "budget":
            trouble = self._share and self._share.trouble
            return f"{reached}{f' ({trouble})' if trouble else ''}"
        held = shard.size - shard.reserved - shard.idle_count
        if held and option != "max_connecting":
            return f"{reached}, and this thread holds {held} of them"
        return reached
