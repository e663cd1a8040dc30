"""A lease from either kind of pool, for a coroutine that must not block its loop."""

import asyncio
from concurrent import futures
from typing import Any, Generic, Self, TypeVar

from .._errors import PoolError
from .._pools.loops.pool import AsyncLease, AsyncPool
from .._pools.threads.from_loop import begin as on_helper
from .._pools.threads.pool import Lease, Pool

C = TypeVar("C")


class TaskLease(Generic[C]):
    """A lease that a coroutine takes, commits and ends alike on a `Pool` and an `AsyncPool`.

    On a `Pool`, the wait holds no thread, and the manager is called on the pool's own threads.
    Use it from one loop.
    """

    __slots__ = ("lease", "_calls")

    def __init__(self, lease: Lease[C] | AsyncLease[C]) -> None:
        self.lease = lease
        """The pool's own lease."""
        self._calls: list[futures.Future[Any]] = []  # On a `Pool`, the return waits for these.

    @staticmethod
    def check(pool: object) -> None:
        """Raise unless `acquire` can take this pool."""
        if not isinstance(pool, Pool | AsyncPool):
            given = type(pool).__name__
            raise TypeError(f"pool must be a shardpool.Pool or AsyncPool, not {given}")
        if isinstance(pool, Pool) and pool._runner.bound:
            raise ValueError(
                "a coroutine cannot use this Pool, as its manager is thread_bound or its "
                "connections cannot change threads"
            )

    @staticmethod
    def revokes(pool: Pool[Any] | AsyncPool[Any]) -> bool:
        """Whether its manager has a `renew`, so that a lease can end while its holder works on."""
        return pool._runner.hooks.renew is not None

    @classmethod
    async def acquire(cls, pool: Pool[C] | AsyncPool[C]) -> Self:
        """Wait for a connection, for up to the pool's `acquire_timeout`."""
        if isinstance(pool, AsyncPool):
            return cls(await pool.acquire())
        cls.check(pool)
        return cls(await pool._acquire_from_loop())

    async def commit(self) -> None:
        """Commit as a clean exit from `with` would, but keep the connection."""
        lease = self.lease
        conn, commit = lease.conn, lease._shard.runner.hooks.commit
        if lease._ops:
            raise PoolError("not committed: an operation from begin_op() is still open")
        if commit is None:
            return
        if isinstance(lease, AsyncLease):
            await commit(conn)
        else:
            try:
                await asyncio.wrap_future(self._start(lease, "commit", commit))
            except asyncio.CancelledError:
                self._start(lease, "cancel", lease._shard.runner.hooks.manager.cancel)
                raise

    async def cancel(self) -> None:
        """Ask the server to stop what is running, such as a commit. A failure is logged."""
        lease, runner = self.lease, self.lease._shard.runner
        try:
            if isinstance(lease, AsyncLease):
                await runner.hooks.manager.cancel(lease.conn)
            else:
                await asyncio.wrap_future(self._start(lease, "cancel", runner.hooks.manager.cancel))
        except Exception as failure:
            runner.report("cancel", failure)

    async def end(self, error: BaseException | None) -> None:
        """End the lease as its `with` block would: by `error`, or else with a commit."""
        lease, kind = self.lease, None if error is None else type(error)
        if isinstance(lease, AsyncLease):
            return await lease.__aexit__(kind, error, None)
        waits = isinstance(error, Exception | None)  # an interruption goes on at once
        if isinstance(error, asyncio.CancelledError) and lease._shard.runner.hooks.renew:
            kind, error = PoolError, PoolError("cancelled")  # It cuts no thread's command short.

        def leave() -> None:
            futures.wait(self._calls)  # a cancellation does not stop one
            lease.__exit__(kind, error, None)

        call = on_helper(lease._shard.runner, "return", leave)
        if waits:
            await asyncio.wrap_future(call)
        return None

    def _start(self, lease: Lease[C], name: str, hook: Any) -> futures.Future[Any]:
        self._calls.append(call := on_helper(lease._shard.runner, name, hook, lease.conn))
        return call
