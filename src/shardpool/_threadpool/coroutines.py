"""Coroutines, on the workers' loops.

Those of one worker start in the order given, and a burst of them costs its loop one wake-up. A
future settles only after its task has ended, but a cancelled one reads as cancelled at once.
"""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from math import inf
from typing import Any

from .._engine import now
from .._runtime.cancellation import of_task
from .._runtime.fork import this_process
from .._runtime.loops.thread import LoopThread, post
from .engine import Tally
from .future import JobFuture, log_escaped
from .scope import JobScope
from .settings import Settings
from .waker import QueueWaker

_Start = tuple[JobFuture, Coroutine[Any, Any, Any], Context]

_BATCH = 128  # tasks started before the loop gets a turn
_EAGER = {"eager_start": True} if sys.version_info >= (3, 12) else {}  # spares two turns
_PAUSE = 0.001  # seconds between two coroutines that end a burst
_LONGEST_TURN = 64


class LoopQueue:
    def __init__(self, settings: Settings, loop_thread: LoopThread, limit: "TaskLimit | None"):
        self._settings = settings
        self.loop_thread = loop_thread
        self._limit = limit
        self.unstarted: deque[JobFuture] = deque()  # appended to under the lock
        # Whether someone is yet to look at `unstarted`: at first `open`, later the loop.
        # Submitters write it under the scheduler's lock. The loop clears it when it finds no job,
        # and then looks again, so no job is missed by both.
        self._look_due = True
        self._mark = this_process().mark  # false in a forked child
        # The loop writes the rest.
        self.tally = Tally()
        self._adopted: deque[_Start] = deque()  # coroutines that functions returned
        self.tasks: dict[JobFuture, asyncio.Task[Any] | None] = {}  # None during a first step
        self._awaits_place = False  # under `max_tasks`
        self._finishing: QueueWaker | None = None  # to ring when nothing is left

    @property
    def busy(self) -> bool:
        return bool(self.unstarted or self.tasks or self._adopted)

    # Under the scheduler's lock.

    def add(self, future: JobFuture) -> None:
        loop = self.loop_thread.start()
        if self._settings.closed:  # by a signal handler, so the loop may be ending
            return
        future.on_cancel = self._interrupt
        self.unstarted.append(future)
        if not self._look_due:
            self._wake(loop)

    def open(self) -> None:
        """Let coroutines start, now that the worker's initializer has run."""
        self._look_due = False
        if self.unstarted:
            self._wake(self.loop_thread.start())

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
            loop = self.loop_thread.start()
        except BaseException:
            coro.close()
            raise
        future.on_cancel, future.is_coroutine, future.since = self._interrupt, True, now()
        future.reopen()
        loop.call_soon_threadsafe(self._start_adopted, (future, coro, context))
        if future.scope is not None and future.scope.cancelled:  # while it could not be
            future.cancel()

    def finish(self) -> None:
        """Wait for every coroutine. No more may be given."""
        if loop := self.loop_thread.loop:
            ended = QueueWaker()
            loop.call_soon_threadsafe(self._report_end, ended)
            ended.sleep()

    # On any thread.

    def since(self) -> float:
        return 0 if self._adopted else oldest(self.unstarted)

    def grant(self) -> None:
        self.loop_thread.start().call_soon_threadsafe(self._use_granted_place)

    def _interrupt(self, future: JobFuture) -> None:
        if self._mark[0] and (loop := self.loop_thread.loop):
            post(loop, self._cancel_task, future)  # if it has closed, the task has ended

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
        scope = None
        if future.scope is not None or future.family is not None:
            scope = JobScope(future._owner, future)
        if scope is not context.get(of_task):
            context.run(of_task.set, scope)
        cancelled = future.cancelled() or (scope is not None and scope.cancelled)
        future.since = now()  # from here on, when it started
        options = {} if cancelled else _EAGER
        self.tasks[future] = None
        task: Any = asyncio.Task.__new__(asyncio.Task)
        try:
            task.__init__(coro, loop=self.loop_thread.loop, context=context, **options)
        except (SystemExit, KeyboardInterrupt):
            pass  # asyncio lets these out of an eager first step, after storing them in the task
        except TypeError as error:  # it only claimed to be a coroutine function
            task = asyncio.Task(_raise(error), loop=self.loop_thread.loop, context=context)
        self.tasks[future] = task
        if task.done():
            context.run(self._settle, future, scope, task)
            return
        task.add_done_callback(partial(self._settle, future, scope), context=context)
        if cancelled:
            task.cancel()  # before its first step, so none of it runs

    def _cancel_task(self, future: JobFuture) -> None:
        if task := self.tasks.get(future):
            task.cancel()

    def _settle(self, future: JobFuture, scope: JobScope | None, task: asyncio.Task[Any]) -> None:
        del self.tasks[future]
        future.on_cancel = None
        try:
            if scope is not None:
                # If it was cancelled, so are the queries of threads that it has left behind.
                scope.detach() if scope.cancelled else scope.end()
                of_task.set(None)  # so that the callbacks are no part of the job
            in_time = not task.cancelled() and future.seal()
            if not task.cancelled() and (error := task.exception()) is not None:
                error = future.report(error, self.tally, bool(scope and scope.interrupted))
                future.set_exception(error) if in_time else future.cancel_and_notify()
            elif in_time:
                self.tally.completed += 1
                future.set_result(task.result())
            else:
                self.tally.cancelled += 1
                future.cancel_and_notify()
        except BaseException as escaped:
            log_escaped(escaped)
        if self._limit is not None:
            self._limit.release()
        self._ring_if_finished()

    def _report_end(self, ended: QueueWaker) -> None:
        # Callbacks, not a task, which a coroutine that cancels `all_tasks()` would hit.
        self._finishing = ended
        if not self._look_due:  # a signal may have cut `_wake` short
            self._start_batch()
        self._ring_if_finished()

    def _ring_if_finished(self) -> None:
        # While it awaits a place, it must stay to pass that on.
        if self._finishing is not None and not self.busy and not self._awaits_place:
            self._finishing.ring()


def oldest(line: deque[Any]) -> float:
    """Since when the head of a line has stood in it."""
    try:
        return line[0].since if line else inf
    except IndexError:
        return inf


async def _raise(error: BaseException) -> None:
    raise error


class TaskLimit:
    """`max_tasks`. Only loops call it, so no signal can cut a call short and lose a place."""

    def __init__(self, places: int) -> None:
        self._lock = threading.Lock()  # guards the rest
        self._free = places
        self._waiting: list[LoopQueue] = []

    def acquire(self, queue: LoopQueue) -> bool:
        """Take a place, or else be granted one later."""
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            self._waiting.append(queue)
            return False

    def release(self) -> None:
        with self._lock:
            if not self._waiting:
                self._free += 1
                return
            self._waiting.remove(heir := min(self._waiting, key=LoopQueue.since))
        heir.grant()


class RoundRobin:
    """Loops take turns, and a further one is started only when the next is busy.

    Waking a loop costs more than a small coroutine. So turns lengthen as a burst goes on, though
    never beyond half a loop's even share of it so far. Guarded by the scheduler's lock.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._queues: deque[LoopQueue] = deque()  # the one whose turn it is comes last
        self._burst = self._left = 0  # coroutines since the last pause, and left of this turn
        self._latest = 0.0

    def next(self, queue_of: Callable[[int], LoopQueue], moment: float) -> LoopQueue:
        queues = self._queues
        if moment - self._latest > _PAUSE:
            self._burst = self._left = 0
        self._latest = moment
        self._burst += 1
        self._left -= 1
        if self._left <= 0:
            if len(queues) < self._size and (not queues or queues[0].busy):
                queues.appendleft(queue_of(len(queues)))
            queues.rotate(-1)
            self._left = min(self._burst // (2 * self._size), _LONGEST_TURN)
        return queues[-1]
