"""The errors with which a pool turns a caller away. Each says why, and none quotes a manager."""

from .._config import Config
from .._errors import PoolClosed, PoolTimeout, TooManyWaiters
from .records import Ticket
from .stats import Ledger


class Refusals:
    """All but `closed` read the books, so they need the pool's lock."""

    def __init__(self, config: Config, ledger: Ledger) -> None:
        self._config = config
        self._ledger = ledger

    def closed(self) -> PoolClosed:
        return PoolClosed(f"pool {self._config.name!r} is closed")

    def too_many(self, ticket: Ticket) -> TooManyWaiters:
        return TooManyWaiters(
            f"pool {self._config.name!r} already has max_waiters={self._config.max_waiters} "
            f"callers waiting ({self._limit(ticket)})"
        )

    def phase(self, ticket: Ticket) -> str:
        """What a ticket is doing."""
        if ticket.checking:
            return "checking a connection"
        if ticket.errand is None:
            return f"waiting for a connection: {self._limit(ticket)}"
        return "waiting for another loop" if ticket.errand.fetches else "dialling"

    def timeout(self, phase: str, *, parked: int, waiting: int) -> PoolTimeout:
        ledger = self._ledger
        counts = (
            f"{len(ledger.entries)} open, {parked} parked, "
            f"{ledger.connecting} dialling, {waiting} more waiting"
        )
        cause = ledger.dial_error
        hint = f"; the last dial raised {type(cause).__name__}" if cause is not None else ""
        error = PoolTimeout(f"pool {self._config.name!r} timed out {phase} ({counts}){hint}")
        error.__cause__ = cause
        return error

    def _limit(self, ticket: Ticket) -> str:
        """Which limit keeps a queued ticket waiting."""
        shard = ticket.shard
        option = self._ledger.limit_for(shard)
        reached = f"{option}={getattr(self._config, option)} reached"
        held = shard.size - shard.reserved - shard.idle_count
        if held and option != "max_connecting":
            return f"{reached}, and this thread holds {held} of them"
        return reached
