"""Runs every cell of the table in docs/guarantees.md, on our pools and on their peers."""

import asyncio
import re
from contextlib import ExitStack, contextmanager, suppress

import asyncpg
import psycopg_pool
import pytest
import sqlalchemy

from shardpool import AsyncPool, Pool
from shardpool.integrations import psycopg_pool as stand_in
from shardpool.integrations.sqlalchemy import ShardPool
from shardpool.managers.asyncpg import Asyncpg
from shardpool.managers.psycopg import Psycopg
from tests.support.pages import ROOT

pytestmark = pytest.mark.servers

SET_UP = "set lock_timeout = '7s'"


class OnPsycopg:
    """Each client has one connection, and a `block` that is a transaction."""

    def __init__(self, stack, url, pool_class):
        if pool_class is Pool:
            pool = Pool(Psycopg(url, configure=self.set_up), max_total=1)
            self.block = stack.enter_context(pool).acquire
        else:
            pool = pool_class(url, min_size=1, configure=self.set_up, open=True)
            self.block = stack.enter_context(pool).connection

    @staticmethod
    def set_up(conn):
        conn.cursor().execute(SET_UP)
        conn.commit()

    def run(self, conn, statement):
        cursor = conn.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None

    def prepare(self, conn):
        cursor = conn.cursor()
        return lambda: cursor.execute("select 1")


class OnSQLAlchemy:
    def __init__(self, stack, url, pool_class):
        url = url.replace("postgresql:", "postgresql+psycopg:")
        engine = sqlalchemy.create_engine(url, poolclass=pool_class, pool_size=1, max_overflow=0)
        sqlalchemy.event.listen(engine, "connect", lambda conn, _: OnPsycopg.set_up(conn))
        stack.callback(engine.dispose)
        self.block = engine.begin

    def run(self, conn, statement):
        result = conn.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None

    def prepare(self, conn):
        return OnPsycopg.prepare(self, conn.connection)


class OnAsyncpg:
    def __init__(self, stack, url, pool_class):
        async def set_up(conn):
            await conn.execute(SET_UP)

        async def make():
            if pool_class is AsyncPool:
                return AsyncPool(Asyncpg(url, configure=set_up), max_total=1)
            return await asyncpg.create_pool(url, min_size=1, max_size=1, init=set_up)

        self.wait = stack.enter_context(asyncio.Runner()).get_loop().run_until_complete
        self.pool = self.wait(make())
        stack.callback(lambda: self.wait(self.pool.close()))

    @contextmanager
    def entered(self, manager):
        value = self.wait(manager.__aenter__())
        try:
            yield value
        finally:
            self.wait(manager.__aexit__(None, None, None))

    @contextmanager
    def block(self):
        with self.entered(self.pool.acquire()) as conn, self.entered(conn.transaction()):
            yield conn

    def run(self, conn, statement):
        return self.wait(conn.fetchval(statement))

    def prepare(self, conn):
        prepared = self.wait(conn.prepare("select 1"))
        return lambda: self.wait(prepared.fetchval())


COLUMNS = {
    "shardpool": [
        (OnPsycopg, Pool),
        (OnPsycopg, stand_in.ConnectionPool),
        (OnAsyncpg, AsyncPool),
        (OnSQLAlchemy, ShardPool),
    ],
    "psycopg_pool": [(OnPsycopg, psycopg_pool.ConnectionPool)],
    "asyncpg's pool": [(OnAsyncpg, asyncpg.Pool)],
    "QueuePool": [(OnSQLAlchemy, sqlalchemy.QueuePool)],
}


def alone(client, statement):
    with client.block() as conn:
        return client.run(conn, statement)


def undone(change, question):
    def check(client, db):
        alone(client, "select 1")
        before = alone(client, question)
        with client.block() as conn:
            client.run(conn, change)
            assert client.run(conn, question) != before
        return alone(client, question) == before

    return check


def raises(call):
    try:
        call()
    except Exception:
        return True
    return False


def set_up_stays(client, db):
    alone(client, "set work_mem = '9MB'")
    return alone(client, "show lock_timeout") == "7s"


def read_needs_no_cleaning(client, db):
    pid = alone(client, "select pg_backend_pid()")
    [last] = db.query("select query from pg_stat_activity where pid = %s", pid)
    return last.upper().startswith(("COMMIT", "ROLLBACK"))


def lost_write_raises(client, db):
    def write_and_catch():
        with client.block() as conn:
            client.run(conn, "insert into items values (1)")
            with suppress(Exception):
                client.run(conn, "select 1 / 0")

    told = raises(write_and_catch)
    assert db.items() == []
    return told


def connection_is_refused(client, db):
    with client.block() as conn:
        client.run(conn, "select 1")
    return raises(lambda: client.run(conn, "select 1"))


def cursor_is_refused(client, db):
    with client.block() as conn:
        (use := client.prepare(conn))()
    return raises(use)


ROWS = {
    "A setting is undone": undone("set search_path = other", "show search_path"),
    "So is one that a function made": undone("select set_tenant()", "show work_mem"),
    "`SET ROLE` is undone": undone("set role pg_monitor", "select current_user::text"),
    "A temporary table is dropped": undone(
        "create temp table notes ()", "select count(*) from pg_class where relname = 'notes'"
    ),
    "An advisory lock is released": undone(
        "select pg_advisory_lock(1)",
        "select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()",
    ),
    "What the set-up hook set stays": set_up_stays,
    "A plain read needs no cleaning": read_needs_no_cleaning,
    "A block whose write was undone raises": lost_write_raises,
    "A connection is refused after its return": connection_is_refused,
    "So is its cursor or prepared statement": cursor_is_refused,
}
PAGE = (ROOT / "docs" / "guarantees.md").read_text("utf-8")
HEAD, *BODY = (line.split(" | ") for line in re.findall(r"(?m)^\| (.*) \|$", PAGE))


@pytest.mark.parametrize("column", HEAD[1:])
def test_the_table_is_true(db, column):
    db.query(
        "create function set_tenant() returns text language sql"
        " as $$ select set_config('work_mem', '5MB', false) $$"
    )
    promised = {row[0]: row[HEAD.index(column)] == "yes" for row in BODY}
    for client_class, pool_class in COLUMNS[column]:
        seen = {}
        for row, check in ROWS.items():
            with ExitStack() as stack:
                seen[row] = check(client_class(stack, db.url(), pool_class), db)
        assert seen == promised, pool_class
