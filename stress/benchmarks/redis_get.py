"""The redis-py row: one client, shared by the threads, on each kind of pool."""

from itertools import repeat

import redis

from shardpool.integrations.redis import ConnectionPool
from tests.support.servers import Redis

from .measure import Side, holding, on_two

client = None  # each side has its own: see `holding`


def gets(count):
    for _ in repeat(None, count):
        if client.get("answer") != b"42":
            raise RuntimeError("wrong answer")


def get(sheet):
    kinds = {"shardpool": ConnectionPool, "redis-py's ConnectionPool": redis.ConnectionPool}
    with Redis() as server:
        clients = {k: redis.Redis.from_pool(v.from_url(server.url())) for k, v in kinds.items()}
        clients["shardpool"].set("answer", 42)
        for threads in sheet.plan.threads:
            us, peer = (Side(k, holding(gets, client=v), threads) for k, v in clients.items())
            sheet.race([us, peer], seconds=0.2)
            what = f"rate on {threads} threads, over its ConnectionPool's"
            sheet.ratio(what, peer, us, at_least=on_two(threads, 1.03))
        for each in clients.values():
            each.close()
