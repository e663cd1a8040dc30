"""The threads that run functions: workers, and the spares that stand in for one that waits."""

import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from .._engine import Tally
from .._runtime.loops import new_loop_thread
from .family import Family
from .future import JobFuture
from .loop_queue import LoopQueue
from .task_limit import TaskLimit
from .waker import Waker

if TYPE_CHECKING:
    from .batch import Batch
    from .workers import Workers

Job: TypeAlias = "JobFuture | Batch"


class PoolThread:
    """Only the thread itself writes these fields, unless another writer is named."""

    loop_queue: LoopQueue  # for the coroutines that its functions return

    def __init__(self, workers: "Workers", name: str, life: Callable[[Self], None]) -> None:
        self.workers = workers
        self.thread = threading.Thread(target=life, args=(self,), name=name, daemon=False)
        self.waker = Waker()
        self.tally = Tally()
        self.context = Context()  # a copy of its own, as the initializer left it
        self.stack: tuple[Job, ...] = ()  # the job that it runs, and those run inside its waits
        self.family: Family | None = None  # theirs
        self._founded = 0  # `tally.started` when it made that family, plus the subtasks run since
        self.spares: dict[Spare, Order] = {}  # at work in its place; under the workers' lock

    def start(self) -> None:
        Context().run(self.thread.start)

    @property
    def depth(self) -> int:
        return self.stack[-1].depth if self.stack else 0

    def own_family(self) -> Family:
        """That of the running function. Each item of a map from outside founds its own."""
        if self.family is None or (not self.depth and self._founded != self.tally.started):
            self.family, self._founded = Family(self.workers), self.tally.started
        return self.family

    def run_subtask(self, job: Job, run: Callable[["PoolThread"], None]) -> None:
        """It neither sees nor changes the context variables of a job that waits for it."""
        outer, since = (self.stack, self.family), self.tally.started - self._founded
        try:
            self.stack, self.family = (*self.stack, job), job.family
            self.context.copy().run(run, self)
        finally:
            self.stack, self.family = outer
            self._founded = self.tally.started - since

    def adopt(self, future: JobFuture, coro: Coroutine[Any, Any, Any]) -> None:
        """Finish `future` with the coroutine that its function returned."""
        context = copy_context()
        if self.family is not None:
            self.own_family().extend_to(context, self.depth)
        self.loop_queue.adopt(future, coro, context)


class Worker(PoolThread):
    def __init__(
        self,
        workers: "Workers",
        index: int,
        life: Callable[["Worker"], None],
        limit: TaskLimit | None,
    ) -> None:
        name = f"{workers.settings.name}_{index}"
        super().__init__(workers, name, life)
        self.index = index
        self.loop_thread = new_loop_thread(f"{name}-loop")
        self.loop_queue = LoopQueue(workers, self.loop_thread, limit)
        self.inbox: deque[Job] = deque()  # functions for it alone; used like the shared queue

    def in_inbox(self) -> deque[Job]:
        """A copy of the inbox. On 3.13t, copying a deque fails if another thread changes it."""
        while True:
            with suppress(RuntimeError):
                return self.inbox.copy()


class Order(NamedTuple):
    """What a spare runs, in whose place, and whether that thread was waiting for this very job."""

    lender: PoolThread
    job: Job
    awaited: bool


class Spare(PoolThread):
    order: Order | None = None  # under the workers' lock
