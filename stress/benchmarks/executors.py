"""The `ThreadPool` rows. One thread submits or maps tasks, and then collects every result."""

import array
import asyncio
import math
import multiprocessing.pool
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice, repeat

from shardpool import ThreadPool

from .measure import Side, best, holding, on_two

BURST = 500
DEFAULT_WORKERS = min(32, os.process_cpu_count() + 4)  # of both executors
PEERS = {
    "ThreadPoolExecutor": ThreadPoolExecutor,
    "multiprocessing": multiprocessing.pool.ThreadPool,
}

pool = task = items = None  # each side has its own: see `holding`


def small(number):
    return number + 1


def second(pair):
    return pair[1]


async def small_coroutine(number):
    return number + 1


def spin(steps):
    """Work that shares no object: small integers have no reference count."""
    number = 0
    for _ in repeat(None, steps):
        number = (number + 1) & 127
    return number


def heavy(_):
    """A few milliseconds of work."""
    return spin(100_000)


def steps_in(seconds):
    def timed():
        start = time.thread_time()
        spin(100_000)
        return time.thread_time() - start

    return round(100_000 * seconds / min(timed() for _ in range(5)))


def split(pool, leaves, steps):
    """Halve the work until one leaf is left. With no pool, this thread does both halves."""
    if leaves == 1:
        return spin(steps)
    half = leaves // 2
    if pool is None:
        return split(None, half, steps) + split(None, leaves - half, steps)
    left = pool.submit(split, pool, half, steps)
    return split(pool, leaves - half, steps) + left.result()


def burst(count):
    for future in [pool.submit(task, 1) for _ in repeat(None, count)]:
        future.result()


def burst_in_a_group(count):
    with pool.group() as group:
        futures = [group.submit(task, 1) for _ in repeat(None, count)]
    for future in futures:
        future.result()


def round_trips(count):
    for _ in repeat(None, count):
        pool.submit(task, 1).result()


def mapping(count):
    list(pool.map(task, items(count)))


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


def against(sheet, peer, what, work, batch, target, **names):
    """Race `ThreadPool` and the executor that `peer` names, with as many workers each."""
    for workers in sheet.plan.threads:
        with ThreadPool(workers) as ours, PEERS[peer](workers) as theirs:
            us, them = sides = [
                Side(f"{name}({workers}), {what}", holding(work, pool=each, **names), batch=batch)
                for name, each in (("ThreadPool", ours), (peer, theirs))
            ]
            sheet.race(sides, seconds=0.15)
        title = f"{what}: rate, over {peer}({workers})'s"
        sheet.ratio(title, them, us, at_least=on_two(workers, target))


def submit(sheet):
    against(sheet, "ThreadPoolExecutor", "10,000 functions", burst, 10_000, 4, task=small)


def grouped(sheet):
    for workers in sheet.plan.threads:
        with ThreadPool(workers) as ours:
            inside, outside = sides = [
                Side(
                    f"ThreadPool({workers}), {how}",
                    holding(work, pool=ours, task=small),
                    batch=10_000,
                )
                for how, work in (("in a group", burst_in_a_group), ("without one", burst))
            ]
            sheet.race(sides, seconds=0.15)
        title = f"rate of {workers} workers in a group, over that without"
        sheet.ratio(title, outside, inside, at_least=on_two(workers, 0.8))


def tiny_map(sheet):
    numbers = list(range(100_000))
    packed = array.array("q", numbers)
    for peer, count, source, task, items, target in (
        ("ThreadPoolExecutor", 20_000, "a list", small, lambda n: numbers[:n], 20),
        ("multiprocessing", 100_000, "a list", small, lambda n: numbers[:n], 0.8),
        ("multiprocessing", 100_000, "an array", small, lambda n: packed[:n], 0.4),
        ("multiprocessing", 100_000, "enumerate", second, lambda n: enumerate(numbers[:n]), 0.4),
        ("multiprocessing", 100_000, "a generator", small, lambda n: (i for i in range(n)), 0.4),
    ):
        what = f"{count:,} items of {source}"
        against(sheet, peer, what, mapping, count, target, task=task, items=items)


def skewed_map(sheet):
    """The first 8 of 1,000 items take 10 ms each, and the rest next to nothing."""
    steps = [steps_in(0.01 * sheet.plan.pace)] * 8 + [1] * 992
    names = {"task": spin, "items": lambda count: steps[:count]}
    against(sheet, "multiprocessing", "1,000 items", mapping, len(steps), 1.5, **names)


def recursion(sheet):
    """An operation is one leaf, of 1 ms. `ThreadPoolExecutor` would deadlock."""
    leaves, steps = math.ceil(256 * sheet.plan.pace), steps_in(0.001)
    alone = Side("one thread", lambda count: split(None, count, steps), batch=leaves)

    def side(pool, workers):
        def work(count):
            pool.submit(split, pool, count, steps).result()

        return Side(f"ThreadPool({workers})", work, batch=leaves)

    with ExitStack() as stack:
        sides = {n: side(stack.enter_context(ThreadPool(n)), n) for n in sheet.plan.threads}
        sheet.race([alone, *sides.values()], seconds=0.1)
    for workers, ours in sides.items():
        what = f"rate of {workers} workers, over one thread's"
        sheet.ratio(what, alone, ours, at_least=on_two(workers, 1.7))
