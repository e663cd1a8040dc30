"""Jobs that wait for other jobs of their pool. docs/decisions/nested-waits.md gives the reasons.

While a worker is free, such a wait is like any other. Otherwise the thread lends its place to a
spare thread, which runs what it waits for, or else deeper jobs of its family. A worker takes no job
from the shared queue until its spares have finished, so they let no further unrelated job in.

A function that awaits jobs, inside `asyncio.run` or `shardpool.run`, lends its place likewise.

A keyed subtask must wait for its worker. If that worker is itself waiting for it, through any chain
of waits, the worker runs it inside its wait. If it may not, the wait raises instead of hanging.
An await cannot be made to raise, so then the keyed subtask fails.
"""

import asyncio
import itertools
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .._runtime.lost_threads import safe_to_lose
from .batch import Map
from .future import JobFuture, Wait, caller
from .scope import Job, JobScope
from .threads import PoolThread, Spare, Worker, calling_job
from .waker import deadline_in, time_left
from .workers import Workers

LINGER = 5.0  # seconds for which a spare with nothing to do is kept
_NEVER_ENDS = (
    "this wait would never end: a keyed job needs a worker that is itself waiting, and cannot run "
    "there without breaking its order, or interrupting an event loop or an unrelated job"
)


class _Awaited(Wait):
    """The jobs that a function awaits. No thread sleeps on it, so whoever rings it must act."""

    endless = False  # for all we know, the await has a timeout

    def __init__(self, act: Callable[[], None]) -> None:
        super().__init__()
        self._act, self._sweep_at = act, 0

    def ring(self, _future: object = None) -> None:
        self._act()

    def done(self) -> bool:
        """Jobs that end say nothing, and are swept out here."""
        if len(self.jobs) > self._sweep_at or all(job.ended for job in reversed(self.jobs)):
            for job in [job for job in self.jobs if job.ended]:
                self.discard(job)
            self._sweep_at, self.keyed = 2 * len(self.jobs), []
        return not self.jobs


class Waits:
    """Guarded by the scheduler's lock."""

    def __init__(self, workers: Workers) -> None:
        self.workers, self._waits, self._lock = workers, workers.waits, workers.owner.lock
        self._numbers = itertools.count()
        self.spares: set[Spare] = set()
        self.ending: list[Spare] = []  # for a shutdown to join; replaced whole
        self._idle: dict[Spare, None] = {}  # the last to fall asleep comes last
        self.keyed: dict[Any, None] = {}  # jobs that tasks await, until they start

    def wait(self, wait: Wait, deadline: float | None) -> None:
        """Return when it is done, or at the deadline. Any thread may call it."""
        workers, thread = self.workers, caller.thread
        for worker in workers.napping:
            worker.waker.ring()
        if thread is None or thread.owner is not workers.owner or not workers.mark[0]:
            if wait.jobs:  # it may be a function's coroutine, in `shardpool.run`
                self.awaits(*wait.jobs, surely=deadline is None)
            while not wait.done() and wait.sleep(deadline):
                pass
            return
        wait.endless = deadline is None
        try:
            while not wait.done() and time_left(deadline) != 0:
                with self._lock:
                    keyed = self._plan(thread, wait)
                if keyed is None:
                    wait.sleep(deadline)
                else:
                    thread.run_subtask(keyed)
        finally:
            if thread in self._waits:
                with self._lock:
                    del self._waits[thread]
                    if thread.scope is not None:  # it may have blocked its own loop
                        self._lend_for(thread.scope)

    def awaits(self, *jobs: Job, surely: bool = True) -> None:
        """A task is about to await these. If it runs for a function, that lends its place."""
        if (scope := calling_job(self.workers.owner)) is None or not self.workers.mark[0]:
            return
        if scope.thread is not None:
            with self._lock:
                if scope.awaited is None:
                    scope.awaited = _Awaited(partial(self._lend_for, scope))
                    scope.at_end.append(partial(self._stop_awaiting, scope))
                scope.awaited.include(jobs)
                self._lend_for(scope)
        if surely and asyncio._get_running_loop() and (task := asyncio.current_task()):
            for job in jobs:
                job.awaiter = scope, weakref.ref(task)
            while stuck := self._find_stuck(jobs):
                stuck[0].withdraw(RuntimeError(_NEVER_ENDS))

    def _find_stuck(self, awaited: tuple[Any, ...]) -> list[JobFuture]:
        with self._lock:
            self.keyed.update((job, None) for job in awaited if _is_keyed_subtask(job))
            busy = (each for each in self._waits if isinstance(each, Worker) and each.inbox)
            return next(filter(None, map(self._break_cycle, busy)), [])

    def _lend_for(self, scope: JobScope) -> None:
        thread, wait = scope.thread, scope.awaited
        if wait is None or scope.ended or self._waits.setdefault(thread, wait) is not wait:
            return
        if wait.done():
            del self._waits[thread]
        else:
            self._find_spare(thread, wait)

    def _stop_awaiting(self, scope: JobScope) -> None:
        if self.workers.mark[0]:  # else the function has forked, and the lock may be held for good
            with self._lock:
                if self._waits.get(scope.thread) is scope.awaited:
                    del self._waits[scope.thread]
                scope.awaited, scope.at_end = None, []  # they make a cycle

    def _plan(self, thread: PoolThread, wait: Wait) -> Job | None:
        """Return a keyed subtask that the thread is to run itself, or get it ready to sleep."""
        if (invited := wait.invited) is not None:
            wait.invited = None
            self._waits.pop(thread, None)
            return invited
        self._waits[thread] = wait
        self._find_spare(thread, wait)
        if self._break_cycle(thread):
            raise RuntimeError(_NEVER_ENDS)
        return None

    # Spares.

    def _find_spare(self, lender: PoolThread, wait: Wait) -> None:
        if (job := self._choose(lender)) is not None:
            try:
                self._lend(lender, self._idle.popitem()[0] if self._idle else self._start(), job)
            except RuntimeError:  # no thread to be had
                if wait.endless and job in wait.jobs:
                    raise

    def _choose(self, lender: PoolThread) -> Job | None:
        """What a further spare should run in the place of that thread, if anything."""
        while (wait := self._waits.get(lender)) and not (self.workers.count_free() or wait.done()):
            if (job := next(iter(wait.unstarted), None)) is None:
                job = self._choose_deeper(lender, wait)
            elif not job.unstarted:
                del wait.unstarted[job]
                continue
            # A spare that took some other job may be blocked on a lock that the lender holds.
            # But one whose wait timed out stands in the way, or polling would start them all.
            elif any(j and (j in wait.jobs or not wait.endless) for j in lender.spares.values()):
                return None
            if not isinstance(job, Map) or job.advance():
                return job
        return None

    def _choose_deeper(self, lender: PoolThread, wait: Wait) -> Job | None:
        """Not a sibling: if each of those waited in turn, each would get a thread."""
        if lender.spares or (scope := lender.scope) is None:
            return None
        threads = (*self.workers.members.values(), *self.spares)
        running = sum(each.job is not None and each not in self._waits for each in threads)
        if running > self.workers.settings.size and not any(j.is_coroutine for j in wait.jobs):
            return None  # no core is idle, and no coroutine can be in need of a thread
        return scope.family.next_deeper_than(scope.depth)

    def _start(self) -> Spare:
        name = f"{self.workers.settings.name}_spare_{next(self._numbers)}"
        spare = Spare(self.workers.owner, name, self._live)
        spare.start()
        self.spares.add(spare)
        return spare

    def _lend(self, lender: PoolThread, spare: Spare, job: Job) -> None:
        if isinstance(job, Map):
            job.begin_turn()
        spare.loop_queue, spare.order = lender.loop_queue, (lender, job)
        lender.spares[spare] = job if job in self._waits[lender].jobs else None
        spare.waker.ring()

    @safe_to_lose()
    def _live(self, spare: Spare) -> None:
        self.workers.initialize(spare)
        deadline = None
        while self.workers.mark[0]:  # else a job forked, and this is the child
            if not spare.waker.sleep(deadline) or self.workers.settings.closed:
                with self._lock:
                    if spare.order is None:
                        del self._idle[spare]
                        self.ending = [spare, *(s for s in self.ending if s.thread.is_alive())]
                        self.spares.remove(spare)
                        self.workers.owner.inherit(spare)
                        return
            if spare.order is not None:
                self._serve(spare, *spare.order)
                deadline = deadline_in(0 if self.workers.settings.closed else LINGER)

    def _serve(self, spare: Spare, lender: PoolThread, job: Job) -> None:
        if self.workers.settings.broken_by is not None:
            job.withdraw(self.workers.settings.refusal())
        spare.run_subtask(job)
        while self.workers.mark[0]:
            with self._lock:
                if not spare.spares:
                    del lender.spares[spare]
                    if (following := self._choose(lender)) is not None:
                        self._lend(lender, spare, following)
                        return
                    spare.order, self._idle[spare] = None, None
                    if lender.job is None:  # it waits to have its place back
                        lender.waker.ring()
                    return
                lender.spares[spare] = None
                if lender in self._waits:
                    self._waits[lender].ring()
            spare.waker.sleep()

    # Keyed subtasks.

    def _break_cycle(self, thread: PoolThread) -> list[JobFuture]:
        """Have a worker run a keyed job inside its wait. If none may, return the stuck ones."""
        if not (self.keyed or any(each.keyed for each in self._waits.values())):
            return []
        cycle = self._cycle_through(thread)
        keyed = [job for each in cycle for job in self._keyed_for(each) if job.worker in cycle]
        for job in keyed:
            if (wait := self._waits[job.worker]).endless and (first := _first_in_line(job)):
                wait.invited = first
                wait.ring()
                return []
        return keyed if all(job.unstarted for job in keyed) else []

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
        wait = self._waits.get(thread)
        if wait is not None and wait.invited is None and not wait.done():
            yield from (job.worker for job in self._keyed_for(thread))
            for other in self._waits:
                if any(self._needs(thread, job) for job in (other.job, *other.outer)):
                    yield other

    def _keyed_for(self, thread: PoolThread) -> list[JobFuture]:
        keyed = (*self._waits[thread].keyed, *self.keyed)
        return [job for job in keyed if job.unstarted and self._needs(thread, job)]

    def _needs(self, thread: PoolThread, job: Job | None) -> bool:
        """Whether it cannot go on without that job, or a coroutine that awaits that, and so on."""
        wait, seen = self._waits[thread], set()
        while job is not None and job not in seen:
            if wait.endless and job in wait.jobs:
                return True
            seen.add(job)
            if not ((awaiter := job.awaiter) and (task := awaiter[1]())) or task.done():
                return False
            if (scope := awaiter[0]) is thread.scope:
                return True
            job = scope.coroutine
        return False


def _is_keyed_subtask(job: Job) -> bool:
    return job.worker is not None and job.family is not None and job.unstarted


def _first_in_line(job: JobFuture) -> JobFuture | None:
    """What the keyed job's worker may run towards it, inside its wait: its family's oldest.

    That may pass jobs of other keys. A broadcast has no key, and keeps its order with all.
    """
    scope = job.worker.scope or job.worker.job
    if job.family is None or scope is None or scope.family is not job.family:
        return None
    passed: set[int | None] = set()
    for each in job.worker.in_inbox():
        if each.unstarted:
            if each.family is job.family:
                in_order = not passed or (each.key is not None and not passed & {each.key, None})
                return each if in_order else None
            passed.add(each.key)
    return None
