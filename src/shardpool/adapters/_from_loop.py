"""A lease from either kind of pool, for a coroutine that must not block its loop."""

import asyncio
from concurrent import futures
from typing import Any, Generic, Self, TypeVar

from .._pools.async_pool import AsyncLease, AsyncPool
from .._pools.from_loop import begin
from .._pools.pool import Lease, Pool

C = TypeVar("C")


class TaskLease(Generic[C]):
    """A lease that a coroutine takes, commits and ends alike on a `Pool` and an `AsyncPool`.

    On a `Pool`, the wait holds no thread, and the manager is called on the pool's own threads.
    Use it from one loop.
    """

    __slots__ = ("lease", "_commits")

    def __init__(self, lease: Lease[C] | AsyncLease[C]) -> None:
        self.lease = lease
        """The pool's own lease."""
        self._commits: list[futures.Future[Any]] = []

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
        if commit is None or lease._ops:
            return
        if isinstance(lease, AsyncLease):
            await commit(conn)
        else:
            self._commits.append(call := begin(lease._shard.runner, "commit", commit, conn))
            await asyncio.wrap_future(call)

    async def end(self, error: BaseException | None) -> None:
        """End the lease as its `with` block would: by `error`, or else with a commit."""
        lease, kind = self.lease, None if error is None else type(error)
        if isinstance(lease, AsyncLease):
            return await lease.__aexit__(kind, error, None)

        def leave() -> None:
            futures.wait(self._commits)  # a cancellation does not stop one
            lease.__exit__(kind, error, None)

        call = begin(lease._shard.runner, "return", leave)
        if isinstance(error, Exception | None):  # an interruption goes on at once
            await asyncio.wrap_future(call)
        return None
