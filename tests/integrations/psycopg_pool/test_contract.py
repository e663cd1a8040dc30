"""Each case runs on psycopg_pool's two pools and on ours, and must give the same."""

import asyncio
import inspect

import psycopg
import psycopg_pool
import pytest
from psycopg_pool import PoolClosed, PoolTimeout, TooManyRequests

from shardpool.integrations import psycopg_pool as stand_in
from tests.integrations.psycopg_pool.pools import (
    Side,
    both_kinds,
    both_modules,
    gauge,
    raised,
    request,
    until,
    value,
)
from tests.support.cases import Cases
from tests.support.postgresql import Database
from tests.support.psycopg import libpq
from tests.support.scripts import block, done
from tests.support.servers import free_port, wait_until

pytestmark = pytest.mark.servers

CASES = Cases()
gives = CASES.gives


@pytest.fixture(scope="module")
def shared_db(postgres):
    with Database(postgres, "stand_in") as database:
        yield database


@pytest.fixture
def db(shared_db):
    """Making a database takes longer than most of these cases."""
    yield shared_db
    shared_db.query("delete from items")
    wait_until(lambda: not shared_db.sessions(), "the pool's sessions to end")


@gives([4, 4, 30, 0, 3600, 600, 300, 3, False, None, True])
async def the_defaults(side):
    pool = side.pool_class(side.db.url(), open=False)
    names = "min_size max_size timeout max_waiting max_lifetime max_idle reconnect_timeout"
    return [
        getattr(pool, name) for name in f"{names} num_workers close_returns kwargs closed".split()
    ]


@gives([ValueError] * 7)
async def bad_sizes_are_refused(side):
    pool, sizes = await side.opened(), [(0, None), (-1, 2), (3, 2)]
    made = [await raised(side.make, min_size=least, max_size=most) for least, most in sizes]
    resized = [await raised(pool.resize, *pair) for pair in sizes]
    return [*made, *resized, await raised(side.make, num_workers=0)]


@gives(([PoolClosed] * 2, False, [PoolClosed] * 3, True))
async def a_pool_is_opened_once_and_closed_once(side):
    pool = side.make()
    before = [await raised(call) for call in (pool.getconn, pool.wait)]
    await done(pool.close())
    async with block(pool):
        await done(pool.open())
        conn, closed = await done(pool.getconn()), pool.closed
    await done(pool.putconn(conn))
    after = [await raised(call) for call in (pool.getconn, pool.wait, pool.open)]
    return before, closed, after, conn.closed


@pytest.mark.filterwarnings("ignore:opening the async pool")
@both_kinds
@both_modules
@pytest.mark.parametrize("by", ["constructor", "open"])
def test_opening_fills_the_pool_with_no_caller(db, whose, kind, by):
    async def case(side):
        pool = side.make(min_size=3, max_size=5, open=by == "constructor")
        if by == "open":
            await done(pool.open())
        await gauge(pool, "pool_available", 3)
        return len(db.sessions())

    assert Side(whose, kind, db).run(case) == 3


@gives((PoolTimeout, True))
async def wait_gives_up_and_closes_the_pool(side):
    pool = side.make(kwargs={"password": "wrong"})
    return await raised(pool.open, wait=True, timeout=0.1), pool.closed


@gives([PoolTimeout] * 2)
async def a_server_out_of_reach_is_a_timeout(side):
    pools = side.make(side.db.url(port=free_port())), side.make(kwargs={"password": "wrong"})
    for pool in pools:
        await done(pool.open())
    return [await raised(pool.getconn, 0.1) for pool in pools]


@gives(([1], 1))
async def a_block_commits_or_rolls_back_and_keeps_its_connection(side):
    pool, sessions = await side.opened(), set()

    async def insert(n):
        async with block(pool.connection()) as conn:
            sessions.add(
                await value(conn, f"insert into items values ({n}) returning pg_backend_pid()")
            )
            return 1 / n

    await raised(insert, 0)
    await insert(1)
    return side.db.items(), len(sessions)


@gives((psycopg.errors.UniqueViolation, 1))
async def a_failed_commit_reaches_the_caller(side):
    pool = await side.opened()
    statement = """create temp table t (n int unique initially deferred);
        insert into t values (1), (1)"""

    async def insert():
        async with block(pool.connection()) as conn:
            await done(conn.execute(statement))

    return await raised(insert), await request(pool, "select 1")


@gives(([], [ValueError] * 3, True))
async def putconn_rolls_back_and_works_once_from_anywhere(side):
    pool, other = await side.opened(), await side.opened()
    conn = await done(pool.getconn())
    await done(conn.execute("insert into items values (1)"))
    async with block(await done(side.connection_class.connect(side.db.url()))) as foreign:
        refusals = [await raised(pool.putconn, foreign), await raised(other.putconn, conn)]
    await side.elsewhere(raised(pool.putconn, conn))
    refusals.append(await raised(pool.putconn, conn))
    async with block(pool.connection()) as again:
        pass
    return side.db.items(), refusals, libpq(again) is libpq(conn)


@gives((PoolTimeout, PoolTimeout, TooManyRequests, PoolClosed, 4))
async def waiters_time_out_overflow_and_are_closed_out(side):
    pool = await side.opened()
    async with block(pool.connection()):
        given = await raised(pool.getconn, 0.02)
        pool.timeout = 0.02
        assigned = await raised(pool.getconn)
        pool.max_waiting = 1
        waiter = side.elsewhere(raised(pool.getconn, 10))
        await gauge(pool, "requests_waiting", 1)
        overflow = await raised(pool.getconn)
        await done(pool.close())
    return given, assigned, overflow, await waiter, pool.get_stats()["requests_errors"]


@gives(["configure", "check", "reset", "check", "reset"])
async def the_callbacks_run_in_order(side):
    calls = []

    def note(name):
        async def callback(conn):
            async with block(conn):  # It must not close the connection.
                await done(conn.execute("select 1"))
            calls.append(name)

        return side.callback(callback)

    pool = await side.opened(**{name: note(name) for name in ("configure", "check", "reset")})
    assert await request(pool) == await request(pool)
    await until(lambda: len(calls) == 5)
    return calls


@gives((1, PoolTimeout))
async def a_failed_check_is_retried_until_the_timeout(side):
    verdicts = [True, False]

    async def check(conn):
        assert verdicts.pop()

    pool = await side.opened(check=side.callback(check))
    return await request(pool, "select 1"), await raised(pool.getconn, 0.1)


@gives(["a", "b", "c", "d"])
async def each_dial_reads_the_settings_afresh(side):
    names = ["b", "a"]

    async def conninfo():
        return side.db.url()

    async def kwargs():
        return {"application_name": names.pop()}

    async def next_name():
        await done(pool.drain())
        return await request(pool, "show application_name")

    pool = await side.opened(side.callback(conninfo), kwargs=side.callback(kwargs))
    seen = [await request(pool, "show application_name"), await next_name()]
    pool.conninfo, pool.kwargs = side.db.url(application_name="c"), {}
    seen.append(await next_name())
    pool.kwargs["application_name"] = "d"
    return [*seen, await next_name()]


@gives((True, 1))
async def a_connection_closed_by_its_borrower_is_replaced(side):
    pool = await side.opened()
    async with block(pool.connection()) as conn:
        first = conn.info.backend_pid
        await done(conn.close())
    return await request(pool) != first, pool.get_stats()["returns_bad"]


@gives([(False, True, True)] * 2)
async def close_can_return_the_connection(side):
    async def close(self):
        if pool := getattr(self, "_pool", None):
            await done(pool.putconn(self))
        else:
            await done(side.connection_class.close(self))

    async def use(**options):
        pool = await side.opened(**options)
        conn = await done(pool.getconn())
        await done(conn.close())
        closed, same = bool(libpq(conn).status), await request(pool) == libpq(conn).backend_pid
        await done(pool.close())
        return closed, same, bool(libpq(conn).status)

    returning = type("Returning", (side.connection_class,), {"close": side.callback(close)})
    return [await use(close_returns=True), await use(connection_class=returning)]


@gives(ValueError)
async def a_block_whose_connection_was_returned_does_not_end_cleanly(side):
    pool = await side.opened()

    async def return_early():
        async with block(pool.connection()) as conn:
            await done(conn.execute("insert into items values (1)"))
            await done(pool.putconn(conn))

    return await raised(return_early)


@gives(["getconn", "putconn"])
async def a_block_goes_through_a_subclasss_methods(side):
    calls, base = [], side.pool_class

    def spy(name):
        return lambda *args, **kwargs: calls.append(name) or getattr(base, name)(*args, **kwargs)

    side.pool_class = type("Spy", (base,), {name: spy(name) for name in ("getconn", "putconn")})
    await request(await side.opened())
    return calls


@gives((3, 3, PoolTimeout))
async def resize_grows_and_shrinks(side):
    pool = await side.opened()
    await done(pool.resize(3))
    await gauge(pool, "pool_available", 3)
    sizes, held = (pool.min_size, pool.max_size), [await done(pool.getconn()) for _ in range(3)]
    await done(pool.resize(1))
    for conn in held:
        await done(pool.putconn(conn))
    await gauge(pool, "pool_size", 1)
    async with block(pool.connection()):
        return *sizes, await raised(pool.getconn, 0.02)


@gives(1)
async def idle_connections_close_down_to_min_size(side):
    pool = await side.opened(max_size=2, max_idle=0.1)
    async with block(pool.connection()), block(pool.connection()):
        pass
    await gauge(pool, "pool_size", 1)
    return pool.get_stats()["pool_available"]


@gives((set(), 2))
async def drain_replaces_idle_and_lent_connections(side):
    pool = await side.opened(min_size=2)
    before = side.db.sessions()
    async with block(pool.connection()) as conn:
        await done(pool.drain())
        await value(conn, "select 1")
    await gauge(pool, "pool_available", 2)
    await until(lambda: len(side.db.sessions()) == 2)
    return side.db.sessions() & before, len(before)


@gives((3, None))
async def check_replaces_dead_connections(side):
    pool = await side.opened(min_size=3)
    side.db.terminate_sessions()
    await done(pool.check())
    await gauge(pool, "pool_available", 3)
    return pool.get_stats()["connections_lost"], pool.get_stats().get("requests_num")


@gives((False, 0, psycopg.errors.AdminShutdown))
async def check_connection_pings(side):
    async with block((await side.opened()).connection()) as conn:
        await done(side.pool_class.check_connection(conn))
        state = conn.autocommit, conn.info.transaction_status
        side.db.terminate_sessions()
        return *state, await raised(side.pool_class.check_connection, conn)


GAUGES = {"pool_min": 1, "pool_max": 1, "pool_size": 1, "pool_available": 1, "requests_waiting": 0}
COUNTS = {"requests_num": 2, "requests_queued": 1, "connections_num": 1}


@gives((GAUGES | COUNTS, [True] * 3, GAUGES))
async def the_statistics_count_and_start_again(side):
    pool = await side.opened()
    async with block(pool.connection()) as conn:
        waiter = side.elsewhere(request(pool))
        await gauge(pool, "requests_waiting", 1)
        await value(conn, "select pg_sleep(0.02)")
    await waiter
    stats = pool.pop_stats()
    times = [stats.pop(name) > 0 for name in ("usage_ms", "requests_wait_ms", "connections_ms")]
    return stats, times, pool.get_stats()


@gives(True)
async def reconnect_failed_is_told_and_the_pool_recovers(side):
    told = []

    async def failed(pool):
        told.append(pool)

    options = {"reconnect_timeout": 0.1, "reconnect_failed": side.callback(failed)}
    pool = side.make(side.db.url(port=free_port()), **options)
    await done(pool.open())
    await until(lambda: told)
    pool.conninfo = side.db.url()
    await request(pool)
    return told[0] is pool


@gives(1)
async def a_caller_waits_for_a_server_that_starts_late(side):
    pool = side.make(side.db.url(port=free_port()))
    await done(pool.open())
    caller = side.elsewhere(request(pool, "select 1"))
    await until(lambda: {"requests_num", "connections_errors"} <= pool.get_stats().keys())
    pool.conninfo = side.db.url()
    return await caller


@both_kinds
@both_modules
@pytest.mark.parametrize("name", CASES)
def test_both_pools_agree(db, name, whose, kind):
    case, expected = CASES[name]
    assert Side(whose, kind, db).run(case) == expected


@both_modules
def test_cancelled_tasks_lose_no_connection_and_commit_nothing(db, whose):
    async def case(side):
        pool, inserted = await side.opened(), asyncio.Event()

        async def hold():
            async with pool.connection() as conn:
                await conn.execute("insert into items values (1)")
                inserted.set()
                await asyncio.Future()

        session, tasks = await request(pool), [asyncio.create_task(hold()) for _ in range(3)]
        await inserted.wait()
        for task in reversed(tasks):
            task.cancel()
        await asyncio.wait(tasks)
        return await request(pool) == session, db.items()

    assert Side(whose, "async", db).run(case) == (True, [])


@pytest.mark.parametrize("name", ["ConnectionPool", "AsyncConnectionPool"])
def test_every_method_takes_the_same_parameters(name):
    theirs, ours = getattr(psycopg_pool, name), getattr(stand_in, name)
    internals = {"run_task", "schedule_task", "worker"}
    for method in {each for each in dir(theirs) if each[0] != "_"} - internals | {"__init__"}:
        if callable(expected := getattr(theirs, method)):
            found = getattr(ours, method)
            parameters = [each for each in inspect.signature(found).parameters if each != "options"]
            assert parameters == list(inspect.signature(expected).parameters)
            assert inspect.iscoroutinefunction(found) == inspect.iscoroutinefunction(expected)
