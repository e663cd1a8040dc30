"""A loop that ends while its tasks have connections of an `AsyncConnectionPool`."""

import asyncio
import gc
import itertools
import threading

import pytest
import redis
import uvloop
from redis.asyncio import Redis, SSLConnection

from shardpool.integrations.redis import AsyncConnectionPool
from tests.support.loops import cancel_at, end_loop_during, on_loops, until
from tests.support.servers import wait_until

pytestmark = pytest.mark.servers


@pytest.mark.filterwarnings("ignore")  # asyncio and redis-py warn of what nobody closed.
@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("abruptly", [False, True])
def test_a_forgotten_subscribers_place_goes_to_another_loop(redis_server, abruptly, new_loop):
    pool = AsyncConnectionPool.from_url(redis_server.url(), max_connections=1, timeout=5)
    client, held = Redis(connection_pool=pool), threading.Event()

    async def listen():
        subscriber = client.pubsub()
        await subscriber.subscribe("forgotten")
        async for _ in subscriber.listen():
            held.set()

    async def wait(_):
        await until(held.is_set)
        return await client.echo("mine")

    def is_wanted():
        return held.is_set() and pool.shardpool.metrics().pending

    def end():
        end_loop_during(listen(), is_wanted, abruptly=abruptly, new_loop=new_loop)

    assert on_loops(1, 1, wait, end) == [b"mine"]
    assert pool._in_use_connections == set()
    with redis.Redis.from_url(redis_server.url()) as admin:
        wait_until(lambda: not admin.pubsub_channels("forgotten"), "the session to end")
    gc.collect()


@pytest.mark.parametrize("start", ["cold", "pinged"])
def test_a_tls_command_that_is_cancelled_does_not_wait_for_the_servers_goodbye(redis_server, start):
    """If it did, a loop that ended meanwhile would leave the socket open."""
    sockets = []

    class Unanswered(SSLConnection):
        async def _connect(self):
            await super()._connect()
            sockets.append(self._writer.get_extra_info("socket"))
            # Once closed, it hears nothing more from the server.
            close, below = self._writer.close, self._writer.transport._ssl_protocol._transport
            self._writer.close = lambda: (close(), below.pause_reading())

    async def main():
        pool = AsyncConnectionPool.from_url(redis_server.url(tls=True), ping_after=0)
        pool.connection_class = Unanswered
        client = Redis(connection_pool=pool)
        if start == "pinged":
            await client.ping()
        return await cancel_at(number, client.blpop("nothing", 0.01), late=False)

    for number in itertools.count(1):  # noqa: B007
        cut = asyncio.run(main())
        assert {each.fileno() for each in sockets} <= {-1}
        if not cut:
            break
    assert number > 2


@pytest.mark.filterwarnings("ignore:.asyncio.iscoroutinefunction")  # redis-py calls it.
def test_a_tls_dial_that_its_loop_cuts_short_closes_its_socket(redis_server):
    sockets = []

    async def log_in(conn):
        sockets.append(conn._writer.get_extra_info("socket"))
        await conn.on_connect()
        await conn.send_command("blpop", "nothing", 5)
        close, below = conn._writer.close, conn._writer.transport._ssl_protocol._transport
        conn._writer.close = lambda: (close(), below.pause_reading())
        sockets.append(None)
        await conn.read_response()

    pool = AsyncConnectionPool.from_url(redis_server.url(tls=True), redis_connect_func=log_in)
    end_loop_during(pool.get_connection(), lambda: None in sockets, abruptly=False)
    assert sockets[0].fileno() == -1
