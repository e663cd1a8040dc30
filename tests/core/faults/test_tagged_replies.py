"""Cancellation at random moments, on four loops, judged by a real server's books."""

import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import pytest

from shardpool import AsyncPool, Reservoir
from shardpool.managers.streams import TCP
from tests.support.tag_server import TagServer
from tests.support.threads import eventually

SEED = 20
LOOPS, TASKS, REQUESTS = 4, 5, 500  # 10,000 in all
CAP = 8


async def request(pool, tag, delay, sent):
    async with pool.acquire() as (reader, writer):
        writer.write(f"{tag} {delay}\n".encode())
        sent.append(tag)
        return (await reader.readline()).decode().strip()


async def caller(pool, name):
    """Race each request against a cancel that comes after some turns of the loop, or some time."""
    rng = random.Random(f"{SEED}/{name}")
    outcomes = Counter()
    for n in range(REQUESTS):
        tag, sent = f"{name}/{n}", []
        task = asyncio.create_task(request(pool, tag, rng.choice(["", "", 0.001]), sent))
        turns, patience, twice = rng.randrange(6), rng.choice([0, 0.002, 0.01, 10]), rng.random()
        if patience:
            await asyncio.wait([task], timeout=rng.uniform(patience / 2, patience))
        for _ in range(turns):
            await asyncio.sleep(0)
        cancelled = task.cancel()
        if twice < 0.25:
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait([task])
        if cancelled:
            assert task.cancelled(), "a cancellation was swallowed"
            outcomes["cancelled after sending" if sent else "cancelled before sending"] += 1
        else:
            assert task.result() == tag
            outcomes["answered"] += 1
    return outcomes


async def callers(pool, loop):
    names = [f"{loop}/{task}" for task in range(TASKS)]
    return sum(await asyncio.gather(*(caller(pool, name) for name in names)), Counter())


async def use_every_place_then_close(pool):
    async with AsyncExitStack() as stack:
        for _ in range(CAP):
            reader, writer = await stack.enter_async_context(pool.acquire(timeout=10))
            writer.write(b"last\n")
            assert await reader.readline() == b"last\n"
    assert await pool.close(wait=10)


@pytest.mark.long
def test_cancelled_requests_give_nobody_anothers_reply_and_lose_no_place():
    with TagServer() as server, ThreadPoolExecutor(LOOPS) as threads:
        pool = AsyncPool(TCP("127.0.0.1", server.port), max_total=CAP, reservoir=Reservoir(4))
        runs = threads.map(lambda loop: asyncio.run(callers(pool, loop)), range(LOOPS))
        outcomes = sum(runs, Counter())

        assert outcomes.total() == 10_000
        assert len(outcomes) == 3, outcomes
        assert server.overlaps == 0
        rest = pool.metrics()
        assert rest.created == rest.closed + rest.live + rest.parked
        assert (rest.waiting, rest.taken, rest.timeouts) == (0, 0, 0)
        assert rest.poisoned >= outcomes["cancelled after sending"] / 2
        eventually(lambda: server.open == rest.live + rest.parked)

        asyncio.run(use_every_place_then_close(pool))
        eventually(lambda: server.open == 0)
        end = pool.metrics()
        assert server.peak == CAP
        # A dial that is cut off as its loop ends may have reached the server.
        assert end.closed == end.created <= server.accepted <= end.created + LOOPS * CAP
