"""`AsyncShardPool` keeps the contract of SQLAlchemy's own async pool. Most cases run on both."""

import asyncio
import gc
import itertools

import pytest
from sqlalchemy import AsyncAdaptedQueuePool, create_engine, event, exc, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from shardpool import Budget, adapters
from shardpool.integrations.sqlalchemy import AsyncShardPool, ShardPool
from tests.integrations.sqlalchemy.engines import (
    DRIVERS,
    PID,
    engine_of,
    leaking,
    make_engine,
    scalar,
    url_of,
)
from tests.support.loops import cancel_at, until
from tests.support.pages import ROOT, promised_output, snippets
from tests.support.programs import python

pytestmark = pytest.mark.py314t

EVENTS = "first_connect", "connect", "checkout", "reset", "checkin", "invalidate", "close"

drivers = pytest.mark.parametrize("driver", DRIVERS)
both = pytest.mark.parametrize("kind", [AsyncAdaptedQueuePool, AsyncShardPool])


@drivers
@both
def test_a_session_commits_and_what_is_left_open_rolls_back(db, driver, kind):
    async def main():
        async with engine_of(db, driver, kind) as engine:
            async with AsyncSession(engine) as session, session.begin():
                await session.execute(text("insert into items values (1)"))
                first = await session.scalar(PID)
            async with engine.connect() as conn:
                await conn.execute(text("insert into items values (2)"))
            with pytest.raises(exc.DBAPIError):
                await scalar(engine, text("select 1 / 0"))
            async with engine.connect() as conn:
                rows = [n async for (n,) in await conn.stream(text("select n from items"))]
                assert (rows, await conn.scalar(PID)) == ([1], first)

    asyncio.run(main())


@drivers
def test_events_and_status_are_those_of_sqlalchemys_pool(db, driver):
    async def story(kind):
        seen = []
        async with engine_of(db, driver, kind, pool_size=1, max_overflow=1) as engine:
            for name in EVENTS:
                event.listen(engine.sync_engine, name, lambda *_, name=name: seen.append(name))
            async with engine.connect() as first, engine.connect():
                first.sync_connection.connection.record_info["mark"] = 1
                seen.append(engine.pool.status())
            seen.append(engine.pool.status())
            async with engine.connect() as conn:
                conn.sync_connection.connection.record_info["mark"] = 2
                await conn.invalidate()
            seen.append(engine.pool.status())
            async with engine.connect() as conn:
                seen.append(conn.sync_connection.connection.record_info["mark"])
        return seen

    assert asyncio.run(story(AsyncShardPool)) == asyncio.run(story(AsyncAdaptedQueuePool))


@drivers
@both
def test_a_caller_at_the_cap_times_out_and_the_next_gets_the_return(db, driver, kind):
    async def main():
        async with engine_of(db, driver, kind, pool_size=1, max_overflow=0) as engine:
            async with engine.connect() as conn:
                held = await conn.scalar(PID)
                waiting = asyncio.create_task(scalar(engine))
                await asyncio.sleep(0)
            assert await waiting == held
        async with engine_of(db, driver, kind, pool_size=1, max_overflow=0, pool_timeout=1) as one:
            async with one.connect():
                with pytest.raises(exc.TimeoutError):
                    await one.connect()

    asyncio.run(main())


@drivers
@both
def test_pre_ping_replaces_a_dead_connection(db, driver, kind):
    async def main():
        async with engine_of(db, driver, kind, pool_pre_ping=True) as engine:
            first = await scalar(engine)
            assert await scalar(engine) == first
            db.terminate_sessions()
            assert await scalar(engine) != first

    asyncio.run(main())


@drivers
@both
def test_dispose_closes_the_idle_connections_and_the_engine_goes_on(db, driver, kind):
    async def main():
        async with engine_of(db, driver, kind) as engine:
            first = await scalar(engine)
            await engine.dispose()
            await until(lambda: not db.sessions())
            assert await scalar(engine) != first

    asyncio.run(main())


@drivers
def test_a_waiter_outlasts_a_disposal(db, driver):
    async def main():
        async with engine_of(db, driver, pool_size=1, max_overflow=0) as engine:
            old = engine.pool.shardpool
            async with engine.connect():
                waiting = asyncio.create_task(scalar(engine))
                await until(lambda: old.metrics().pending)
                await engine.dispose()
            assert await waiting
            await until(lambda: not db.sessions())
            assert old.closed

    asyncio.run(main())


@both
def test_the_sync_engine_can_be_disposed_of_with_no_loop(db, kind):
    engine = make_engine(db, "psycopg", kind)
    engine.sync_engine.dispose()
    assert asyncio.run(scalar(engine))
    asyncio.run(engine.dispose())


@drivers
@both
@pytest.mark.filterwarnings("ignore")  # SQLAlchemy and the drivers all warn of it.
@leaking()
def test_a_connection_left_to_the_collector_frees_its_place(db, driver, kind):
    async def main():
        async with engine_of(db, driver, kind, pool_size=1, max_overflow=0) as engine:
            conn = await engine.connect()
            await conn.execute(text("insert into items values (1)"))
            del conn
            gc.collect()
            assert await scalar(engine, text("select count(*) from items")) == 0

    asyncio.run(main())


@drivers
def test_a_dropped_engine_closes_its_connections_while_its_loop_lives(db, driver):
    async def main():
        engine = make_engine(db, driver)
        assert await scalar(engine) in db.sessions()
        del engine
        await until(lambda: gc.collect() >= 0 and not db.sessions())

    asyncio.run(main())


@drivers
@pytest.mark.parametrize("late", [False, True], ids=["early", "late"])
@pytest.mark.parametrize("start", ["cold", "pinged", "queued"])
def test_a_cancellation_at_any_await_loses_no_place_and_leaves_nothing(db, driver, start, late):
    async def work(engine):
        async with engine.connect() as conn:
            await conn.execute(text("insert into items values (1)"))
            await conn.scalar(text("select 'cancelled'"))

    async def main():
        options = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 10, "ping_after": 0}
        async with engine_of(db, driver, **options) as engine:
            for number in itertools.count(1):
                if start == "cold":
                    await adapters.drain(engine.pool.shardpool)
                ahead = [scalar(engine)] if start == "queued" else []
                *_, cut = await asyncio.gather(*ahead, cancel_at(number, work(engine), late=late))
                assert await scalar(engine, text("select 'next' || count(*) from items")) == "next0"
                figures = engine.pool.shardpool.metrics()
                assert (engine.pool.checkedout(), figures.leaked) == (0, 0)
                if not cut:
                    break
            assert number > 4

    asyncio.run(main())


@pytest.mark.parametrize("kind", [ShardPool, AsyncShardPool])
def test_every_tuning_option_reaches_the_pool_and_outlasts_a_disposal(db, kind):
    events = []
    options = dict.fromkeys(adapters.TUNING, 3) | {"min_total": 1, "name": "orders"}
    options |= {"budget": Budget(3), "on_event": events.append}
    create = create_engine if kind is ShardPool else create_async_engine
    engine = create(url_of(db, "psycopg"), poolclass=kind, pool_recycle=60, **options)
    getattr(engine, "sync_engine", engine).dispose()
    assert {name: getattr(engine.pool.shardpool.config, name) for name in options} == options
    if kind is ShardPool:
        engine.connect().close()
        engine.dispose()
    else:
        asyncio.run(scalar(engine))
        asyncio.run(engine.dispose())
    assert (events[0].kind, events[0].pool) == ("opened", "orders")


@drivers
def test_a_refused_login_is_the_same_error_at_once(db, driver):
    async def error_of(kind):
        engine = create_async_engine(url_of(db, driver).set(password="hunter2"), poolclass=kind)
        with pytest.raises(Exception, match="password authentication failed") as caught:
            await engine.connect()
        return caught.type, engine.pool

    ours, pool = asyncio.run(error_of(AsyncShardPool))
    assert ours is asyncio.run(error_of(AsyncAdaptedQueuePool))[0]
    assert pool.shardpool.metrics().connect_failures == 1


def test_the_sync_pool_needs_no_greenlet(db):
    script = f"""
import sys
sys.modules["greenlet"] = None
from sqlalchemy import create_engine, text
from shardpool.integrations.sqlalchemy import ShardPool
engine = create_engine({url_of(db, "psycopg").render_as_string(False)!r}, poolclass=ShardPool)
with engine.connect() as conn:
    print(conn.scalar(text("select 1")))
engine.dispose()
"""
    assert python("-c", script, env={}).stdout == "1\n"


@pytest.mark.parametrize("index", [0, 1])
def test_the_manuals_lines_print_what_their_comments_say(db, index):
    script = snippets(ROOT / "docs" / "sqlalchemy.md")[index]
    done = python("-c", script, env=db.environment())
    assert (done.stdout.splitlines(), done.stderr) == (promised_output(script), "")
