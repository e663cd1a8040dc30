"""What `AsyncShardPool` does and SQLAlchemy's pool cannot: many loops, bad days, and forks."""

import asyncio
import gc

import pytest
import uvloop
from sqlalchemy import AsyncAdaptedQueuePool, event, exc, text
from sqlalchemy.util import await_only

from shardpool import Budget
from shardpool._engine import advance_clock
from shardpool.integrations.sqlalchemy import AsyncShardPool
from tests.integrations.sqlalchemy.engines import (
    DRIVERS,
    engine_of,
    leaking,
    make_engine,
    scalar,
    url_of,
)
from tests.support.loops import on_loops, until
from tests.support.programs import python
from tests.support.servers import wait_until

pytestmark = [pytest.mark.py314t, pytest.mark.parametrize("driver", DRIVERS)]


def limited_login(db, driver, limit):
    """The server itself refuses a connection beyond the limit."""
    password = db.server.password
    db.admin(f"create role {db.name} login password '{password}' connection limit {limit}")
    return url_of(db, driver, username=db.name)


def echo(engine, number):
    return scalar(engine, text(f"select {number} from pg_sleep(0.002)"))


def test_many_loops_share_one_cap(db, driver):
    engine = make_engine(db, driver, pool_size=2, max_overflow=1)
    open_now, counts = set(), []

    @event.listens_for(engine.sync_engine, "connect")
    def opened(conn, record):
        open_now.add(conn)
        counts.append(len(open_now))

    event.listen(engine.sync_engine, "close", lambda conn, record: open_now.remove(conn))

    async def work(number):
        return [await echo(engine, number) for _ in range(3)]

    assert on_loops(4, 4, work) == [[number] * 3 for number in range(16)]
    asyncio.run(engine.dispose())
    assert max(counts) <= 3
    assert not open_now


def test_two_engines_on_many_loops_stay_within_a_budget(db, driver):
    url, budget = limited_login(db, driver, 2), Budget(2)
    engines = [make_engine(db, driver, url=url, pool_size=0, budget=budget) for _ in range(2)]
    assert on_loops(3, 4, lambda number: echo(engines[number % 2], number)) == list(range(12))
    assert [engine.pool.shardpool.metrics().connect_failures for engine in engines] == [0, 0]
    for engine in engines:
        asyncio.run(engine.dispose())


@pytest.mark.parametrize(
    ("run", "tls"), [(asyncio.run, False), (asyncio.run, True), (uvloop.run, True)]
)
def test_loops_come_and_go(db, driver, run, tls):
    engine = make_engine(db, driver, url=url_of(db, driver, tls=tls), pool_size=1, max_overflow=0)

    async def contend():
        return await asyncio.gather(scalar(engine), scalar(engine))

    sessions = {pid for _ in range(3) for pid in run(contend())}
    assert len(sessions) == (1 if driver == "psycopg" else 3)
    run(engine.dispose())
    wait_until(lambda: not db.sessions(), "the sessions to end")


def test_sqlalchemys_own_pool_fails_on_the_second_loop(db, driver):
    script = f"""
import asyncio, os
from sqlalchemy.ext.asyncio import create_async_engine
url = {url_of(db, driver).render_as_string(False)!r}
engine = create_async_engine(url, pool_size=1, max_overflow=0)
async def use():
    async with engine.connect() as conn:
        await conn.exec_driver_sql("select")
async def contend():
    await asyncio.gather(use(), use())
asyncio.run(contend())
try:
    asyncio.run(contend())
except RuntimeError as error:
    print("loop" in str(error), flush=True)
os._exit(0)
"""
    assert python("-c", script, env={}).stdout == "True\n"


def test_a_stopped_loop_gives_up_its_place(db, driver, caplog):
    engine = make_engine(db, driver, pool_size=1, max_overflow=0)

    async def newcomer():
        pid = await scalar(engine)
        await until(lambda: db.sessions() == {pid})
        await engine.dispose()

    with asyncio.Runner() as stopped:
        stopped.run(scalar(engine))
        asyncio.run(newcomer())
    assert caplog.messages == []


@pytest.mark.filterwarnings("ignore")  # SQLAlchemy and the drivers all warn of it.
@leaking()
def test_a_connection_that_outlives_its_loop_frees_its_place_when_collected(db, driver):
    engine = make_engine(db, driver, pool_size=1, max_overflow=0, pool_timeout=10)
    forgotten = asyncio.run(engine.connect().start())
    del forgotten
    gc.collect()
    assert asyncio.run(scalar(engine))
    asyncio.run(engine.dispose())


@pytest.mark.parametrize("disposed", [False, True])
def test_a_loop_waits_while_another_sets_up_the_first_connection(db, driver, disposed):
    engine, seen = make_engine(db, driver), []
    if disposed:
        asyncio.run(engine.dispose())

    async def hold(_):
        async with engine.connect():
            await until(lambda: len(seen) == 4)

    @event.listens_for(engine.sync_engine, "first_connect")
    def slowly(conn, record):
        await_only(until(lambda: len(db.sessions()) == 3))
        seen.append("first")

    event.listen(engine.sync_engine, "connect", lambda *_: seen.append("connect"))
    on_loops(3, 1, hold)
    asyncio.run(engine.dispose())
    assert seen == ["first", "connect", "connect", "connect"]


def test_a_restart_fails_a_request_only_on_sqlalchemys_pool(db, driver):
    async def main():
        async with engine_of(db, driver) as ours:
            async with engine_of(db, driver, AsyncAdaptedQueuePool) as theirs:
                await asyncio.gather(scalar(ours), scalar(ours), scalar(theirs))
                db.server.restart()
                assert await scalar(ours)
                with pytest.raises((exc.DBAPIError, ConnectionError)):
                    await scalar(theirs)

    asyncio.run(main())


def test_callers_on_many_loops_wait_out_an_outage(db, driver):
    events = []
    engine = make_engine(db, driver, retry_for=30, on_event=events.append)

    def bring_back():
        try:
            wait_until(lambda: engine.pool.shardpool.metrics().retries > 5, "retries")
        finally:
            db.server.start()

    asyncio.run(scalar(engine))  # A pool that has never connected does not wait.
    db.server.stop()
    assert on_loops(2, 2, lambda number: echo(engine, number), bring_back) == [0, 1, 2, 3]
    asyncio.run(engine.dispose())
    assert {"dial_failed", "opened", "closed"} <= {each.kind for each in events}


def test_callers_share_what_a_full_server_admits(db, driver):
    async def main():
        async with engine_of(db, driver, url=limited_login(db, driver, 1)) as engine:
            slow = text("select 1 from pg_sleep(0.1)")
            await scalar(engine)
            assert await asyncio.gather(*(scalar(engine, slow) for _ in range(3))) == [1] * 3
            assert engine.pool.shardpool.metrics().refused_as_full

    asyncio.run(main())


def test_a_request_outlives_a_nat_that_drops_the_idle_flows(db, driver, proxy):
    async def main():
        url = url_of(db, driver, port=proxy.port)
        async with engine_of(db, driver, url=url, pool_timeout=2) as engine:
            first = await scalar(engine)
            proxy.forget()
            advance_clock(1)
            assert await scalar(engine) != first
            assert engine.pool.shardpool.metrics().recycle_failures == 1

    asyncio.run(main())


def test_a_demoted_server_costs_one_request(db, driver):
    async def main():
        insert = text("insert into items values (1) returning n")
        async with engine_of(db, driver, clean_session=False) as engine:
            async with engine.connect() as first, engine.connect() as second:
                for conn in first, second:
                    await conn.execute(text("set default_transaction_read_only = on"))
                    await conn.commit()
            with pytest.raises(exc.DBAPIError, match="read-only"):
                await scalar(engine, insert)
            assert await asyncio.gather(scalar(engine, insert), scalar(engine, insert)) == [1, 1]

    asyncio.run(main())


FORK = """
import asyncio, gc, os, sys
from sqlalchemy import AsyncAdaptedQueuePool, text
from sqlalchemy.ext.asyncio import create_async_engine
from shardpool.integrations.sqlalchemy import AsyncShardPool

engine = create_async_engine(sys.argv[1], poolclass=globals()[sys.argv[2]])

async def pid():
    async with engine.connect() as conn:
        return await conn.scalar(text("select pg_backend_pid()"))

async def begin():
    held = await engine.connect()
    await held.execute(text("insert into items values (1)"))
    return held, await pid()

async def child():
    own = await pid() != parents
    if own:
        await held.close()
        await engine.dispose()
        gc.collect()
    return own

runner = asyncio.Runner()
held, parents = runner.run(begin())
if not os.fork():
    try:
        print(asyncio.run(child()), flush=True)
    finally:
        os._exit(0)
os.wait()
if sys.argv[2] == "AsyncShardPool":
    runner.run(held.commit())
    print(runner.run(pid()) == parents, flush=True)
os._exit(0)
"""


def test_a_forked_child_has_its_own_connections_and_spares_its_parents(db, driver):
    def run(kind):
        url = url_of(db, driver).render_as_string(False)
        return python("-c", FORK, url, kind.__name__, env={}).stdout.split()

    assert (run(AsyncShardPool), db.items()) == (["True", "True"], [1])
    assert run(AsyncAdaptedQueuePool) != ["True"]
