"""One call, and its `concurrent.futures.Future`.

A stock future spends most of its time building and entering a `threading.Condition`. This one keeps
the stock states and fields, which `wait` and `as_completed` read, under a plain lock. Reading it
takes no lock, and nor does waiting: a `Waker` joins and leaves the waiters in one atomic call.
"""

import logging
from _thread import RLock
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures._base import CANCELLED, CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from contextvars import Context
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from .._engine import JobBase
from .current import current
from .waker import Waker, deadline_in

if TYPE_CHECKING:
    from .family import Family
    from .threads import PoolThread, Worker
    from .workers import Workers

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

log = logging.getLogger("shardpool")


class JobFuture(JobBase, Future[Any]):
    """The outcome of one job. That of a coroutine stays pending, so cancellable, until it ends."""

    new_lock = RLock
    _owner: "Workers"

    # These are set before it is queued.
    family: "Family | None" = None  # if it is a subtask
    depth = 0  # in that family
    worker: "Worker | None" = None  # the only one that may run it
    key: int | None = None  # the hash of its key
    context: Context | None = None  # its own, to run in
    is_coroutine = False
    is_listed = False  # by its family or the backlog, which must hear when it starts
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
            self._owner.nesting.wait_for(self, deadline_in(timeout))
        if not self.done():
            raise TimeoutError
        if self.cancelled():
            raise CancelledError

    def watch(self, waker: Waker) -> None:
        self._waiters.append(waker)

    def unwatch(self, waker: Waker) -> None:
        self._waiters.remove(waker)

    # Starting. The job may be met more than once, and only the first to claim it acts.

    def claim(self, state: str = PENDING) -> Call | None:
        """Take the call and move to `state`, unless it is taken or cancelled."""
        with self._condition:
            if self._state == PENDING and (call := self.take_call()) is not None:
                self._state = state
                return call
        self.withdraw()  # in case a signal cut `cancel` short
        return None

    def run(self, thread: "PoolThread") -> None:
        try:
            if not self.is_listed and self.context is None and self.run_unwatched(thread.tally):
                return
            if (call := self.claim(RUNNING)) is None:
                return
            if self.is_listed:
                self._owner.dequeue(self)
            if (context := self.context) is None:
                self._execute(thread, call)
            else:
                self.context = None
                context.run(self._execute, thread, call)
        except BaseException as escaped:
            log_escaped(escaped)
        finally:
            self = call = None  # type: ignore[assignment]  # an error's traceback keeps this frame

    run_awaited = run_one = run

    def _execute(self, thread: "PoolThread", call: Call) -> None:
        thread.tally.started += 1
        try:
            result = call[0](*call[1], **call[2])
        except BaseException as error:
            self.settle(error, True)
            del self, call
        else:
            if type(result) is CoroutineType:
                self.settle(result, False)
            else:
                thread.tally.completed += 1
                self.set_result(result)

    def settle(self, outcome: Any, raised: bool, /) -> None:
        thread = current.thread
        assert thread is not None
        if raised:
            thread.tally.failed += 1
            self.set_exception(outcome)
            return
        try:
            thread.adopt(self, outcome)
        except Exception as error:  # its loop cannot start
            self.settle(error, True)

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

    # Settling. Each writes the state before it reads the waiters, who do the opposite.

    def set_result(self, result: Any) -> None:
        with self._condition:
            if self._state not in (RUNNING, PENDING):
                raise InvalidStateError(f"{self._state}: {self!r}")
            self._result = result
            self._state = FINISHED
            if self._waiters:
                for waiter in self._waiters.copy():
                    waiter.add_result(self)
        if self._done_callbacks:
            self._invoke_callbacks()  # type: ignore[attr-defined]

    def set_exception(self, exception: BaseException | None) -> None:
        with self._condition:
            if self.done():
                raise InvalidStateError(f"{self._state}: {self!r}")
            self._exception = exception
            self._state = FINISHED
            for waiter in self._waiters.copy():
                waiter.add_exception(self)
        self._invoke_callbacks()  # type: ignore[attr-defined]

    def cancel(self) -> bool:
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
            for waiter in self._waiters.copy():
                if isinstance(waiter, Waker):  # the others hear of it when the job has ended
                    waiter.ring()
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
                    for waiter in self._waiters.copy():
                        waiter.add_cancelled(self)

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


def log_escaped(error: BaseException) -> None:
    """Report what a done callback raised past the future, which catches only `Exception`."""
    log.error("settling a thread pool's future raised %s", type(error).__name__)
