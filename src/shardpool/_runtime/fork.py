"""One `Process` has all that a forked child must not use, and a child replaces it whole.

A fork made in C, as uWSGI's is, runs none of Python's fork hooks. So nothing here waits to be told
of a fork: a process's *mark* reads as false in its children, where the first call of
`this_process()` makes the next `Process`. Keep state in a `PerProcess`, and it is replaced too.
"""

import ctypes
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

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
    if sys.platform == "linux":
        page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        # Some emulators accept any advice, even nonsense, and ignore it.
        if _accepts(page, _MADV_WIPEONFORK) and not _accepts(page, -1):
            page[0] = 1
            return memoryview(page)
    return _PidMark() if hasattr(os, "fork") else b"\1"


def _accepts(page: Any, advice: int) -> bool:
    with suppress(OSError):
        page.madvise(advice)
        return True
    return False


def keep_forever(inherited: object) -> None:
    """Never finalize `inherited` or anything it refers to, not even at exit.

    A forked child shares its parent's sockets and selectors. Finalizing one there could end the
    parent's session, or stop the parent's loop from waking.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class Process:
    def __init__(self) -> None:
        self.mark = _new_mark()
        # Never finalized in a child, in a cycle or at exit. Each change is one atomic call.
        self.kept: set[object] = set()
        # Empty here. In a child's copy, its threads agree on one entry by `setdefault`.
        self.children: dict[int, Process] = {}
        self._lock = threading.RLock()  # guards the next two
        self._hooks = deque(_hooks)  # each is removed once it has finished
        self._in_hook = False
        keep_forever(self)

    @locked
    def take_over(self) -> None:
        """In a child: run the hooks, while its other threads wait."""
        global _process
        if not self._in_hook:  # else a hook, or a finalizer inside one, is asking
            try:
                self._in_hook = True
                while self._hooks:
                    self._hooks[0]()
                    self._hooks.popleft()
                _process = self
            finally:
                self._in_hook = False


def this_process() -> Process:
    if not (process := _process).mark[0]:
        process = process.children.setdefault(os.getpid(), Process())
        process.take_over()
    return process


def process_mark() -> Mark:
    """A value whose item 0 is true in this process, and false in any child, however it was forked.

    Each call gives its own, so threads that keep one each share nothing when they read it.
    """
    mark = this_process().mark
    return memoryview(mark) if isinstance(mark, memoryview) else mark


def in_forked_child(hook: Callable[[], object]) -> None:
    """Have every child call `hook` before it uses a pool, for what cannot wait until it is needed.

    A hook must never change a dict or set that threads contend for. Without the GIL, the fork may
    come just as its lock is handed to a thread that the child will not have.
    """
    _hooks.append(hook)


class PerProcess(Generic[T]):
    """Calling it gives this process's value, which `make` supplies on first need.

    It sees any fork, also one that runs no Python hooks. Once a child has called it, the
    inherited value is never finalized. Of two values that racing threads make, one is dropped.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[Process, tuple[Mark, T]] = {}  # each process adds one, atomically
        self._latest: tuple[Mark, T] | None = None  # within a process, every writer stores the same

    def __call__(self) -> T:
        if (latest := self._latest) is None or not latest[0][0]:
            if latest is not None:
                keep_forever(latest)
            process = this_process()
            latest = self._latest = self._values.setdefault(process, (process.mark, self._make()))
        return latest[1]


class OnCollect:
    """Calls back when it is collected; in a `threading.local`, that is when its thread ends.

    It stays silent in a forked child, which collects other threads' locals before any fork hook
    runs, and at interpreter exit, when a frozen daemon thread may hold any lock.
    """

    __slots__ = ("_callback", "_mark", "__weakref__")

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._mark = this_process().mark

    # The default is bound here because module globals may be gone at exit.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and getattr(self, "_mark", b"\0")[0]:
            self._callback()


_hooks: list[Callable[[], object]] = []  # appended to at import
_process = Process()  # replaced by a child's `take_over`

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=this_process)
