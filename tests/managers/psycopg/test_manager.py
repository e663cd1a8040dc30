import asyncio
import inspect
import os
import subprocess
import sys
from datetime import timedelta

import psycopg
import pytest
from psycopg.pq import ConnStatus, TransactionStatus
from psycopg.rows import dict_row, tuple_row

from shardpool import AsyncPool, Reservoir
from shardpool.adapters import drain
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg
from tests.support.programs import APPS
from tests.support.psycopg import libpq, scenario_for
from tests.support.scripts import done
from tests.support.tag_server import low_descriptors_taken
from tests.support.threads import on_threads, wait_for_input

pytestmark = pytest.mark.servers

# The server's last word to a session that it is ending.
FATAL = b"SFATAL\0VFATAL\0C57P01\0Mterminating connection\0\0"
FATAL = b"E" + (len(FATAL) + 4).to_bytes(4) + FATAL


@pytest.fixture(params=["sync", "async"])
def scenario(request):
    return scenario_for(request.param)


def test_a_clean_exit_commits_and_an_error_rolls_back_on_the_same_connection(db, scenario):
    @scenario(db.url())
    async def _(pool):
        first = await pool.idle_connection("insert into items values (1)")
        with pytest.raises(KeyError):
            async with pool.acquire() as conn:
                await done(conn.execute("insert into items values (2)"))
                raise KeyError
        with pytest.raises(psycopg.errors.DivisionByZero):
            await pool.idle_connection("insert into items values (3)", "select 1 / 0")
        assert await pool.idle_connection("insert into items values (4)") is first

    assert db.items() == [1, 4]


@pytest.mark.parametrize("autocommit", [False, True])
def test_release_rolls_back(db, scenario, autocommit):
    @scenario(db.url(), autocommit=autocommit)
    async def _(pool):
        lease = await done(pool.pool.acquire())
        conn = lease.conn
        await done(conn.execute("begin; insert into items values (1)"))
        await done(lease.release())
        assert await pool.idle_connection("insert into items values (2)") is libpq(conn)

    assert db.items() == [2]


def test_a_failed_commit_reaches_the_caller(db, scenario):
    db.query("alter table items add unique (n) deferrable initially deferred")

    @scenario(db.url())
    async def _(pool):
        with pytest.raises(psycopg.errors.UniqueViolation):
            await pool.idle_connection("insert into items values (1), (1)")


def test_a_return_restores_the_settings_that_configure_left(db, scenario):
    def configure(conn):
        return conn.set_isolation_level(psycopg.IsolationLevel.REPEATABLE_READ)

    @scenario(db.url(), configure=configure)
    async def _(pool):
        async with pool.acquire() as first:
            await done(first.set_autocommit(True))
            await done(first.set_isolation_level(psycopg.IsolationLevel.SERIALIZABLE))
            await done(first.set_read_only(True))
            await done(first.set_deferrable(True))
            first.row_factory = dict_row
        async with pool.acquire() as conn:
            assert libpq(conn) is libpq(first)
            assert (conn.autocommit, conn.read_only, conn.deferrable) == (False, None, None)
            assert conn.row_factory is tuple_row
            cursor = await done(conn.execute("show transaction_isolation"))
            assert await done(cursor.fetchone()) == ("repeatable read",)


def test_what_configure_does_is_committed(db, scenario):
    @scenario(db.url(), configure=lambda conn: conn.execute("set application_name = 'mine'"))
    async def _(pool):
        await done((await done(pool.pool.acquire())).release())
        async with pool.acquire() as conn:
            assert conn.info.parameter_status("application_name") == "mine"


def test_a_connection_whose_configure_fails_is_closed(db, scenario):
    opened = []

    @scenario(db.url(), configure=lambda conn: opened.append(conn) or conn.execute("nonsense"))
    async def _(pool):
        with pytest.raises(psycopg.errors.SyntaxError):
            await pool.idle_connection()

    assert [conn.closed for conn in opened] == [True]


def test_conninfo_is_asked_for_at_each_dial_and_warm_raises_the_drivers_error(db, scenario):
    as_for_sqlalchemy = db.url().replace("postgresql", " postgresql+psycopg", 1) + "\n"
    urls = iter([db.url().replace(db.server.password, "expired"), as_for_sqlalchemy])

    @scenario(lambda: next(urls))
    async def _(pool):
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            await done(pool.pool.warm())
        await pool.idle_connection("select 1")


def test_with_conn_inside_a_lease_does_no_harm(db, scenario):
    @scenario(db.url())
    async def _(pool):
        async with pool.acquire() as conn:
            if isinstance(conn, psycopg.Connection):
                with conn:
                    conn.execute("insert into items values (1)")
            else:
                async with conn:
                    await conn.execute("insert into items values (1)")
        assert await pool.idle_connection("select 1") is libpq(conn)

    assert db.items() == [1]


def test_a_connection_closed_inside_a_lease_is_replaced(db, scenario):
    @scenario(db.url())
    async def _(pool):
        async with pool.acquire() as conn:
            await done(conn.close())
        assert await pool.idle_connection("select 1") is not libpq(conn)


@pytest.mark.parametrize("unfinished", ["stream", "notifies"])
def test_a_suspended_generator_costs_its_connection_and_hangs_nobody(db, scenario, unfinished):
    @scenario(db.url())
    async def _(pool):
        lease = await done(pool.pool.acquire())
        conn = lease.conn
        await done(conn.execute("listen news; notify news; commit"))
        rows = "select generate_series(1, 100000)"
        generator = conn.cursor().stream(rows) if unfinished == "stream" else conn.notifies()
        await done(anext(generator) if inspect.isasyncgen(generator) else next(generator))
        await done(lease.release())
        assert await pool.idle_connection("select 1") is not libpq(conn)


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_a_checkout_and_return_send_nothing(db, proxy, scenario, tls):
    @scenario(db.url(tls=tls, port=proxy.port), ping_after=60)
    async def _(pool):
        first = await pool.idle_connection("select 1")
        sent = proxy.sent
        for _ in range(5):
            assert await pool.idle_connection() is first
        assert proxy.sent == sent


def test_a_connection_idle_for_long_is_pinged_even_with_no_time_left(db, proxy, scenario):
    @scenario(db.url(port=proxy.port), ping_after=timedelta(milliseconds=10))
    async def _(pool):
        first = await pool.idle_connection()
        sent = proxy.sent
        await asyncio.sleep(0.02)
        async with pool.acquire(timeout=0) as conn:
            assert libpq(conn) is first
            assert conn.info.transaction_status == TransactionStatus.IDLE
        assert proxy.sent > sent


@pytest.mark.parametrize("ping_after", [None, 0])
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_a_notification_that_came_while_idle_is_delivered(db, proxy, scenario, tls, ping_after):
    @scenario(
        db.url(tls=tls, port=proxy.port),
        ping_after=ping_after,
        configure=lambda conn: conn.execute("listen news"),
    )
    async def _(pool):
        first = await pool.idle_connection()
        sent = proxy.sent
        db.query("notify news, 'hello'")
        wait_for_input(first.socket)
        async with pool.acquire() as conn:
            assert libpq(conn) is first
            waiting = conn.notifies(timeout=0)
            got = [n async for n in waiting] if inspect.isasyncgen(waiting) else list(waiting)
        assert [notification.payload for notification in got] == ["hello"]
        assert (proxy.sent > sent) == (ping_after == 0)


@pytest.mark.parametrize(
    "disturb",
    [
        pytest.param(lambda proxy: proxy.inject(b"stray bytes"), id="stray bytes"),
        pytest.param(lambda proxy: proxy.inject(b"?"), id="one stray byte"),
        pytest.param(lambda proxy: proxy.inject(FATAL), id="error"),
        pytest.param(lambda proxy: (proxy.inject(FATAL), proxy.hang_up()), id="error, FIN"),
        pytest.param(lambda proxy: proxy.hang_up(), id="FIN"),
        pytest.param(lambda proxy: proxy.reset(), id="RST"),
    ],
)
def test_anything_else_that_came_while_idle_rejects_the_connection(db, proxy, scenario, disturb):
    @scenario(db.url(port=proxy.port), ping_after=None)
    async def _(pool):
        first = await pool.idle_connection()
        disturb(proxy)
        wait_for_input(first.socket)
        assert await pool.idle_connection("select 1") is not first
        assert pool.pool.metrics().recycle_failures == 1


def test_a_high_descriptor_is_checked_pinged_and_reused(db, scenario):
    @scenario(db.url(), ping_after=0)
    async def _(pool):
        first = None
        while first is None or first.socket < 1500:
            await done(drain(pool.pool))
            with low_descriptors_taken():
                first = await pool.idle_connection()
        assert await pool.idle_connection("select 1") is first


def test_a_cancelled_query_never_answers_the_next_borrower(db):
    async def main():
        async with AsyncPool(AsyncPsycopg(db.url()), max_size=1) as pool:
            with pytest.raises(TimeoutError):
                async with pool.acquire() as conn, asyncio.timeout(0.05):
                    await conn.execute("select 'stale' from pg_sleep(5)")
            async with pool.acquire() as conn:
                return await (await conn.execute("select 'mine'")).fetchall()

    assert asyncio.run(main()) == [("mine",)]


def test_an_async_connection_moves_between_loops_after_its_lock_was_contended(db):
    pool = AsyncPool(AsyncPsycopg(db.url(tls=True)), reservoir=Reservoir(1))

    async def use():
        async with pool.acquire() as conn:
            await asyncio.gather(*(conn.execute("select pg_sleep(0.01)") for _ in range(2)))
            return libpq(conn)

    (first,), (second,) = (on_threads(1, lambda _: asyncio.run(use())) for _ in range(2))
    assert first is second
    assert asyncio.run(pool.close(wait=10))
    assert first.status == ConnStatus.BAD


def test_the_sync_manager_refuses_functions_that_it_cannot_await():
    for option in "conninfo", "configure":
        with pytest.raises(TypeError, match=f"{option} must be a plain function"):
            Psycopg(**{option: done})


def test_a_forked_child_sends_nothing_on_its_parents_sockets(db, proxy):
    environment = os.environ | db.environment() | {"PROXY_URL": db.url(port=proxy.port)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", APPS / "fork_with_lease.py"]
    with subprocess.Popen(command, env=environment, text=True, **pipes) as script:
        assert script.stdout.readline() == "ready to fork\n"
        sent = proxy.sent
        print(file=script.stdin, flush=True)
        assert script.stdout.readline() == "child has gone\n"
        assert proxy.sent == sent
        assert script.communicate("\n") == ("", "")
    assert script.returncode == 0
    assert db.items() == [1, 2, 3, 4]


@pytest.mark.parametrize("manager_class", [Psycopg, AsyncPsycopg])
def test_a_bad_argument_is_named_and_no_repr_holds_the_password(manager_class):
    with pytest.raises(TypeError, match="conninfo"):
        manager_class(None)
    with pytest.raises(TypeError, match="configure"):
        manager_class(configure="set role app")
    for bad in (-1, float("nan"), "soon", True, []):
        with pytest.raises((TypeError, ValueError), match="ping_after"):
            manager_class(ping_after=bad)
    assert "secret" not in repr(manager_class("password=secret", ping_after=2))
