"""Async engines on either pool, with either driver."""

import gc
import logging
from contextlib import asynccontextmanager, contextmanager

from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from shardpool.integrations.sqlalchemy import AsyncShardPool

DRIVERS = "psycopg", "asyncpg"
PID = text("select pg_backend_pid()")


def url_of(db, driver, *, tls=False, **parts):
    mode = {"sslmode" if driver == "psycopg" else "ssl": "require" if tls else "disable"}
    return make_url(db.url()).set(drivername=f"postgresql+{driver}", query=mode, **parts)


def make_engine(db, driver, kind=AsyncShardPool, *, url=None, **options):
    return create_async_engine(url or url_of(db, driver), poolclass=kind, **options)


@asynccontextmanager
async def engine_of(*arguments, **options):
    engine = make_engine(*arguments, **options)
    try:
        yield engine
    finally:
        await engine.dispose()


@contextmanager
def leaking():
    """Collect what a test leaks before the next begins. A logged traceback would keep it."""
    logging.disable()
    try:
        yield
    finally:
        gc.collect()
        logging.disable(logging.NOTSET)


async def scalar(engine, statement=PID):
    async with engine.connect() as conn:
        return await conn.scalar(statement)
