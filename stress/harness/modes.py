"""Lets a workload be written once, as coroutines, and run on `Pool` or on `AsyncPool`.

In `Sync` mode nothing ever suspends, so a coroutine runs to its end on the calling thread with
no event loop.
"""

import asyncio
import inspect
import threading
import time

import shardpool

PLAIN_HOOKS = ("detach",)  # a function on both kinds of manager


async def result(value):
    """The result of a call that is a coroutine in one mode only."""
    return await value if inspect.isawaitable(value) else value


def finish(coroutine):
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError(f"{coroutine} suspended in Sync mode")


def _blocking(hook):
    return lambda *args: finish(hook(*args))


class _Manager(shardpool.Manager):
    def __init__(self, backend, hooks):
        self.retryable = backend.retryable
        for name in ("connect", "disconnect", *hooks):
            setattr(self, name, _blocking(getattr(backend, name)))

    connect = None  # each instance has its own


class _AsyncManager(shardpool.AsyncManager):
    def __init__(self, backend, hooks):
        self.retryable = backend.retryable
        for name in ("connect", "disconnect", *hooks):
            hook = getattr(backend, name)
            setattr(self, name, _blocking(hook) if name in PLAIN_HOOKS else hook)

    connect = None


class _Block:
    """A sync lease's `with`, spelled `async with`."""

    def __init__(self, lease):
        self._lease = lease

    async def __aenter__(self):
        return self._lease.__enter__()

    async def __aexit__(self, *error):
        return self._lease.__exit__(*error)


class Sync:
    """Each caller is a thread."""

    pool = shardpool.Pool
    manager = _Manager
    block = _Block
    place = threading.get_ident
    run = run_alone = finish

    async def sleep(seconds):
        time.sleep(seconds)

    async def wait(function, *args):
        return function(*args)

    async def gather(coroutine):
        await coroutine


class Async:
    """Callers are tasks, spread over the loops of several threads."""

    pool = shardpool.AsyncPool
    manager = _AsyncManager
    place = asyncio.get_running_loop
    run = shardpool.run  # on the thread's companion loop
    sleep = asyncio.sleep
    wait = asyncio.to_thread
    gather = asyncio.gather

    def run_alone(coroutine):
        """On a loop that ends with the coroutine. It stops and starts again as it winds down."""

        async def main():
            try:
                return await coroutine
            finally:
                asyncio.get_running_loop().winding_down = True

        return asyncio.run(main())

    def block(lease):
        return lease
