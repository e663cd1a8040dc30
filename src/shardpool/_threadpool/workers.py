"""The worker threads, and the functions and maps that wait for them.

A function never waits while a worker that may run it is free or could be started. A busy worker
takes its next function without the lock. Idle workers are woken one at a time, each waking the next
if work is left. After a burst a worker naps, and looks again unasked, so that whoever is submitting
pays for no wake-up. To wait for a result ends the nap.

Steps under the lock are ordered so that a signal between two of them costs at most a needless
wake-up.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse
from math import inf
from time import monotonic
from typing import Any

from .._engine import now
from .._runtime.fork import this_process
from .._runtime.loops.companions import new_loop_thread, private_loop
from .._runtime.lost_threads import safe_to_lose
from .batch import Map
from .coroutines import LoopQueue, TaskLimit, oldest
from .future import Owner, Wait
from .scope import Family, Job
from .settings import Settings
from .threads import PoolThread, Worker

_BURST = 4  # jobs in a row
_NAP_PER_JOB = 0.000008  # seconds: about what a wake-up for each would have cost
_LONGEST_NAP = 0.001


class Workers:
    """The scheduler's lock guards every write, except pops from a queue, which anyone may make."""

    def __init__(
        self, owner: Owner, settings: Settings, initialize: Callable[[PoolThread], None]
    ) -> None:
        self.owner, self.settings, self.initialize = owner, settings, initialize
        self.mark = this_process().mark  # false in a forked child
        self._lock = owner.lock
        self._maps: OrderedDict[Map, None] = owner.maps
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
        self.waits: dict[PoolThread, Wait] = {}  # of the jobs that sleep until others are done

    # Finding workers, under the lock. One who is woken cannot look until it is released.

    def count_free(self) -> int:
        coming = len(self._starting) + len(self.napping) + (self._called is not None)
        return len(self.idle) + coming

    def staff(self, more: int) -> None:
        """See that a worker is on its way to the queue, and start one if there are too few."""
        if self.idle and self._called is None and not self.napping:
            worker = next(reversed(self.idle))
            worker.waker.put(None)
            self._called = worker
            self.idle.pop(worker, None)
        if self.can_grow and len(self.queue) + more > self.count_free():
            unstarted = filterfalse(self.members.__contains__, range(self.settings.size))
            if (index := next(unstarted, None)) is None:
                self.can_grow = False
            else:
                self.worker(index)

    def call(self, worker: Worker) -> None:
        """See that it looks at its inbox."""
        if worker in self.idle or worker.spares:
            worker.waker.put(None)
            self.idle.pop(worker, None)

    def hand_over(self) -> None:
        """Give each starting worker its first job, which then counts as started."""
        for worker in self._starting.copy():
            with suppress(IndexError, ValueError, RuntimeError):  # a busy worker was quicker
                worker.first = worker.first or self.queue[0]
                self.queue.remove(worker.first)

    def ring_waits(self, family: Family | None = None) -> None:
        """Jobs are queued, of `family` if it is given. If no worker is free, spares must do."""
        if self.waits and not self.count_free():
            for thread, wait in self.waits.copy().items():
                scope = thread.scope  # a function that awaits may end meanwhile
                is_related = scope is not None and family in (None, scope.family)
                if (is_related and not thread.spares) or (family is None and wait.unstarted):
                    wait.ring()

    def worker(self, index: int) -> Worker:
        if index not in self.members:
            worker = Worker(self.owner, self.settings.name, self._live, index)
            loop_thread = new_loop_thread(f"{worker.thread.name}-loop")
            worker.loop_queue = LoopQueue(self.settings, loop_thread, self._limit)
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

    def lines(self) -> list[deque[Any]]:
        """Wherever a job may wait to start, unless it is a map."""
        members = self.members.copy().values()
        own = [line for each in members for line in (each.inbox, each.loop_queue.unstarted)]
        return [self.queue, *own]

    # A worker's life. It gets no signals, so it may use a plain `with`.

    @safe_to_lose()
    def _live(self, worker: Worker) -> None:
        with self._lock:
            if not self._enlist(worker):
                return
        with private_loop(worker.loop_queue.loop_thread):
            self.initialize(worker)
            with self._lock:
                worker.loop_queue.open()
            rested_at = 0  # the count of its jobs when it last slept
            while self.mark[0]:
                with self._lock:
                    job, nap_ends = self._look(worker, worker.started - rested_at)
                    if job is None and self.settings.closed and not (worker.spares or self._maps):
                        self._unlist(worker)
                        break
                if job is None:
                    worker.waker.sleep(nap_ends)
                    rested_at = worker.started
                while job is not None:
                    worker.job = job
                    job.run(worker)
                    job = self._take(worker, self._maps)
                worker.job, worker.function, worker.began = None, None, 0
            else:
                return  # a job forked, and this is the child
            worker.loop_queue.finish()
        with self._lock:
            self.ended += 1

    def _look(self, worker: Worker, streak: int) -> tuple[Job | None, float | None]:
        """Return the worker's next job, or else when it is to look again unasked."""
        self._unlist(worker)
        if worker.spares:  # which hold its place
            return self._take(worker, None), None
        self.idle[worker] = None  # before it looks, in case a finalizer submits just after
        job, worker.first = worker.first, None
        if (job := job or self._take_turn(worker) or self._take(worker, None)) is not None:
            self._unlist(worker)
            self._pass_on()
            return job, None
        if streak >= _BURST or self._maps:
            nap = _LONGEST_NAP if self._maps else min(streak * _NAP_PER_JOB, _LONGEST_NAP)
            self._nap_ends = monotonic() + nap
        elif not self.napping or monotonic() >= self._nap_ends:
            return None, None
        # One who only helped with a burst naps too, or it would be woken at every turn.
        self.napping += (worker,)
        self.idle.pop(worker, None)
        return None, self._nap_ends

    def _unlist(self, worker: Worker) -> None:
        self._starting.discard(worker)
        self.idle.pop(worker, None)
        if self._called is worker:
            self._called = None
        if worker in self.napping:
            self.napping = tuple(other for other in self.napping if other is not worker)

    def _pass_on(self) -> None:
        """A worker is no longer free: find someone else for what is left."""
        if self.queue or self._maps:
            try:
                self.staff(bool(self._maps))
            except RuntimeError:  # no thread to be had, so the present ones must do
                pass
            self.ring_waits()

    def _take_turn(self, worker: Worker) -> Job | None:
        """The first map, if its turn has come. A big one shares the worker's time with the rest."""
        while self._maps and not (first := next(iter(self._maps))).advance():
            pass
        if not self._maps:
            return None
        is_big = first.is_big(self.settings.size)
        if (since := min(oldest(worker.inbox), oldest(self.queue))) < first.since:
            return None
        if since == inf and len(self._maps) == 1 and first.is_crowded():
            return None
        if is_big and since != inf and now() < worker.jobs_until:
            return None
        if is_big:
            self._maps.move_to_end(first)
        first.begin_turn()
        return first

    def _take(self, worker: Worker, maps: object) -> Job | None:
        """Pop the oldest function that this worker may run, unless there are `maps` to weigh."""
        inbox, queue = worker.inbox, self.queue
        while (inbox or queue) and not maps:
            try:
                if queue and not (inbox and inbox[0].since < queue[0].since):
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
        self.queue, self._maps = deque(), self.owner.maps
        for worker in self.members.values():
            worker.inbox = deque()
