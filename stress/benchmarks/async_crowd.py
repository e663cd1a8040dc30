"""An `AsyncPool` at its cap, as its tasks and its loops grow.

Each task holds its connection for one turn of its loop, so nearly every checkout has to queue.
"""

import asyncio
import threading
from itertools import repeat

from shardpool import AsyncManager, AsyncPool

from .measure import Side, together

CAP = 4
SHAPES = [(1, 8), (1, 1000), (2, 100), (8, 1000)]  # loops, and tasks over all of them
CHECKOUTS = 8000


class Movable(AsyncManager):
    async def connect(self):
        return object()

    def detach(self, conn):
        return conn

    async def attach(self, parked):
        return parked


def side(loops, tasks):
    pool, local = AsyncPool(Movable(), max_total=CAP), threading.local()

    async def task(count):
        for _ in repeat(None, count):
            async with pool.acquire():
                await asyncio.sleep(0)

    async def crowd(count):
        here = tasks // loops
        await asyncio.gather(*(task(count // here) for _ in range(here)))

    def work(count):
        if not hasattr(local, "runner"):
            local.runner = asyncio.Runner()
        local.runner.run(crowd(count))

    def close():
        together(loops, lambda: local.runner.close())

    name = f"shardpool, {tasks} tasks on {loops} loop{'s' * (loops > 1)}"
    return Side(name, work, loops, batch=CHECKOUTS // loops), close


def crowd(sheet):
    sides, closers = zip(*(side(*shape) for shape in SHAPES), strict=True)
    sheet.race(sides)
    for close in closers:
        close()
    for (loops, tasks), each in zip(SHAPES[1:], sides[1:], strict=True):
        what = f"time with {tasks} tasks on {loops}, over 8 on one loop"
        sheet.ratio(what, each, sides[0], at_most=2)
