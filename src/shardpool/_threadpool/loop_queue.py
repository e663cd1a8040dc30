"""The coroutines of one worker, on that worker's loop.

They start in the order given, and a burst of them costs the loop one wake-up. Each future settles
only after its task has ended, except that a cancelled one reads as cancelled at once.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from .._runtime.loop_thread import LoopThread
from .future import JobFuture, log_escaped

_Job = tuple[JobFuture, Context, Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_BATCH = 128  # tasks started before the loop gets a turn
_EAGER = {"eager_start": True} if sys.version_info >= (3, 12) else {}  # spares two turns


class LoopQueue:
    def __init__(self, loop_thread: LoopThread) -> None:
        self._loop_thread = loop_thread
        # Appended to under the workers' lock, and popped by anyone.
        self._unstarted: deque[_Job] = deque()
        # Whether someone is yet to look at `_unstarted`: at first `open`, later the loop.
        # Givers write it under the workers' lock. The loop clears it only on finding no job, lest
        # batches multiply, and then looks again, so no job is missed by both.
        self._look_due = True
        # Added by whoever gives the job, given its task by the loop, removed by whoever settles it.
        self.unsettled: dict[JobFuture, asyncio.Task[Any] | None] = {}
        self._inherited = False  # set by the fork hook

    # Under the workers' lock.

    def add(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> JobFuture:
        loop = self._loop_thread.start()
        future = JobFuture()
        future.on_cancel = self._interrupt
        self.unsettled[future] = None
        self._unstarted.append((future, copy_context(), fn, args, kwargs))
        if not self._look_due:
            self._wake(loop)
        return future

    def open(self) -> None:
        """Let coroutines start, now that the worker's initializer has run."""
        self._look_due = False
        if self._unstarted:
            self._wake(self._loop_thread.start())

    def _wake(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            self._look_due = True
            loop.call_soon_threadsafe(self._start_batch)
        except BaseException:  # a signal: leave it to the next job, or to `finish`
            self._look_due = False
            raise

    # On the worker's thread.

    def adopt(self, future: JobFuture, coro: Coroutine[Any, Any, Any]) -> None:
        """Finish the running `future` with the coroutine that its function returned."""
        try:
            loop = self._loop_thread.start()
        except BaseException:
            coro.close()
            raise
        future.on_cancel = self._interrupt
        future.reopen()
        loop.call_soon_threadsafe(self._start_task, future, coro, copy_context())

    def finish(self) -> None:
        """Wait for every coroutine. No more may be given."""
        if loop := self._loop_thread.loop:
            ended = JobFuture()
            loop.call_soon_threadsafe(self._report_end, ended)
            ended.result()

    # On any thread.

    def withdraw(self) -> Iterator[JobFuture]:
        """Take back the coroutines that have not started."""
        while True:
            try:
                future = self._unstarted.popleft()[0]
            except IndexError:
                return
            del self.unsettled[future]
            yield future

    def disown(self) -> None:
        self._inherited = True

    def _interrupt(self, future: JobFuture) -> None:
        if not self._inherited:
            try:
                self._loop_thread.start().call_soon_threadsafe(self._cancel_task, future)
            except RuntimeError:  # the loop has closed, so the task has ended
                pass

    # On the loop.

    def _start_batch(self) -> None:
        for _ in range(_BATCH):
            try:
                job = self._unstarted.popleft()
            except IndexError:
                self._look_due = False
                if not self._unstarted:
                    return
                break
            self._start(*job)
        self._look_due = True
        asyncio.get_running_loop().call_soon(self._start_batch)

    def _start(
        self,
        future: JobFuture,
        context: Context,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        try:
            self._start_task(future, fn(*args, **kwargs), context)
        except BaseException as error:
            self._start_task(future, _raise(error), context)

    def _start_task(
        self, future: JobFuture, coro: Coroutine[Any, Any, Any], context: Context
    ) -> None:
        cancelled = future.cancelled()
        options = {} if cancelled else _EAGER
        task: Any = asyncio.Task.__new__(asyncio.Task)
        try:
            task.__init__(coro, loop=self._loop_thread.loop, context=context, **options)
        except (SystemExit, KeyboardInterrupt):
            pass  # asyncio lets these out of an eager first step, after storing them in the task
        self.unsettled[future] = task
        if task.done():
            context.run(self._settle, future, task)
            return
        task.add_done_callback(partial(self._settle, future), context=context)
        if cancelled:
            task.cancel()  # before its first step, so none of it runs

    def _cancel_task(self, future: JobFuture) -> None:
        if task := self.unsettled.get(future):
            task.cancel()

    def _settle(self, future: JobFuture, task: asyncio.Task[Any]) -> None:
        del self.unsettled[future]
        future.on_cancel = None
        try:
            if task.cancelled():
                future.cancel_and_notify()
            elif future.set_running_or_notify_cancel():
                if (error := task.exception()) is None:
                    future.set_result(task.result())
                else:
                    future.set_exception(error)
        except BaseException as escaped:
            log_escaped(escaped)

    def _report_end(self, ended: JobFuture) -> None:
        # Callbacks, not a task, which a coroutine that cancels `all_tasks()` would hit.
        if not self._look_due:  # a signal may have cut `_wake` short
            self._start_batch()
        tasks = [task for task in self.unsettled.copy().values() if task is not None]
        if tasks or self._unstarted:
            waiting = asyncio.gather(*tasks, return_exceptions=True)
            waiting.add_done_callback(lambda _: self._report_end(ended))
        else:
            ended.set_result(None)


async def _raise(error: BaseException) -> None:
    raise error
