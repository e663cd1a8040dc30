"""SQLAlchemy pools: `create_engine(url, poolclass=ShardPool)`, and its async twin.

SQLAlchemy still opens, resets and closes each connection, so its events and invalidation work as
with `QueuePool`. What is pooled here is its record of the connection. At checkout, a
connection that the server has closed is replaced, and `pool_timeout` holds.
"""

from typing import cast

from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.pool.base import _AsyncConnDialect

from shardpool import AsyncPool, Pool
from shardpool.integrations._sqlalchemy_loops import LoopRecords
from shardpool.integrations._sqlalchemy_pool import BaseShardPool
from shardpool.integrations._sqlalchemy_threads import ThreadRecords

__all__ = ["ShardPool", "AsyncShardPool"]


class ShardPool(BaseShardPool):
    """Takes the arguments of `QueuePool`, and these others through `create_engine`.

    Args:
        ping_after: A connection idle for this long is pinged at checkout. None never pings.
        idle_timeout, max_lifetime, max_uses, leak_timeout, max_waiters, max_connecting: As for
            `shardpool.Pool`, all off by default.
        retry_for, min_total, budget, reap_interval, on_event: As for `shardpool.Pool`, with its
            defaults.
        name: As for `shardpool.Pool`. The default is `pool_logging_name`.
    """

    _is_asyncio = False  # which `create_async_engine` refuses
    _records_type = ThreadRecords

    @property
    def shardpool(self) -> Pool[ConnectionPoolEntry]:
        """The pool underneath, for `metrics()` and `invalidate()`. `dispose()` replaces it."""
        return cast(ThreadRecords, self._records).pool


class AsyncShardPool(BaseShardPool):
    """For `create_async_engine`, with the arguments of `ShardPool`.

    One engine serves any number of event loops under one cap. Each loop keeps up to `pool_size`
    idle connections. psycopg's move between loops, and other drivers' close with their loop.
    """

    _is_asyncio = True
    _dialect = _AsyncConnDialect()
    _records_type = LoopRecords

    @property
    def shardpool(self) -> AsyncPool[ConnectionPoolEntry]:
        """The pool underneath, for `metrics()` and `invalidate()`. `dispose()` replaces it."""
        return cast(LoopRecords, self._records).pool
