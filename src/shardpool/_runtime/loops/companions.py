"""Which event loop serves which thread.

A thread keeps one companion loop for as long as it lives. A shared companion starts on first need,
and stops once it has had no claim and no task for a while. A thread pool's worker has a private one
instead. A forked child starts with none.

A finalizer or a signal handler may enter or abandon these calls at any point: the lock is
re-entrant, nothing waits while holding it, and each step under it leaves a usable state.
"""

import asyncio
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from ..._config import count
from .. import threads
from ..fork import OnCollect, PerProcess
from ..helpers import shielded
from ..locked import locked
from ..preload import preload
from .thread import Loop, LoopThread, post

preload()

LINGER = 0 if threads.in_subinterpreter else 3.0
"""Seconds for which a companion that nobody uses waits for a new thread."""

_TASK_POLL = 1.0  # seconds between looks at an unclaimed loop that is still in use
_DESCRIPTORS_EACH = 12  # a loop takes three, so loops leave three quarters of the limit alone

_max_loops = 64  # written by `set_max_loops`; a stale read does no harm


class Claim:
    """A hold on a loop, which runs for as long as this is kept."""

    __slots__ = ("loop_thread", "end")

    end: OnCollect  # unless the loop is private

    def __init__(self, loop_thread: LoopThread) -> None:
        self.loop_thread = loop_thread

    def start(self) -> Loop:
        loop_thread = self.loop_thread
        if loop_thread.loop is None and threading.get_ident() == threading.main_thread().ident:
            # Making a loop takes logging's lock, which a signal could leave held on 3.14.
            shielded(loop_thread.start)
        return loop_thread.start()

    @property
    def loop(self) -> Loop:
        return self.start()


class _Companion:
    """A place for a shared loop. When that stops, an unstarted one takes its place."""

    def __init__(self, name: str, lock: object) -> None:
        self._name, self._lock = name, lock
        self.loop_thread = new_loop_thread(name)  # replaced under the lock
        # The claims of threads, which would rather not share, and all the rest. Each is added under
        # the lock, and removes itself in one atomic call.
        self.threads: set[object] = set()
        self.others: set[object] = set()
        self._used_at = 0.0  # written by whoever ends a claim
        self._timer: asyncio.TimerHandle | None = None  # used only on the present loop

    def claim(self, claims: set[object]) -> Claim:
        claim, token = Claim(self.loop_thread), object()
        claim.end = OnCollect(lambda: self._unclaim(claims, token))
        claims.add(token)
        return claim

    def _unclaim(self, claims: set[object], token: object) -> None:
        self._used_at = monotonic()
        claims.discard(token)
        if not self._claimed() and (loop := self.loop_thread.loop) is not None:
            post(loop, self._look_later, loop, LINGER)

    def _look_later(self, loop: Loop, seconds: float) -> None:
        if loop is self.loop_thread.loop and self._timer is None:
            self._timer = loop.call_later(seconds, self._stop_if_unused, loop)

    @locked
    def _stop_if_unused(self, loop: Loop) -> None:
        assert self._timer is not None
        self._timer.cancel()  # which lets go of the loop, whoever may still refer to the timer
        self._timer = None
        if self._claimed():
            return
        left = _TASK_POLL if loop.in_use() else self._used_at + LINGER - monotonic()
        fresh = new_loop_thread(self._name)
        if left > 0:
            self._look_later(loop, left)
        elif not self._claimed():  # by a finalizer, just now
            self.loop_thread = fresh
            loop.end_soon()

    def _claimed(self) -> bool:
        return bool(self.threads or self.others)


class _Local(threading.local):
    claim: Claim | None = None


class _Registry:
    """The companions of one process."""

    def __init__(self) -> None:
        self.local = _Local()
        self._lock = threading.RLock()
        self.companions: list[_Companion] = []  # appended to under the lock

    @locked
    def _choose(self, alone: bool) -> Claim:
        """`alone`: a free companion, else a new one, else the least used. Otherwise any at all."""
        running = [each for each in self.companions if each.loop_thread.loop is not None]
        if running and not alone:
            return running[0].claim(running[0].others)
        limit = _most_loops()
        companion = min(
            self.companions[:limit],
            key=lambda each: (len(each.threads), each.loop_thread.loop is None),
            default=None,
        )
        if companion is None or (companion.threads and alone and len(self.companions) < limit):
            companion = _Companion(f"shardpool-loop-{len(self.companions)}", self._lock)
            self.companions.append(companion)
        return companion.claim(companion.threads if alone else companion.others)

    def claim(self, alone: bool) -> Claim:
        """A claim on a loop that runs. In a shortage of threads or descriptors, it is shared."""
        if threads.exiting:
            raise RuntimeError("no thread can start: the interpreter is ending")
        claim = self._choose(alone)
        if not alone:
            claim.start()
        elif threads.unless_short(claim.start) is None:
            return self.claim(False)
        return claim


_registry = PerProcess(_Registry)


def _most_loops() -> int:
    descriptors = os.sysconf("SC_OPEN_MAX") if os.name == "posix" else -1
    return _max_loops if descriptors < 0 else min(_max_loops, descriptors // _DESCRIPTORS_EACH or 1)


def new_loop_thread(name: str) -> LoopThread:
    """A loop, not yet started, that is its own thread's companion."""
    return LoopThread(name, _bind)


def _bind(loop_thread: LoopThread) -> None:
    _registry().local.claim = Claim(loop_thread)


def set_max_loops(limit: int) -> None:
    """Set how many companion loops may be started before threads share them. The default is 64.

    Each loop costs a thread and three descriptors, and loops never take more than a quarter of the
    process's limit on descriptors. Threads that already have a loop keep it, and the loops of
    `ThreadPool` workers do not count.
    """
    global _max_loops
    _max_loops = count("the limit of set_max_loops()", limit, least=1)


def companion_claim() -> Claim:
    """The calling thread's claim, on a loop that runs. On a loop's own thread, on that loop."""
    registry = _registry()
    if (claim := registry.local.claim) is None:
        # A finalizer may claim one for this thread in the meantime.
        claim = vars(registry.local).setdefault("claim", registry.claim(True))
    claim.start()
    return claim


def companion_loop() -> asyncio.AbstractEventLoop:
    return companion_claim().start()


def current_companion_loop() -> asyncio.AbstractEventLoop | None:
    """The calling thread's loop, if it has one that is started."""
    loop_thread = current_loop_thread()
    return loop_thread.loop if loop_thread else None


def current_loop_thread() -> LoopThread | None:
    """What runs the calling thread's loop, if it has been given one."""
    claim = _registry().local.claim
    return claim.loop_thread if claim else None


def shared_claim() -> Claim:
    """A claim on some companion that is not the thread's own, so it may ask even as it ends."""
    return _registry().claim(False)


def claim_for_timers() -> Claim:
    """The calling thread's; but in a subinterpreter, one that ends with the timers."""
    return shared_claim() if threads.in_subinterpreter else companion_claim()


def stop_companions() -> None:
    for companion in _registry().companions:
        companion.loop_thread.stop_soon()


@contextmanager
def private_loop(loop_thread: LoopThread) -> Iterator[None]:
    """Make `loop_thread` the calling thread's companion for the block, and then stop it."""
    registry = _registry()
    _bind(loop_thread)
    try:
        yield
    finally:
        if registry is _registry():  # else the block forked, and the loop is the parent's
            registry.local.claim = None
            loop_thread.stop()
