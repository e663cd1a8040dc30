"""Workloads to run on a pool, and what it then finds."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from shardpool._engine import advance_clock
from tests.support.backend import Backend, make_manager
from tests.support.threads import eventually


def manager(backend=None, hooks=(), **traits):
    return make_manager(backend or Backend(), hooks=["recycle", *hooks], **traits)


def use(pool, times=1, *, at_once=1, pause=0):
    """Take `at_once` leases and return them, then let `pause` seconds pass; `times` over."""
    for _ in range(times):
        with ExitStack() as leases:
            for _ in range(at_once):
                leases.enter_context(pool.acquire())
        advance_clock(pause)


@contextmanager
def threads(count):
    """Executors of one thread each, so that a test chooses the shard."""
    with ExitStack() as stack:
        yield [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(count)]


def on(thread, function, *args, **kwargs):
    return thread.submit(function, *args, **kwargs).result()


def queue_once(pool, thread, seconds=0):
    """Make `thread` wait so long for the connection that the caller takes."""
    with pool.acquire():
        waiter = thread.submit(use, pool)
        eventually(lambda: pool.metrics().waiting)
        advance_clock(seconds)
    waiter.result()


async def crowd(pool, tasks, times=1):
    """Have `tasks` coroutines each take a lease `times` over, all at once."""

    async def work():
        for _ in range(times):
            async with pool.acquire():
                await asyncio.sleep(0)

    await asyncio.gather(*(work() for _ in range(tasks)))


def findings(pool, since=None):
    """The pool's findings, once its closes have finished."""

    def at_rest():
        now = pool.metrics()
        return now.created == now.closed + now.live + now.parked + now.taken

    eventually(at_rest)
    return pool.diagnose(since)


def verdict(pool, since=None):
    return [(finding.code, finding.setting) for finding in findings(pool, since)]
