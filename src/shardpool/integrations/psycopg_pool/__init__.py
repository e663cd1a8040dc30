"""Stands in for `psycopg_pool`: a program written for it needs only this import."""

from ._null_pools import AsyncNullConnectionPool, NullConnectionPool
from ._pools import AsyncConnectionPool, ConnectionPool
from ._theirs import PoolClosed, PoolTimeout, TooManyRequests

__all__ = [
    "ConnectionPool",
    "AsyncConnectionPool",
    "NullConnectionPool",
    "AsyncNullConnectionPool",
    "PoolClosed",
    "PoolTimeout",
    "TooManyRequests",
]
