"""Ends our threads with a subinterpreter, which aborts the process if any outlives it."""

import _thread
import atexit
import ctypes
import time

from . import threads
from .helpers import wake_helpers
from .loops import stop_companions
from .shield import stop_shield

LONGEST = 3.0
"""Seconds to wait for calls that are still running."""


def _is_main_interpreter() -> bool:
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p)
    ours, main = (pointer((f"PyInterpreterState_{x}", ctypes.pythonapi))() for x in ("Get", "Main"))
    return bool(ours == main)


def _end_threads() -> None:
    threads.exiting = True
    stop_companions()
    stop_shield()
    wake_helpers()
    deadline = time.monotonic() + LONGEST
    while _thread._count() and time.monotonic() < deadline:
        time.sleep(0.001)
    time.sleep(0.01)  # a thread is no longer counted a moment before it has gone


def end_threads_with_interpreter() -> None:
    if not _is_main_interpreter():
        atexit.register(_end_threads)
