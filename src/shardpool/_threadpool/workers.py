"""One process's part of a thread pool: it accepts jobs, counts them, and ends the threads.

Every job that is accepted settles. Nothing here refers to the `ThreadPool`, so that it can be
collected. One lock guards this object and its parts. It is re-entrant, because a finalizer or a
signal handler may submit, or shut down, in the middle of a submit.
"""

import asyncio
import logging
import queue
import threading
from collections import deque
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from .._runtime.locked import locked
from .._runtime.loops import current_loop_thread
from .._runtime.process import keep_forever, this_process
from . import registry
from .backlog import Backlog
from .batch import Batch
from .crew import Crew
from .current import current
from .family import of_coroutine
from .future import JobFuture, log, log_escaped
from .loop_queue import LoopQueue
from .metrics import Counts, ThreadPoolMetrics
from .nesting import Nesting
from .round_robin import RoundRobin
from .settings import Settings
from .spares import Spares
from .threads import Job, PoolThread
from .waker import released


class Workers:
    __slots__ = (
        "settings", "_mark", "lock", "_lock", "crew", "spares", "nesting", "backlog",
        "_round_robin", "_batches", "counts", "__weakref__",
    )  # fmt: skip

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._mark = this_process()
        self.lock = self._lock = lock = threading.RLock()
        self.crew = Crew(self, lock)
        self.spares = Spares(self)
        self.nesting = Nesting(self, lock)
        self.backlog = Backlog(settings.max_queue, settings, lock) if settings.max_queue else None
        self._round_robin = RoundRobin(settings.size)
        self._batches: set[Batch] = set()  # those that have runners
        self.counts = Counts()
        registry.register(self)

    def is_own(self) -> bool:
        """False in a forked child."""
        return bool(self._mark[0])

    # Accepting jobs. `index` names a worker, and None means any.

    def add(self, future: JobFuture, index: int | None, deadline: float | None) -> None:
        lock, settings = self._lock, self.settings
        try:  # as `locked` does, whose call would add a fifth to a submit
            lock.acquire()
            if self.backlog is not None:
                self._wait_for_room(self.backlog, future, deadline)
            if settings.closed or registry.exiting:
                raise self._refusal()
            self._enqueue(future, index)
            # Only a signal handler's shutdown can come between, and it may have ended the workers.
            if settings.closed and future.withdraw():
                raise self._refusal()
        finally:
            try:
                lock.release()
            except RuntimeError:
                pass

    @locked
    def broadcast(self, futures: list[JobFuture]) -> None:
        if self.backlog is not None:
            self._wait_for_room(self.backlog, futures[0], None)
        if self.settings.closed or registry.exiting:
            raise self._refusal()
        for index, future in enumerate(futures):  # first, so that a failure leaves no job behind
            worker = self.crew.worker(index)
            if future.is_coroutine:
                worker.loop_thread.start()
        for index, future in enumerate(futures):
            self._enqueue(future, index)
        if self.settings.closed and sum(future.withdraw() for future in futures):  # as in `add`
            raise self._refusal()

    @locked
    def add_items(self, batch: Batch, items: list[Any]) -> int:
        """Return the count of jobs submitted so far."""
        if self.settings.closed or registry.exiting or not self._mark[0]:
            raise self._refusal()
        if (wanted := self.settings.size - batch.runners) > 0:
            self._batches.add(batch)
            batch.ticket = self.counts.submitted
            for _ in range(min(wanted, len(items))):
                self.crew.staff(1)
                batch.runners += 1
                self.crew.queue.append(batch)
        self.counts.submitted += len(items)
        batch.extend(items)
        if batch.family is not None:
            self.nesting.offer(batch)
        if self.settings.closed:  # as in `add`
            batch.withdraw()
            raise self._refusal()
        return self.counts.submitted

    def _enqueue(self, future: JobFuture, index: int | None) -> None:
        # A thread is found first, because that can fail.
        counts, crew, backlog = self.counts, self.crew, self.backlog
        future.ticket = counts.submitted
        is_subtask = (current.thread or of_coroutine.get()) and self.nesting.link_to_caller(future)
        if is_subtask or backlog is not None:
            future.is_listed = True
        if future.is_coroutine:
            self._enqueue_coroutine(future, index)
        elif index is None:
            if crew.idle or crew.can_grow:  # else there is nobody to find
                crew.staff(1)
            crew.queue.append(future)
            if is_subtask:
                self.nesting.offer(future)
        else:
            future.worker = worker = crew.worker(index)
            crew.call(worker)
            worker.inbox.append(future)
        counts.submitted += 1
        if backlog is not None:
            backlog.add(future)

    def _enqueue_coroutine(self, future: JobFuture, index: int | None) -> None:
        future.context = copy_context()
        if future.family is not None:
            future.family.extend_to(future.context, future.depth)
        if index is None:
            self._round_robin.next(self._loop_queue).add(future)
        else:
            self._loop_queue(index).add(future)

    def _loop_queue(self, index: int) -> LoopQueue:
        return self.crew.worker(index).loop_queue

    def _wait_for_room(self, backlog: Backlog, future: JobFuture, deadline: float | None) -> None:
        """One who must not block goes past the limit, or with a deadline is refused at once."""
        if not backlog.applies_to(future):
            return
        on_loop = asyncio._get_running_loop() is not None
        if deadline is None and (on_loop or self._is_inside()):
            return
        if not backlog.wait_for_room(0 if on_loop else deadline):
            self.counts.rejected += 1
            name, limit = self.settings.name, self.settings.max_queue
            raise queue.Full(f"{name} has no room: max_queue={limit} jobs are waiting to start")

    def _refusal(self) -> RuntimeError:
        self.counts.rejected += 1
        return self.settings.refusal()

    def _is_inside(self) -> bool:
        """Whether the caller is one of our threads, or on a worker's loop."""
        if (thread := current.thread) is not None:
            return thread.workers is self
        own = current_loop_thread()
        return own is not None and any(
            w.loop_thread is own for w in self.crew.members.copy().values()
        )

    # What jobs and threads report.

    @locked
    def dequeue(self, job: Job) -> None:
        """The job has started or been dropped, perhaps while it still stands in line."""
        if self.backlog is not None:
            self.backlog.discard(job)
        if job.family is not None and not job.unstarted:
            job.family.discard(job)
            line = self.crew.queue if job.worker is None else job.worker.inbox
            try:
                while not line[-1].unstarted:  # or a recursive job would fill the queue with these
                    if (last := line.pop()).unstarted:  # a finalizer has just submitted it
                        line.append(last)
                    elif isinstance(last, Batch):
                        self.leave_batch(last)
            except IndexError:
                pass

    @locked
    def leave_batch(self, batch: Batch) -> bool:
        """Give up one runner's place, unless more items have come."""
        if batch.unstarted:
            return False
        batch.runners -= 1
        if not batch.runners:
            self._batches.discard(batch)
        if batch.family is not None:
            batch.family.discard(batch)
        return True

    @locked
    def dropped(self, job: Job, count: int, failed: bool) -> None:
        self.counts.drop(count, failed)
        self.dequeue(job)

    def initialize(self, thread: PoolThread) -> None:
        current.thread = thread
        try:
            if self.settings.initializer is not None:
                self.settings.initializer()
        except BaseException as error:
            self._break(error)
        thread.context = copy_context()

    @locked
    def metrics(self) -> ThreadPoolMetrics:
        members, spares = list(self.crew.members.values()), list(self.spares.living)
        tallies = [thread.tally for thread in (*members, *spares)]
        return replace(
            self.counts.read([*tallies, *(worker.loop_queue.tally for worker in members)]),
            workers=len(members) - self.crew.ended,
            idle_workers=self.crew.count_free(),
            spare_threads=len(spares),
            max_workers=self.settings.size,
        )

    # Ending.

    def _threads(self) -> set[PoolThread]:
        return {*self.crew.members.copy().values(), *self.spares.living.copy(), *self.spares.ending}

    def dismiss(self) -> None:
        """Have the threads end once the work is done. It takes no lock, so a finalizer may call."""
        self.settings.closed = True
        for thread in self._threads():
            thread.waker.ring()

    @locked
    def close(self) -> None:
        self.dismiss()
        if self.backlog is not None:
            self.backlog.ring()

    def withdraw_all(self) -> None:
        """Cancel the jobs that have not started, or in a broken pool fail them. Close it first."""
        for batch in self._batches.copy():
            self._withdraw(batch)
        members = self.crew.members.copy().values()
        lines: list[deque[Any]] = [self.crew.queue, *(worker.inbox for worker in members)]
        for line in [*lines, *(worker.loop_queue.unstarted for worker in members)]:
            with suppress(IndexError):  # it cannot be copied, as workers pop meanwhile
                while True:
                    self._withdraw(line[0])  # before it is popped, lest a signal lose it
                    self._withdraw(self._pop(line))

    @locked
    def _pop(self, line: deque[Job]) -> Job:
        return line.popleft()

    def _withdraw(self, job: Job) -> None:
        if self.settings.broken_by is None:
            job.withdraw()
        else:
            try:
                job.withdraw(self.settings.refusal())
            except BaseException as escaped:
                log_escaped(escaped)

    def join(self) -> None:
        if self._is_inside():
            raise RuntimeError(
                "a job cannot wait for its own thread pool: use shutdown(wait=False)"
            )
        joined: set[PoolThread] = set()
        with released(self._lock):  # a signal handler may have interrupted a submit
            while threads := self._threads() - joined:  # one may start another meanwhile
                for each in threads:
                    each.thread.join()
                joined |= threads

    def _break(self, error: BaseException) -> None:
        with self._lock:
            self.settings.broken_by = error
            self.close()
        log.error(
            "%s is broken: its initializer raised %s", self.settings.name, type(error).__name__
        )
        logging.getLogger("concurrent.futures").critical(
            "Exception in initializer:", exc_info=error
        )
        self.withdraw_all()

    def disown(self) -> None:
        """In a forked child: run none of the parent's jobs, and finalize none."""
        inboxes = [worker.inbox for worker in self.crew.members.values()]
        keep_forever((self, self.crew.queue, inboxes, self._batches))
        self.lock = self._lock = threading.RLock()
        self.backlog, self._batches = None, set()
        self.crew.disown()
        if (thread := current.thread) is not None and thread.workers is self:
            for job in thread.stack:
                if isinstance(job, Batch):  # whose item has forked
                    job.unwatch()
                    job.withdraw()
