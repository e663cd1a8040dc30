"""A loop that ends while its tasks have connections of an `AsyncShardPool`."""

import asyncio
import threading

import pytest
import uvloop
from sqlalchemy import AsyncAdaptedQueuePool, exc, text
from sqlalchemy.ext.asyncio import AsyncSession

from shardpool.integrations.sqlalchemy import AsyncShardPool
from tests.integrations.sqlalchemy.engines import DRIVERS, leaking, make_engine, scalar
from tests.support.loops import end_loop_during, on_loops, until
from tests.support.servers import wait_until

# SQLAlchemy and the drivers all warn of a connection that nobody closed.
pytestmark = [pytest.mark.py314t, pytest.mark.filterwarnings("ignore")]

INSERT = text("insert into items values (1)")
ONE = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 5}

drivers = pytest.mark.parametrize("driver", DRIVERS)


@drivers
@leaking()
def test_a_close_that_is_cancelled_before_it_begins_frees_its_place(db, driver):
    engine, kept = make_engine(db, driver, **ONE), []

    async def work():
        async with engine.connect() as conn:
            kept.append(conn)
            await conn.execute(INSERT)
            asyncio.get_running_loop().stop()  # The task that closes it is made, but not begun.

    with asyncio.Runner() as runner:
        kept.append(runner.get_loop().create_task(work()))
        runner.get_loop().run_forever()
    assert engine.pool.checkedout() == 0
    wait_until(lambda: not db.sessions(), "the session to end")
    assert asyncio.run(scalar(engine, text("select count(*) from items"))) == 0
    asyncio.run(engine.dispose())


@drivers
@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("abruptly", [False, True])
@leaking()
def test_an_unfinished_tasks_place_goes_to_a_waiter_on_another_loop(db, driver, abruptly, new_loop):
    engine, held, kept = make_engine(db, driver, **ONE), threading.Event(), []

    async def hold():
        kept.append(session := AsyncSession(engine))
        await session.execute(INSERT)
        held.set()
        await asyncio.Future()

    async def wait(_):
        await until(held.is_set)
        return await scalar(engine, text("select count(*) from items"))

    def is_wanted():
        return held.is_set() and engine.pool.shardpool.metrics().pending

    def end():
        kept.append(end_loop_during(hold(), is_wanted, abruptly=abruptly, new_loop=new_loop))

    assert on_loops(1, 1, wait, end) == [0]
    with pytest.raises((exc.DBAPIError, RuntimeError, AttributeError)):
        asyncio.run(kept[0].commit())
    assert (db.items(), engine.pool.checkedout()) == ([], 0)
    asyncio.run(engine.dispose())
    kept.clear()


@pytest.mark.parametrize("kind", [AsyncAdaptedQueuePool, AsyncShardPool])
def test_a_psycopg_session_can_go_on_in_the_next_loop(db, kind):
    engine = make_engine(db, "psycopg", kind, **ONE)
    session = AsyncSession(engine)
    asyncio.run(session.execute(INSERT))
    assert engine.pool.checkedout() == 1
    asyncio.run(session.commit())
    assert (db.items(), engine.pool.checkedout()) == ([1], 0)
    assert asyncio.run(scalar(engine))
    asyncio.run(engine.dispose())


@drivers
@leaking()
def test_a_loop_that_closes_while_it_sets_up_the_first_connection_holds_up_no_other(db, driver):
    engine, stuck = make_engine(db, driver, **ONE), []

    initialize = engine.dialect.initialize

    def slow_at_first(conn):
        if not stuck:
            stuck.append(conn)
            conn.exec_driver_sql("select pg_sleep(1)")
        initialize(conn)

    engine.dialect.initialize = slow_at_first
    end_loop_during(scalar(engine), lambda: stuck, abruptly=True)
    assert asyncio.run(scalar(engine))
    assert engine.dialect.default_schema_name == "public"
    asyncio.run(engine.dispose())
