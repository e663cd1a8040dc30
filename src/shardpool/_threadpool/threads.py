"""The threads that run functions: workers, and the spares that stand in for one that waits."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from types import CoroutineType
from typing import Any, Self

from .._runtime.cancellation import of_task, of_thread
from .coroutines import LoopQueue
from .engine import Tally
from .future import JobFuture, Owner, caller
from .scope import Job, JobScope
from .waker import QueueWaker


class PoolThread(Tally):
    """Only the thread itself writes these fields, unless another writer is named."""

    loop_queue: LoopQueue  # for the coroutines that its functions return

    def __init__(self, owner: Owner, name: str, life: Callable[[Self], None]) -> None:
        self.owner = owner
        self.thread = threading.Thread(target=life, args=(self,), name=name, daemon=False)
        self.waker = QueueWaker()
        self.context = Context()  # a copy of its own, as the initializer left it
        self.job: Job | None = None
        self.function: object = None  # that job's
        self.scope: JobScope | None = None  # that job's, once anyone has asked for it
        self.outer: tuple[Job | None, ...] = ()  # the jobs inside whose waits it runs
        self.jobs_until = 0.0  # till when other jobs go before a big map
        # At work in its place, each with the awaited job that it runs; under the scheduler's lock.
        self.spares: dict[Spare, Job | None] = {}

    def start(self) -> None:
        Context().run(self.thread.start)

    def initialize(self, initializer: Callable[[], object] | None) -> None:
        caller.thread, of_thread.find, of_thread.job = self, self._cancellation, self.job_scope
        if initializer is not None:
            initializer()
        self.context = copy_context()

    def run_subtask(self, job: Job) -> None:
        """It neither sees nor changes the context variables of a job that waits for it."""
        before = self.job, self.function, self.began, self.scope, self.has_scope, self.outer
        self.job, self.scope, self.has_scope, self.outer = job, None, 0, (*self.outer, self.job)
        try:
            self.context.copy().run(job.run, self)
        finally:
            self.job, self.function, self.began, self.scope, self.has_scope, self.outer = before

    def job_scope(self) -> JobScope | None:
        """None between jobs, as in a done callback."""
        if self.scope is None and self.job is not None and not self.job.ended:
            self.scope, self.has_scope = JobScope(self.owner, self.job, self), 1
        return self.scope

    def _cancellation(self) -> JobScope | None:
        return None if self.job is None or self.job.scope is None else self.job_scope()

    def end_job(self) -> None:
        if (scope := self.scope) is not None:
            self.scope, self.has_scope = None, 0
            scope.end()

    def settle(self, future: JobFuture, outcome: Any, raised: bool) -> None:
        """Its function has ended. A plain result has been counted already."""
        job, scope = self.job, self.scope
        self.job = None  # so that the callbacks below are no part of it
        try:
            self.end_job()
            if not raised and type(outcome) is CoroutineType:
                try:
                    future.family = future.family if scope is None else scope.family
                    return self.loop_queue.adopt(future, outcome, copy_context())
                except Exception as error:  # its loop cannot start
                    outcome, raised = error, True
            if raised:
                future.set_exception(
                    future.report(outcome, self, bool(scope and scope.interrupted))
                )
            else:
                future.set_result(outcome)
        finally:
            self.job = job
            del future, outcome, job  # an error's traceback may keep this frame


class Worker(PoolThread):
    def __init__(
        self, owner: Owner, name: str, life: Callable[["Worker"], None], index: int
    ) -> None:
        super().__init__(owner, f"{name}_{index}", life)
        self.index = index
        self.first: Job | None = None  # see `Workers.hand_over`; under the scheduler's lock
        self.inbox: deque[Job] = deque()  # functions for it alone; used like the shared queue

    def in_inbox(self) -> deque[Job]:
        """A copy of the inbox. On 3.13t, copying a deque fails if another thread changes it."""
        while True:
            with suppress(RuntimeError):
                return self.inbox.copy()


class Spare(PoolThread):
    order: tuple[PoolThread, Job] | None = None  # in whose place it runs what; under the lock


def calling_job(owner: Owner) -> JobScope | None:
    """The scope of the caller, if that is a running job of this scheduler's."""
    if (thread := caller.thread) is not None:
        return thread.job_scope() if thread.owner is owner else None
    scope = of_task.get()
    is_ours = isinstance(scope, JobScope) and scope.owner is owner and not scope.ended
    return scope if is_ours else None  # type: ignore[return-value]
