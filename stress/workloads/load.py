"""Load with a healthy backend."""

import time
from contextlib import suppress

from shardpool import Reservoir

from ..harness.backend import MOVES, Fault
from ..harness.jitter import jittery
from ..harness.modes import Async, Sync
from ..harness.pool import CLEAN, ROUGH, Harness
from ..harness.run import require
from .shapes import any_shape, tight_cap

BATCH = 500


def steady(run, mode):
    """The hit path, as fast as it goes. Each caller needs one connection, and gets only one."""

    async def blocking(random):
        acquire, touch = harness.pool.acquire, harness.monitor.touch
        for _ in run.laps():
            for _ in range(BATCH):
                with acquire() as conn:
                    touch(conn)

    async def awaiting(random):
        acquire, touch = harness.pool.acquire, harness.monitor.touch
        for _ in run.laps():
            for _ in range(BATCH):
                async with acquire() as conn:
                    touch(conn)
            await mode.sleep(0)

    with Harness(run, mode, max_size=2, reap_interval=0.05) as harness:
        harness.crowd(blocking if mode is Sync else awaiting, loops=run.threads)
        # One more each for the probe of the shard's capacity.
        dials = harness.monitor.dials
        require(dials <= 2 * run.threads, f"{dials} dials for {run.threads} steady callers")


@jittery
def skewed(run, mode):
    """Callers take turns at being busy, so the sleepers' idle connections must reach the others."""

    async def caller(random):
        eagerness = random.choice((1, 1, 50))
        for _ in run.laps():
            for _ in range(random.randint(1, 4 * eagerness)):
                if run.going():
                    await harness.visit(random)
            await mode.sleep(random.uniform(0, 0.03))

    options = {"max_size": 3, "min_idle": 1, "max_total": tight_cap(run)}
    if run.random.random() < 0.5:
        options["reap_interval"] = 0.02  # refills compete for the places
    with Harness(run, mode, **options, **any_shape(run, mode)) as harness:
        harness.crowd(caller)
        run.count("stolen", harness.pool.metrics().stolen)


def crowd(run, mode):
    """Twenty times the callers, on a handful of connections. All are served."""

    async def caller(random):
        for _ in run.laps():
            await harness.visit(random, hold=0.001)

    with Harness(run, mode, max_size=3, max_total=5, **any_shape(run, mode)) as harness:
        harness.crowd(caller, 20 * run.threads)
        run.count("waits", harness.pool.metrics().waits)


@jittery
def churn(run, mode):
    """Short threads and loops, one after another. What they leave is used again or closed."""

    async def short_life(random):
        for _ in range(random.randint(1, 3)):
            await harness.visit(random)

    async def leave_a_lease(left):
        left.append(await harness.borrow())

    def parent(random):
        for _ in run.laps():
            left = []
            life = leave_a_lease(left) if mode is Sync and random.random() < 0.2 else None
            start = random.choice((mode.run, mode.run_alone))
            run.spawn(start, life or short_life(random)).join()
            for lease in left:
                mode.run(harness.give_back(lease))
            run.count("threads")

    with Harness(
        run, mode, max_size=2, max_total=tight_cap(run), **any_shape(run, mode)
    ) as harness:
        for thread in [run.spawn(parent, run.new_random()) for _ in range(run.threads)]:
            thread.join()
        if mode is Sync:
            require(
                not harness.monitor.closed,
                f"{harness.monitor.closed} sound connections were closed",
            )


@jittery
def wakeups(run, mode):
    """Callers race for one place, once each, and then wait for each other.

    Under steady load the next return makes up for a lost wake-up. Here none comes.
    """
    callers = run.random.choice((2, 2, 3))
    going = [True]  # decided at the barrier, so that all stop together
    lap = run.barrier(callers, lambda: (going.append(run.going()), going.pop(0)))
    endings = run.random.choice((CLEAN, (*ROUGH, "leak")))

    async def caller(random):
        while going[0]:
            _spin(random.uniform(0, 0.0002))
            if random.random() < 0.02:
                harness.invalidate()
            if random.random() < 0.5:
                await harness.visit(random, endings)
            else:
                with suppress(Fault):
                    lease = await harness.borrow()
                    _spin(random.uniform(0, 0.0002))
                    await harness.give_back(lease)
            await mode.wait(lap.wait)

    options = {"max_size": 1, "max_total": 1, "max_uses": 50, "flakiness": 0.02}
    with Harness(run, mode, **options, **any_shape(run, mode)) as harness:
        harness.crowd(caller, callers)
        run.count("waits", harness.pool.metrics().waits)


def _spin(seconds):
    """Pause more finely than a sleep can."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def reservoir(run, mode):
    """Every return and checkout goes through a small ring, which is full and empty by turns."""

    async def caller(random):
        for _ in run.laps():
            for lease in [await harness.borrow() for _ in range(random.randint(1, 2))]:
                await harness.give_back(lease)
            if mode is Async:
                await mode.sleep(0)

    options = {
        "reservoir": Reservoir(run.random.choice((1, 2, 3, 2 * run.threads))),
        "max_size": 2,
        "max_total": run.random.choice((None, 2 * run.threads)),
        "max_uses": run.random.choice((None, 500)),
        "reap_interval": 0.01,
    }
    with Harness(run, mode, MOVES if mode is Async else (), **options) as harness:
        harness.crowd(caller, loops=run.threads)
        run.count("unparked", harness.pool.metrics().unparked)
