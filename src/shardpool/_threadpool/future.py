"""One call, and its `concurrent.futures.Future`.

A stock future spends most of its time building and entering a `threading.Condition`. This one keeps
the stock states and fields, which `wait` and `as_completed` read, under a plain lock. Reading it
takes no lock, and nor does waiting: a waker joins and leaves the watchers in one atomic call.
"""

import logging
import threading
from _thread import RLock
from asyncio import _get_running_loop
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures._base import CANCELLED, CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from contextvars import Context
from operator import attrgetter
from types import CoroutineType
from typing import Any, Protocol

from .._engine import now
from .._runtime.cancellation import of_task
from .engine import JobBase, Tally
from .engine.job import Call
from .scope import Family, Job, Scope, is_cancellation
from .waker import QueueWaker, deadline_in

log = logging.getLogger("shardpool")


class _Caller(threading.local):
    thread: Any = None  # if it is a thread of a pool
    scope: Scope | None = None  # for which a subclass's `submit` is being called


caller = _Caller()


class Wait(QueueWaker):
    """One thread's wait for some jobs. Whatever may have made `done` true rings it."""

    done: Callable[[], object]
    endless = True
    invited: Job | None = None  # a keyed subtask for the thread to run; under the lock

    def __init__(self) -> None:
        # These three are kept only for a job. Other threads read them while it sleeps.
        self.jobs: dict[Job, None] = {}
        self.unstarted: OrderedDict[Job, None] = OrderedDict()  # what any thread could start
        self.keyed: list[Any] = []

    def add(self, *jobs: Job) -> None:
        if caller.thread or of_task.get():
            self.include(jobs)

    def include(self, jobs: Iterable[Job]) -> None:
        for job in sorted(jobs, key=attrgetter("since")):
            self.jobs[job] = None
            if job.worker is not None:
                self.keyed.append(job)
            elif job.unstarted and not job.is_coroutine:
                self.unstarted[job] = None

    def discard(self, job: Job) -> None:
        self.jobs.pop(job, None)
        self.unstarted.pop(job, None)


class Owner(Protocol):
    """What jobs and threads ask of their scheduler."""

    lock: RLock
    maps: OrderedDict[Any, None]  # those that are listed
    submitted: int

    def wait(self, wait: Wait, deadline: float | None) -> None: ...
    def awaits(self, *jobs: Job, surely: bool) -> None: ...
    def dequeue(self, job: Job) -> None: ...
    def dropped(self, job: Job, count: int, failed: bool) -> None: ...
    def inherit(self, tally: Tally) -> None: ...


class JobFuture(JobBase, Future[Any]):
    """The outcome of one job. That of a coroutine stays pending, so cancellable, until it ends."""

    new_lock = RLock
    _owner: Owner

    # These are set before it is queued.
    family: Family | None = None
    depth = 0
    worker: Any = None
    key: int | None = None  # the hash of its key
    context: Context | None = None  # its own, to run in
    is_coroutine = False
    is_listed = False  # by its family or the backlog, which must hear when it starts
    awaiter: Any = None  # written by a task that awaits it
    # Tells the job's loop of a cancellation. Set before its task starts, and taken under the lock.
    on_cancel: Callable[["JobFuture"], None] | None = None

    # Waiting.

    def done(self) -> bool:
        return self._state not in (PENDING, RUNNING)

    def running(self) -> bool:
        return self._state == RUNNING

    def cancelled(self) -> bool:
        return self._state in (CANCELLED, CANCELLED_AND_NOTIFIED)

    def result(self, timeout: float | None = None) -> Any:
        if self._state != FINISHED:
            self._wait(timeout)
        if self._exception is None:
            return self._result
        try:
            raise self._exception
        finally:
            del self  # the error's traceback keeps this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != FINISHED:
            self._wait(timeout)
        return self._exception

    def _wait(self, timeout: float | None) -> None:
        if not self.done():
            wait = Wait()
            wait.done = self.done
            wait.add(self)
            self.watchers.append(wait)
            try:
                self._owner.wait(wait, deadline_in(timeout))
            finally:
                self.watchers.remove(wait)
        if not self.done():
            raise TimeoutError
        if self.cancelled():
            raise CancelledError

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """On a loop this is how a future is awaited, as by `wrap_future` or `run_in_executor`."""
        if (caller.thread or of_task.get()) and _get_running_loop() and not self.done():
            self._owner.awaits(self, surely=getattr(fn, "__module__", None) == "asyncio.futures")
        super().add_done_callback(fn)

    @property
    def _waiters(self) -> Any:  # type: ignore[override]
        """What `concurrent.futures.wait` and `as_completed` join, and leave."""
        thread = caller.thread
        return _Waiters(self) if thread and thread.owner is self._owner else self.watchers

    # Starting. The job may be met more than once, and only the first to claim it acts.

    def claim(self, state: str = PENDING) -> Call | None:
        """Take the call and move to `state`, unless it is taken or cancelled."""
        call = None
        with self._condition:
            stopped = self.scope is not None and self.scope.cancelled
            if self._state == PENDING and not stopped and (call := self.take_call()) is not None:
                self._state = state
        if call is None:
            self.withdraw()  # in case a signal cut `cancel` short
        elif self.is_listed:
            self._owner.dequeue(self)
        return call

    def run(self, thread: Any) -> None:
        try:
            scope, context = self.scope, self.context
            is_plain = context is None and not self.is_listed and not (scope and scope.cancelled)
            if (is_plain and self.run_unwatched(thread)) or (call := self.claim(RUNNING)) is None:
                return
            if context is None:
                self._execute(thread, call)
            else:
                self.context = None
                context.run(self._execute, thread, call)
        except BaseException as escaped:
            log_escaped(escaped)
        finally:
            self = call = None  # type: ignore[assignment]  # an error's traceback keeps this frame

    def _execute(self, thread: Any, call: Call) -> None:
        thread.function, thread.began = call[0], now()
        thread.started += 1
        try:
            result = call[0](*call[1], **call[2])
        except BaseException as error:
            thread.settle(self, error, True)
            del self, call
        else:
            thread.completed += type(result) is not CoroutineType
            thread.settle(self, result, False)

    def reopen(self) -> None:
        """Go back from running to pending: the function has turned out to be a coroutine."""
        with self._condition:
            self._state = PENDING

    def seal(self) -> bool:
        """Put it beyond cancelling, and say whether that was in time."""
        with self._condition:
            if self._state == PENDING:
                self._state = RUNNING
            return self._state == RUNNING

    # Settling. Each writes the state before it reads the watchers, who do the opposite.

    def report(self, error: BaseException, tally: Tally, interrupted: bool) -> BaseException:
        """Count what the job raised, and tell its scope. Return what the future is to hold."""
        if self.scope is not None and self.scope.cancelled and is_cancellation(error, interrupted):
            tally.cancelled += 1
            cancelled = CancelledError()
            cancelled.__cause__ = error
            return error if isinstance(error, CancelledError) else cancelled
        tally.failed += 1
        if self.scope is not None:
            self.scope.fail(error)
        return error

    def set_result(self, result: Any) -> None:
        with self._condition:
            if self._state not in (RUNNING, PENDING):
                raise InvalidStateError(f"{self._state}: {self!r}")
            self._result = result
            self._state = FINISHED
            for watcher in self.watchers.copy():
                watcher.add_result(self)
        if self._done_callbacks:
            self._invoke_callbacks()  # type: ignore[attr-defined]

    def set_exception(self, exception: BaseException | None) -> None:
        with self._condition:
            if self.done():
                raise InvalidStateError(f"{self._state}: {self!r}")
            self._exception = exception
            self._state = FINISHED
            for watcher in self.watchers.copy():
                watcher.add_exception(self)
        self._invoke_callbacks()  # type: ignore[attr-defined]

    def cancel(self) -> bool:
        self.awaiter = None  # this is how asyncio gives up an await
        with self._condition:
            if self._state != PENDING:
                return self.cancelled()
            self._state = CANCELLED
            on_cancel, self.on_cancel = self.on_cancel, None
        try:
            self.withdraw()
            if on_cancel is not None:
                on_cancel(self)
        finally:
            for watcher in self.watchers.copy():
                if isinstance(watcher, QueueWaker):  # the others hear of it when the job has ended
                    watcher.ring()
        self._invoke_callbacks()  # type: ignore[attr-defined]
        return True

    def cancel_and_notify(self) -> None:
        """Cancel, and tell `wait` and `as_completed` that the job has ended."""
        try:
            self.cancel()
        finally:
            with self._condition:
                if self._state == CANCELLED:
                    self._state = CANCELLED_AND_NOTIFIED
                    for watcher in self.watchers.copy():
                        watcher.add_cancelled(self)

    def withdraw(self, error: BaseException | None = None) -> bool:
        """If the job has not started, cancel it or fail it with `error`, and say so."""
        with self._condition:
            if (_call := self.take_call()) is None:  # held, so as to be freed outside the lock
                return False
        failing = error is not None and self.seal()
        self._owner.dropped(self, 1, failing)
        if failing:
            self.set_exception(error)
        else:
            self.cancel_and_notify()
        return True


class _Waiters:
    """Tells the pool when a job sleeps in `wait` or `as_completed`, by replacing their event."""

    def __init__(self, future: JobFuture) -> None:
        self._future = future

    def append(self, waiter: Any) -> None:
        # The caller holds the lock of every future that could set the old event.
        if not isinstance(waiter.event, _Event):
            waiter.event = _Event(self._future._owner)
        waiter.event.added.append(self._future)
        self._future.watchers.append(waiter)

    def remove(self, waiter: Any) -> None:
        if isinstance(waiter.event, _Event):
            waiter.event.discard(self._future)
        self._future.watchers.remove(waiter)


class _Event(Wait):
    def __init__(self, owner: Owner) -> None:
        super().__init__()
        self._owner, self._is_set = owner, False
        self.added: list[Job] = []

    def done(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self.ring()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> None:
        self.add(*self.added)
        self.added.clear()
        self._owner.wait(self, deadline_in(timeout))


def log_escaped(error: BaseException) -> None:
    """Report what a done callback raised past the future, which catches only `Exception`."""
    log.error("settling a thread pool's future raised %s", type(error).__name__)
