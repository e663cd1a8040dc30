"""Load that races with faults, `invalidate()` and `close()`."""

import threading
import time
from contextlib import suppress

from shardpool import PoolClosed, PoolTimeout, TooManyWaiters

from ..harness import checks
from ..harness.backend import CHECKS, Fault
from ..harness.jitter import jittery
from ..harness.modes import Sync, result
from ..harness.pool import ROUGH, Harness
from ..harness.run import require
from .shapes import any_shape, tight_cap


@jittery
def faults(run, mode):
    """Every hook fails now and then, leases end in every way, and connections expire quickly."""

    async def caller(random):
        for _ in run.laps():
            await harness.visit(random, (*ROUGH, "leak"), hold=0.001)
            if random.random() < 0.05:
                with suppress(Fault):
                    await result(harness.pool.warm())

    if mode is Sync and run.random.random() < 0.3:
        shape = {"hooks": CHECKS, "bound": True}
    else:
        shape = {"max_total": tight_cap(run), **any_shape(run, mode, checks=True)}
    expiry = {"max_lifetime": 0.2, "idle_timeout": 0.1, "max_uses": 7, "reap_interval": 0.01}
    with Harness(run, mode, max_size=2, min_idle=1, flakiness=0.05, **expiry, **shape) as harness:
        harness.crowd(caller)
        run.count("poisoned", harness.pool.metrics().poisoned)


@jittery
def invalidate(run, mode):
    """Constant `invalidate()` over slow dials and closes, with callers who give up."""

    async def caller(random):
        for _ in run.laps():
            timeout = random.choice((0, 0.001, 0.01, 0.1))
            try:
                await harness.visit(random, hold=0.001, timeout=timeout)
            except (PoolTimeout, TooManyWaiters):
                await mode.sleep(0.001)

    def invalidator():
        for _ in run.laps():
            time.sleep(pace.uniform(0, 0.02))
            harness.invalidate()

    pace = run.new_random()
    limits = {
        "max_size": 3,
        "max_total": tight_cap(run) + 1,
        "max_connecting": run.random.randint(1, 2),
        "max_waiters": run.threads + 2,
        "min_idle": run.random.randint(0, 1),
    }
    with Harness(
        run, mode, delay=3e-4, reap_interval=0.01, **limits, **any_shape(run, mode)
    ) as harness:
        harness.crowd(caller, 2 * run.threads, meanwhile=invalidator)


@jittery
def close(run, mode):
    """Pool after pool is closed over waiters, leases, dials and threads that are just starting."""
    deadline = time.monotonic() + run.duration
    _close_one(run, mode)
    while time.monotonic() < deadline and not run.failures:
        _close_one(run, mode)


def _close_one(run, mode):
    closed = threading.Event()

    async def caller(random):
        with suppress(PoolClosed):
            while not run.failures:
                late = closed.is_set()
                await harness.visit(random, hold=0.001)
                require(not late, "an acquire succeeded after close()")

    def closer():
        time.sleep(run.random.uniform(0, 0.02))
        starting = run.spawn(mode.run_alone, caller(run.new_random()))
        rival = run.spawn(checks.closes, harness)
        checks.closes(harness)
        closed.set()
        starting.join()
        rival.join()

    options = {"max_size": 2, "min_idle": 1, "reap_interval": 0.005, "delay": 2e-4}
    cap = run.random.choice((None, tight_cap(run)))
    with Harness(run, mode, max_total=cap, **options, **any_shape(run, mode)) as harness:
        harness.crowd(caller, meanwhile=closer)
    run.count("pools")
