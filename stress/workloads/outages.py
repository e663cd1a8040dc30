"""Load on a backend that comes and goes, is full, or leaves dials hanging."""

import threading
import time
from contextlib import suppress

from shardpool import PoolTimeout

from ..backend import CHECKS, Fault
from ..jitter import jittery
from ..rig import CLEAN, Rig
from ..sides import Sync
from ..trial import Violation
from .shapes import any_shape, tight_cap

CHURNING = (*CLEAN * 8, "discard")


def _nobody_fails(trial, rig):
    async def caller(random):
        for _ in trial.laps():
            try:
                lease = await rig.borrow()
            except Fault as error:
                raise Violation(f"a caller who could have waited got {error!r}") from None
            await rig.side.sleep(random.uniform(0, 0.001))
            await rig.end(lease, "discard" if random.random() < 0.05 else "release")

    return caller


@jittery
def flapping(trial, side):
    """Outages, each shorter than `retry_for`, that kill the idle connections and fail nobody."""

    def flap():
        for _ in trial.laps():
            time.sleep(pace.uniform(0, 0.1))
            rig.backend.down = True
            time.sleep(pace.choice((0.001, 0.02, 0.3)))
            rig.backend.down = False

    pace = trial.new_random()
    if side is Sync and trial.random.random() < 0.25:
        shape = {"hooks": CHECKS, "bound": True}
    else:
        cap = trial.random.choice((None, tight_cap(trial)))
        shape = {"max_total": cap, **any_shape(trial, side, checks=True)}
    with Rig(trial, side, max_size=2, retry_for=trial.stall, delay=1e-4, **shape) as rig:
        side.run_alone(rig.visit(pace))
        rig.crowd(_nobody_fails(trial, rig), meanwhile=flap)
        trial.count("outages", rig.pool.metrics().outages)


@jittery
def full(trial, side):
    """The backend admits fewer connections than callers want, and its limit keeps changing."""

    def vary():
        for _ in trial.laps():
            time.sleep(pace.uniform(0, 0.3))
            rig.backend.admits = pace.randint(1, 3)

    pace = trial.new_random()
    cap = trial.random.choice((None, trial.threads))
    with Rig(trial, side, max_size=2, max_total=cap, delay=1e-4, **any_shape(trial, side)) as rig:
        rig.backend.admits = 1
        rig.crowd(_nobody_fails(trial, rig), meanwhile=vary)
        trial.count("refusals", rig.pool.metrics().refused_as_full)


@jittery
def hanging(trial, side):
    """Dials hang for a while, under callers who give up, and then succeed or fail all at once."""

    async def caller(random):
        for _ in trial.laps():
            with suppress(PoolTimeout):
                timeout = random.choice((0.001, 0.05, 0.5, 2))
                await rig.visit(random, CHURNING, hold=0.001, timeout=timeout)

    def hang():
        for _ in trial.laps():
            time.sleep(pace.uniform(0, 0.05))
            hangs = rig.backend.hangs = threading.Event()
            time.sleep(pace.choice((0.05, 0.4, 1.3)))
            rig.backend.hangs, rig.backend.down = None, pace.random() < 0.5
            hangs.set()
            time.sleep(0.02)
            rig.backend.down = False

    pace = trial.new_random()
    limits = {"max_size": 3, "max_total": trial.random.choice((None, tight_cap(trial) + 1))}
    with Rig(trial, side, retry_for=0.2, **limits, **any_shape(trial, side)) as rig:
        rig.crowd(caller, meanwhile=hang)
        trial.count("outages", rig.pool.metrics().outages)
