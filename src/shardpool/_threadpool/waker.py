"""Sleeping until rung, in ways that a signal handler may interrupt or re-enter."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any


class QueueWaker(SimpleQueue[None]):
    """One thread sleeps on it, and anyone rings. A ring that comes early is kept."""

    __slots__ = ()

    def ring(self, _future: object = None) -> None:
        self.put(None)

    add_result = add_exception = add_cancelled = ring  # what a future calls on its waiters

    def sleep(self, deadline: float | None = None) -> bool:
        """Return False at the deadline, and True if it was rung."""
        if (timeout := time_left(deadline)) == 0:
            return False
        try:
            self.get(True, timeout)
        except Empty:
            return False
        return True


def deadline_in(timeout: float | None) -> float | None:
    return None if timeout is None else monotonic() + timeout


def time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - monotonic())


@contextmanager
def released(lock: Any) -> Iterator[None]:
    """Let go of an `RLock` for the block, however many times this thread holds it, if at all."""
    held = lock._release_save() if lock._is_owned() else None
    try:
        yield
    finally:
        if held is not None:
            lock._acquire_restore(held)
