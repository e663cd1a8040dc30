"""What a user's strict type check sees. `nox -s types` checks this file, and nothing runs it."""

import asyncio
import socket
import sqlite3
from typing import Any, assert_type
from wsgiref.types import WSGIEnvironment

import psycopg
import redis
from psycopg.rows import DictRow
from sqlalchemy.pool import ConnectionPoolEntry

from shardpool import (
    AsyncLease,
    AsyncManager,
    AsyncPool,
    Lease,
    Manager,
    Pool,
    ThreadPool,
    adapters,
    run,
)
from shardpool.integrations.django.base import DatabaseWrapper
from shardpool.integrations.redis import ConnectionPool
from shardpool.integrations.sqlalchemy import ShardPool
from shardpool.integrations.wsgi import connection
from shardpool.managers import sockets, streams
from shardpool.managers.dbapi import DBAPI
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg
from shardpool.managers.sqlite import SQLite


class Numbers(Manager[int]):
    def connect(self) -> int:
        return 1


class AsyncNumbers(AsyncManager[int]):
    async def connect(self) -> int:
        return 1


class Rows(psycopg.Connection[DictRow]):
    pass


class AsyncRows(psycopg.AsyncConnection[DictRow]):
    pass


class Lite(sqlite3.Connection):
    pass


def through_a_pool(environ: WSGIEnvironment) -> None:
    with Pool(Numbers()) as pool, pool.acquire() as conn:
        assert_type(pool, Pool[int])
        assert_type(conn, int)
        assert_type(pool.acquire(timeout=1), Lease[int])
        assert_type(pool.acquire().conn, int)
        assert_type(pool.acquire().take(), int)
        assert_type(adapters.acquire(pool, 0), Lease[int])
        assert_type(connection(environ, pool), int)


async def through_an_async_pool() -> None:
    async with AsyncPool(AsyncNumbers()) as pool, pool.acquire() as conn:
        assert_type(pool, AsyncPool[int])
        assert_type(conn, int)
        assert_type(lease := await pool.acquire(), AsyncLease[int])
        assert_type(lease.take(), int)
        assert_type(run(pool.acquire()), AsyncLease[int])
        async with lease as held:
            assert_type(held, int)


def through_each_manager() -> None:
    Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
    assert_type(Pool(SQLite("db")), Pool[sqlite3.Connection])
    assert_type(Pool(SQLite("db", factory=Lite)), Pool[Lite])
    assert_type(Pool(DBAPI(lambda: sqlite3.connect("db"))), Pool[sqlite3.Connection])
    assert_type(Pool(Psycopg()), Pool[psycopg.Connection[Any]])
    assert_type(Pool(Psycopg(connection_class=Rows)), Pool[Rows])
    assert_type(AsyncPool(AsyncPsycopg()), AsyncPool[psycopg.AsyncConnection[Any]])
    assert_type(AsyncPool(AsyncPsycopg(connection_class=AsyncRows)), AsyncPool[AsyncRows])
    assert_type(Pool(sockets.TCP("host", 1)), Pool[socket.socket])
    assert_type(Pool(sockets.Unix("path")), Pool[socket.socket])
    assert_type(AsyncPool(streams.TCP("host", 1)), AsyncPool[Stream])
    assert_type(AsyncPool(streams.Unix("path")), AsyncPool[Stream])


def through_each_adapter(sqlalchemy: ShardPool, django: DatabaseWrapper) -> None:
    assert_type(sqlalchemy.shardpool, Pool[ConnectionPoolEntry])
    assert_type(ConnectionPool.from_url("redis://host").shardpool, Pool[redis.Connection])
    assert_type(ConnectionPool().get_connection(), redis.Connection)
    assert django.pool is not None
    assert_type(django.pool.shardpool, Pool[psycopg.Connection[Any]])
    assert_type(django.pool.getconn(), psycopg.Connection[Any])
    with django.pool.connection() as conn:
        assert_type(conn, psycopg.Connection[Any])


def on_a_thread_pool(workers: ThreadPool) -> None:
    async def double(n: int) -> int:
        return 2 * n

    assert_type(workers.submit(double, 1).result(), int)
    assert_type(next(workers.map(double, [1], ordered=False)), int)
    assert_type(next(workers.map(hex, [1], timeout=1)), str)
    with workers.group() as group:
        assert_type(next(group.map(double, [1])), int)
