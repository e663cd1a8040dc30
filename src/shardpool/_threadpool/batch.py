"""A batch of a map's items, as a job that several workers run at once.

It stands in the queue once for each worker that could help. Items start in order, one at a time.
Only when they prove quicker than sharing a counter does a worker deal itself a run of them, and
even then it claims each as it gets there, so that any other worker may take the rest.
"""

from collections.abc import Callable
from contextvars import Context
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._engine import BatchBase
from .family import Family
from .future import JobFuture
from .threads import PoolThread
from .waker import Waker

if TYPE_CHECKING:
    from .workers import Workers

_QUICK = 0.0001  # seconds that a run of items may take, for the next to be longer
_LONGEST_RUN = 256
_PROOF = 8  # quick items in a row that earn one more in each run


class Batch(BatchBase):
    worker = None  # any may run it
    is_coroutine = False
    family: Family | None = None  # if its items are subtasks
    depth = 0  # theirs

    def __init__(
        self,
        workers: "Workers",
        fn: Callable[..., Any],
        capacity: int,
        star: bool,
        keep: bool,
        context: Context | None,
    ) -> None:
        super().__init__(fn, capacity, star, keep, context)
        self._workers = workers
        workers.nesting.link_to_caller(self)
        self.ticket = 0  # under the workers' lock
        self.runners = 0  # its places in the queue, and the workers who took one; likewise
        self._dealt = 0  # where the next run starts. Only a hint, so anyone writes it
        self._waker: Waker | None = None  # written by the taker
        self._coroutines: list[JobFuture] = []  # that items returned; anyone appends
        self._cancelled = False  # set once, by the taker

    @property
    def unstarted(self) -> bool:
        return self.first_unstarted() is not None

    # Running.

    def run(self, thread: PoolThread) -> None:
        """Run items until none is left to start."""
        streak = 0
        while True:
            count, start = min(streak // _PROOF, _LONGEST_RUN) or 1, self._dealt
            if count == 1 or start >= self.size:
                if (oldest := self.first_unstarted()) is None:
                    if self._workers.leave_batch(self):
                        return
                    continue
                start = oldest
            self._dealt = max(self._dealt, min(start + count, self.size))
            began = monotonic()
            self.run_range(start, start + count, thread.tally)
            streak = streak + count if monotonic() - began < _QUICK else 0

    def run_awaited(self, thread: PoolThread) -> None:
        self._run_item(self.taken, thread)

    def run_one(self, thread: PoolThread) -> None:
        if (oldest := self.first_unstarted()) is not None:
            self._run_item(oldest, thread)

    def _run_item(self, index: int, thread: PoolThread) -> None:
        self.run_range(index, index + 1, thread.tally)
        if not self.unstarted:
            self._workers.dequeue(self)

    def settle(self, outcome: Any, raised: bool, /) -> JobFuture:
        future = JobFuture(self._workers)
        future.family, future.depth = self.family, self.depth
        future.settle(outcome, raised)
        if not raised:
            self._coroutines.append(future)
            if self._cancelled:
                future.cancel()
        return future

    # Waiting for the next result.

    def watch(self, waker: Waker) -> None:
        self._waker = waker
        self.watch_next()

    def unwatch(self, waker: Waker | None = None) -> None:
        self._waker = None

    def wake(self) -> None:
        if (waker := self._waker) is not None:
            waker.ring()

    # Giving up.

    def withdraw(self, error: BaseException | None = None) -> None:
        """Cancel the items that have not started, or fail them with `error`."""
        if self.unstarted:
            outcome = JobFuture(self._workers)
            if error is None:
                outcome.cancel()
            else:
                outcome.set_exception(error)
            self._workers.dropped(self, self.drop(outcome), error is not None)

    def cancel(self) -> None:
        """Nobody wants the rest of the results."""
        self._cancelled = True
        self.withdraw()
        for future in self._coroutines.copy():
            future.cancel()
