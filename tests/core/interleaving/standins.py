"""What replaces the parts that block, start threads, tell the time or hide in C.

These are all the private names of the library that the explorer knows.
"""

import sys
import threading
from types import SimpleNamespace

from shardpool._engine import ThreadWaker
from shardpool._engine.python.clock import monotonic
from shardpool._runtime.helpers import BoundedCalls, on_helper
from shardpool._runtime.loops.companions import claim_for_timers, shared_claim
from shardpool._runtime.loops.ticker import Ticker

PACKAGES = (
    "shardpool._core",
    "shardpool._engine.python",
    "shardpool._pools",
)


class Interrupted(BaseException):
    """Ends a wait as `KeyboardInterrupt` or a cancellation would."""


class Stand:
    """What the stand-ins of the present run share. Used only by the scheduler's current thread."""

    scheduler = None
    timers = None  # every `Timer` made
    interruptible = None  # the tasks whose next wait ends in `Interrupted`

    @classmethod
    def begin(cls, scheduler):
        cls.scheduler, cls.timers, cls.interruptible = scheduler, [], set()


class Lock:
    def __init__(self):
        self._scheduler = Stand.scheduler
        self._held = False
        self._clock = {}

    def acquire(self):
        if self._scheduler.current is not None:  # else the run is over, and this is a finalizer
            self._scheduler.step(lambda: not self._held)
            self._scheduler.current.observe(self._clock)
        self._held = True
        return True

    def release(self, *_):
        if self._scheduler.current is not None:
            self._scheduler.current.signal(self._clock)
        self._held = False

    __enter__, __exit__ = acquire, release


class Waker:
    """It orders nothing, as a sleeper may also wake with no cause."""

    def __init__(self):
        self._scheduler = Stand.scheduler
        self._wakes = 0

    def wake(self):
        self._wakes += 1  # no step: to wake sooner only lets the sleeper go sooner

    def wait(self, seconds):
        interrupted = self._scheduler.current in Stand.interruptible
        self._scheduler.step(lambda: self._wakes, 0 if interrupted else seconds)
        if interrupted:
            raise Interrupted
        self._wakes = max(0, self._wakes - 1)


class Word:
    """An integer of the `atomics` package. Each operation is one step."""

    def __init__(self, width, atype):
        self._scheduler = Stand.scheduler
        self._value = 0
        self._clock = {}

    def load(self):
        if self._scheduler.current is not None:  # else the ring is being made
            self._scheduler.step()
            self._scheduler.current.observe(self._clock)
        return self._value

    def store(self, value):
        self.load()
        self._write(value)

    def cmpxchg_strong(self, expected, desired):
        if success := self.load() == expected:
            self._write(desired)
        return SimpleNamespace(success=success)

    def _write(self, value):
        self._value = value
        if self._scheduler.current is not None:
            self._scheduler.current.signal(self._clock)


class Timer:
    """A `Ticker` that ticks only when a scenario says."""

    def __init__(self, loop, period, tick, dropped=None, once=False):
        self.tick = tick
        self._clock = {}
        Stand.scheduler.current.signal(self._clock)
        Stand.timers.append(self)

    def fire(self):
        Stand.scheduler.current.observe(self._clock)
        self.tick()

    def stop(self):
        """A real one may tick once more, so this one stays able to."""


def spawn(name, call):
    Stand.scheduler.spawn(name, call)


def library_modules():
    return [module for name, module in sys.modules.items() if name.startswith(PACKAGES)]


def install(monkeypatch):
    """Replace each original under whatever name, and in whichever module, it is found."""
    replacements = {
        id(threading): SimpleNamespace(**{**vars(threading), "Lock": Lock}),
        id(threading.Lock): Lock,
        id(ThreadWaker): Waker,
        id(Ticker): Timer,
        id(on_helper): spawn,
        id(BoundedCalls): lambda most: SimpleNamespace(submit=spawn),
        id(claim_for_timers): object,
        id(shared_claim): object,
        id(monotonic): lambda: Stand.scheduler.now,
    }
    for module in library_modules():
        for name, value in list(vars(module).items()):
            if id(value) in replacements:
                monkeypatch.setattr(module, name, replacements[id(value)])
    # Unless a scenario is about it, as it would rescue a waiter that its dial had forgotten.
    monkeypatch.setattr("shardpool._core.waiter.OWN_DIAL_PATIENCE", 1000)
    monkeypatch.setitem(sys.modules, "atomics", SimpleNamespace(atomic=Word, UINT=None))


def end_thread(pool):
    """Do to `pool` what the end of the calling thread would, while the scheduler still runs it."""
    (local,) = [part for part in vars(pool._runner).values() if isinstance(part, threading.local)]
    vars(local).clear()
