"""The checkout that finds a good connection at hand."""

from collections.abc import Callable
from datetime import timedelta
from types import EllipsisType
from typing import Any, Generic, TypeVar

from . import clock
from .clock import monotonic, now
from .shard import ShardBase

L = TypeVar("L")

LONGEST_PLAIN = 1_000_000
"""Seconds that every platform can wait for."""


def forget_shards() -> None:
    """Drop every thread's remembered shards. This engine remembers none."""


def read_stacks() -> list[tuple[int, str, int, str]] | None:
    """Each thread's calls, as its id, a file, a line and a function. This engine cannot tell."""
    return None


def _plain(timeout: Any) -> bool:
    """Whether a timeout is valid as it stands. The slow path converts or refuses the rest."""
    return timeout is None or (type(timeout) in (float, int) and 0 <= timeout <= LONGEST_PLAIN)


class PoolBase(Generic[L]):
    def _shard(self) -> ShardBase[Any]:
        """The shard of the calling thread or the running loop, made on first need."""
        raise NotImplementedError

    def _checkout(self, timeout: Any, started: float, lease: Any, trouble: Any, waiter: Any) -> Any:
        """Do the rest. A `lease` has expired, or its `recycle` met `trouble`.

        The native engine may also have begun the wait, and then passes the `waiter`.
        """
        raise NotImplementedError


class BlockingPoolBase(PoolBase[L]):
    def acquire(self, timeout: float | timedelta | EllipsisType | None = ...) -> L:
        """Return a lease on a connection, to use in a `with` block or to `release()`.

        `timeout` overrides `acquire_timeout`; None waits for ever, and 0 never waits. Raises
        `PoolTimeout`, `PoolClosed`, `TooManyWaiters`, or whatever this call's own dial raised.
        """
        shard = self._shard()
        recycle, direct = shard.recycle, shard.direct and (timeout is ... or _plain(timeout))
        lease = shard.lend() if direct and (recycle is None or shard.at_home()) else None
        if lease is None:
            return self._checkout(timeout, now(), None, None, None)  # type: ignore[no-any-return]
        moment, trouble = monotonic() + clock.skew, None  # `now`, without the call
        if recycle is not None and shard.flags.usable(lease._connection, moment):
            time_left: Any = shard.timeout if timeout is ... else timeout  # a plain number
            meta = lease._meta(time_left, moment)
            trouble = shard.call(recycle, lease._connection.conn, meta)
        if trouble is None and lease._hand_out(moment):
            return lease  # type: ignore[no-any-return]
        try:
            return self._checkout(timeout, moment, lease, trouble, None)  # type: ignore[no-any-return]
        finally:
            del lease, trouble  # the error's traceback keeps this frame, and must not hide a leak


checkout: Callable[[Any, Any], Any] = BlockingPoolBase.acquire
"""The same for an `AsyncPool`, whose slow path gives a coroutine."""
