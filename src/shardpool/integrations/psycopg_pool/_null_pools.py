"""The pools that keep no connection: they only limit how many are open, and configure them."""

from collections.abc import Callable
from typing import Any

from shardpool.adapters import Steps, from_text

from . import _theirs
from ._base import StandIn
from ._pools import A, AsyncConnectionPool, C, ConnectionPool

_LINGER = 1.0  # for a connection whose caller gave up just before it came


class _KeepsNone(StandIn[Any]):
    def __init__(
        self,
        conninfo: str | Callable[[], Any] = "",
        *,
        min_size: int = 0,
        max_size: int | None = None,
        max_idle: float | None = 600.0,
        **options: Any,
    ) -> None:
        """The arguments are psycopg_pool's, where a `max_size` of 0 or None is no limit."""
        self._max_idle = max_idle
        ours = {"max_total": _cap(min_size, max_size), "idle_timeout": _LINGER}
        super().__init__(conninfo, min_size=0, **(ours | options))

    @property
    def max_size(self) -> int:  # type: ignore[override]
        """The cap for the process, or 0 if there is none."""
        return self._pool.config.max_total or 0

    @property
    def max_idle(self) -> float | None:  # type: ignore[override]
        """As it was given. It has no effect."""
        return self._max_idle

    def _resize(self, min_size: int, max_size: int | None) -> Steps[None]:
        yield self._pool.resize(max_total=_cap(min_size, max_size))

    def _await_connections(self, timeout: float) -> Steps[None]:
        lease = yield self._pool.acquire(timeout)
        yield lease.discard()

    def _take_back(self, lease: Any) -> object:
        return lease.release() if self._pool.metrics().waiting else lease.discard()


class NullConnectionPool(_KeepsNone, ConnectionPool[C], _theirs.NullConnectionPool):
    """Opens a connection for each borrower, and closes it afterwards unless another is waiting."""


class AsyncNullConnectionPool(_KeepsNone, AsyncConnectionPool[A], _theirs.AsyncNullConnectionPool):
    """The same for coroutines."""


def _cap(min_size: object, max_size: object) -> Any:
    if from_text("min_size", min_size) != 0:
        raise ValueError("min_size must be 0, as this pool keeps no connection")
    return from_text("max_size", max_size) or None
