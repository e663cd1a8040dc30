"""A `concurrent.futures.Future` that is cheap to make, and whose cancellation can reach a task.

A stock future spends most of its time building and entering a `threading.Condition`. This one keeps
the stock state machine and fields, which `wait` and `as_completed` read, on a lighter condition.
"""

import logging
import threading
from _thread import RLock
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from typing import Any

log = logging.getLogger("shardpool")


class _Latch(RLock):  # type: ignore[misc]
    """As much of a condition as a future uses: it is notified once, when the future settles."""

    _sleepers: tuple[threading.Lock, ...] = ()  # guarded by this lock

    def wait(self, timeout: float | None = None) -> None:
        if timeout is not None and timeout <= 0:
            return
        gate = threading.Lock()
        gate.acquire()
        self._sleepers += (gate,)
        try:
            self.release()
            gate.acquire(True, -1 if timeout is None else timeout)
        finally:
            self.acquire()
            if self._sleepers:
                self._sleepers = tuple(other for other in self._sleepers if other is not gate)

    def notify_all(self) -> None:
        if sleepers := self._sleepers:
            self._sleepers = ()
            for gate in sleepers:
                gate.release()


class JobFuture(Future[Any]):
    """The outcome of one job. That of a coroutine stays pending, so cancellable, until it ends."""

    # Tells the job's loop of a cancellation. Set before the future can be cancelled, and taken
    # under `_condition`.
    on_cancel: Callable[["JobFuture"], None] | None = None

    def __init__(self) -> None:
        self._condition = _Latch()  # type: ignore[assignment]
        self._state = PENDING
        self._result = None
        self._exception = None
        self._waiters = []
        self._done_callbacks: list[Callable[[Future[Any]], object]] = []

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        with self._condition:
            on_cancel, self.on_cancel = self.on_cancel, None
        if on_cancel is not None:
            on_cancel(self)
        return True

    def reopen(self) -> None:
        """Go back from running to pending: the function has turned out to be a coroutine."""
        with self._condition:
            self._state = PENDING

    def fail_unstarted(self, error: BaseException) -> None:
        if self.set_running_or_notify_cancel():
            self.set_exception(error)

    def cancel_and_notify(self) -> None:
        """Cancel, and tell `wait` and `as_completed`, which `cancel` alone does not."""
        try:
            super().cancel()
        finally:
            self.set_running_or_notify_cancel()


def log_escaped(error: BaseException) -> None:
    """Report what a done callback raised past the future, which catches only `Exception`."""
    log.error("settling a thread pool's future raised %s", type(error).__name__)
