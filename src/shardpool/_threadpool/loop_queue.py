"""The coroutines of one worker, on that worker's loop.

They start in the order given, and a burst of them costs the loop one wake-up. Each future settles
only after its task has ended, except that a cancelled one reads as cancelled at once.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Coroutine
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from .._engine import Tally
from .._runtime.loop_thread import LoopThread
from .future import JobFuture, log_escaped
from .task_limit import TaskLimit
from .waker import Waker

if TYPE_CHECKING:
    from .workers import Workers

_Start = tuple[JobFuture, Coroutine[Any, Any, Any], Context]

_BATCH = 128  # tasks started before the loop gets a turn
_EAGER = {"eager_start": True} if sys.version_info >= (3, 12) else {}  # spares two turns


class LoopQueue:
    def __init__(self, workers: "Workers", loop_thread: LoopThread, limit: TaskLimit | None):
        self._workers = workers
        self._loop_thread = loop_thread
        self._limit = limit
        self.unstarted: deque[JobFuture] = deque()  # appended to under the workers' lock
        # Whether someone is yet to look at `unstarted`: at first `open`, later the loop.
        # Givers write it under the workers' lock. The loop clears it only on finding no job, lest
        # batches multiply, and then looks again, so no job is missed by both.
        self._look_due = True
        self._inherited = False  # set by the fork hook
        # The loop writes the rest.
        self.tally = Tally()
        self._adopted: deque[_Start] = deque()  # coroutines that functions returned
        self._tasks: dict[JobFuture, asyncio.Task[Any] | None] = {}  # None during a first step
        self._awaits_place = False  # under `max_tasks`
        self._finishing: Waker | None = None  # to ring when nothing is left

    @property
    def busy(self) -> bool:
        return bool(self.unstarted or self._tasks or self._adopted)

    # Under the workers' lock.

    def add(self, future: JobFuture) -> None:
        loop = self._loop_thread.start()
        if self._workers.settings.closed:  # by a signal handler, so the loop may be ending
            return
        future.on_cancel = self._interrupt
        self.unstarted.append(future)
        if not self._look_due:
            self._wake(loop)

    def open(self) -> None:
        """Let coroutines start, now that the worker's initializer has run."""
        self._look_due = False
        if self.unstarted:
            self._wake(self._loop_thread.start())

    def _wake(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            self._look_due = True
            loop.call_soon_threadsafe(self._start_batch)
        except BaseException:  # a signal: leave it to the next job, or to `finish`
            self._look_due = False
            raise

    # On the worker's thread, or its spare's.

    def adopt(self, future: JobFuture, coro: Coroutine[Any, Any, Any], context: Context) -> None:
        try:
            loop = self._loop_thread.start()
        except BaseException:
            coro.close()
            raise
        future.on_cancel = self._interrupt
        future.reopen()
        loop.call_soon_threadsafe(self._start_adopted, (future, coro, context))

    def finish(self) -> None:
        """Wait for every coroutine. No more may be given."""
        if loop := self._loop_thread.loop:
            ended = Waker()
            loop.call_soon_threadsafe(self._report_end, ended)
            ended.sleep()

    # On any thread.

    def disown(self) -> None:
        self._inherited = True

    def oldest_ticket(self) -> int:
        try:
            return 0 if self._adopted else self.unstarted[0].ticket
        except IndexError:
            return 0

    def grant(self) -> None:
        self._loop_thread.start().call_soon_threadsafe(self._use_granted_place)

    def _interrupt(self, future: JobFuture) -> None:
        if not self._inherited:
            try:
                self._loop_thread.start().call_soon_threadsafe(self._cancel_task, future)
            except RuntimeError:  # the loop has closed, so the task has ended
                pass

    # On the loop.

    def _start_batch(self) -> None:
        for _ in range(_BATCH):
            if not (self.unstarted or self._adopted):
                self._look_due = False
                if not self.unstarted:
                    self._ring_if_finished()
                    return
                break
            if not self._take_place():
                return
            self._start_next()
        self._look_due = True
        asyncio.get_running_loop().call_soon(self._start_batch)

    def _start_adopted(self, start: _Start) -> None:
        self._adopted.append(start)
        if self._take_place():
            self._start_next()

    def _take_place(self) -> bool:
        if self._limit is not None and not self._awaits_place:
            self._awaits_place = not self._limit.acquire(self)
        return not self._awaits_place

    def _use_granted_place(self) -> None:
        self._awaits_place = False
        self._start_next()
        self._start_batch()

    def _start_next(self) -> None:
        """Use the place that has been taken, or give it back."""
        if self._adopted:
            self._start_task(*self._adopted.popleft())
        elif (future := self._pop()) and (call := future.claim()):
            if future.is_listed:
                self._workers.dequeue(future)
            self.tally.started += 1
            context, future.context = future.context, None
            assert context is not None
            fn, args, kwargs = call
            try:
                coro = fn(*args, **kwargs)
            except BaseException as error:
                coro = _raise(error)
            self._start_task(future, coro, context)
        elif self._limit is not None:
            self._limit.release()

    def _pop(self) -> JobFuture | None:
        try:
            return self.unstarted.popleft()
        except IndexError:  # a shutdown has withdrawn them
            return None

    def _start_task(
        self, future: JobFuture, coro: Coroutine[Any, Any, Any], context: Context
    ) -> None:
        cancelled = future.cancelled()
        options = {} if cancelled else _EAGER
        self._tasks[future] = None
        task: Any = asyncio.Task.__new__(asyncio.Task)
        try:
            task.__init__(coro, loop=self._loop_thread.loop, context=context, **options)
        except (SystemExit, KeyboardInterrupt):
            pass  # asyncio lets these out of an eager first step, after storing them in the task
        except TypeError as error:  # it only claimed to be a coroutine function
            self._start_task(future, _raise(error), context)
            return
        self._tasks[future] = task
        if task.done():
            context.run(self._settle, future, task)
            return
        task.add_done_callback(partial(self._settle, future), context=context)
        if cancelled:
            task.cancel()  # before its first step, so none of it runs

    def _cancel_task(self, future: JobFuture) -> None:
        if task := self._tasks.get(future):
            task.cancel()

    def _settle(self, future: JobFuture, task: asyncio.Task[Any]) -> None:
        del self._tasks[future]
        future.on_cancel = None
        try:
            if task.cancelled() or not future.seal():
                self.tally.cancelled += 1
                future.cancel_and_notify()
            elif (error := task.exception()) is None:
                self.tally.completed += 1
                future.set_result(task.result())
            else:
                self.tally.failed += 1
                future.set_exception(error)
        except BaseException as escaped:
            log_escaped(escaped)
        if self._limit is not None:
            self._limit.release()
        self._ring_if_finished()

    def _report_end(self, ended: Waker) -> None:
        # Callbacks, not a task, which a coroutine that cancels `all_tasks()` would hit.
        self._finishing = ended
        if not self._look_due:  # a signal may have cut `_wake` short
            self._start_batch()
        self._ring_if_finished()

    def _ring_if_finished(self) -> None:
        # While it awaits a place, it must stay to pass that on.
        if self._finishing is not None and not self.busy and not self._awaits_place:
            self._finishing.ring()


async def _raise(error: BaseException) -> None:
    raise error
