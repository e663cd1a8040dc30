"""Stands in for `psycopg_pool`: a program written for it needs only this import."""

from shardpool.integrations.psycopg_pool._async_pool import AsyncConnectionPool
from shardpool.integrations.psycopg_pool._null_pools import (
    AsyncNullConnectionPool,
    NullConnectionPool,
)
from shardpool.integrations.psycopg_pool._pool import ConnectionPool
from shardpool.integrations.psycopg_pool._theirs import PoolClosed, PoolTimeout, TooManyRequests

__all__ = [
    "ConnectionPool",
    "AsyncConnectionPool",
    "NullConnectionPool",
    "AsyncNullConnectionPool",
    "PoolClosed",
    "PoolTimeout",
    "TooManyRequests",
]
