"""Which event loop serves which thread.

A thread keeps one companion loop for as long as it lives. Shared companions start on first need and
never stop; a thread pool's worker has a private one instead. A forked child starts with none.

A finalizer or a signal handler may enter or abandon these calls at any point: the lock is
re-entrant, nothing waits while holding it, and each step under it leaves a usable state.
"""

import asyncio
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from .._config import count
from .background import shielded
from .locked import locked
from .loop_thread import LoopThread
from .process import in_forked_child, this_process

_max_loops = 64  # written by `set_max_loops`; a stale read does no harm


class _Claim:
    """A thread's hold on its loop. Only its `threading.local` keeps it, so it ends with it."""

    __slots__ = ("loop_thread", "__weakref__")

    def __init__(self, loop_thread: LoopThread) -> None:
        self.loop_thread = loop_thread


class _Companion:
    __slots__ = ("loop_thread", "claims")

    def __init__(self, number: int) -> None:
        self.loop_thread = new_loop_thread(f"shardpool-loop-{number}")
        # Added to under the registry's lock. A dying claim discards itself in one atomic call.
        self.claims: set[weakref.ref[_Claim]] = set()


class _Local(threading.local):
    claim: _Claim | None = None


class _Registry:
    """The companions of one process."""

    def __init__(self) -> None:
        self.local = _Local()
        self._lock = threading.RLock()
        # Only grows, under `_lock`. The first is there from the start, so it is read without.
        self.companions = [_Companion(0)]

    @locked
    def claim(self) -> _Claim:
        """Give the calling thread a free companion, else a new one, else the least used."""
        companion = min(self.companions[:_max_loops], key=lambda each: len(each.claims))
        if companion.claims and len(self.companions) < _max_loops:
            companion = _Companion(len(self.companions))
            self.companions.append(companion)
        claim = _Claim(companion.loop_thread)
        companion.claims.add(weakref.ref(claim, companion.claims.discard))
        # A finalizer may have claimed one for this thread in the meantime.
        settled: _Claim = vars(self.local).setdefault("claim", claim)
        return settled


def new_loop_thread(name: str) -> LoopThread:
    """A loop, not yet started, that is its own thread's companion."""
    return LoopThread(name, _bind)


def _bind(loop_thread: LoopThread) -> None:
    _own_registry().local.claim = _Claim(loop_thread)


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

    Each loop costs a thread and three descriptors. Threads that already have a loop keep it, and
    the loops of `ThreadPool` workers do not count.
    """
    global _max_loops
    _max_loops = count("the limit of set_max_loops()", limit, least=1)


def _start(loop_thread: LoopThread) -> asyncio.AbstractEventLoop:
    if loop_thread.loop is None and threading.get_ident() == threading.main_thread().ident:
        # Making a loop takes logging's lock, which a signal could leave held on 3.14.
        shielded(loop_thread.start)
    return loop_thread.start()


def companion_loop() -> asyncio.AbstractEventLoop:
    """The calling thread's loop, started if need be. On a loop's own thread, that loop."""
    registry = _own_registry()
    claim = registry.local.claim or registry.claim()
    return _start(claim.loop_thread)


def current_companion_loop() -> asyncio.AbstractEventLoop | None:
    """The calling thread's loop, if it has one that is started."""
    loop_thread = current_loop_thread()
    return loop_thread.loop if loop_thread else None


def current_loop_thread() -> LoopThread | None:
    """What runs the calling thread's loop, if it has been given one."""
    claim = _own_registry().local.claim
    return claim.loop_thread if claim else None


def shared_loop() -> asyncio.AbstractEventLoop:
    """A loop that never stops. It claims nothing, so a thread may ask even as it ends."""
    return _start(_own_registry().companions[0].loop_thread)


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
