"""Lets one coroutine drive psycopg_pool's pools or our stand-ins, blocking or `async`."""

import asyncio
import time

import psycopg
import psycopg_pool
import pytest

from shardpool.integrations import psycopg_pool as stand_in
from tests.support.scripts import block, done

MODULES = {"theirs": psycopg_pool, "ours": stand_in}


async def raised(function, *arguments, **keywords):
    try:
        await done(function(*arguments, **keywords))
    except Exception as error:
        return type(error)


async def value(conn, statement):
    return (await done((await done(conn.execute(statement))).fetchone()))[0]


async def request(pool, statement="select pg_backend_pid()"):
    async with block(pool.connection()) as conn:
        return await value(conn, statement)


async def until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.005)


def gauge(pool, name, wanted):
    return until(lambda: pool.get_stats()[name] == wanted)


class Side:
    """One of the four classes, on one database. Its pools hold one connection unless told."""

    def __init__(self, whose, kind, db):
        self.db, self.awaited, self._pools = db, kind == "async", []
        prefix = "Async" if self.awaited else ""
        self.pool_class = getattr(MODULES[whose], f"{prefix}ConnectionPool")
        self.connection_class = getattr(psycopg, f"{prefix}Connection")

    def make(self, conninfo=None, **options):
        options = {"min_size": 1, "timeout": 10, "open": False} | options
        self._pools.append(self.pool_class(conninfo or self.db.url(), **options))
        return self._pools[-1]

    async def opened(self, conninfo=None, **options):
        pool = self.make(conninfo, **options)
        await done(pool.open(wait=True))
        return pool

    def callback(self, function):
        """Give a coroutine function in the form that this pool takes."""

        def blocking(*arguments):
            try:
                function(*arguments).send(None)  # With a blocking driver it never suspends.
            except StopIteration as stop:
                return stop.value

        return function if self.awaited else blocking

    def elsewhere(self, coroutine):
        """Start it in another task, or on another thread."""
        work = coroutine if self.awaited else asyncio.to_thread(asyncio.run, coroutine)
        return asyncio.ensure_future(work)

    def run(self, case):
        async def main():
            try:
                return await case(self)
            finally:
                for pool in self._pools:
                    await done(pool.close())

        return asyncio.run(main())


both_kinds = pytest.mark.parametrize("kind", ["sync", "async"])
both_modules = pytest.mark.parametrize("whose", MODULES)
