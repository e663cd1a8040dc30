"""Load on a backend that comes and goes, is full, or leaves dials hanging."""

import threading
import time
from contextlib import suppress

from shardpool import PoolTimeout

from ..harness.backend import CHECKS, Fault
from ..harness.jitter import jittery
from ..harness.modes import Sync
from ..harness.pool import CLEAN, Harness
from ..harness.run import Violation
from .shapes import any_shape, tight_cap

CHURNING = (*CLEAN * 8, "discard")


def _nobody_fails(run, harness):
    async def caller(random):
        for _ in run.laps():
            try:
                lease = await harness.borrow()
            except Fault as error:
                raise Violation(f"a caller who could have waited got {error!r}") from None
            await harness.mode.sleep(random.uniform(0, 0.001))
            await harness.end(lease, "discard" if random.random() < 0.05 else "release")

    return caller


@jittery
def flapping(run, mode):
    """Outages, each shorter than `retry_for`, that kill the idle connections and fail nobody."""

    def flap():
        for _ in run.laps():
            time.sleep(pace.uniform(0, 0.1))
            harness.backend.down = True
            time.sleep(pace.choice((0.001, 0.02, 0.3)))
            harness.backend.down = False

    pace = run.new_random()
    if mode is Sync and run.random.random() < 0.25:
        shape = {"hooks": CHECKS, "bound": True}
    else:
        cap = run.random.choice((None, tight_cap(run)))
        shape = {"max_total": cap, **any_shape(run, mode, checks=True)}
    with Harness(run, mode, max_size=2, retry_for=run.stall, delay=1e-4, **shape) as harness:
        mode.run_alone(harness.visit(pace))
        harness.crowd(_nobody_fails(run, harness), meanwhile=flap)
        run.count("outages", harness.pool.metrics().outages)


@jittery
def full(run, mode):
    """The backend admits fewer connections than callers want, and its limit keeps changing."""

    def vary():
        for _ in run.laps():
            time.sleep(pace.uniform(0, 0.3))
            harness.backend.admits = pace.randint(1, 3)

    pace = run.new_random()
    cap = run.random.choice((None, run.threads))
    with Harness(
        run, mode, max_size=2, max_total=cap, delay=1e-4, **any_shape(run, mode)
    ) as harness:
        harness.backend.admits = 1
        harness.crowd(_nobody_fails(run, harness), meanwhile=vary)
        run.count("refusals", harness.pool.metrics().refused_as_full)


@jittery
def hanging(run, mode):
    """Dials hang for a while, under callers who give up, and then succeed or fail all at once."""

    async def caller(random):
        for _ in run.laps():
            with suppress(PoolTimeout):
                timeout = random.choice((0.001, 0.05, 0.5, 2))
                await harness.visit(random, CHURNING, hold=0.001, timeout=timeout)

    def hang():
        for _ in run.laps():
            time.sleep(pace.uniform(0, 0.05))
            hangs = harness.backend.hangs = threading.Event()
            time.sleep(pace.choice((0.05, 0.4, 1.3)))
            harness.backend.hangs, harness.backend.down = None, pace.random() < 0.5
            hangs.set()
            time.sleep(0.02)
            harness.backend.down = False

    pace = run.new_random()
    limits = {"max_size": 3, "max_total": run.random.choice((None, tight_cap(run) + 1))}
    with Harness(run, mode, retry_for=0.2, **limits, **any_shape(run, mode)) as harness:
        harness.crowd(caller, meanwhile=hang)
        run.count("outages", harness.pool.metrics().outages)
