"""The cancellation of a running job, which a thread pool asks for and a connection pool acts on.

Nothing here takes a lock, so a signal handler or a finalizer may cancel. Each side writes before it
reads what the other writes, and a callback belongs to whoever pops it.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar

__all__ = ["Cancellation", "CancelledError", "cancelled", "current", "of_task", "of_thread"]

log = logging.getLogger("shardpool")


class Cancellation:
    """Whether some work has been told to stop. A wait that it ends raises `CancelledError`.

    It is cancelled with its `parent`, until `detach`.
    """

    __slots__ = (
        "cancelled",
        "interrupted",
        "ended",
        "at_end",
        "_parent",
        "_children",
        "_callbacks",
    )

    def __init__(self, parent: "Cancellation | None" = None) -> None:
        self.cancelled = False  # only ever set
        # Set by a pool before it cancels a query of this job's, whose error is then no failure.
        self.interrupted = False
        self.ended = False  # its function has returned; set by its thread
        self.at_end: list[Callable[[], object]] = []  # anyone appends, and then reads `ended`
        self._parent = parent
        self._children: set[Cancellation] = set()
        self._callbacks: dict[Callable[[], object], bool] = {}
        if parent is not None:
            parent._children.add(self)
            if parent.cancelled:
                self.cancelled = True

    def detach(self) -> None:
        if (parent := self._parent) is not None:
            self._parent = None
            parent._children.discard(self)

    def end(self) -> None:
        """On its thread, as its function ends: wait until no cancel of its can strike the next."""
        self.ended = True
        for wait in self.at_end:
            wait()

    def add_callback(self, callback: Callable[[], object]) -> None:
        """Have it called once: by the thread that cancels, or now. It must not block."""
        self._callbacks[callback] = True
        if self.cancelled:
            self._call_back(callback)

    def remove_callback(self, callback: Callable[[], object]) -> bool:
        """Return True if it will never be called, and False if it has been or is about to be."""
        return self._callbacks.pop(callback, False)

    def cancel(self) -> None:
        """All are marked before any is called back, so a thread that is freed starts no other."""
        tree = [self]
        for each in tree:
            each.cancelled = True
            tree += each._children.copy()
        for each in tree:
            for callback in each._callbacks.copy():
                each._call_back(callback)
        for each in tree:
            each.stop()

    def stop(self) -> None:
        """What a subclass does each time that it is cancelled."""

    def _call_back(self, callback: Callable[[], object]) -> None:
        try:
            if self.remove_callback(callback):
                callback()
        except Exception as error:
            log.error("cancelling a job raised %s", type(error).__name__)


class _OfThread(threading.local):
    # Set by each thread of a thread pool. They give its job: if that can be cancelled, and always.
    find: Callable[[], Cancellation | None] | None = None
    job: Callable[[], Cancellation | None] | None = None


of_thread = _OfThread()
of_task: ContextVar[Cancellation | None] = ContextVar("shardpool_cancellation", default=None)


def current() -> Cancellation | None:
    """That of the calling job, function or coroutine. None if nothing can cancel the caller."""
    find = of_thread.find
    return (find and find()) or of_task.get()


def cancelled() -> bool:
    """Whether the calling job has been told to stop, by its group or its `map`.

    A function that runs for long should ask now and then. Outside a job it is False.
    """
    cancellation = current()
    return cancellation is not None and cancellation.cancelled
