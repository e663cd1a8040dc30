"""`ThreadPool`'s maps and nested waits: no item is lost or run twice, however they are cut short.

They use no connections. In `Async` mode, some of the jobs end as coroutines.
"""

import asyncio
import threading
import time
from concurrent.futures import CancelledError

from shardpool import ThreadPool

from ..harness.backend import Fault
from ..harness.jitter import jittery
from ..harness.modes import Async
from ..harness.run import require
from .executor import NAME, require_ended


def until_a_shutdown(run, lap):
    """Call `lap(executor, random)` on several threads, and shut the executor down under them."""
    random, stopping = run.random, threading.Event()
    executor = ThreadPool(
        random.randint(1, run.threads),
        NAME,
        max_queue=random.choice((None, None, None, 4)),
        copy_context=random.random() < 0.3,
    )

    def caller(random):
        while not stopping.is_set() and not run.failures:
            try:
                lap(executor, random)
            except (CancelledError, RuntimeError) as error:
                refused = isinstance(error, CancelledError) or "after shutdown" in str(error)
                if not (refused and stopping.is_set()):
                    raise

    callers = [run.spawn(caller, run.new_random()) for _ in range(min(run.threads, 4))]
    time.sleep(run.duration)
    stopping.set()
    executor.shutdown(cancel_futures=random.random() < 0.5)
    for thread in callers:
        thread.join()
    return require_ended(executor)


class _Map:
    def __init__(self, random, mode):
        self.size = random.choice((1, 5, 100, 3000))
        self.runs = []  # the items that started; workers append
        self._failing, self._slow, self._awaiting = (
            random.randrange(2 * self.size) for _ in range(3)
        )
        self._mode = mode

    def item(self, number):
        self.runs.append(number)
        if number == self._slow:
            time.sleep(0.002)
        if number == self._failing:
            raise Fault
        if self._mode is Async and number % 50 == self._awaiting % 50:
            return asyncio.sleep(0, number)
        return number

    def consume(self, executor, random):
        results = executor.map(
            self.item,
            random.choice((list, iter))(range(self.size)),
            buffersize=random.choice((None, None, 1, 8, 500)),
            timeout=random.choice((None, None, None, 0.002)),
        )
        stop, taken = random.randrange(3 * self.size), 0
        try:
            for result in results:
                require(result == taken != self._failing, f"result {taken} was {result}")
                if (taken := taken + 1) == stop:
                    return results.close()
            require(taken == self.size, f"a map gave {taken} results of {self.size}")
        except Fault:
            require(taken == self._failing, f"item {self._failing}'s error came at {taken}")
        except TimeoutError:
            pass


@jittery
def mapping(run, mode):
    """Maps finish, fail, time out and are closed, until a shutdown races with them."""
    maps = []

    def lap(executor, random):
        maps.append(each := _Map(random, mode))
        each.consume(executor, random)

    metrics = until_a_shutdown(run, lap)
    require(all(len(each.runs) == len(set(each.runs)) for each in maps), "an item ran twice")
    ran, ended = sum(len(each.runs) for each in maps), metrics.completed + metrics.failed
    right = ran >= ended if mode is Async else ran == ended  # a coroutine can still be cancelled
    require(right, f"{ran} items ran, and {ended} ended")
    run.count("items", ran)


@jittery
def nesting(run, mode):
    """Jobs split and wait for their parts, or cancel them, until a shutdown races with them."""
    runs = []

    def leaves(executor, random, path):
        runs.append(path)
        if len(path) == 5:
            return 1
        parts, timeout = [(*path, 0), (*path, 1)], random.choice((None, None, 2 * run.stall))
        way = random.choice(("map", "submit", "cancel", "await" if mode is Async else "submit"))

        def part(path):
            return leaves(executor, random, path)

        async def awaited(path):
            return await asyncio.wrap_future(executor.submit(part, path))

        if way == "map":
            return sum(executor.map(part, parts, timeout=timeout))
        futures = [executor.submit(awaited if way == "await" else part, each) for each in parts]
        if way == "cancel" and futures[1].cancel():
            return part(parts[1]) + futures[0].result(timeout)
        return sum(future.result(timeout) for future in random.sample(futures, 2))

    def lap(executor, random):
        root = (object(),)
        job = executor.submit_to(root, leaves, executor, random, root)
        total = job.result(run.stall)
        require(total == 16, f"a recursive job counted {total} leaves of 16")

    until_a_shutdown(run, lap)
    require(len(runs) == len(set(runs)), "a subtask ran twice")
    run.count("jobs", len(runs))
