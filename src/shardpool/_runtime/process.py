"""What outlives its context: objects inherited through a fork, and finalizers.

A fork made in C, as uWSGI's is, runs none of Python's fork hooks. So nothing here waits to be told
of a fork. Each process has a *mark*, which reads as false in its children, and the first call of
`this_process()` in a child renews what the child inherited.
"""

import ctypes
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import ClassVar, Generic, Protocol, TypeVar

from .locked import locked

T = TypeVar("T")

_MADV_WIPEONFORK = 18  # Linux 4.14. The `mmap` module has no name for it.


class Mark(Protocol):
    """`mark[0]` is true in the process that made it, and false in every child."""

    def __getitem__(self, index: int, /) -> int: ...


class _PidMark:
    """Costs a system call to read, so it serves only where the kernel cannot wipe a page."""

    def __init__(self) -> None:
        self._getpid = os.getpid  # module globals may be gone at exit
        self._pid = os.getpid()

    def __getitem__(self, index: int) -> int:
        return self._getpid() == self._pid


def _new_mark() -> Mark:
    if not hasattr(os, "fork"):
        return b"\1"
    if sys.platform != "linux":
        return _PidMark()
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    try:
        page.madvise(_MADV_WIPEONFORK)
    except OSError:
        return _PidMark()
    page[0] = 1
    keep_forever(mark := memoryview(page))  # or the collector could release it before its readers
    return mark


class _Renewal:
    """One child's run through the hooks. Its threads take turns, under `_lock`."""

    # Empty but while a child is renewing. Its threads agree on one entry by `setdefault`.
    by_pid: ClassVar[dict[int, "_Renewal"]] = {}

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._mark = _new_mark()
        self._hooks = deque(_hooks)  # each is removed once it has finished
        self._running = False

    @locked
    def finish(self) -> Mark:
        global _mark, _pid
        if _mark[0]:
            return _mark
        if not self._running:  # else a hook, or a finalizer inside one, is asking
            try:
                self._running = True
                while self._hooks:
                    self._hooks[0]()
                    self._hooks.popleft()
                _mark, _pid, _Renewal.by_pid = self._mark, os.getpid(), {}
            finally:
                self._running = False
        return self._mark


def this_process() -> Mark:
    """This process's mark. Call it before reading anything that a fork hook replaces."""
    if _mark[0]:
        return _mark
    return _Renewal.by_pid.setdefault(os.getpid(), _Renewal()).finish()


def process_mark() -> Mark:
    """A value whose item 0 is true in this process, and false in any child, however it was forked.

    Each call gives its own, so threads that keep one each share nothing when they read it.
    """
    mark = this_process()
    return memoryview(mark) if isinstance(mark, memoryview) else mark


def in_forked_child(hook: Callable[[], object]) -> None:
    """Have every forked child call `hook`, before any of its threads gets past `this_process()`.

    A hook must replace, and never clear, a dict or set that threads contend for. Without the GIL,
    the fork may come just as its lock is handed to a thread that the child will not have.
    """
    _hooks.append(hook)


def _after_python_fork() -> None:
    if isinstance(_mark, memoryview) and _pid != os.getpid():
        _mark[0] = 0  # some emulators accept the advice to wipe, and ignore it
    this_process()


def keep_forever(inherited: object) -> None:
    """Never finalize `inherited` or anything it refers to, not even at exit.

    A forked child shares its parent's sockets and selectors. Finalizing one there could end the
    parent's session, or stop the parent's loop from waking.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class PerProcess(Generic[T]):
    """Calling it gives this process's value, which `make` supplies on first need.

    It sees any fork, also one that runs no Python hooks. Once a child has called it, the
    inherited value is never finalized. Of two values that racing threads make, one is dropped.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # By the id of a mark, which each entry keeps alive. Each process adds one, atomically.
        self._values: dict[int, tuple[Mark, T]] = {}
        self._latest: tuple[Mark, T] | None = None  # within a process, every writer stores the same

    def __call__(self) -> T:
        if (latest := self._latest) is None or not latest[0][0]:
            if latest is not None:
                keep_forever(latest)
            mark = this_process()
            latest = self._latest = self._values.setdefault(id(mark), (mark, self._make()))
        return latest[1]


class OnCollect:
    """Calls back when it is collected; in a `threading.local`, that is when its thread ends.

    It stays silent in a forked child, which collects other threads' locals before any fork hook
    runs, and at interpreter exit, when a frozen daemon thread may hold any lock.
    """

    __slots__ = ("_callback", "_pid", "__weakref__")

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._pid = os.getpid()

    def __del__(
        self,
        # Bound here because module globals may be gone at exit.
        getpid: Callable[[], int] = os.getpid,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        if not is_finalizing() and getattr(self, "_pid", None) == getpid():
            self._callback()


_hooks: list[Callable[[], object]] = []  # appended to at import
_mark, _pid = _new_mark(), os.getpid()  # replaced by a child's `_Renewal`

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_python_fork)
