"""Jobs that wait for their own subtasks. docs/decisions/nested-waits.md gives the reasons.

While a worker is free, such a wait is like any other. Otherwise:

- With no timeout, the thread runs the very subtask that it waits for, if that has not started.
- In any other case it lends its place to a spare thread, which runs deeper jobs of its family.

A keyed subtask must wait for its worker. If that worker is itself waiting for it, through any chain
of waits, the worker runs it inside its wait. If it may not, the wait raises instead of hanging.
"""

import asyncio
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .current import current
from .family import Family, of_running_coroutine
from .future import JobFuture
from .threads import Job, Order, PoolThread
from .waker import Waker, time_left

if TYPE_CHECKING:
    from .workers import Workers

_DEEPEST = 250  # frames beneath a subtask, or a quarter of the recursion limit if that is less


@dataclass(slots=True)
class _Wait:
    job: Job
    endless: bool
    invited: JobFuture | None = None  # a keyed subtask for it to run; under the lock

    def pending_keyed(self) -> JobFuture | None:
        job = self.job
        return job if isinstance(job, JobFuture) and job.worker and job.unstarted else None

    def needs_thread(self) -> bool:
        """Whether what it waits for is a function that any thread could start."""
        job = self.job
        if isinstance(job, JobFuture):
            return job.unstarted and job.worker is None and not job.is_coroutine
        return job.first_unstarted() == job.taken


class Nesting:
    def __init__(self, workers: "Workers", lock: threading.RLock) -> None:
        self._workers = workers
        self._lock = lock
        self.waits: dict[PoolThread, _Wait] = {}  # of the threads that sleep; under the lock

    def link_to_caller(self, job: Job) -> bool:
        """If the caller is one of this pool's jobs, make `job` its subtask, and say so."""
        if (thread := current.thread) is None:
            parent = of_running_coroutine(self._workers)
        else:
            parent = (
                (thread.own_family(), thread.depth) if thread.workers is self._workers else None
            )
        if parent is None:
            return False
        job.family, job.depth = parent[0], parent[1] + 1
        return True

    def offer(self, job: Job) -> None:
        """Under the lock: a subtask that any thread may run has been queued."""
        assert job.family is not None
        if job.unstarted:
            job.family.add(job)
            if self.waits and not self._workers.crew.has_free_worker():
                self.ring_waiters(job.family)

    def ring_waiters(self, family: Family | None = None) -> None:
        """Under the lock: jobs are queued, and no worker is free to take them."""
        for thread, wait in self.waits.copy().items():
            if family in (None, wait.job.family) and (not thread.spares or wait.needs_thread()):
                thread.waker.ring()

    def wait_for(self, job: Job, deadline: float | None) -> None:
        """Return when the job is done, or at the deadline. Any thread may call it."""
        for worker in self._workers.crew.napping:
            worker.waker.ring()
        thread = None if job.family is None else current.thread
        if thread is not None and thread.family is job.family and self._workers.is_own():
            self._wait_for_subtask(thread, job, deadline)
            return
        job.watch(waker := Waker())
        try:
            while not job.done() and waker.sleep(deadline):
                pass
        finally:
            job.unwatch(waker)

    def _wait_for_subtask(self, thread: PoolThread, job: Job, deadline: float | None) -> None:
        wait = _Wait(job, endless=deadline is None)
        may_run = wait.endless and _is_like_a_fresh_thread()
        job.watch(thread.waker)
        try:
            while not job.done() and time_left(deadline) != 0:
                with self._lock:
                    subtask = self._plan(thread, wait, may_run)
                if subtask is not None:
                    thread.run_subtask(subtask, subtask.run_awaited)
                else:
                    thread.waker.sleep(deadline)
        finally:
            job.unwatch(thread.waker)
            if thread in self.waits:
                with self._lock:
                    del self.waits[thread]

    # Under the lock.

    def _plan(self, thread: PoolThread, wait: _Wait, may_run: bool) -> "Job | None":
        """Return what the thread is to run itself, or else get it ready to sleep."""
        self.waits.pop(thread, None)
        if (invited := wait.invited) is not None:
            wait.invited = None
            return invited
        if not self._workers.crew.has_free_worker():
            if may_run and wait.needs_thread():
                return wait.job
            if not wait.job.done():
                self._lend_place(thread, wait)
        self.waits[thread] = wait
        if any(each.pending_keyed() for each in self.waits.values()):
            self._break_cycle(thread)
        return None

    def _lend_place(self, thread: PoolThread, wait: _Wait) -> None:
        assert wait.job.family is not None
        job: Job | None = None
        if awaited := wait.needs_thread():
            # A spare that took some other job may be blocked on a lock that this thread holds.
            # But one whose wait timed out stands in the way, or polling would start them all.
            if not any(
                order.job is wait.job or (order.awaited and not wait.endless)
                for order in thread.spares.values()
            ):
                job = wait.job
        elif not thread.spares:
            # Not a sibling: if each of those waited in turn, each would get a thread.
            job = wait.job.family.next_deeper_than(thread.depth)
        if job is not None:
            try:
                self._workers.spares.lend(Order(thread, job, awaited))
            except RuntimeError:  # no thread to be had
                if wait.endless and awaited:
                    raise

    def _break_cycle(self, thread: PoolThread) -> None:
        cycle = self._cycle_through(thread)
        keyed = [job for each in cycle if (job := self.waits[each].pending_keyed())]
        for job in keyed:
            if (first := _first_in_line(job)) is not None:
                assert job.worker is not None
                self.waits[job.worker].invited = first
                job.worker.waker.ring()
                return
        if keyed and all(job.unstarted for job in keyed):
            raise RuntimeError(
                "this wait would never end: a keyed job needs a worker that is itself waiting, and "
                "cannot run there without breaking its order or interrupting an unrelated job"
            )

    def _cycle_through(self, start: PoolThread) -> list[PoolThread]:
        """Threads that each wait for the next, and the last for `start`, if there are any."""
        paths, seen = [[start]], {start}
        while paths:
            path = paths.pop()
            for thread in self._awaited_by(path[-1]):
                if thread is start:
                    return path
                if thread not in seen:
                    seen.add(thread)
                    paths.append([*path, thread])
        return []

    def _awaited_by(self, thread: PoolThread) -> Iterator[PoolThread]:
        wait = self.waits.get(thread)
        if wait is None or not wait.endless or wait.invited is not None or wait.job.done():
            return
        if (keyed := wait.pending_keyed()) is not None and keyed.worker is not None:
            yield keyed.worker
        else:
            yield from (other for other in self.waits if wait.job in other.stack)


def _first_in_line(job: JobFuture) -> JobFuture | None:
    """What the keyed job's worker may run towards it, inside its wait: its family's oldest.

    That may pass jobs of other keys. A broadcast has no key, and keeps its order with all.
    """
    assert job.worker is not None
    if job.worker.family is not job.family:
        return None
    passed: set[int | None] = set()
    for each in job.worker.in_inbox():
        if isinstance(each, JobFuture) and each.unstarted:
            if each.family is job.family:
                in_order = not passed or (each.key is not None and not passed & {each.key, None})
                return each if in_order else None
            passed.add(each.key)
    return None


def _is_like_a_fresh_thread() -> bool:
    """Whether a subtask would find stack to spare here, no running loop and no error in hand."""
    if asyncio._get_running_loop() is not None or sys.exception() is not None:
        return False
    try:
        sys._getframe(min(_DEEPEST, sys.getrecursionlimit() // 4))
    except ValueError:
        return True
    return False
