"""Lets the pool's threads fall asleep before the main thread goes on, in case it is about to fork.

A fork made in C, as uWSGI's is, does not stop the other threads first. If one was running Python,
the child's interpreter waits for it for ever. A server forks just after it has loaded the
application, which is just when a thread that has dialled for it is finishing. Only the kernel can
say that a thread sleeps, so this works only where there is a `/proc`.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterable

from .process import PerProcess

LONGEST = 0.1
"""Seconds to wait for threads that stay busy."""

_PAUSE = 0.00005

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
