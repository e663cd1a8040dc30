"""Ten times the threads, waiters or connections should cost about ten times as much in all.

Time is the process's CPU time, the least of several runs. The collector is paused for it: on 3.13t
only the larger size sets it off, and it then scans the whole heap. Memory is what Python has
allocated at the fullest moment, from a run of its own; thread stacks are not in it.
"""

import asyncio
import gc
import threading
import time
import tracemalloc
from queue import SimpleQueue
from statistics import median

from shardpool import AsyncManager, AsyncPool, Manager, Pool

from ..harness import watchdog
from ..harness.run import Run, require

FEW, MANY = 100, 1000
REPEATS = 3
HITS = 2000
MOST_GROWTH = 20  # linear is 10 and quadratic 100; the rest is room for caches and noise
MOST_HIT_GROWTH = 1.5


class _Plain(Manager):
    def connect(self):
        return object()


class _AsyncPlain(AsyncManager):
    async def connect(self):
        return object()


# Each scenario calls `at_peak(pool)` when all `count` are there.


def bare_threads(run, count, at_peak):
    """No pool: what the interpreter and the system charge for the threads of the next two."""
    _idle_threads(run, count, lambda: None, lambda: at_peak(None))


def threads(run, count, at_peak):
    """Live threads, each with an idle connection."""
    with Pool(_Plain(), max_total=count + 1) as pool:
        _idle_threads(run, count, lambda: pool.acquire().release(), lambda: at_peak(pool))
        require(pool.close(wait=run.stall), "close() did not finish")


def _idle_threads(run, count, first, meanwhile):
    """Start threads that each call `first`, and then sleep until `meanwhile` has returned."""
    ready, leave, running = SimpleQueue(), threading.Event(), []

    def live():
        ready.put(first())
        leave.wait()

    for _ in range(count):
        running.append(run.spawn(live))
        ready.get()
    meanwhile()
    leave.set()
    for thread in running:
        thread.join()


def waiters(run, count, at_peak):
    """Threads queued for one connection, and then served."""
    with Pool(_Plain(), max_total=1, acquire_timeout=None) as pool:
        with pool.acquire():
            running = [run.spawn(lambda: pool.acquire().release()) for _ in range(count)]
            run.settle(lambda: pool.metrics().waiting < count and "they did not all queue")
            at_peak(pool)
        for thread in running:
            thread.join()


def async_waiters(run, count, at_peak):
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
                at_peak(pool)

    asyncio.run(main())


def connections(run, count, at_peak):
    """Connections that one thread opens, returns and closes."""
    with Pool(_Plain(), max_size=count, max_total=count) as pool:
        for lease in [pool.acquire() for _ in range(count)]:
            lease.release()
        at_peak(pool)
        require(pool.close(wait=run.stall), "close() did not finish")


def _seconds(run, scenario, count):
    """The mean of as many runs as make up `MANY`, so that both sizes meet the same noise."""
    runs = MANY // count
    gc.collect()
    gc.disable()
    try:
        began = time.process_time()
        for _ in range(runs):
            scenario(run, count, lambda pool: None)
        return (time.process_time() - began) / runs
    finally:
        gc.enable()


def _memory(run, scenario, count):
    peak = []
    gc.collect()
    tracemalloc.start()
    try:
        scenario(run, count, lambda pool: peak.append(tracemalloc.get_traced_memory()[0]))
    finally:
        tracemalloc.stop()
    return peak[0]


def _hit(run, scenario, count):
    """A hit's time over that of a fixed control, taken in turns, as a machine's speed drifts."""
    ratios, lock = [], threading.Lock()

    def seconds(enter):
        began = time.thread_time()
        for _ in range(HITS):
            with enter():
                pass
        return time.thread_time() - began

    def time_hits(pool):
        ratios.extend(seconds(pool.acquire) / seconds(lambda: lock) for _ in range(20))

    scenario(run, count, time_hits)
    return median(ratios)


def _compare(run, scenario, say):
    scenario(run, FEW, lambda pool: None)  # starts the loops, which all later runs share
    gauges = [("time, ms", 1e3, _seconds, REPEATS), ("memory, kB", 1e-3, _memory, 1)]
    if scenario in (threads, connections):  # while callers wait, no checkout hits
        gauges.append(("hit/control", 1, _hit, REPEATS))
    for what, unit, gauge, repeats in gauges:
        pairs = [[gauge(run, scenario, n) for n in (FEW, MANY)] for _ in range(repeats)]
        few, many = map(min, zip(*pairs, strict=True))
        name, ratio = scenario.__name__.replace("_", " "), many / few
        say(f"{name:14} {what:11} {few * unit:10,.2f} {many * unit:10,.2f} {ratio:7.2f}")
        most = MOST_HIT_GROWTH if gauge is _hit else MOST_GROWTH
        if ratio > most and scenario is not bare_threads:
            run.fail(f"{name}: {what} grew {ratio:.1f} times, and the limit is {most}")


def measure(say):
    """Print the table, and give what grew too fast."""
    say(f"{'':26} {FEW:10,} {MANY:10,} {'ratio':>7}")
    failures = []
    for scenario in (bare_threads, threads, waiters, async_waiters, connections):
        run = Run(seed=0)
        with watchdog.deadline(300, run), watchdog.overhearing(run):
            run.spawn(_compare, run, scenario, say).join()  # the main thread takes another path
        failures += run.failures
    return failures
