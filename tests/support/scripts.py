"""Callers written once for `Pool` and `AsyncPool`.

A script is a coroutine. Given a `Pool` it never suspends, so a plain thread can run it.
"""

import asyncio
import inspect
import time
from contextlib import asynccontextmanager

from tests.support.actors import LoopActor


async def done(result):
    """The result of a call on either kind of pool."""
    return await result if inspect.isawaitable(result) else result


async def pause(seconds):
    await done((asyncio.sleep if asyncio._get_running_loop() else time.sleep)(seconds))


@asynccontextmanager
async def block(lease):
    """`with lease` or `async with lease`, whichever it takes."""
    if hasattr(lease, "__aenter__"):
        async with lease as conn:
            yield conn
    else:
        with lease as conn:
            yield conn


async def visit(pool, backend, hold=0, timeout=...):
    """Hold a connection for a while, in the backend's sight, and give it."""
    async with block(pool.acquire(timeout)) as conn:
        backend.hold(conn, "a visitor")
        await pause(hold)
        conn.holder = None
    return conn


def run_here(script):
    """Run a script for a `Pool` on the calling thread, with no loop."""
    try:
        script.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the script suspended")


def play(actor, script, *args):
    """Have an actor start `script(*args)`, and give the future."""
    if isinstance(actor, LoopActor):
        return actor.start(script, *args)
    return actor.start(lambda: run_here(script(*args)))
