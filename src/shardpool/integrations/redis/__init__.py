"""redis-py pools: `Redis(connection_pool=ConnectionPool.from_url(url))`, and its async twin.

A connection is handed out connected, with its session as the handshake left it and nothing left to
read. One whose command was cut short is closed, so that a late reply cannot reach the next caller.
"""

from shardpool.integrations.redis._async import AsyncConnectionPool
from shardpool.integrations.redis._blocking import ConnectionPool

__all__ = ["ConnectionPool", "AsyncConnectionPool"]

ConnectionPool.__module__ = AsyncConnectionPool.__module__ = __name__  # as `repr` shows them
