"""How jobs are related: what each is cancelled with, and which job it descends from."""

import asyncio
from collections import OrderedDict
from itertools import filterfalse
from operator import attrgetter
from typing import Any, Protocol

from .._runtime.cancellation import Cancellation, CancelledError

_QUERY_ERRORS = {"DatabaseError", "PostgresError", "OSError"}  # PEP 249's, asyncpg's, a socket's
_FEWEST_SWEPT = 32
_ENDED = attrgetter("ended")


class Job(Protocol):
    """One call, or the items of one map."""

    since: float  # its place in line
    family: "Family | None"  # if it is a subtask
    depth: int  # in that family
    worker: Any  # the only one that may run it, if it is keyed
    awaiter: Any  # the scope of the last job to await it, and a weak reference to that task
    is_coroutine: bool
    watchers: list[Any]

    @property
    def scope(self) -> Any: ...
    @property
    def unstarted(self) -> bool: ...
    @property
    def ended(self) -> bool: ...
    def run(self, thread: Any) -> None: ...
    def cancel(self) -> object: ...
    def withdraw(self, error: BaseException | None = None) -> object: ...


class Family:
    """The queued subtasks that descend from one outside job. Guarded by the scheduler's lock.

    That job has depth 0, and a subtask is one deeper than its submitter.
    """

    def __init__(self) -> None:
        self._queued: dict[int, OrderedDict[Job, None]] = {}

    def add(self, job: Job) -> None:
        self._queued.setdefault(job.depth, OrderedDict())[job] = None

    def discard(self, job: Job) -> None:
        if (level := self._queued.get(job.depth)) is not None:
            level.pop(job, None)
            if not level:
                self._queued.pop(job.depth, None)

    def next_deeper_than(self, depth: int) -> Job | None:
        """The oldest unstarted job of the nearest depth that has one."""
        levels = (level for each, level in sorted(self._queued.items()) if each > depth)
        return next((job for level in levels for job in level if job.unstarted), None)


class Scope(Cancellation):
    """Jobs that are cancelled together. One that ends says nothing, and is swept out later."""

    deadline: float | None = None  # for room in the queue

    def __init__(self, parent: Cancellation | None) -> None:
        self.jobs: dict[Job, None] = {}  # written under the scheduler's lock; anyone copies
        self._sweep_at = _FEWEST_SWEPT
        super().__init__(parent)

    def check_open(self) -> None:
        """Raise if it accepts no more jobs."""

    def add(self, job: Job) -> None:
        self.jobs[job] = None
        if len(self.jobs) > self._sweep_at:
            self.sweep()

    def sweep(self) -> None:
        self.jobs = dict.fromkeys(filterfalse(_ENDED, self.jobs.copy()))
        self._sweep_at = max(_FEWEST_SWEPT, 4 * len(self.jobs))

    def fail(self, error: BaseException) -> None:
        """One of its jobs has raised, or the pool has dropped one."""

    def stop(self) -> None:
        for job in self.jobs.copy():
            if not isinstance(job, Scope):  # which is its child, and is stopped in turn
                job.cancel()


class JobScope(Scope):
    """That of one running function or coroutine. Until it ends, its subtasks go with it."""

    awaited: Any = None  # what a function awaits on a loop; under the scheduler's lock

    def __init__(self, owner: object, job: Job, thread: Any = None) -> None:
        self.owner, self.thread = owner, thread  # a coroutine holds no thread
        self.coroutine = None if thread else job
        self.family, self.depth = job.family or Family(), job.depth
        self.can_be_cancelled = job.scope is not None
        super().__init__(job.scope)

    def end(self) -> None:
        self.detach()
        self.jobs, self.coroutine = {}, None
        super().end()


def is_cancellation(error: BaseException, interrupted: bool) -> bool:
    """Whether cancelled work raised `error` for that reason. `interrupted`: a query was stopped."""
    causes = [error]
    for each in causes:
        if isinstance(each, CancelledError | asyncio.CancelledError):
            return True
        kinds = {kind.__name__ for kind in type(each).__mro__}
        if interrupted and kinds & _QUERY_ERRORS:
            return True
        if each.__cause__ is not None and each.__cause__ not in causes:
            causes.append(each.__cause__)
    return False
