"""What `AsyncConnectionPool` does and redis-py's pool cannot: many loops, bad days, and forks."""

import asyncio
import gc
import threading

import pytest
import redis
import uvloop
from redis.asyncio import BlockingConnectionPool, Redis
from redis.event import AsyncAfterConnectionReleasedEvent, EventDispatcher

from shardpool import Budget
from shardpool._engine import advance_clock
from shardpool.integrations.redis import AsyncConnectionPool, ConnectionPool
from tests.support import servers
from tests.support.loops import on_loops, until
from tests.support.programs import python
from tests.support.proxy import Proxy
from tests.support.servers import HOST, wait_until

pytestmark = pytest.mark.servers


@pytest.fixture
def server():
    with servers.Redis() as server:
        yield server


def client_of(url, kind=AsyncConnectionPool, **options):
    return Redis.from_pool(kind.from_url(url, **options))


def figures(client):
    return client.connection_pool.shardpool.metrics()


def configure(server, *command):
    with redis.Redis.from_url(server.url()) as admin:
        return admin.execute_command(*command)


def others(server):
    return configure(server, "info", "clients")["connected_clients"] - 1


def test_many_loops_share_one_cap(server):
    client = client_of(server.url(), max_connections=3)

    async def work(number):
        counts = []
        for _ in range(10):
            echo, info = await client.pipeline().echo(number).info("clients").execute()
            assert int(echo) == number
            counts.append(info["connected_clients"])
        return max(counts)

    assert max(on_loops(4, 4, work)) <= 3
    wait_until(lambda: not others(server), "the sessions to end")


def test_a_sync_and_an_async_pool_stay_within_a_budget(server):
    budget = Budget(2)
    blocking = redis.Redis.from_pool(ConnectionPool.from_url(server.url(), budget=budget))
    client = client_of(server.url(), budget=budget)
    blocking.config_set("maxclients", 2)
    done = threading.Event()

    def meanwhile():
        try:
            assert all(blocking.ping() for _ in range(20))
        finally:
            done.set()

    async def work(_):
        answer = await client.ping()
        await until(done.is_set)
        return answer

    assert on_loops(3, 3, work, meanwhile) == [True] * 9
    assert blocking.info("stats")["rejected_connections"] == 0
    blocking.close()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_loops_come_and_go(redis_server, run, tls):
    client = client_of(redis_server.url(tls=tls), max_connections=1)

    async def contend():
        return await asyncio.gather(client.client_id(), client.client_id())

    sessions = {each for _ in range(3) for each in run(contend())}
    assert (len(sessions), figures(client).closed) == (3, 3)


def test_redis_pys_own_pool_fails_on_the_second_loop(redis_server):
    script = f"""
import asyncio, os
from redis.asyncio import BlockingConnectionPool, Redis
client = Redis(connection_pool=BlockingConnectionPool.from_url({redis_server.url()!r}))
asyncio.run(client.ping())
try:
    asyncio.run(client.ping())
except RuntimeError as error:
    print("loop" in str(error), flush=True)
os._exit(0)
"""
    assert python("-c", script, env={}).stdout == "True\n"


def test_a_stopped_loop_gives_up_its_place(server):
    client = client_of(server.url(), max_connections=1)

    async def newcomer():
        await client.ping()
        await until(lambda: others(server) == 1)

    with asyncio.Runner() as stopped:
        stopped.run(client.ping())
        asyncio.run(newcomer())
        assert stopped.run(client.ping())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_loop_that_is_closed_abruptly_leaves_nothing_behind(server):
    client, loop = client_of(server.url(), max_connections=1), asyncio.new_event_loop()
    loop.run_until_complete(client.ping())
    loop.close()
    del loop
    assert asyncio.run(client.ping())
    wait_until(lambda: gc.collect() >= 0 and not others(server), "the sessions to end")


def test_two_loops_can_be_in_a_release_listener_at_once(redis_server):
    inside = []

    class Listener:
        async def listen(self, event):
            inside.append(event)
            await until(lambda: len(inside) == 2)

    dispatcher = EventDispatcher({AsyncAfterConnectionReleasedEvent: [Listener()]})
    client = client_of(redis_server.url(), event_dispatcher=dispatcher)
    assert on_loops(2, 1, lambda _: client.ping()) == [True, True]


def test_disconnect_reaches_a_connection_in_use_on_another_loop(redis_server):
    pool, held = AsyncConnectionPool.from_url(redis_server.url()), threading.Event()

    async def hold(_):
        conn = await pool.get_connection()
        held.set()
        await until(lambda: not conn.is_connected)
        await pool.release(conn)

    on_loops(1, 1, hold, lambda: held.wait(20) and asyncio.run(pool.disconnect()))
    assert pool.shardpool.metrics().closed == 1


@pytest.mark.parametrize("kind", [BlockingConnectionPool, AsyncConnectionPool])
def test_only_ours_waits_out_a_restart(server, kind):
    async def main():
        options = {"retry_for": 30} if kind is AsyncConnectionPool else {}
        async with client_of(server.url(), kind, **options) as client:
            await client.ping()
            server.stop()
            waiting = asyncio.ensure_future(client.ping())
            await until(lambda: waiting.done() or (options and figures(client).retries > 5))
            server.start()
            return (await asyncio.gather(waiting, return_exceptions=True))[0]

    outcome = asyncio.run(main())
    assert (
        outcome is True if kind is AsyncConnectionPool else type(outcome) is redis.ConnectionError
    )


def test_a_password_that_has_changed_is_an_error_at_once(server):
    events = []
    client = client_of(server.url(), on_event=events.append)
    configure(server, "config", "set", "requirepass", "another")
    with pytest.raises(redis.AuthenticationError):
        asyncio.run(client.ping())
    assert [each.kind for each in events].count("dial_failed") == 1


def test_callers_share_what_a_full_server_admits(server):
    configure(server, "config", "set", "maxclients", 2)
    client = client_of(server.url())
    assert on_loops(1, 6, lambda _: client.blpop("nothing", 0.1)) == [None] * 6
    assert figures(client).refused_as_full


def test_a_command_outlives_a_nat_that_drops_the_idle_flows(redis_server):
    async def main(client):
        await asyncio.gather(*(client.ping() for _ in range(4)))
        await until(lambda: figures(client).idle == 4)
        proxy.forget()
        advance_clock(1)
        assert await client.ping()
        assert (figures(client).recycle_failures, figures(client).live) == (1, 1)

    with Proxy(redis_server.port) as proxy:
        asyncio.run(main(client_of(redis_server.url(port=proxy.port), timeout=2)))


def test_a_failover_costs_one_request(server, redis_server):
    async def main(client):
        await asyncio.gather(*(client.ping() for _ in range(4)))
        proxy.target = redis_server.port
        configure(server, "replicaof", HOST, redis_server.port)
        with pytest.raises(redis.ReadOnlyError):
            await client.set("key", 1)
        assert await asyncio.gather(*(client.set("key", 1) for _ in range(4))) == [True] * 4

    with Proxy(server.port) as proxy:
        asyncio.run(main(client_of(server.url(port=proxy.port))))


FORK = """
import asyncio, gc, os, sys
from redis.asyncio import BlockingConnectionPool, Redis
from shardpool.integrations.redis import AsyncConnectionPool

pool = globals()[sys.argv[2]].from_url(sys.argv[1], max_connections=2)
client = Redis(connection_pool=pool)

async def child():
    own = await client.client_id() != parents
    await pool.release(held)
    await pool.aclose()
    gc.collect()
    return own

runner = asyncio.Runner()
held, parents = runner.run(pool.get_connection()), runner.run(client.client_id())
if not os.fork():
    try:
        print(asyncio.run(child()), flush=True)
    finally:
        os._exit(0)
os.wait()
if sys.argv[2] == "AsyncConnectionPool":
    runner.run(held.send_command("ping"))
    print(runner.run(held.read_response()), runner.run(client.client_id()) == parents, flush=True)
os._exit(0)
"""


def test_a_forked_child_has_its_own_connections_and_spares_its_parents(redis_server):
    def run(kind):
        return python("-c", FORK, redis_server.url(), kind.__name__, env={}).stdout.split()

    assert run(AsyncConnectionPool) == ["True", "b'PONG'", "True"]
    assert run(BlockingConnectionPool) != ["True"]
