"""Keeps our threads from harming a child that loses them in a fork made in C, as uWSGI's is.

Such a fork does not stop the other threads first, and the child's interpreter does not forget them.
An application that has no threads of its own is safe but for ours, so we see to three things:

- The child would wait for ever for a thread that was running Python. A server forks just after it
  has loaded the application, when a thread that has dialled for it is finishing. So the main thread
  lets ours fall asleep, which only a kernel with a `/proc` can tell.
- From 3.13, the table of threads that wait for a lock points into their stacks, which the C library
  hands to the child's new threads. We have it emptied.
- From 3.14 without the GIL, so do their innermost frames, which the collector follows. We clear
  those.
"""

import ctypes
import gc
import os
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial

from .fork import PerProcess, in_forked_child, this_process
from .threads import KNOWN_INTERPRETER

LONGEST = 0.1
"""Seconds to wait for threads that stay busy."""

_PAUSE = 0.00005
_WORD = ctypes.sizeof(ctypes.c_void_p)
_C_LIBRARY = ctypes.CDLL(None) if sys.platform == "linux" else None
_FRAMES_ARE_FOLLOWED = (
    KNOWN_INTERPRETER
    and sys.version_info >= (3, 14)
    and bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    and hasattr(os, "fork")
)

# The native ids of the threads that were last given work. Anyone appends, and the main thread pops.
# An empty list stands for threads that are starting, and fill it in one step.
_woken = PerProcess(lambda: deque[list[int]](maxlen=8))


def note_woken(ids: list[int]) -> None:
    _woken().append(ids)


def quiesce() -> None:
    """On the main thread: wait until the threads noted so far sleep, or have ended."""
    if threading.get_ident() != threading.main_thread().ident:
        return
    deadline = time.monotonic() + LONGEST
    for _ in range(len(_woken())):
        try:
            ids = _woken().popleft()
        except IndexError:  # a signal handler or a finalizer has been here meanwhile
            return
        while not ids and time.monotonic() < deadline:
            time.sleep(_PAUSE)
        wait_until_asleep(ids, deadline)


def wait_until_asleep(ids: Iterable[int], deadline: float | None = None) -> None:
    deadline = deadline or time.monotonic() + LONGEST
    while any(map(_runs, ids)) and time.monotonic() < deadline:
        time.sleep(_PAUSE)


def _runs(native_id: int) -> bool:
    opened: list[int] = []
    try:
        # In one call, so that no signal comes between the opening and the noting.
        opened.extend(map(os.open, [f"/proc/self/task/{native_id}/stat"], [os.O_RDONLY]))
        return os.read(opened[0], 64).rpartition(b")")[2].startswith((b" R", b" D"))
    except OSError as error:
        if error.errno is None:  # a signal handler's, such as a `TimeoutError`
            raise
        return False
    finally:
        for descriptor in opened:
            os.close(descriptor)


class _Threads:
    """The threads that we started in one process. Each change is one atomic call."""

    def __init__(self) -> None:
        self.mark = this_process().mark
        self.frames: set[int] = set()  # where the interpreter keeps each one's innermost frame
        self.python_forks: list[None] = []  # as its length, the calls of `os.fork` under way


_threads = _Threads()  # replaced by the fork hook


@contextmanager
def safe_to_lose() -> Iterator[None]:
    """Decorate the function that is the whole life of one of our threads."""
    _install()
    if not _FRAMES_ARE_FOLLOWED or (address := _find_innermost_frame()) is None:
        yield
        return
    frames = _threads.frames
    frames.add(address)
    try:
        yield
    finally:
        frames.discard(address)


@cache  # to do it twice, in a race, is harmless
def _install() -> None:
    if KNOWN_INTERPRETER and sys.platform == "linux":
        with suppress(AttributeError):  # before 3.13, or in a C library that reuses no stack
            register = getattr(_C_LIBRARY, "__register_atfork")
            register(None, None, ctypes.pythonapi._PyParkingLot_AfterFork, None)
    if _FRAMES_ARE_FOLLOWED:
        _clear_lost_frames(os.getpid())
        gc.callbacks.append(partial(getattr, _Collections(_clear_lost_frames, iter(os.getpid, 0))))


def _find_innermost_frame() -> int | None:
    """The address of that field of this thread's state. No offset is assumed: it is looked for."""
    state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
    word_at = ctypes.c_void_p.from_address
    frame = word_at(id(sys._getframe()) + object.__basicsize__ + _WORD).value  # its `f_frame`
    for address in range(state, state + 16 * _WORD, _WORD):
        if word_at(address).value == frame:
            return address
    return None


class _Collections(map):  # type: ignore[type-arg]
    """Takes a step as a collection starts, when the collector calls `getattr(self, "start", info)`.

    A child may collect before it calls us, so the callback must be in place before the fork. It is
    made of C calls alone, because a signal handler would run in Python code, and the collector
    would swallow its `KeyboardInterrupt`.
    """

    start = property(next)


@lru_cache(maxsize=1)  # so it runs once in each process
def _clear_lost_frames(_pid: int) -> None:
    threads = _threads
    if not threads.mark[0] and not threads.python_forks:  # after those, the states are freed
        own = _find_innermost_frame()  # one of ours may have been the thread that forked
        for address in filter(lambda address: address != own, threads.frames):
            ctypes.c_void_p.from_address(address).value = None


def _renew() -> None:
    global _threads
    _clear_lost_frames(os.getpid())
    _threads = _Threads()


def _before_python_fork() -> None:
    this_process()
    _threads.python_forks.append(None)


if _FRAMES_ARE_FOLLOWED:
    in_forked_child(_renew)
    os.register_at_fork(
        before=_before_python_fork, after_in_parent=lambda: _threads.python_forks.pop()
    )
