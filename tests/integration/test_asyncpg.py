import asyncio

import asyncpg
import pytest

from shardpool import AsyncPool, Reservoir
from shardpool.managers.asyncpg import Asyncpg
from tests.integration.clients import PID
from tests.integration.servers import wait_until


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
