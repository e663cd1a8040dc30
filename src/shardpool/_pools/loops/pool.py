"""`AsyncPool` and `AsyncLease`: the pool for coroutines."""

from asyncio import _get_running_loop, get_running_loop
from collections.abc import Coroutine, Generator
from math import inf
from types import CoroutineType, EllipsisType, TracebackType
from typing import Any, Self, TypeVar

from ..._config import Duration
from ..._core.waiter import Completion
from ..._engine import AcquiringBase, PoolBase, now
from ..._manager import AsyncManager
from ..._runtime.steps import await_steps
from ..base import BasePool
from ..flows import lifecycle, returns
from ..flows.checkout import CHECK_GRACE, checkout, resolve_timeout
from ..lease import BaseLease
from .awaiting import failure_of
from .runner import LoopRunner, LoopShard

C = TypeVar("C")


class AsyncLease(BaseLease[C, LoopShard]):
    """The right to use one connection, from `AsyncPool.acquire()`.

    In `async with` it gives the connection, commits on a clean exit, and returns it. A lease is
    one-shot, and may be ended on any loop; the manager is called on the loop that acquired it.
    """

    __slots__ = ()

    async def release(self) -> None:
        """Give the connection back without committing. A second call does nothing."""
        if (rest := self._release()) is not None:
            await rest

    async def discard(self) -> None:
        """End the lease and close the connection."""
        if self._claim():
            failure = self._renew()
            await await_steps(returns.discard(self._shard.runner, self))
            if failure is not None:
                raise failure

    async def __aenter__(self) -> C:
        return self._enter()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (rest := self._end(kind if error is None else error)) is not None:
            await rest

    async def _return(self, commit: bool, error: object) -> None:
        shard = self._shard
        runner = shard.runner
        if runner.state.lock.defunct():
            return None
        # An interruption calls no hook, and may come from a finalizer, with no loop running.
        interrupted = error is not None and not isinstance(error, Exception)
        if interrupted or shard.loop is _get_running_loop():
            return await await_steps(returns.give_back(runner, self, commit, error))
        completion = Completion(runner.waker())
        completion.pending = shard.loop.is_running()
        runner.start(
            "return", shard, returns.return_for_another(runner, self, commit, error, completion)
        )
        await await_steps(runner.wait_for(None, completion, inf))
        if completion.error is not None:
            raise completion.error
        return None

    async def _after_commit(self, trouble: object) -> None:
        failure = await failure_of(trouble)
        try:
            await self._return(False, failure)
            if failure is not None:
                raise failure
        finally:
            del trouble, failure  # or it, its traceback and this frame make a cycle

    async def _after_reset(self, trouble: object) -> None:
        runner, queue = self._shard.runner, self._shard.runner.state.queue
        # The engine's own hand-off has failed, so in a saturated pool another loop is next.
        leaves = runner.mobility.hooked and queue.saturated and queue.queued > self._shard.waiting
        fault = None if trouble is None else await failure_of(trouble)
        await await_steps(
            returns.after_reset(runner, self, fault, leaves=leaves and trouble is None)
        )


class Acquiring(AcquiringBase[C], Coroutine[Any, Any, AsyncLease[C]]):
    """What `AsyncPool.acquire()` gives: a coroutine for the lease, or the head of `async with`."""

    __slots__ = ("_coroutine",)

    def __await__(self) -> Generator[Any, None, AsyncLease[C]]:
        return self._started().__await__()

    def send(self, value: Any) -> Any:
        return self._started().send(value)

    def throw(self, *error: Any) -> Any:
        return self._started().throw(*error)

    def close(self) -> None:
        self._started().close()

    def _started(self) -> Coroutine[Any, Any, AsyncLease[C]]:
        if not hasattr(self, "_coroutine"):
            self._coroutine = self._lease_when_ready()
        return self._coroutine

    async def _lease_when_ready(self) -> AsyncLease[C]:
        started = self._start()
        lease: AsyncLease[C] = await started if type(started) is CoroutineType else started
        return lease

    async def _enter(self, checkout: Coroutine[Any, Any, Any]) -> C:
        return self._hold(await checkout)


class AsyncPool(PoolBase[AsyncLease[C]], BasePool[AsyncManager[C], LoopRunner]):
    """A connection pool for coroutines: one pool, and one cap, for any number of loops and threads.

    Each loop has its own shard. Connections stay on their loop unless the manager defines `detach`
    and `attach`. Every call may be cancelled at any await without losing a place. Leaving
    `async with pool:` closes it.
    """

    _manager_type = AsyncManager
    _runner_type = LoopRunner

    def acquire(self, timeout: Duration | EllipsisType | None = ...) -> Acquiring[C]:
        """Get a connection with `async with pool.acquire() as conn`, or a lease with `await`.

        `timeout` and the errors are those of `Pool.acquire`.
        """
        return Acquiring(self, timeout)

    async def warm(self) -> None:
        """Fill the running loop's shard to `min_idle`, as `Pool.warm` does a thread's."""
        await await_steps(lifecycle.warm(self._runner, self._shard()))

    async def wait(self, timeout: Duration | EllipsisType | None = ...) -> None:
        """Open `min_total` connections on the loops that use the pool, as `Pool.wait` does."""
        runner = self._shard().runner
        await await_steps(lifecycle.await_total(runner, resolve_timeout(runner, timeout)))

    async def close(self, wait: Duration | None = None) -> bool:
        """Close the pool, as `Pool.close` does. Each loop closes its own connections."""
        runner, patience = self._runner, lifecycle.resolve_wait(wait)
        finished = await await_steps(lifecycle.close(runner, runner.current_shard(), patience))
        self._let_go(finished)
        return finished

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
        loop = get_running_loop()
        if (shard := self._latest.shard_of(loop)) is not None and shard.mark[0]:
            return shard
        return self._runner.shard_of(loop) or self._runner.new_shard(AsyncLease, loop)

    async def _checkout(
        self, timeout: object, started: float, lease: AsyncLease[C] | None, trouble: object, _: None
    ) -> AsyncLease[C]:
        runner, failure = (shard := self._shard()).runner, None
        seconds = resolve_timeout(runner, timeout)
        if lease is not None and trouble is not None:
            deadline = inf if seconds is None else max(started + seconds, now() + CHECK_GRACE)
            failure = await failure_of(trouble, deadline)
            if failure is None and lease._hand_out():
                return lease
            if not isinstance(failure, Exception | None):  # there may be no loop to go on with
                runner.state.discard(lease, None, None)
                raise failure
        flow = checkout(runner, shard, seconds, started, lease, failure, None)
        return await await_steps(flow)  # type: ignore[no-any-return]
