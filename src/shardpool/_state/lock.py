"""The pool's lock, made safe against the three things that strike in the middle of a call.

Finalizers: one that re-enters any pool from inside a lock is put off until that lock is released.
Signals: a handler may raise at any point in the main thread, so a `shield` runs its transitions
on another. Forks and interpreter exit: the lock's holder may be gone, so transitions do nothing.
"""

import logging
import sys
import threading
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

from .._runtime.process import in_forked_child, keep_forever, this_process

locking: dict[int, list[Callable[[], object]]] = {}
"""The threads that are inside a pool's lock, and what each must do on leaving. Each writes its own.

It is one table for all pools, so that no thread ever holds two of their locks. A forked child
replaces it, so reach it as `lock.locking`.
"""


def _renew_locking() -> None:
    global locking
    keep_forever(locking)
    locking = {}


in_forked_child(_renew_locking)


def put_off(call: Callable[..., object], *args: object) -> bool:
    """If this thread is inside a pool's lock, queue the call for when it leaves, and say so."""
    queue = locking.get(get_ident())
    if queue is not None:
        queue.append(partial(call, *args))
    return queue is not None


def _finish_intruder(call: Callable[[], object]) -> None:
    """Make a call that was put off. Its error is no concern of the call that it interrupted."""
    try:
        call()
    except Exception as error:
        logging.getLogger("shardpool").warning(
            "a finalizer's call to a pool raised %s", type(error).__name__, extra={"error": error}
        )


class Guard:
    def __init__(self, finish: Callable[[], None], shield: Callable[..., Any] | None) -> None:
        self._finish = finish  # ends every transition, still under the lock
        self._shield = shield
        self._main = threading.main_thread().ident if shield else None
        self.mark = this_process()
        self._is_finalizing = sys.is_finalizing  # module globals may be gone at exit
        self._lock = threading.Lock()
        self._effects: list[Callable[[], object]] = []  # of the transition that holds the lock

    def defunct(self) -> bool:
        """Whether this is a forked child's copy, or the interpreter is exiting."""
        return self._is_finalizing() or not self.mark[0]

    def later(self, effect: Callable[[], object]) -> None:
        """From a transition: do this once the lock is released. It must not block."""
        self._effects.append(effect)

    def run(self, transition: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Run a transition and its effects. Gives None if it is put off or skipped."""
        if self.defunct():
            return None
        thread = get_ident()
        if thread in locking:
            put_off(self.run, transition, args)
            return None
        if thread == self._main and self._shield is not None:
            return self._shield(self._run, transition, args)
        return self._run(transition, args)

    def _run(self, transition: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        thread = get_ident()
        effects: list[Callable[[], object]] = []
        intruders: list[Callable[[], object]] = []
        try:
            locking[thread] = intruders
            with self._lock:
                self._effects = effects
                result = transition(*args)
                self._finish()
                return result
        finally:
            locking.pop(thread, None)
            effects.reverse()
            while effects:
                effects.pop()()
            while intruders:  # last, since these may call a manager
                _finish_intruder(intruders.pop(0))
