"""Callers who are cut short: by cancellation, by timeouts, and by signals."""

import asyncio
import gc
import signal
import warnings
from contextlib import suppress
from pathlib import Path

from shardpool import PoolTimeout

from ..jitter import jittery
from ..rig import CLEAN, Rig
from ..sides import Sync
from ..trial import require
from ..watchdog import Interrupt
from .shapes import any_shape, tight_cap

_HARNESS = str(Path(__file__).parent.parent)


@jittery
def cancellation(trial, side):
    """Tasks are cancelled at every await, some twice. Threads time out, or are interrupted."""

    async def thread(random):
        for _ in trial.laps():
            try:
                async with rig.block(await rig.borrow(random.choice((0, 1e-4, 1e-3, 1e-2)))):
                    await side.sleep(random.uniform(0, 0.001))
                    if random.random() < 0.2:
                        raise Interrupt
            except (PoolTimeout, Interrupt):
                trial.count("cut short")

    async def task(random):
        for _ in trial.laps():
            victim = asyncio.create_task(rig.visit(random, (*CLEAN * 2, "discard"), hold=0.001))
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
                trial.count("cut short")
            else:
                victim.result()
                require(not cancelled, "a cancellation was swallowed")

    options = {"max_size": 2, "max_total": tight_cap(trial) + 1, "delay": 1e-4}
    with Rig(trial, side, **options, **any_shape(trial, side)) as rig:
        rig.crowd(thread if side is Sync else task, 2 * trial.threads)


def signals(trial, side):
    """A timer's handler raises in the main thread: inside `Pool`, or inside `shardpool.run`."""
    pace = trial.new_random()

    async def caller(random):
        for _ in trial.laps():
            await rig.visit(random, hold=0.001)
            await side.sleep(random.uniform(0, 0.004))

    def victim():
        set_timer()
        while armed and not trial.failures:  # Python drops an error raised in a finalizer
            if side is Sync:
                with rig.pool.acquire() as conn:
                    rig.books.touch(conn)
            else:
                side.run(rig.visit(visits))

    def set_timer():
        signal.setitimer(signal.ITIMER_REAL, pace.uniform(1e-5, 1e-3))

    def handler(number, frame):
        if frame.f_code.co_name == "__del__":  # no finalizer can guard its own first step
            frame = None
        # The books cannot stand being cut short, so wait for a moment when they are not in use.
        while frame is not None and not frame.f_code.co_filename.startswith(_HARNESS):
            frame = frame.f_back
        if frame is not None and frame.f_code is victim.__code__:
            armed.clear()
            raise Interrupt
        if armed:
            set_timer()

    def interrupt_repeatedly():
        for _ in trial.laps():
            armed.append(True)
            with suppress(Interrupt):
                victim()
            trial.count("signals")

    armed, visits = [], trial.new_random()
    # A signal may come between making a coroutine and handing it to `run`.
    warnings.filterwarnings("ignore", "coroutine 'Rig.visit' was never awaited")
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        with Rig(trial, side, max_size=2, max_total=3, **any_shape(trial, side)) as rig:
            # A signal between `acquire` and `with` drops the lease before the books hear of it.
            rig.counts_every_checkout = side is not Sync
            rig.books.unseen_leaks = lambda: rig.pool.metrics().leaked
            rig.crowd(caller, max(1, trial.threads // 2), meanwhile=interrupt_repeatedly)
            gc.collect()
    finally:
        armed.clear()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
