"""`reset=`, `check=`, `clean_session=` and `take()` on the psycopg managers."""

import psycopg
import psycopg_pool
import pytest
from psycopg.adapt import AdaptersMap
from psycopg.pq import ConnStatus, TransactionStatus
from psycopg.rows import dict_row
from psycopg.types.string import TextLoader

from shardpool import Pool, PoolError
from shardpool.integrations.wsgi import PoolMiddleware, connection
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg
from tests.support.postgresql import CONFIGURE, ON_THE_SERVER
from tests.support.psycopg import libpq, scenario_for
from tests.support.scripts import done
from tests.support.threads import wait_for_input

pytestmark = pytest.mark.servers


@pytest.fixture(params=["sync", "async"])
def scenario(request):
    return scenario_for(request.param)


async def value(conn, statement):
    cursor = await done(conn.execute(statement))
    return (await done(cursor.fetchone()))[0]


def committing(conn):
    conn.execute("insert into items values (2)")
    conn.commit()


def failing(conn):
    raise KeyError


def swallowing(conn):
    with pytest.raises(psycopg.DataError):
        conn.execute("select 1 / 0")


@pytest.mark.parametrize("reset", [committing, failing, swallowing, psycopg.Connection.close])
def test_reset_does_what_it_does_in_psycopg_pool(db, reset):
    def trial(getconn, putconn):
        first = getconn()
        first.execute("insert into items values (1)")
        putconn(first)
        second = getconn()
        seen = libpq(second) is libpq(first), db.items()
        second.close()
        putconn(second)
        return seen

    with psycopg_pool.ConnectionPool(db.url(), min_size=1, reset=reset) as host:
        expected = trial(host.getconn, host.putconn)
    db.query("delete from items")
    leases = []
    with Pool(Psycopg(db.url(), reset=reset)) as pool:
        ours = trial(
            lambda: leases.append(pool.acquire()) or leases[-1].conn,
            lambda conn: leases.pop().release(),
        )
    assert ours == expected


def test_reset_follows_the_rollback_and_is_committed(db, scenario):
    @scenario(db.url(), reset=lambda conn: conn.execute("insert into items values (2)"))
    async def _(pool):
        with pytest.raises(KeyError):
            async with pool.acquire() as conn:
                await done(conn.execute("insert into items values (1)"))
                raise KeyError
        assert db.items() == [2]
        async with pool.acquire() as conn:
            await done(conn.set_read_only(True))
        assert db.items() == [2, 2]


def test_check_leaves_no_transaction_and_a_failure_replaces_the_connection(db, scenario):
    divisors = iter([1, 0])

    @scenario(db.url(), check=lambda conn: conn.execute(f"select 1 / {next(divisors, 1)}"))
    async def _(pool):
        first = await pool.idle_connection()
        async with pool.acquire() as conn:
            assert conn.info.transaction_status == TransactionStatus.IDLE
        assert await pool.idle_connection() is not first
        assert first.status == ConnStatus.BAD


@pytest.mark.parametrize("clean_session", [None, True])
def test_a_clean_session_is_as_configure_left_it(db, scenario, clean_session):
    login = {"options": "-c role=pg_monitor"}

    @scenario(
        db.url(), clean_session=clean_session, configure=lambda c: c.execute(CONFIGURE), **login
    )
    async def _(pool):
        for change, query in ON_THE_SERVER:
            async with pool.acquire() as first:
                before = await value(first, query)
                await done(first.execute(change))
                await done(first.commit())
                assert await value(first, query) != before, change
            async with pool.acquire() as conn:
                assert (libpq(conn), await value(conn, query)) == (libpq(first), before), change


@pytest.mark.parametrize("clean_session", [None, True])
def test_a_clean_session_has_the_drivers_side_as_configure_left_it(db, scenario, clean_session):
    heard, context = [], AdaptersMap(psycopg.adapters)
    context.register_loader("int8", TextLoader)

    def configure(conn):
        conn.add_notice_handler(lambda notice: heard.append("configured"))
        conn.adapters.register_loader("int2", TextLoader)
        conn.prepared_max = 7

    def settings(conn):
        factories = conn.row_factory, conn.cursor_factory, conn.server_cursor_factory
        return *factories, conn.prepare_threshold, conn.prepared_max, conn.autocommit

    @scenario(db.url(), clean_session=clean_session, configure=configure, context=context)
    async def _(pool):
        async with pool.acquire() as first:
            before = settings(first)
            await done(first.set_autocommit(True))
            first.adapters.register_loader("int4", TextLoader)
            first.add_notice_handler(heard.append)
            first.add_notify_handler(heard.append)
            first.row_factory = dict_row
            first.cursor_factory = first.server_cursor_factory = None
            first.prepare_threshold = first.prepared_max = 1
        async with pool.acquire() as conn:
            assert (libpq(conn), settings(conn)) == (libpq(first), before)
            assert [await value(conn, f"select 1::int{n}") for n in (2, 4, 8)] == ["1", 1, "1"]
            await done(conn.execute("listen x; notify x; do $$ begin raise notice ''; end $$"))
        assert heard == ["configured"]


def test_a_clean_session_has_no_notification_or_prepared_statement_left(db, scenario):
    @scenario(db.url(), clean_session=True, prepare_threshold=0, autocommit=True)
    async def _(pool):
        for _ in range(3):
            async with pool.acquire() as conn:
                assert await value(conn, "select 1") == 1
                waiting = conn.notifies(timeout=0)
                sync = isinstance(conn, psycopg.Connection)
                assert not (list(waiting) if sync else [each async for each in waiting])
                await done(conn.execute("listen x"))
                await done(conn.execute("notify x, 'read'"))
                db.query("notify x, 'unread'")
                wait_for_input(conn)
        assert pool.pool.metrics().created == 1


def test_a_taken_connection_is_closed_by_its_own_with(db):
    with Pool(Psycopg(db.url())) as pool, pool.acquire().take() as conn:
        conn.execute("insert into items values (1)")
    assert (conn.closed, db.items()) == (True, [1])


@pytest.mark.parametrize("spoil", [swallowing, psycopg.Connection.close])
def test_a_request_whose_commit_would_save_nothing_is_no_success(db, spoil):
    def app(environ, start_response):
        connection(environ).execute("insert into items values (1)")
        spoil(connection(environ))
        start_response("200 OK", [])
        return [b"saved"]

    with Pool(Psycopg(db.url())) as pool, pytest.raises(PoolError, match="not committed"):
        PoolMiddleware(app, pool)({}, lambda *args: None)


@pytest.mark.parametrize("manager_class", [Psycopg, AsyncPsycopg])
@pytest.mark.parametrize("option", ["reset", "check", "clean_session", "lazy_begin"])
def test_a_bad_option_is_named(manager_class, option):
    with pytest.raises(TypeError, match=option):
        manager_class(**{option: "false"})
