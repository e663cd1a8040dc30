"""How an adapter learns that an event loop has closed, and will return nothing that it borrowed."""

import asyncio
import weakref
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextvars import Context

from shardpool.adapters import PerProcess

_RENEWAL = 60.0
"""Seconds for which a loop keeps the timer of a pool that has been dropped."""


class LoopWatch:
    """Calls the method `closed(loop)`, which it holds weakly, from a watched loop's `close()`.

    A loop gives one sign of closing: it drops its timers. So the call comes from a finalizer.
    """

    def __init__(self, closed: Callable[[AbstractEventLoop], object]) -> None:
        self.closed = weakref.WeakMethod(closed)
        # The ids of loops. Each is added on its loop, and removed once that has closed.
        self.watched = PerProcess(set[int])

    def running_loop(self) -> AbstractEventLoop:
        """Give the running loop, and watch it."""
        loop = asyncio.get_running_loop()
        if id(loop) not in (watched := self.watched()):
            watched.add(id(loop))
            _Timer(self, loop).renew()
        return loop


class _Timer:
    """Only its loop refers to it."""

    def __init__(self, watch: LoopWatch, loop: AbstractEventLoop) -> None:
        self._watch, self._loop = watch, loop

    def renew(self) -> None:
        if self._watch.closed() is not None:
            self._loop.call_later(_RENEWAL, self.renew, context=Context())

    def __del__(self) -> None:
        if (closed := self._watch.closed()) is not None:
            self._watch.watched().discard(id(self._loop))
            closed(self._loop)
