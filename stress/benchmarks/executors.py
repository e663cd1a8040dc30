"""The `ThreadPool` rows. One thread submits a burst of tasks, and then collects every result."""

import asyncio
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice, repeat

from shardpool import ThreadPool

from .measure import Side, best, holding, on_two

BURST = 500
DEFAULT_WORKERS = min(32, os.process_cpu_count() + 4)  # of both executors

pool = task = None  # each side has its own: see `holding`


def small(number):
    return number + 1


async def small_coroutine(number):
    return number + 1


def heavy(number):
    """A few milliseconds of work that shares no object: small integers have no reference count."""
    for _ in repeat(None, 100_000):
        number = (number + 1) & 127
    return number


def burst(count):
    for future in [pool.submit(task, 1) for _ in repeat(None, count)]:
        future.result()


def round_trips(count):
    for _ in repeat(None, count):
        pool.submit(task, 1).result()


def burst_on_loops(count):
    submit = asyncio.run_coroutine_threadsafe
    for future in [submit(task(1), loop) for loop in islice(cycle(pool), count)]:
        future.result()


@contextmanager
def running_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def functions(sheet):
    with ThreadPool() as ours, ThreadPoolExecutor() as theirs:

        def race(what, work, batch):
            sides = [
                Side(
                    f"{type(each).__name__}, {what}",
                    holding(work, pool=each, task=small),
                    batch=batch,
                )
                for each in (ours, theirs)
            ]
            sheet.race(sides, seconds=0.08)
            return sides

        us, peer = race("bursts", burst, BURST)
        sheet.ratio("rate, over ThreadPoolExecutor's", peer, us, at_least=1.5)
        us, peer = race("round trip", round_trips, None)
        sheet.ratio("one task's round trip, over ThreadPoolExecutor's", us, peer, at_most=1)


def cpu(sheet):
    counts = sorted({1, 2, *sheet.plan.threads})
    with ExitStack() as stack:
        sides = {
            (kind, workers): Side(
                f"{kind.__name__}({workers})",
                holding(burst, pool=stack.enter_context(kind(workers)), task=heavy),
                batch=math.ceil(12 * sheet.plan.pace) * workers,
            )
            for kind in (ThreadPool, ThreadPoolExecutor)
            for workers in counts
        }
        sheet.race(sides.values(), seconds=0.08)
    for workers in counts[1:]:
        what, target = f"rate of {workers} workers, over one's", on_two(workers, 1.8)
        sheet.ratio(what, sides[ThreadPool, 1], sides[ThreadPool, workers], at_least=target)
        peer = sides[ThreadPoolExecutor, 1], sides[ThreadPoolExecutor, workers]
        sheet.ratio(f"{what}, for ThreadPoolExecutor", *peer)


def coroutines(sheet):
    """The peer gets the best of one loop, two, and as many as `ThreadPool` may start."""

    def side(name, work, pool):
        return Side(name, holding(work, pool=pool, task=small_coroutine), batch=BURST)

    with ExitStack() as stack:
        us = side("ThreadPool", burst, stack.enter_context(ThreadPool()))
        loops = [stack.enter_context(running_loop()) for _ in range(DEFAULT_WORKERS)]
        peers = [
            side(f"run_coroutine_threadsafe, loops={count}", burst_on_loops, loops[:count])
            for count in (1, 2, DEFAULT_WORKERS)
        ]
        sheet.race([us, *peers], seconds=0.08)
    peer = best(peers)
    sheet.ratio("rate, over the best peer's", peer, us, against=peer, at_least=2)
