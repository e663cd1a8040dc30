"""Callers who are cut short: by cancellation, by timeouts, and by signals."""

import asyncio
import gc
import signal
import warnings
from contextlib import suppress
from pathlib import Path

from shardpool import PoolTimeout

from ..harness.jitter import jittery
from ..harness.modes import Sync
from ..harness.pool import CLEAN, Harness
from ..harness.run import require
from ..harness.watchdog import Interrupt
from .shapes import any_shape, tight_cap

_STRESS = str(Path(__file__).parent.parent)


@jittery
def cancellation(run, mode):
    """Tasks are cancelled at every await, some twice. Threads time out, or are interrupted."""

    async def thread(random):
        for _ in run.laps():
            try:
                async with harness.block(
                    await harness.borrow(random.choice((0, 1e-4, 1e-3, 1e-2)))
                ):
                    await mode.sleep(random.uniform(0, 0.001))
                    if random.random() < 0.2:
                        raise Interrupt
            except (PoolTimeout, Interrupt):
                run.count("cut short")

    async def task(random):
        for _ in run.laps():
            victim = asyncio.create_task(harness.visit(random, (*CLEAN * 2, "discard"), hold=0.001))
            if random.random() < 0.5:
                await asyncio.wait([victim], timeout=random.uniform(0, 0.01))
            for _ in range(random.randrange(8)):
                await asyncio.sleep(0)
            cancelled = victim.cancel()
            if random.random() < 0.3:
                await asyncio.sleep(0)
                victim.cancel()
            await asyncio.wait([victim])
            if victim.cancelled():
                run.count("cut short")
            else:
                victim.result()
                require(not cancelled, "a cancellation was swallowed")

    options = {"max_size": 2, "max_total": tight_cap(run) + 1, "delay": 1e-4}
    with Harness(run, mode, **options, **any_shape(run, mode)) as harness:
        harness.crowd(thread if mode is Sync else task, 2 * run.threads)


def signals(run, mode):
    """A timer's handler raises in the main thread: inside `Pool`, or inside `shardpool.run`."""
    pace = run.new_random()

    async def caller(random):
        for _ in run.laps():
            await harness.visit(random, hold=0.001)
            await mode.sleep(random.uniform(0, 0.004))

    def victim():
        set_timer()
        while armed and not run.failures:  # Python drops an error raised in a finalizer
            if mode is Sync:
                with harness.pool.acquire() as conn:
                    harness.monitor.touch(conn)
            else:
                mode.run(harness.visit(visits))

    def set_timer():
        signal.setitimer(signal.ITIMER_REAL, pace.uniform(1e-5, 1e-3))

    def handler(number, frame):
        if frame.f_code.co_name == "__del__":  # no finalizer can guard its own first step
            frame = None
        # The monitor cannot stand being cut short, so wait for a moment when it is not in use.
        while frame is not None and not frame.f_code.co_filename.startswith(_STRESS):
            frame = frame.f_back
        if frame is not None and frame.f_code is victim.__code__:
            armed.clear()
            raise Interrupt
        if armed:
            set_timer()

    def interrupt_repeatedly():
        for _ in run.laps():
            armed.append(True)
            with suppress(Interrupt):
                victim()
            run.count("signals")

    armed, visits = [], run.new_random()
    # A signal may come between making a coroutine and handing it to `run`.
    warnings.filterwarnings("ignore", "coroutine 'Harness.visit' was never awaited")
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        with Harness(run, mode, max_size=2, max_total=3, **any_shape(run, mode)) as harness:
            # A signal between `acquire` and `with` drops the lease before the monitor hears of it.
            harness.counts_every_checkout = mode is not Sync
            harness.monitor.unseen_leaks = lambda: harness.pool.metrics().leaked
            harness.crowd(caller, max(1, run.threads // 2), meanwhile=interrupt_repeatedly)
            gc.collect()
    finally:
        armed.clear()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
