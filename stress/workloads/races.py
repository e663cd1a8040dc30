"""Load that races with faults, `invalidate()` and `close()`."""

import threading
import time
from contextlib import suppress

from shardpool import PoolClosed, PoolTimeout, TooManyWaiters

from .. import judges
from ..backend import CHECKS, Fault
from ..jitter import jittery
from ..rig import ROUGH, Rig
from ..sides import Sync, result
from ..trial import require
from .shapes import any_shape, tight_cap


@jittery
def faults(trial, side):
    """Every hook fails now and then, leases end in every way, and connections expire quickly."""

    async def caller(random):
        for _ in trial.laps():
            await rig.visit(random, (*ROUGH, "leak"), hold=0.001)
            if random.random() < 0.05:
                with suppress(Fault):
                    await result(rig.pool.warm())

    if side is Sync and trial.random.random() < 0.3:
        shape = {"hooks": CHECKS, "bound": True}
    else:
        shape = {"max_total": tight_cap(trial), **any_shape(trial, side, checks=True)}
    expiry = {"max_lifetime": 0.2, "idle_timeout": 0.1, "max_uses": 7, "reap_interval": 0.01}
    with Rig(trial, side, max_size=2, min_idle=1, flakiness=0.05, **expiry, **shape) as rig:
        rig.crowd(caller)
        trial.count("poisoned", rig.pool.metrics().poisoned)


@jittery
def invalidate(trial, side):
    """Constant `invalidate()` over slow dials and closes, with callers who give up."""

    async def caller(random):
        for _ in trial.laps():
            timeout = random.choice((0, 0.001, 0.01, 0.1))
            try:
                await rig.visit(random, hold=0.001, timeout=timeout)
            except (PoolTimeout, TooManyWaiters):
                await side.sleep(0.001)

    def invalidator():
        for _ in trial.laps():
            time.sleep(pace.uniform(0, 0.02))
            rig.invalidate()

    pace = trial.new_random()
    limits = {
        "max_size": 3,
        "max_total": tight_cap(trial) + 1,
        "max_connecting": trial.random.randint(1, 2),
        "max_waiters": trial.threads + 2,
        "min_idle": trial.random.randint(0, 1),
    }
    with Rig(
        trial, side, delay=3e-4, reap_interval=0.01, **limits, **any_shape(trial, side)
    ) as rig:
        rig.crowd(caller, 2 * trial.threads, meanwhile=invalidator)


@jittery
def close(trial, side):
    """Pool after pool is closed over waiters, leases, dials and threads that are just starting."""
    deadline = time.monotonic() + trial.duration
    _close_one(trial, side)
    while time.monotonic() < deadline and not trial.failures:
        _close_one(trial, side)


def _close_one(trial, side):
    closed = threading.Event()

    async def caller(random):
        with suppress(PoolClosed):
            while not trial.failures:
                late = closed.is_set()
                await rig.visit(random, hold=0.001)
                require(not late, "an acquire succeeded after close()")

    def closer():
        time.sleep(trial.random.uniform(0, 0.02))
        starting = trial.spawn(side.run_alone, caller(trial.new_random()))
        rival = trial.spawn(judges.closes, rig)
        judges.closes(rig)
        closed.set()
        starting.join()
        rival.join()

    options = {"max_size": 2, "min_idle": 1, "reap_interval": 0.005, "delay": 2e-4}
    cap = trial.random.choice((None, tight_cap(trial)))
    with Rig(trial, side, max_total=cap, **options, **any_shape(trial, side)) as rig:
        rig.crowd(caller, meanwhile=closer)
    trial.count("pools")
