"""Redis, and its two pools under the same client settings. A request sets a key."""

import time
from contextlib import ExitStack, contextmanager
from functools import partial

import redis
from redis.backoff import ExponentialWithJitterBackoff
from redis.retry import Retry

from shardpool.integrations.redis import ConnectionPool
from tests.support.proxy import Proxy
from tests.support.servers import HOST, Redis

from .events import SILENCE
from .load import CAP, CONNECT_TIMEOUT, TIMEOUT


class Stage(ExitStack):
    def __enter__(self):
        self.server, self.successor = (self.enter_context(Redis()) for _ in range(2))
        self.relay = self.enter_context(Proxy(self.server.port))
        self.url = self.server.url(port=self.relay.port)
        self.hold = 0
        return self

    @contextmanager
    def admitting(self, sessions):
        with redis.Redis.from_url(self.server.url()) as admin:
            self.hold = 0.08
            admin.config_set("maxclients", sessions + 1)
            admin.client_kill_filter(_type="normal")
            yield
            admin.config_set("maxclients", 1000)
            self.hold = 0

    def demote(self):
        with redis.Redis.from_url(self.server.url()) as admin:
            admin.config_set("masterauth", self.successor.password)
            admin.replicaof(HOST, self.successor.port)


@contextmanager
def _pool(kind, stage, **options):
    @contextmanager
    def borrow():
        with client.client() as one:
            yield one

    def serve(got_connection):
        with borrow() as one:
            got_connection()
            one.set("key", 1)
            time.sleep(stage.hold)

    pool = kind.from_url(
        stage.url,
        max_connections=CAP,
        timeout=TIMEOUT,
        socket_timeout=SILENCE,
        socket_connect_timeout=CONNECT_TIMEOUT,
        health_check_interval=1,
        retry=Retry(ExponentialWithJitterBackoff(base=0.1, cap=2), 6),
        retry_on_error=[redis.ReadOnlyError],
        **options,
    )
    client = redis.Redis(connection_pool=pool)
    try:
        yield borrow, serve
    finally:
        pool.disconnect()
        if kind is ConnectionPool:
            pool.shardpool.close()


POOLS = {
    "shardpool": partial(_pool, ConnectionPool),
    "redis-py": partial(_pool, redis.BlockingConnectionPool),
}
PATIENT = partial(_pool, ConnectionPool, retry_for=None)
