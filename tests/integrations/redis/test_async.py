"""`AsyncConnectionPool` keeps the contract of redis-py's async pool. Most cases run on both."""

import asyncio
import gc
import itertools
from contextlib import asynccontextmanager

import pytest
import redis
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.auth.token import SimpleToken
from redis.backoff import NoBackoff
from redis.event import AsyncAfterConnectionReleasedEvent, EventDispatcher
from redis.maint_notifications import MaintNotificationsConfig

from shardpool import Budget, adapters
from shardpool.integrations.redis import AsyncConnectionPool, ConnectionPool
from tests.support.loops import cancel_at, until
from tests.support.programs import python

pytestmark = pytest.mark.servers

both = pytest.mark.parametrize("kind", [BlockingConnectionPool, AsyncConnectionPool])


@pytest.fixture
def client_of(redis_server):
    @asynccontextmanager
    async def client_of(kind=AsyncConnectionPool, **options):
        async with Redis.from_pool(kind.from_url(redis_server.url(), **options)) as client:
            yield client, client.connection_pool

    return client_of


@pytest.fixture
def sessions(redis_server):
    with redis.Redis.from_url(redis_server.url()) as admin:
        admin.flushall()
        yield lambda: {int(each["id"]) for each in admin.client_list()}


@both
@pytest.mark.parametrize("protocol", [2, 3])
def test_commands_pipelines_and_error_replies_share_one_connection(client_of, kind, protocol):
    async def main():
        async with client_of(kind, protocol=protocol, decode_responses=True) as (client, _):
            first = await client.client_id()
            assert await client.pipeline().set("n", 41).incr("n").execute() == [True, 42]
            with pytest.raises(redis.ResponseError):
                await client.lpop("n")
            try:
                raise KeyError
            except KeyError:
                assert await client.get("n") == "42"
            assert await client.client_id() == first

    asyncio.run(main())


@both
def test_watch_and_pubsub_hold_a_connection_and_give_it_back(client_of, kind):
    async def main():
        async with client_of(kind, max_connections=2, timeout=5) as (client, pool):
            async with client.pipeline() as pipe:
                await pipe.watch("n")
                await client.set("n", 1)
                pipe.multi()
                with pytest.raises(redis.WatchError):
                    await pipe.incr("n").execute()
            async with client.pubsub() as subscriber:
                await subscriber.subscribe("news")
                await subscriber.get_message(timeout=5)
                await client.publish("news", "hello")
                assert (await subscriber.get_message(timeout=5))["data"] == b"hello"
                assert len(pool._in_use_connections) == 1
            async with client.client() as one, client.client() as other:
                assert await one.client_id() != await other.client_id()

    asyncio.run(main())


@both
def test_a_caller_at_the_cap_times_out_and_the_next_gets_the_return(client_of, kind):
    async def main():
        async with client_of(kind, max_connections=1) as (client, pool):
            held = await pool.get_connection()
            assert not pool.can_get_connection()
            pool.timeout = 0.01
            with pytest.raises(redis.ConnectionError, match="No connection available"):
                await client.ping()
            pool.timeout = None
            waiting = asyncio.create_task(pool.get_connection())
            await asyncio.sleep(0)
            await pool.release(held)
            assert await waiting is held

    asyncio.run(main())


@both
@pytest.mark.parametrize("in_use_too", [False, True])
def test_disconnect_leaves_the_pool_usable(client_of, sessions, kind, in_use_too):
    async def main():
        async with client_of(kind) as (client, pool):
            held = await pool.get_connection()
            idle = await client.client_id()
            await pool.disconnect(inuse_connections=in_use_too)
            assert held.is_connected != in_use_too
            await until(lambda: idle not in sessions())
            await pool.release(held)
            assert await client.ping()

    asyncio.run(main())


@both
def test_reset_forgets_the_loans_and_applies_a_new_cap(client_of, kind):
    async def main():
        async with client_of(kind, max_connections=1, timeout=5) as (_, pool):
            forgotten = await pool.get_connection()
            pool.max_connections = 2
            pool.reset()
            held = {await pool.get_connection(), await pool.get_connection()}
            assert forgotten.is_connected
            assert len(held - {forgotten}) == 2
            await forgotten.disconnect()

    asyncio.run(main())


@both
def test_hooks_listeners_retries_and_tokens_reach_the_connections(client_of, redis_server, kind):
    seen = []

    class Custom(kind):
        def make_connection(self):
            seen.append("make")
            return super().make_connection()

        async def ensure_connection(self, connection):
            seen.append("ensure")
            await super().ensure_connection(connection)

    class Listener:
        async def listen(self, event):
            seen.append("released")

    async def main():
        dispatcher = EventDispatcher({AsyncAfterConnectionReleasedEvent: [Listener()]})
        async with client_of(Custom, event_dispatcher=dispatcher) as (client, pool):
            await client.execute_command("acl", "setuser", "ann", "on", ">token", "+@all")
            assert seen == ["make", "ensure", "released"]
            client.set_retry(Retry(NoBackoff(), 7))
            await pool.re_auth_callback(SimpleToken("token", -1, 0, {"oid": "ann"}))
            assert await client.acl_whoami() in ("ann", b"ann")
            assert (await pool.get_connection()).retry.get_retries() == 7

    asyncio.run(main())


async def command(client):
    await client.echo("cancelled")


async def pipeline(client):
    async with client.pipeline(transaction=False) as pipe:
        await pipe.echo("cancelled").blpop("nothing", 0.01).echo("cancelled").execute()


async def transaction(client):
    async with client.pipeline() as pipe:
        await pipe.watch("n")
        pipe.multi()
        await pipe.echo("cancelled").execute()


async def by_hand(client):
    """redis-py itself closes a connection only if the cancellation comes in a read or a write."""
    conn = await client.connection_pool.get_connection()
    try:
        await conn.send_command("blpop", "nothing", 0.05)
        await asyncio.sleep(0)
        await conn.read_response()
    finally:
        await client.connection_pool.release(conn)


@pytest.mark.parametrize("work", [command, pipeline, transaction, by_hand])
@pytest.mark.parametrize("late", [False, True], ids=["early", "late"])
@pytest.mark.parametrize("start", ["cold", "pinged", "queued"])
def test_a_cancellation_at_any_await_loses_no_place_and_leaves_no_reply(
    client_of, start, late, work
):
    async def main():
        options = {"max_connections": 1, "timeout": 10, "ping_after": 0 if start == "pinged" else 9}
        async with client_of(**options) as (client, pool):
            for number in itertools.count(1):
                if start == "cold":
                    await pool.disconnect()
                ahead = [client.ping()] if start == "queued" else []
                *_, cut = await asyncio.gather(*ahead, cancel_at(number, work(client), late=late))
                assert await client.echo("next") == b"next"
                assert (pool._in_use_connections, pool.shardpool.metrics().leaked) == (set(), 0)
                if not cut:
                    break
            assert number > 2

    asyncio.run(main())


@both
def test_only_redis_pys_pool_hands_on_the_reply_to_a_cancelled_command(client_of, kind):
    async def main():
        async with client_of(kind, max_connections=1) as (client, pool):
            sent = asyncio.Event()

            async def ask():
                conn = await pool.get_connection()
                try:
                    await conn.send_command("blpop", "nothing", 0.3)
                    sent.set()
                    await asyncio.Future()
                finally:
                    await pool.release(conn)

            asking = asyncio.create_task(ask())
            await sent.wait()
            asking.cancel()
            return await client.echo("mine")

    assert asyncio.run(main()) == (b"mine" if kind is AsyncConnectionPool else None)


def test_a_reply_that_nobody_read_is_seen_at_checkout(client_of):
    async def main():
        async with client_of() as (client, pool):
            conn = await pool.get_connection()
            await conn.send_command("echo", "unread")
            await until(lambda: conn._reader._buffer)
            await pool.release(conn)
            assert await client.echo("mine") == b"mine"

    asyncio.run(main())


def test_a_generator_that_is_closed_in_a_pipeline_frees_its_place(client_of):
    async def watching(client):
        async with client.pipeline() as pipe:
            yield await pipe.watch("n")

    async def main():
        async with client_of(max_connections=1, timeout=5) as (client, _):
            await anext(steps := watching(client))
            await steps.aclose()
            assert await client.ping()

    asyncio.run(main())


def test_a_dropped_pool_closes_its_connections_while_its_loop_lives(redis_server, sessions):
    async def main():
        client = Redis(connection_pool=AsyncConnectionPool.from_url(redis_server.url()))
        session = await client.client_id()
        assert session in sessions()
        del client
        await until(lambda: gc.collect() >= 0 and session not in sessions())

    asyncio.run(main())


@pytest.mark.parametrize("kind", [ConnectionPool, AsyncConnectionPool])
def test_every_tuning_option_reaches_the_pool(kind):
    options = dict.fromkeys(adapters.TUNING, 3)
    options |= {"budget": Budget(3), "on_event": print, "name": "cache"}
    pool = kind(**options)
    assert {name: getattr(pool.shardpool.config, name) for name in options} == options
    assert not options.keys() & pool.connection_kwargs.keys()


def test_settings_are_read_and_refused_as_by_the_sync_pool(redis_server):
    pool = AsyncConnectionPool.from_url(f'"{redis_server.url()}?max_connections=3&timeout=None"')
    assert (pool.shardpool.config.max_total, pool.timeout) == (3, None)
    assert repr(pool).startswith("<shardpool.integrations.redis.AsyncConnectionPool")
    assert redis_server.password not in repr(pool)
    refused = {"max_total": 1, "maint_notifications_config": MaintNotificationsConfig(enabled=True)}
    for name, value in refused.items():
        with pytest.raises(ValueError, match=name):
            AsyncConnectionPool(**{name: value})


FIGURES = """
import asyncio, sys, redis.asyncio
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from redis.observability import MetricGroup, OTelConfig, get_observability_instance
from shardpool.integrations.redis import AsyncConnectionPool

reader = InMemoryMetricReader()
metrics.set_meter_provider(MeterProvider([reader]))
get_observability_instance().init(OTelConfig(metric_groups=list(MetricGroup)))

def show():
    figures = {}
    for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics:
        for metric in scope.metrics:
            for point in metric.data.data_points:
                if metric.name.startswith("db.client.connection."):
                    name = point.attributes.get("db.client.connection.state", metric.name)
                    value = getattr(point, "count", None) or point.value
                    figures[name] = figures.get(name, 0) + value
    print(sorted(figures.items()))

async def main():
    kind = AsyncConnectionPool if sys.argv[2] == "ours" else redis.asyncio.BlockingConnectionPool
    pool = kind.from_url(sys.argv[1], max_connections=3, timeout=1)
    held = [await pool.get_connection() for _ in range(3)]
    pool.timeout = 0.01
    try:
        await pool.get_connection()
    except redis.ConnectionError:
        pass
    await pool.release(held.pop())
    show()
    for connection in held:
        await pool.release(connection)
    await pool.aclose()
    show()

asyncio.run(main())
"""


def test_the_opentelemetry_figures_are_those_of_redis_pys_pool(redis_server):
    def run(whose):
        return python("-c", FIGURES, redis_server.url(), whose, env={}).stdout.splitlines()

    (theirs, _), (ours, once_closed) = run("theirs"), run("ours")
    assert ours == theirs
    assert "timeouts', 1), " in ours
    assert ours.endswith("('idle', 1), ('used', 2)]")
    assert once_closed.endswith("('idle', 0), ('used', 0)]")  # redis-py counts closed ones as idle.
