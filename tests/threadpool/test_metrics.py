"""`metrics()` and `diagnose()`."""

import asyncio
import threading
import time
from concurrent import futures
from dataclasses import replace

import pytest

from shardpool import ThreadPool, ThreadPoolMetrics
from tests.support.threads import PATIENCE, Blocker, eventually, run_script


def test_reading_them_starts_nothing():
    assert ThreadPool(3).metrics() == ThreadPoolMetrics(max_workers=3)


def test_the_gauges_follow_functions_coroutines_and_items():
    with ThreadPool(1) as pool:
        with Blocker(pool.submit):
            sleeper = pool.submit(asyncio.sleep, 60)
            pool.submit_to(0, int)
            pool.map(abs, range(5))
            busy = ThreadPoolMetrics(queued=6, running=2, workers=1, max_workers=1, submitted=8)
            ageless = {"longest_running_seconds": 0, "longest_queued_seconds": 0}
            eventually(lambda: replace(pool.metrics(), **ageless) == busy)
            sleeper.cancel()
        eventually(lambda: pool.metrics().idle_workers == 1)
    assert pool.metrics() == ThreadPoolMetrics(max_workers=1, submitted=8, completed=7, cancelled=1)


def test_each_way_to_end_is_counted_once():
    async def divide(n):
        return 1 / n

    with ThreadPool(1) as pool:
        with Blocker(pool.submit):
            cancelled = pool.submit(int)
            assert [cancelled.cancel(), cancelled.cancel()] == [True, True]
        for fn in (lambda n: 1 / n), divide, (lambda n: divide(n)):
            futures.wait([pool.submit(fn, 0), pool.submit(fn, 1)])
            pool.map(fn, [0, 1])
    with pytest.raises(RuntimeError):
        pool.submit(int)
    assert pool.metrics() == ThreadPoolMetrics(
        max_workers=1, submitted=14, completed=7, failed=6, cancelled=1, rejected=1
    )


def test_a_forked_child_counts_from_zero():
    printed = run_script("""
        import os
        from shardpool import ThreadPool

        pool = ThreadPool(1)
        pool.submit(int).result()
        if os.fork() == 0:
            os._exit(pool.metrics().submitted + pool.metrics().workers)
        print(os.wait()[1], pool.metrics().completed)
    """)
    assert printed == "0 1"


def test_a_subclass_may_keep_a_name_and_a_closed_flag_of_its_own():
    class Named(ThreadPool):
        def __init__(self):
            self.name, self.closed = "mine", "no"
            super().__init__(1)

    with Named() as pool:
        assert pool.submit(abs, -1).result(PATIENCE) == 1
    assert (pool.name, pool.closed) == ("mine", "no")


def stuck_in_a_function(release, _password):
    release.wait(PATIENCE)


async def stuck_in_a_coroutine(release, _password):
    await asyncio.to_thread(release.wait, PATIENCE)


@pytest.mark.parametrize("by", ["submit", "submit_to", "map", "coroutine"])
def test_a_stall_shows_in_the_ages_and_diagnose_names_the_job(by, monkeypatch):
    def start():
        if by == "map":
            pool.map(fn, [release], ["hunter2"])
        elif by == "submit_to":
            pool.submit_to("key", fn, release, "hunter2")
        else:
            pool.submit(fn, release, "hunter2")

    fn = stuck_in_a_coroutine if by == "coroutine" else stuck_in_a_function
    release, began = threading.Event(), time.monotonic()
    monkeypatch.setattr("shardpool._threadpool.metrics._STALL", 0.02)
    with ThreadPool(1, max_tasks=1) as pool:
        start()
        eventually(lambda: pool.metrics().longest_running_seconds > 0.03)
        assert (pool.metrics().longest_queued_seconds, pool.diagnose()) == (0, [])
        start()
        eventually(lambda: pool.metrics().longest_queued_seconds > 0.03)
        metrics, [finding] = pool.metrics(), pool.diagnose()
        release.set()
    elapsed = time.monotonic() - began + 0.02  # the pool's clock is coarse
    assert metrics.longest_queued_seconds < metrics.longest_running_seconds < elapsed
    assert finding.cause.startswith(f"{fn.__name__} has run for")
    assert "test_metrics.py" in finding.cause
    assert "hunter2" not in str(finding)
    assert (pool.metrics().longest_running_seconds, pool.diagnose()) == (0, [])
