"""Replaces the lock under which SQLAlchemy sets up a first connection: that serves one loop."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from shardpool.adapters import PerProcess
from shardpool.integrations._loop_watch import LoopWatch

_POLL = 0.002

_MOST_CANCELLATIONS = 100
"""Each wait on a task's way out takes one more."""


class AnyLoopLock:
    """Taken in a greenlet, where `sleep` lets the loop run."""

    def __init__(self, sleep: Callable[[float], None]) -> None:
        self._sleep = sleep
        self._lock = PerProcess(threading.Lock)
        self._holder: asyncio.Task[Any] | None = None  # written under `_lock`
        self._loops = LoopWatch(self._unwind_holder)

    def __enter__(self) -> None:
        self._loops.running_loop()
        while not self._lock().acquire(blocking=False):
            self._sleep(_POLL)
        self._holder = asyncio.current_task()

    def __exit__(self, *exc_info: object) -> None:
        self._holder = None
        self._lock().release()

    def _unwind_holder(self, loop: asyncio.AbstractEventLoop) -> None:
        """Cancel a holder whose loop has closed. Only then will SQLAlchemy repeat the set-up."""
        holder = self._holder
        if holder is None or holder.get_loop() is not loop or not self._lock().locked():
            return
        coroutine: Any = holder.get_coro()
        for _ in range(_MOST_CANCELLATIONS):
            try:
                coroutine.throw(asyncio.CancelledError())
            except (asyncio.CancelledError, Exception):
                return
