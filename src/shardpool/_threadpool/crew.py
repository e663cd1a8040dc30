"""The worker threads, and the functions that wait for them.

A function never waits while a worker that may run it is free or could be started. A busy worker
takes its next function without the lock. Idle workers are woken one at a time, each waking the next
if work is left. After a burst a worker naps, and looks again unasked, so that whoever is submitting
pays for no wake-up. To wait for a result ends the nap.

Steps under the lock are ordered so that a signal between two of them costs at most a needless
wake-up.
"""

import threading
from collections import deque
from itertools import filterfalse
from time import monotonic
from typing import TYPE_CHECKING

from .._runtime.loops import private_loop
from .._runtime.lost_threads import safe_to_lose
from .task_limit import TaskLimit
from .threads import Job, Worker

if TYPE_CHECKING:
    from .workers import Workers

_BURST = 4  # jobs in a row
_NAP_PER_JOB = 0.000008  # seconds: about what a wake-up for each would have cost
_LONGEST_NAP = 0.001


class Crew:
    """The workers' lock guards every write, except pops from a queue, which anyone may make."""

    __slots__ = (
        "_workers", "_settings", "_lock", "_limit", "queue", "members", "ended", "can_grow",
        "_starting", "idle", "_called", "napping", "_nap_ends",
    )  # fmt: skip

    def __init__(self, workers: "Workers", lock: threading.RLock) -> None:
        self._workers = workers
        self._settings = settings = workers.settings
        self._lock = lock
        self._limit = None if settings.max_tasks is None else TaskLimit(settings.max_tasks)
        self.queue: deque[Job] = deque()
        self.members: dict[int, Worker] = {}  # only grows
        self.ended = 0  # of those
        self.can_grow = True  # until `staff` has found that every worker is started
        self._starting: set[Worker] = set()  # yet to look for their first function
        self.idle: dict[Worker, None] = {}  # the last to fall asleep comes last
        self._called: Worker | None = None  # woken for the queue, and yet to look at it
        self.napping: tuple[Worker, ...] = ()  # replaced whole
        self._nap_ends = 0.0

    # Finding workers, under the lock. One who is woken cannot look until it is released.

    def count_free(self) -> int:
        coming = len(self._starting) + len(self.napping) + (self._called is not None)
        return len(self.idle) + coming

    def has_free_worker(self) -> bool:
        return bool(self.idle or self._called or self.napping or self._starting)

    def staff(self, more: int) -> None:
        """See that a worker is on its way to the queue, and start one if there are too few."""
        if self.idle and self._called is None and not self.napping:
            worker = next(reversed(self.idle))
            worker.waker.put(None)
            self._called = worker
            self.idle.pop(worker, None)
        if self.can_grow and len(self.queue) + more > self.count_free():
            unstarted = filterfalse(self.members.__contains__, range(self._settings.size))
            if (index := next(unstarted, None)) is None:
                self.can_grow = False
            else:
                self.worker(index)

    def call(self, worker: Worker) -> None:
        """See that it looks at its inbox."""
        if worker in self.idle or worker.spares:
            worker.waker.put(None)
            self.idle.pop(worker, None)

    def worker(self, index: int) -> Worker:
        if index not in self.members:
            worker = Worker(self._workers, index, self._live, self._limit)
            worker.start()
            self._enlist(worker)
        return self.members[index]

    def _enlist(self, worker: Worker) -> bool:
        """Its own thread calls this too, as a signal may stop its starter. A finalizer may have
        started another with its index, and then it must end."""
        if worker.index not in self.members:
            self._starting.add(worker)
        if self.members.setdefault(worker.index, worker) is not worker:
            self._starting.discard(worker)
            return False
        return True

    # A worker's life. It gets no signals, so it may use a plain `with`.

    @safe_to_lose()
    def _live(self, worker: Worker) -> None:
        with self._lock:
            if not self._enlist(worker):
                return
        with private_loop(worker.loop_thread):
            self._workers.initialize(worker)
            with self._lock:
                worker.loop_queue.open()
            streak = 0
            while (job := self._wait_for_job(worker, streak)) is not None:
                streak = 0
                while job is not None:
                    worker.stack, worker.family = (job,), job.family
                    job.run(worker)
                    streak += 1
                    job = self._take(worker)
                worker.stack, worker.family = (), None
            if not self._workers.is_own():  # a job forked, and this is the child
                return
            worker.loop_queue.finish()
        with self._lock:
            self.ended += 1

    def _wait_for_job(self, worker: Worker, streak: int) -> "Job | None":
        """Return the worker's next function, or None when it is to end."""
        while self._workers.is_own():
            with self._lock:
                self._unlist(worker)
                nap_ends = None
                if not worker.spares:  # which would hold its place
                    # It is listed before it looks, in case a finalizer submits just after.
                    if (nap_ends := self._plan_nap(streak)) is not None:
                        self.napping += (worker,)
                    else:
                        self.idle[worker] = None
                job = self._take(worker)
                if job is not None or (self._settings.closed and not worker.spares):
                    self._unlist(worker)
                    self._pass_on()
                    return job
            worker.waker.sleep(nap_ends)
            streak = 0
        return None

    def _plan_nap(self, streak: int) -> float | None:
        """One who only helped with a burst naps too, or it would be woken at every turn."""
        if streak >= _BURST:
            self._nap_ends = monotonic() + min(streak * _NAP_PER_JOB, _LONGEST_NAP)
        elif not self.napping or monotonic() >= self._nap_ends:
            return None
        return self._nap_ends

    def _unlist(self, worker: Worker) -> None:
        self._starting.discard(worker)
        self.idle.pop(worker, None)
        if self._called is worker:
            self._called = None
        if worker in self.napping:
            self.napping = tuple(other for other in self.napping if other is not worker)

    def _pass_on(self) -> None:
        """A worker is no longer free: find someone else for what is left in the queue."""
        if self.queue:
            try:
                self.staff(0)
            except RuntimeError:  # no thread to be had, so the present ones must do
                pass
            if self._workers.nesting.waits and not self.has_free_worker():
                self._workers.nesting.ring_waiters()

    def _take(self, worker: Worker) -> "Job | None":
        """Pop the oldest function that this worker may run."""
        inbox, queue = worker.inbox, self.queue
        while inbox or queue:
            try:
                if queue and not (inbox and inbox[0].ticket < queue[0].ticket):
                    if not worker.spares:
                        return queue.popleft()
                    # A spare holds its place, so the inbox waits too, unless a spare may need it.
                    if not any(job.family for job in worker.in_inbox()):
                        return None
                return inbox.popleft()
            except IndexError:  # someone else was quicker
                pass
        return None

    def disown(self) -> None:
        """In a forked child: one of these workers may be the thread that forked."""
        self.queue = deque()
        for worker in self.members.values():
            worker.inbox = deque()
            worker.loop_queue.disown()
