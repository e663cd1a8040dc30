"""The same events on Redis, with a client that retries nothing itself."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import redis

from shardpool._engine import advance_clock
from shardpool.integrations.redis import ConnectionPool
from tests.support.proxy import Proxy
from tests.support.servers import HOST, Redis, free_port, wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers


@pytest.fixture
def server():
    with Redis() as server:
        yield server


@contextmanager
def client_of(url, idle=0, **options):
    pool = ConnectionPool.from_url(url, **options)
    with closing(pool.shardpool):
        with ExitStack() as held:
            for _ in range(idle):
                held.callback(pool.release, pool.get_connection())
        yield redis.Redis(connection_pool=pool), pool.shardpool


def configure(server, *command):
    with redis.Redis.from_url(server.url()) as admin:
        admin.execute_command(*command)


def failed_writes(client, times=10):
    failed = 0
    for _ in range(times):
        try:
            client.set("key", 1)
        except redis.ReadOnlyError:
            failed += 1
    return failed


def test_a_caller_waits_out_a_restart(server):
    with client_of(server.url(), 2, retry_for=30) as (client, pool), ThreadPoolExecutor() as thread:
        server.stop()
        waiting = thread.submit(client.ping)
        wait_until(lambda: waiting.done() or pool.metrics().retries > 5, "retries")
        server.start()
        assert waiting.result()


def test_a_password_that_has_changed_is_an_error_at_once(server):
    with client_of(server.url(), 1) as (client, pool):
        configure(server, "config", "set", "requirepass", "another")
        pool.invalidate()
        with pytest.raises(redis.AuthenticationError):
            client.ping()
        assert pool.metrics().connect_failures == 1


def test_callers_share_what_a_full_server_admits(server):
    configure(server, "config", "set", "maxclients", 2)
    with client_of(server.url()) as (client, pool):
        assert on_threads(6, lambda _: client.blpop("nothing", 0.1)) == [None] * 6
        assert pool.metrics().refused_as_full


def test_a_command_outlives_a_nat_that_drops_the_idle_flows(server):
    with Proxy(server.port) as proxy, client_of(server.url(port=proxy.port), 4, timeout=2) as both:
        client, pool = both
        proxy.forget()
        advance_clock(1)
        assert client.ping()
        assert (pool.metrics().recycle_failures, pool.metrics().live) == (1, 1)


def test_a_user_who_may_not_ping_keeps_the_connection(server):
    configure(server, "acl", "setuser", "default", "-ping")
    with client_of(server.url(), 1, ping_after=0) as (client, pool):
        assert client.echo("a") == b"a"
        assert pool.metrics().created == 1


def test_a_failover_costs_one_request(server):
    with Redis() as successor, Proxy(server.port) as proxy:
        with client_of(server.url(port=proxy.port), 4) as (client, _):
            proxy.target = successor.port
            configure(server, "replicaof", HOST, successor.port)
            assert failed_writes(client) == 1


def test_writes_to_a_replica_do_not_churn(server, monkeypatch):
    monkeypatch.setattr("shardpool._core.backend.FIRST_REST", 30)
    configure(server, "replicaof", HOST, free_port())
    with client_of(server.url()) as (client, pool):
        assert failed_writes(client, 50) == 50
        assert pool.metrics().created == 2


def test_a_server_that_is_loading_is_not_back(server):
    with client_of(server.url(), retry_for=30) as (client, _), ThreadPoolExecutor() as thread:
        client.mset({f"key{n}": os.urandom(100) for n in range(300)})
        client.save()
        server.stop()
        slowly = ["--key-load-delay", "1000", "--loading-process-events-interval-bytes", "1024"]
        command, server._command = server._command(), lambda: [*command, *slowly]
        waiting = thread.submit(client.exists, "key1")
        server.start()
        assert waiting.result() == 1
