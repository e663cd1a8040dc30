"""A group's cancellation reaches the queries that its jobs are running on real servers."""

import runpy
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import sqlalchemy
from django.db import ConnectionHandler, transaction

import shardpool
from shardpool import AsyncPool, Pool, ThreadPool
from shardpool.integrations.sqlalchemy import ShardPool
from shardpool.managers.asyncpg import Asyncpg
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg
from shardpool.managers.pymysql import PyMySQL
from tests.support.clients import django_connections, make_engine
from tests.support.mysql import MySQLDatabase
from tests.support.pages import ROOT
from tests.support.servers import wait_until

pytestmark = pytest.mark.servers


def sleeping(db):
    if isinstance(db, MySQLDatabase):
        where = f"information_schema.processlist where db = '{db.name}' and state = 'User sleep'"
    else:
        where = f"pg_stat_activity where datname = '{db.name}' and wait_event = 'PgSleep'"
    return db.admin(f"select count(*) from {where}")[0]


def run(conn, *statements):
    with conn.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


# Each of these gives a job that runs statements in one transaction, on a pool of one connection.


@contextmanager
def plain(db, _monkeypatch):
    def job(*statements):
        with pool.acquire() as conn:
            run(conn, *statements)

    manager = PyMySQL(**db.login()) if isinstance(db, MySQLDatabase) else Psycopg(db.url())
    with Pool(manager, max_total=1) as pool:
        yield job


@contextmanager
def awaited(db, _monkeypatch, manager=AsyncPsycopg):
    async def job(*statements):
        async with pool.acquire() as conn, conn.transaction():
            for statement in statements:
                await conn.execute(statement)

    pool = AsyncPool(manager(db.url()), max_total=1)
    yield job
    assert shardpool.run(pool.close(wait=10))


def asyncpg(db, monkeypatch):
    return awaited(db, monkeypatch, Asyncpg)


@contextmanager
def asyncpg_from_a_function(db, monkeypatch):
    with asyncpg(db, monkeypatch) as job:
        yield lambda *statements: shardpool.run(job(*statements))


@contextmanager
def django(db, monkeypatch):
    def job(*statements):
        try:
            with transaction.atomic():
                run(connections["default"], *statements)
        finally:
            connections["default"].close()

    connections = django_connections(db.url(), {"max_total": 1})
    if isinstance(db, MySQLDatabase):
        database = connections.settings["default"] | {
            "ENGINE": "shardpool.integrations.django.mysql",
            "OPTIONS": {"ssl_disabled": True, "pool": {"max_total": 1}},
        }
        connections = ConnectionHandler({"default": database})
    monkeypatch.setattr(transaction, "connections", connections)
    yield job
    connections["default"].close_pool()


@contextmanager
def alchemy(db, _monkeypatch):
    def job(*statements):
        with engine.begin() as conn:
            for statement in statements:
                conn.exec_driver_sql(statement)

    options = {"pool_size": 1, "max_overflow": 0}
    if isinstance(db, MySQLDatabase):
        options |= {"connect_args": db.login(), "poolclass": ShardPool}
        engine = sqlalchemy.create_engine("mysql+pymysql://", **options)
    else:
        engine = make_engine(db.url(), **options)
    yield job
    engine.dispose()


def cancel_a_query(db, job, sleep):
    with ThreadPool(2) as workers:
        with workers.group() as group:
            running = group.submit(job, "insert into items values (1)", f"select {sleep}(30)")
            wait_until(lambda: sleeping(db), "the query")
            waiting = group.submit(job, "insert into items values (2)")
            wait_until(lambda: workers.metrics().running == 2, "the second job")
            group.cancel()
        for future in running, waiting:
            with pytest.raises(CancelledError):
                future.result(0)
        wait_until(lambda: not sleeping(db), "the query to end")
        workers.submit(job, f"select {sleep}(0.05)", "insert into items values (3)").result()
    assert db.items() == [3]


@pytest.mark.parametrize(
    "stack", [plain, awaited, asyncpg, asyncpg_from_a_function, django, alchemy]
)
def test_a_query_on_postgresql_is_stopped_and_rolled_back(db, stack, monkeypatch):
    with stack(db, monkeypatch) as job:
        cancel_a_query(db, job, "pg_sleep")


@pytest.mark.parametrize("stack", [plain, django, alchemy])
def test_a_query_on_mysql_is_stopped_and_rolled_back(mysql_db, stack, monkeypatch):
    with stack(mysql_db, monkeypatch) as job:
        cancel_a_query(mysql_db, job, "sleep")


def test_the_examples_slow_requests_end_at_their_deadline_and_fail_no_other(db):
    def get(seconds):
        response = app.test_client().get(f"/report?seconds={seconds}")
        return response.status_code, response.json

    example = runpy.run_path(ROOT / "docs" / "examples" / "deadlines.py")
    app = example["create_app"](db.url(), deadline=3)
    with app.extensions["pool"], app.extensions["workers"], ThreadPoolExecutor(7) as clients:
        began = time.monotonic()
        slow = [clients.submit(get, 600) for _ in range(2)]
        wait_until(lambda: sleeping(db) == 8, "the slow requests to hold every worker")
        time.sleep(max(0, began + 2.5 - time.monotonic()))  # so that these queue, with time left
        quick = [clients.submit(get, 0) for _ in range(5)]
        assert [each.result()[0] for each in slow] == [504, 504]
        assert sleeping(db) == 0
        assert [each.result() for each in quick] == [(200, [0, 1, 2, 3])] * 5
