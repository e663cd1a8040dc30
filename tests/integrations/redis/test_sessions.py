"""No borrower of either Redis pool finds what an earlier one did to the session."""

import asyncio
from functools import partial

import pytest
import redis
import redis.asyncio

from shardpool import PoolError
from shardpool.integrations.redis import AsyncConnectionPool, ConnectionPool
from tests.support.scripts import done

pytestmark = pytest.mark.servers

KEPT = "id", "name", "db", "user", "flags", "sub", "psub", "multi", "resp", "redir"


@pytest.fixture(params=["blocking", "asyncio"])
def play(request, redis_server):
    blocking = request.param == "blocking"
    kind, client = (
        (ConnectionPool, redis.Redis) if blocking else (AsyncConnectionPool, redis.asyncio.Redis)
    )

    async def play(scenario, query="", **options):
        url = redis_server.url().removesuffix("0") + f"2?client_name=app{query}"
        pool = kind.from_url(url, max_connections=1, **options)
        try:
            await scenario(client(connection_pool=pool), pool)
        finally:
            await done(pool.disconnect())

    with redis.Redis.from_url(redis_server.url()) as admin:
        admin.execute_command("ACL SETUSER other on >pw ~* &* +@all")
        yield lambda *args, **options: asyncio.run(play(*args, **options))
        admin.acl_deluser("other")


async def session(client):
    info = await done(client.client_info())
    return {name: info.get(name) for name in KEPT}


async def send(pool, *commands, replies=None):
    conn = await done(pool.get_connection())
    await done(conn.send_packed_command(conn.pack_commands(commands)))
    for _ in range(len(commands) if replies is None else replies):
        await done(conn.read_response(push_request=True))
    await done(pool.release(conn))


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_session_is_cleaned_on_the_same_connection(play, protocol):
    async def scenario(client, pool):
        before = await session(client)
        for change in [
            partial(client.select, 5),
            partial(client.auth, "pw", "other"),
            partial(client.client_setname, "mine"),
            partial(client.execute_command, "client Tracking on"),
            partial(client.execute_command, "MULTI"),
            client.pipeline().get("a").select(5).execute,
            client.pipeline(transaction=False).set("a", "x" * 10_000).select(5).execute,
            partial(send, pool, ["HELLO", 2], ["RESET"]),
            partial(send, pool, ["PING"], ["CLIENT", "REPLY", "OFF"], replies=1),
            partial(send, pool, ["SUBSCRIBE", "a", "b"]),
            partial(send, pool, ["MONITOR"]),
        ]:
            await done(change())
            assert await session(client) == before

    play(scenario, protocol=protocol)


def test_a_forgotten_watch_does_not_fail_the_next_transaction(play):
    async def scenario(client, pool):
        await send(pool, ["WATCH", "a"], ["SET", "a", "*1\r\n$7\r\nUNWATCH\r\n"])
        assert await done(client.pipeline().set("a", 1).execute()) == [True]

    play(scenario)


async def resets(client):
    return (await done(client.info("commandstats"))).get("cmdstat_reset", {}).get("calls", 0)


@pytest.mark.parametrize(("query", "each"), [("", 0), ("&clean_session=true", 1)])
def test_ordinary_commands_cost_no_round_trip_unless_asked(play, query, each):
    async def scenario(client, pool):
        before = await resets(client)
        await done(client.set("select", "\r\nSELECT\r\n"))
        await done(client.client_id())
        await send(pool, ["WATCH", "a"], ["MULTI"], ["SET", "a", 1], ["EXEC"])
        assert await resets(client) - before == 4 * each

    play(scenario, query)


def test_cleaning_can_be_switched_off(play):
    async def scenario(client, pool):
        await done(client.select(5))
        assert (await session(client))["db"] == 5

    play(scenario, clean_session=False)


def test_what_reset_cannot_undo_costs_the_connection_and_no_warning(play, caplog):
    async def scenario(client, pool):
        before = await session(client)
        conn = await done(pool.get_connection())
        await done(conn.send_packed_command([b"select 5\r\n"]))
        await done(conn.read_response())
        await done(pool.release(conn))
        assert await session(client) == before | {"id": before["id"] + 1}

    play(scenario)
    assert caplog.records == []


def test_an_idle_connection_refuses_commands_from_its_last_borrower(play):
    async def scenario(client, pool):
        conn = await done(pool.get_connection())
        await done(pool.release(conn))
        with pytest.raises(PoolError, match="gone back to the pool"):
            await done(conn.send_command("ECHO", "late"))
        assert await done(client.echo("mine")) == b"mine"

    play(scenario)


def test_a_reply_that_has_yet_to_come_is_not_the_next_borrowers(play):
    async def scenario(client, pool):
        await send(pool, ["BLPOP", "nothing", 0.2], replies=0)
        assert await done(client.echo("mine")) == b"mine"
        conn = await done(pool.get_connection())
        await done(conn.send_command("PING"))
        await done(conn.send_command("BLPOP", "nothing", 0.2))
        await done(conn.read_response())
        await done(pool.release(conn))
        assert await done(client.echo("mine")) == b"mine"

    play(scenario)
