"""The public handle on a pool's ring."""

from .._config import count
from .._engine import Ring

MAX_CAPACITY = 65_536  # the ring is allocated whole, at the start


class Reservoir:
    """A bounded, lock-free queue through which a pool's threads share idle connections.

    A shard that already holds `min_idle` connections parks its returns here, and a shard with none
    takes the oldest before it dials. A reservoir belongs to one pool.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = count("capacity", capacity, least=1)
        if self._capacity > MAX_CAPACITY:
            raise ValueError(f"capacity must be at most {MAX_CAPACITY}, not {self._capacity}")
        self._unclaimed = [Ring(self._capacity)]  # popping it is the claim

    @property
    def capacity(self) -> int:
        """How many connections it can hold."""
        return self._capacity

    def _claim(self) -> Ring:
        try:
            return self._unclaimed.pop()
        except IndexError:
            raise ValueError("this reservoir belongs to another pool: make one for each") from None

    def __repr__(self) -> str:
        return f"Reservoir({self._capacity})"
