"""Stands in for `psycopg_pool`: a program written for it needs only this import."""

from shardpool.integrations.psycopg_pool._async_pool import AsyncConnectionPool
from shardpool.integrations.psycopg_pool._errors import PoolClosed, PoolTimeout, TooManyRequests
from shardpool.integrations.psycopg_pool._pool import ConnectionPool

__all__ = ["ConnectionPool", "AsyncConnectionPool", "PoolClosed", "PoolTimeout", "TooManyRequests"]
