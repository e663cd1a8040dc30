"""The checkout that finds a good connection at hand."""

from datetime import timedelta
from types import EllipsisType
from typing import Any, Generic, TypeVar

from .base import now

L = TypeVar("L")

LONGEST_PLAIN = 1_000_000
"""Seconds that every platform can wait for."""


def forget_shards() -> None:
    """Drop every thread's remembered shards. This engine remembers none."""


def _plain(timeout: Any) -> bool:
    """Whether a timeout is valid as it stands. The slow path converts or refuses the rest."""
    return timeout is None or (type(timeout) in (float, int) and 0 <= timeout <= LONGEST_PLAIN)


class PoolBase(Generic[L]):
    def acquire(self, timeout: float | timedelta | EllipsisType | None = ...) -> L:
        """Return a lease on a connection, to use in a `with` block or to `release()`.

        `timeout` overrides `acquire_timeout`; None waits for ever, and 0 never waits. Raises
        `PoolTimeout`, `PoolClosed`, `TooManyWaiters`, or whatever this call's own dial raised.
        """
        shard = self._shard()
        lease = shard.lend() if shard.direct and (timeout is ... or _plain(timeout)) else None
        if lease is None:
            return self._checkout(timeout, None, None, None)
        moment = now()
        if shard.recycle is not None and shard.gate.usable(lease._entry, moment):
            time_left = shard.timeout if timeout is ... else timeout
            try:
                shard.recycle(lease._entry.conn, lease._meta(time_left, moment))
            except BaseException as error:
                return self._checkout(timeout, lease, error, moment)
        if lease._hand_out(moment):
            return lease  # type: ignore[no-any-return]
        return self._checkout(timeout, lease, None, moment)

    def _shard(self) -> Any:
        """The calling thread's shard, made on first need."""
        raise NotImplementedError

    def _checkout(
        self, timeout: Any, lease: L | None, error: BaseException | None, started: float | None
    ) -> L:
        """Do the rest. `lease` has expired, or else its `recycle` raised `error`."""
        raise NotImplementedError
