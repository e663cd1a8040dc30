"""Keeps the threads that a child loses in a fork made in C from crashing its interpreter.

After `os.fork()` the interpreter forgets the other threads. After a fork made in C it does not, and
it keeps two kinds of pointer into their stacks, which the C library hands to the child's new
threads. An application that has no threads of its own is safe but for ours, so we clear both:

- From 3.13, the table of threads that wait for a lock.
- From 3.14 without the GIL, each thread's innermost frame, which the collector follows.
"""

import ctypes
import functools
import gc
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..threads import KNOWN_INTERPRETER
from .process import in_forked_child, this_process

_WORD = ctypes.sizeof(ctypes.c_void_p)
_C_LIBRARY = ctypes.CDLL(None) if sys.platform == "linux" else None
_FRAMES_ARE_FOLLOWED = (
    KNOWN_INTERPRETER
    and sys.version_info >= (3, 14)
    and bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    and hasattr(os, "fork")
)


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


@functools.cache  # to do it twice, in a race, is harmless
def _install() -> None:
    if KNOWN_INTERPRETER and sys.platform == "linux":
        with suppress(AttributeError):  # before 3.13, or in a C library that reuses no stack
            register = getattr(_C_LIBRARY, "__register_atfork")
            register(None, None, ctypes.pythonapi._PyParkingLot_AfterFork, None)
    if _FRAMES_ARE_FOLLOWED:
        gc.callbacks.append(_clear_lost_frames)


def _find_innermost_frame() -> int | None:
    """The address of that field of this thread's state. No offset is assumed: it is looked for."""
    state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
    word_at = ctypes.c_void_p.from_address
    frame = word_at(id(sys._getframe()) + object.__basicsize__ + _WORD).value  # its `f_frame`
    for address in range(state, state + 16 * _WORD, _WORD):
        if word_at(address).value == frame:
            return address
    return None


def _clear_lost_frames(*_: object) -> None:
    threads = _threads
    if not threads.mark[0] and not threads.python_forks:  # after those, the states are freed
        own = _find_innermost_frame()  # one of ours may have been the thread that forked
        for address in filter(lambda address: address != own, threads.frames):
            ctypes.c_void_p.from_address(address).value = None


def _renew() -> None:
    global _threads
    _clear_lost_frames()
    _threads = _Threads()


def _before_python_fork() -> None:
    this_process()
    _threads.python_forks.append(None)


if _FRAMES_ARE_FOLLOWED:
    in_forked_child(_renew)
    os.register_at_fork(
        before=_before_python_fork, after_in_parent=lambda: _threads.python_forks.pop()
    )
