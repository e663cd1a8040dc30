"""What the tests of the async adapters share: many loops, and a cancellation at a chosen await."""

import asyncio
import types
from contextlib import closing

from tests.support.threads import on_threads


def on_loops(count, tasks, work, meanwhile=lambda: None):
    """Await `work(number)` in so many tasks on each of `count` loops, and list the results.

    The loops end together, as one that ends cuts off its dials, which a server may count a while.
    """
    finished = []

    async def gather(index):
        try:
            return await asyncio.gather(*(work(index * tasks + each) for each in range(tasks)))
        finally:
            finished.append(index)
            await until(lambda: len(finished) == count)

    results = on_threads(count, lambda index: asyncio.run(gather(index)), meanwhile)
    return [result for each in results for result in each]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


async def cancel_at(number, coroutine, *, late):
    """Cancel it at its `number`th wait: as that begins, or if `late` as its result arrives.

    Says whether it waited so many times.
    """
    waits = 0

    @types.coroutine
    def counting():
        nonlocal waits
        resume, value = coroutine.send, None
        while True:
            try:
                future = resume(value)
            except StopIteration:
                return
            if (waits := waits + 1) == number:
                if late and future is not None:
                    future.add_done_callback(lambda _: task.cancel())
                else:
                    task.cancel()
            try:
                resume, value = coroutine.send, (yield future)
            except BaseException as error:
                resume, value = coroutine.throw, error

    async def run():
        await counting()

    task = asyncio.create_task(run())
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return waits >= number


def end_loop_during(work, started, *, abruptly, new_loop=asyncio.new_event_loop):
    """End a loop once `started()`: as `asyncio.run` does, or by `close()`. Gives the task."""

    async def begin():
        task = asyncio.create_task(work)
        await until(started)
        return task

    if abruptly:
        with closing(new_loop()) as loop:
            return loop.run_until_complete(begin())
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(begin())
