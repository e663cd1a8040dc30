"""Each fault, provoked on a real pool, gets its finding and no other."""

import asyncio
import dataclasses
import gc
import os
import subprocess
import sys
import sysconfig

import pytest

from shardpool import AsyncPool, Pool, PoolTimeout, Reservoir, TooManyWaiters, run
from shardpool._engine import advance_clock
from tests.support.backend import MOVES, Backend
from tests.support.workloads import (
    crowd,
    findings,
    manager,
    on,
    queue_once,
    threads,
    use,
    verdict,
)


def time_out(pool, timeout=0.01):
    with pytest.raises(PoolTimeout):
        pool.acquire(timeout=timeout)


@pytest.mark.parametrize(
    ("limit", "code"), [("max_size", "max-size-too-small"), ("max_total", "max-total-too-small")]
)
def test_waits_name_the_limit_that_was_met(limit, code):
    async def main():
        async with AsyncPool(
            manager(awaiting=True), **{"max_size": 50, "max_total": 50, limit: 2}
        ) as pool:
            await crowd(pool, 10, 10)
            assert verdict(pool) == [(code, limit)]
            assert f"queued at {limit}=2," in findings(pool)[0].evidence

    asyncio.run(main())


def test_threads_that_queue_at_the_cap():
    with Pool(manager(), max_total=1) as pool, threads(1) as [other]:
        use(pool, 60)
        for _ in range(20):
            queue_once(pool, other)
        assert verdict(pool) == [("max-total-too-small", "max_total")]


def test_an_overload_that_sheds_its_callers():
    with Pool(manager(), max_total=1, max_waiters=0) as pool, pool.acquire():
        for _ in range(20):
            with pytest.raises(TooManyWaiters):
                pool.acquire()
        assert verdict(pool) == [("shedding-load", "max_total")]
        assert "20 of 21 acquires" in findings(pool)[0].evidence


def test_replacements_that_queue_for_their_dials():
    async def main():
        async with AsyncPool(manager(awaiting=True), max_connecting=1, max_uses=1) as pool:
            await crowd(pool, 10, 10)
            return [(finding.code, finding.setting) for finding in pool.diagnose()]

    assert asyncio.run(main()) == [("max-connecting-too-small", "max_connecting")]


@pytest.mark.parametrize("timeout", [0, 0.2])
@pytest.mark.parametrize("limit", ["max_size", "max_total"])
def test_a_timeout_in_the_queue_is_oversubscription(limit, timeout):
    with Pool(manager(), **{limit: 1}) as pool:
        with pool.acquire():
            time_out(pool, timeout)
        assert verdict(pool) == [("oversubscribed", limit)]


def test_timeouts_in_and_behind_a_hung_dial_blame_the_backend():
    backend = Backend()
    backend.go_silent()
    with Pool(manager(backend), max_total=1) as pool, threads(1) as [other]:
        time_out(pool)
        assert verdict(pool) == [("slow-backend", "acquire_timeout")]
        before = pool.metrics()
        on(other, time_out, pool)
        assert pool.metrics().timeouts_at_limit == 1
        assert verdict(pool, before) == [("slow-backend", "acquire_timeout")]
        backend.heal()


def test_a_timeout_behind_max_connecting_blames_the_backend():
    backend = Backend()
    with Pool(manager(backend), max_connecting=1) as pool, pool.acquire(), threads(1) as [other]:
        backend.go_silent()
        time_out(pool)
        on(other, time_out, pool, 0.2)
        assert pool.metrics().timeouts_at_limit == 1
        assert verdict(pool) == [("slow-backend", "acquire_timeout")]
        backend.heal()


def test_waits_at_max_size_are_not_skew_as_a_reservoir_would_not_help():
    async def main():
        async with AsyncPool(manager(hooks=MOVES, awaiting=True), max_size=2) as pool:
            await asyncio.to_thread(run, crowd(pool, 1))
            await crowd(pool, 10, 10)
            assert pool.metrics().skewed > 50
            assert verdict(pool) == [("max-size-too-small", "max_size")]

    asyncio.run(main())


def test_work_cancelled_mid_operation():
    async def cancelled(pool):
        async with pool.acquire():
            asyncio.current_task().cancel()
            await asyncio.sleep(30)

    async def main():
        async with AsyncPool(manager(awaiting=True)) as pool:
            for _ in range(10):
                await asyncio.gather(cancelled(pool), return_exceptions=True)
                await crowd(pool, 1, 19)
            return pool.diagnose()

    [finding] = asyncio.run(main())
    assert finding.code == "poisoned-connections"
    assert finding.evidence.startswith("10 of 200 acquires (5%)")


def test_a_backend_that_drops_idle_connections_first():
    backend = Backend()
    with Pool(manager(backend)) as pool:
        for _ in range(10):
            use(pool, 10)
            advance_clock(301)
            backend.fail("recycle")
        assert verdict(pool) == [("dropped-by-backend", "idle_timeout")]


@pytest.mark.parametrize("limit", ["max_lifetime", "idle_timeout"])
def test_churn_names_the_limit_that_causes_it(limit):
    with Pool(manager(), **{limit: 2}) as pool:
        for _ in range(20):
            use(pool, 5)
            advance_clock(3)
        assert verdict(pool) == [("churn", limit)]


@pytest.mark.parametrize(("min_idle", "setting"), [(1, "reservoir"), (4, "min_idle")])
def test_a_reservoir_that_nothing_crosses(min_idle, setting):
    with Pool(manager(), min_idle=min_idle, reservoir=Reservoir(8)) as pool, threads(2) as both:
        for thread in both:
            on(thread, use, pool, 500, pause=0.1)
        assert verdict(pool) == [("reservoir-unused", setting)]


def test_threads_that_share_by_stealing_are_not_told_that_they_share_nothing():
    reservoir = Reservoir(8, lazy=True)
    with Pool(manager(), min_idle=1, reservoir=reservoir) as pool, threads(2) as both:
        for thread in both * 5:
            on(thread, use, pool, 100, pause=0.1)
        assert verdict(pool) == []


@pytest.mark.parametrize("shared_limit", [{}, {"max_total": 8}, {"max_size": None}])
def test_a_reservoir_that_everything_crosses(shared_limit):
    with Pool(manager(), reservoir=Reservoir(8), **shared_limit) as pool:
        use(pool, 100)
        advice = [] if shared_limit else [("reservoir-on-every-return", "min_idle")]
        assert verdict(pool) == advice


def wander(pool, workers):
    """Bursts that land on each thread in turn, and come back after its connections expired."""
    for thread in workers * 4:
        on(thread, use, pool, 2, at_once=8, pause=15)


def test_skew_is_found_and_the_advice_cures_it():
    with threads(3) as workers:
        with Pool(manager(), idle_timeout=60) as pool:
            wander(pool, workers)
            assert ("skew", "reservoir") in verdict(pool)
        with Pool(manager(), idle_timeout=60, min_idle=1, reservoir=Reservoir(8)) as pool:
            wander(pool, workers)
            assert verdict(pool) == []


@pytest.mark.parametrize(("min_idle", "setting"), [(0, "reservoir"), (8, "min_idle")])
def test_a_warm_pool_that_dials_beside_idle_connections(min_idle, setting):
    reservoir = Reservoir(8) if min_idle else None
    with Pool(manager(), min_idle=min_idle, reservoir=reservoir) as pool, threads(2) as workers:
        use(pool, 15, at_once=8)
        before = pool.metrics()
        for thread in workers:
            on(thread, use, pool, 8, at_once=8)
        assert verdict(pool, before) == [("skew", setting)]


def refused(pool, times):
    for _ in range(times):
        with pytest.raises(ConnectionRefusedError):
            pool.acquire()


def test_an_outage():
    backend = Backend()
    backend.outage = ConnectionRefusedError
    with Pool(manager(backend)) as pool:
        refused(pool, 3)
        assert verdict(pool) == [("backend-unreachable", None)]


def test_over_dialling():
    backend = Backend()
    with Pool(manager(backend)) as pool, pool.acquire(), pool.acquire():
        backend.outage = ConnectionRefusedError
        refused(pool, 3)
        assert verdict(pool) == [("dials-refused", "max_total")]


def test_a_missing_release():
    with Pool(manager()) as pool:
        pool.acquire()
        gc.collect()
        assert verdict(pool) == [("leaked-leases", "leak_timeout")]


TURN_THE_GIL_ON = """
import _testmultiphase, importlib.util as util, shardpool

class Plain(shardpool.Manager):
    connect = object

pool = shardpool.Pool(Plain())
print([finding.code for finding in pool.diagnose()])
# One of CPython's own test modules, which does not declare itself free of the GIL.
spec = util.spec_from_file_location("_testmultiphase_null_slots", _testmultiphase.__file__)
util.module_from_spec(spec)
print([finding.code for finding in pool.diagnose()])
"""


def test_an_import_that_turns_the_gil_on_matters_only_on_a_free_threaded_build():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    command = [sys.executable, "-c", TURN_THE_GIL_ON]
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    after = "['gil-enabled']" if sysconfig.get_config_var("Py_GIL_DISABLED") else "[]"
    assert output.stdout.splitlines() == ["[]", after]


def test_since_leaves_out_what_came_before():
    with Pool(manager(), max_size=1) as pool:
        with pool.acquire():
            time_out(pool)
        before = pool.metrics()
        use(pool, 200)
        assert verdict(pool) == [("oversubscribed", "max_size")]
        assert verdict(pool, before) == []


def test_since_must_be_an_earlier_reading():
    with Pool(manager()) as busy, Pool(manager()) as fresh:
        use(busy)
        with pytest.raises(ValueError, match="earlier reading"):
            fresh.diagnose(busy.metrics())
        with pytest.raises(TypeError, match=r"since must be a reading from metrics\(\), not int"):
            busy.diagnose(60)


def test_a_finding_is_frozen_and_reads_as_three_lines():
    with Pool(manager(), max_size=1) as pool, pool.acquire():
        time_out(pool)
        [finding] = pool.diagnose()
    assert str(finding).splitlines() == [
        f"oversubscribed: {finding.cause}",
        "  evidence: 1 of 2 acquires (50%) timed out in the queue, with max_size=1",
        f"  fix: {finding.advice}",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        finding.code = "other"


def test_a_reset_that_always_fails_is_found():
    backend = Backend()
    backend.fail("reset", 100)
    with Pool(manager(backend, ["reset"])) as pool:
        use(pool, 100)
        assert verdict(pool) == [("failed-resets", None)]
