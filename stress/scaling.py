"""Ten times the threads, waiters or connections should cost about ten times as much in all.

Time is the process's CPU time, the least of several runs. Memory is what Python has allocated at
the fullest moment, from a run of its own; thread stacks are not in it.
"""

import asyncio
import gc
import time
import tracemalloc
from queue import SimpleQueue

from shardpool import AsyncManager, AsyncPool, Manager, Pool

from . import watchdog
from .trial import Trial, require

FEW, MANY = 100, 1000
REPEATS = 5
HITS = 20_000
MOST_GROWTH = 20  # linear is 10 and quadratic 100; the rest is room for caches and noise
MOST_HIT_GROWTH = 1.5


class _Plain(Manager):
    def connect(self):
        return object()


class _AsyncPlain(AsyncManager):
    async def connect(self):
        return object()


# Each scenario calls `at_peak(pool)` when all `count` are there.


def threads(trial, count, at_peak):
    """Live threads, each with an idle connection."""
    served, leave = SimpleQueue(), SimpleQueue()

    def caller():
        pool.acquire().release()
        served.put(None)
        leave.get()

    with Pool(_Plain(), max_total=count + 1) as pool:
        running = []
        for _ in range(count):
            running.append(trial.spawn(caller))
            served.get()
        at_peak(pool)
        for _ in running:
            leave.put(None)
        for thread in running:
            thread.join()
        require(pool.close(wait=trial.stall), "close() did not finish")


def waiters(trial, count, at_peak):
    """Threads queued for one connection, and then served."""
    with Pool(_Plain(), max_total=1, acquire_timeout=None) as pool:
        with pool.acquire():
            running = [trial.spawn(lambda: pool.acquire().release()) for _ in range(count)]
            trial.settle(lambda: pool.metrics().waiting < count and "they did not all queue")
            at_peak(None)
        for thread in running:
            thread.join()


def async_waiters(trial, count, at_peak):
    """Tasks queued for one connection, and then served."""

    async def caller(pool):
        async with pool.acquire():
            pass

    async def main():
        async with AsyncPool(_AsyncPlain(), max_total=1) as pool, asyncio.TaskGroup() as group:
            async with pool.acquire():
                for _ in range(count):
                    group.create_task(caller(pool))
                await asyncio.sleep(0)
                require(pool.metrics().waiting == count, "they did not all queue")
                at_peak(None)

    asyncio.run(main())


def connections(trial, count, at_peak):
    """Connections that one thread opens, returns and closes."""
    with Pool(_Plain(), max_size=count, max_total=count) as pool:
        for lease in [pool.acquire() for _ in range(count)]:
            lease.release()
        at_peak(pool)
        require(pool.close(wait=trial.stall), "close() did not finish")


def _seconds(trial, scenario, count):
    gc.collect()
    began = time.process_time()
    scenario(trial, count, lambda pool: None)
    return time.process_time() - began


def _memory(trial, scenario, count):
    peak = []
    gc.collect()
    tracemalloc.start()
    try:
        scenario(trial, count, lambda pool: peak.append(tracemalloc.get_traced_memory()[0]))
    finally:
        tracemalloc.stop()
    return peak[0]


def _hit(trial, scenario, count):
    """Seconds for a checkout that hits; None where callers wait, since then none does."""
    runs = []

    def time_hits(pool):
        for _ in range(4 * REPEATS if pool else 0):
            began = time.thread_time()
            for _ in range(HITS):
                with pool.acquire():
                    pass
            runs.append((time.thread_time() - began) / HITS)

    scenario(trial, count, time_hits)
    return min(runs, default=None)


def _compare(trial, scenario, say):
    scenario(trial, FEW, lambda pool: None)  # starts the loops, which all later runs share
    times = [[_seconds(trial, scenario, count) for count in (FEW, MANY)] for _ in range(REPEATS)]
    rows = (
        ("time, ms", 1e3, MOST_GROWTH, [min(column) for column in zip(*times, strict=True)]),
        ("memory, kB", 1e-3, MOST_GROWTH, [_memory(trial, scenario, n) for n in (FEW, MANY)]),
        ("a hit, ns", 1e9, MOST_HIT_GROWTH, [_hit(trial, scenario, n) for n in (FEW, MANY)]),
    )
    for what, unit, most, (few, many) in rows:
        if few is not None:
            name, ratio = scenario.__name__.replace("_", " "), many / few
            say(f"{name:14} {what:11} {few * unit:10,.1f} {many * unit:10,.1f} {ratio:7.2f}")
            if ratio > most:
                trial.fail(f"{name}: {what} grew {ratio:.1f} times, and the limit is {most}")


def measure(say):
    """Print the table, and give what grew too fast."""
    say(f"{'':26} {FEW:10,} {MANY:10,} {'ratio':>7}")
    failures = []
    for scenario in (threads, waiters, async_waiters, connections):
        trial = Trial(seed=0)
        with watchdog.deadline(300, trial), watchdog.overhearing(trial):
            trial.spawn(_compare, trial, scenario, say).join()  # the main thread takes another path
        failures += trial.failures
    return failures
