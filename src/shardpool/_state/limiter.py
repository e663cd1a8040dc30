"""May another connection be opened? Guarded by the pool's lock."""

from math import inf

from .._config import Config


class Permit:
    """A place under the pool's limit, held from before a dial until after the close."""

    __slots__ = ("_limiter",)

    def __init__(self, limiter: "Limiter") -> None:
        self._limiter: Limiter | None = limiter

    def release(self) -> None:
        """Give the place back. The transition that does so ends by offering it to the waiters."""
        limiter, self._limiter = self._limiter, None
        if limiter is None:
            raise RuntimeError("a permit was released twice")
        limiter.in_use -= 1


class Limiter:
    def __init__(self, config: Config) -> None:
        self.in_use = 0  # the most that the backend may be seeing from this pool
        self._max_total = config.max_total or inf

    @property
    def full(self) -> bool:
        return self.in_use >= self._max_total

    @property
    def room(self) -> float:
        return self._max_total - self.in_use

    def try_acquire(self) -> Permit | None:
        if self.full:
            return None
        self.in_use += 1
        return Permit(self)
