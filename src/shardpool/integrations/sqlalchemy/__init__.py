"""SQLAlchemy pools: `create_engine(url, poolclass=ShardPool)`, and its async twin.

SQLAlchemy still opens, resets and closes each connection, so its events and invalidation work as
with `QueuePool`. What is pooled is its record of the connection, and a borrower gets a proxy.
"""

from .pool import AsyncShardPool, ShardPool

__all__ = ["ShardPool", "AsyncShardPool"]
