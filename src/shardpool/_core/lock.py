"""The pool's lock, made safe against the three things that strike in the middle of a call.

Finalizers: one that re-enters any pool from inside a lock is put off until that lock is released.
Signals: a handler may raise at any point in the main thread, so a `shield` runs its steps on
another. Forks and interpreter exit: the lock's holder may be gone, so steps do nothing.
"""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from threading import get_ident
from typing import Any, TypeVar

from .._runtime import threads
from .._runtime.fork import PerProcess, this_process

T = TypeVar("T")
_Calls = deque[Callable[[], object]]

log = logging.getLogger("shardpool")

locking = PerProcess(dict[int, _Calls])
"""The threads that are inside a pool's lock, and what each must do on leaving. Each writes its own.

It is one table for all pools, so that no thread ever holds two of their locks.
"""


def put_off(call: Callable[..., object], *args: object) -> bool:
    """If this thread is inside a pool's lock, queue the call for when it leaves, and say so."""
    calls = locking().get(get_ident())
    if calls is not None:
        calls.append(partial(call, *args))
    return calls is not None


def _make_all(calls: _Calls, what: str) -> None:
    """The error of one is no concern of the others, nor of the caller who happens to make them."""
    while calls:
        try:
            calls.popleft()()
        except Exception as error:
            log.warning("%s raised %s", what, type(error).__name__, extra={"error": error})
        except BaseException:
            _make_all(calls, what)
            raise


class PoolLock:
    def __init__(
        self, lock: AbstractContextManager[object], shield: Callable[..., Any] | None
    ) -> None:
        self.mark, self._locking = this_process().mark, locking()
        self._lock = lock
        self._shield = shield
        self._main = threading.main_thread().ident if shield else None  # rewritten by that thread
        # Module globals may be gone at exit.
        self._is_finalizing, self._exiting = sys.is_finalizing, threads.exiting
        self._effects: _Calls = deque()  # of the step that holds the lock

    def defunct(self) -> bool:
        """Whether this is a forked child's copy, or the interpreter is exiting."""
        return self._is_finalizing() or bool(self._exiting) or not self.mark[0]

    def later(self, effect: Callable[[], object]) -> None:
        """From a step: do this once the lock is released. It must not block."""
        self._effects.append(effect)

    def run(self, step: Callable[..., T], /, *args: object) -> T | None:
        """Run a step under the lock, and then its effects. None if it is put off or skipped."""
        if self.defunct() or put_off(self.run, step, *args):
            return None
        if get_ident() == self._main and self._shield is not None:
            return self._shield(self._run, step, args)  # type: ignore[no-any-return]
        return self._run(step, args)

    def unshielded(self, call: Callable[[], T]) -> T:
        """Make a call whose steps are not to wait for the shield."""
        if (main := self._main) != get_ident():
            return call()
        try:
            self._main = None
            return call()
        finally:
            self._main = main

    def _run(self, step: Callable[..., T], args: tuple[object, ...]) -> T:
        thread = get_ident()
        effects: _Calls = deque()
        intruders: _Calls = deque()
        try:
            self._locking[thread] = intruders
            with self._lock:
                self._effects = effects
                return step(*args)
        finally:
            self._locking.pop(thread, None)
            _make_all(effects, "waking a caller, or starting a pool's job,")
            _make_all(intruders, "a finalizer's call to a pool")  # last: these may call a manager
