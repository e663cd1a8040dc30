"""Which event loop serves which thread.

A thread keeps one companion loop for as long as it lives. A shared companion starts on first need,
and stops once it has had no claim and no task for a while. A thread pool's worker has a private one
instead. A forked child starts with none.

A finalizer or a signal handler may enter or abandon these calls at any point: the lock is
re-entrant, nothing waits while holding it, and each step under it leaves a usable state.
"""

import asyncio
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from time import monotonic

from ..._config import count
from .. import threads
from ..fork import OnCollect, in_forked_child, this_process
from ..fork.preload import preload
from ..locked import locked
from ..shield import shielded
from .thread import LoopThread

if sys.platform != "win32":
    import resource

preload()

LINGER = 0 if threads.in_subinterpreter else 3.0
"""Seconds for which a companion that nobody uses waits for a new thread."""

_TASK_POLL = 1.0  # seconds between looks at an unclaimed loop that is still in use
_DESCRIPTORS_FOR_EACH = 12  # a loop takes three, so loops leave three quarters of the limit alone

_max_loops = 64  # written by `set_max_loops`; a stale read does no harm


class Claim:
    """A hold on a loop, which runs for as long as this is kept."""

    __slots__ = ("loop_thread", "end")

    end: OnCollect  # unless the loop is private

    def __init__(self, loop_thread: LoopThread) -> None:
        self.loop_thread = loop_thread

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The loop, started if need be."""
        loop_thread = self.loop_thread
        if loop_thread.loop is None and threading.get_ident() == threading.main_thread().ident:
            # Making a loop takes logging's lock, which a signal could leave held on 3.14.
            shielded(loop_thread.start)
        return loop_thread.start()


class _Companion:
    def __init__(self, registry: "_Registry", number: int) -> None:
        self.number = number
        self.loop_thread = new_loop_thread(f"shardpool-loop-{number}")
        # Those of threads, which would rather not share, and all the rest. Each is added to under
        # the registry's lock, and a claim that ends removes itself in one atomic call.
        self.threads: set[object] = set()
        self.others: set[object] = set()
        self._registry = registry
        self._used_at = 0.0  # written by whoever ends a claim
        self._timer: asyncio.TimerHandle | None = None  # used only on the loop

    @property
    def claimed(self) -> bool:
        return bool(self.threads or self.others)

    def claim(self, claims: set[object]) -> Claim:
        claim, token = Claim(self.loop_thread), object()
        claim.end = OnCollect(lambda: self._unclaim(claims, token))
        claims.add(token)
        return claim

    def _unclaim(self, claims: set[object], token: object) -> None:
        self._used_at = monotonic()
        claims.discard(token)
        if not self.claimed and (loop := self.loop_thread.loop) is not None:
            with suppress(RuntimeError):  # it has stopped
                loop.call_soon_threadsafe(self._look_later, LINGER, context=Context())

    def _look_later(self, seconds: float) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._stop_if_unused)

    def _stop_if_unused(self) -> None:
        assert self._timer is not None
        self._timer.cancel()  # which lets go of us, whoever may still refer to it
        self._timer = None
        if self.claimed:
            return
        left = _TASK_POLL if self.loop_thread.in_use() else self._used_at + LINGER - monotonic()
        if left > 0:
            self._look_later(left)
        else:
            self._registry.retire(self)


class _Local(threading.local):
    claim: Claim | None = None


class _Registry:
    """The companions of one process."""

    def __init__(self) -> None:
        self.local = _Local()
        self._lock = threading.RLock()
        self.companions: tuple[_Companion, ...] = ()  # replaced whole, under the lock

    @locked
    def claim(self, alone: bool) -> Claim:
        """`alone`: a free companion, else a new one, else the least used. Otherwise any at all."""
        limit = min(_max_loops, _loops_within_descriptor_limit())
        running = [each for each in self.companions if each.loop_thread.loop is not None]
        if running and not alone:
            return running[0].claim(running[0].others)
        companion = min(self.companions[:limit], key=lambda each: len(each.threads), default=None)
        if companion is None or (companion.threads and alone and len(self.companions) < limit):
            taken = {each.number for each in self.companions}
            companion = _Companion(self, min(set(range(len(taken) + 1)) - taken))
            self.companions += (companion,)
        return companion.claim(companion.threads if alone else companion.others)

    @locked
    def retire(self, companion: _Companion) -> None:
        if not companion.claimed and companion in self.companions:
            self.companions = tuple(each for each in self.companions if each is not companion)
            companion.loop_thread.stop_soon()

    def started_claim(self, alone: bool) -> Claim:
        """A claim on a loop that runs. In a shortage of threads or descriptors, it is shared."""
        if threads.exiting:
            raise RuntimeError("no thread can start: the interpreter is ending")
        claim = self.claim(alone)
        try:
            _ = claim.loop
        except (OSError, RuntimeError) as error:
            del claim
            for companion in self.companions:
                if companion.loop_thread.loop is None:
                    self.retire(companion)
            if not (alone and threads.is_shortage(error)):
                raise
            return self.started_claim(False)
        return claim


def _loops_within_descriptor_limit() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft < 0 else max(1, soft // _DESCRIPTORS_FOR_EACH)


def new_loop_thread(name: str) -> LoopThread:
    """A loop, not yet started, that is its own thread's companion."""
    return LoopThread(name, _bind)


def _bind(loop_thread: LoopThread) -> None:
    _own_registry().local.claim = Claim(loop_thread)


_registry = _Registry()  # replaced only by the fork hook


def _forget_inherited() -> None:
    global _registry
    _registry = _Registry()


in_forked_child(_forget_inherited)


def _own_registry() -> _Registry:
    this_process()
    return _registry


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
    registry = _own_registry()
    if (claim := registry.local.claim) is None:
        # A finalizer may claim one for this thread in the meantime.
        claim = vars(registry.local).setdefault("claim", registry.started_claim(True))
    _ = claim.loop
    return claim


def companion_loop() -> asyncio.AbstractEventLoop:
    return companion_claim().loop


def current_companion_loop() -> asyncio.AbstractEventLoop | None:
    """The calling thread's loop, if it has one that is started."""
    loop_thread = current_loop_thread()
    return loop_thread.loop if loop_thread else None


def current_loop_thread() -> LoopThread | None:
    """What runs the calling thread's loop, if it has been given one."""
    claim = _own_registry().local.claim
    return claim.loop_thread if claim else None


def shared_claim() -> Claim:
    """A claim on some companion that is not the thread's own, so it may ask even as it ends."""
    return _own_registry().started_claim(False)


def claim_for_timers() -> Claim:
    """The calling thread's; but in a subinterpreter, one that ends with the timers."""
    return shared_claim() if threads.in_subinterpreter else companion_claim()


def stop_companions() -> None:
    for companion in _own_registry().companions:
        companion.loop_thread.stop_soon()


@contextmanager
def private_loop(loop_thread: LoopThread) -> Iterator[None]:
    """Make `loop_thread` the calling thread's companion for the block, and then stop it."""
    registry = _own_registry()
    _bind(loop_thread)
    try:
        yield
    finally:
        if registry is _own_registry():  # else the block forked, and the loop is the parent's
            registry.local.claim = None
            loop_thread.stop()
