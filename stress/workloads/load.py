"""Load with a healthy backend."""

import time
from contextlib import suppress

from shardpool import Reservoir

from ..backend import MOVES, Fault
from ..jitter import jittery
from ..rig import CLEAN, ROUGH, Rig
from ..sides import Async, Sync
from ..trial import require
from .shapes import any_shape, tight_cap

BATCH = 500


def steady(trial, side):
    """The hit path, as fast as it goes. Each caller needs one connection, and gets only one."""

    async def blocking(random):
        acquire, touch = rig.pool.acquire, rig.books.touch
        for _ in trial.laps():
            for _ in range(BATCH):
                with acquire() as conn:
                    touch(conn)

    async def awaiting(random):
        acquire, touch = rig.pool.acquire, rig.books.touch
        for _ in trial.laps():
            for _ in range(BATCH):
                async with acquire() as conn:
                    touch(conn)
            await side.sleep(0)

    with Rig(trial, side, max_size=2, reap_interval=0.05) as rig:
        rig.crowd(blocking if side is Sync else awaiting, loops=trial.threads)
        # One more each for the probe of the shard's capacity.
        dials = rig.books.dials
        require(dials <= 2 * trial.threads, f"{dials} dials for {trial.threads} steady callers")


@jittery
def skewed(trial, side):
    """Callers take turns at being busy, so the sleepers' idle connections must reach the others."""

    async def caller(random):
        eagerness = random.choice((1, 1, 50))
        for _ in trial.laps():
            for _ in range(random.randint(1, 4 * eagerness)):
                if trial.going():
                    await rig.visit(random)
            await side.sleep(random.uniform(0, 0.03))

    options = {"max_size": 3, "min_idle": 1, "max_total": tight_cap(trial)}
    if trial.random.random() < 0.5:
        options["reap_interval"] = 0.02  # refills compete for the places
    with Rig(trial, side, **options, **any_shape(trial, side)) as rig:
        rig.crowd(caller)
        trial.count("stolen", rig.pool.metrics().stolen)


def crowd(trial, side):
    """Twenty times the callers, on a handful of connections. All are served."""

    async def caller(random):
        for _ in trial.laps():
            await rig.visit(random, hold=0.001)

    with Rig(trial, side, max_size=3, max_total=5, **any_shape(trial, side)) as rig:
        rig.crowd(caller, 20 * trial.threads)
        trial.count("waits", rig.pool.metrics().waits)


@jittery
def churn(trial, side):
    """Short threads and loops, one after another. What they leave is used again or closed."""

    async def short_life(random):
        for _ in range(random.randint(1, 3)):
            await rig.visit(random)

    async def leave_a_lease(left):
        left.append(await rig.borrow())

    def parent(random):
        for _ in trial.laps():
            left = []
            life = leave_a_lease(left) if side is Sync and random.random() < 0.2 else None
            run = random.choice((side.run, side.run_alone))
            trial.spawn(run, life or short_life(random)).join()
            for lease in left:
                side.run(rig.give_back(lease))
            trial.count("threads")

    with Rig(trial, side, max_size=2, max_total=tight_cap(trial), **any_shape(trial, side)) as rig:
        for thread in [trial.spawn(parent, trial.new_random()) for _ in range(trial.threads)]:
            thread.join()
        if side is Sync:
            require(not rig.books.closed, f"{rig.books.closed} sound connections were closed")


@jittery
def wakeups(trial, side):
    """Callers race for one place, once each, and then wait for each other.

    Under steady load the next return makes up for a lost wake-up. Here none comes.
    """
    callers = trial.random.choice((2, 2, 3))
    going = [True]  # decided at the barrier, so that all stop together
    lap = trial.barrier(callers, lambda: (going.append(trial.going()), going.pop(0)))
    endings = trial.random.choice((CLEAN, (*ROUGH, "leak")))

    async def caller(random):
        while going[0]:
            _spin(random.uniform(0, 0.0002))
            if random.random() < 0.02:
                rig.invalidate()
            if random.random() < 0.5:
                await rig.visit(random, endings)
            else:
                with suppress(Fault):
                    lease = await rig.borrow()
                    _spin(random.uniform(0, 0.0002))
                    await rig.give_back(lease)
            await side.wait(lap.wait)

    options = {"max_size": 1, "max_total": 1, "max_uses": 50, "flakiness": 0.02}
    with Rig(trial, side, **options, **any_shape(trial, side)) as rig:
        rig.crowd(caller, callers)
        trial.count("waits", rig.pool.metrics().waits)


def _spin(seconds):
    """Pause more finely than a sleep can."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def reservoir(trial, side):
    """Every return and checkout goes through a small ring, which is full and empty by turns."""

    async def caller(random):
        for _ in trial.laps():
            for lease in [await rig.borrow() for _ in range(random.randint(1, 2))]:
                await rig.give_back(lease)
            if side is Async:
                await side.sleep(0)

    options = {
        "reservoir": Reservoir(trial.random.choice((1, 2, 3, 2 * trial.threads))),
        "max_size": 2,
        "max_total": trial.random.choice((None, 2 * trial.threads)),
        "max_uses": trial.random.choice((None, 500)),
        "reap_interval": 0.01,
    }
    with Rig(trial, side, MOVES if side is Async else (), **options) as rig:
        rig.crowd(caller, loops=trial.threads)
        trial.count("unparked", rig.pool.metrics().unparked)
