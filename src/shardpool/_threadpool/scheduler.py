"""One process's part of a thread pool: it accepts jobs, counts them, and ends the threads.

Every job that is accepted settles. Nothing here refers to the `ThreadPool`, so that it can be
collected. One lock guards this object and its parts. It is re-entrant, because a finalizer or a
signal handler may submit, or shut down, in the middle of a submit.
"""

import asyncio
import inspect
import logging
import queue
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from inspect import CO_COROUTINE
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from .._engine import now
from .._runtime.cancellation import of_task
from .._runtime.fork import in_forked_child, keep_forever, this_process
from .._runtime.locked import locked
from .._runtime.loops.companions import current_loop_thread
from .backlog import Backlog
from .batch import Batch, Map
from .coroutines import LoopQueue, RoundRobin
from .engine import Tally
from .future import JobFuture, caller, log, log_escaped
from .metrics import ThreadPoolMetrics, measure, total
from .scope import Job, Scope
from .settings import Settings, exiting
from .threads import PoolThread, calling_job
from .tracers import UNPATCHED, traced
from .waits import Waits
from .waker import released
from .workers import Workers

Submit = Callable[..., Future[Any]]

_stock_log = logging.getLogger("concurrent.futures")


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lock = self._lock = lock = threading.RLock()
        self.maps: OrderedDict[Map, None] = OrderedDict()
        self.workers = Workers(self, settings, self._initialize)
        self.waits = Waits(self.workers)
        self.wait, self.awaits = self.waits.wait, self.waits.awaits
        self.backlog = Backlog(settings.max_queue, settings, lock) if settings.max_queue else None
        self._round_robin = RoundRobin(settings.size)
        self._is_wrapped = False  # set, for good, by the first `submit_in` through a subclass
        self.submitted = self._rejected = 0
        self._tally = Tally()  # of jobs that never ran, and of spares that have ended
        _living.add(weakref.ref(self, _living.discard))

    # Accepting jobs.

    def future(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JobFuture:
        is_plain = type(fn) is FunctionType and not fn.__code__.co_flags & CO_COROUTINE
        if not is_plain and is_async(fn):
            future = JobFuture(self, fn, args, kwargs)
            future.is_coroutine, future.context = True, copy_context()
            return future
        settings = self.settings
        if ThreadPoolExecutor.submit is not UNPATCHED:
            fn, args, kwargs = traced(settings.size, settings.name, fn, args, kwargs)
        future = JobFuture(self, fn, args, kwargs)
        if settings.copy_context:
            future.context = copy_context()
        return future

    def add(
        self,
        future: JobFuture,
        scope: Scope | None = None,
        index: int | None = None,
        deadline: float | None = None,
    ) -> JobFuture:
        """`index` names a worker, and `deadline` limits the wait for room."""
        lock, settings, workers, backlog = self._lock, self.settings, self.workers, self.backlog
        if self._is_wrapped:
            scope = scope or caller.scope
        if (caller.thread or of_task.get()) and (parent := calling_job(self)):
            future.family, future.depth, future.is_listed = parent.family, parent.depth + 1, True
            scope = scope or (parent if parent.can_be_cancelled else None)
        try:  # as `locked` does, whose call would add a fifth to a submit
            lock.acquire()
            if backlog is not None and backlog.applies_to(future):
                self._wait_for_room(backlog, scope, deadline)
                future.since, future.is_listed = now(), True
            if settings.closed or exiting:
                raise self._refusal()
            if scope is not None:
                scope.check_open()
                future.scope = scope
            # A thread is found first, because that can fail.
            if future.is_coroutine:
                self._loop_queue(index, future).add(future)
            elif index is None:
                if workers.idle or workers.can_grow:  # else there is nobody to find
                    workers.staff(1)
                workers.queue.append(future)
                if future.family is not None:
                    self._offer(future)
            else:
                future.worker = worker = workers.worker(index)
                workers.call(worker)
                worker.inbox.append(future)
            self.submitted += 1
            if backlog is not None:
                backlog.add(future)
            if scope is not None:
                scope.add(future)
                if scope.cancelled:
                    future.cancel()
            # Only a signal handler's shutdown can come between, and it may have ended the workers.
            if settings.closed and future.withdraw():
                raise self._refusal()
            return future
        finally:
            try:
                lock.release()
            except RuntimeError:
                pass

    def submit_in(
        self, scope: Scope, wrapper: Submit | None, fn: Any, args: Any, kwargs: Any
    ) -> Future[Any]:
        """Add a job to `scope`, through the `submit` of a subclass if there is one."""
        if wrapper is None:
            return self.add(self.future(fn, args, kwargs), scope)
        before, self._is_wrapped = caller.scope, True
        try:
            caller.scope = scope
            return wrapper(fn, *args, **kwargs)
        finally:
            caller.scope = before

    @locked
    def broadcast(self, futures: list[JobFuture]) -> None:
        if (backlog := self.backlog) is not None and backlog.applies_to(futures[0]):
            self._wait_for_room(backlog, None, None)
        if self.settings.closed or exiting:
            raise self._refusal()
        for index, future in enumerate(futures):  # first, so that a failure leaves no job behind
            loop_queue = self.workers.worker(index).loop_queue
            if future.is_coroutine:
                loop_queue.loop_thread.start()
        for index, future in enumerate(futures):
            self.add(future, None, index, _NO_LIMIT)

    @locked
    def add_items(self, job: Map, batch: Batch) -> None:
        if self.settings.closed or exiting or not self.workers.mark[0]:
            raise self._refusal()
        job.check_open()
        if job not in self.maps:
            self.workers.staff(1)
        job.append(batch)
        job.add(job)
        if job.family is not None:
            self._offer(job)
        if self.settings.closed:  # as in `add`
            job.withdraw()
            raise self._refusal()

    def _offer(self, job: Job) -> None:
        if job.unstarted and job.family is not None:
            job.family.add(job)
            self.workers.ring_waits(job.family)

    def _loop_queue(self, index: int | None, future: JobFuture) -> LoopQueue:
        if index is None:
            return self._round_robin.next(lambda i: self._loop_queue(i, future), future.since)
        return self.workers.worker(index).loop_queue

    def _wait_for_room(self, backlog: Backlog, scope: Scope | None, deadline: float | None) -> None:
        """One who must not block goes past the limit, or with a deadline is refused at once."""
        on_loop = asyncio._get_running_loop() is not None
        if deadline is None:
            may_block = not (on_loop or self.is_inside())
            if may_block and not backlog.wait_for_room(scope.deadline if scope else None, scope):
                raise TimeoutError
        elif deadline != _NO_LIMIT and not backlog.wait_for_room(0 if on_loop else deadline, scope):
            self._rejected += 1
            name, limit = self.settings.name, self.settings.max_queue
            raise queue.Full(f"{name} has no room: max_queue={limit} jobs are waiting to start")

    def _refusal(self) -> RuntimeError:
        self._rejected += 1
        return self.settings.refusal()

    def is_inside(self) -> bool:
        """Whether the caller is one of our threads, or on a worker's loop."""
        if caller.thread is not None:
            return caller.thread.owner is self
        own, members = current_loop_thread(), self.workers.members
        return own is not None and any(
            worker.loop_queue.loop_thread is own for worker in members.copy().values()
        )

    # What jobs and threads report.

    @locked
    def dequeue(self, job: Job) -> None:
        """The job has started or been dropped, perhaps while it still stands in line."""
        if self.backlog is not None:
            self.backlog.discard(job)
        if job.family is not None and not job.unstarted:
            job.family.discard(job)
            self.waits.keyed.pop(job, None)
            line = self.workers.queue if job.worker is None else job.worker.inbox
            with suppress(IndexError):
                # Or a recursive job would fill the line with subtasks that spares have run.
                while line and not line[-1].unstarted:
                    if (last := line.pop()).unstarted:  # a finalizer has just submitted it
                        line.append(last)

    @locked
    def dropped(self, job: Job, count: int, failed: bool) -> None:
        self._tally.started += count
        self._tally.failed += count if failed else 0
        self._tally.cancelled += 0 if failed else count
        self.dequeue(job)

    def inherit(self, tally: Tally) -> None:
        self._tally = total([self._tally, tally])

    def _initialize(self, thread: PoolThread) -> None:
        try:
            thread.initialize(self.settings.initializer)
        except BaseException as error:
            with self._lock:
                self.settings.broken_by = error
                self.close()
            kind = type(error).__name__
            log.error("%s is broken: its initializer raised %s", self.settings.name, kind)
            _stock_log.critical("Exception in initializer:", exc_info=error)
            self.withdraw_all()

    @locked
    def metrics(self) -> ThreadPoolMetrics:
        uncounted = sum(job.count_unreleased() for job in self.maps)
        return measure(self.waits, self._tally, self.submitted + uncounted, self._rejected)

    # Ending.

    def _threads(self) -> set[PoolThread]:
        return {
            *self.workers.members.copy().values(),
            *self.waits.spares.copy(),
            *self.waits.ending,
        }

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
        for job in self._prepare_withdrawal():
            self._withdraw(job)
        for line in self.workers.lines():
            with suppress(IndexError):  # it cannot be copied, as workers pop meanwhile
                while True:
                    self._withdraw(line[0])  # before it is popped, lest a signal lose it
                    self._withdraw(self._pop(line))

    @locked
    def _prepare_withdrawal(self) -> list[Map]:
        """Spare what a standard pool's new threads would have begun, and return the maps."""
        if self.settings.initializer is None:
            self.workers.hand_over()
        return list(self.maps)

    @locked
    def _pop(self, line: deque[Job]) -> Job:
        return line.popleft()

    def _withdraw(self, job: Job) -> None:
        error = None if self.settings.broken_by is None else self.settings.refusal()
        try:
            if job.scope is not None and job.unstarted:  # its group must not seem to have succeeded
                job.scope.fail(error or Dropped())
            job.withdraw(error)
        except BaseException as escaped:
            if error is None:
                raise
            log_escaped(escaped)

    def join(self) -> None:
        if self.is_inside():
            raise RuntimeError(
                "a job cannot wait for its own thread pool: use shutdown(wait=False)"
            )
        joined: set[PoolThread] = set()
        with released(self._lock):  # a signal handler may have interrupted a submit
            while threads := self._threads() - joined:  # one may start another meanwhile
                for each in threads:
                    each.thread.join()
                joined |= threads

    def disown(self) -> None:
        """In a forked child: run none of the parent's jobs, and finalize none."""
        inboxes = [worker.inbox for worker in self.workers.members.values()]
        keep_forever((self, self.workers.queue, inboxes, self.maps))
        self.lock = self._lock = threading.RLock()
        self.backlog, self.maps = None, OrderedDict()
        self.workers.disown()
        if (thread := caller.thread) is not None and thread.owner is self:
            for job in (thread.job, *thread.outer):
                if isinstance(job, Map):  # whose item has forked
                    job.disown()


class Dropped(CancelledError):
    """A shutdown has cancelled a job of a group."""


def is_async(fn: object) -> bool:
    # The common kinds come first: `inspect` takes longer than the rest of a submit.
    if type(fn) is FunctionType:
        return fn.__code__.co_flags & CO_COROUTINE != 0
    if type(fn) is BuiltinFunctionType:
        return False
    if type(fn) is MethodType:
        return is_async(fn.__func__)
    if isinstance(fn, partial):
        return is_async(fn.func)
    return callable(fn) and (
        inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
    )


# Every pool's work is finished at exit, and forgotten in a forked child.

_NO_LIMIT = -1.0  # as a deadline: room has been waited for already
_living: set[weakref.ref[Scheduler]] = set()  # each use of it is one atomic call


def _finish_at_exit() -> None:
    this_process()
    exiting.append(None)
    schedulers = [each for ref in _living.copy() if (each := ref()) is not None]
    for each in schedulers:
        each.close()
    for each in schedulers:
        each.join()


def _forget_inherited() -> None:
    global _living
    for ref in _living.copy():
        if (each := ref()) is not None:
            each.disown()
    _living = set()


# `atexit` is too late: it runs after the interpreter has waited for the workers.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
in_forked_child(_forget_inherited)
