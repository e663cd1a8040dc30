import gc
import itertools
import threading
import time

import pytest
import redis

from shardpool.integrations.redis import ConnectionPool
from tests.support.pages import ROOT
from tests.support.programs import python
from tests.support.proxy import Proxy
from tests.support.servers import wait_until
from tests.support.threads import on_threads, wait_for_input

pytestmark = pytest.mark.servers


@pytest.fixture
def connect(redis_server):
    clients = []

    def connect(url=None, **options):
        pool = ConnectionPool.from_url(url or redis_server.url(), **options)
        clients.append(redis.Redis.from_pool(pool))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


def metrics(client):
    return client.connection_pool.shardpool.metrics()


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_32_threads_on_4_connections_get_their_own_replies_through_a_restart(
    redis_server, connect, tls
):
    # The server also lists the probe that waits for it to start, and what other tests are closing.
    name, url = f"crowd-{tls}", redis_server.url(tls=tls)
    client = connect(url, max_connections=4, decode_responses=True, client_name=name)
    busy, restarted = threading.Barrier(33), threading.Event()

    def exchange(tag):
        assert client.echo(tag) == tag
        pipeline = client.pipeline().echo(f"{tag}a").echo(f"{tag}b").client_list()
        first, second, connected = pipeline.execute()
        assert (first, second) == (f"{tag}a", f"{tag}b")
        return sum(each["name"] == name for each in connected)

    def work(index):
        tags = (f"{index}-{n}" for n in itertools.count())
        seen = [exchange(next(tags)) for _ in range(5)]
        busy.wait(30)
        while not restarted.is_set():
            try:
                seen.append(exchange(next(tags)))
            except redis.ConnectionError:
                time.sleep(0.01)  # The server is down, or went in the middle of the command.
        return max(seen + [exchange(next(tags)) for _ in range(5)])

    def restart():
        try:
            busy.wait(30)
            redis_server.restart()
        finally:
            restarted.set()

    assert max(on_threads(32, work, meanwhile=restart)) == 4


@pytest.mark.parametrize("protocol", [2, 3])
def test_no_caller_sees_a_restart_while_idle(redis_server, connect, protocol):
    client = connect(protocol=protocol)
    client.ping()
    redis_server.restart()
    assert client.echo("mine") == b"mine"
    assert metrics(client).recycle_failures == 1


def test_watch_holds_one_connection_and_detects_a_change(connect):
    client = connect(max_connections=4)
    client.set("counter", 0)

    def increment(pipeline):
        value = int(pipeline.get("counter"))
        pipeline.multi()
        pipeline.set("counter", value + 1)

    on_threads(8, lambda _: [client.transaction(increment, "counter") for _ in range(10)])
    assert client.get("counter") == b"80"

    with client.pipeline() as pipeline:
        pipeline.watch("counter")
        client.incr("counter")
        increment(pipeline)
        with pytest.raises(redis.WatchError):
            pipeline.execute()
    assert metrics(client).closed == 0


def test_a_dropped_pipeline_returns_its_connection(connect):
    client = connect(max_connections=1, timeout=5)
    client.pipeline().watch("key")
    gc.collect()
    assert client.ping()


def test_pubsub_delivers_and_frees_its_place_from_any_thread(connect):
    client = connect(max_connections=2, timeout=5)
    for _ in range(3):
        subscriber = client.pubsub()
        subscriber.subscribe("news")
        assert subscriber.get_message(timeout=5)["type"] == "subscribe"
        client.publish("news", "hello")
        assert subscriber.get_message(timeout=5)["data"] == b"hello"
        on_threads(1, lambda _, subscriber=subscriber: subscriber.close())
        assert client.echo("mine") == b"mine"


def test_a_reply_that_is_late_never_reaches_the_next_caller(redis_server, connect):
    class Interrupted(redis.Redis):
        def parse_response(self, *arguments, **options):
            raise KeyboardInterrupt  # As a signal would, between the write and the read.

    with Proxy(redis_server.port) as proxy:
        client = connect(redis_server.url(port=proxy.port), max_connections=1)
        client.ping()
        proxy.silence()
        with pytest.raises(KeyboardInterrupt):
            Interrupted(connection_pool=client.connection_pool).echo("stale")
        wait_until(lambda: metrics(client).closed == 1, "the connection to close", timeout=5)
        proxy.resume()
        assert client.echo("mine") == b"mine"


def test_a_connection_with_an_unread_reply_is_not_lent(connect):
    client = connect(max_connections=1)
    connection = client.connection_pool.get_connection()
    connection.send_command("ECHO", "stale")
    wait_for_input(connection._sock)
    client.connection_pool.release(connection)
    client.connection_pool.release(connection)
    assert client.echo("mine") == b"mine"


def test_an_error_reply_or_a_call_from_a_handler_keeps_the_connection(connect):
    client = connect()
    session = client.client_id()
    with pytest.raises(redis.ResponseError):
        client.execute_command("NONSENSE")
    try:
        raise KeyError
    except KeyError:
        client.ping()
    assert client.client_id() == session


def test_exhaustion_is_a_connection_error(redis_server, connect):
    client = connect(f"{redis_server.url()}?max_connections=1&timeout=0.3&name=cache\n")
    with client.pipeline() as pipeline:
        pipeline.watch("key")
        with pytest.raises(redis.ConnectionError, match=r"No connection available.*cache"):
            client.ping()


def test_a_wrong_password_is_the_drivers_error_and_no_repr_holds_it(redis_server, connect):
    client = connect(redis_server.url().replace(redis_server.password, "secret"), timeout=None)
    with pytest.raises(redis.AuthenticationError):
        client.ping()
    assert "secret" not in repr(client) + repr(client.connection_pool.shardpool)


def test_the_pool_is_usable_after_close(connect):
    client, observer = connect(), connect()
    session = client.client_id()
    client.close()
    wait_until(lambda: not observer.client_list(client_id=[session]), "the connection to close")
    assert client.client_id() != session


def test_a_forked_child_gets_a_connection_of_its_own(redis_server):
    script = """
import os, sys, redis
from shardpool.integrations.redis import ConnectionPool
client = redis.Redis.from_pool(ConnectionPool.from_url(sys.argv[1], max_connections=1))
parents = client.client_id()
if os.fork():
    os.wait()
print(client.client_id() == parents)
client.close()
"""
    done = python("-c", script, redis_server.url(), env={})
    assert (done.stdout, done.stderr) == ("False\nTrue\n", "")


def test_a_forked_child_may_inherit_the_table_of_loans_locked(redis_server):
    script = """
import os, signal, sys, redis
from shardpool.integrations.redis import ConnectionPool
from tests.support.inherited import jam
client = redis.Redis.from_pool(ConnectionPool.from_url(sys.argv[1]))
loans = client.connection_pool._loans()
if not os.fork():
    signal.alarm(10)
    jam(loans)
    print(client.ping(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python("-c", script, redis_server.url(), env={}, cwd=ROOT).stdout == "True\n"


def test_options_may_be_text(redis_server, connect):
    query = "idle_timeout=1.5&max_uses=2&max_lifetime=none&min_idle=1&name=007"
    client = connect(f"{redis_server.url()}?{query}", max_connections="3", timeout="9")
    config = client.connection_pool.shardpool.config
    assert (config.max_total, config.acquire_timeout, config.idle_timeout) == (3, 9, 1.5)
    assert (config.max_lifetime, config.min_idle, config.name) == (None, 1, "007")
    assert len({client.client_id() for _ in range(4)}) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_config": redis.cache.CacheConfig()}, "does not support cache_config"),
        ({"max_connections": -1}, "max_connections"),
        ({"idle_timeout": "5m"}, "idle_timeout must be a plain number"),
        ({"max_total": 5}, "max_total is called max_connections"),
    ],
)
def test_a_bad_option_is_named(connect, options, cause):
    with pytest.raises(ValueError, match=cause):
        connect(**options)
