"""Workloads that look odd in one figure or another, but that no setting would improve."""

import asyncio
import threading

import pytest

from shardpool import AsyncPool, Pool, Reservoir
from shardpool._engine import advance_clock
from tests.support.backend import Backend
from tests.support.workloads import (
    crowd,
    manager,
    on,
    queue_once,
    threads,
    use,
    verdict,
)


def test_a_pool_that_was_never_used():
    with Pool(manager(), reservoir=Reservoir(4)) as pool:
        advance_clock(3600)
        assert verdict(pool) == []


def test_threads_under_steady_load():
    with Pool(manager(), max_total=8) as pool, threads(8) as workers:
        for job in [thread.submit(use, pool, 200) for thread in workers]:
            job.result()
        assert verdict(pool) == []


def test_each_threads_first_dial():
    with Pool(manager()) as pool, threads(30) as workers:
        for thread in workers:
            on(thread, use, pool, 4)
        assert pool.metrics().skewed >= 20
        assert verdict(pool) == []


def test_a_cold_start_paced_by_max_connecting():
    async def main():
        async with AsyncPool(manager(awaiting=True), max_size=200, max_connecting=1) as pool:
            await crowd(pool, 120)
            assert pool.metrics().waits_at_max_connecting > 100
            assert verdict(pool) == []

    asyncio.run(main())


@pytest.mark.parametrize(("acquires", "waits"), [(0, 10), (200, 10)], ids=["light", "rare"])
def test_a_few_waits(acquires, waits):
    with Pool(manager(), max_total=1) as pool, threads(1) as [other]:
        use(pool, acquires)
        for _ in range(waits):
            queue_once(pool, other)
        assert pool.metrics().waits == waits
        assert verdict(pool) == []


def test_traffic_so_light_that_every_acquire_dials():
    with Pool(manager()) as pool, threads(3) as workers:
        for thread in workers * 40:
            on(thread, use, pool, pause=250)
        assert pool.metrics().created == 120
        assert verdict(pool) == []


def test_hours_of_natural_expiry():
    with Pool(manager()) as pool:
        use(pool, 120, at_once=4, pause=300)
        assert pool.metrics().expired_by_age > 40
        assert verdict(pool) == []


def test_a_peak_whose_connections_then_idle_out():
    with Pool(manager(), idle_timeout=60) as pool:
        use(pool, 7, at_once=16)
        advance_clock(61)
        use(pool)
        assert pool.metrics().expired_by_idleness == 16
        assert verdict(pool) == []


@pytest.mark.parametrize("cause", ["max_uses", "invalidate", "discard", "take"])
def test_redials_that_were_asked_for(cause):
    def work():
        use(pool, 4)
        if cause == "invalidate":
            pool.invalidate()
        elif cause != "max_uses":
            getattr(pool.acquire(), cause)()

    with Pool(manager(), max_uses=5 if cause == "max_uses" else None) as pool:
        with threads(2) as [worker, sleeper]:
            on(sleeper, use, pool)
            for _ in range(30):
                on(worker, work)
            assert pool.metrics().created > 20
            assert verdict(pool) == []


def test_one_restart_of_the_backend():
    backend = Backend()
    with Pool(manager(backend)) as pool:
        use(pool, 10, at_once=10)
        backend.fail("recycle", 10)
        use(pool, 10, at_once=10)
        assert pool.metrics().recycle_failures == 10
        assert verdict(pool) == []


def test_a_rare_error_and_one_failed_dial():
    backend = Backend()
    with Pool(manager(backend)) as pool:
        for _ in range(6):
            use(pool, 200)
            with pytest.raises(KeyError), pool.acquire():
                raise KeyError
        backend.outage = ConnectionRefusedError
        with pytest.raises(ConnectionRefusedError):
            pool.acquire()
        assert verdict(pool) == []


def test_a_few_failed_dials_among_many():
    backend = Backend()
    with Pool(manager(backend), max_uses=1) as pool:
        use(pool, 50)
        backend.outage = ConnectionRefusedError
        for _ in range(3):
            with pytest.raises(ConnectionRefusedError):
                pool.acquire()
        assert verdict(pool) == []


def test_a_thread_for_each_request():
    with Pool(manager()) as pool:
        for _ in range(120):
            thread = threading.Thread(target=use, args=[pool])
            thread.start()
            thread.join()
        assert pool.metrics().acquires == 120
        assert verdict(pool) == []


def test_a_reservoir_that_carries_bursts_between_threads():
    with Pool(manager(), min_idle=1, reservoir=Reservoir(8)) as pool, threads(2) as workers:
        for thread in workers * 5:
            on(thread, use, pool, 30, at_once=4, pause=1)
        assert verdict(pool) == []


def test_a_reservoir_in_its_first_seconds():
    with Pool(manager(), min_idle=1, reservoir=Reservoir(8)) as pool:
        use(pool, 1000)
        assert verdict(pool) == []


def test_connections_that_cannot_move_are_not_told_to():
    with Pool(manager(thread_bound=True)) as pool, threads(1) as [other]:
        use(pool, 100)
        before = pool.metrics()
        on(other, use, pool, 13, at_once=8)
        assert verdict(pool, before) == []
