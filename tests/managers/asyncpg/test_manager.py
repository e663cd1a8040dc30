import asyncio
import io
from contextlib import suppress

import asyncpg
import pytest

from shardpool import AsyncPool, PoolError, Reservoir
from shardpool.managers.asyncpg import Asyncpg
from tests.support.clients import PID
from tests.support.postgresql import CONFIGURE, ON_THE_SERVER
from tests.support.servers import wait_until

pytestmark = pytest.mark.servers


def scenario(dsn, **options):
    """Return a decorator that runs a coroutine function at once, on a pool of one."""

    async def main(body):
        pool = AsyncPool(Asyncpg(dsn, **options), max_size=1)
        try:
            await body(pool)
        finally:
            assert await pool.close(wait=10)

    return lambda body: asyncio.run(main(body))


async def value(pool, statement):
    async with pool.acquire() as conn:
        return await conn.fetchval(statement)


@pytest.mark.parametrize("by_hand", [False, True])
def test_writes_left_in_an_open_transaction_are_rolled_back_with_an_error(db, by_hand):
    @scenario(db.url())
    async def _(pool):
        session = await value(pool, PID)
        with pytest.raises(PoolError, match="left open"):
            async with pool.acquire() as conn:
                await (conn.execute("begin") if by_hand else conn.transaction().start())
                await conn.execute("insert into items values (1)")
        async with pool.acquire() as conn:
            await conn.execute("begin; select from items")  # Nothing is lost with this one.
        async with pool.acquire() as conn, conn.transaction():
            assert await conn.fetchval(PID) == session
            await conn.execute("insert into items values (2)")

    assert db.items() == [2]


async def broken_source():
    yield b"1\n"
    raise KeyError


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (lambda conn: conn.fetch("select 1 / 0"), "DivisionByZero"),
        (lambda conn: conn.fetch("selct"), "SyntaxError"),
        (lambda conn: conn.execute("select pg_sleep(50)", timeout=0.2), "TimeoutError"),
        (lambda conn: conn.copy_to_table("items", source=broken_source()), "KeyError"),
        (lambda conn: conn.execute("select pg_terminate_backend(pg_backend_pid())"), "closed"),
    ],
)
def test_a_caught_error_that_undid_writes_is_named_at_the_commit(db, fail, cause):
    @scenario(db.url())
    async def _(pool):
        with pytest.raises(asyncpg.InterfaceError, match=cause):
            async with pool.acquire() as conn, conn.transaction():
                await conn.execute("insert into items values ($1)", 1)
                with suppress(Exception):
                    await fail(conn)
        assert await value(pool, "select count(*) from items") == 0


def test_a_block_that_lost_nothing_ends_quietly(db):
    @scenario(db.url())
    async def _(pool):
        async with pool.acquire() as conn:
            async with conn.transaction():
                with suppress(asyncpg.DivisionByZeroError):
                    await conn.execute("insert into items values (1 / 0)")
            async with conn.transaction():
                await conn.execute("insert into items values (1)")
                with suppress(asyncpg.DivisionByZeroError):
                    async with conn.transaction():
                        await conn.execute("select 1 / 0")
                with suppress(asyncpg.DataError):  # It never reaches the server.
                    await conn.execute("insert into items values ($1)", "one")

    assert db.items() == [1]


def test_after_begin_all_writes_are_one_transaction_whatever_its_options(db):
    @scenario(db.url())
    async def _(pool):
        with pytest.raises(KeyError):
            async with pool.acquire() as conn:
                Asyncpg().begin(conn)
                async with conn.transaction(isolation="serializable"):
                    assert await conn.fetchval("show transaction_isolation") == "serializable"
                    await conn.execute("insert into items values (1)")
                async with conn.transaction():
                    await conn.execute("insert into items values (2)")
                raise KeyError
        async with pool.acquire() as conn:
            Asyncpg().begin(conn)
            async with conn.transaction(readonly=True):
                await conn.execute("select 1")
            async with conn.transaction(isolation="repeatable_read"):
                await conn.executemany("insert into items values ($1)", [(3,)])
            assert db.items() == []
        await value(pool, "insert into items values (4)")

    assert db.items() == [3, 4]


def test_nothing_works_after_the_return_and_closing_it_does_no_harm(db):
    insert = "insert into items values (1) returning n"

    @scenario(db.url())
    async def _(pool):
        async with pool.acquire() as stale:
            session = await stale.fetchval(PID)
            await (transaction := stale.transaction()).start()
            statement, rows = await stale.prepare(insert), await stale.cursor("select 1")
            made_early = [statement.fetch(), rows.fetchrow(), transaction.commit()]
            task = asyncio.create_task(stale.execute(insert))
        async with pool.acquire() as conn, conn.transaction():
            assert issubclass(type(conn), asyncpg.Connection)
            for use in task, *made_early, stale.copy_records_to_table("items", records=[(1,)]):
                with pytest.raises(asyncpg.InterfaceError, match="returned to the pool"):
                    await use
            with pytest.raises(PoolError, match="returned to the pool"):
                stale.add_termination_listener(print)
            await stale.close()
            stale.terminate()
            assert await conn.fetchval(PID) == session

    assert db.items() == []


def test_cancel_stops_the_running_query_and_no_other(db):
    @scenario(db.url())
    async def _(pool):
        async with pool.acquire() as stale:
            await Asyncpg().cancel(stale)
        async with pool.acquire() as conn:
            query = asyncio.create_task(conn.execute("select pg_sleep(50)"))
            asleep = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'"
            await asyncio.to_thread(wait_until, lambda: db.query(asleep) == [1], "the query")
            await Asyncpg().cancel(stale)
            assert not query.done()
            await Asyncpg().cancel(conn)
            with pytest.raises(asyncpg.QueryCanceledError):
                await query
            assert await conn.fetchval("select 1") == 1


def test_an_error_keeps_the_connection(db):
    @scenario(db.url())
    async def _(pool):
        session = await value(pool, PID)
        with pytest.raises(asyncpg.DivisionByZeroError):
            await value(pool, "select 1 / 0")
        assert await value(pool, PID) == session


def test_after_ordinary_work_a_return_and_a_checkout_send_nothing(db, proxy):
    @scenario(db.url(port=proxy.port), ping_after=60)
    async def _(pool):
        async with pool.acquire() as conn:
            await conn.fetch("select array[int4range(1, 2)], now()")  # asyncpg looks the type up.
            await conn.executemany("insert into items values ($1)", [(1,)])
            await conn.copy_records_to_table("items", records=[(2,)])
            await conn.copy_from_table("items", output=io.BytesIO())
            async with conn.transaction(), conn.transaction():
                await (await conn.cursor("select * from items")).forward(1)
                assert len([row async for row in conn.cursor("select * from items")]) == 2
            sent = proxy.sent
        async with pool.acquire():
            assert proxy.sent == sent


def test_a_close_is_seen_although_the_loop_has_not_turned(db):
    @scenario(db.url(), ping_after=None)
    async def _(pool):
        session = await value(pool, PID)
        db.terminate_sessions()
        assert await value(pool, PID) != session


def test_a_query_that_timed_out_is_stopped_and_never_answers_the_next_borrower(db):
    @scenario(db.url())
    async def _(pool):
        with pytest.raises(TimeoutError):
            async with pool.acquire() as conn, asyncio.timeout(0.05):
                await conn.execute("select 'stale' from pg_sleep(50)")
        assert await value(pool, "select 'mine'") == "mine"

    wait_until(lambda: not db.sessions(), "the query to be stopped")


def test_a_connection_that_another_task_is_using_is_not_lent(db):
    @scenario(db.url())
    async def _(pool):
        with pytest.raises(KeyError):
            async with pool.acquire() as conn:
                stray = asyncio.create_task(conn.execute("select pg_sleep(50)"))
                await asyncio.sleep(0)
                raise KeyError
        assert await value(pool, "select 'mine'") == "mine"
        await asyncio.gather(stray, return_exceptions=True)


def test_dsn_and_configure_may_be_async(db):
    async def dsn():
        return db.url()

    @scenario(dsn, configure=lambda conn: conn.execute("set application_name = 'mine'"))
    async def _(pool):
        for _ in range(2):
            assert await value(pool, "show application_name") == "mine"


def test_each_loop_gets_its_own_connection_under_one_cap(db):
    pool = AsyncPool(Asyncpg(db.url()), max_total=1, acquire_timeout=5)
    assert len({asyncio.run(value(pool, PID)) for _ in range(5)}) == 5
    assert asyncio.run(pool.close(wait=10))


def test_a_reservoir_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="event loop that opened it"):
        AsyncPool(Asyncpg(), reservoir=Reservoir(1))


SLOW = "select pg_sleep(50)"


async def prepared(conn, started):
    statement = await conn.prepare(SLOW)
    started.set()
    await statement.fetch()


async def cursor(conn, started):
    await conn.transaction().start()
    rows = await conn.cursor(SLOW)
    started.set()
    await rows.fetchrow()


async def copy_out(conn, started):
    async def output(data):
        started.set()
        await asyncio.Event().wait()

    await conn.copy_from_query("select generate_series(1, 100000)", output=output)


async def copy_in(conn, started):
    async def source():
        yield b"1\n"
        started.set()
        await asyncio.Event().wait()

    await conn.copy_to_table("items", source=source())


def calling(method, *arguments):
    async def operation(conn, started):
        started.set()
        await getattr(conn, method)(SLOW, *arguments)

    return operation


OPERATIONS = {
    "fetch": calling("fetch"),
    "execute": calling("execute"),
    "executemany": calling("executemany", [()]),
    "prepared": prepared,
    "cursor": cursor,
    "copy out": copy_out,
    "copy in": copy_in,
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_clean_return_with_an_operation_running_closes_the_connection(db, operation):
    @scenario(db.url(), ping_after=None)
    async def _(pool):
        started = asyncio.Event()
        async with pool.acquire() as first:
            stray = asyncio.create_task(OPERATIONS[operation](first, started))
            await started.wait()
        assert pool.metrics().live == 0
        assert await value(pool, "select 'mine'") == "mine"
        stray.cancel()
        await asyncio.gather(stray, return_exceptions=True)


def test_reset_follows_the_rollback_and_is_committed(db):
    @scenario(db.url(), reset=lambda conn: conn.execute("begin; insert into items values (2)"))
    async def _(pool):
        with suppress(KeyError):
            async with pool.acquire() as conn:
                await conn.execute("begin; insert into items values (1)")
                raise KeyError

    assert db.items() == [2]


async def swallowing(conn):
    with pytest.raises(asyncpg.DivisionByZeroError):
        await conn.execute("begin; select 1 / 0")


@pytest.mark.parametrize("option", ["reset", "check"])
@pytest.mark.parametrize(
    ("hook", "kept"),
    [(lambda conn: conn.execute("begin"), True), (lambda conn: 1 / 0, False), (swallowing, False)],
)
def test_a_hook_that_fails_costs_the_connection(db, option, hook, kept):
    @scenario(db.url(), **{option: hook})
    async def _(pool):
        session = await value(pool, PID)
        async with pool.acquire() as conn:
            assert not conn.is_in_transaction()
            assert (await conn.fetchval(PID) == session) == kept


def test_a_clean_session_is_as_configure_left_it(db):
    login = {"server_settings": {"role": "pg_monitor"}}

    @scenario(db.url(), configure=lambda c: c.execute(CONFIGURE), **login)
    async def _(pool):
        session = await value(pool, PID)
        for change, query in ON_THE_SERVER:
            async with pool.acquire() as first:
                before = await first.fetchval(query)
                await first.execute(change)
                assert await first.fetchval(query) != before, change
            async with pool.acquire() as conn:
                assert await conn.fetchval(query) == before, change
        assert await value(pool, PID) == session


def test_lastval_is_never_another_borrowers(db):
    db.query("create sequence if not exists tickets")

    @scenario(db.url())
    async def _(pool):
        for _ in range(2):
            async with pool.acquire() as conn:
                ticket = await conn.fetchval("select nextval('tickets')")
                assert await conn.fetchval("select lastval()") == ticket
            with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
                await value(pool, "select lastval()")


def test_a_change_is_seen_by_every_route(db):
    change = "select set_tenant()"
    db.query(
        "create or replace function set_tenant() returns text language sql "
        "as $$ select set_config('app.tenant', 'b', false) $$"
    )

    async def by_statement(conn):
        await (await conn.prepare(change)).fetch()

    async def by_cursor(conn):
        async with conn.transaction():
            await (await conn.cursor(change)).forward(1)

    routes = [
        by_statement,
        by_cursor,
        lambda conn: conn.fetchrow(change),
        lambda conn: conn.executemany(change, [()]),
        lambda conn: conn.copy_from_query(change, output=io.BytesIO()),
    ]

    @scenario(db.url(), configure=lambda conn: conn.execute(CONFIGURE))
    async def _(pool):
        for route in routes:
            async with pool.acquire() as conn:
                await route(conn)
                assert await conn.fetchval("show app.tenant") == "b"
            assert await value(pool, "show app.tenant") == "a"
        for _ in range(2):
            async with pool.acquire() as conn:
                await conn.prepare("select", name="mine")


@pytest.mark.parametrize(("clean_session", "runs"), [(True, 3), (None, 2), (False, 1)])
def test_clean_session_says_when_to_clean(db, clean_session, runs):
    configured = []

    @scenario(db.url(), clean_session=clean_session, configure=configured.append)
    async def _(pool):
        await value(pool, "select 1")
        await value(pool, "set work_mem = '9MB'")
        assert len(configured) == runs


def test_a_clean_session_has_the_drivers_side_as_configure_left_it(db):
    heard = []

    class Mine(asyncpg.Connection):
        pass

    def recode(conn, name, result):
        return conn.set_type_codec(name, schema="pg_catalog", encoder=str, decoder=lambda _: result)

    async def configure(conn):
        await recode(conn, "json", "configured")
        conn.prepared = await conn.prepare("select 1")
        await conn.add_listener("x", lambda *args: heard.append("configured"))

    def hear(*args):
        heard.append(args)

    @scenario(db.url(), configure=configure, connection_class=Mine)
    async def _(pool):
        query = "select '1'::json, 1::int4, array[1], 1::int8"
        async with pool.acquire() as first:
            before = await first.fetchrow(query)
            for name in "json", "int4":
                await recode(first, name, "borrowed")
            await first.set_builtin_type_codec("int8", schema="pg_catalog", codec_name="text")
        async with pool.acquire() as first:
            assert await first.fetchrow(query) == before
            await first.add_listener("x", hear)
            first.add_log_listener(hear)
            first.add_termination_listener(hear)
            getattr(first, "add_query_logger", id)(hear)  # New in asyncpg 0.29.
        async with pool.acquire() as conn:
            assert issubclass(type(conn), Mine)
            await conn.execute("notify x; do $$ begin raise notice ''; end $$")
        async with pool.acquire() as conn:
            assert await conn.prepared.fetchval() == 1

    assert heard == ["configured"]
