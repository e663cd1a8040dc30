import asyncio

import asyncpg
import pytest
import uvloop

from shardpool import AsyncPool, Reservoir
from shardpool.managers.asyncpg import Asyncpg
from tests.integration.clients import PID
from tests.integration.servers import wait_until
from tests.integration.session_state import CONFIGURE, ON_THE_SERVER


def scenario(dsn, run=asyncio.run, **options):
    """Return a decorator that runs a coroutine function at once, on a pool of one."""

    async def main(body):
        pool = AsyncPool(Asyncpg(dsn, **options), max_size=1)
        try:
            await body(pool)
        finally:
            assert await pool.close(wait=10)

    return lambda body: run(main(body))


async def value(pool, statement):
    async with pool.acquire() as conn:
        return await conn.fetchval(statement)


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_open_transaction_is_rolled_back(db, by_hand):
    @scenario(db.url())
    async def _(pool):
        async with pool.acquire() as first:
            await (first.execute("begin") if by_hand else first.transaction().start())
            await first.execute("insert into items values (1)")
        async with pool.acquire() as conn, conn.transaction():
            assert conn is first
            await conn.execute("insert into items values (2)")

    assert db.items() == [2]


def test_an_error_keeps_the_connection(db):
    @scenario(db.url())
    async def _(pool):
        session = await value(pool, PID)
        with pytest.raises(asyncpg.DivisionByZeroError):
            await value(pool, "select 1 / 0")
        assert await value(pool, PID) == session


def test_a_checkout_and_return_send_nothing(db, proxy):
    @scenario(db.url(port=proxy.port), ping_after=60)
    async def _(pool):
        await value(pool, PID)
        sent = proxy.sent
        async with pool.acquire():
            pass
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
    "not yet started": lambda conn, started: started.set() or conn.execute(SLOW),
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
        assert first.is_closed()
        assert await value(pool, "select 'mine'") == "mine"
        stray.cancel()
        await asyncio.gather(stray, return_exceptions=True)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_return_lets_the_loop_turn_only_if_work_is_ready(db, run):
    @scenario(db.url(), run, ping_after=None)
    async def _(pool):
        await value(pool, PID)
        await asyncio.sleep(0)
        async with pool.acquire() as conn:
            with pytest.raises(StopIteration):
                Asyncpg().reset(conn).send(None)
            stray = asyncio.create_task(conn.execute(SLOW))
        assert conn.is_closed()
        await asyncio.gather(stray, return_exceptions=True)


def test_an_operation_that_starts_after_the_return_is_seen_at_checkout(db):
    @scenario(db.url(), ping_after=None)
    async def _(pool):
        async with pool.acquire() as first:
            pass
        stray = asyncio.create_task(first.execute(SLOW))
        await asyncio.sleep(0)
        assert await value(pool, "select 'mine'") == "mine"
        await asyncio.gather(stray, return_exceptions=True)


def test_reset_follows_the_rollback_and_is_committed(db):
    @scenario(db.url(), reset=lambda conn: conn.execute("begin; insert into items values (2)"))
    async def _(pool):
        async with pool.acquire() as conn:
            await conn.execute("begin; insert into items values (1)")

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

    @scenario(db.url(), clean_session=True, configure=lambda c: c.execute(CONFIGURE), **login)
    async def _(pool):
        for change, query in ON_THE_SERVER:
            async with pool.acquire() as first:
                before = await first.fetchval(query)
                await first.execute(change)
                assert await first.fetchval(query) != before, change
            async with pool.acquire() as conn:
                assert (conn, await conn.fetchval(query)) == (first, before), change


def test_a_clean_session_has_the_drivers_side_as_configure_left_it(db):
    heard = []

    class Mine(asyncpg.Connection):
        pass

    def recode(conn, name, result):
        return conn.set_type_codec(name, schema="pg_catalog", encoder=str, decoder=lambda _: result)

    async def configure(conn):
        await recode(conn, "json", "configured")
        await conn.add_listener("x", lambda *args: heard.append("configured"))

    def hear(*args):
        heard.append(args)

    @scenario(db.url(), clean_session=True, configure=configure, connection_class=Mine)
    async def _(pool):
        query = "select '1'::json, 1::int4, array[1], 1::int8"
        async with pool.acquire() as first:
            before = await first.fetchrow(query)
            for name in "json", "int4":
                await recode(first, name, "borrowed")
            await first.set_builtin_type_codec("int8", schema="pg_catalog", codec_name="text")
            statement = await first.prepare(query)
            await first.add_listener("x", hear)
            first.add_log_listener(hear)
            first.add_termination_listener(hear)
            getattr(first, "add_query_logger", id)(hear)  # New in asyncpg 0.29.
        async with pool.acquire() as conn:
            assert isinstance(conn, Mine)
            assert (conn, await conn.fetchrow(query)) == (first, before)
            await conn.execute("notify x; do $$ begin raise notice ''; end $$")
            with pytest.raises(asyncpg.InterfaceError, match="released"):
                await statement.fetch()

    assert heard == ["configured"]
