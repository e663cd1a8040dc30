"""A pool for the libraries whose own pools can be emptied and then used again."""

from collections.abc import Callable
from typing import Generic, TypeVar

from shardpool import Lease, Pool, PoolClosed

C = TypeVar("C")

_CLOSE_TIMEOUT = 5.0


class Renewable(Generic[C]):
    """Lends from `current`, which `renew` replaces. No borrower sees the old pool close."""

    def __init__(self, make: Callable[[], Pool[C]]) -> None:
        self._make = make
        # Replaced whole by `renew`, with no lock since finalizers call that. Of two renewals at
        # once, one pool is dropped rather than closed, which also frees its connections.
        self.current = make()

    def acquire(self) -> Lease[C]:
        while True:
            pool = self.current
            try:
                return pool.acquire()
            except PoolClosed:
                if pool is self.current:
                    raise

    def renew(self) -> None:
        """Close the idle connections, and the leased ones as they return."""
        fresh = self._make()
        old, self.current = self.current, fresh
        metrics = old.metrics()
        old.close(wait=_CLOSE_TIMEOUT if metrics.live == metrics.idle else 0)
