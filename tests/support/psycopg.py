"""Lets one test run on `Psycopg` and on `AsyncPsycopg`."""

import asyncio
from contextlib import asynccontextmanager

from shardpool import AsyncPool, Pool
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg
from tests.support.scripts import done


def libpq(conn):
    """What stays the same from lease to lease. Asking `conn.pgconn` would have it cleaned."""
    return vars(conn)["pgconn"]


class EitherPool:
    """A `Pool` or an `AsyncPool`, behind the interface of the second."""

    def __init__(self, pool):
        self.pool = pool

    @asynccontextmanager
    async def acquire(self, **options):
        if isinstance(self.pool, AsyncPool):
            async with self.pool.acquire(**options) as conn:
                yield conn
        else:
            with self.pool.acquire(**options) as conn:
                yield conn

    async def idle_connection(self, *statements):
        """Run statements, and return libpq's connection, now idle, for comparing with the next."""
        async with self.acquire() as conn:
            for statement in statements:
                await done(conn.execute(statement))
        return libpq(conn)


def scenario_for(kind):
    """Give a decorator that runs a coroutine function at once, on a pool of either kind."""
    kinds = {"sync": (Pool, Psycopg), "async": (AsyncPool, AsyncPsycopg)}
    pool_class, manager_class = kinds[kind]

    def scenario(conninfo, **options):
        async def main(body):
            pool = pool_class(manager_class(conninfo, **options), min_idle=1)
            try:
                await body(EitherPool(pool))
            finally:
                assert await done(pool.close(wait=10))

        return lambda body: asyncio.run(main(body))

    return scenario
