"""What both SQLAlchemy pools guarantee between borrowers, and `lazy_begin`, on each driver."""

import asyncio
import threading
from concurrent.futures import wait
from contextlib import suppress
from functools import wraps

import pymysql
import pytest
from sqlalchemy import create_engine, event, exc, make_url, orm, text
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.util.concurrency import greenlet_spawn

from shardpool import PoolError, ThreadPool
from shardpool.integrations.sqlalchemy import AsyncShardPool, ShardPool
from tests.support.mysql import column
from tests.support.postgresql import CONFIGURE, ON_THE_SERVER
from tests.support.servers import wait_until

pytestmark = pytest.mark.py314t

PID, STATE = "select pg_backend_pid()", "select state from pg_stat_activity where pid = %s"
SLEEPING = "select 1 from pg_stat_activity where wait_event = 'PgSleep'"
DRIVERS = "psycopg", "pg8000", "psycopg_async", "asyncpg"
drivers = pytest.mark.parametrize("driver", DRIVERS)


class Engines(list):
    """Makes engines of one connection. An async one is used as its `sync_engine`."""

    def __call__(self, db, driver, on_connect=(), **options):
        url = make_url(db if isinstance(db, str) else db.url())
        url = url.set(drivername=f"{url.get_backend_name()}+{driver}", query={})
        options = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 10} | options
        if url.get_dialect().is_async:
            engine = create_async_engine(url, poolclass=AsyncShardPool, **options).sync_engine
        else:
            engine = create_engine(url, poolclass=ShardPool, **options)

        @event.listens_for(engine, "connect")
        def configure(conn, record):
            for statement in on_connect:
                conn.cursor().execute(statement)

        self.append(engine)
        return engine


@pytest.fixture
def make():
    return Engines()


def in_greenlet(test):
    """There, plain code can use an async engine too."""

    def run(**fixtures):
        try:
            test(**fixtures)
        finally:
            for engine in fixtures["make"]:
                engine.dispose()

    return wraps(test)(lambda **fixtures: asyncio.run(greenlet_spawn(run, **fixtures)))


def run(conn, *statements):
    for statement in statements:
        result = conn.execute(text(statement))
    return result.scalar() if result.returns_rows else None


def ask(engine, *statements):
    with engine.begin() as conn:
        return run(conn, *statements)


# Clean sessions


@drivers
@in_greenlet
def test_each_borrower_finds_the_session_as_the_listeners_left_it(db, make, driver):
    db.query("create function tenant() returns text return set_config('app.tenant', 'c', false)")
    engine = make(db, driver, CONFIGURE.split("; "))
    session = ask(engine, PID)
    for change, question in [*ON_THE_SERVER, ("select tenant()", "show app.tenant")]:
        before = ask(engine, question)
        ask(engine, change)
        assert ask(engine, question) == before, change
    assert (ask(engine, "show app.tenant"), ask(engine, PID)) == ("a", session)


@drivers
@in_greenlet
def test_what_goes_straight_to_the_driver_is_cleaned_too(db, make, driver):
    engine = make(db, driver)
    with engine.begin() as conn:
        conn.connection.cursor().execute("set work_mem = '9MB'")
    assert ask(engine, "show work_mem") == "4MB"


@drivers
@pytest.mark.parametrize(
    ("option", "cleanings"), [(None, [0, 1]), (True, [1, 2]), ("false", [0, 0])]
)
@in_greenlet
def test_clean_session_says_when_the_listeners_run_again(db, make, driver, option, cleanings):
    engine, calls, seen = make(db, driver, clean_session=option), [], []
    ask(engine, PID)
    event.listen(engine, "connect", lambda *_: calls.append(1))
    for statement in "insert into items values (1)", "set work_mem = '9MB'":
        ask(engine, statement)
        seen.append(len(calls))
    assert seen == cleanings


@in_greenlet
def test_mysql_is_cleaned_without_a_redial(mysql_db, make):
    engine = make(mysql_db, "pymysql", ["set @tenant = 'a'"])
    question = "select concat_ws(' ', @tenant, database(), connection_id(), is_free_lock('l'))"
    before = ask(engine, question)
    ask(engine, "set @tenant = 'b'", "select get_lock('l', 0)", "use mysql")
    assert ask(engine, question) == before
    assert before.startswith("a ")


@in_greenlet
def test_sqlite_is_reopened_unless_that_would_lose_the_database(tmp_path, make):
    on_disk = make(f"sqlite:///{tmp_path}/db", "pysqlite", ["pragma foreign_keys = on"])
    ask(on_disk, "pragma foreign_keys = off")
    assert ask(on_disk, "pragma foreign_keys") == 1
    in_memory = make("sqlite://", "pysqlite")
    ask(in_memory, "pragma foreign_keys = on", "create table t as select 1")
    assert ask(in_memory, "select * from t") == 1


# No silent loss


@drivers
@pytest.mark.parametrize("cause", ["select 1 / 0", "select pg_terminate_backend(pg_backend_pid())"])
@in_greenlet
def test_a_block_that_lost_writes_raises_and_names_the_cause(db, make, driver, cause):
    engine = make(db, driver)
    with pytest.raises(PoolError, match="not committed") as caught, engine.begin() as conn:
        run(conn, "insert into items values (1)")
        with pytest.raises(exc.DBAPIError):
            run(conn, cause)
    assert "terminate" in cause or "division by zero" in str(caught.value)
    ask(engine, "insert into items values (2)")
    assert db.items() == [2]


@drivers
@in_greenlet
def test_a_block_that_lost_nothing_ends_quietly(db, make, driver):
    engine = make(db, driver)
    with engine.begin() as conn, suppress(exc.DBAPIError):
        run(conn, "select 1 / 0")
    with engine.begin() as conn:
        run(conn, "insert into items values (1)")
        with suppress(exc.DBAPIError), conn.begin_nested():
            run(conn, "select 1 / 0")
    assert db.items() == [1]


@in_greenlet
def test_mysql_commits_nothing_after_a_deadlock(mysql_db, make):
    engine = make(mysql_db, "pymysql")
    with pymysql.connect(**mysql_db.login()) as rival, ThreadPool(1) as workers:
        column(rival, "insert into items values (2), (3), (4), (5)")  # The smaller one is undone.
        with pytest.raises(PoolError, match="Deadlock"), engine.begin() as conn:
            run(conn, "insert into items values (1)")
            blocked = workers.submit(column, rival, "insert into items values (1)")
            for n in 2, 6:
                with pytest.raises(exc.DBAPIError, match="Deadlock"):
                    run(conn, f"insert into items values ({n})")
        blocked.result()
    assert mysql_db.items() == []


@in_greenlet
def test_sqlite_commits_nothing_after_it_has_rolled_back(tmp_path, make):
    engine = make(f"sqlite:///{tmp_path}/db", "pysqlite")
    ask(engine, "create table t (n int unique on conflict rollback)")
    with pytest.raises(PoolError, match="UNIQUE"), engine.begin() as conn:
        for n in 1, 1, 2:
            with suppress(exc.IntegrityError):
                run(conn, f"insert into t values ({n})")
    assert ask(engine, "select count(*) from t") == 0


# Nothing works after the return


def check_nothing_works_after_the_return(engine):
    with engine.connect() as conn:
        proxy = conn.connection
        kept = proxy.dbapi_connection
        cursor = proxy.cursor()
    with engine.begin() as conn:
        run(conn, "insert into items values (1)")
        for use in proxy.rollback, kept.cursor, lambda: cursor:
            with pytest.raises(Exception, match=r"pool|closed"):
                use().execute("insert into items values (2)")
        for each in cursor, kept, proxy:
            each.close()
    assert ask(engine, "select sum(n) from items") == 1
    assert engine.pool.shardpool.metrics().created == 1


@drivers
@in_greenlet
def test_nothing_works_after_the_return(db, make, driver):
    check_nothing_works_after_the_return(make(db, driver))


@in_greenlet
def test_nothing_works_after_the_return_on_mysql_or_sqlite(mysql_db, tmp_path, make):
    check_nothing_works_after_the_return(make(mysql_db, "pymysql"))
    engine = make(f"sqlite:///{tmp_path}/db", "pysqlite")
    ask(engine, "create table items (n int)")
    check_nothing_works_after_the_return(engine)


@in_greenlet
def test_a_half_read_result_holds_nobody_to_its_snapshot_on_sqlite(tmp_path, make):
    engine, writer = (make(f"sqlite:///{tmp_path}/db", "pysqlite") for _ in range(2))
    ask(engine, "create table t as values (1), (2), (3)")
    with engine.connect() as conn:
        short = conn.execute(text("select * from t"))
        endless = conn.execute(
            text("with r as (select * from t union all select * from r) select * from r")
        )
    ask(writer, "delete from t")
    assert (ask(engine, "select count(*) from t"), short.scalars().all()) == (0, [1, 2, 3])
    with pytest.raises(exc.ResourceClosedError, match="gone back"):
        endless.all()


# lazy_begin


@drivers
@in_greenlet
def test_a_session_holds_nothing_until_its_first_write(db, make, driver):
    engine = make(db, driver, lazy_begin=True)
    with orm.Session(engine) as session:
        pid, rows = run(session, PID), session.execute(text("select generate_series(1, 3)"))
        assert (engine.pool.checkedout(), db.admin(STATE, pid)) == (0, ["idle"])
        assert "generate" in db.admin("select query from pg_stat_activity where pid = %s", pid)[0]
        ask(engine, "insert into items values (1)")
        assert rows.scalars().all() == [1, 2, 3]
        with pytest.raises(exc.DBAPIError):
            run(session, "select 1 / 0")
        assert engine.pool.checkedout() == 0
        assert run(session, "insert into items values (2)", "select count(*) from items") == 2
        assert (engine.pool.checkedout(), db.items()) == (1, [1])
        session.rollback()
        run(session, "insert into items values (3)")
        session.commit()
    assert (engine.pool.checkedout(), db.items()) == (0, [1, 3])


@drivers
@in_greenlet
def test_what_needs_a_transaction_gets_one_and_keeps_its_connection(db, make, driver):
    engine = make(db, driver, lazy_begin=True)
    pid = ask(engine, PID)
    for begin in [
        lambda conn: run(conn, "select from items for update"),
        lambda conn: run(conn, "set local work_mem = '9MB'"),
        lambda conn: conn.begin_nested(),
        lambda conn: conn.execution_options(isolation_level="REPEATABLE READ"),
        lambda conn: conn.execution_options(stream_results=True),
    ]:
        with engine.connect() as conn:
            begin(conn)
            run(conn, "select 1")
            assert (engine.pool.checkedout(), db.admin(STATE, pid)) == (1, ["idle in transaction"])
    for strict in {"isolation_level": "SERIALIZABLE"}, {}:
        with make(db, driver, lazy_begin=True, **strict).connect() as conn:
            assert db.admin(STATE, run(conn, PID)) == ["idle in transaction"]
        db.admin(f"alter database {db.name} set default_transaction_isolation = 'repeatable read'")


@drivers
@in_greenlet
def test_a_stricter_level_that_is_chosen_later_gets_its_transaction(db, make, driver):
    listening = make(db, driver, lazy_begin=True)
    choose = listening.dialect.set_isolation_level
    event.listen(listening, "checkout", lambda conn, *_: choose(conn, "SERIALIZABLE"))
    uncleaned = make(db, driver, lazy_begin=True, clean_session=False)
    ask(uncleaned, "set default_transaction_isolation = 'repeatable read'")
    for engine in listening, uncleaned:
        with engine.connect() as conn:
            assert db.admin(STATE, run(conn, PID)) == ["idle in transaction"]


@drivers
@in_greenlet
def test_a_change_of_the_session_lasts_until_the_close(db, make, driver):
    engine = make(db, driver, lazy_begin=True)
    with engine.connect() as conn:
        run(conn, "set work_mem = '9MB'")
        conn.commit()
        assert run(conn, "show work_mem") == "9MB"
        assert engine.pool.shardpool.metrics().pins == 1
    assert ask(engine, "show work_mem") == "4MB"


@pytest.mark.parametrize("driver", ["psycopg_async", "asyncpg"])
def test_the_drivers_own_work_after_a_read_is_in_the_transaction(db, make, driver):
    async def main(engine):
        async with engine.connect() as conn:
            await conn.execute(text("select 1"))
            with pytest.raises(exc.InvalidRequestError, match="get_raw_connection"):
                conn.info.clear()
            raw = (await conn.get_raw_connection()).driver_connection
            async with raw.transaction():
                await raw.execute("insert into items values (1)")
            assert await conn.scalar(text("select count(*) from items")) == 1
        await engine.dispose()

    asyncio.run(main(AsyncEngine(make(db, driver, lazy_begin=True))))
    assert db.items() == []


@drivers
@in_greenlet
def test_a_connection_that_is_lost_between_reads_is_replaced(db, make, driver):
    killer = make(db, driver)
    with make(db, driver, lazy_begin=True, ping_after=None).connect() as conn:
        ask(killer, f"select pg_terminate_backend({(first := run(conn, PID))}, 10000)")
        assert run(conn, PID) != first


@drivers
@in_greenlet
def test_lastval_is_never_another_borrowers(db, make, driver):
    db.query("create sequence s")
    with make(db, driver, lazy_begin=True).connect() as conn:
        assert run(conn, "select nextval('s')", "select lastval()") == 1
        conn.commit()
        with pytest.raises(exc.SQLAlchemyError, match="RETURNING"):
            run(conn, "select lastval()")


def test_lazy_begin_is_refused_on_other_databases():
    with pytest.raises(ValueError, match="needs PostgreSQL"):
        create_engine("sqlite://", poolclass=ShardPool, lazy_begin=True)


# Holders and cancellation


def test_a_timeout_names_the_longest_holder(db, make):
    engine = make(db, "psycopg", pool_timeout=0)
    with engine.connect(), pytest.raises(exc.TimeoutError, match="names_the_longest_holder"):
        engine.connect()
    engine.dispose()


def check_a_cancel_ends_a_query_and_a_wait(engine, slow, is_running):
    def job():
        with engine.begin() as conn:
            run(conn, "insert into items values (1)", slow)

    ask(engine, "select 1")
    with ThreadPool(2) as workers, workers.group() as group:
        group.submit(job)
        group.submit(job)
        wait_until(lambda: is_running() and engine.pool.shardpool.metrics().pending, "both jobs")
        group.cancel()
    assert ask(engine, "select count(*) from items") == 0
    engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "pg8000"])
def test_a_cancel_ends_a_query_and_a_wait(db, make, driver):
    engine = make(db, driver, pool_timeout=None)
    check_a_cancel_ends_a_query_and_a_wait(
        engine, "select pg_sleep(999)", lambda: db.admin(SLEEPING)
    )


def test_a_cancel_reaches_a_session_that_an_earlier_job_opened(db, make):
    engine = make(db, "psycopg")
    with orm.Session(engine) as session, ThreadPool(1) as workers, workers.group() as group:
        workers.submit(run, session, "select 1").result()
        job = group.submit(run, session, "select pg_sleep(60)")
        wait_until(lambda: db.admin(SLEEPING), "the query")
        group.cancel()
        assert not wait([job], 30).not_done
    engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg_async", "asyncpg"])
@pytest.mark.parametrize("kind", ["coroutine", "function"])
def test_a_cancel_ends_a_query_and_a_wait_on_an_async_engine(db, make, driver, kind):
    engine = make(db, driver, pool_timeout=None)

    async def coroutine():
        await greenlet_spawn(ask, engine, "insert into items values (1)", "select pg_sleep(999)")

    job = coroutine if kind == "coroutine" else lambda: asyncio.run(coroutine())
    with ThreadPool(2) as workers, workers.group() as group:
        group.submit(job)
        group.submit(job)
        wait_until(lambda: db.admin(SLEEPING) and engine.pool.shardpool.metrics().pending, "both")
        group.cancel()
    wait_until(lambda: not db.admin(SLEEPING), "the query to end")
    assert asyncio.run(greenlet_spawn(ask, engine, "select count(*) from items")) == 0
    asyncio.run(greenlet_spawn(engine.dispose))


def test_a_cancel_ends_a_query_on_mysql(mysql_db, make):
    sleeping = "select 1 from information_schema.processlist where state = 'User sleep'"
    engine, slow = make(mysql_db, "pymysql", pool_timeout=None), "select sleep(999) from items"
    check_a_cancel_ends_a_query_and_a_wait(engine, slow, lambda: mysql_db.admin(sleeping))


def test_a_cancel_ends_a_query_on_sqlite(tmp_path, make):
    engine, began = make(f"sqlite:///{tmp_path}/db", "pysqlite"), threading.Event()
    event.listen(engine, "connect", lambda conn, _: conn.create_function("began", 0, began.set))
    ask(engine, "create table items (n int)")
    endless = (
        "with recursive r(n) as (select began() union all select n from r) select max(n) from r"
    )
    check_a_cancel_ends_a_query_and_a_wait(engine, endless, began.is_set)
