"""Ends our threads with a subinterpreter, which aborts the process if any outlives it."""

import _thread
import atexit
import time

from . import threads
from .helpers import wake_helpers
from .loops.companions import stop_companions


def wait_for_threads(longest: float) -> None:
    """In a subinterpreter, give our threads that long to end."""
    if not threads.in_subinterpreter:
        return
    deadline = time.monotonic() + longest
    while _thread._count() and time.monotonic() < deadline:
        time.sleep(0.001)
    time.sleep(0.01)  # a thread is no longer counted a moment before it has gone


def _end_threads() -> None:
    threads.exiting.append(None)
    stop_companions()
    wake_helpers()
    wait_for_threads(3)


if threads.in_subinterpreter:
    atexit.register(_end_threads)
