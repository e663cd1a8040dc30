"""The `AsyncPool` row. Each driver's own pool meets ours with that driver's manager.

No side sends anything to the server. Ours checks for a dead peer, and the others do not.
"""

import asyncio
from itertools import repeat
from time import perf_counter_ns as clock

import asyncpg
from psycopg_pool import AsyncConnectionPool

from shardpool import AsyncManager, AsyncPool
from shardpool.managers.asyncpg import Asyncpg
from shardpool.managers.psycopg import AsyncPsycopg

from .measure import Side, holding, together

pool = None  # each side has its own: see `holding`


class Bare(AsyncManager):
    async def connect(self):
        return object()


async def acquire(count):
    for _ in repeat(None, count):
        async with pool.acquire():
            pass


async def get_and_put(count):
    for _ in repeat(None, count):
        await pool.putconn(await pool.getconn())


async def no_reset(conn):
    """Spares asyncpg its reset query. It still rolls back an open transaction, as ours does."""


def side(name, loop, work, pool):
    work = holding(work, pool=pool)

    async def sample(count):
        times = []
        for _ in range(count):
            start = clock()
            await work(1)
            times.append(clock() - start)
        return times

    run = loop.run_until_complete
    return Side(name, lambda count: run(work(count)), sample=lambda count: run(sample(count)))


async def open_peers(url):
    psycopg_pool = AsyncConnectionPool(url, min_size=1, open=False)
    await psycopg_pool.open(wait=True)
    # With no limit on idle time, asyncpg arms no timer at each return.
    options = {"reset": no_reset, "max_inactive_connection_lifetime": 0}
    return psycopg_pool, await asyncpg.create_pool(url, min_size=1, max_size=1, **options)


async def close(pools):
    for each in pools:
        await each.close()


def checkout(sheet):
    url, loop = sheet.plan.url, asyncio.new_event_loop()
    ours = AsyncPool(AsyncPsycopg(url)), AsyncPool(Asyncpg(url)), AsyncPool(Bare())
    peers = loop.run_until_complete(open_peers(url))
    pairs = [
        (
            side("shardpool, psycopg", loop, acquire, ours[0]),
            side("psycopg_pool", loop, get_and_put, peers[0]),
        ),
        (
            side("shardpool, asyncpg", loop, acquire, ours[1]),
            side("asyncpg", loop, acquire, peers[1]),
        ),
    ]
    bare = side("shardpool, only connect", loop, acquire, ours[2])
    sheet.race([*pairs[0], *pairs[1], bare], seconds=0.06)
    together(1, lambda: loop.run_until_complete(close(ours + peers)))
    loop.close()
    for (us, peer), target in zip(pairs, (4, 3), strict=True):
        sheet.ratio(f"rate, over {peer.name}'s", peer, us, at_least=target)
        sheet.ratio(f"rate with a manager with only connect, over {peer.name}'s", peer, bare)
