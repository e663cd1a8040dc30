"""One budget under every manager and adapter, by the servers' own counts."""

from contextlib import closing

import pytest
import redis
import sqlalchemy

import shardpool
from shardpool import AsyncPool, Budget, Pool
from shardpool.integrations.redis import ConnectionPool
from shardpool.managers.asyncpg import Asyncpg
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg
from tests.support.clients import django_connections, make_engine
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers

QUERY = "select pg_sleep(0.005)"


def test_five_kinds_of_pool_stay_within_a_login_that_has_no_slack(db, tmp_path):
    def with_psycopg():
        with pools[0].acquire() as conn:
            conn.execute(QUERY)

    async def awaiting(pool):
        async with pool.acquire() as conn:
            await conn.execute(QUERY)

    def with_sqlalchemy():
        with engine.connect() as conn:
            conn.exec_driver_sql(QUERY)

    def with_django():
        with django.copy().temporary_connection() as cursor:
            cursor.execute(QUERY)

    db.admin(f"create role {db.name} login password '{db.server.password}' connection limit 3")
    url = db.url().replace(f"{db.server.user}:", f"{db.name}:", 1)
    budget = Budget(3, path=tmp_path / "db")
    engine = make_engine(url, budget=budget)
    django = django_connections(url, {"budget": budget})["default"]
    pools = [Pool(Psycopg(url), budget=budget), engine.pool.shardpool, django.pool.shardpool]
    tasks = [AsyncPool(kind(url), budget=budget) for kind in (AsyncPsycopg, Asyncpg)]
    uses = [with_psycopg, with_sqlalchemy, with_django]
    uses += [lambda pool=pool: shardpool.run(awaiting(pool)) for pool in tasks]
    try:
        on_threads(10, lambda index: [uses[index % 5]() for _ in range(50)])
    finally:
        for pool in tasks:
            shardpool.run(pool.close(wait=10))
        django.close_pool()
        engine.dispose()
        pools[0].close(wait=10)

    figures = [pool.metrics() for pool in pools + tasks]
    acquires = [each.acquires for each in figures]
    assert 100 <= acquires.pop(2) <= 200  # Django may borrow once more, to see the server is up
    assert (acquires, [each.connect_failures for each in figures]) == ([100] * 4, [0] * 5)
    assert sum(each.yielded for each in figures) >= 2
    assert pools[2].config.max_total is None


def test_two_redis_pools_share_one_connection(redis_server):
    budget = Budget(1)
    pools = [ConnectionPool.from_url(redis_server.url(), budget=budget) for _ in range(2)]
    with closing(pools[0].shardpool), closing(pools[1].shardpool):
        sessions = [redis.Redis(connection_pool=pool).client_id() for pool in pools]
        open_now = {int(each["id"]) for each in redis.Redis(connection_pool=pools[1]).client_list()}
    assert open_now & set(sessions) == {sessions[1]}


def test_an_engine_keeps_its_budget_and_its_minimum_across_a_disposal(db):
    engine = make_engine(db.url(), budget=(budget := Budget(3)), min_total="2")
    engine.dispose()
    engine.pool.shardpool.wait()
    assert (engine.pool.shardpool.config.budget, len(db.sessions())) == (budget, 2)
    with engine.connect() as conn:
        assert conn.scalar(sqlalchemy.text("select pg_backend_pid()")) in db.sessions()
    assert engine.pool.shardpool.metrics().created == 2
    engine.dispose()
