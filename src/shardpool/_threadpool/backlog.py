"""`max_queue`: the jobs that wait to start, and the callers who wait for room among them."""

import threading

from .future import JobFuture
from .scope import Scope
from .settings import Settings
from .waker import QueueWaker, released


class Backlog:
    """Guarded by the scheduler's lock."""

    def __init__(self, limit: int, settings: Settings, lock: threading.RLock) -> None:
        self._limit = limit
        self._settings = settings
        self._lock = lock
        self._jobs: set[object] = set()
        self._blocked: list[QueueWaker] = []  # the oldest is rung, and rings the next as it leaves

    def applies_to(self, job: JobFuture) -> bool:
        """Without `max_tasks`, a coroutine has nothing to wait for."""
        return not job.is_coroutine or self._settings.max_tasks is not None

    def add(self, job: JobFuture) -> None:
        if self.applies_to(job) and job.unstarted:  # else `discard` may have come already
            self._jobs.add(job)

    def discard(self, job: object) -> None:
        self._jobs.discard(job)
        self.ring()

    def ring(self) -> None:
        if self._blocked and self._may_pass():
            for waker in self._blocked[:1]:
                waker.ring()

    def wait_for_room(self, deadline: float | None, scope: Scope | None) -> bool:
        """Return False at the deadline, and True once there is room or no more need of it."""
        if self._may_pass():
            return True
        waker = QueueWaker()
        try:
            self._blocked.append(waker)
            if scope is not None:
                scope.add_callback(waker.ring)
            while not self._may_pass() and not (scope and scope.cancelled):
                with released(self._lock):
                    rung = waker.sleep(deadline)
                if not rung:
                    return self._may_pass()
            return True
        finally:
            if scope is not None:
                scope.remove_callback(waker.ring)
            if waker in self._blocked:
                self._blocked.remove(waker)
            self.ring()

    def _may_pass(self) -> bool:
        return len(self._jobs) < self._limit or self._settings.closed
