"""The hit path of `async with pool.acquire()`."""

from collections.abc import Coroutine
from types import CoroutineType, TracebackType
from typing import Any, Generic, TypeVar

from ..._errors import PoolError
from .lease import LeaseBase
from .pool import PoolBase, checkout

C = TypeVar("C")


class AcquiringBase(Generic[C]):
    __slots__ = ("_pool", "_unstarted", "_lease")

    def __init__(self, pool: PoolBase[Any], timeout: object) -> None:
        self._pool = pool
        self._unstarted = [timeout]  # popping it is the claim on the one checkout

    async def __aenter__(self) -> C:
        started = self._start()
        return await self._enter(started) if type(started) is CoroutineType else self._hold(started)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (rest := self._lease._end(kind if error is None else error)) is not None:
            await rest

    def _start(self) -> Any:
        """A lease, or a coroutine that gives one and must be awaited at once."""
        try:
            timeout = self._unstarted.pop()
        except IndexError:
            raise PoolError("this acquire() has been used: call it once for each use") from None
        return checkout(self._pool, timeout)

    def _hold(self, lease: LeaseBase[C, Any]) -> C:
        self._lease = lease
        return lease.conn

    async def _enter(self, checkout: Coroutine[Any, Any, LeaseBase[C, Any]]) -> C:
        """Finish `__aenter__` on the slow path."""
        raise NotImplementedError
