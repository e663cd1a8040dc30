"""One small face on every way to reach PostgreSQL, so that each promise is tested on all."""

import ssl
from contextlib import AsyncExitStack, ExitStack
from urllib.parse import parse_qsl, urlsplit

import asyncpg
import django.db
import pg8000.dbapi
import psycopg
import sqlalchemy
from django.conf import settings

import shardpool
from shardpool import AsyncPool, Pool, PoolTimeout
from shardpool.integrations.sqlalchemy import ShardPool
from shardpool.managers.asyncpg import Asyncpg
from shardpool.managers.dbapi import DBAPI
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg

PID = "select pg_backend_pid()"


class Client:
    """Subclasses set `pool`, and define `_lease()` and `_value(conn, statement)`."""

    timeout_error = PoolTimeout
    login_error = psycopg.OperationalError

    def at_once(self, count, statement=PID):
        """Run a statement on `count` connections that are all held together."""
        with ExitStack() as stack:
            held = [stack.enter_context(self._lease()) for _ in range(count)]
            return [self._value(conn, statement) for conn in held]

    def close(self):
        assert self.pool.close(wait=10)


class PsycopgClient(Client):
    def __init__(self, url, *, timeout=10, ping_after=1):
        manager = Psycopg(url, ping_after=ping_after)
        self.pool = Pool(manager, max_size=20, acquire_timeout=timeout)
        self._lease = self.pool.acquire

    def _value(self, conn, statement):
        return conn.execute(statement).fetchone()[0]


class DBAPIClient(Client):
    login_error = pg8000.dbapi.DatabaseError

    def __init__(self, url, *, timeout=10, ping_after=1):
        url = sqlalchemy.make_url(url)
        login = url.translate_connect_args(username="user") | {"ssl_context": ssl_context(url)}
        manager = DBAPI(lambda: pg8000.dbapi.connect(**login), ping_after=ping_after)
        self.pool = Pool(manager, max_size=20, acquire_timeout=timeout)
        self._lease = self.pool.acquire

    def _value(self, conn, statement):
        cursor = conn.cursor()
        cursor.execute(statement)
        return cursor.fetchone()[0]


class AsyncPsycopgClient(Client):
    manager = AsyncPsycopg

    def __init__(self, url, *, timeout=10, ping_after=1, **options):
        manager = self.manager(url, ping_after=ping_after, **options)
        self.pool = AsyncPool(manager, max_size=20, acquire_timeout=timeout)

    def at_once(self, count, statement=PID):
        async def run():
            async with AsyncExitStack() as stack:
                held = [await stack.enter_async_context(self.pool.acquire()) for _ in range(count)]
                return [await self._value(conn, statement) for conn in held]

        return shardpool.run(run())

    def close(self):
        assert shardpool.run(self.pool.close(wait=10))

    async def _value(self, conn, statement):
        return (await (await conn.execute(statement)).fetchone())[0]


class AsyncpgClient(AsyncPsycopgClient):
    manager = Asyncpg
    login_error = asyncpg.InvalidPasswordError

    async def _value(self, conn, statement):
        return await conn.fetchval(statement)


class SQLAlchemyClient(Client):
    timeout_error = sqlalchemy.exc.TimeoutError
    login_error = sqlalchemy.exc.DBAPIError
    driver = "psycopg"

    def __init__(self, url, *, timeout=10, ping_after=1):
        options = {"pool_size": 20, "pool_timeout": timeout, "ping_after": ping_after}
        engine = make_engine(url, self.driver, **options)
        self.pool, self._lease = engine.pool.shardpool, engine.connect

    def _value(self, conn, statement):
        return conn.exec_driver_sql(statement).scalar()


class SQLAlchemyPg8000Client(SQLAlchemyClient):
    driver = "pg8000"


class DjangoClient(Client):
    timeout_error = login_error = django.db.OperationalError

    def __init__(self, url, *, timeout=10, ping_after=1):
        options = {"max_total": 20, "timeout": timeout, "ping_after": ping_after}
        options["pool_mode"] = "session"  # so that each wrapper holds a connection
        self._wrapper = django_connections(url, options)["default"]
        self.pool = self._wrapper.pool.shardpool

    def _lease(self):
        return self._wrapper.copy().temporary_connection()

    def _value(self, cursor, statement):
        cursor.execute(statement)
        return cursor.fetchone()[0]

    def close(self):
        self._wrapper.close_pool()
        super().close()


CLIENTS = [
    PsycopgClient,
    DBAPIClient,
    AsyncPsycopgClient,
    AsyncpgClient,
    SQLAlchemyClient,
    SQLAlchemyPg8000Client,
    DjangoClient,
]


def ssl_context(url):
    """Return what pg8000 takes in place of a URL's TLS parameters."""
    certificate = url.query.get("sslrootcert")
    return ssl.create_default_context(cafile=certificate) if certificate else False


def make_engine(url, driver="psycopg", **options):
    url = sqlalchemy.make_url(url).set(drivername=f"postgresql+{driver}")
    if driver == "pg8000":
        url, options["connect_args"] = url.set(query={}), {"ssl_context": ssl_context(url)}
    return sqlalchemy.create_engine(url, poolclass=ShardPool, **options)


def django_connections(url, pool, *, options=(), **overrides):
    """Return what `django.db.connections` would be in a project with this one database."""
    if not settings.configured:
        settings.configure()
        django.setup()
    parts = urlsplit(url)
    database = {
        "ENGINE": "shardpool.integrations.django",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": parts.password,
        "HOST": parts.hostname,
        "PORT": parts.port,
        "OPTIONS": {"pool": pool, **dict(parse_qsl(parts.query)), **dict(options)},
    }
    return django.db.ConnectionHandler({"default": database | overrides})
