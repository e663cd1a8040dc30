"""Where the stand-in goes beyond psycopg_pool: restarts, forks, many loops and our own options."""

import asyncio
import gc
import math
import weakref
from datetime import timedelta

import psycopg
import psycopg_pool
import pytest

from shardpool import Budget
from shardpool.adapters import TUNING
from shardpool.integrations import psycopg_pool as stand_in
from shardpool.integrations.psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolTimeout
from tests.integrations.psycopg_pool.pools import (
    Side,
    both_kinds,
    gauge,
    raised,
    request,
    until,
)
from tests.support.pages import ROOT, promised_output, snippets
from tests.support.programs import python
from tests.support.scripts import block, done
from tests.support.servers import free_port, wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers

SNIPPETS = snippets(ROOT / "docs" / "psycopg_pool.md")


@pytest.mark.parametrize("script", SNIPPETS, ids=SNIPPETS.index)
def test_the_manual_runs_without_psycopg_pool(db, script):
    without = "import sys; sys.modules['psycopg_pool'] = None\n"
    ended = python("-c", without + script, env=db.environment())
    assert (ended.stdout.splitlines(), ended.stderr) == (promised_output(script), "")


@both_kinds
def test_after_a_restart_only_psycopg_pool_lends_a_dead_connection(db, kind):
    async def case(ours):
        pools = await ours.opened(), await theirs.opened()
        db.server.restart()
        outcomes = [[await raised(request, pool) for _ in range(2)] for pool in pools]
        await done(pools[1].close())
        return outcomes

    theirs = Side("theirs", kind, db)
    expected = [[None, None], [psycopg.errors.AdminShutdown, None]]
    assert Side("ours", kind, db).run(case) == expected


@both_kinds
def test_a_caller_waits_through_an_outage_and_on_event_hears_of_it(db, proxy, kind):
    async def case(side):
        kinds = []
        pool = await side.opened(db.url(port=proxy.port), on_event=lambda e: kinds.append(e.kind))
        proxy.target = free_port()
        db.terminate_sessions()
        caller = side.elsewhere(request(pool, "select 1"))
        await until(lambda: "backend_down" in kinds)
        proxy.target = db.server.port
        await until(lambda: "backend_up" in kinds)
        return await caller

    assert Side("ours", kind, db).run(case) == 1


@both_kinds
@pytest.mark.parametrize("cause", ["refused", "password"])
def test_a_hopeless_wait_ends_early_with_the_drivers_message(db, kind, cause):
    async def case(side):
        wrong = {"port": free_port()} if cause == "refused" else {"password": "hunter2"}
        pool = side.make(kwargs=wrong, timeout=None, retry_for=0.1)
        await done(pool.open())
        with pytest.raises(PoolTimeout, match=cause) as caught:
            await done(pool.getconn())
        assert "hunter2" not in f"{caught.value} {pool!r}"

    Side("ours", kind, db).run(case)


@both_kinds
@pytest.mark.parametrize(
    ("whose", "fork"), [("theirs", "python"), ("ours", "python"), ("ours", "c")]
)
def test_only_ours_gives_a_forked_child_a_session_of_its_own(db, whose, kind, fork):
    script = f"""
import asyncio, os, signal
from types import SimpleNamespace
from tests.integrations.psycopg_pool.pools import Side, request
from tests.support.forks import FORKS
loop = asyncio.new_event_loop()
side = Side({whose!r}, {kind!r}, SimpleNamespace(url=lambda: os.environ["DATABASE_URL"]))
pool = loop.run_until_complete(side.opened())
parents = loop.run_until_complete(request(pool))
if not FORKS[{fork!r}]():
    signal.alarm(10)
    print(asyncio.new_event_loop().run_until_complete(request(pool)) == parents, flush=True)
    os._exit(0)
os.wait()
print(loop.run_until_complete(request(pool)) == parents, flush=True)
os._exit(0)
"""
    ended = python("-c", script, env=db.environment(), cwd=ROOT)
    assert ended.stdout.split() == [str(whose == "theirs"), "True"]


def test_loops_that_come_and_go_share_one_cap(db):
    pool = AsyncConnectionPool(db.url(), min_size=1, max_size=2)

    async def burst():
        return await asyncio.gather(*(request(pool, "select 1") for _ in range(10)))

    with db.peak_sessions() as peaks:
        totals = on_threads(4, lambda _: sum(sum(asyncio.run(burst())) for _ in range(3)))
    assert (totals, pool.get_stats()["requests_num"]) == ([30] * 4, 120)
    assert peaks[""] <= 2
    asyncio.run(pool.close())
    wait_until(lambda: not db.sessions(), "the sessions to end")


def test_another_loop_can_return_a_connection(db):
    async def case(side):
        pool = await side.opened()
        conn = await pool.getconn()
        await conn.execute("insert into items values (1)")
        pid = conn.info.backend_pid
        await asyncio.to_thread(asyncio.run, pool.putconn(conn))
        return await request(pool) == pid, db.items()

    assert Side("ours", "async", db).run(case) == (True, [])


def test_a_cancelled_check_frees_its_place(db):
    async def case(side):
        checking = asyncio.Event()

        async def check(conn):
            if not checking.is_set():
                checking.set()
                await asyncio.Future()

        pool = await side.opened(check=check)
        task = asyncio.create_task(pool.getconn())
        await checking.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), await request(pool, "select 1")

    assert Side("ours", "async", db).run(case) == (True, 1)


@both_kinds
def test_two_pools_share_a_budget(db, kind):
    async def case(side):
        budget = Budget(2)
        first, second = await side.opened(budget=budget, min_size=4), side.make(budget=budget)
        await done(second.open())
        async with block(first.connection()), block(second.connection()):
            return first.min_size, first.max_size, await raised(first.getconn, 0.05)

    assert Side("ours", kind, db).run(case) == (2, None, PoolTimeout)


@both_kinds
def test_frequent_checks_do_not_keep_the_surplus_open(db, kind):
    async def case(side):
        pool = await side.opened(max_size=2, max_idle=0.2)
        async with block(pool.connection()), block(pool.connection()):
            pass
        async with asyncio.timeout(10):
            while pool.get_stats()["pool_size"] > 1:
                await done(pool.check())
                await asyncio.sleep(0.01)
        return pool.shardpool.metrics().created

    assert Side("ours", kind, db).run(case) == 2


@both_kinds
def test_check_pings_a_connection_that_a_checkout_would_trust(db, kind):
    async def case(side):
        pool = await side.opened(ping_after=None)
        pid = await request(pool)
        last_used = f"select state_change from pg_stat_activity where pid = {pid}"
        before = db.query(last_used)
        await done(pool.check())
        return db.query(last_used) > before, await request(pool) == pid

    assert Side("ours", kind, db).run(case) == (True, True)


def test_a_forked_child_neither_commits_nor_closes_its_parents_connection(db):
    script = """
import os
from shardpool.integrations.psycopg_pool import ConnectionPool
with ConnectionPool(os.environ["DATABASE_URL"], min_size=1) as pool:
    with pool.connection() as conn:
        conn.execute("insert into items values (1)")
        if child := os.fork():
            assert os.wait()[1] == 0
            conn.rollback()
            conn.execute("insert into items values (2)")
    if not child:
        conn.close()
        os._exit(0)
"""
    ended = python("-W", "ignore", "-c", script, env=db.environment())
    assert (ended.stderr, db.items()) == ("", [2])


@both_kinds
def test_a_connection_closed_after_its_return_is_not_lent(db, kind):
    async def case(side):
        pool = await side.opened(close_returns=True)
        conn = await done(pool.getconn(timedelta(seconds=10)))
        for _ in range(2):
            await done(conn.close())
        await gauge(pool, "pool_available", 1)
        return conn.closed, await request(pool, "select 1")

    assert Side("ours", kind, db).run(case) == (True, 1)


@both_kinds
def test_a_connection_that_check_has_returned_is_not_lent_twice(db, kind):
    async def case(side):
        to_close = [True]

        async def check(conn):
            if to_close and to_close.pop():
                await done(conn.close())

        pool = await side.opened(close_returns=True, check=side.callback(check))
        async with block(pool.connection()):
            return await raised(pool.getconn, 0)

    assert Side("ours", kind, db).run(case) is PoolTimeout


@both_kinds
def test_a_checkout_and_a_clean_return_can_skip_the_hooks(db, kind):
    async def case(side):
        pool = await side.opened()
        async with block(pool.connection()) as conn:
            assert pool.shardpool._runner.hooks.fast_path
            fast_path = pool._manager.fast_path(conn)
            return fast_path.ping_after, fast_path.is_clean(conn)

    assert Side("ours", kind, db).run(case) == (1, True)


def test_an_error_in_a_block_shows_the_pool_a_failover(db):
    with ConnectionPool(db.url(), min_size=1) as pool:
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction), pool.connection() as conn:
            conn.execute("set default_transaction_read_only = on")
            conn.commit()
            conn.execute("insert into items values (1)")
        with pool.connection() as conn:
            conn.execute("insert into items values (2)")
    assert db.items() == [2]


def test_a_dropped_pool_closes_its_connections(db):
    pool = ConnectionPool(db.url(), min_size=2, reconnect_failed=print)
    pool.wait()
    with pool.connection():
        reference = weakref.ref(pool)
    del pool
    gc.collect()
    assert reference() is None
    wait_until(lambda: not db.sessions(), "the sessions to end")


def test_every_tuning_option_reaches_the_pool():
    given = dict.fromkeys(TUNING, 7) | {"budget": Budget(9), "on_event": print, "name": "007"}
    config = ConnectionPool(open=False, **given).shardpool.config
    assert {name: getattr(config, name) for name in TUNING} == given


def test_numbers_may_be_text_or_infinite():
    pool = ConnectionPool(
        open=False, min_size="2", max_size=" 5\n", timeout="1.5", max_idle=math.inf
    )
    assert (pool.min_size, pool.max_size, pool.timeout, pool.max_idle) == (2, 5, 1.5, None)


async def coroutine_function(*arguments):
    pass


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_sise", 3),
        ("max_size", "hunter2"),
        ("min_size", None),
        ("max_idle", 0),
        ("max_waiting", -1),
        ("timeout", -1),
        ("reconnect_timeout", "hunter2"),
        ("conninfo", b"hunter2"),
        ("kwargs", "hunter2"),
        ("kwargs", coroutine_function),
        ("check", coroutine_function),
        ("close_returns", "hunter2"),
        ("connection_class", "hunter2"),
        ("open", "hunter2"),
        ("budget", 3),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name) as caught:
        ConnectionPool(**{"open": False, name: value})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("prefix", ["", "Null", "Async", "AsyncNull"])
def test_libraries_take_it_for_psycopg_pools_own(db, prefix):
    name = f"{prefix}ConnectionPool"
    pool = getattr(stand_in, name)(db.url, kwargs={"autocommit": True}, open=False)

    async def resolved():
        return await done(pool._resolve_conninfo()), await done(pool._resolve_kwargs())

    assert isinstance(pool, getattr(psycopg_pool, name))
    assert asyncio.run(resolved()) == (db.url(), {"autocommit": True})


@both_kinds
def test_a_null_pool_keeps_a_connection_only_for_a_caller_who_waits(db, kind):
    async def case(side):
        side.pool_class = getattr(stand_in, f"{'Async' * side.awaited}NullConnectionPool")
        with pytest.raises(ValueError, match="min_size"):
            side.make()
        pool = await side.opened(min_size=0, max_size=1)
        await until(lambda: not db.sessions())
        conn = await done(pool.getconn())
        pid, waiter = conn.info.backend_pid, side.elsewhere(request(pool))
        await gauge(pool, "requests_waiting", 1)
        await done(pool.putconn(conn))
        return await waiter == pid, pool.get_stats()["pool_size"]

    assert Side("ours", kind, db).run(case) == (True, 0)
