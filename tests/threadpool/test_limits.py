"""`submit_within`, `max_tasks`, and a full queue seen from an event loop."""

import asyncio
import math
import queue
import threading
from concurrent import futures
from datetime import timedelta

import pytest

from shardpool import ThreadPool
from tests.support.threads import PATIENCE, Blocker, eventually


@pytest.fixture
def full():
    with ThreadPool(1, max_queue=1) as pool, Blocker(pool.submit) as pool.blocker:
        pool.submit(int)
        yield pool


@pytest.mark.parametrize("timeout", [0, 0.01, timedelta(milliseconds=1)])
def test_a_job_that_finds_no_room_in_time_is_refused_and_never_runs(full, timeout):
    ran = []
    with pytest.raises(queue.Full, match="max_queue=1"):
        full.submit_within(timeout, ran.append, 1)
    full.blocker.release()
    full.shutdown()
    assert (ran, full.metrics().rejected) == ([], 1)


@pytest.mark.parametrize("timeout", [PATIENCE, None, math.inf])
def test_a_job_that_finds_room_in_time_runs(full, timeout):
    with futures.ThreadPoolExecutor(1) as outsider:
        call = outsider.submit(full.submit_within, timeout, dict, timeout=1, fn=2)
        eventually(lambda: full._scheduler().backlog._blocked)
        full.blocker.release()
        assert call.result().result() == {"timeout": 1, "fn": 2}


def test_a_forgotten_timeout_is_named(full):
    with pytest.raises(TypeError, match="timeout"):
        full.submit_within(abs, abs)


def test_a_running_loop_is_never_blocked(full):
    async def main():
        with pytest.raises(queue.Full):
            full.submit_within(2 * PATIENCE, int)
        return full.submit(int), full.submit_to(1, int), *full.broadcast(int), full.map(int, "12")

    *calls, results = asyncio.run(main())
    assert not full.blocker.future.done()
    full.blocker.release()
    assert [*(call.result() for call in calls), *results] == [0, 0, 0, 1, 2]


@pytest.mark.parametrize("places", [1, 3])
def test_max_tasks_holds_over_all_loops_and_every_way_in(places):
    async def job(n):
        inside.append(n)
        counts.append(len(inside))
        await asyncio.sleep(0)
        inside.remove(n)
        return 1 // (n % 10)

    inside, counts = [], []
    with ThreadPool(4, max_tasks=places) as pool:
        for n in range(100):
            pool.submit(job, n)
            pool.submit_to(n, job, n)
            pool.submit(lambda n=n: job(n))
    assert len(counts) == 300
    assert max(counts) <= places
    assert (pool.metrics().completed, pool.metrics().failed) == (270, 30)


def test_every_place_is_used_and_a_cancellation_frees_one():
    with ThreadPool(2, max_tasks=3) as pool:
        running = [pool.submit(asyncio.sleep, 60) for _ in range(3)]
        eventually(lambda: pool.metrics().running == 3)
        skipped, last = pool.submit(asyncio.sleep, 60), pool.submit(asyncio.sleep, 0, "ran")
        assert pool.submit(int).result() == 0
        assert pool.metrics().queued == 2
        skipped.cancel()
        running[0].cancel()
        assert last.result(PATIENCE) == "ran"
        for future in running:
            future.cancel()


def test_coroutines_that_wait_for_a_place_fill_the_queue_and_a_shutdown_cancels_them():
    with ThreadPool(2, max_tasks=1, max_queue=1) as pool, futures.ThreadPoolExecutor(1) as outsider:
        running = pool.submit(asyncio.sleep, 60)
        queued = pool.submit(asyncio.sleep, 60)
        with pytest.raises(queue.Full):
            pool.submit_within(0, asyncio.sleep, 0)
        blocked = outsider.submit(pool.submit, asyncio.sleep, 0)
        eventually(lambda: pool._scheduler().backlog._blocked)
        pool.shutdown(wait=False, cancel_futures=True)
        assert (queued.cancelled(), running.cancelled()) == (True, False)
        assert isinstance(blocked.exception(), RuntimeError)
        running.cancel()


def test_keyed_coroutines_keep_their_order_under_max_tasks():
    async def note(key, n):
        seen[key].append((threading.current_thread(), n))

    seen = {0: [], 1: []}
    with ThreadPool(2, max_tasks=1) as pool:
        for n in range(200):
            pool.submit_to(n % 2, note, n % 2, n // 2)
    for calls in seen.values():
        assert calls == [(calls[0][0], n) for n in range(100)]


@pytest.mark.parametrize(("limit", "kind"), [(0, ValueError), ("8", TypeError)])
def test_a_bad_max_tasks_is_refused(limit, kind):
    with pytest.raises(kind, match="max_tasks"):
        ThreadPool(max_tasks=limit)
