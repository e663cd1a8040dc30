"""Rows with no database: all that is timed is the pool. No side resets or checks a connection."""

import threading
from collections import deque
from functools import partial
from itertools import repeat
from queue import LifoQueue, SimpleQueue

from dbutils.pooled_db import PooledDB
from sqlalchemy.pool import QueuePool

from shardpool import Manager, Pool, Reservoir, engine

from .measure import Side, holding, on_two

pool = None  # each side has its own: see `holding`


class Connection:
    threadsafety = 1  # DBUtils asks

    def close(self):
        """There is nothing to close."""


class Bare(Manager):
    def connect(self):
        return Connection()


def acquire(count):
    for _ in repeat(None, count):
        with pool.acquire():
            pass


def private_lock(count):
    lock = threading.Lock()
    for _ in repeat(None, count):
        with lock:
            pass


def sqlalchemy(count):
    for _ in repeat(None, count):
        pool.connect().close()


def dbutils(count):
    for _ in repeat(None, count):
        pool.connection().close()


def queue(count):
    for _ in repeat(None, count):
        pool.put(pool.get())


def locked_deque(count):
    lock, idle = pool
    for _ in repeat(None, count):
        with lock:
            conn = idle.popleft()
        with lock:
            idle.append(conn)


def ours(name="shardpool", threads=1, **options):
    return Side(name, holding(acquire, pool=Pool(Bare(), **options)), threads)


def a_pool_each(threads):
    """Each thread makes its own pool, and so owns that pool's reference count."""
    local = threading.local()

    def work(count):
        if not hasattr(local, "work"):
            local.work = ours().work
        local.work(count)

    return Side("shardpool, a pool each", work, threads)


def floor(threads=1):
    return Side("a private lock", holding(private_lock), threads)


def queue_pool(threads=1):
    pool = QueuePool(Connection, pool_size=threads, reset_on_return=None)
    return Side("QueuePool", holding(sqlalchemy, pool=pool), threads)


def other_peers(threads=1):
    pooled_db = PooledDB(Connection, reset=False, ping=0, failures=OSError)
    yield Side("PooledDB", holding(dbutils, pool=pooled_db), threads)
    for kind in LifoQueue, SimpleQueue:
        pool = kind()
        for _ in range(threads):
            pool.put(Connection())
        yield Side(f"a bare {kind.__name__}", holding(queue, pool=pool), threads)


def hit(sheet):
    sheet.race([us := ours(), lock := floor(), peer := queue_pool(), *other_peers()])
    sheet.ratio("time, over a private lock's", us, lock, at_most=1.5)
    sheet.ratio("rate, over QueuePool's", peer, us, at_least=30)


def on_new_threads(side):
    """The same side, with a thread started and joined for each operation."""

    def work(count):
        for _ in repeat(None, count):
            thread = threading.Thread(target=side.work, args=[1])
            thread.start()
            thread.join()

    return Side(side.name, work)


def new_thread(sheet):
    us, peer, lock = sides = [on_new_threads(side) for side in (ours(), queue_pool(), floor())]
    sheet.race(sides, seconds=0.15)
    sheet.ratio("rate, over QueuePool's", peer, us, at_least=1)
    sheet.ratio("rate of a private lock, over QueuePool's", peer, lock)


def limits(sheet):
    neither = ours("neither", acquire_timeout=None)
    timeout = ours("acquire_timeout", acquire_timeout=5)
    total = ours("max_total", acquire_timeout=None, max_total=20)
    sheet.race([neither, timeout, total], seconds=0.08)
    for side in timeout, total:
        sheet.ratio(f"time with {side.name}, over neither", side, neither, at_most=1.05)


def python(sheet):
    sheet.race([us := ours(), peer := queue_pool()])
    sheet.ratio("rate, over QueuePool's", peer, us, at_least=3)


def scaling(sheet):
    """The private lock shares nothing, so it shows how far the machine itself scales."""
    makers = partial(ours, "shardpool"), a_pool_each, floor, queue_pool
    teams = {
        threads: [*(make(threads) for make in makers), *other_peers(threads)]
        for threads in sorted({1, 2, *sheet.plan.threads})
    }
    sheet.race([side for team in teams.values() for side in team])
    us_alone, each_alone, lock_alone, *_ = teams.pop(1)
    for threads, (us, each, lock, *_) in teams.items():
        what = f"rate of {threads} threads, over one's"
        sheet.ratio(what, us_alone, us)
        sheet.ratio(f"{what}, for private locks", lock_alone, lock)
        times = zip(*(side.figures("ns") for side in (us_alone, us, each_alone, each)), strict=True)
        gains = [(a / b) / (c / d) for a, b, c, d in times]
        what = f"that gain with one pool, over the gain with {threads}"
        sheet.check(what, gains, "x", at_least=on_two(threads, 0.95))


def reservoir(sheet):
    """With `min_idle` at 0, a shard keeps nothing: each checkout pops, and each return pushes."""
    for threads in sorted({1, *sheet.plan.threads}):
        pool = Pool(Bare(), reservoir=Reservoir(max(16, 2 * threads)))
        ring = Side("reservoir", holding(acquire, pool=pool), threads)
        shared = threading.Lock(), deque(Connection() for _ in range(threads))
        locked = Side("a locked deque", holding(locked_deque, pool=shared), threads)
        sheet.race([ring, local := ours("hit path", threads), locked])
        if (metrics := pool.metrics()).idle or not metrics.parked:
            raise RuntimeError(f"returns went past the reservoir: {metrics}")
        target = 3 if threads == 1 and engine == "native" else None
        where = "1 thread" if threads == 1 else f"{threads} threads"
        sheet.ratio(f"time on {where}, over the hit path's", ring, local, at_most=target)
        if engine == "native":  # The other ring is too slow for a turn to hold enough samples.
            sheet.ratio(f"p99.9 on {where}, over a locked deque's", ring, locked, "p99.9")
