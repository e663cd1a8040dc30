"""Both Sentinel pools through a real failover, and the refusal of Cluster."""

import asyncio
from contextlib import ExitStack

import pytest
import redis
import redis.asyncio

from shardpool.integrations.redis import (
    AsyncSentinelConnectionPool,
    ConnectionPool,
    SentinelConnectionPool,
)
from tests.support.scripts import done
from tests.support.servers import HOST, Server, find, listening, wait_until

pytestmark = pytest.mark.servers


class Node(Server):
    def __init__(self, *settings, mode=()):
        self._settings, self._mode = settings, mode

    def _prepare(self):
        lines = f"bind {HOST}", f"port {self.port}", *self._settings
        (self.directory / "redis.conf").write_text("\n".join(lines) + "\n")

    def _command(self):
        return [find("redis-server", "redis-server"), self.directory / "redis.conf", *self._mode]

    def _ready(self):
        return listening(self.port)


def test_a_failover_fails_no_command_and_leaves_no_connection_to_the_old_master():
    async def port_of(client):
        return (await done(client.info("server")))["tcp_port"]

    async def main():
        options = {"max_connections": 3, "retry_for": 30, "timeout": 30}
        address = [(HOST, watcher.port)]
        sentinels = redis.Sentinel(address), redis.asyncio.Sentinel(address)
        kinds = list(
            zip(sentinels, [SentinelConnectionPool, AsyncSentinelConnectionPool], strict=True)
        )
        masters = [s.master_for("app", connection_pool_class=c, **options) for s, c in kinds]
        replicas = [s.slave_for("app", connection_pool_class=c, **options) for s, c in kinds]
        for client, reader in zip(masters, replicas, strict=True):
            await done(client.select(5))
            await done(client.incr("n"))
            assert (await port_of(client), await port_of(reader)) == (first.port, second.port)
            assert client.connection_pool.shardpool.metrics().created == 1
        assert masters[0].wait(1, 20_000) == 1

        first.stop()  # Each caller now waits, while Sentinel notices and promotes the replica.
        counts = await asyncio.gather(asyncio.to_thread(masters[0].incr, "n"), masters[1].incr("n"))
        assert sorted(counts) == [3, 4]

        for client in masters:  # A pool that has seen a new master lends nothing of the old one's.
            assert await port_of(client) == second.port
            pool = client.connection_pool
            getattr(pool, "proxy", pool).master_address = HOST, first.port
            assert await port_of(client) == second.port
            assert pool.shardpool.metrics().created == 3
        for client in *masters, *replicas, *sentinels[0].sentinels, *sentinels[1].sentinels:
            await done(client.connection_pool.disconnect())

    def is_ready():
        return [each["master-link-status"] for each in admin.sentinel_slaves("app")] == ["ok"]

    with ExitStack() as stack:
        first = stack.enter_context(Node('save ""', "repl-diskless-sync-delay 0"))
        second = stack.enter_context(Node('save ""', f"replicaof {HOST} {first.port}"))
        with redis.Redis(HOST, second.port) as replica:
            wait_until(lambda: replica.info()["master_link_status"] == "up", "replication")
        watch = f"monitor app {HOST} {first.port} 1", "down-after-milliseconds app 1000"
        settings = [f"sentinel {line}" for line in (*watch, "failover-timeout app 3000")]
        watcher = stack.enter_context(Node(*settings, mode=["--sentinel"]))
        admin = stack.enter_context(redis.Redis(HOST, watcher.port))
        wait_until(is_ready, "Sentinel to find the replica")
        asyncio.run(main())


def test_cluster_is_refused_by_name(redis_server):
    with pytest.raises(Exception, match="does not support Redis Cluster"):
        redis.RedisCluster.from_url(redis_server.url(), connection_pool_class=ConnectionPool)
    with pytest.raises(ValueError, match="does not support Redis Cluster"):
        ConnectionPool.from_url(redis_server.url().replace("redis", "redis+cluster", 1))
