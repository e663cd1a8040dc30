"""`AsyncPool` and `AsyncLease`: the pool for coroutines."""

from asyncio import _get_running_loop, get_running_loop
from collections.abc import Coroutine, Generator
from math import inf
from types import EllipsisType, TracebackType
from typing import Any, Self, TypeVar

from .._config import Duration
from .._core import lifecycle, returns
from .._core.checkout import checkout, resolve_timeout
from .._core.flow import wait_for
from .._core.records import Outcome
from .._manager import AsyncManager
from .awaiting import AwaitingDriver, LoopShard, drive
from .base import BasePool
from .lease import BaseLease

C = TypeVar("C")


class AsyncLease(BaseLease[C]):
    """The right to use one connection, from `AsyncPool.acquire()`.

    In `async with` it gives the connection, commits on a clean exit, and returns it. A lease is
    one-shot, and may be ended on any loop; the manager is called on the loop that acquired it.
    """

    __slots__ = ()

    async def release(self) -> None:
        """Give the connection back without committing. A second call does nothing."""
        if self._claim() and not self._stow_clean():
            await self._return(False, None)

    async def discard(self) -> None:
        """End the lease and close the connection."""
        if self._claim():
            await drive(returns.discard(self._shard.driver, self))

    async def __aenter__(self) -> C:
        return self.conn

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._claim():
            return
        if kind is not None:
            await self._return(False, kind if error is None else error)
        elif self._shard.driver.hooks.commit is not None or not self._stow_clean():
            await self._return(True, None)

    def _stow_clean(self) -> bool:
        shard = self._shard
        at_home = shard.loop is _get_running_loop()
        return at_home and shard.driver.hooks.reset is None and not self._ops and self._stow()

    async def _return(self, commit: bool, error: object) -> None:
        shard: LoopShard = self._shard
        driver = shard.driver
        if driver.core.guard.defunct():
            return None
        # An interruption calls no hook, and may come from a finalizer, with no loop running.
        interrupted = error is not None and not isinstance(error, Exception)
        if interrupted or shard.loop is _get_running_loop():
            return await drive(returns.give_back(driver, self, commit, error))
        outcome = Outcome(driver.bell())
        outcome.pending = shard.loop.is_running()
        driver.start(
            "return", shard, returns.return_for_another(driver, self, commit, error, outcome)
        )
        await drive(wait_for(driver, None, outcome, inf))
        if outcome.error is not None:
            raise outcome.error
        return None


class Acquiring(Coroutine[Any, Any, AsyncLease[C]]):
    """What `AsyncPool.acquire()` gives: a coroutine for the lease, or the head of `async with`."""

    __slots__ = ("_pool", "_timeout", "_coroutine", "_lease")

    def __init__(self, pool: "AsyncPool[C]", timeout: object) -> None:
        self._pool = pool
        self._timeout = timeout
        self._coroutine: Coroutine[Any, Any, AsyncLease[C]] | None = None

    async def __aenter__(self) -> C:
        pool = self._pool
        self._lease = lease = pool._hit(self._timeout) or await pool._checkout(self._timeout)
        return lease.conn

    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Coroutine[Any, Any, None]:
        return self._lease.__aexit__(kind, error, traceback)

    def __await__(self) -> Generator[Any, None, AsyncLease[C]]:
        return self._started().__await__()

    def send(self, value: Any) -> Any:
        return self._started().send(value)

    def throw(self, *error: Any) -> Any:
        return self._started().throw(*error)

    def close(self) -> None:
        self._started().close()

    def _started(self) -> Coroutine[Any, Any, AsyncLease[C]]:
        if self._coroutine is None:
            self._coroutine = self._pool._acquire(self._timeout)
        return self._coroutine


class AsyncPool(BasePool[AsyncManager[C]]):
    """A connection pool for coroutines: one pool, and one cap, for any number of loops and threads.

    Each loop has its own shard. Connections stay on their loop unless the manager defines `detach`
    and `attach`. Every call may be cancelled at any await without losing a place.
    """

    _manager_type = AsyncManager
    _driver_type = AwaitingDriver
    _driver: AwaitingDriver

    def acquire(self, timeout: Duration | EllipsisType | None = ...) -> Acquiring[C]:
        """Get a connection with `async with pool.acquire() as conn`, or a lease with `await`.

        `timeout` and the errors are those of `Pool.acquire`.
        """
        return Acquiring(self, timeout)

    async def warm(self) -> None:
        """Fill the running loop's shard to `min_idle`, as `Pool.warm` does a thread's."""
        await drive(lifecycle.warm(self._driver, self._shard()))

    async def close(self, wait: Duration | None = None) -> bool:
        """Close the pool, as `Pool.close` does. Each loop closes its own connections."""
        driver, patience = self._driver, lifecycle.resolve_wait(wait)
        return await drive(lifecycle.close(driver, driver.current_shard(), patience))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self.close()

    def _shard(self) -> LoopShard:
        driver, loop = self._driver, get_running_loop()
        return driver.shards.get(loop) or driver.new_shard(AsyncLease, loop)

    def _hit(self, timeout: object) -> AsyncLease[C] | None:
        """A lease, if one can be had with no await and no lock."""
        driver = self._driver
        if timeout is not ...:
            resolve_timeout(driver, timeout)
        if driver.hooks.recycle is not None or driver.config.leak_timeout is not None:
            return None
        lease: AsyncLease[C] | None = self._shard().lend()
        if lease is None or lease._hand_out():
            return lease
        driver.core.discard(lease, False, None)  # it has expired
        return None

    def _checkout(self, timeout: object) -> Coroutine[Any, Any, AsyncLease[C]]:
        driver = self._driver
        return drive(checkout(driver, self._shard(), resolve_timeout(driver, timeout)))

    async def _acquire(self, timeout: object) -> AsyncLease[C]:
        return self._hit(timeout) or await self._checkout(timeout)
