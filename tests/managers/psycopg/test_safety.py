"""Between psycopg's borrowers nothing is inherited, lost or shared; and `lazy_begin`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import psycopg
import pytest
from psycopg import errors, sql
from psycopg.pq import TransactionStatus

from shardpool import AsyncPool, Pool, PoolError
from shardpool.adapters.sql import catalog
from shardpool.integrations.psycopg_pool import ConnectionPool
from shardpool.managers.dbapi import DBAPI
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg
from tests.support.psycopg import libpq, scenario_for
from tests.support.scripts import done
from tests.support.servers import wait_until
from tests.support.tracing import Traced

pytestmark = pytest.mark.servers

TENANT = "select coalesce(current_setting('app.tenant', true), '')"
SET_TENANT = "select set_config('app.tenant', 'acme', false)"
INSERT = "insert into items values (1)"
MARKING_TRIGGER = """
    create function mark() returns trigger language plpgsql as
    $$ begin perform set_config('app.tenant', 'acme', false); return new; end $$;
    create trigger mark before insert on items for each row execute function mark()
"""
RUNNING = "select count(*) from pg_stat_activity where wait_event = 'PgSleep' and datname = %s"


@pytest.fixture(params=["sync", "async"])
def scenario(request):
    return scenario_for(request.param)


@pytest.fixture
def pool(db):
    with Pool(Psycopg(db.url()), max_total=1) as pool:
        yield pool


async def value(conn, statement):
    return (await done((await done(conn.execute(statement))).fetchone()))[0]


@asynccontextmanager
async def entered(block):
    if hasattr(block, "__aenter__"):
        async with block as given:
            yield given
    else:
        with block as given:
            yield given


def caught(conn, statement):
    with pytest.raises(psycopg.Error):
        conn.execute(statement)


# Nothing is inherited


def in_a_pipeline(conn):
    with conn.pipeline():
        conn.execute(SET_TENANT)


def by_copy(conn):
    with conn.cursor().copy(f"copy ({SET_TENANT}) to stdout") as rows:
        list(rows)


def by_a_named_cursor(conn):
    with conn.cursor("named") as cursor:
        cursor.execute(SET_TENANT).fetchall()


ROUTES = {
    "bytes": lambda conn: conn.execute(SET_TENANT.encode()),
    "composed": lambda conn: conn.execute(sql.SQL("set app.tenant = {}").format("acme")),
    "client cursor": lambda conn: psycopg.ClientCursor(conn).execute("set app.tenant = %s", ["a"]),
    "raw cursor": lambda conn: psycopg.RawCursor(conn).execute(SET_TENANT),
    "executemany": lambda conn: conn.cursor().executemany(SET_TENANT, [(), ()]),
    "stream": lambda conn: list(conn.cursor().stream(SET_TENANT)),
    "pipeline": in_a_pipeline,
    "copy": by_copy,
    "named cursor": by_a_named_cursor,
    "pgconn": lambda conn: conn.pgconn.exec_(SET_TENANT.encode()),
    "a cursor's pgconn": lambda conn: conn.cursor().connection.pgconn.exec_(SET_TENANT.encode()),
}


def test_no_route_leaves_a_setting_and_none_costs_a_dial(pool):
    for route, send in ROUTES.items():
        with pool.acquire() as conn:
            send(conn)
            assert conn.execute(TENANT).fetchone()[0], route
        with pool.acquire() as conn:
            assert conn.execute(TENANT).fetchone() == ("",), route
    assert pool.metrics().created == 1


def test_a_trigger_made_while_the_pool_runs_is_seen(pool):
    with pool.acquire() as conn:
        conn.execute(MARKING_TRIGGER)
    with pool.acquire() as conn:
        conn.execute(INSERT)
    with pool.acquire() as conn:
        assert conn.execute(TENANT).fetchone() == ("",)


@pytest.mark.parametrize("by_dbapi", [False, True])
def test_another_clients_trigger_is_seen_once_the_catalog_is_stale(db, by_dbapi, monkeypatch):
    monkeypatch.setattr(catalog, "_FRESH_FOR", 0)
    manager = DBAPI(lambda: psycopg.connect(db.url())) if by_dbapi else Psycopg(db.url())
    with Pool(manager, max_total=1) as pool:
        with pool.acquire() as conn:
            db.query(MARKING_TRIGGER)
            conn.execute("select 1")
        with pool.acquire() as conn:
            conn.execute(INSERT)
        with pool.acquire() as conn:
            assert conn.execute(TENANT).fetchone() == ("",)


def test_a_cursor_with_hold_is_cleaned_away_only_if_it_was_left_open(pool):
    counts = "select (select count(*) from pg_cursors where is_holdable), count(*) > 0"
    for closes in True, False:
        with pool.acquire() as conn:
            conn.execute("select 1", prepare=True)
            cursor = conn.cursor("held", withhold=True).execute("select 1")
            if closes:
                cursor.close()
        with pool.acquire() as conn:
            cursor.close()
            assert conn.execute(f"{counts} from pg_prepared_statements").fetchone() == (0, closes)


def test_ordinary_work_costs_no_round_trip_and_keeps_prepared_statements(db, proxy, scenario):
    @scenario(db.url(port=proxy.port), ping_after=None)
    async def _(pool):
        async with pool.acquire() as conn:
            await done(conn.execute("select lower(n::text) from items", prepare=True))
            await done(conn.cursor().executemany("insert into items values (%s)", [[1], [2]]))
            async with entered(conn.transaction()):
                await done(conn.execute("set local work_mem = '1MB'; update items set n = 3"))
            await done(conn.commit())
            sent = proxy.sent
        lease = await done(pool.pool.acquire())
        assert proxy.sent == sent
        await done(lease.conn.execute("select 1"))
        await done(lease.release())
        async with pool.acquire() as conn:
            assert await value(conn, "select count(*) from pg_prepared_statements") == 2


def test_with_clean_session_off_the_session_is_left_alone(db):
    with Pool(Psycopg(db.url(), clean_session=False)) as pool:
        with pool.acquire() as conn:
            conn.execute(SET_TENANT)
        with pool.acquire() as conn:
            assert conn.execute(TENANT).fetchone() == ("acme",)


def test_lastval_is_never_an_earlier_borrowers(db, pool):
    db.query("create table numbered (id serial)")
    for before in INSERT, "select", INSERT:
        with pool.acquire() as conn:
            conn.execute("insert into numbered default values")
        with pytest.raises(errors.ObjectNotInPrerequisiteState), pool.acquire() as conn:
            conn.execute(before)
            conn.execute("select lastval()")
    with pool.acquire() as conn:
        conn.execute("insert into numbered default values")
        assert conn.execute("select lastval()").fetchone() == (4,)


# Nothing is lost in silence


def then_commits(conn):
    caught(conn, "select 1 / 0")
    with suppress(Exception):
        conn.commit()
    with suppress(Exception):
        conn.execute("insert into items values (2)")


def then_says_commit(conn):
    caught(conn, "select 1 / 0")
    conn.execute("commit; insert into items values (2)")


def fails_twice(conn):
    caught(conn, "select 1 / 0")
    caught(conn, "nonsense")


@pytest.mark.parametrize("borrow", ["manager", "stand-in"])
def test_a_block_that_lost_writes_raises_and_names_the_first_cause(db, borrow):
    losses = [
        (then_commits, "DivisionByZero"),
        (then_says_commit, "DivisionByZero"),
        (fails_twice, "DivisionByZero"),
        (lambda conn: conn.pgconn.exec_(b"select 1 / 0"), "division by zero"),
        (lambda conn: caught(conn, "select pg_terminate_backend(pg_backend_pid())"), "Shutdown"),
        (lambda conn: conn.close(), "closed"),
    ]
    pool = Pool(Psycopg(db.url())) if borrow == "manager" else ConnectionPool(db.url(), min_size=1)
    with pool:
        for lose, cause in losses:
            with pytest.raises(PoolError, match=f"not committed.*{cause}"):
                with pool.acquire() if borrow == "manager" else pool.connection() as conn:
                    conn.execute(INSERT)
                    lose(conn)
    assert db.items() == []


def test_a_transaction_block_that_lost_writes_raises_and_ends(db, scenario):
    @scenario(db.url(), autocommit=True)
    async def _(pool):
        async with pool.acquire() as conn:
            with pytest.raises(PoolError, match="DivisionByZero"):
                async with entered(conn.transaction()):
                    await done(conn.execute(INSERT))
                    with suppress(psycopg.Error):
                        await done(conn.execute("select 1 / 0"))
            assert conn.info.transaction_status == TransactionStatus.IDLE

    assert db.items() == []


def test_a_block_that_lost_nothing_ends_quietly(db, pool):
    db.query("alter table items add unique (n); insert into items values (0)")

    def by_executemany(conn):
        with pytest.raises(errors.UniqueViolation):
            conn.cursor().executemany("insert into items values (%s)", [[0]])

    def by_copy(conn):
        with pytest.raises(errors.UniqueViolation):
            with conn.cursor().copy("copy items from stdin") as copy:
                copy.write_row([0])

    def rolled_back(conn):
        conn.execute(INSERT)
        caught(conn, "select 1 / 0")
        conn.rollback()
        conn.execute("insert into items values (2)")

    def in_a_savepoint(conn):
        conn.execute("insert into items values (3)")
        with suppress(psycopg.Error), conn.transaction():
            conn.execute("insert into items values (0)")
        conn.execute("savepoint own")
        caught(conn, "select 1 / 0")
        conn.execute("rollback to own")

    def in_a_pipelines_savepoint(conn):
        conn.execute("insert into items values (6)")
        with suppress(psycopg.Error), conn.pipeline(), conn.transaction():
            conn.execute("insert into items values (0)")

    def refused_unsent(conn):
        conn.execute("insert into items values (4)")
        with pytest.raises(psycopg.ProgrammingError):
            conn.execute("select %s", [object()])

    def after_a_commit(conn):
        conn.execute("insert into items values (5)")
        conn.commit()
        conn.execute("select * from items for update")
        caught(conn, "insert into items values (0)")

    for block in (
        by_executemany,
        by_copy,
        rolled_back,
        in_a_savepoint,
        in_a_pipelines_savepoint,
        refused_unsent,
        after_a_commit,
    ):
        with pool.acquire() as conn:
            block(conn)
    assert db.items() == [0, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("autocommit", [False, True])
def test_the_begin_hook_lets_only_a_commit_save_writes(db, autocommit):
    manager = Psycopg(db.url(), autocommit=autocommit)
    with Pool(manager, max_total=1) as pool:
        with suppress(KeyError), pool.acquire() as conn:
            manager.begin(conn)
            conn.execute(INSERT)
            conn.commit()
            with conn.transaction():
                conn.execute("insert into items values (2)")
            conn.execute("insert into items values (3)")
            raise KeyError
        with pool.acquire() as conn:
            manager.begin(conn)
            conn.tpc_begin("own")
            conn.execute("insert into items values (4)")
            conn.tpc_commit()
        with suppress(KeyError), pool.acquire() as conn:
            assert conn.autocommit is autocommit
            with conn.transaction():
                conn.execute("insert into items values (5)")
            raise KeyError
    assert db.items() == [1, 4, 5]


# Nothing works after the return


def test_what_is_kept_past_its_lease_raises_and_closes_harmlessly(db, scenario):
    @scenario(db.url())
    async def _(pool):
        async with pool.acquire() as stale:
            assert isinstance(stale, psycopg.Connection | psycopg.AsyncConnection)
            cursor, named = stale.cursor(), stale.cursor("named")
            rows = await done(stale.execute("select array['é', now()::date::text] as words"))
            stream = stale.cursor().stream(INSERT + " returning n")
        async with pool.acquire() as conn:
            await done(conn.execute("insert into items values (2)"))
            for use in (
                lambda: stale.execute(INSERT),
                lambda: cursor.execute(INSERT),
                lambda: cursor.executemany(INSERT, [()]),
                lambda: named.execute("select 1"),
                lambda: anext(stream) if hasattr(stream, "__anext__") else next(stream),
                lambda: entered(stale.transaction()).__aenter__(),
                lambda: stale.set_autocommit(True),
                lambda: stale.add_notice_handler(print),
                lambda: stale.pgconn,
                lambda: stale.info,
                stale.rollback,
                stale.commit,
                stale.fileno,
            ):
                with pytest.raises(PoolError, match="lease ended"):
                    await done(use())
            stale.row_factory = None
            for harmless in stale.cancel, cursor.close, named.close, stale.close:
                await done(harmless())
            assert (await done(rows.fetchone()))[0][0] == "é"
            assert rows.description[0].name == "words"
            assert (libpq(conn), await value(conn, "select 1")) == (libpq(stale), 1)

    assert db.items() == [2]


def test_a_connection_is_not_lent_or_freed_under_a_thread_that_still_works_on_it(db, pool):
    with ThreadPoolExecutor(1) as executor:
        with pytest.raises(psycopg.ProgrammingError, match="still in a query"):
            with pool.acquire() as stale:
                work = executor.submit(stale.execute, f"{INSERT}; select pg_sleep(30)")
                wait_until(lambda: db.admin(RUNNING, db.name) == [1], "the query to run")
        assert isinstance(work.exception(10), psycopg.Error)
    with pool.acquire() as conn:
        assert libpq(conn) is not libpq(stale)
    assert (db.admin(RUNNING, db.name), db.items()) == ([0], [])


def test_a_thread_between_two_steps_of_a_query_finds_libpq_still_there(db, pool):
    dumping, returned = threading.Event(), threading.Event()

    def rows():
        yield [1]
        dumping.set()
        returned.wait(10)
        yield [2]

    with ThreadPoolExecutor(1) as executor:
        lease = pool.acquire()
        stale = lease.conn
        work = executor.submit(stale.cursor().executemany, "insert into items values (%s)", rows())
        dumping.wait(10)
        lease.release()
        wait_until(lambda: not db.sessions(), "the session to be cut off")
        assert libpq(stale).db == db.name.encode()
        returned.set()
        assert isinstance(work.exception(10), psycopg.Error)
    assert db.items() == []


def test_a_task_left_running_is_stopped_and_not_left_hanging(db):
    async def main():
        async with AsyncPool(AsyncPsycopg(db.url())) as pool:
            lease = await pool.acquire()
            task = asyncio.create_task(lease.conn.execute("select pg_sleep(30)"))
            await asyncio.to_thread(wait_until, lambda: db.admin(RUNNING, db.name) == [1], "it")
            await lease.release()
            with pytest.raises(psycopg.Error):
                await asyncio.wait_for(task, 10)

    asyncio.run(main())


def test_behind_a_tracers_proxy_sessions_are_still_cleaned(db):
    class Proxied(psycopg.Connection):
        @classmethod
        def connect(cls, *args, **kwargs):
            return Traced(psycopg.connect(*args, **kwargs))

    with Pool(Psycopg(db.url(), connection_class=Proxied)) as pool:
        with pool.acquire() as conn:
            conn.execute(SET_TENANT)
        with pool.acquire() as conn:
            assert (type(conn), conn.execute(TENANT).fetchone()) == (Traced, ("",))
        assert pool.metrics().created == 1


# lazy_begin


def test_lazy_begin_begins_at_the_first_statement_that_needs_a_transaction(db, scenario):
    db.query("create function doubtful() returns int language plpgsql as 'begin execute 1; end'")

    @scenario(db.url(), lazy_begin=True)
    async def _(pool):
        for statement, begins in {
            "select count(*) from items": False,
            "with recent as (table items) select random() from recent": False,
            INSERT: True,
            "select * from items for share": True,
            "select pg_advisory_xact_lock(1)": True,
            "set local work_mem = '1MB'": True,
            "savepoint first": True,
            "select doubtful() from items where false": True,
        }.items():
            async with pool.acquire() as conn:
                await done(conn.execute(statement))
                assert bool(conn.info.transaction_status) == begins, statement
                assert not conn.autocommit


def test_with_lazy_begin_a_transaction_block_after_a_read_still_only_nests(db, scenario):
    @scenario(db.url(), lazy_begin=True)
    async def _(pool):
        with pytest.raises(KeyError):
            async with pool.acquire() as conn:
                await done(conn.execute("select 1"))
                async with entered(conn.transaction()):
                    await done(conn.execute(INSERT))
                raise KeyError

    assert db.items() == []


@pytest.mark.parametrize("where", ["driver", "server", "borrower"])
def test_lazy_begin_leaves_stricter_levels_alone(db, where):
    login = (
        {"options": "-c default_transaction_isolation=serializable"} if where == "server" else {}
    )
    with Pool(Psycopg(db.url(), lazy_begin=True, **login)) as pool, pool.acquire() as conn:
        if where == "driver":
            conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        if where == "borrower":
            conn.execute("set default_transaction_isolation = serializable; commit")
        conn.execute("select 1")
        assert conn.info.transaction_status == TransactionStatus.INTRANS
