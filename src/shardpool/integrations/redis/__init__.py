"""redis-py pools: `Redis(connection_pool=ConnectionPool.from_url(url))`, and its async twin.

A connection is handed out connected, with its session as the handshake left it and nothing left to
read. One whose command was cut short is closed, so that a late reply cannot reach the next caller.
"""

from ._async import AsyncConnectionPool, AsyncSentinelConnectionPool
from ._blocking import ConnectionPool, SentinelConnectionPool

__all__ = [
    "ConnectionPool",
    "AsyncConnectionPool",
    "SentinelConnectionPool",
    "AsyncSentinelConnectionPool",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # as `repr` shows them
